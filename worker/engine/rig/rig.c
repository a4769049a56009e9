#include "engine/rig/rig.h"

#include <stdlib.h>

#include "base/memory.h"

enum {
    GUARD_BYTE = 0xff,        /* a NaN in every float type */
    GUARD_VALUES = 24,        /* at least, before the first row and after each */
    ROW_ALIGNMENT_VALUES = 8, /* in bf16, as the memory plan gives it */
};

static bool wait_for(nb_rig *rig)
{
    if (!rig->failed && !rig->kernels->synchronize(rig->stream, &rig->error)) {
        rig->failed = true;
        if (rig->kernel)
            nb_fail_at(&rig->error, "kernel %s", rig->kernel);
    }
    return !rig->failed;
}

void nb_rig_download(nb_rig *rig, void *host, const void *device_memory, size_t size_bytes)
{
    if (!rig->failed)
        rig->kernels->download(rig->stream, host, device_memory, size_bytes);
    wait_for(rig);
}

nb_rig nb_rig_open(nb_rig_target target, const nb_kernel_limits *limits)
{
    nb_rig rig = {.kernels = target.kernels,
                  .precision = target.precision,
                  .random = nb_random_start(1, NB_RANDOM_SYNTHETIC, 0)};
    rig.device = rig.kernels->device_open(target.device_index, target.thread_count, &rig.error);
    rig.stream = rig.device ? rig.kernels->stream_open(rig.device, limits, &rig.error) : NULL;
    rig.failed = !rig.stream;
    return rig;
}

void nb_rig_restart(nb_rig *rig)
{
    wait_for(rig);
    for (; rig->block_count > 0; rig->block_count--) {
        nb_rig_block *block = &rig->blocks[rig->block_count - 1];
        if (block->memory)
            rig->kernels->release(rig->device, block->memory);
        free(block->expected);
    }
    nb_results_free(&rig->results);
    rig->kernel = NULL;
    rig->random.draws = 0;
}

void nb_rig_close(nb_rig *rig)
{
    nb_rig_restart(rig);
    free(rig->blocks);
    if (rig->stream)
        rig->kernels->stream_close(rig->stream);
    if (rig->device)
        rig->kernels->device_close(rig->device);
}

/* -- Making tensors -- */

/* Moves `bytes` to the device, unless they are NULL, and frees them. */
static nb_rig_block *adopt(nb_rig *rig, const char *name, void *bytes, size_t size_bytes)
{
    void *memory =
        rig->failed ? NULL : rig->kernels->allocate(rig->device, size_bytes, &rig->error);
    rig->failed = !memory;
    if (memory && bytes)
        rig->kernels->upload(rig->stream, memory, bytes, size_bytes);
    wait_for(rig);
    free(bytes);
    rig->blocks = nb_realloc(rig->blocks, rig->block_count + 1, sizeof *rig->blocks);
    nb_rig_block *block = &rig->blocks[rig->block_count++];
    *block = (nb_rig_block){.name = name, .memory = memory, .size_bytes = size_bytes};
    return block;
}

void *nb_rig_reserve(nb_rig *rig, size_t size_bytes)
{
    return adopt(rig, "reserved", NULL, size_bytes)->memory;
}

static size_t row_bytes(nb_tensor t)
{
    return (size_t)t.cols * nb_dtype_size(t.dtype);
}

static void copy_rows(nb_tensor to, nb_tensor from)
{
    for (int64_t row = 0; row < from.rows; row++)
        memcpy(nb_tensor_at(to, row, 0), nb_tensor_at(from, row, 0), row_bytes(from));
}

nb_tensor nb_rig_upload(nb_rig *rig, const char *name, nb_dtype dtype, int64_t rows, int64_t cols,
                        const void *values)
{
    int64_t alignment = dtype == NB_BF16 ? ROW_ALIGNMENT_VALUES : 1;
    nb_tensor view = {NULL, dtype, rows, cols, NB_ROUND_UP(cols, alignment) + GUARD_VALUES};
    size_t offset = GUARD_VALUES * nb_dtype_size(dtype);
    size_t size = offset + (size_t)(rows * view.stride) * nb_dtype_size(dtype);
    char *bytes = memset(nb_alloc(size, 1), GUARD_BYTE, size);
    view.data = bytes + offset;
    copy_rows(view, nb_matrix((void *)values, dtype, rows, cols));

    nb_rig_block *block = adopt(rig, name, bytes, size);
    view.data = block->memory ? block->memory + offset : NULL;
    block->view = view;
    return view;
}

static float *random_floats(nb_rig *rig, int64_t count, float amplitude)
{
    float *values = nb_alloc((size_t)count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = amplitude * (2 * nb_random_unit(&rig->random) - 1);
    return values;
}

nb_tensor nb_rig_floats(nb_rig *rig, const char *name, int64_t rows, int64_t cols, float amplitude)
{
    float *values = random_floats(rig, rows * cols, amplitude);
    nb_tensor t = nb_rig_upload(rig, name, NB_F32, rows, cols, values);
    free(values);
    return t;
}

nb_tensor nb_rig_scaled(nb_rig *rig, const char *name, int64_t rows, int64_t cols, float amplitude)
{
    nb_dtype dtype = rig->kernels->activation_dtype;
    float *values = random_floats(rig, rows * cols, amplitude);
    uint16_t *halves = nb_alloc((size_t)(rows * cols), sizeof *halves);
    for (int64_t i = 0; i < rows * cols; i++) {
        values[i] = nb_round_to(rig->precision, values[i]);
        halves[i] = (uint16_t)(nb_float_bits(values[i]) >> 16);
    }
    nb_tensor t =
        nb_rig_upload(rig, name, dtype, rows, cols, dtype == NB_F32 ? (void *)values : halves);
    free(values);
    free(halves);
    return t;
}

nb_tensor nb_rig_random(nb_rig *rig, const char *name, int64_t rows, int64_t cols)
{
    return nb_rig_scaled(rig, name, rows, cols, 1);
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

static void *random_bytes(nb_rig *rig, size_t size_bytes)
{
    size_t count = NB_CEIL_DIV(size_bytes, sizeof(uint64_t));
    uint64_t *words = nb_alloc(count, sizeof *words);
    for (size_t i = 0; i < count; i++)
        words[i] = nb_random_next(&rig->random);
    return words;
}

static const void *weight_bytes(nb_rig *rig, int64_t count)
{
    return adopt(rig, "weight", random_bytes(rig, (size_t)count), (size_t)count)->memory;
}

/* 16-bit floats of either sign, whose magnitude's bits lie in [lowest, end). */
static const void *weight_halves(nb_rig *rig, int64_t count, uint32_t lowest, uint32_t end)
{
    size_t size_bytes = (size_t)count * sizeof(uint16_t);
    char *bytes = random_bytes(rig, size_bytes);
    for (size_t at = 0; at < size_bytes; at += sizeof(uint16_t)) {
        uint16_t half;
        memcpy(&half, bytes + at, sizeof half);
        half = (uint16_t)((half & 0x8000U) | (lowest + ((half & 0x7fffU) * (end - lowest) >> 15)));
        memcpy(bytes + at, &half, sizeof half);
    }
    return adopt(rig, "weight", bytes, size_bytes)->memory;
}

/* Every E4M3 code but the two that are NaN. */
static const void *weight_fp8_codes(nb_rig *rig, int64_t count)
{
    uint8_t *codes = random_bytes(rig, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        codes[i] = (uint8_t)(codes[i] - ((codes[i] & 0x7f) == 0x7f));
    return adopt(rig, "weight", codes, (size_t)count)->memory;
}

/* Scales from 2^-5 to 2^-2. */
static const void *weight_exponents(nb_rig *rig, int64_t count)
{
    uint8_t *exponents = random_bytes(rig, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        exponents[i] = (uint8_t)(122 + exponents[i] % 4);
    return adopt(rig, "weight", exponents, (size_t)count)->memory;
}

static int32_t fit_block(int32_t block_size, int64_t size)
{
    return (int32_t)(block_size ? NB_MIN(block_size, size) : size);
}

nb_weight nb_rig_weight(nb_rig *rig, nb_weight_format format, int64_t rows, int64_t cols)
{
    return nb_rig_scaled_weight(rig, format, (nb_rig_scales){0}, rows, cols);
}

nb_weight nb_rig_scaled_weight(nb_rig *rig, nb_weight_format format, nb_rig_scales scales,
                               int64_t rows, int64_t cols)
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
        if (scales.is_single_quantized) {
            w.has_short_blocks = scales.has_short_blocks;
            w.scales = weight_floats(rig, NB_CEIL_DIV(count, nb_nf4_block_values(&w)), 1);
            break;
        }
        w.scale_codes = weight_bytes(rig, blocks);
        w.scale_levels = weight_floats(rig, 256, 1);
        w.group_scales = weight_floats(rig, NB_CEIL_DIV(blocks, NB_NF4_GROUP_BLOCKS), 0.4F);
        w.scale_offset = 0.6F;
        break;
    case NB_WEIGHT_MXFP4:
        w.values = weight_bytes(rig, count / 2);
        w.scale_codes = weight_exponents(rig, count / NB_MXFP4_BLOCK_VALUES);
        break;
    case NB_WEIGHT_FP8:
        w.values = weight_fp8_codes(rig, count);
        w.block =
            (nb_fp8_block){fit_block(scales.block.rows, rows), fit_block(scales.block.cols, cols)};
        blocks = NB_CEIL_DIV(rows, w.block.rows) * NB_CEIL_DIV(cols, w.block.cols);
        w.scales = weight_floats(rig, blocks, 1.0F / 448);
        break;
    }
    return w;
}

void nb_rig_prepare(nb_rig *rig, nb_linear *linear, bool keeps_decoded)
{
    const nb_preparation *preparation = rig->kernels->preparation;
    if (!preparation)
        return;
    nb_linear_sizes sizes = nb_sizes_of_linear(linear);
    linear->prepared = nb_rig_reserve(rig, preparation->prepared_bytes(sizes));
    if (keeps_decoded && preparation->decoded_bytes(sizes) > 0)
        linear->decoded = nb_rig_reserve(rig, preparation->decoded_bytes(sizes));
    if (nb_rig_watch(rig, "prepare_base"))
        preparation->prepare_base(rig->stream, linear);
    if (wait_for(rig))
        preparation->prepare_adapter(rig->stream, linear);
}

/* -- Watching kernels -- */

/* The caller frees it. */
static char *read_block(nb_rig *rig, const nb_rig_block *block)
{
    char *bytes = nb_alloc(block->size_bytes, 1);
    nb_rig_download(rig, bytes, block->memory, block->size_bytes);
    return bytes;
}

bool nb_rig_watch(nb_rig *rig, const char *kernel)
{
    for (nb_rig_block *block = rig->blocks; block < rig->blocks + rig->block_count; block++) {
        if (!block->view.data || !wait_for(rig))
            continue;
        char *bytes = read_block(rig, block);
        if (!rig->failed && rig->kernel && block->expected &&
            memcmp(bytes, block->expected, block->size_bytes) != 0)
            rig->failed =
                !nb_fail(&rig->error, "kernel %s wrote outside its outputs, in or near %s",
                         rig->kernel, block->name);
        free(block->expected);
        block->expected = bytes;
    }
    rig->kernel = kernel;
    return !rig->failed;
}

static const nb_rig_block *block_of(const nb_rig *rig, nb_tensor t)
{
    for (size_t i = 0;; i++) {
        NB_ASSERT(i < rig->block_count);
        if ((uintptr_t)t.data - (uintptr_t)rig->blocks[i].memory < rig->blocks[i].size_bytes)
            return &rig->blocks[i];
    }
}

/* Where t lies in a copy of its block. */
static nb_tensor view_in(char *copy, const nb_rig_block *block, nb_tensor t)
{
    t.data = copy + ((char *)t.data - block->memory);
    return t;
}

void nb_rig_record(nb_rig *rig, const char *name, nb_tensor output, nb_accuracy accuracy)
{
    if (rig->failed || !output.data)
        return;
    nb_tensor values = nb_matrix(nb_alloc((size_t)output.rows, row_bytes(output)), output.dtype,
                                 output.rows, output.cols);
    nb_rig_read(rig, values.data, output);
    const nb_rig_block *block = block_of(rig, output);
    copy_rows(view_in(block->expected, block, output), values);
    nb_results_add(&rig->results, (nb_result){rig->kernel, name, accuracy, values});
}

void nb_rig_require_unchanged(nb_rig *rig, const char *name, nb_tensor output)
{
    if (rig->failed || !output.data)
        return;
    const nb_rig_block *block = block_of(rig, output);
    char *bytes = read_block(rig, block);
    if (!rig->failed && memcmp(bytes, block->expected, block->size_bytes) != 0)
        rig->failed = !nb_fail(&rig->error, "kernel %s gave %s other bits than its steps do",
                               rig->kernel, name);
    free(bytes);
}

/* -- Single tensors -- */

void nb_rig_read(nb_rig *rig, void *values, nb_tensor t)
{
    const nb_rig_block *block = block_of(rig, t);
    char *bytes = read_block(rig, block);
    copy_rows(nb_matrix(values, t.dtype, t.rows, t.cols), view_in(bytes, block, t));
    free(bytes);
}

void nb_rig_set(nb_rig *rig, nb_tensor t, int64_t row, int64_t col, float value)
{
    if (!rig->failed)
        rig->kernels->upload(rig->stream, nb_tensor_at(t, row, col), &value, sizeof value);
    wait_for(rig);
}
