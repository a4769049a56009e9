/* Cross-entropy with an online softmax over slabs of the vocabulary, so that a row's logits never
 * exist all at once and are computed only once.
 *
 * With e = exp(logit - max), the gradient is (sum of e W over the other words, minus the sum of
 * their e times the label's W) / the sum of all e. Leaving the label out of the sums keeps a
 * confident token's small gradient from being the difference of two large numbers. Under a cap,
 * each word's W is also multiplied by the cap's slope at its logit. */
#include <float.h>
#include <math.h>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/product.h"

enum { SLAB_WORDS = 1536 }; /* a whole number of every instruction set's slices and blocks */

typedef struct {
    float max;    /* of the logits so far */
    float others; /* the sum of exp(logit - max) so far, without the label's */
    float label_logit;
} row_state;

typedef struct {
    const nb_routines *routines;
    nb_tensor losses, dx, labels;
    nb_tensor sums; /* fp32, of which dx is made: dx itself, or else scratch memory */
    const nb_weight *head;
    float scale, cap;
    row_state *states; /* [n] */
    nb_tensor logits;  /* [n, words of this slab] */
    int64_t first_word;
} loss_job;

static int64_t scratch_floats(const nb_routines *routines, int64_t row_count, int64_t width)
{
    return row_count * (nb_scratch_stride(SLAB_WORDS) +
                        (routines->dtype == NB_F32 ? 0 : nb_scratch_stride(width)) +
                        (int64_t)(sizeof(row_state) / sizeof(float)));
}

nb_scratch_need nb_head_loss_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    return (nb_scratch_need){
        .per_thread = NB_CEIL_DIV(limits->vocab_size, SLAB_WORDS),
        .shared = scratch_floats(routines, limits->loss_row_count, limits->hidden_size)};
}

/* Turns a row's logits[count] of one slab into e, and adds them to the state. `label` counts from
 * the slab's first word. Returns the factor that brings earlier sums to the new maximum. */
static float absorb(const nb_routines *routines, row_state *state, float *logits, int64_t count,
                    int64_t label, float cap)
{
    if (cap > 0)
        routines->soft_cap(logits, cap, count);
    float max = routines->max(logits, state->max, count), shrink = 1;
    if (label >= 0 && label < count) {
        state->label_logit = logits[label];
        logits[label] = -INFINITY;
    }
    if (max > state->max) {
        shrink = state->max;
        routines->exponentiate(&shrink, max, 1);
        state->others *= shrink;
    }
    state->max = max;
    state->others += cap > 0 ? routines->exponentiate_capped(logits, max, cap, count)
                             : routines->exponentiate(logits, max, count);
    return shrink;
}

static void absorb_row(const void *context, int64_t row, int thread)
{
    (void)thread;
    const loss_job *job = context;
    float *logits = nb_row(job->logits, row);
    float shrink = absorb(job->routines, &job->states[row], logits, job->logits.cols,
                          nb_index_at(job->labels, row) - job->first_word, job->cap);
    if (!job->dx.data)
        return;
    if (shrink != 1 && job->first_word > 0)
        job->routines->scale(nb_row(job->sums, row), nb_row(job->sums, row), shrink, job->dx.cols);
    nb_store_row(job->routines, nb_narrowed_view(job->routines, job->logits), row, logits);
}

/* Minus the gradient of the label's logit, times the sum of all e. */
static float label_share(row_state state, float cap)
{
    float tangent = cap > 0 ? state.label_logit / cap : 0;
    return state.others * (1 - tangent * tangent);
}

static void finish_row(const void *context, int64_t row, int thread)
{
    (void)thread;
    const loss_job *job = context;
    row_state state = job->states[row];
    double label_shifted = (double)state.label_logit - state.max;
    double sum = state.others + exp(label_shifted);
    nb_row(job->losses, 0)[row] = (float)(log(sum) - label_shifted);
    if (!job->dx.data)
        return;

    float factor = (float)(job->scale / sum), *dx = nb_row(job->sums, row);
    float share = label_share(state, job->cap);
    float *word = nb_row(job->logits, row); /* free by now */
    for (int64_t first = 0; first < job->dx.cols; first += SLAB_WORDS) {
        int64_t count = NB_MIN(job->dx.cols - first, SLAB_WORDS);
        job->routines->decode(word, job->head, nb_index_at(job->labels, row) * job->dx.cols + first,
                              count);
        for (int64_t i = 0; i < count; i++)
            dx[first + i] = factor * (dx[first + i] - share * word[i]);
    }
    nb_store_row(job->routines, job->dx, row, dx);
}

static void absorb_slab(const nb_stream *s, const loss_job *job, nb_tensor x)
{
    nb_right words = {.weight = job->head, .first_row = job->first_word, .transposed = true};
    nb_product logits = {.out = job->logits,
                         .terms = {{.left = nb_left_of(x), .right = words, .depth = x.cols}},
                         .term_count = 1};
    nb_multiply(s, &logits, 1);
    nb_for_each_row(s, x.rows, job->logits.cols, absorb_row, job);
    if (!job->dx.data)
        return;

    words.transposed = false;
    nb_product gradient = {
        .out = job->sums,
        .addend = job->first_word > 0 ? job->sums : (nb_tensor){0},
        .terms = {{.left = nb_left_of(nb_narrowed_view(job->routines, job->logits)),
                   .right = words,
                   .depth = job->logits.cols}},
        .term_count = 1};
    nb_multiply(s, &gradient, 1);
}

void nb_cpu_head_loss(nb_stream *s, nb_tensor losses, nb_tensor dx, nb_tensor x,
                      const nb_weight *head, nb_tensor labels, float scale, float cap)
{
    int64_t float_count = scratch_floats(nb_routines_of(s), x.rows, x.cols);
    float *scratch = nb_shared_scratch(s, float_count);
    int64_t stride = nb_scratch_stride(SLAB_WORDS);
    loss_job job = {.routines = nb_routines_of(s),
                    .losses = losses,
                    .dx = dx,
                    .sums = dx,
                    .labels = labels,
                    .head = head,
                    .scale = scale,
                    .cap = cap,
                    .states = (row_state *)(scratch + float_count) - x.rows,
                    .logits = {scratch, NB_F32, x.rows, SLAB_WORDS, stride}};
    if (dx.dtype != NB_F32)
        job.sums = (nb_tensor){scratch + x.rows * stride, NB_F32, dx.rows, dx.cols,
                               nb_scratch_stride(dx.cols)};
    for (int64_t row = 0; row < x.rows; row++)
        job.states[row] = (row_state){.max = -FLT_MAX};
    for (; job.first_word < head->rows; job.first_word += SLAB_WORDS) {
        job.logits.cols = NB_MIN(head->rows - job.first_word, SLAB_WORDS);
        absorb_slab(s, &job, x);
    }
    nb_for_each_row(s, x.rows, x.cols, finish_row, &job);
}

/* -- From logits that are all there, in the same slabs and so to the same losses -- */

typedef struct {
    const nb_stream *stream;
    nb_tensor losses, d_logits, logits, labels, weights;
    int64_t vocab_size;
    float scale, cap;
} entropy_job;

static void take_row(const void *context, int64_t row, int thread)
{
    const entropy_job *job = context;
    const nb_routines *routines = nb_routines_of(job->stream);
    float *logits = nb_row(job->logits, row), *maxima = nb_thread_scratch(job->stream, thread);
    int64_t count = job->vocab_size, label = nb_index_at(job->labels, row);
    row_state state = {.max = -FLT_MAX};
    for (int64_t first = 0; first < count; first += SLAB_WORDS) {
        absorb(routines, &state, logits + first, NB_MIN(count - first, SLAB_WORDS), label - first,
               job->cap);
        maxima[first / SLAB_WORDS] = state.max;
    }
    double label_shifted = (double)state.label_logit - state.max;
    double sum = state.others + exp(label_shifted);
    nb_row(job->losses, 0)[row] = (float)(log(sum) - label_shifted);
    if (!job->d_logits.data)
        return;

    double weight = job->weights.data ? nb_row(job->weights, 0)[row] : 1;
    const float factor = (float)(job->scale * weight / sum), *shrinks = maxima;
    routines->exponentiate(maxima, state.max, NB_CEIL_DIV(count, SLAB_WORDS));
    for (int64_t first = 0; first < count; first += SLAB_WORDS)
        routines->scale(logits + first, logits + first, factor * shrinks[first / SLAB_WORDS],
                        NB_MIN(count - first, SLAB_WORDS));
    logits[label] = -label_share(state, job->cap) * factor;
    memset(logits + count, 0, (size_t)(job->logits.cols - count) * sizeof *logits);
    nb_store_row(routines, job->d_logits, row, logits);
}

void nb_cpu_cross_entropy(nb_stream *s, nb_tensor losses, nb_tensor d_logits, nb_tensor logits,
                          int64_t vocab_size, nb_tensor labels, nb_tensor weights, float scale,
                          float cap)
{
    const entropy_job job = {s, losses, d_logits, logits, labels, weights, vocab_size, scale, cap};
    nb_for_each_row(s, logits.rows, logits.cols, take_row, &job);
}
