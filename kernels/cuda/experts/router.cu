/* The router, with a warp for each token. Its lane j holds choice j. */
#include "kernels/cuda/experts/operations.cuh"
#include "kernels/cuda/primitives/tile.cuh"
#include "kernels/cuda/products/decoders.cuh"
#include "kernels/cuda/products/product.cuh"
#include "kernels/cuda/products/weights.cuh"

namespace nb
{
namespace
{

constexpr int BLOCK_TOKENS = 4;

launch_geometry warp_per_token(int64_t token_count)
{
    return {grid_of(NB_CEIL_DIV(token_count, BLOCK_TOKENS)), BLOCK_TOKENS * WARP_LANES};
}

__device__ __forceinline__ int64_t token_of_warp()
{
    return int64_t{blockIdx.x} * BLOCK_TOKENS + threadIdx.x / WARP_LANES;
}

struct candidate {
    float logit;
    int expert;

    __device__ __forceinline__ bool precedes(candidate other) const
    {
        return logit > other.logit || (logit == other.logit && expert < other.expert);
    }
};

/* The first of the experts that come after `last`. A NaN counts as +inf, which keeps the order
 * total, and makes sure that the softmax meets it. */
__device__ __forceinline__ candidate next_choice(const float *logits, int count, candidate last)
{
    candidate best = {-INFINITY, count};
    for (int expert = lane_index(); expert < count; expert += WARP_LANES) {
        const candidate c = {fminf(logits[expert], INFINITY), expert};
        if (last.precedes(c) && c.precedes(best))
            best = c;
    }
    for (int distance = WARP_LANES / 2; distance > 0; distance /= 2) {
        const candidate c = {__shfl_xor_sync(ALL_LANES, best.logit, distance),
                             __shfl_xor_sync(ALL_LANES, best.expert, distance)};
        if (c.precedes(best))
            best = c;
    }
    return best;
}

/* One token's. The warp makes it together, each lane giving its choice, or -1. */
struct softmax {
    const float *logits;
    float scale, largest, sum = 0;

    __device__ __forceinline__ softmax(const nb_router &router, int64_t token, int choice)
        : logits(at<float>(router.logits, token, 0)), scale(router.logit_scale),
          largest(logits[__shfl_sync(ALL_LANES, choice, 0)])
    {
        if (router.normalizes_over_all) {
            for (int expert = lane_index(); expert < router.logits.cols; expert += WARP_LANES)
                sum += term(expert);
        } else if (choice >= 0) {
            sum = term(choice);
        }
        sum = lane_reduce(sum_of{}, sum, WARP_LANES);
    }

    __device__ __forceinline__ float term(int expert) const
    {
        return __expf(scale * (logits[expert] - largest));
    }

    __device__ __forceinline__ float operator[](int expert) const
    {
        return __fdividef(term(expert), sum);
    }
};

__global__ void route_kernel(const nb_routing routing, const nb_router router)
{
    const int64_t token = token_of_warp();
    if (token >= router.logits.rows)
        return;
    int choice = -1;
    candidate last = {INFINITY, -1};
    for (int j = 0; j < routing.choices.cols; j++) {
        last = next_choice(at<float>(router.logits, token, 0), static_cast<int>(router.logits.cols),
                           last);
        if (j == lane_index())
            choice = last.expert;
    }
    const softmax p(router, token, choice);
    if (choice < 0)
        return;
    *at<int32_t>(routing.choices, token, lane_index()) = choice;
    *at<float>(routing.weights, token, lane_index()) =
        p[choice] * value_or(router.expert_scales, choice, 1);
}

__global__ void route_backward_kernel(nb_tensor d_logits, nb_tensor d_weights, nb_tensor choices,
                                      const nb_router router)
{
    const int64_t token = token_of_warp();
    if (token >= router.logits.rows)
        return;
    const int choice =
        lane_index() < choices.cols ? *at<int32_t>(choices, token, lane_index()) : -1;
    const softmax p(router, token, choice);
    float dp = 0, mean_dp = 0;
    if (choice >= 0) {
        dp = *at<float>(d_weights, token, lane_index()) * value_or(router.expert_scales, choice, 1);
        mean_dp = p[choice] * dp;
    }
    mean_dp = lane_reduce(sum_of{}, mean_dp, WARP_LANES);

    bf16 *row = at<bf16>(d_logits, token, 0);
    for (int expert = lane_index(); expert < d_logits.cols; expert += WARP_LANES) {
        bool counts = router.normalizes_over_all && expert < router.logits.cols;
        row[expert] = __float2bfloat16(counts ? -p.scale * p[expert] * mean_dp : 0);
    }
    __syncwarp(); /* the chosen are written again, and by other lanes */
    if (choice >= 0)
        row[choice] = __float2bfloat16(p.scale * p[choice] * (dp - mean_dp));
}

} // namespace

void route(nb_stream *s, const nb_routing *routing, const nb_router *router)
{
    assert_unquantized(router->expert_scales);
    enqueue(s, "route", route_kernel, warp_per_token(router->logits.rows), *routing, *router);
}

void route_backward(nb_stream *s, nb_tensor dx, nb_tensor residual, nb_tensor d_weights,
                    const nb_routing *routing, const nb_router *router)
{
    if (!require_vectors(s, "route_backward", {dx}))
        return;
    arena memory(s);
    const nb_cuda_router_scratch scratch =
        nb_cuda_take_router_scratch(&memory, dx.rows, dx.cols, router->weight.rows);
    enqueue(s, "route_backward", route_backward_kernel, warp_per_token(dx.rows), scratch.d_logits,
            d_weights, routing->choices, *router);
    weight_stack stack;
    stack.add(&router->weight);
    multiply(s, dx, residual, {scratch.d_logits}, {load_slab(s, scratch.weight.data, stack, 0)});
}

} // namespace nb
