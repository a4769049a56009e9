/* Holds the emulator's mma and ldmatrix to layouts that come from elsewhere. */
#pragma once

#include "emulator/suites/rig.h"

struct cell {
    int row, col;
};

/* Which cell a lane's nth value is. Values count the halves of its registers, low half first. */
using layout = std::function<cell(int lane, int value)>;

__global__ inline void multiply_once(float *c, const uint32_t *a, const uint32_t *b)
{
    size_t lane = threadIdx.x;
    mma(c + 4 * lane, a + 4 * lane, b + 2 * lane);
}

/* Shared memory holds 32 rows of 8 values, numbered from 0, and lane l points at row l. */
__global__ inline void load_once(uint32_t *out, bool transposed)
{
    size_t lane = threadIdx.x;
    uint16_t *row = static_cast<uint16_t *>(shared_memory()) + 8 * lane;
    for (size_t col = 0; col < 8; col++)
        row[col] = uint16_t(8 * lane + col);
    __syncwarp();
    (transposed ? ldmatrix_trans : ldmatrix)(out + 4 * lane, row);
}

template <class T, class Matrix>
std::vector<T> distribute(const layout &where, int value_count, Matrix matrix)
{
    std::vector<T> values;
    for (int lane = 0; lane < 32; lane++) {
        for (int value = 0; value < value_count; value++) {
            cell at = where(lane, value);
            values.push_back(T(float(matrix(at.row, at.col))));
        }
    }
    return values;
}

/* A is (m, k), B is (k, n) and C is (m, n). The numbers are small integers, so sums are exact, and
 * no two in A or in B are equal, so a misplaced one shows. */
inline void assert_mma_layouts(const layout &in_a, const layout &in_b, const layout &in_c)
{
    auto a = [](int m, int k) { return (16 * m + k) * 77 % 257; };
    auto b = [](int k, int n) { return (8 * k + n) * 29 % 131 - 60; };
    auto before = [](int m, int n) { return 8 * m + n; };
    auto after = [&](int m, int n) {
        int sum = before(m, n);
        for (int k = 0; k < 16; k++)
            sum += a(m, k) * b(k, n);
        return sum;
    };
    float *c = upload(distribute<float>(in_c, 4, before));
    run(multiply_once, 1, 32, 0, c,
        reinterpret_cast<uint32_t *>(upload(distribute<__nv_bfloat16>(in_a, 8, a))),
        reinterpret_cast<uint32_t *>(upload(distribute<__nv_bfloat16>(in_b, 4, b))));
    ck_assert(download(c, 128) == distribute<float>(in_c, 4, after));
}

/* A cell's row is the lane that gave the address, and its column counts from that address. */
inline void assert_ldmatrix_layout(bool transposed, const layout &loaded)
{
    uint16_t *out = allocate<uint16_t>(256);
    run(load_once, 1, 32, 512, reinterpret_cast<uint32_t *>(out), transposed);
    auto number = [](int row, int col) { return 8 * row + col; };
    ck_assert(download(out, 256) == distribute<uint16_t>(loaded, 8, number));
}
