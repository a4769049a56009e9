/* The lengths of DoRA's rows, a warp for each. It reads the packed weight once. */
#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/products/decoders.cuh"
#include "kernels/cuda/products/operations.cuh"

namespace nb
{
namespace
{

constexpr int BLOCK_ROWS = 8;

struct scales_job {
    packed_weight packed;
    nb_tensor b, products;
    nb_dora dora;
    float factor;
};

template <class Decoder> __global__ void dora_scales_kernel(const scales_job job)
{
    const Decoder decode(job.packed);
    const nb_weight &w = job.packed.w;
    const int lane = static_cast<int>(threadIdx.x % WARP_LANES);
    const int64_t own_row = int64_t{blockIdx.x} * BLOCK_ROWS + threadIdx.x / WARP_LANES;
    const int64_t row = NB_MIN(own_row, w.rows - 1);

    float squares = 0;
    for (int64_t col = int64_t{lane} * VECTOR_VALUES; col < w.cols;
         col += WARP_LANES * VECTOR_VALUES) {
        const float8 values = decode(w, row, col);
        squares += dot(values, values);
    }
    for (int64_t k = lane; k < job.products.rows; k += WARP_LANES)
        squares += job.factor * __bfloat162float(*at<bf16>(job.b, row, k)) *
                   *at<float>(job.products, k, row);
    squares = lane_reduce(sum_of(), squares, WARP_LANES);
    if (lane > 0 || own_row > row)
        return;
    const float inverse = squares <= 0 ? 0 : rsqrtf(squares);
    *at<float>(job.dora.inverse_norms, 0, row) = inverse;
    *at<float>(job.dora.scales, 0, row) =
        squares <= 0 ? 1 : *at<float>(job.dora.magnitudes, 0, row) * inverse;
}

} // namespace

void dora_scales(nb_stream *s, const nb_linear_part *part, nb_tensor products, float factor)
{
    const nb_weight &w = part->weight;
    if (require_vectors(s, "dora_scales", {part->a}))
        enqueue(s, "dora_scales",
                for_format(
                    w, [](auto tag) { return dora_scales_kernel<typename decltype(tag)::type>; }),
                {grid_of(NB_CEIL_DIV(w.rows, BLOCK_ROWS)), BLOCK_ROWS * WARP_LANES,
                 DECODER_SHARED_BYTES},
                scales_job{packed_weight(w), part->b, products, part->dora, factor});
}

} // namespace nb
