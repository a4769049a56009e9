#include "model/export/dense.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "model/formats/floats.h"
#include "model/formats/interleaving.h"
#include "tensor/tensor.h"

enum {
    BAND_VALUES = 1 << 22, /* computed between two writes */
    TASK_ROWS = 8,         /* share each piece of A while it is in the cache */
    TILE_COLS = 256,
    COPIED_VALUES = 1 << 17,
};

/* A run of whole rows, which threads share. */
typedef struct {
    const nb_weight *weight;
    const nb_weight_update *update;
    nb_weight_format format;
    int64_t matrix_rows; /* of one expert, or of a weight that is no stack */
    int64_t first_row, end_row;
    uint8_t *out;
    nb_survival *survivals; /* one for each task */
    atomic_bool overflowed;
} band;

const char *nb_torch_dtype(nb_weight_format format)
{
    return format == NB_WEIGHT_F32 ? "float32" : format == NB_WEIGHT_F16 ? "float16" : "bfloat16";
}

void nb_dense_declare(nb_weight_files *files, const nb_slot *slot, nb_weight_format format)
{
    const char *dtype = format == NB_WEIGHT_F32 ? "F32" : format == NB_WEIGHT_F16 ? "F16" : "BF16";
    nb_weight_files_declare(files, &(nb_tensor_to_write){slot->name, dtype, slot->shape, NULL}, 1);
}

/* To nearest even, for a value that rounds to a finite one. */
static uint16_t round_to_f16(float value)
{
    uint32_t bits = nb_float_bits(fabsf(value));
    /* A subnormal's unit, 2^-24, is the last place of 0.5, so that addition does the rounding. */
    uint32_t subnormal = nb_float_bits(fabsf(value) + 0.5F) - nb_float_bits(0.5F);
    uint32_t normal = (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1)) >> 13;
    return (uint16_t)((nb_float_bits(value) >> 16 & 0x8000U) |
                      (fabsf(value) < 0x1p-14F ? subnormal : normal));
}

/* False if a value would not be finite. */
static bool narrow(void *out, nb_weight_format format, const float *values, int64_t count)
{
    float limit = format == NB_WEIGHT_F16    ? 65520
                  : format == NB_WEIGHT_BF16 ? 0x1.ffp127F
                                             : INFINITY;
    int64_t fitting_count = 0;
    for (int64_t i = 0; i < count; i++)
        fitting_count += fabsf(values[i]) < limit;

    uint16_t *halves = out;
    if (format == NB_WEIGHT_F32)
        memcpy(out, values, (size_t)count * sizeof *values);
    for (int64_t i = 0; format == NB_WEIGHT_F16 && i < count; i++)
        halves[i] = round_to_f16(values[i]);
    for (int64_t i = 0; format == NB_WEIGHT_BF16 && i < count; i++)
        halves[i] = nb_bf16_from_float(values[i]);
    return fitting_count == count;
}

/* changes[count] = scale * (B A)[row, first_col ...], summed in the order of the rank. */
static void compute_changes(float *changes, const band *job, int64_t row, int64_t first_col,
                            int64_t count)
{
    const nb_weight_update *update = job->update;
    int64_t first_a_row = row / job->matrix_rows * update->rank;
    float sums[TILE_COLS] = {0};
    for (int32_t k = 0; k < update->rank; k++) {
        const float *a = update->a + (first_a_row + k) * job->weight->cols + first_col;
        float b = update->b[row * update->rank + k];
        for (int64_t i = 0; i < count; i++)
            sums[i] += b * a[i];
    }
    for (int64_t i = 0; i < count; i++)
        changes[i] = update->scale * sums[i];
}

/* The values as a file of that format gives them back. */
static void round_trip(float *out, nb_weight_format format, const float *values, int64_t count)
{
    _Alignas(float) uint16_t stored[2 * TILE_COLS];
    narrow(stored, format, values, count);
    nb_weight_decode(out, &(nb_weight){.format = format, .values = stored}, 0, count);
}

static void measure_survival(nb_survival *survival, nb_weight_format format, const float *values,
                             const float *changes, int64_t count)
{
    float sums[TILE_COLS], before[TILE_COLS], after[TILE_COLS];
    for (int64_t i = 0; i < count; i++)
        sums[i] = values[i] + changes[i];
    round_trip(before, format, values, count);
    round_trip(after, format, sums, count);
    for (int64_t i = 0; i < count; i++) {
        survival->wanted += (double)changes[i] * changes[i];
        survival->kept += (double)changes[i] * (after[i] - before[i]);
    }
}

static void read_values(float *values, const band *job, int64_t row, int64_t col, int64_t count)
{
    const float *replaced = job->update && job->update->rows ? job->update->rows[row] : NULL;
    if (replaced)
        memcpy(values, replaced + col, (size_t)count * sizeof *values);
    else
        nb_weight_decode(values, job->weight, row * job->weight->cols + col, count);
}

/* What gives a row of W + scale B A its magnitude. As in training, a row of zeros is left alone. */
static float find_dora_scale(const band *job, int64_t row)
{
    double squares = 0;
    for (int64_t col = 0; col < job->weight->cols; col += TILE_COLS) {
        float values[TILE_COLS], changes[TILE_COLS];
        int64_t count = NB_MIN(TILE_COLS, job->weight->cols - col);
        read_values(values, job, row, col, count);
        compute_changes(changes, job, row, col, count);
        for (int64_t i = 0; i < count; i++)
            squares += (double)(values[i] + changes[i]) * (values[i] + changes[i]);
    }
    return squares == 0 ? 1 : (float)(job->update->magnitudes[row] / sqrt(squares));
}

static void fill_rows(void *context, int64_t task, int thread)
{
    (void)thread;
    band *job = context;
    int64_t cols = job->weight->cols, first_row = job->first_row + task * TASK_ROWS;
    int64_t end_row = NB_MIN(first_row + TASK_ROWS, job->end_row);
    bool has_dora = job->update && job->update->magnitudes;
    float scales[TASK_ROWS] = {0};
    for (int64_t row = first_row; has_dora && row < end_row; row++)
        scales[row - first_row] = find_dora_scale(job, row);
    for (int64_t col = 0; col < cols; col += TILE_COLS) {
        for (int64_t row = first_row; row < end_row; row++) {
            float values[TILE_COLS];
            int64_t count = NB_MIN(TILE_COLS, cols - col);
            read_values(values, job, row, col, count);
            if (job->update && job->update->a) {
                float changes[TILE_COLS];
                compute_changes(changes, job, row, col, count);
                for (int64_t i = 0; has_dora && i < count; i++)
                    changes[i] = scales[row - first_row] * (values[i] + changes[i]) - values[i];
                if (row == first_row) /* a sample is enough */
                    measure_survival(&job->survivals[task], job->format, values, changes, count);
                for (int64_t i = 0; i < count; i++)
                    values[i] += changes[i];
            }
            size_t at = (size_t)((row - job->first_row) * cols + col) * nb_float_size(job->format);
            if (!narrow(job->out + at, job->format, values, count))
                atomic_store(&job->overflowed, true);
        }
    }
}

static bool fail_out_of_range(const char *name, nb_weight_format format, bool is_adapted,
                              nb_error *err)
{
    return nb_fail(err, "%s gets a value beyond the range of %s; %s", name, nb_torch_dtype(format),
                   is_adapted ? "the adapter has diverged, so use an earlier checkpoint"
                              : "check the model's weights");
}

/* Writes one expert's rows as columns, a few inputs at a time. */
static bool write_transposed(nb_weight_files *files, const nb_slot *slot, const uint8_t *rows,
                             size_t value_bytes, nb_error *err)
{
    enum { LINE_COUNT = 32 };
    size_t outputs = (size_t)nb_expert_outputs(slot), inputs = slot->cols;
    uint8_t *lines = nb_alloc(LINE_COUNT * outputs, value_bytes);
    bool ok = true;
    for (size_t first = 0; ok && first < inputs; first += LINE_COUNT) {
        size_t line_count = NB_MIN((size_t)LINE_COUNT, inputs - first);
        for (size_t o = 0; o < outputs; o++) {
            size_t place = slot->is_interleaved ? nb_interleaved_place(o, outputs) : o;
            nb_copy_strided(lines + place * value_bytes, outputs * value_bytes,
                            rows + (o * inputs + first) * value_bytes, value_bytes, line_count,
                            value_bytes);
        }
        ok = nb_weight_files_write(files, lines, line_count * outputs * value_bytes, err);
    }
    free(lines);
    return ok;
}

bool nb_dense_write(nb_weight_files *files, const nb_slot *slot, nb_weight_format format,
                    const nb_weight *weight, const nb_weight_update *update, int thread_count,
                    nb_error *err)
{
    bool is_stack = nb_slot_is_stack(slot);
    const int64_t rows = update && update->rows ? slot->rows : weight->rows;
    band job = {.weight = weight,
                .update = update,
                .format = format,
                .matrix_rows = is_stack ? nb_expert_outputs(slot) : rows};
    /* No band spans two runs, which may be tensors in different files. */
    int64_t run_rows = is_stack ? rows / nb_separate_count(slot) : rows;
    int64_t band_rows = NB_MIN(NB_CEIL_DIV(BAND_VALUES, weight->cols), run_rows);
    if (slot->is_transposed)
        band_rows = run_rows = job.matrix_rows;
    size_t row_bytes = (size_t)weight->cols * nb_float_size(format);
    job.out = nb_try_alloc((size_t)band_rows, row_bytes, "writing a weight", err);
    size_t task_count = (size_t)NB_CEIL_DIV(band_rows, TASK_ROWS);
    job.survivals = nb_alloc(task_count, sizeof *job.survivals);
    bool ok = job.out != NULL;
    for (; ok && job.first_row < rows; job.first_row = job.end_row) {
        int64_t row_count = NB_MIN(band_rows, run_rows - job.first_row % run_rows);
        job.end_row = job.first_row + row_count;
        nb_parallel_for(thread_count, NB_CEIL_DIV(row_count, TASK_ROWS), fill_rows, &job);
        if (atomic_load(&job.overflowed))
            ok = fail_out_of_range(slot->name, format, update != NULL, err);
        else if (slot->is_transposed)
            ok = write_transposed(files, slot, job.out, nb_float_size(format), err);
        else
            ok = nb_weight_files_write(files, job.out, (size_t)row_count * row_bytes, err);
    }
    for (size_t i = 0; update && i < task_count; i++) {
        update->survival->wanted += job.survivals[i].wanted;
        update->survival->kept += job.survivals[i].kept;
    }
    free(job.survivals);
    free(job.out);
    return ok;
}

bool nb_dense_copy(nb_weight_files *files, const nb_stored_tensor *tensor, nb_weight_format format,
                   nb_error *err)
{
    nb_weight_format stored;
    if (!nb_float_format_of(&stored, tensor, err))
        return false;
    int64_t value_count = (int64_t)(tensor->size_bytes / nb_float_size(stored));
    float *values = nb_alloc(COPIED_VALUES, sizeof *values),
          *out = nb_alloc(COPIED_VALUES, sizeof *out);
    bool ok = true;
    for (int64_t first = 0; ok && first < value_count; first += COPIED_VALUES) {
        int64_t count = NB_MIN(COPIED_VALUES, value_count - first);
        ok = nb_read_finite(values, tensor, stored, first, count, err) &&
             (narrow(out, format, values, count) ||
              fail_out_of_range(tensor->name, format, false, err)) &&
             nb_weight_files_write(files, out, (size_t)count * nb_float_size(format), err);
    }
    free(out);
    free(values);
    return ok;
}
