/* Pins what the warp instructions compute. A layout that kernels and emulator both got wrong would
 * pass every other test, so ../cute/ checks the same against NVIDIA's own description. */
#include "emulator/suites/fragments.cuh"

namespace
{

/* The first cell of each lane, written out. Its other values lie at fixed offsets from that. */
constexpr int GROUP[32] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3,
                           4, 4, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7};
constexpr int PAIR[32] = {0, 2, 4, 6, 0, 2, 4, 6, 0, 2, 4, 6, 0, 2, 4, 6,
                          0, 2, 4, 6, 0, 2, 4, 6, 0, 2, 4, 6, 0, 2, 4, 6};

layout offset_from(const int *rows, const int *cols, const std::vector<cell> &offsets)
{
    return [=](int lane, int value) {
        cell offset = offsets[size_t(value)];
        return cell{rows[lane] + offset.row, cols[lane] + offset.col};
    };
}

/* Each lane offers its number. A row of `out` has what the 32 lanes got from one instruction. */
__global__ void shuffle_every_way(int (*out)[32])
{
    int lane = int(threadIdx.x);
    out[0][lane] = __shfl_sync(~0U, lane, 11, 8);
    out[1][lane] = __shfl_up_sync(~0U, lane, 3, 8);
    out[2][lane] = __shfl_down_sync(~0U, lane, 3, 8);
    out[3][lane] = __shfl_xor_sync(~0U, lane, 9, 8);
    out[4][lane] = int(__ballot_sync(~0U, lane % 4 == 1 ? 7 : 0));
}

} // namespace

START_TEST(mma_has_the_documented_fragments)
{
    assert_mma_layouts(
        offset_from(GROUP, PAIR, {{0, 0}, {0, 1}, {8, 0}, {8, 1}, {0, 8}, {0, 9}, {8, 8}, {8, 9}}),
        offset_from(PAIR, GROUP, {{0, 0}, {1, 0}, {8, 0}, {9, 0}}),
        offset_from(GROUP, PAIR, {{0, 0}, {0, 1}, {8, 0}, {8, 1}}));
}
END_TEST

START_TEST(ldmatrix_has_the_documented_fragments)
{
    std::vector<cell> plain = {{0, 0}, {0, 1}, {8, 0}, {8, 1}, {16, 0}, {16, 1}, {24, 0}, {24, 1}};
    std::vector<cell> trans = {{0, 0}, {1, 0}, {8, 0}, {9, 0}, {16, 0}, {17, 0}, {24, 0}, {25, 0}};
    assert_ldmatrix_layout(false, offset_from(GROUP, PAIR, plain));
    assert_ldmatrix_layout(true, offset_from(PAIR, GROUP, trans));
}
END_TEST

START_TEST(shuffles_keep_to_their_segments)
{
    int *out = allocate<int>(5 * 32);
    run(shuffle_every_way, 1, 32, 0, reinterpret_cast<int(*)[32]>(out));
    const std::vector<int> first_two_segments[] = {
        {3, 3, 3, 3, 3, 3, 3, 3, 11, 11, 11, 11, 11, 11, 11, 11},
        {0, 1, 2, 0, 1, 2, 3, 4, 8, 9, 10, 8, 9, 10, 11, 12},
        {3, 4, 5, 6, 7, 5, 6, 7, 11, 12, 13, 14, 15, 13, 14, 15},
        {0, 1, 2, 3, 4, 5, 6, 7, 1, 0, 3, 2, 5, 4, 7, 6},
        std::vector<int>(16, 0x22222222),
    };
    for (size_t row = 0; row < 5; row++)
        ck_assert_msg(download(out + 32 * row, 16) == first_two_segments[row], "row %zu", row);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, mma_has_the_documented_fragments);
    tcase_add_test(tests, ldmatrix_has_the_documented_fragments);
    tcase_add_test(tests, shuffles_keep_to_their_segments);
}
