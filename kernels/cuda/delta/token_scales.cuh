/* The numbers that belong to each token of a chunk: its gates, its decays, and what makes its q and
 * k unit vectors. The tensor cores take q and k as they are, which rounds nothing, and these scales
 * are applied to fp32 sums. */
#pragma once

#include "kernels/cuda/delta/chunks.cuh"
#include "kernels/cuda/rows/glu.cuh"

namespace nb::delta
{

constexpr float LOG2_E = 1.44269504F;
constexpr float INVERSE_ROOT_OF_HEAD = 0.0883883476F;
static_assert(HEAD == 128);

/* A state that decays by e^-20 is lost in the rounding of what is added to it. Holding stronger
 * decays there keeps sums of logarithms precise, and gives those gates a gradient of exactly 0. */
constexpr float LOWEST_LOG_DECAY = -20;

/* Of a weight that is not quantized. */
__device__ __forceinline__ float value_at(const nb_weight &w, int index)
{
    if (w.format == NB_WEIGHT_BF16)
        return __bfloat162float(static_cast<const bf16 *>(w.values)[index]);
    if (w.format == NB_WEIGHT_F16)
        return __half2float(static_cast<const __half *>(w.values)[index]);
    return static_cast<const float *>(w.values)[index];
}

/* Zeros leave the state as it is. */
struct gate {
    float strength, log_decay;
    float odds_against; /* (1 - strength) / strength, but finite */
    float decay_slope;  /* of log_decay, by a */
};

/* For thread t, token t's. */
__device__ __forceinline__ gate own_gate(const segment &call, chunk c, int head)
{
    if (thread_index() >= c.token_count())
        return {};
    const bf16 *row = at<bf16>(call.gates, c.first + thread_index(), 0);
    float b = __bfloat162float(row[head]);
    float a =
        __bfloat162float(row[call.head_count() + head]) + value_at(call.rule.step_biases, head);
    float rate = expf(value_at(call.rule.decay_logs, head));
    float log_decay = -rate * (fmaxf(a, 0) + log1pf(expf(-fabsf(a))));
    bool is_held = log_decay < LOWEST_LOG_DECAY;
    return {sigmoid(b), is_held ? LOWEST_LOG_DECAY : log_decay, __expf(fminf(-b, 80)),
            is_held ? 0 : -rate * sigmoid(a)};
}

/* In shared memory. */
struct alignas(16) token_scales {
    float strength[CHUNK], odds_against[CHUNK], decay_slope[CHUNK];
    float log_decay[CHUNK], log_decay_sum[CHUNK]; /* to base 2; the sum includes the token's own */
    float q_unit[CHUNK], k_unit[CHUNK];

    /* The whole block fills it, from tiles that have arrived. It ends with a barrier. */
    __device__ __forceinline__ void fill(gate own, tile_rows q, tile_rows k)
    {
        static_assert(CHUNK_THREADS == 2 * CHUNK);
        int token = thread_index() % CHUNK;
        bool is_first_half = thread_index() < CHUNK;
        float squares = 1e-6F;
        for (int col = 0; col < HEAD; col += VECTOR_VALUES) {
            float8 x = load((is_first_half ? q : k).at(token, col));
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                squares += x[i] * x[i];
        }
        (is_first_half ? q_unit : k_unit)[token] = rsqrtf(squares);
        if (is_first_half) {
            strength[token] = own.strength;
            odds_against[token] = own.odds_against;
            decay_slope[token] = own.decay_slope;
            log_decay[token] = own.log_decay * LOG2_E;
        }
        __syncthreads();
        if (is_first_half) {
            float sum = 0;
            for (int t = 0; t <= token; t++)
                sum += log_decay[t];
            log_decay_sum[token] = sum;
        }
        __syncthreads();
    }

    __device__ float q_scale(int i) const
    {
        return q_unit[i] * INVERSE_ROOT_OF_HEAD;
    }
    /* e_i */
    __device__ float decay_to(int i) const
    {
        return exp2_approx(log_decay_sum[i]);
    }
    /* D_ij if j <= i. Otherwise it is 1 rather than huge, so that it leaves a zero as it is. */
    __device__ float decay_between(int j, int i) const
    {
        return exp2_approx(fminf(log_decay_sum[i] - log_decay_sum[j], 0));
    }
    /* f_j */
    __device__ float decay_from(int j) const
    {
        return decay_between(j, CHUNK - 1);
    }
};

} // namespace nb::delta
