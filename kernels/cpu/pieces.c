/* DoRA and its like. Their rows can be as wide as a vocabulary, so they are taken a piece at a
 * time, on the stack. */
#include <math.h>

#include "base/parallel.h"
#include "kernels/cpu/operands.h"
#include "kernels/cpu/operations.h"
#include "kernels/dropout.h"

enum { PIECE_COLS = 256 };

/* Up to PIECE_COLS columns of one row. */
typedef struct {
    const nb_routines *routines;
    int64_t row, first, count;
} piece;

static piece piece_at(const nb_routines *routines, int64_t row, int64_t first, int64_t cols)
{
    return (piece){routines, row, first, NB_MIN(cols - first, PIECE_COLS)};
}

/* An absent tensor gives zeros. */
static void load(float *values, nb_tensor t, piece at)
{
    if (t.data)
        nb_load_row(at.routines, values, nb_tensor_cols(t, at.first, at.count), at.row);
    else
        memset(values, 0, (size_t)at.count * sizeof *values);
}

static void store(nb_tensor t, piece at, const float *values)
{
    nb_store_row(at.routines, nb_tensor_cols(t, at.first, at.count), at.row, values);
}

void nb_cpu_add_to_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows)
{
    float values[PIECE_COLS];
    for (int64_t i = 0; i < x.rows; i++) {
        for (int64_t first = 0; first < x.cols; first += PIECE_COLS) {
            const piece at = piece_at(nb_routines_of(s), i, first, x.cols);
            float *sums = nb_row(y, nb_index_at(rows, i)) + first;
            load(values, x, at);
            at.routines->add(sums, sums, values, at.count);
        }
    }
}

/* -- Dropout -- */

typedef struct {
    const nb_routines *routines;
    nb_tensor y, x, residual;
    nb_mask mask; /* whose scale is negated for the rest */
    bool the_rest;
} drop_job;

static void drop_row(const void *context, int64_t row, int thread)
{
    (void)thread;
    const drop_job *job = context;
    float x[PIECE_COLS], y[PIECE_COLS];
    for (int64_t first = 0; first < job->x.cols; first += PIECE_COLS) {
        const piece at = piece_at(job->routines, row, first, job->x.cols);
        load(x, job->x, at);
        load(y, job->residual, at);
        if (job->the_rest)
            job->routines->add(y, y, x, at.count);
        job->routines->add_masked(y, x, at.count, &job->mask, row, first);
        store(job->y, at, y);
    }
}

void nb_cpu_drop(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                 const nb_dropout *dropout, uint32_t site, bool the_rest)
{
    const nb_mask mask = {dropout->token_keys.data, site,
                          nb_dropout_threshold(dropout->probability),
                          (the_rest ? -1.0F : 1.0F) / (1 - dropout->probability)};
    const drop_job job = {nb_routines_of(s), y, x, residual, mask, the_rest};
    nb_for_each_row(s, x.rows, x.cols, drop_row, &job);
}

/* -- DoRA -- */

typedef struct {
    const nb_routines *routines;
    const nb_linear_part *part;
    nb_tensor products;
    float factor;
} scales_job;

static void find_scale(const void *context, int64_t o, int thread)
{
    (void)thread;
    const scales_job *job = context;
    const nb_weight *w = &job->part->weight;
    float values[PIECE_COLS];
    double squares = 0;
    for (int64_t first = 0; first < w->cols; first += PIECE_COLS) {
        int64_t count = NB_MIN(w->cols - first, PIECE_COLS);
        job->routines->decode(values, w, o * w->cols + first, count);
        squares += job->routines->dot(values, values, count);
    }
    for (int64_t first = 0; first < job->products.rows; first += PIECE_COLS) {
        const piece at = piece_at(job->routines, o, first, job->products.rows);
        load(values, job->part->b, at);
        for (int64_t k = 0; k < at.count; k++)
            squares += (double)job->factor * values[k] * nb_row(job->products, first + k)[o];
    }
    const nb_dora *dora = &job->part->dora;
    double inverse = squares <= 0 ? 0 : 1 / sqrt(squares);
    nb_row(dora->inverse_norms, 0)[o] = (float)inverse;
    nb_row(dora->scales, 0)[o] =
        squares <= 0 ? 1 : (float)(nb_row(dora->magnitudes, 0)[o] * inverse);
}

void nb_cpu_dora_scales(nb_stream *s, const nb_linear_part *part, nb_tensor products, float factor)
{
    const scales_job job = {nb_routines_of(s), part, products, factor};
    nb_for_each_row(s, part->weight.rows, part->weight.cols, find_scale, &job);
}

typedef struct {
    const nb_routines *routines;
    nb_tensor y, z, residual;
    const nb_linear_part *part;
    bool has_rest;
} forward_job;

static void scale_row(const void *context, int64_t row, int thread)
{
    (void)thread;
    const forward_job *job = context;
    const nb_routines *routines = job->routines;
    const float *scales = job->part->dora.scales.data;
    float y[PIECE_COLS], z[PIECE_COLS], addend[PIECE_COLS];
    for (int64_t first = 0; first < job->y.cols; first += PIECE_COLS) {
        const piece at = piece_at(routines, row, first, job->y.cols);
        load(y, job->residual, at);
        load(z, job->z, at);
        if (job->has_rest) {
            load(addend, job->y, at);
            routines->add(y, y, addend, at.count);
            routines->scale(addend, addend, -1, at.count);
            routines->add(z, z, addend, at.count);
            store(job->z, at, z);
        }
        if (job->part->bias.format) {
            routines->decode(addend, &job->part->bias, first, at.count);
            routines->add(y, y, addend, at.count);
        }
        for (int64_t i = 0; scales && i < at.count; i++)
            z[i] *= scales[first + i];
        routines->add(y, y, z, at.count);
        store(job->y, at, y);
    }
}

void nb_cpu_dora(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor residual,
                 const nb_linear_part *part, bool has_rest)
{
    const forward_job job = {nb_routines_of(s), y, z, residual, part, has_rest};
    nb_for_each_row(s, y.rows, y.cols, scale_row, &job);
}

typedef struct {
    const nb_routines *routines;
    nb_tensor dz, d_rest, dy, z;
    const nb_dora *dora;
} backward_job;

/* A task has its columns in all the rows, so no sum depends on the thread count. */
static void go_back_in_columns(void *context, int64_t task, int thread)
{
    (void)thread;
    const backward_job *job = context;
    piece at = piece_at(job->routines, 0, task * PIECE_COLS, job->dy.cols);
    const float *scales = nb_row(job->dora->scales, 0) + at.first;
    float sums[PIECE_COLS] = {0}, dy[PIECE_COLS], z[PIECE_COLS], *dz = z;
    for (; at.row < job->dy.rows; at.row++) {
        load(dy, job->dy, at);
        load(z, job->z, at);
        for (int64_t i = 0; i < at.count; i++) {
            sums[i] += dy[i] * z[i];
            dz[i] = scales[i] * dy[i];
            dy[i] *= 1 - scales[i];
        }
        store(job->dz, at, dz);
        if (job->d_rest.data)
            store(job->d_rest, at, dy);
    }
    for (int64_t i = 0; i < at.count; i++)
        nb_row(job->dora->gradient, 0)[at.first + i] +=
            sums[i] * nb_row(job->dora->inverse_norms, 0)[at.first + i];
}

void nb_cpu_dora_backward(nb_stream *s, nb_tensor dz, nb_tensor d_rest, nb_tensor dy, nb_tensor z,
                          const nb_dora *dora)
{
    backward_job job = {nb_routines_of(s), dz, d_rest, dy, z, dora};
    nb_parallel_for(s->device->thread_count, NB_CEIL_DIV(dy.cols, PIECE_COLS), go_back_in_columns,
                    &job);
}
