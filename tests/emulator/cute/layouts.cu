/* Holds the emulator's fragments to the layouts in CuTe, which NVIDIA's own kernels are built on.
 */
#include <cute/tensor.hpp>

#include "emulator/suites/fragments.cuh"

namespace
{

/* CuTe numbers a matrix by columns, and takes B as (n, k). */
template <class Layout> layout by_columns(int row_count, bool transposed = false)
{
    return [=](int lane, int value) {
        int index = Layout()(lane, value);
        int row = index % row_count, col = index / row_count;
        return transposed ? cell{col, row} : cell{row, col};
    };
}

/* CuTe numbers the bits of a copy, once for those who give addresses and once for the receivers. */
template <class Instruction> layout loaded_by()
{
    using traits = cute::Copy_Traits<Instruction>;
    return [](int lane, int value) {
        int bit = typename traits::DstLayout()(lane, 16 * value);
        int source = cute::right_inverse(typename traits::SrcLayout())(bit);
        return cell{source % 32, source / 32 / 16};
    };
}

} // namespace

START_TEST(mma_agrees_with_cute)
{
    using traits = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    assert_mma_layouts(by_columns<traits::ALayout>(16), by_columns<traits::BLayout>(8, true),
                       by_columns<traits::CLayout>(16));
}
END_TEST

START_TEST(ldmatrix_agrees_with_cute)
{
    assert_ldmatrix_layout(false, loaded_by<cute::SM75_U32x4_LDSM_N>());
    assert_ldmatrix_layout(true, loaded_by<cute::SM75_U16x8_LDSM_T>());
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, mma_agrees_with_cute);
    tcase_add_test(tests, ldmatrix_agrees_with_cute);
}
