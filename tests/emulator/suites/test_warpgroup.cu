/* wgmma: what it computes, and each rule that a card would break silently. */
#include "emulator/suites/rig.h"
#include "kernels/cuda/primitives/warpgroup.cuh"

namespace
{

using namespace nb;

constexpr int SIZE = 64, THREADS = 128;
using square = swizzled_block<SIZE, SIZE, 2>;

enum class fault { NONE, UNPUBLISHED, NO_BARRIER, NO_WAIT, EARLY_WRITE, NO_FENCE };

int a_at(int row, int col)
{
    return (row * 3 + col) % 5 - 2;
}

int b_at(int row, int col)
{
    return (row + col * col) % 3 - 1;
}

/* out = (A B^T) B, whose values bf16 holds exactly on the way. */
__global__ void multiply_twice(float *out, fault seeded)
{
    square &shared = *static_cast<square *>(shared_memory());
    for (int i = thread_index(); i < SIZE * SIZE; i += THREADS) {
        *shared[0].at(i / SIZE, i % SIZE) = static_cast<float>(a_at(i / SIZE, i % SIZE));
        *shared[1].at(i / SIZE, i % SIZE) = static_cast<float>(b_at(i / SIZE, i % SIZE));
    }
    if (seeded != fault::UNPUBLISHED && seeded != fault::NO_BARRIER)
        publish_to_wgmma();
    __syncthreads();
    if (seeded == fault::NO_BARRIER)
        publish_to_wgmma();

    accumulator<SIZE> dots, sums = {};
    if (seeded == fault::NO_FENCE)
        wgmma<SIZE, false>(dots.values, shared[0].describe(0, 0), shared[1].describe(0, 0));
    start_dot_rows(dots, shared[0], shared[1]);
    await_products<0>(dots);
    start_adding_rows(sums, to_operand(dots), shared[1]);
    if (seeded == fault::EARLY_WRITE) {
        __syncthreads();
        *shared[1].at(thread_index() / 2, thread_index() % 2) = 0.0F;
    }
    if (seeded != fault::NO_WAIT)
        await_products<0>(sums);
    store_part(global_rows<float>{out, SIZE, SIZE}, sums);
}

void multiply_and_check(fault seeded)
{
    float *out = allocate<float>(SIZE * SIZE);
    run(multiply_twice, 1, THREADS, sizeof(square), out, seeded);
    std::vector<float> expected(SIZE * SIZE);
    for (int i = 0; i < SIZE * SIZE; i++) {
        int dot = 0;
        for (int k = 0; k < SIZE; k++)
            dot += a_at(i / SIZE, k) * b_at(i % SIZE, k);
        for (int col = 0; col < SIZE; col++)
            expected[size_t(i / SIZE * SIZE + col)] += float(dot * b_at(i % SIZE, col));
    }
    ck_assert(download(out, SIZE * SIZE) == expected);
}

const struct {
    fault seeded;
    const char *words;
} faults[] = {
    {fault::UNPUBLISHED, "has not published"},
    {fault::NO_BARRIER, "has not published"},
    {fault::NO_WAIT, "ends before its wgmma has been waited for"},
    {fault::EARLY_WRITE, "wrote, with no"},
    {fault::NO_FENCE, "without a wgmma_fence"},
};

} // namespace

START_TEST(each_fault_is_caught)
{
    assert_caught(faults[_i].words, [=](bool seeded) {
        multiply_and_check(seeded ? faults[_i].seeded : fault::NONE);
    });
}
END_TEST

START_TEST(other_cards_have_no_wgmma)
{
    assert_stops("only on sm_90", [] {
        set("CARD", "4090");
        multiply_and_check(fault::NONE);
    });
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, each_fault_is_caught, 0, int(std::size(faults)));
    tcase_add_test(tests, other_cards_have_no_wgmma);
}
