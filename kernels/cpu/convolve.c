/* The causal convolution. A task has a block of tokens and of columns, and decodes its own taps. */
#include "base/parallel.h"
#include "kernels/cpu/delta.h"
#include "kernels/cpu/operands.h"

enum { TAPS = NB_MAX_CONVOLUTION_TAPS, TASK_ROWS = 128, TASK_COLS = 1024 };
/* Rows that were 4 KiB apart would compete for the same sets of the cache. */
enum { SKEWED_COLS = TASK_COLS + 2 * NB_MAX_LANES };

/* Stands in for the tokens that a tap does not reach, in either dtype. */
static const float zeros[TASK_COLS];

typedef struct {
    const nb_routines *routines;
    const nb_convolution *convolution;
    nb_tensor out, x, dy;
} convolve_job;

typedef struct {
    int64_t first_row, end_row, first_col, cols;
    _Alignas(64) float weights[TAPS][SKEWED_COLS]; /* row j weighs the token j before */
} block;

static void find_block(block *b, const convolve_job *job, int64_t index)
{
    int64_t across = NB_CEIL_DIV(job->out.cols, TASK_COLS);
    b->first_row = index / across * TASK_ROWS;
    b->end_row = NB_MIN(b->first_row + TASK_ROWS, job->out.rows);
    b->first_col = index % across * TASK_COLS;
    b->cols = NB_MIN(job->out.cols - b->first_col, TASK_COLS);

    const nb_weight *taps = &job->convolution->taps;
    float stored[TASK_COLS * TAPS];
    job->routines->decode(stored, taps, b->first_col * taps->cols, b->cols * taps->cols);
    memset(b->weights, 0, sizeof b->weights);
    for (int64_t j = 0; j < taps->cols; j++)
        for (int64_t col = 0; col < b->cols; col++)
            b->weights[j][col] = stored[(col + 1) * taps->cols - 1 - j];
}

/* Whether token t's sum takes in the token j before it. */
static bool reaches(const convolve_job *job, int64_t t, int64_t j)
{
    const nb_convolution *c = job->convolution;
    return j < c->taps.cols && t < job->out.rows && j <= nb_index_at(c->positions, t);
}

static nb_taps taps_of(const convolve_job *job, const block *b, int64_t t)
{
    int64_t row = job->x.rows - job->out.rows + t;
    nb_taps taps;
    for (int64_t j = 0; j < TAPS; j++) {
        taps.weights[j] = b->weights[j];
        taps.rows[j] = reaches(job, t, j) ? nb_tensor_at(job->x, row - j, b->first_col) : zeros;
    }
    return taps;
}

static void forward_task(void *context, int64_t index, int thread)
{
    (void)thread;
    const convolve_job *job = context;
    block b;
    find_block(&b, job, index);
    for (int64_t t = b.first_row; t < b.end_row; t++) {
        nb_taps taps = taps_of(job, &b, t);
        job->routines->convolve(nb_tensor_at(job->out, t, b.first_col), &taps, b.cols,
                                job->x.dtype);
    }
}

/* A row of dx needs the gradients of its own sum and of the next few, which go round a ring. Those
 * past the block's end are worked out again by the task that they belong to. */
static void backward_task(void *context, int64_t index, int thread)
{
    (void)thread;
    const convolve_job *job = context;
    block b;
    find_block(&b, job, index);
    _Alignas(64) float d_sums[TAPS][SKEWED_COLS];
    for (int64_t t = b.first_row, ahead = t; t < b.end_row; t++) {
        for (; ahead < NB_MIN(t + TAPS, job->out.rows); ahead++) {
            nb_taps taps = taps_of(job, &b, ahead);
            job->routines->convolve_backward(d_sums[ahead % TAPS],
                                             nb_tensor_at(job->dy, ahead, b.first_col), &taps,
                                             b.cols, job->x.dtype);
        }
        nb_taps later;
        for (int64_t j = 0; j < TAPS; j++) {
            later.weights[j] = b.weights[j];
            later.rows[j] = reaches(job, t + j, j) ? d_sums[(t + j) % TAPS] : zeros;
        }
        job->routines->sum_taps(nb_tensor_at(job->out, t, b.first_col), &later, b.cols,
                                job->out.dtype);
    }
}

static void run_blocks(const nb_stream *s, nb_parallel_task *task, convolve_job job)
{
    NB_ASSERT(job.convolution->taps.cols <= TAPS);
    int64_t count = NB_CEIL_DIV(job.out.rows, TASK_ROWS) * NB_CEIL_DIV(job.out.cols, TASK_COLS);
    nb_parallel_for(s->device->thread_count, count, task, &job);
}

void nb_cpu_convolve(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution)
{
    run_blocks(s, forward_task, (convolve_job){nb_routines_of(s), convolution, .out = y, .x = x});
}

void nb_cpu_convolve_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                              const nb_convolution *convolution)
{
    run_blocks(s, backward_task, (convolve_job){nb_routines_of(s), convolution, dx, x, dy});
}
