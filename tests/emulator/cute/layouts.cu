/* Holds the emulator's fragments to the layouts in CuTe, which NVIDIA's own kernels are built on.
 */
#include <cute/tensor.hpp>

#include "emulator/suites/fragments.cuh"
#include "kernels/cuda/primitives/warpgroup.cuh"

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

START_TEST(swizzled_rows_agree_with_cute)
{
    using namespace cute;
    static nb::swizzled_block<32, 128> block;
    auto *start = reinterpret_cast<bfloat16_t *>(block[0].data);
    auto by_rows =
        make_tensor(make_smem_ptr(start),
                    tile_to_shape(GMMA::Layout_K_SW128_Atom<bfloat16_t>(), Shape<_32, _128>()));
    auto by_cols =
        make_tensor(make_smem_ptr(start), tile_to_shape(GMMA::Layout_MN_SW128_Atom<bfloat16_t>(),
                                                        Shape<_128, _32>(), Step<_2, _1>()));
    for (int i = 0; i < 32 * 128; i++) {
        ck_assert_ptr_eq(block[0].at(i / 128, i % 128), &by_rows(i / 128, i % 128));
        ck_assert_ptr_eq(block[0].at(i / 128, i % 128), &by_cols(i % 128, i / 128));
    }
}
END_TEST

/* The emulator gives each warp 16 rows, in mma's fragments side by side. */
START_TEST(a_warpgroup_has_the_fragments_of_four_warps)
{
    using warp = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    for (int thread = 0; thread < 128; thread++) {
        for (int value = 0; value < 32; value++) {
            cell a = by_columns<cute::GMMA::ALayout_64x16>(64)(thread, value % 8);
            cell own_a = by_columns<warp::ALayout>(16)(thread % 32, value % 8);
            ck_assert(a.row == thread / 32 * 16 + own_a.row && a.col == own_a.col);
            cell c = by_columns<cute::GMMA::CLayout_64x64>(64)(thread, value);
            cell own_c = by_columns<warp::CLayout>(16)(thread % 32, value % 4);
            ck_assert(c.row == thread / 32 * 16 + own_c.row && c.col == value / 4 * 8 + own_c.col);
        }
    }
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, mma_agrees_with_cute);
    tcase_add_test(tests, ldmatrix_agrees_with_cute);
    tcase_add_test(tests, swizzled_rows_agree_with_cute);
    tcase_add_test(tests, a_warpgroup_has_the_fragments_of_four_warps);
}
