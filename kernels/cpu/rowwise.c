/* The operations in which each row is a task of its own. */
#include <stdatomic.h>

#include "kernels/cpu/operations.h"

/* The arguments of any of them. `out` is the first of an operation's tensors. */
typedef struct {
    const nb_routines *routines;
    nb_tensor out, x, dy;
    const nb_weight *table;
    const nb_rope *rope;
    const float *norms[2]; /* decoded norm weights: for rope, q's and k's, or NULL */
    float eps;
} row_arguments;

nb_scratch_need nb_rowwise_need(const nb_kernel_limits *limits)
{
    return (nb_scratch_need){.shared = NB_MAX(limits->hidden_size, 2 * (int64_t)limits->head_size)};
}

/* Decodes a norm's weight into the slot-th such piece of scratch. NULL if it is absent. */
static const float *decode_norm(const nb_stream *s, const nb_weight *w, int slot)
{
    if (!w->format)
        return NULL;
    float *values = nb_shared_scratch(s, (slot + 1) * w->cols) + slot * w->cols;
    nb_routines_of(s)->decode(values, w, 0, w->cols);
    return values;
}

static void run_rows(const nb_stream *s, nb_row_task *task, row_arguments arguments)
{
    arguments.routines = nb_routines_of(s);
    nb_for_each_row(s, arguments.out.rows, arguments.out.cols, task, &arguments);
}

static void embed_row(const void *context, int64_t t)
{
    const row_arguments *a = context;
    a->routines->decode(nb_row(a->out, t), a->table, nb_index_at(a->x, t) * a->out.cols,
                        a->out.cols);
}

void nb_cpu_embed(nb_stream *s, nb_tensor y, const nb_weight *table, nb_tensor tokens)
{
    run_rows(s, embed_row, (row_arguments){.out = y, .x = tokens, .table = table});
}

static void norm_row(const void *context, int64_t t)
{
    const row_arguments *a = context;
    a->routines->norm(nb_row(a->out, t), nb_row(a->x, t), a->norms[0], a->eps, a->x.cols);
}

void nb_cpu_rms_norm(nb_stream *s, nb_tensor y, nb_tensor x, const nb_weight *w, float eps)
{
    run_rows(s, norm_row,
             (row_arguments){.out = y, .x = x, .norms = {decode_norm(s, w, 0)}, .eps = eps});
}

static void norm_row_backward(const void *context, int64_t t)
{
    const row_arguments *a = context;
    float *dx = nb_row(a->out, t);
    a->routines->norm_backward(dx, dx, nb_row(a->dy, t), nb_row(a->x, t), a->norms[0], a->eps,
                               a->x.cols);
}

void nb_cpu_rms_norm_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                              const nb_weight *w, float eps)
{
    run_rows(
        s, norm_row_backward,
        (row_arguments){.out = dx, .x = x, .dy = dy, .norms = {decode_norm(s, w, 0)}, .eps = eps});
}

static row_arguments rope_arguments(const nb_stream *s, nb_tensor out, nb_tensor x,
                                    const nb_rope *rope)
{
    return (row_arguments){
        .out = out,
        .x = x,
        .rope = rope,
        .eps = rope->norm_eps,
        .norms = {decode_norm(s, &rope->q_norm, 0), decode_norm(s, &rope->k_norm, 1)}};
}

static void rope_row(const void *context, int64_t t)
{
    const row_arguments *a = context;
    const nb_rope *rope = a->rope;
    const float *rotation = nb_row(rope->rotations, nb_index_at(rope->positions, t));
    for (int64_t h = 0, d = rope->head_size; h < rope->head_count + rope->kv_head_count; h++) {
        const float *norm = a->norms[h >= rope->head_count], *x = nb_row(a->x, t) + h * d;
        float *y = nb_row(a->out, t) + h * d;
        if (norm)
            a->routines->norm(y, x, norm, a->eps, d);
        a->routines->rotate(y, norm ? y : x, rotation, 1, d);
    }
}

void nb_cpu_rope(nb_stream *s, nb_tensor y, nb_tensor x, const nb_rope *rope)
{
    run_rows(s, rope_row, rope_arguments(s, y, x, rope));
}

static void rope_row_backward(const void *context, int64_t t)
{
    const row_arguments *a = context;
    const nb_rope *rope = a->rope;
    const float *rotation = nb_row(rope->rotations, nb_index_at(rope->positions, t));
    for (int64_t h = 0, d = rope->head_size; h < rope->head_count + rope->kv_head_count; h++) {
        const float *norm = a->norms[h >= rope->head_count];
        float *gradient = nb_row(a->out, t) + h * d;
        a->routines->rotate(gradient, gradient, rotation, -1, d);
        if (norm)
            a->routines->norm_backward(gradient, NULL, gradient, nb_row(a->x, t) + h * d, norm,
                                       a->eps, d);
    }
}

void nb_cpu_rope_backward(nb_stream *s, nb_tensor gradient, nb_tensor x, const nb_rope *rope)
{
    run_rows(s, rope_row_backward, rope_arguments(s, gradient, x, rope));
}

static void swiglu_row(const void *context, int64_t t)
{
    const row_arguments *a = context;
    const float *gate = nb_row(a->x, t);
    a->routines->swiglu(nb_row(a->out, t), gate, gate + a->out.cols, a->out.cols);
}

void nb_cpu_swiglu(nb_stream *s, nb_tensor y, nb_tensor gate_up)
{
    run_rows(s, swiglu_row, (row_arguments){.out = y, .x = gate_up});
}

static void swiglu_row_backward(const void *context, int64_t t)
{
    const row_arguments *a = context;
    float *gate = nb_row(a->out, t);
    a->routines->swiglu_backward(gate, gate + a->dy.cols, nb_row(a->dy, t), a->dy.cols);
}

void nb_cpu_swiglu_backward(nb_stream *s, nb_tensor gate_up, nb_tensor dy)
{
    run_rows(s, swiglu_row_backward, (row_arguments){.out = gate_up, .dy = dy});
}

enum { PIECE_VALUES = 4096 };

typedef struct {
    const nb_routines *routines;
    nb_tensor sum, gradient;
    float limit;
    atomic_bool *faulted;
} accumulate_job;

static void accumulate_piece(const void *context, int64_t piece)
{
    const accumulate_job *job = context;
    int64_t first = piece * PIECE_VALUES;
    if (!job->routines->accumulate(nb_tensor_at(job->sum, 0, first),
                                   nb_row(job->gradient, 0) + first, job->limit,
                                   NB_MIN(job->gradient.cols - first, PIECE_VALUES)))
        atomic_store(job->faulted, true);
}

void nb_cpu_accumulate(nb_stream *s, nb_tensor sum, nb_tensor fault, nb_tensor gradient,
                       float limit)
{
    atomic_bool faulted = false;
    accumulate_job job = {nb_routines_of(s), sum, gradient, limit, &faulted};
    nb_for_each_row(s, NB_CEIL_DIV(gradient.cols, PIECE_VALUES), PIECE_VALUES, accumulate_piece,
                    &job);
    if (atomic_load(&faulted))
        *(int32_t *)fault.data = 1;
}
