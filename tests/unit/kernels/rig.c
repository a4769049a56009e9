#include "rig.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

enum {
    GUARD_BYTE = 0xff, /* a NaN in every float type */
    GUARD_VALUES = 24, /* before the first row, and after each */
};

struct nb_rig_tensor {
    const char *name;
    void *memory;
    size_t size_bytes;
    nb_tensor view; /* absent for the bytes of a weight */
    bool is_opaque;
};

/* A rig's own needs are small, so failing to meet them is a fault in the test. */
static void wait_for(nb_rig *rig)
{
    nb_error err;
    bool synchronized = rig->kernels->synchronize(rig->stream, &err);
    NB_ASSERT(synchronized);
}

nb_rig nb_rig_open(const nb_kernels *kernels, int thread_count, const nb_kernel_limits *limits)
{
    nb_error err;
    nb_rig rig = {.kernels = kernels, .random = nb_random_start(1, NB_RANDOM_SYNTHETIC, 0)};
    rig.device = kernels->device_open(0, thread_count, &err);
    NB_ASSERT(rig.device);
    rig.stream = kernels->stream_open(rig.device, limits, &err);
    NB_ASSERT(rig.stream);
    return rig;
}

void nb_rig_restart(nb_rig *rig)
{
    wait_for(rig);
    while (rig->tensor_count > 0)
        rig->kernels->release(rig->device, rig->tensors[--rig->tensor_count].memory);
    rig->random.draws = 0;
}

void nb_rig_close(nb_rig *rig)
{
    nb_rig_restart(rig);
    free(rig->tensors);
    rig->kernels->stream_close(rig->stream);
    rig->kernels->device_close(rig->device);
}

/* -- Making tensors -- */

/* Moves `bytes` to the device, and frees them. */
static nb_rig_tensor *adopt(nb_rig *rig, const char *name, void *bytes, size_t size_bytes)
{
    nb_error err;
    void *memory = rig->kernels->allocate(rig->device, size_bytes, &err);
    NB_ASSERT(memory);
    rig->kernels->upload(rig->stream, memory, bytes, size_bytes);
    wait_for(rig);
    free(bytes);
    rig->tensors = nb_realloc(rig->tensors, rig->tensor_count + 1, sizeof *rig->tensors);
    nb_rig_tensor *tensor = &rig->tensors[rig->tensor_count++];
    *tensor = (nb_rig_tensor){.name = name, .memory = memory, .size_bytes = size_bytes};
    return tensor;
}

static nb_tensor view_within(void *memory, nb_dtype dtype, int64_t rows, int64_t cols)
{
    return (nb_tensor){(char *)memory + GUARD_VALUES * nb_dtype_size(dtype), dtype, rows, cols,
                       cols + GUARD_VALUES};
}

static size_t row_bytes(nb_tensor t)
{
    return (size_t)t.cols * nb_dtype_size(t.dtype);
}

nb_tensor nb_rig_upload(nb_rig *rig, const char *name, nb_dtype dtype, int64_t rows, int64_t cols,
                        const void *values)
{
    size_t size = (size_t)(GUARD_VALUES + rows * (cols + GUARD_VALUES)) * nb_dtype_size(dtype);
    void *bytes = memset(nb_alloc(size, 1), GUARD_BYTE, size);
    nb_tensor host = view_within(bytes, dtype, rows, cols);
    for (int64_t row = 0; row < rows; row++)
        memcpy(nb_tensor_at(host, row, 0), (const char *)values + (size_t)row * row_bytes(host),
               row_bytes(host));
    nb_rig_tensor *tensor = adopt(rig, name, bytes, size);
    tensor->view = view_within(tensor->memory, dtype, rows, cols);
    return tensor->view;
}

static float *random_floats(nb_rig *rig, int64_t count, float amplitude)
{
    float *values = nb_alloc((size_t)count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = amplitude * (2 * nb_random_unit(&rig->random) - 1);
    return values;
}

nb_tensor nb_rig_scaled(nb_rig *rig, const char *name, int64_t rows, int64_t cols, float amplitude)
{
    float *values = random_floats(rig, rows * cols, amplitude);
    nb_tensor t = nb_rig_upload(rig, name, NB_F32, rows, cols, values);
    free(values);
    return t;
}

nb_tensor nb_rig_random(nb_rig *rig, const char *name, int64_t rows, int64_t cols)
{
    return nb_rig_scaled(rig, name, rows, cols, 1);
}

nb_tensor nb_rig_opaque(nb_rig *rig, const char *name, int64_t rows, int64_t cols)
{
    nb_tensor t = nb_rig_random(rig, name, rows, cols);
    rig->tensors[rig->tensor_count - 1].is_opaque = true;
    return t;
}

nb_tensor nb_rig_indices(nb_rig *rig, const char *name, int64_t count, int64_t bound)
{
    int32_t *values = nb_alloc((size_t)count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = (int32_t)nb_random_below(&rig->random, (uint64_t)bound);
    values[count - 1] = (int32_t)bound - 1;
    nb_tensor t = nb_rig_upload(rig, name, NB_I32, 1, count, values);
    free(values);
    return t;
}

/* A weight's arrays have their exact size, so that a sanitizer sees a read past the end. */
static const void *weight_floats(nb_rig *rig, int64_t count, float amplitude)
{
    return adopt(rig, "weight", random_floats(rig, count, amplitude), (size_t)count * sizeof(float))
        ->memory;
}

static const void *weight_bytes(nb_rig *rig, int64_t count)
{
    uint8_t *bytes = nb_alloc((size_t)count, 1);
    for (int64_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)nb_random_next(&rig->random);
    return adopt(rig, "weight", bytes, (size_t)count)->memory;
}

/* 16-bit floats of either sign, whose magnitude's bits lie in [lowest, end). */
static const void *weight_halves(nb_rig *rig, int64_t count, uint64_t lowest, uint64_t end)
{
    uint16_t *halves = nb_alloc((size_t)count, sizeof *halves);
    for (int64_t i = 0; i < count; i++) {
        uint64_t sign = nb_random_next(&rig->random) & 0x8000;
        halves[i] = (uint16_t)(sign | (lowest + nb_random_below(&rig->random, end - lowest)));
    }
    return adopt(rig, "weight", halves, (size_t)count * sizeof *halves)->memory;
}

nb_weight nb_rig_weight(nb_rig *rig, nb_weight_format format, int64_t rows, int64_t cols)
{
    nb_weight w = {.format = format, .rows = rows, .cols = cols};
    int64_t count = rows * cols, blocks = NB_CEIL_DIV(count, NB_NF4_BLOCK_VALUES);
    switch (format) {
    case NB_WEIGHT_ABSENT:
        return (nb_weight){0};
    case NB_WEIGHT_F32:
        w.values = weight_floats(rig, count, 1);
        break;
    case NB_WEIGHT_BF16:
        w.values = weight_halves(rig, count, 0x3d00, 0x3f80); /* 2^-5 to 1 */
        break;
    case NB_WEIGHT_F16:
        w.values = weight_halves(rig, count, 0, 0x3c00); /* 0 to 1, with subnormals */
        break;
    case NB_WEIGHT_NF4:
        w.values = weight_bytes(rig, NB_CEIL_DIV(count, 2));
        w.scale_codes = weight_bytes(rig, blocks);
        w.scale_levels = weight_floats(rig, 256, 1);
        w.group_scales = weight_floats(rig, NB_CEIL_DIV(blocks, NB_NF4_GROUP_BLOCKS), 0.4F);
        w.scale_offset = 0.6F;
        break;
    }
    return w;
}

/* -- Reading them back -- */

nb_tensor nb_rig_find(const nb_rig *rig, const char *name)
{
    for (size_t i = 0;; i++) {
        NB_ASSERT(i < rig->tensor_count);
        if (strcmp(rig->tensors[i].name, name) == 0)
            return rig->tensors[i].view;
    }
}

void nb_rig_read(nb_rig *rig, void *values, nb_tensor t)
{
    for (int64_t row = 0; row < t.rows; row++)
        rig->kernels->download(rig->stream, (char *)values + (size_t)row * row_bytes(t),
                               nb_tensor_at(t, row, 0), row_bytes(t));
    wait_for(rig);
}

float nb_rig_get(nb_rig *rig, nb_tensor t, int64_t row, int64_t col)
{
    float value = 0;
    rig->kernels->download(rig->stream, &value, nb_tensor_at(t, row, col), sizeof value);
    wait_for(rig);
    return value;
}

void nb_rig_set(nb_rig *rig, nb_tensor t, int64_t row, int64_t col, float value)
{
    rig->kernels->upload(rig->stream, nb_tensor_at(t, row, col), &value, sizeof value);
    wait_for(rig);
}

static bool check_guards(nb_rig *rig, const nb_rig_tensor *tensor, nb_error *err)
{
    uint8_t *bytes = nb_alloc(tensor->size_bytes, 1);
    rig->kernels->download(rig->stream, bytes, tensor->memory, tensor->size_bytes);
    wait_for(rig);
    size_t guard_bytes = GUARD_VALUES * nb_dtype_size(tensor->view.dtype);
    bool intact = true;
    for (size_t at = 0; at < tensor->size_bytes; at += guard_bytes + row_bytes(tensor->view))
        for (size_t i = 0; i < guard_bytes; i++)
            intact = intact && bytes[at + i] == GUARD_BYTE;
    free(bytes);
    return intact || nb_fail(err, "written outside its rows");
}

static bool check_close(const float *actual, const float *expected, nb_tensor shape,
                        double tolerance, nb_error *err)
{
    int64_t count = shape.rows * shape.cols;
    double largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = NB_MAX(largest, fabsf(expected[i]));
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(expected[i]) || !(fabsf(actual[i] - expected[i]) <= tolerance * largest))
            return nb_fail(err,
                           "[%" PRId64 ", %" PRId64 "] is %.9g, not %.9g (the largest is %.3g)",
                           i / shape.cols, i % shape.cols, actual[i], expected[i], largest);
    }
    return true;
}

static bool check_values(nb_rig *actual, nb_tensor a, nb_rig *expected, nb_tensor e,
                         double tolerance, nb_error *err)
{
    size_t size = (size_t)a.rows * row_bytes(a);
    void *actual_values = nb_alloc(size, 1), *expected_values = nb_alloc(size, 1);
    nb_rig_read(actual, actual_values, a);
    nb_rig_read(expected, expected_values, e);
    bool ok = a.dtype != NB_F32 || check_close(actual_values, expected_values, a, tolerance, err);
    if (ok && (a.dtype != NB_F32 || tolerance == 0))
        ok = memcmp(actual_values, expected_values, size) == 0 || nb_fail(err, "its bits differ");
    free(actual_values);
    free(expected_values);
    return ok;
}

bool nb_rig_compare(nb_rig *actual, nb_rig *expected, double tolerance, nb_error *err)
{
    NB_ASSERT(actual->tensor_count == expected->tensor_count);
    for (size_t i = 0; i < actual->tensor_count; i++) {
        const nb_rig_tensor *a = &actual->tensors[i], *e = &expected->tensors[i];
        if (!a->view.data)
            continue;
        bool comparable = !a->is_opaque || actual->kernels == expected->kernels;
        if (!check_guards(actual, a, err) || !check_guards(expected, e, err) ||
            (comparable && !check_values(actual, a->view, expected, e->view, tolerance, err)))
            return nb_fail_at(err, "%s on %s", a->name,
                              actual->kernels->device_kind(actual->device));
    }
    return true;
}
