/* What becomes of a grouped product's sums. They lie in shared memory, unrounded, where each thread
 * takes whole vectors of one column. */
#pragma once

#include "kernels/cuda/experts/grouped.cuh"
#include "kernels/cuda/rows/glu.cuh"

namespace nb::grouped
{

constexpr int THREADS = 128;
constexpr int PANEL_COUNT = 2, PANEL_COLS = TILE_COLS / PANEL_COUNT;

struct alignas(16) tile_sums {
    /* The pairs that half a warp stores from four rows then cover all banks. */
    static constexpr int STRIDE = TILE_COLS + VECTOR_VALUES;
    float values[TILE_ROWS * STRIDE];

    __device__ __forceinline__ float *at(int row, int col)
    {
        return values + row * STRIDE + col;
    }
};

struct outputs {
    nb_tensor y;
    int count; /* of the product's columns */
    bool has_glu;
    fused_glu glu;
    /* Into the GLU, a tile's panels are of gate and of up. Otherwise they lie side by side. */
    int tile_step = TILE_COLS, panel_step = PANEL_COLS, tiles_across;
    nb_weight bias = {};
    float scale = 1;

    outputs(direction way, nb_tensor to, int64_t col_count, const fused_glu *through)
        : y(to), count(static_cast<int>(col_count)), has_glu(through != nullptr),
          glu(through ? *through : fused_glu{}), tiles_across(NB_CEIL_DIV(count, TILE_COLS))
    {
        if (has_glu && way == direction::forward) {
            tile_step = PANEL_COLS;
            panel_step = count / 2;
        }
    }

    __device__ __forceinline__ int first_of(int across, int panel) const
    {
        return across * tile_step + panel * panel_step;
    }

    __device__ __forceinline__ float8 bias_at(int expert, int col) const
    {
        return bias.format ? load(bias, int64_t{expert} * count + col) : float8{};
    }
};

/* A value of m, and its derivatives. */
struct gated_value {
    float m, by_gate, by_up;
};

/* It compares where fminf would lose a NaN. */
__device__ __forceinline__ gated_value apply_glu(const glu_form &form, float gate, float up)
{
    const bool cuts_gate = gate > form.limit, cuts_up = fabsf(up) > form.limit;
    gate = cuts_gate ? form.limit : gate;
    up = (cuts_up ? copysignf(form.limit, up) : up) + form.up_offset;
    float open = sigmoid(gate * (form.linear + form.cubic * gate * gate));
    float slope = open * (1 + gate * (form.linear + 3 * form.cubic * gate * gate) * (1 - open));
    return {gate * open * up, cuts_gate ? 0 : slope * up, cuts_up ? 0 : gate * open};
}

__device__ __forceinline__ void store_sums(const outputs &out, tile_sums &sums, tile own,
                                           int across)
{
    constexpr int ROW_THREADS = TILE_COLS / VECTOR_VALUES;
    const int col = thread_index() % ROW_THREADS * VECTOR_VALUES, output = across * TILE_COLS + col;
    if (output >= out.count)
        return;
    const float8 bias = out.bias_at(own.expert, output);
    for (int row = thread_index() / ROW_THREADS; row < own.row_count;
         row += THREADS / ROW_THREADS) {
        float8 y = bias;
        add_scaled(y, out.scale, load(sums.at(row, col)));
        store(at<bf16>(out.y, own.first_row + row, output), y);
    }
}

__device__ __forceinline__ void store_through_glu(const outputs &out, tile_sums &sums, tile own,
                                                  int across)
{
    constexpr int ROW_THREADS = PANEL_COLS / VECTOR_VALUES;
    const int col = thread_index() % ROW_THREADS * VECTOR_VALUES;
    const int gate_col = out.first_of(across, 0) + col, up_col = out.first_of(across, 1) + col;
    const float8 gate_bias = out.bias_at(own.expert, gate_col);
    const float8 up_bias = out.bias_at(own.expert, up_col);
    for (int row = thread_index() / ROW_THREADS; row < own.row_count;
         row += THREADS / ROW_THREADS) {
        float8 gate = gate_bias, up = up_bias, m;
        add_scaled(gate, 1, load(sums.at(row, col)));
        add_scaled(up, 1, load(sums.at(row, PANEL_COLS + col)));
        store(at<bf16>(out.y, own.first_row + row, gate_col), gate);
        store(at<bf16>(out.y, own.first_row + row, up_col), up);
        if (!out.glu.m.data)
            continue;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            m[i] = apply_glu(out.glu.form, gate[i], up[i]).m;
        store(at<bf16>(out.glu.m, own.first_row + row, gate_col), m);
    }
}

__device__ __forceinline__ void store_through_glu_backward(const outputs &out, tile_sums &sums,
                                                           tile own, int across,
                                                           const float *weights)
{
    constexpr int ROW_THREADS = TILE_COLS / VECTOR_VALUES, ROUND_ROWS = THREADS / ROW_THREADS;
    const int col = thread_index() % ROW_THREADS * VECTOR_VALUES;
    const int gate_col = across * TILE_COLS + col, up_col = out.count + gate_col;
    auto is_inside = [&](int row) { return row < own.row_count && gate_col < out.count; };

    /* A row is read a round ahead. The compiler cannot move those loads above the stores itself. */
    uint4 next_gate = {}, next_up = {};
    float next_weight = 0;
    auto fetch = [&](int row) {
        if (!is_inside(row))
            return;
        next_gate = load_bits(at<bf16>(out.y, own.first_row + row, gate_col));
        next_up = load_bits(at<bf16>(out.y, own.first_row + row, up_col));
        next_weight = weights[own.first_row + row];
    };
    fetch(thread_index() / ROW_THREADS);
    for (int first = 0; first < own.row_count; first += ROUND_ROWS) {
        const int row = first + thread_index() / ROW_THREADS;
        const float8 gate = widen(next_gate), up = widen(next_up);
        const float weight = next_weight;
        fetch(row + ROUND_ROWS);
        float dot = 0;
        if (is_inside(row)) {
            const float8 dm = load(sums.at(row, col));
            float8 d_gate, d_up, m;
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++) {
                const gated_value value = apply_glu(out.glu.form, gate[i], up[i]);
                dot += dm[i] * value.m;
                d_gate[i] = weight * dm[i] * value.by_gate;
                d_up[i] = weight * dm[i] * value.by_up;
                m[i] = weight * value.m;
            }
            store(at<bf16>(out.y, own.first_row + row, gate_col), d_gate);
            store(at<bf16>(out.y, own.first_row + row, up_col), d_up);
            if (out.glu.m.data)
                store(at<bf16>(out.glu.m, own.first_row + row, gate_col), m);
        }
        dot = lane_reduce(sum_of{}, dot, ROW_THREADS);
        if (col == 0 && row < own.row_count)
            *at<float>(out.glu.dots, own.first_row + row, across) = dot;
    }
}

} // namespace nb::grouped
