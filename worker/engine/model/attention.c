/* Causal self-attention, as a layer's mixer:
 *
 *     q, k, v = QKV(rms_norm(x))
 *     o       = softmax(softmax_scale rope(q) rope(k)^T) v
 *     y       = x + O(o)
 *
 * Letters are those of kernels.h. */
#include <math.h>

#include "engine/model/half.h"
#include "kernels/fusions.h"

static int64_t q_width(const nb_model_config *config)
{
    return (int64_t)config->head_count * config->head_size;
}

static int64_t kv_width(const nb_model_config *config)
{
    return (int64_t)config->kv_head_count * config->head_size;
}

/* -- Tensors -- */

typedef struct {
    nb_tensor qkv, dqkv;    /* [T, (H + 2 K) d], before RoPE */
    nb_tensor qk;           /* [T, (H + K) d], after RoPE, which is cheap to repeat */
    nb_tensor o, d_o;       /* [T, H d] */
    nb_tensor log_sums;     /* fp32 [T, H] */
    nb_tensor u_qkv, u_o;   /* each linear's LoRA bottleneck */
    nb_tensor keys, values; /* [positions, K d], the KV cache */
} tensors;

static tensors take_tensors(nb_half_memory *memory, const nb_workload *workload)
{
    nb_arena *scratch = nb_arena_for(memory, NB_SCRATCH), *cached = nb_arena_for(memory, NB_CACHED);
    nb_arena *recomputable = nb_arena_for(memory, NB_RECOMPUTABLE);
    int64_t q = q_width(&workload->config), kv = kv_width(&workload->config);
    int64_t rank = workload->lora.rank;
    tensors t = {0};
    t.qkv = nb_take_activation(recomputable, q + 2 * kv);
    t.qk = nb_take_activation(scratch, q + kv);
    t.o = nb_take_linear_operand(recomputable, q);
    t.log_sums = nb_take_fp32_activation(recomputable, workload->config.head_count);
    t.u_qkv = nb_take_activation(recomputable, 3 * rank);
    t.u_o = nb_take_activation(recomputable, rank);
    if (workload->purpose == NB_TRAIN) {
        t.dqkv = nb_take_linear_operand(scratch, q + 2 * kv);
        t.d_o = nb_take_activation(scratch, q);
    }
    if (workload->purpose == NB_GENERATE) {
        t.keys = nb_take_rows(cached, workload->limits.example_length, kv);
        t.values = nb_take_rows(cached, workload->limits.example_length, kv);
    }
    return t;
}

static void plan(nb_half_memory *memory, const nb_workload *workload)
{
    take_tensors(memory, workload);
}

/* -- The three lines of the formula, for one layer and one micro-batch -- */

typedef struct {
    tensors t;
    nb_norm_linear qkv;
    nb_rope_attention attend;
    nb_linear o;
    nb_dropout dropout;
} steps;

static steps bind_steps(const nb_pass *p, int32_t layer, nb_tensor x)
{
    const nb_model_config *config = &p->workload->config;
    const nb_layer_kind *kind = nb_kind_of(config, layer);
    const nb_weight *norms = p->weights->layers[layer].norms;
    const nb_input_tensors *inputs = &p->memory->inputs;
    nb_half_memory memory = nb_bind_memory(p, &p->memory->layers[layer].mixer);
    const tensors t = take_tensors(&memory, p->workload);
    const nb_rope rope = {
        .head_count = config->head_count,
        .kv_head_count = config->kv_head_count,
        .head_size = config->head_size,
        .q_norm = norms[NB_Q_NORM],
        .k_norm = norms[NB_K_NORM],
        .norm_eps = config->norm_eps,
        .positions = nb_tensor_cols(inputs->positions, 0, p->token_count),
        .rotations = p->memory->rotations[kind->attention.rope],
    };
    const nb_attention attention = {
        .head_count = config->head_count,
        .kv_head_count = config->kv_head_count,
        .head_size = config->head_size,
        .window = kind->attention.window,
        .example_starts = nb_tensor_cols(inputs->example_starts, 0, p->example_count + 1),
        .longest_example = p->longest_example,
        .cached_count = p->cached_count,
        .softmax_scale = config->softmax_scale,
    };
    return (steps){
        .t = t,
        .qkv = {.y = t.qkv,
                .u = t.u_qkv,
                .n = nb_pass_rows(p, p->memory->n),
                .x = x,
                .norm = norms[NB_MIXER_NORM],
                .eps = config->norm_eps,
                .linear = nb_bind_linear(p, layer, NB_QKV),
                .dropout = nb_bind_dropout(p)},
        .attend = {.o = t.o,
                   .log_sums = t.log_sums,
                   .qk = t.qk,
                   .x = nb_tensor_cols(t.qkv, 0, t.qk.cols),
                   .v = nb_tensor_cols(t.qkv, t.qk.cols, kv_width(config)),
                   .rope = rope,
                   .attention = attention},
        .o = nb_bind_linear(p, layer, NB_O),
        .dropout = nb_bind_dropout(p),
    };
}

/* Appends this pass's rows to a KV cache, and returns all that it holds. */
static nb_tensor extend_cache(const nb_pass *p, nb_tensor cache, nb_tensor new_rows)
{
    p->kernels->copy(p->stream, nb_tensor_rows(cache, p->cached_count, p->token_count), new_rows);
    return nb_tensor_rows(cache, 0, p->cached_count + p->token_count);
}

static void attend_with_cache(const nb_pass *p, const steps *s)
{
    const nb_rope_attention *a = &s->attend;
    p->kernels->rope(p->stream, a->qk, a->x, &a->rope);
    nb_tensor q = nb_tensor_cols(a->qk, 0, a->o.cols);
    nb_tensor k = extend_cache(p, s->t.keys, nb_tensor_cols(a->qk, q.cols, a->v.cols));
    nb_tensor v = extend_cache(p, s->t.values, a->v);
    p->kernels->attention(p->stream, a->o, a->log_sums, q, k, v, &a->attention);
}

static void forward(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x)
{
    const nb_kernels *op = p->kernels;
    const steps s = bind_steps(p, layer, x);

    nb_norm_linear_forward(op, p->stream, &s.qkv);
    if (p->workload->purpose == NB_GENERATE)
        attend_with_cache(p, &s);
    else
        nb_rope_attention_forward(op, p->stream, &s.attend);
    op->linear(p->stream, y, s.t.u_o, s.t.o, x, &s.o, &s.dropout);
}

static void backward(const nb_pass *p, int32_t layer, nb_tensor dx, nb_tensor dy, nb_tensor x)
{
    const nb_kernels *op = p->kernels;
    const steps s = bind_steps(p, layer, x);
    nb_tensor dn = nb_pass_rows(p, p->memory->dn);
    nb_tensor dqk = nb_tensor_cols(s.t.dqkv, 0, s.t.qk.cols);
    nb_tensor dv = nb_tensor_cols(s.t.dqkv, dqk.cols, s.attend.v.cols);

    op->linear_backward(p->stream, s.t.d_o, dy, s.t.o, s.t.u_o, &s.o, &s.dropout);
    op->rope(p->stream, s.attend.qk, s.attend.x, &s.attend.rope); /* qk is not kept */
    nb_rope_attention_backward(op, p->stream, dqk, dv, s.t.d_o, &s.attend);
    nb_norm_linear_backward(op, p->stream, dx, dn, s.t.dqkv, &s.qkv);
}

/* -- Its cost, and its self-check -- */

/* A frozen weight takes part in two products. The scores take two forward and four backward, each
 * over the keys that the average query sees. */
static double flops_per_token(const nb_model_config *config, int32_t layer, double length)
{
    int32_t limit = nb_kind_of(config, layer)->attention.window;
    double window = limit ? fmin(limit, length) : length;
    double keys_seen = window - window * (window - 1) / (2 * length);
    double weight_count = 2.0 * config->hidden_size * (double)(q_width(config) + kv_width(config));
    return 2 * (2 * weight_count + 6 * keys_seen * (double)q_width(config));
}

static void add_cases(nb_job_cases *cases, int32_t layer)
{
    const nb_model_config *m = &cases->workload->config;
    const nb_layer_kind *kind = nb_kind_of(m, layer);
    nb_weight_format norm_format = kind->norms[NB_Q_NORM].name ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT;
    /* A larger scale magnifies the rounding of random q and k beyond what the check allows. */
    float softmax_scale = fminf(m->softmax_scale, 1 / sqrtf((float)m->head_size));

    nb_add_linear_case(cases, "the job's q, k and v", layer, NB_QKV)->source = NB_FROM_NORM;
    nb_add_case(cases, (nb_case){"the job's rope", nb_case_rope, .tokens = NB_FEW_TOKENS,
                                 .format = norm_format,
                                 NB_HEADS(m->head_count, m->kv_head_count, m->head_size)});
    nb_add_case(cases,
                (nb_case){"the job's attention", nb_case_attention, .tokens = 150,
                          .lengths = {1, 134, 15}, .goes_through_rope = true, .format = norm_format,
                          .window = kind->attention.window, .softmax_scale = softmax_scale,
                          NB_HEADS(m->head_count, m->kv_head_count, m->head_size)});
    nb_add_linear_case(cases, "the job's o", layer, NB_O)->has_residual = true;
}

const nb_half nb_attention_half = {
    .plan = plan,
    .forward = forward,
    .recompute = forward,
    .backward = backward,
    .flops_per_token = flops_per_token,
    .add_cases = add_cases,
};
