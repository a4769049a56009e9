#include "kernels/cpu/cpu.h"

#include <stdio.h>

#include "kernels/cpu/delta.h"
#include "kernels/cpu/experts.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/product.h"

/* An entry of a table is not told which table it is in, so each needs a device_open of its own. */
#define DEFINE_OPEN(name, isa, suffix, routines)                       \
    static nb_device *name(int index, int thread_count, nb_error *err) \
    {                                                                  \
        (void)index, (void)err;                                        \
        return open_device(isa, suffix, &(routines), thread_count);    \
    }

static nb_device *open_device(nb_isa isa, const char *suffix, const nb_routines *routines,
                              int thread_count)
{
    char kind[32];
    snprintf(kind, sizeof kind, "cpu %s%s", nb_isa_name(isa), suffix);
    return nb_host_device_new(kind, thread_count, routines);
}

DEFINE_OPEN(open_portable, NB_ISA_PORTABLE, "", nb_portable_routines[NB_F32])
DEFINE_OPEN(open_portable_bf16, NB_ISA_PORTABLE, " bf16", nb_portable_routines[NB_BF16])
#if defined(__x86_64__)
DEFINE_OPEN(open_avx2, NB_ISA_AVX2, "", nb_avx2_routines[NB_F32])
DEFINE_OPEN(open_avx2_bf16, NB_ISA_AVX2, " bf16", nb_avx2_routines[NB_BF16])
DEFINE_OPEN(open_avx512, NB_ISA_AVX512, "", nb_avx512_routines[NB_F32])
DEFINE_OPEN(open_avx512_bf16, NB_ISA_AVX512, " bf16", nb_avx512_routines[NB_BF16])
DEFINE_OPEN(open_bf16_dot, NB_ISA_AVX512, " bf16 dot", nb_bf16_dot_routines)
DEFINE_OPEN(open_amx, NB_ISA_AVX512, " bf16 amx", nb_amx_routines)
#elif defined(__aarch64__)
DEFINE_OPEN(open_neon, NB_ISA_NEON, "", nb_neon_routines[NB_F32])
DEFINE_OPEN(open_neon_bf16, NB_ISA_NEON, " bf16", nb_neon_routines[NB_BF16])
DEFINE_OPEN(open_bf16_dot, NB_ISA_NEON, " bf16 dot", nb_bf16_dot_routines)
#define open_amx NULL
#else
#define open_bf16_dot NULL
#define open_amx NULL
#endif

static double measure_peak_flops(nb_device *device)
{
    const nb_routines *routines = device->routines;
    return nb_host_measure_flops(device, routines->burn);
}

static nb_scratch_need greatest_need(const nb_device *device, const nb_kernel_limits *limits)
{
    const nb_routines *routines = device->routines;
    const nb_scratch_need needs[] = {
        nb_product_need(routines),           nb_rowwise_need(routines, limits),
        nb_linear_need(routines, limits),    nb_multiply_need(routines, limits),
        nb_attention_need(routines, limits), nb_head_loss_need(routines, limits),
        nb_delta_need(routines, limits),     nb_router_need(limits),
        nb_experts_need(routines, limits),   nb_sample_need(limits)};
    nb_scratch_need most = {0};
    for (size_t i = 0; i < NB_COUNT(needs); i++) {
        most.per_thread = NB_MAX(most.per_thread, NB_ROUND_UP(needs[i].per_thread, NB_MAX_LANES));
        most.shared = NB_MAX(most.shared, needs[i].shared);
    }
    return most;
}

static size_t scratch_bytes(const nb_device *device, const nb_kernel_limits *limits)
{
    nb_scratch_need need = greatest_need(device, limits);
    return (size_t)(device->thread_count * need.per_thread + need.shared) * sizeof(float);
}

static nb_stream *stream_open(nb_device *device, const nb_kernel_limits *limits, nb_error *err)
{
    nb_stream *s = nb_host_stream_new(device, limits, scratch_bytes(device, limits), err);
    if (s)
        s->thread_scratch_bytes = (size_t)greatest_need(device, limits).per_thread * sizeof(float);
    return s;
}

/* The tables differ only in the routines that their devices are opened with. */
#define CPU_KERNELS(dtype, open)                                                                 \
    NB_HOST_KERNELS, .activation_dtype = (dtype), .device_open = (open), .copy = nb_cpu_copy,    \
        .loss_chunk_rows = 1024, .skew_bytes = 64, .measure_peak_flops = measure_peak_flops,     \
        .scratch_bytes = scratch_bytes, .stream_open = stream_open, .embed = nb_cpu_embed,       \
        .rms_norm = nb_cpu_rms_norm, .rms_norm_backward = nb_cpu_rms_norm_backward,              \
        .linear = nb_cpu_linear, .linear_backward = nb_cpu_linear_backward, .rope = nb_cpu_rope, \
        .rope_backward = nb_cpu_rope_backward, .attention = nb_cpu_attention,                    \
        .attention_backward = nb_cpu_attention_backward, .glu = nb_cpu_glu,                      \
        .glu_backward = nb_cpu_glu_backward, .head_loss = nb_cpu_head_loss,                      \
        .accumulate = nb_cpu_accumulate, .scale = nb_cpu_scale, .scale_rows = nb_cpu_scale_rows, \
        .add = nb_cpu_add, .unzip_heads = nb_cpu_unzip_heads, .zip_heads = nb_cpu_zip_heads,     \
        .convolve = nb_cpu_convolve, .convolve_backward = nb_cpu_convolve_backward,              \
        .delta_rule = nb_cpu_delta_rule, .route = nb_cpu_route,                                  \
        .route_backward = nb_cpu_route_backward, .experts = nb_cpu_experts,                      \
        .experts_backward = nb_cpu_experts_backward, .add_gated = nb_cpu_add_gated,              \
        .add_gated_backward = nb_cpu_add_gated_backward,                                         \
        .delta_rule_backward = nb_cpu_delta_rule_backward, .add_to_rows = nb_cpu_add_to_rows,    \
        .gather_rows_backward = nb_cpu_gather_rows_backward, .multiply = nb_cpu_multiply,        \
        .drop = nb_cpu_drop, .dora_scales = nb_cpu_dora_scales, .dora = nb_cpu_dora,             \
        .dora_backward = nb_cpu_dora_backward, .cross_entropy = nb_cpu_cross_entropy,            \
        .sample = nb_cpu_sample, .attend_to_caches = nb_cpu_attend_to_caches,                    \
        .delta_state_period = NB_CHUNK_TOKENS

static const nb_kernels tables[NB_ISA_COUNT][2] = {
    [NB_ISA_PORTABLE] = {{CPU_KERNELS(NB_F32, open_portable)},
                         {CPU_KERNELS(NB_BF16, open_portable_bf16)}},
#if defined(__x86_64__)
    [NB_ISA_AVX2] = {{CPU_KERNELS(NB_F32, open_avx2)}, {CPU_KERNELS(NB_BF16, open_avx2_bf16)}},
    [NB_ISA_AVX512] = {{CPU_KERNELS(NB_F32, open_avx512)},
                       {CPU_KERNELS(NB_BF16, open_avx512_bf16)}},
#elif defined(__aarch64__)
    [NB_ISA_NEON] = {{CPU_KERNELS(NB_F32, open_neon)}, {CPU_KERNELS(NB_BF16, open_neon_bf16)}},
#endif
};

const nb_kernels *nb_cpu_kernels(nb_isa isa)
{
    return nb_cpu_supports(isa) ? &tables[isa][NB_F32] : NULL;
}

const nb_kernels *nb_cpu_bf16_kernels(nb_isa isa)
{
    return nb_cpu_supports(isa) ? &tables[isa][NB_BF16] : NULL;
}

const nb_kernels *nb_cpu_bf16_dot_kernels(void)
{
    static const nb_kernels table = {CPU_KERNELS(NB_BF16, open_bf16_dot)};
    return nb_cpu_has_bf16_dot() ? &table : NULL;
}

const nb_kernels *nb_cpu_amx_kernels(void)
{
    static const nb_kernels table = {CPU_KERNELS(NB_BF16, open_amx)};
    return nb_cpu_has_amx() ? &table : NULL;
}
