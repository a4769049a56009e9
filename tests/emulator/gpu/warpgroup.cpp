/* wgmma. A product runs at the last moment that the contract allows, when it is waited for. Each
 * warp then makes its own 16 rows. */
#include <cstring>

#include "emulator/gpu/counts.h"
#include "emulator/gpu/shared_memory.h"
#include "emulator/gpu/thread.h"
#include "emulator/support/settings.h"
#include "emulator/support/vectors.h"

namespace emulator
{
namespace
{

constexpr unsigned MOST_COLS = 64;

/* A matrix in shared memory, in rows of 128 bytes. Only that swizzle is modelled. */
class described_matrix
{
  public:
    explicit described_matrix(uint64_t descriptor)
        : start_(uint32_t(descriptor & 0x3fff) * 16),
          eight_rows_bytes_(uint32_t(descriptor >> 32 & 0x3fff) * 16)
    {
        if (descriptor >> 46 != 1 << 16 || start_ % 1024 >= 128)
            breach("a descriptor of wgmma lacks the swizzle of 128 bytes, or starts within its "
                   "eight rows");
    }

    /* Values 8 * vector and on, of a row. */
    void read(float *to, unsigned rank, unsigned row, unsigned vector) const
    {
        uint32_t address = start_ + row / 8 * eight_rows_bytes_ + row % 8 * 128 + vector * 16;
        uint16_t bits[8];
        memcpy(bits, touch_for_wgmma(rank, address ^ (address >> 7 & 7) << 4), sizeof bits);
        for (unsigned i = 0; i < 8; i++)
            to[i] = from_bf16(bits[i]);
    }

  private:
    uint32_t start_, eight_rows_bytes_;
};

void read_a(float (&a)[16][16], const gpu_thread *warp, size_t index)
{
    const async_product &product = warp->products[index];
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        const unsigned g = lane / 4, t = lane % 4;
        if (!product.has_a_in_registers) {
            const unsigned row = warp->rank / WARP_LANES % 4 * 16 + lane / 2;
            described_matrix(product.a).read(&a[lane / 2][lane % 2 * 8], warp->rank, row, lane % 2);
            continue;
        }
        for (unsigned i = 0; i < 8; i++)
            a[g + 8 * (i / 2 % 2)][2 * t + i % 2 + 8 * (i / 4)] =
                from_bf16(warp[lane].products[index].a_registers[i / 2] >> 16 * (i % 2));
    }
}

void read_b(float (&b)[16][MOST_COLS], unsigned rank, const async_product &product)
{
    const described_matrix stored(product.b);
    for (unsigned i = 0; i < 2 * unsigned(product.col_count); i++) {
        if (product.describes_b) {
            stored.read(&b[i % 16][i / 16 * 8], rank, i % 16, i / 16);
            continue;
        }
        float column[8];
        stored.read(column, rank, i / 2, i % 2);
        for (unsigned k = 0; k < 8; k++)
            b[i % 2 * 8 + k][i / 2] = column[k];
    }
}

ALSO_FOR_AVX2 void multiply(gpu_thread *warp, size_t index)
{
    const async_product &product = warp->products[index];
    alignas(32) float a[16][16], b[16][MOST_COLS];
    read_a(a, warp, index);
    read_b(b, warp->rank, product);
    for (unsigned row = 0; row < 16; row++) {
        for (unsigned n = 0; n < unsigned(product.col_count); n += 8) {
            float8 sums = {};
            for (unsigned k = 0; k < 16; k++)
                sums += a[row][k] * *reinterpret_cast<const float8 *>(&b[k][n]);
            for (unsigned i = 0; i < 8; i++) {
                float &c = warp[row % 8 * 4 + i / 2].products[index].c[n / 2 + row / 8 * 2 + i % 2];
                c = product.adds ? c + sums[i] : sums[i];
            }
        }
    }
    tally.flops += 2 * 16 * 16 * unsigned(product.col_count);
}

void execute_wait(gpu_thread *warp, unsigned lanes)
{
    if (lanes != ALL_LANES)
        breach("wgmma needs all 32 lanes, but only those of mask %#x are alive", lanes);
    const unsigned end_group = *static_cast<const unsigned *>(warp->a);
    size_t count = 0;
    for (; count < warp->products.size() && warp->products[count].group < end_group; count++) {
        const async_product &first = warp->products[count];
        for (unsigned lane = 1; lane < WARP_LANES; lane++) {
            const std::vector<async_product> &own = warp[lane].products;
            if (own.size() != warp->products.size() || own[count].a != first.a ||
                own[count].b != first.b)
                breach("threads %u and %u start different wgmma", warp->rank, warp[lane].rank);
        }
        multiply(warp, count);
    }
    for (unsigned lane = 0; lane < WARP_LANES; lane++)
        warp[lane].products.erase(warp[lane].products.begin(),
                                  warp[lane].products.begin() + ptrdiff_t(count));
}

const meeting_point WGMMA_WAIT = {"a wait for wgmma", execute_wait};

} // namespace

void start_product(async_product product)
{
    gpu_thread &self = *running_thread;
    if (settings().card.major != 9)
        breach("wgmma exists only on sm_90");
    if (blockDim.x * blockDim.y * blockDim.z % (4 * WARP_LANES) != 0)
        breach("wgmma needs a block of whole warpgroups");
    if (!self.has_wgmma_fence)
        breach("wgmma starts without a wgmma_fence");
    product.group = self.committed_products;
    self.products.push_back(product);
}

void wait_for_products(unsigned pending_groups)
{
    gpu_thread &self = *running_thread;
    const unsigned end_group =
        self.committed_products - std::min(pending_groups, self.committed_products);
    self.a = &end_group;
    self.has_wgmma_fence = false;
    meet(WGMMA_WAIT, ALL_LANES);
}

} // namespace emulator

void wgmma_fence()
{
    emulator::running_thread->has_wgmma_fence = true;
}

void wgmma_commit()
{
    emulator::running_thread->committed_products++;
}

void publish_to_wgmma()
{
    emulator::note_publication(emulator::running_thread->rank);
}
