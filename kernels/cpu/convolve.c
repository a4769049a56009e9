/* The causal convolution. A task has a block of tokens and of columns, and decodes its own taps. */
#include "base/parallel.h"
#include "kernels/cpu/delta.h"
#include "kernels/cpu/limbs.h"
#include "kernels/cpu/operands.h"

enum { TAPS = NB_MAX_CONVOLUTION_TAPS, TASK_ROWS = 128, TASK_COLS = 1024 };
/* Rows that were 4 KiB apart would compete for the same sets of the cache. */
enum { SKEWED_COLS = TASK_COLS + 2 * NB_MAX_LANES };

_Static_assert((int)TAPS <= (int)NB_SHORTEST_FORK, "no tap reaches past a limb's parent");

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

static nb_taps taps_of(const convolve_job *job, const block *b, nb_limb limb, int64_t t)
{
    const nb_convolution *c = job->convolution;
    int64_t used_count = NB_MIN(c->taps.cols, nb_index_at(c->positions, t) + 1);
    nb_taps taps;
    for (int64_t j = 0; j < TAPS; j++) {
        int32_t position = limb.first_position + (int32_t)(t - j) - limb.first_row;
        int64_t row = nb_row_at(&c->forest, limb, position);
        taps.weights[j] = b->weights[j];
        taps.rows[j] = j < used_count ? nb_tensor_at(job->x, row, b->first_col) : zeros;
    }
    return taps;
}

static void forward_task(void *context, int64_t index, int thread)
{
    (void)thread;
    const convolve_job *job = context;
    const nb_forest *forest = &job->convolution->forest;
    block b;
    find_block(&b, job, index);
    for (int64_t t = b.first_row; t < b.end_row; t++) {
        nb_taps taps = taps_of(job, &b, nb_limb_at(forest, nb_limb_holding(forest, t)), t);
        job->routines->convolve(nb_tensor_at(job->out, t, b.first_col), &taps, b.cols,
                                job->x.dtype);
    }
}

/* d_sum = the gradient of token t's sum. */
static void find_d_sum(float *d_sum, const convolve_job *job, const block *b, nb_limb limb,
                       int64_t t)
{
    nb_taps taps = taps_of(job, b, limb, t);
    job->routines->convolve_backward(d_sum, nb_tensor_at(job->dy, t, b->first_col), &taps, b->cols,
                                     job->x.dtype);
}

/* d_sum = the same for the row that is `offset` into a child, summed over a limb's children. */
static void sum_children(float *d_sum, const convolve_job *job, const block *b, int32_t parent,
                         int64_t offset)
{
    const nb_forest *forest = &job->convolution->forest;
    _Alignas(64) float term[TASK_COLS];
    memset(d_sum, 0, (size_t)b->cols * sizeof *d_sum);
    for (int32_t index = parent + 1; index < nb_limb_at(forest, parent).end;) {
        nb_limb child = nb_limb_at(forest, index);
        if (offset < child.row_count) {
            find_d_sum(term, job, b, child, child.first_row + offset);
            job->routines->add(d_sum, d_sum, term, b->cols);
        }
        index = child.end;
    }
}

/* A row of dx needs the gradients of its own sum and of the next few, which go round a ring. Those
 * past the block's end or the limb's are worked out again by whoever they belong to. */
static void backward_limb(const convolve_job *job, const block *b, int32_t index)
{
    const nb_convolution *c = job->convolution;
    const nb_limb limb = nb_limb_at(&c->forest, index);
    const int64_t limb_end = nb_limb_end_row(limb), first = NB_MAX(b->first_row, limb.first_row);
    _Alignas(64) float d_sums[TAPS][SKEWED_COLS];
    for (int64_t t = first, ahead = t; t < NB_MIN(b->end_row, limb_end); t++) {
        for (; ahead < t + c->taps.cols; ahead++) {
            if (ahead < limb_end)
                find_d_sum(d_sums[ahead % TAPS], job, b, limb, ahead);
            else
                sum_children(d_sums[ahead % TAPS], job, b, index, ahead - limb_end);
        }
        nb_taps later;
        for (int64_t j = 0; j < TAPS; j++) {
            later.weights[j] = b->weights[j];
            later.rows[j] = j < c->taps.cols ? d_sums[(t + j) % TAPS] : zeros;
        }
        job->routines->sum_taps(nb_tensor_at(job->out, t, b->first_col), &later, b->cols,
                                job->out.dtype);
    }
}

static void backward_task(void *context, int64_t index, int thread)
{
    (void)thread;
    const convolve_job *job = context;
    const nb_forest *forest = &job->convolution->forest;
    block b;
    find_block(&b, job, index);
    int32_t last = nb_limb_holding(forest, b.end_row - 1);
    for (int32_t limb = nb_limb_holding(forest, b.first_row); limb <= last; limb++)
        backward_limb(job, &b, limb);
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
