#include "emulated.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/backend/cuda_loader.h"
#include "kernels/plain/fp8_twin.h"

void emulate(const char *name, const char *value)
{
    char *variable = nb_format("CUDA_EMULATOR_%s", name);
    ck_assert_int_eq(setenv(variable, value, 1), 0);
    free(variable);
}

const nb_cuda_module *emulated_module(void)
{
    static const nb_cuda_module *module;
    nb_error err;
    if (!module)
        ASSERT_OK(module = nb_load_cuda_module(NB_EMULATED_MODULE, &err), err);
    return module;
}

static bool is_fp8;

void multiply_in_fp8(void)
{
    is_fp8 = true;
}

const nb_kernels *emulated_kernels(void)
{
    return is_fp8 ? emulated_module()->fp8_kernels : emulated_module()->kernels;
}

nb_rig_target emulated_target(void)
{
    return (nb_rig_target){.kernels = emulated_kernels(), .thread_count = 1, .precision = NB_BF16};
}

void assert_matches(const nb_case *c, const nb_kernels *twin)
{
    twin = is_fp8 ? nb_fp8_twin_of(twin) : twin;
    nb_rig expected =
        nb_case_run(c, (nb_rig_target){.kernels = twin, .thread_count = 1, .precision = NB_BF16});
    nb_rig actual = nb_case_run(c, emulated_target());
    ck_assert_msg(!expected.failed, "%s: %s", c->name, expected.error.message);
    ck_assert_msg(!actual.failed, "%s: %s", c->name, actual.error.message);
    nb_error err;
    double worst = 0;
    ck_assert_msg(nb_results_match(&actual.results, &expected.results, NB_BF16, &worst, &err),
                  "%s: %s", c->name, err.message);
    nb_rig_close(&actual);
    nb_rig_close(&expected);
}

gpu gpu_open(int index, const nb_kernel_limits *limits)
{
    nb_error err;
    gpu g = {.op = emulated_kernels()};
    ASSERT_OK(g.device = g.op->device_open(index, 1, &err), err);
    ASSERT_OK(g.s = g.op->stream_open(g.device, limits, &err), err);
    return g;
}

void gpu_close(const gpu *g)
{
    g->op->stream_close(g->s);
    g->op->device_close(g->device);
}

void gpu_wait(const gpu *g)
{
    nb_error err;
    ASSERT_OK(g->op->synchronize(g->s, &err), err);
}

void *gpu_bytes(const gpu *g, size_t size_bytes)
{
    nb_error err;
    void *memory = g->op->allocate(g->device, size_bytes, &err);
    ASSERT_OK(memory, err);
    return memory;
}

nb_tensor gpu_matrix(const gpu *g, nb_dtype dtype, int64_t rows, int64_t cols)
{
    return nb_matrix(gpu_bytes(g, (size_t)(rows * cols) * nb_dtype_size(dtype)), dtype, rows, cols);
}

void gpu_write(const gpu *g, void *device_memory, const void *host, size_t size_bytes)
{
    g->op->upload(g->s, device_memory, host, size_bytes);
    gpu_wait(g);
}

void gpu_read(const gpu *g, void *host, const void *device_memory, size_t size_bytes)
{
    g->op->download(g->s, host, device_memory, size_bytes);
    gpu_wait(g);
}

nb_tensor gpu_matrix_of(const gpu *g, nb_dtype dtype, int64_t rows, int64_t cols,
                        const void *values)
{
    nb_tensor t = gpu_matrix(g, dtype, rows, cols);
    gpu_write(g, t.data, values, (size_t)(rows * cols) * nb_dtype_size(dtype));
    return t;
}

nb_forest gpu_roots(const gpu *g, const int32_t *lengths, int32_t count)
{
    nb_limb *limbs = nb_alloc((size_t)count, sizeof *limbs);
    for (int32_t i = 0; i < count; i++)
        limbs[i] = (nb_limb){.row_count = lengths[i], .parent = NB_NO_LIMB};
    nb_forest forest = nb_link_limbs(limbs, count);
    forest.limbs = gpu_matrix_of(g, NB_I32, count, NB_LIMB_WORDS, limbs);
    free(limbs);
    return forest;
}

void gpu_prepare(const gpu *g, nb_linear *linear)
{
    const nb_preparation *preparation = g->op->preparation;
    linear->prepared = gpu_bytes(g, preparation->prepared_bytes(nb_sizes_of_linear(linear)));
    preparation->prepare_base(g->s, linear);
    gpu_wait(g);
    preparation->prepare_adapter(g->s, linear);
}

uint16_t bf16_of(float value)
{
    NB_ASSERT((nb_float_bits(value) & 0xffff) == 0);
    return (uint16_t)(nb_float_bits(value) >> 16);
}
