/* The two passes of the experts, a segment of tokens at a time. For a row of weight w:
 *
 *   gate_up = GateUp(x)       m = glu(gate_up)                  y += w Down(m)
 *   dm = Down^T(dy)           d_gate_up = glu^T(w dm)           dx += GateUp^T(d_gate_up)
 *
 * w is left out of dm, so that its own gradient is dm . m + dy . Down's bias. The backward pass
 * then needs neither Down's output nor a product that makes it again. */
#include "kernels/cuda/experts/grouped.cuh"
#include "kernels/cuda/experts/operations.cuh"
#include "kernels/cuda/primitives/vector.cuh"
#include "kernels/cuda/runtime/scratch.cuh"
#include "kernels/gate.h"

namespace nb
{
namespace
{

using namespace grouped;

constexpr int MAX_CHOSEN = 16;
constexpr int64_t SEGMENT = NB_CUDA_EXPERTS_SEGMENT_TOKENS;
constexpr int D_WEIGHTS_THREADS = 256;

/* y[t] = residual[t] + the outputs of t's rows in the order of its choices, each times its weight
 * unless those are absent. */
__global__ void sum_choices_kernel(const vector_grid grid, nb_tensor y, nb_tensor residual,
                                   nb_tensor outputs, const int32_t *rows, nb_tensor weights)
{
    const int64_t token = grid.row(), col = grid.col();
    if (col >= grid.cols)
        return;
    float8 sum = residual.data ? load(at<bf16>(residual, token, col)) : float8{};
#pragma unroll 4
    for (int j = 0; j < weights.cols; j++)
        add_scaled(sum, weights.data ? *at<float>(weights, token, j) : 1,
                   load(at<bf16>(outputs, rows[token * weights.cols + j], col)));
    store(at<bf16>(y, token, col), sum);
}

/* A warp for each choice. */
__global__ void d_weights_kernel(nb_tensor d_weights, nb_tensor dots, const int32_t *rows,
                                 nb_tensor dy, const nb_weight bias, nb_tensor choices)
{
    const unsigned choice = (blockIdx.x * blockDim.x + threadIdx.x) / WARP_LANES;
    const auto chosen_count = static_cast<unsigned>(choices.cols);
    const unsigned token = choice / chosen_count, j = choice % chosen_count;
    if (token >= choices.rows)
        return;
    float sum = 0;
    for (int part = lane_index(); part < dots.cols; part += WARP_LANES)
        sum += *at<float>(dots, rows[choice], part);
    if (bias.format) {
        const int64_t first = *at<int32_t>(choices, token, j) * dy.cols;
        for (int col = lane_index() * VECTOR_VALUES; col < dy.cols;
             col += WARP_LANES * VECTOR_VALUES)
            sum += dot(load(at<bf16>(dy, token, col)), load(bias, first + col));
    }
    sum = lane_reduce(sum_of{}, sum, WARP_LANES);
    if (lane_index() == 0)
        *at<float>(d_weights, token, j) = sum;
}

glu_form form_of(const nb_experts &e)
{
    const nb_gate gate = nb_gate_of(e.activation);
    NB_ASSERT(gate.carries_x);
    if (e.clamp.limit > 0)
        return {e.clamp.slope, gate.cubic, e.clamp.limit, 1};
    return {gate.linear, gate.cubic, INFINITY, 0};
}

/* The tokens from `first` on that are in scratch memory together. */
struct segment : nb_cuda_experts_scratch {
    int64_t first, token_count;
    nb_routing routing;
    nb_tensor gate_up;

    segment(nb_stream *s, int64_t first_token, nb_tensor x, const nb_routing &all,
            const nb_experts &e)
        : first(first_token), token_count(NB_MIN(SEGMENT, x.rows - first)),
          routing{part_of(all.choices), part_of(all.weights)},
          gate_up(nb_tensor_rows(e.kept_gate_up, first * e.sizes.chosen_count,
                                 token_count * e.sizes.chosen_count))
    {
        arena memory(s);
        int64_t rank = NB_MAX(e.gate_up.a.rows, e.down.a.rows) / e.sizes.count;
        static_cast<nb_cuda_experts_scratch &>(*this) =
            nb_cuda_take_experts_scratch(&memory, token_count, x.cols, e.sizes, rank);
    }

    nb_tensor part_of(nb_tensor t) const
    {
        return t.data ? nb_tensor_rows(t, first, token_count) : t;
    }
};

void sum_choices(nb_stream *s, const segment &g, nb_tensor y, nb_tensor residual, bool is_weighted)
{
    nb_tensor weights = g.routing.weights;
    if (!is_weighted)
        weights.data = nullptr;
    const vector_grid grid(y.rows, y.cols);
    enqueue(s, "the sum of a token's experts", sum_choices_kernel, grid.geometry(), grid, y,
            residual, g.outputs, g.sorted.rows, weights);
}

void apply(nb_stream *s, const segment &g, nb_tensor y, row_values x, const nb_linear_part &part,
           float lora_scale, const fused_glu *glu = nullptr)
{
    if (part.a.data)
        project(s, direction::forward, g.sorted, g.u, x, part, lora_scale);
    multiply(s, direction::forward, g.sorted, y, x, part, g.u, glu);
}

/* x is read only by a LoRA's gradients, and last, as the product may make it. */
void apply_backward(nb_stream *s, const segment &g, nb_tensor dx, row_values dy, row_values x,
                    const nb_linear_part &part, float lora_scale, const fused_glu *glu = nullptr)
{
    if (part.a.data)
        project(s, direction::backward, g.sorted, g.du, dy, part, lora_scale);
    multiply(s, direction::backward, g.sorted, dx, dy, part, g.du, glu);
    if (!part.a.data)
        return;
    project(s, direction::forward, g.sorted, g.u, x, part, lora_scale);
    make_lora_gradients(s, g.sorted, part, x, g.u, dy, g.du, g.first > 0);
}

bool check_width(const char *name, int64_t width, nb_error *err)
{
    return width % STEP == 0 ||
           nb_fail(err,
                   "the model's experts have %s of %lld, but on a GPU it must be a multiple of %d; "
                   "use --device cpu",
                   name, static_cast<long long>(width), STEP);
}

/* The hidden size is no part of check_experts, as a router alone takes any. */
bool require_tiles(nb_stream *s, nb_tensor x, std::initializer_list<nb_tensor> others)
{
    nb_error err;
    if (!check_width("a hidden size", x.cols, &err))
        refuse(s, "%s", err.message);
    return require_vectors(s, "experts", {x}) && require_vectors(s, "experts", others);
}

} // namespace

bool check_experts(const nb_kernel_limits &limits, nb_error *err)
{
    const nb_expert_sizes sizes = limits.experts;
    if (sizes.count > MAX_EXPERTS || sizes.chosen_count > MAX_CHOSEN)
        return nb_fail(
            err,
            "the model gives each token %d of %d experts, but on a GPU the most is %d of "
            "%d; use --device cpu",
            sizes.chosen_count, sizes.count, MAX_CHOSEN, MAX_EXPERTS);
    return check_width("an intermediate size", sizes.width, err);
}

void experts(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_routing *routing,
             const nb_experts *e)
{
    if (!require_tiles(s, x, {y, residual, e->kept_gate_up}))
        return;
    for (int64_t first = 0; first < x.rows; first += SEGMENT) {
        const segment g(s, first, x, *routing, *e);
        const fused_glu glu = {form_of(*e), y.data ? g.m : nb_tensor{}, {}};
        sort_rows(s, g.sorted, g.routing);
        apply(s, g, g.gate_up, by_token(g.part_of(x)), e->gate_up, e->lora_scale, &glu);
        if (!y.data)
            continue;
        apply(s, g, g.outputs, {g.m}, e->down, e->lora_scale);
        sum_choices(s, g, g.part_of(y), g.part_of(residual), true);
    }
}

void experts_backward(nb_stream *s, nb_tensor dx, nb_tensor d_weights, nb_tensor dy, nb_tensor x,
                      const nb_routing *routing, const nb_experts *e)
{
    if (!require_tiles(s, x, {dx, dy, e->kept_gate_up}))
        return;
    NB_ASSERT(x.rows > 0);
    for (int64_t first = 0; first < x.rows; first += SEGMENT) {
        const segment g(s, first, x, *routing, *e);
        /* Down's LoRA gets the rows' weights with m, as they are not in dy. */
        const fused_glu glu = {form_of(*e), e->down.a.data ? g.m : nb_tensor{}, g.dots};
        sort_rows(s, g.sorted, g.routing);
        apply_backward(s, g, g.gate_up, by_token(g.part_of(dy)), {g.m}, e->down, e->lora_scale,
                       &glu);
        apply_backward(s, g, g.outputs, {g.gate_up}, by_token(g.part_of(x)), e->gate_up,
                       e->lora_scale);
        sum_choices(s, g, g.part_of(dx), {}, false);
        enqueue(
            s, "the gradient of the routing's weights", d_weights_kernel,
            {grid_of(NB_CEIL_DIV(g.dots.rows * WARP_LANES, D_WEIGHTS_THREADS)), D_WEIGHTS_THREADS},
            g.part_of(d_weights), g.dots, g.sorted.rows, g.part_of(dy), e->down.bias,
            g.routing.choices);
    }
}

} // namespace nb
