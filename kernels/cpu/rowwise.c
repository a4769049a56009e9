/* The operations in which each row is a task of its own. */
#include <stdatomic.h>

#include "kernels/cpu/operands.h"
#include "kernels/cpu/operations.h"

/* One row of each of an operation's tensors, in fp32. `out` is the first of them. */
typedef struct {
    int64_t t;
    float *out;
    const float *x, *dy, *residual; /* or NULL */
} row;

typedef struct row_arguments row_arguments;
typedef void row_operation(const row_arguments *a, row r);

/* The arguments of any of them. */
struct row_arguments {
    const nb_stream *stream;
    const nb_routines *routines;
    row_operation *operation;
    nb_tensor out, x, dy;
    nb_tensor residual; /* absent, `out` or another */
    bool reads_out;
    const nb_weight *table;
    nb_tensor tokens, weights;
    const nb_rope *rope;
    const float *norms[2]; /* decoded norm weights: for rope, q's and k's, or NULL */
    int64_t norm_width;
    float eps, factor;
};

nb_scratch_need nb_rowwise_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    int64_t heads = (int64_t)(limits->head_count + limits->kv_head_count) * limits->head_size;
    int64_t widest =
        NB_MAX(NB_MAX(limits->hidden_size, limits->feature_count), NB_MAX(heads, limits->rank));
    /* In bf16, a row of each tensor. In fp32, only a row of heads that change places. */
    return (nb_scratch_need){
        .per_thread = routines->dtype == NB_F32 ? 2 * heads : 4 * nb_scratch_stride(widest),
        .shared = NB_MAX(widest, 2 * (int64_t)limits->head_size)};
}

/* Decodes a norm's weight into the slot-th such piece of scratch. An absent one gives ones. */
static const float *decode_norm(const nb_stream *s, const nb_weight *w, int slot)
{
    float *values = nb_shared_scratch(s, (slot + 1) * w->cols) + slot * w->cols;
    if (w->format)
        nb_routines_of(s)->decode(values, w, 0, w->cols);
    for (int64_t i = 0; !w->format && i < w->cols; i++)
        values[i] = 1;
    return values;
}

/* Row t in fp32: where it is, or in the next of the thread's scratch memory. */
static float *take_row(const row_arguments *a, float **scratch, nb_tensor tensor, int64_t t,
                       bool is_read)
{
    if (!tensor.data || tensor.dtype == NB_F32)
        return tensor.data ? nb_row(tensor, t) : NULL;
    float *values = *scratch;
    *scratch += NB_ROUND_UP(tensor.cols, NB_MAX_LANES);
    if (is_read)
        nb_load_row(a->routines, values, tensor, t);
    if (t + 1 < tensor.rows && tensor.data == a->out.data)
        a->routines->prefetch_output(nb_tensor_rows(tensor, t + 1, 1));
    else if (t + 1 < tensor.rows)
        nb_prefetch(nb_tensor_rows(tensor, t + 1, 1));
    return values;
}

static void run_row(const void *context, int64_t t, int thread)
{
    const row_arguments *a = context;
    float *scratch = nb_thread_scratch(a->stream, thread);
    bool adds_to_out = a->residual.data == a->out.data;
    row r = {.t = t, .out = take_row(a, &scratch, a->out, t, a->reads_out || adds_to_out)};
    r.x = take_row(a, &scratch, a->x, t, true);
    r.dy = take_row(a, &scratch, a->dy, t, true);
    r.residual = adds_to_out ? r.out : take_row(a, &scratch, a->residual, t, true);
    NB_ASSERT(scratch <= nb_thread_scratch(a->stream, thread + 1));
    a->operation(a, r);
    nb_store_row(a->routines, a->out, t, r.out);
}

static void run_rows(const nb_stream *s, row_operation *operation, row_arguments arguments)
{
    arguments.stream = s;
    arguments.routines = nb_routines_of(s);
    arguments.operation = operation;
    nb_for_each_row(s, arguments.out.rows, arguments.out.cols, run_row, &arguments);
}

static void embed_row(const row_arguments *a, row r)
{
    a->routines->decode(r.out, a->table, nb_index_at(a->tokens, r.t) * a->out.cols, a->out.cols);
}

void nb_cpu_embed(nb_stream *s, nb_tensor y, const nb_weight *table, nb_tensor tokens)
{
    run_rows(s, embed_row, (row_arguments){.out = y, .tokens = tokens, .table = table});
}

static void scale_row(const row_arguments *a, row r)
{
    a->routines->scale(r.out, r.out, a->factor, a->out.cols);
}

void nb_cpu_scale(nb_stream *s, nb_tensor x, float factor)
{
    run_rows(s, scale_row, (row_arguments){.out = x, .reads_out = true, .factor = factor});
}

static void weigh_row(const row_arguments *a, row r)
{
    a->routines->scale(r.out, r.out, nb_row(a->weights, 0)[r.t], a->out.cols);
}

void nb_cpu_scale_rows(nb_stream *s, nb_tensor x, nb_tensor weights)
{
    run_rows(s, weigh_row, (row_arguments){.out = x, .reads_out = true, .weights = weights});
}

static void add_row(const row_arguments *a, row r)
{
    a->routines->add(r.out, r.out, r.x, a->out.cols);
}

void nb_cpu_add(nb_stream *s, nb_tensor y, nb_tensor x)
{
    run_rows(s, add_row, (row_arguments){.out = y, .x = x, .reads_out = true});
}

static row_arguments norm_arguments(const nb_stream *s, nb_tensor out, nb_tensor x,
                                    nb_tensor residual, const nb_weight *w, float eps)
{
    return (row_arguments){.out = out,
                           .x = x,
                           .residual = residual,
                           .norms = {decode_norm(s, w, 0)},
                           .norm_width = w->cols,
                           .eps = eps};
}

static void norm_row(const row_arguments *a, row r)
{
    for (int64_t i = 0; i < a->x.cols; i += a->norm_width)
        a->routines->norm(r.out + i, r.residual ? r.residual + i : NULL, r.x + i, a->norms[0],
                          a->eps, a->norm_width);
}

void nb_cpu_rms_norm(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_weight *w,
                     float eps)
{
    run_rows(s, norm_row, norm_arguments(s, y, x, residual, w, eps));
}

static void norm_row_backward(const row_arguments *a, row r)
{
    for (int64_t i = 0; i < a->x.cols; i += a->norm_width)
        a->routines->norm_backward(r.out + i, r.residual ? r.residual + i : NULL, r.dy + i, r.x + i,
                                   a->norms[0], a->eps, a->norm_width);
}

void nb_cpu_rms_norm_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                              nb_tensor residual, const nb_weight *w, float eps)
{
    row_arguments arguments = norm_arguments(s, dx, x, residual, w, eps);
    arguments.dy = dy;
    run_rows(s, norm_row_backward, arguments);
}

static row_arguments rope_arguments(const nb_stream *s, nb_tensor out, nb_tensor x,
                                    const nb_rope *rope)
{
    return (row_arguments){
        .out = out,
        .x = x,
        .rope = rope,
        .eps = rope->norm_eps,
        .norms = {rope->q_norm.format ? decode_norm(s, &rope->q_norm, 0) : NULL,
                  rope->k_norm.format ? decode_norm(s, &rope->k_norm, 1) : NULL}};
}

static void rope_row(const row_arguments *a, row r)
{
    const nb_rope *rope = a->rope;
    const float *rotation = nb_row(rope->rotations, nb_index_at(rope->positions, r.t));
    const int64_t turned = rope->rotations.cols;
    for (int64_t h = 0, d = rope->head_size; h < rope->head_count + rope->kv_head_count; h++) {
        const float *norm = a->norms[h >= rope->head_count], *x = r.x + h * d;
        float *y = r.out + h * d;
        if (norm)
            a->routines->norm(y, NULL, x, norm, a->eps, d);
        else
            memcpy(y + turned, x + turned, (size_t)(d - turned) * sizeof *y);
        a->routines->rotate(y, norm ? y : x, rotation, 1, turned);
    }
}

void nb_cpu_rope(nb_stream *s, nb_tensor y, nb_tensor x, const nb_rope *rope)
{
    run_rows(s, rope_row, rope_arguments(s, y, x, rope));
}

static void rope_row_backward(const row_arguments *a, row r)
{
    const nb_rope *rope = a->rope;
    const float *rotation = nb_row(rope->rotations, nb_index_at(rope->positions, r.t));
    const int64_t turned = rope->rotations.cols;
    for (int64_t h = 0, d = rope->head_size; h < rope->head_count + rope->kv_head_count; h++) {
        const float *norm = a->norms[h >= rope->head_count];
        float *gradient = r.out + h * d;
        a->routines->rotate(gradient, gradient, rotation, -1, turned);
        if (norm)
            a->routines->norm_backward(gradient, NULL, gradient, r.x + h * d, norm, a->eps, d);
    }
}

void nb_cpu_rope_backward(nb_stream *s, nb_tensor gradient, nb_tensor x, const nb_rope *rope)
{
    row_arguments arguments = rope_arguments(s, gradient, x, rope);
    arguments.reads_out = true;
    run_rows(s, rope_row_backward, arguments);
}

/* -- Rows that are taken in their own dtype -- */

typedef struct {
    const nb_routines *routines;
    nb_gate function;
    nb_tensor gate, up;
    nb_tensor y; /* or in the backward pass, its gradient */
    nb_tensor d_gate, d_up;
} glu_job;

static void glu_row(const void *context, int64_t t, int thread)
{
    (void)thread;
    const glu_job *job = context;
    job->routines->glu(nb_tensor_at(job->y, t, 0), nb_tensor_at(job->gate, t, 0),
                       nb_tensor_at(job->up, t, 0), job->function, job->y.cols, job->y.dtype);
}

void nb_cpu_glu(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation activation)
{
    glu_job job = {nb_routines_of(s), nb_gate_of(activation), gate, up, .y = y};
    nb_for_each_row(s, y.rows, y.cols, glu_row, &job);
}

static void glu_row_backward(const void *context, int64_t t, int thread)
{
    (void)thread;
    const glu_job *job = context;
    job->routines->glu_backward(nb_tensor_at(job->d_gate, t, 0), nb_tensor_at(job->d_up, t, 0),
                                nb_tensor_at(job->y, t, 0), nb_tensor_at(job->gate, t, 0),
                                nb_tensor_at(job->up, t, 0), job->function, job->y.cols,
                                job->y.dtype);
}

void nb_cpu_glu_backward(nb_stream *s, nb_tensor d_gate, nb_tensor d_up, nb_tensor dy,
                         nb_tensor gate, nb_tensor up, nb_activation activation)
{
    glu_job job = {nb_routines_of(s), nb_gate_of(activation), gate, up, dy, d_gate, d_up};
    nb_for_each_row(s, dy.rows, 2 * dy.cols, glu_row_backward, &job);
}

typedef struct {
    const nb_stream *stream;
    nb_tensor x;
    int32_t head_size;
    bool unzips;
} zip_job;

static void zip_row(const void *context, int64_t t, int thread)
{
    const zip_job *job = context;
    size_t head_bytes = (size_t)job->head_size * nb_dtype_size(job->x.dtype);
    size_t count = (size_t)(job->x.cols / job->head_size);
    NB_ASSERT(count * head_bytes <= job->stream->thread_scratch_bytes);
    char *heads = nb_tensor_at(job->x, t, 0);
    const char *before = memcpy(nb_thread_scratch(job->stream, thread), heads, count * head_bytes);
    for (size_t zipped = 0; zipped < count; zipped++) {
        size_t unzipped = zipped / 2 + (zipped % 2 ? 0 : count / 2);
        size_t to = job->unzips ? unzipped : zipped, from = job->unzips ? zipped : unzipped;
        memcpy(heads + to * head_bytes, before + from * head_bytes, head_bytes);
    }
}

void nb_cpu_unzip_heads(nb_stream *s, nb_tensor x, int32_t head_size)
{
    nb_for_each_row(s, x.rows, x.cols, zip_row, &(zip_job){s, x, head_size, .unzips = true});
}

void nb_cpu_zip_heads(nb_stream *s, nb_tensor x, int32_t head_size)
{
    nb_for_each_row(s, x.rows, x.cols, zip_row, &(zip_job){s, x, head_size, .unzips = false});
}

/* -- Rows that may be very long, in pieces -- */

enum { PIECE_VALUES = 4096 };

typedef struct {
    const nb_routines *routines;
    nb_tensor y, x;
    int64_t row_pieces;
} narrow_job;

static void narrow_piece(const void *context, int64_t piece, int thread)
{
    (void)thread;
    const narrow_job *job = context;
    int64_t t = piece / job->row_pieces, first = piece % job->row_pieces * PIECE_VALUES;
    job->routines->narrow(nb_tensor_at(job->y, t, first), nb_row(job->x, t) + first,
                          NB_MIN(job->y.cols - first, PIECE_VALUES));
}

void nb_cpu_copy(nb_stream *s, nb_tensor y, nb_tensor x)
{
    if (y.dtype == x.dtype || y.cols == 0) {
        nb_host_copy(s, y, x);
        return;
    }
    narrow_job job = {nb_routines_of(s), y, x, NB_CEIL_DIV(y.cols, PIECE_VALUES)};
    nb_for_each_row(s, y.rows * job.row_pieces, NB_MIN(y.cols, PIECE_VALUES), narrow_piece, &job);
}

typedef struct {
    const nb_routines *routines;
    nb_tensor sum, gradient;
    float limit;
    atomic_bool *faulted;
} accumulate_job;

static void accumulate_piece(const void *context, int64_t piece, int thread)
{
    (void)thread;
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
