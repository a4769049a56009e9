/* Products in which each row meets the matrix of its own expert. A row is one choice of one token,
 * and an expert's rows lie together. */
#pragma once

#include "kernels/cuda/primitives/tile.cuh"
#include "kernels/cuda/runtime/stream.cuh"

namespace nb::grouped
{

constexpr int MAX_EXPERTS = 512;
/* Sums advance by this many terms, and both sizes of an expert's weight are multiples of it. */
constexpr int STEP = 64;
constexpr int TILE_ROWS = NB_CUDA_EXPERTS_TILE_ROWS, TILE_COLS = NB_CUDA_EXPERTS_TILE_COLS;

using tile = nb_cuda_expert_tile;
using sorted_rows = nb_cuda_sorted_rows;

void sort_rows(nb_stream *s, const sorted_rows &sorted, const nb_routing &routing);

/* The values of each row, in whole vectors. */
struct row_values {
    nb_tensor t;
    bool is_by_token = false; /* a token's rows share one row of t */

    __device__ __forceinline__ int index_of(const sorted_rows &sorted, int row) const
    {
        return is_by_token ? sorted.tokens[row] : row;
    }
};

inline row_values by_token(nb_tensor t)
{
    return {t, true};
}

/* m = gate sigmoid(gate (linear + cubic gate^2)) (up + up_offset), of a gate that is cut off above
 * `limit` and an up that is cut off beyond it on both sides. */
struct glu_form {
    float linear, cubic, limit, up_offset;
};

/* The GLU that a product passes through. Its y is then [rows, 2 F], for gate and up.
 *
 * Forward, y is the product and m its GLU. Backward, the product is the gradient of m but for the
 * row's weight. y turns into its gradient, and m is made again, times that weight. */
struct fused_glu {
    glu_form form;
    nb_tensor m;    /* may be absent */
    nb_tensor dots; /* backward: the dot product of m with the product, in a part for each tile */
};

enum class direction {
    forward,  /* y = x W^T + u B^T + bias */
    backward, /* y = x W + u A */
};

/* u is the LoRA's narrow product in that direction, and is not read if the part has no LoRA. */
void multiply(nb_stream *s, direction way, const sorted_rows &sorted, nb_tensor y, row_values x,
              const nb_linear_part &part, nb_tensor u, const fused_glu *glu = nullptr);

/* u = scale x A^T forward, or scale x B backward. Zeros fill its last vector. */
void project(nb_stream *s, direction way, const sorted_rows &sorted, nb_tensor u, row_values x,
             const nb_linear_part &part, float scale);

/* Each expert's dA = du^T x and dB = dy^T u, or the gradients grow by those. */
void make_lora_gradients(nb_stream *s, const sorted_rows &sorted, const nb_linear_part &part,
                         row_values x, nb_tensor u, row_values dy, nb_tensor du, bool adds);

} // namespace nb::grouped
