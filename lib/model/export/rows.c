#include "model/export/rows.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"

enum {
    BAND_VALUES = 1 << 22,
    TASK_ROWS = 8, /* share each piece of A while it is in the cache */
    TILE_COLS = 256,
    SCRATCH_ROWS = TASK_ROWS + 1, /* the last is for a row with its columns in order */
};

/* A run of whole rows, which threads share. */
typedef struct {
    const nb_rows *rows;
    int64_t first_row, row_count;
    uint8_t *out;
    float *scratch;         /* [thread, SCRATCH_ROWS, cols] */
    nb_survival *survivals; /* one for each task */
    atomic_bool overflowed;
} band;

/* changes[count] = scale * (B A)[row, first_col ...], summed in the order of the rank. */
NB_ALSO_FOR("avx2")
static void compute_changes(float *changes, const nb_rows *rows, int64_t row, int64_t first_col,
                            int64_t count)
{
    const nb_weight_update *update = rows->update;
    int64_t expert = nb_slot_is_stack(rows->slot) ? row / nb_expert_outputs(rows->slot) : 0;
    float sums[TILE_COLS] = {0};
    for (int32_t k = 0; k < update->rank; k++) {
        const float *a = update->a + (expert * update->rank + k) * rows->weight->cols + first_col;
        float b = update->b[row * update->rank + k];
        for (int64_t i = 0; i < count; i++)
            sums[i] += b * a[i];
    }
    for (int64_t i = 0; i < count; i++)
        changes[i] = update->scale * sums[i];
}

/* The values as a file gives them back. No base is in Q8_0, so its rounding keeps a change on
 * average, as fp32 does. */
static void round_trip(float *out, nb_rounding rounding, const float *values, int64_t count)
{
    uint16_t stored[TILE_COLS];
    nb_weight weight = {.format = rounding == NB_AS_F16 ? NB_WEIGHT_F16 : NB_WEIGHT_BF16,
                        .values = stored};
    if ((rounding == NB_AS_F16 || rounding == NB_AS_BF16) &&
        nb_round(stored, rounding, values, count))
        nb_weight_decode(out, &weight, 0, count);
    else
        memcpy(out, values, (size_t)count * sizeof *values);
}

static void measure_survival(nb_survival *survival, nb_rounding rounding, const float *values,
                             const float *changes, int64_t count)
{
    float sums[TILE_COLS], before[TILE_COLS], after[TILE_COLS];
    for (int64_t i = 0; i < count; i++)
        sums[i] = values[i] + changes[i];
    round_trip(before, rounding, values, count);
    round_trip(after, rounding, sums, count);
    for (int64_t i = 0; i < count; i++) {
        survival->wanted += (double)changes[i] * changes[i];
        survival->kept += (double)changes[i] * (after[i] - before[i]);
    }
}

static void read_values(float *values, const nb_rows *rows, int64_t row, int64_t col, int64_t count)
{
    const float *replaced = rows->update && rows->update->rows ? rows->update->rows[row] : NULL;
    if (replaced)
        memcpy(values, replaced + col, (size_t)count * sizeof *values);
    else
        nb_weight_decode(values, rows->weight, row * rows->weight->cols + col, count);
}

/* What gives a row of W + scale B A its magnitude. As in training, a row of zeros is left alone. */
static float find_dora_scale(const nb_rows *rows, int64_t row)
{
    double squares = 0;
    for (int64_t col = 0; col < rows->weight->cols; col += TILE_COLS) {
        float values[TILE_COLS], changes[TILE_COLS];
        int64_t count = NB_MIN(TILE_COLS, rows->weight->cols - col);
        read_values(values, rows, row, col, count);
        compute_changes(changes, rows, row, col, count);
        for (int64_t i = 0; i < count; i++)
            squares += (double)(values[i] + changes[i]) * (values[i] + changes[i]);
    }
    return squares == 0 ? 1 : (float)(rows->update->magnitudes[row] / sqrt(squares));
}

static void fill_rows(void *context, int64_t task, int thread)
{
    band *job = context;
    const nb_rows *rows = job->rows;
    const int64_t cols = rows->weight->cols, first = task * TASK_ROWS;
    const int64_t row_count = NB_MIN(TASK_ROWS, job->row_count - first);
    const bool has_dora = rows->update && rows->update->magnitudes;
    float *scratch = job->scratch + (int64_t)thread * SCRATCH_ROWS * cols;
    int64_t sources[TASK_ROWS] = {0};
    float scales[TASK_ROWS] = {0};
    for (int64_t r = 0; r < row_count; r++) {
        int64_t row = job->first_row + first + r;
        sources[r] = rows->row_order ? rows->row_order[row] : row;
        scales[r] = has_dora ? find_dora_scale(rows, sources[r]) : 1;
    }

    for (int64_t col = 0; col < cols; col += TILE_COLS) {
        for (int64_t r = 0; r < row_count; r++) {
            float *values = scratch + r * cols + col, changes[TILE_COLS];
            int64_t count = NB_MIN(TILE_COLS, cols - col);
            read_values(values, rows, sources[r], col, count);
            if (!rows->update || !rows->update->a)
                continue;
            compute_changes(changes, rows, sources[r], col, count);
            for (int64_t i = 0; has_dora && i < count; i++)
                changes[i] = scales[r] * (values[i] + changes[i]) - values[i];
            if (r == 0) /* a sample is enough */
                measure_survival(&job->survivals[task], rows->rounding, values, changes, count);
            for (int64_t i = 0; i < count; i++)
                values[i] += changes[i];
        }
    }

    for (int64_t r = 0; r < row_count; r++) {
        float *values = scratch + r * cols, *ordered = scratch + TASK_ROWS * cols;
        for (int64_t col = 0; rows->col_order && col < cols; col++)
            ordered[col] = values[rows->col_order[col]];
        if (!nb_round(job->out + nb_rounded_bytes(rows->rounding, (first + r) * cols),
                      rows->rounding, rows->col_order ? ordered : values, cols))
            atomic_store(&job->overflowed, true);
    }
}

int64_t nb_rows_per_band(const nb_rows *rows)
{
    return NB_CEIL_DIV(BAND_VALUES, rows->weight->cols);
}

bool nb_rows_compute(void *out, const nb_rows *rows, int64_t first_row, int64_t row_count,
                     int thread_count, nb_error *err)
{
    const int64_t task_count = NB_CEIL_DIV(row_count, TASK_ROWS);
    band job = {.rows = rows, .first_row = first_row, .row_count = row_count, .out = out};
    job.scratch = nb_try_alloc((size_t)(rows->weight->cols * SCRATCH_ROWS * thread_count),
                               sizeof(float), "writing a weight", err);
    if (!job.scratch)
        return false;
    job.survivals = nb_alloc((size_t)task_count, sizeof *job.survivals);
    nb_parallel_for(thread_count, task_count, fill_rows, &job);
    for (int64_t i = 0; rows->update && i < task_count; i++) {
        rows->update->survival->wanted += job.survivals[i].wanted;
        rows->update->survival->kept += job.survivals[i].kept;
    }
    free(job.survivals);
    free(job.scratch);
    return !atomic_load(&job.overflowed) ||
           nb_fail_out_of_range(rows->slot->name, rows->rounding, rows->update != NULL, err);
}
