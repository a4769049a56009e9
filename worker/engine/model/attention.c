/* Causal self-attention, as a layer's mixer:
 *
 *     q, k, v = QKV(rms_norm(x))
 *     o       = softmax(softmax_scale rope(q) rope(k)^T) v
 *     f(x)    = O(o)
 *
 * nb_attention_kind has what some models add: a gate on o, a norm of v, k used as v, and keys and
 * values that are borrowed from an earlier layer. Letters are those of kernels.h. */
#include <math.h>

#include "engine/model/branch.h"
#include "kernels/fusions.h"

static const nb_tensor absent;

static int64_t q_width(const nb_attention_kind *a)
{
    return (int64_t)a->head_count * a->head_size;
}

static int64_t kv_width(const nb_attention_kind *a)
{
    return (int64_t)a->kv_head_count * a->head_size;
}

/* The heads of k that the layer itself makes. */
static int32_t own_key_heads(const nb_attention_kind *a)
{
    return a->sharing == NB_KV_BORROWED ? 0 : a->kv_head_count;
}

static int64_t qk_width(const nb_attention_kind *a)
{
    return (int64_t)(a->head_count + own_key_heads(a)) * a->head_size;
}

/* -- Tensors -- */

typedef struct {
    nb_tensor qkv, dqkv;  /* [T, QKV's outputs], before RoPE */
    nb_tensor qk;         /* [T, (H + K) d], after RoPE, which is cheap to repeat */
    nb_tensor normed_v;   /* [T, K d], the same; or absent */
    nb_tensor dk, dv;     /* [T, K d], where they are no columns of dqkv; or absent */
    nb_tensor o, d_o;     /* [T, H d] */
    nb_tensor gated_o;    /* the same, and cheap to repeat; or absent */
    nb_tensor log_sums;   /* fp32 [T, H] */
    nb_tensor u_qkv, u_o; /* what each linear keeps for its adapter */
    nb_tensor keys,
        values; /* [rows, K d], as attention reads them: the texts' caches, or to be lent */
    nb_tensor d_keys, d_values; /* [T, K d], summed over the borrowers */
} tensors;

static tensors take_tensors(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    const nb_attention_kind *a = &nb_kind_of(&workload->config, layer)->attention;
    nb_arena *scratch = nb_arena_for(memory, NB_SCRATCH), *lent = nb_arena_for(memory, NB_LENT);
    nb_arena *recomputable = nb_arena_for(memory, NB_RECOMPUTABLE);
    int64_t q = q_width(a), kv = kv_width(a), rank = workload->lora.rank;
    int64_t qkv = nb_linear_sizes_of(workload, layer, NB_QKV).output_count;
    bool borrows = a->sharing == NB_KV_BORROWED;
    tensors t = {0};
    t.qkv = nb_take_activation(recomputable, qkv);
    t.qk = nb_take_activation(scratch, qk_width(a));
    t.o = nb_take_linear_operand(recomputable, q);
    t.log_sums = nb_take_per_token(recomputable, NB_F32, a->head_count);
    t.u_qkv = nb_take_u(recomputable, workload, layer, NB_QKV, 3 * rank);
    t.u_o = nb_take_u(recomputable, workload, layer, NB_O, rank);
    if (a->norms_values && !borrows)
        t.normed_v = nb_take_activation(scratch, kv);
    if (a->has_output_gate)
        t.gated_o = nb_take_linear_operand(scratch, q);

    if (workload->purpose == NB_GENERATE && !borrows) {
        nb_arena *cached = nb_arena_for(memory, NB_CACHED);
        int64_t rows = (int64_t)workload->text_count * nb_key_capacity(workload, a->window);
        t.keys = nb_take_rows(cached, rows, kv);
        t.values = nb_take_rows(cached, rows, kv);
    } else if (a->sharing == NB_KV_LENT) {
        t.keys = nb_take_activation(lent, kv);
        t.values = nb_take_activation(lent, kv);
    }
    if (workload->purpose != NB_TRAIN)
        return t;

    t.dqkv = nb_take_linear_operand(scratch, qkv);
    t.d_o = nb_take_activation(scratch, q);
    if (borrows)
        t.dk = nb_take_activation(scratch, kv);
    if (borrows || a->norms_values)
        t.dv = nb_take_activation(scratch, kv);
    if (a->sharing == NB_KV_LENT) {
        t.d_keys = nb_take_activation(lent, kv);
        t.d_values = nb_take_activation(lent, kv);
    }
    return t;
}

static void plan(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    take_tensors(memory, workload, layer);
}

static tensors find_tensors(const nb_pass *p, int32_t layer)
{
    nb_branch_memory memory = nb_bind_memory(p, layer, NB_MIXER_BRANCH);
    return take_tensors(&memory, p->workload, layer);
}

/* The columns of qkv or of its gradient. Those that the layer lacks have no width. */
typedef struct {
    nb_tensor zipped; /* the gate and q, which QKV gives a head of each at a time */
    nb_tensor gate, qk, q, k, v;
} columns;

static columns columns_of(nb_tensor qkv, const nb_attention_kind *a)
{
    columns c = {.gate = nb_tensor_cols(qkv, 0, a->has_output_gate ? q_width(a) : 0)};
    c.zipped = nb_tensor_cols(qkv, 0, 2 * c.gate.cols);
    c.qk = nb_tensor_cols(qkv, c.gate.cols, qk_width(a));
    c.q = nb_tensor_cols(c.qk, 0, q_width(a));
    c.k = nb_tensor_cols(c.qk, c.q.cols, c.qk.cols - c.q.cols);
    c.v = a->values_are_keys ? c.k : nb_tensor_cols(c.qk, c.qk.cols, c.k.cols);
    return c;
}

/* -- The formula, for one layer and one micro-batch -- */

typedef struct {
    const nb_attention_kind *kind;
    tensors t;
    tensors lender; /* the layer's own, unless it borrows */
    columns c;      /* of t.qkv */
    nb_norm_linear qkv;
    nb_weight v_norm;
    nb_rope_attention attend;
    nb_linear o;
    nb_dropout dropout;
} steps;

static steps bind_steps(const nb_pass *p, int32_t layer, nb_tensor x)
{
    const nb_model_config *config = &p->workload->config;
    const nb_attention_kind *a = &nb_kind_of(config, layer)->attention;
    const nb_weight *norms = p->weights->layers[layer].norms;
    const tensors t = find_tensors(p, layer);
    const columns c = columns_of(t.qkv, a);
    const nb_rope rope = {
        .head_count = a->head_count,
        .kv_head_count = own_key_heads(a),
        .head_size = a->head_size,
        .q_norm = norms[NB_Q_NORM],
        .k_norm = norms[NB_K_NORM],
        .norm_eps = config->norm_eps,
        .positions = nb_pass_values(p, p->memory->inputs.rotation_rows),
        .rotations = p->memory->rotations[a->rope],
    };
    const nb_attention attention = {
        .head_count = a->head_count,
        .kv_head_count = a->kv_head_count,
        .head_size = a->head_size,
        .window = a->window,
        .forest = p->forest,
        .softmax_scale = config->softmax_scale,
        .sinks = p->weights->layers[layer].constants[NB_SINKS],
    };
    return (steps){
        .kind = a,
        .t = t,
        .lender = a->sharing == NB_KV_BORROWED ? find_tensors(p, a->lender) : t,
        .c = c,
        .qkv = nb_bind_norm_linear(p, layer, NB_MIXER_NORM, NB_QKV, t.qkv, t.u_qkv, x),
        .v_norm = {.rows = 1, .cols = a->head_size},
        .attend = {.o = t.o,
                   .log_sums = t.log_sums,
                   .qk = t.qk,
                   .x = c.qk,
                   .v = t.normed_v.data ? t.normed_v : c.v,
                   .rope = rope,
                   .attention = attention},
        .o = nb_bind_linear(p, layer, NB_O),
        .dropout = nb_bind_dropout(p),
    };
}

/* In place, for q or its gradient. The models that do this have no norm of q, so it can come before
 * RoPE. */
static void scale_queries(const nb_pass *p, nb_tensor q)
{
    if (p->scales_queries)
        p->kernels->scale_rows(p->stream, q, nb_pass_values(p, p->memory->inputs.query_scales));
}

static void norm_values(const nb_pass *p, const steps *s)
{
    if (s->t.normed_v.data)
        p->kernels->rms_norm(p->stream, s->t.normed_v, s->c.v, absent, &s->v_norm, s->qkv.eps);
}

/* Returns O's input. */
static nb_tensor gate_output(const nb_pass *p, const steps *s)
{
    if (!s->kind->has_output_gate)
        return s->t.o;
    p->kernels->glu(p->stream, s->t.gated_o, s->c.gate, s->t.o, NB_SIGMOID);
    return s->t.gated_o;
}

static nb_tensor rotated_queries(const steps *s)
{
    return nb_tensor_cols(s->t.qk, 0, s->c.q.cols);
}

static nb_tensor rotated_keys(const steps *s)
{
    return nb_tensor_cols(s->t.qk, s->c.q.cols, s->c.k.cols);
}

/* Keys and values that outlast the layer cannot stay inside the fused run of RoPE and attention. */
static void attend_to_stored(const nb_pass *p, const steps *s)
{
    const nb_kernels *op = p->kernels;
    const nb_rope_attention *a = &s->attend;
    op->rope(p->stream, a->qk, a->x, &a->rope);
    if (s->kind->sharing != NB_KV_BORROWED) {
        op->copy(p->stream, s->t.keys, rotated_keys(s));
        op->copy(p->stream, s->t.values, a->v);
    }
    op->attention(p->stream, a->o, a->log_sums, rotated_queries(s), s->lender.keys,
                  s->lender.values, &a->attention);
}

/* Some rows of a text's region in the keys or the values. */
static nb_tensor cached_rows(const nb_pass *p, nb_tensor caches, int32_t text, int32_t first,
                             int32_t count)
{
    return nb_tensor_rows(caches, text * (caches.rows / p->workload->text_count) + first, count);
}

/* Pieces of one token attend all at once, and longer ones each alone. */
static void attend_to_texts(const nb_pass *p, int32_t layer, const steps *s)
{
    const nb_kernels *op = p->kernels;
    const nb_texts *texts = p->texts;
    const nb_key_ranges *ranges = &texts->ranges[p->workload->config.kind_of[layer]];
    const nb_rope_attention *a = &s->attend;
    const nb_tensor q = rotated_queries(s), k = s->lender.keys, v = s->lender.values;
    op->rope(p->stream, a->qk, a->x, &a->rope);
    if (s->kind->sharing != NB_KV_BORROWED) {
        op->scatter_rows(p->stream, k, rotated_keys(s), ranges->last_rows);
        op->scatter_rows(p->stream, v, a->v, ranges->last_rows);
    }
    if (texts->piece_count == p->token_count) {
        op->attend_to_caches(p->stream, a->o, q, k, v, ranges, &a->attention);
        return;
    }
    for (int32_t i = 0, row = 0; i < texts->piece_count; row += texts->pieces[i++].count) {
        const nb_text_piece *piece = &texts->pieces[i];
        nb_attention alone = a->attention;
        alone.forest =
            (nb_forest){nb_tensor_rows(texts->limbs, i, 1), piece->count, piece->count, 0};
        alone.cached_count = piece->first - nb_first_cached_position(alone.window, piece->first);
        const int32_t key_count = alone.cached_count + piece->count;
        op->attention(p->stream, nb_tensor_rows(a->o, row, piece->count),
                      nb_tensor_rows(a->log_sums, row, piece->count),
                      nb_tensor_rows(q, row, piece->count),
                      cached_rows(p, k, piece->text, 0, key_count),
                      cached_rows(p, v, piece->text, 0, key_count), &alone);
    }
}

/* A borrower hands the gradients of k and v to its lender, whose backward pass comes later. */
static void attend_to_stored_backward(const nb_pass *p, const steps *s, const columns *d,
                                      nb_tensor dv)
{
    const nb_kernels *op = p->kernels;
    const nb_rope_attention *a = &s->attend;
    bool borrows = s->kind->sharing == NB_KV_BORROWED;
    nb_tensor dk = borrows ? s->t.dk : d->k;
    op->attention_backward(p->stream, d->q, dk, dv, s->t.d_o, a->o, a->log_sums, rotated_queries(s),
                           s->lender.keys, s->lender.values, &a->attention);
    if (borrows) {
        op->add(p->stream, s->lender.d_keys, dk);
        op->add(p->stream, s->lender.d_values, dv);
    } else {
        op->add(p->stream, dk, s->t.d_keys);
        op->add(p->stream, dv, s->t.d_values);
    }
    op->rope_backward(p->stream, d->qk, a->x, &a->rope);
}

static void compute(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x, nb_tensor residual)
{
    const nb_kernels *op = p->kernels;
    const steps s = bind_steps(p, layer, x);

    nb_norm_linear_forward(op, p->stream, &s.qkv);
    if (s.kind->has_output_gate)
        op->unzip_heads(p->stream, s.c.zipped, s.kind->head_size);
    scale_queries(p, s.c.q);
    norm_values(p, &s);
    if (p->texts)
        attend_to_texts(p, layer, &s);
    else if (s.lender.keys.data)
        attend_to_stored(p, &s);
    else
        nb_rope_attention_forward(op, p->stream, &s.attend);
    nb_linear_forward(op, p->stream, y, s.t.u_o, gate_output(p, &s), residual, &s.o, &s.dropout);
}

static void forward(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x, nb_tensor residual)
{
    const tensors t = find_tensors(p, layer);
    if (p->training && t.d_keys.data) {
        p->kernels->zero(p->stream, t.d_keys);
        p->kernels->zero(p->stream, t.d_values);
    }
    compute(p, layer, y, x, residual);
}

static void backward(const nb_pass *p, int32_t layer, nb_tensor dx, nb_tensor dy, nb_tensor x)
{
    const nb_kernels *op = p->kernels;
    const steps s = bind_steps(p, layer, x);
    const columns d = columns_of(s.t.dqkv, s.kind);
    nb_tensor dv = s.t.dv.data ? s.t.dv : d.v;

    nb_linear_backward(op, p->stream, s.t.d_o, dy, gate_output(p, &s), s.t.u_o, &s.o, &s.dropout);
    if (s.kind->has_output_gate)
        op->glu_backward(p->stream, d.gate, s.t.d_o, s.t.d_o, s.c.gate, s.t.o, NB_SIGMOID);

    op->rope(p->stream, s.attend.qk, s.attend.x, &s.attend.rope); /* neither of these is kept */
    norm_values(p, &s);
    if (s.lender.keys.data)
        attend_to_stored_backward(p, &s, &d, dv);
    else
        nb_rope_attention_backward(op, p->stream, d.qk, dv, s.t.d_o, &s.attend);

    if (s.t.normed_v.data)
        op->rms_norm_backward(p->stream, d.v, dv, s.c.v, s.kind->values_are_keys ? d.v : absent,
                              &s.v_norm, s.qkv.eps);
    scale_queries(p, d.q);
    if (s.kind->has_output_gate)
        op->zip_heads(p->stream, d.zipped, s.kind->head_size);
    nb_norm_linear_backward(op, p->stream, dx, nb_pass_rows(p, p->memory->dn), s.t.dqkv, &s.qkv);
}

/* -- Its caches, which a borrower lacks -- */

/* Copies `count` keys and values to a row of one text's region, from a row of another's. */
static void copy_keys(const nb_pass *p, int32_t layer, int32_t to_text, int32_t to_row,
                      int32_t from_text, int32_t from_row, int32_t count)
{
    const tensors t = find_tensors(p, layer);
    const nb_tensor both[] = {t.keys, t.values};
    for (size_t i = 0; t.keys.data && i < NB_COUNT(both); i++)
        p->kernels->copy(p->stream, cached_rows(p, both[i], to_text, to_row, count),
                         cached_rows(p, both[i], from_text, from_row, count));
}

static void copy_text(const nb_pass *p, int32_t layer, nb_text_copy copy)
{
    int32_t window = nb_kind_of(&p->workload->config, layer)->attention.window;
    int32_t count = copy.length - nb_first_cached_position(window, copy.length);
    if (count > 0)
        copy_keys(p, layer, copy.to, 0, copy.from, 0, count);
}

static void trim_texts(const nb_pass *p, int32_t layer)
{
    const int32_t window = nb_kind_of(&p->workload->config, layer)->attention.window;
    for (int32_t i = 0; i < p->texts->piece_count; i++) {
        const nb_text_piece *piece = &p->texts->pieces[i];
        const int32_t length = piece->first + piece->count;
        const int32_t first = nb_first_cached_position(window, length), count = length - first;
        const int32_t shift = first - nb_first_cached_position(window, piece->first);
        /* No more at a time than the shift, as a copy may not overlap itself. */
        for (int32_t row = 0; shift > 0 && row < count; row += shift)
            copy_keys(p, layer, piece->text, row, piece->text, row + shift,
                      NB_MIN(shift, count - row));
    }
}

/* -- Its cost, and its self-check -- */

/* The scores take two products forward and four backward, each over the keys that the average query
 * sees. */
static double other_flops_per_token(const nb_layer_kind *kind, double length)
{
    double window = kind->attention.window ? fmin(kind->attention.window, length) : length;
    double keys_seen = window - window * (window - 1) / (2 * length);
    return 2 * 6 * keys_seen * (double)q_width(&kind->attention);
}

static void add_cases(nb_job_cases *cases, int32_t layer)
{
    const nb_model_config *config = &cases->workload->config;
    const nb_layer_kind *kind = nb_kind_of(config, layer);
    const nb_attention_kind *a = &kind->attention;
    const nb_case heads = {.format = nb_norm_format(kind, NB_Q_NORM),
                           NB_HEADS(a->head_count, a->kv_head_count, a->head_size),
                           .rotary_size = config->ropes[a->rope].size};

    nb_add_linear_case(cases, "the job's q, k and v", layer, NB_QKV)->source = NB_FROM_NORM;
    nb_case *rope = nb_add_case_like(cases, "the job's rope", nb_case_rope, heads);
    rope->kv_head_count = own_key_heads(a);

    nb_case *attention = nb_add_case_like(cases, "the job's attention", nb_case_attention, heads);
    nb_pack_examples(cases, attention);
    attention->goes_through_rope = a->sharing == NB_KV_OWN;
    attention->window = a->window;
    attention->has_sinks = nb_find_constant(kind, NB_SINKS).rows > 0;
    /* A larger scale magnifies the rounding of random q and k beyond what the check allows. */
    attention->softmax_scale = fminf(config->softmax_scale, 1 / sqrtf((float)a->head_size));

    if (cases->workload->purpose == NB_GENERATE) {
        nb_case *cached = nb_add_case(cases, *attention);
        cached->name = "the job's attention to caches";
        cached->run = nb_case_attend_to_caches;
    }
    if (a->norms_values)
        nb_add_norm_case(cases, "the job's norm of v", kv_width(a), a->head_size, NB_WEIGHT_ABSENT);
    if (a->has_output_gate) {
        nb_add_case_like(cases, "the job's heads of q and gate", nb_case_zip, heads);
        nb_add_glu_case(cases, "the job's gate on o", q_width(a), NB_SIGMOID);
    }
    nb_add_linear_case(cases, "the job's o", layer, NB_O)->has_residual =
        !kind->norms[NB_MIXER_OUTPUT_NORM].name;
}

const nb_branch nb_attention_branch = {
    .plan = plan,
    .forward = forward,
    .recompute = compute,
    .backward = backward,
    .copy_text = copy_text,
    .trim_texts = trim_texts,
    .other_flops_per_token = other_flops_per_token,
    .add_cases = add_cases,
};
