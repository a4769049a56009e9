/* With W for the base's head, in which each trained token has the adapter's row:
 *
 *     logits = x W^T + lora_scale (dropout(x) A^T) B^T
 *
 * or with DoRA, as in kernels/dora.h. The table's `linear` would do that for a layer, but cannot
 * replace rows, and takes neither so many outputs nor their gradient a chunk at a time. */
#include "engine/model/trained_head.h"

static const nb_tensor absent;
static const nb_dropout no_dropout;

typedef struct {
    const nb_kernels *op;
    nb_stream *stream;
    nb_head_memory t; /* with this chunk's rows */
    nb_linear base;
    nb_tensor rows, d_rows; /* the trained tokens', or absent */
    nb_linear_part part;
    float lora_scale;
    nb_dropout dropout;
    bool has_dora, drops, has_rest;
} steps;

static nb_tensor first_rows(nb_tensor t, int64_t count)
{
    return t.data ? nb_tensor_rows(t, 0, count) : t;
}

static steps bind_steps(const nb_pass *p, int64_t count, int64_t first)
{
    const nb_workload *w = p->workload;
    steps s = {.op = p->kernels,
               .stream = p->stream,
               .t = p->memory->head,
               .base = {.parts = {{.weight = p->weights->head}}, .part_count = 1},
               .part = nb_bind_head(p),
               .lora_scale = nb_lora_scale(&w->lora)};
    nb_tensor *const by_row[] = {
        &s.t.logits, &s.t.unscaled, &s.t.d_logits, &s.t.token_logits, &s.t.d_token_logits,
        &s.t.u,      &s.t.du,       &s.t.dropped,  &s.t.rest,         &s.t.through};
    for (size_t i = 0; i < NB_COUNT(by_row); i++)
        *by_row[i] = first_rows(*by_row[i], count);

    const nb_parameter *rows =
        nb_lora_shares_rows(&w->lora, &w->config)
            ? nb_find_parameter(&w->parameters, NB_EMBEDDING_STAGE, NB_EMBED_TOKENS, NB_TOKEN_ROWS)
            : nb_find_parameter(&w->parameters, nb_head_stage(&w->config), NB_LM_HEAD,
                                NB_TOKEN_ROWS);
    if (rows) {
        s.rows = nb_bind_values(p, rows);
        s.d_rows = nb_bind_gradient(p, rows);
    }
    s.has_dora = s.part.dora.scales.data != NULL;
    s.drops = p->training && s.t.dropped.data;
    s.has_rest = s.has_dora && s.drops;
    if (s.drops)
        s.dropout = (nb_dropout){(float)w->lora.dropout,
                                 nb_tensor_cols(p->memory->inputs.prediction_keys, first, count)};
    return s;
}

static nb_operand stored(nb_tensor t)
{
    return (nb_operand){t, false};
}

static nb_operand transposed(nb_tensor t)
{
    return (nb_operand){t, true};
}

/* These two leave out a tensor's padding. */
static nb_tensor words_of(const steps *s, nb_tensor t)
{
    return nb_tensor_cols(t, 0, s->part.b.rows);
}

static nb_tensor ranks_of(const steps *s, nb_tensor t)
{
    return nb_tensor_cols(t, 0, s->part.a.rows);
}

/* y = x W^T, with zeros as padding. */
static void multiply_by_words(const steps *s, nb_tensor y, nb_tensor x)
{
    int64_t base_count = s->part.weight.rows;
    s->op->linear(s->stream, nb_tensor_cols(y, 0, base_count), absent, x, absent, &s->base,
                  &no_dropout);
    s->op->zero(s->stream, nb_tensor_cols(y, base_count, y.cols - base_count));
    if (!s->rows.data)
        return;
    s->op->multiply(s->stream, s->t.token_logits, false, stored(x), transposed(s->rows));
    s->op->swap_cols(s->stream, s->t.token_logits, y, s->t.tokens);
}

/* dx = dy W. The base's rows of the trained tokens must not count, so their columns of dy are
 * exchanged for zeros. */
static void multiply_by_words_backward(const steps *s, nb_tensor dx, nb_tensor dy, nb_tensor x)
{
    if (s->rows.data) {
        s->op->zero(s->stream, s->t.d_token_logits);
        s->op->swap_cols(s->stream, s->t.d_token_logits, dy, s->t.tokens);
    }
    s->op->linear_backward(s->stream, dx, dy, x, absent, &s->base, &no_dropout);
    if (!s->rows.data)
        return;
    s->op->multiply(s->stream, dx, true, stored(s->t.d_token_logits), stored(s->rows));
    s->op->multiply(s->stream, s->d_rows, true, transposed(s->t.d_token_logits), stored(x));
}

/* y = lora_scale a b, for a y with r columns and its padding. */
static void project_down(const steps *s, nb_tensor y, nb_operand a, nb_operand b)
{
    s->op->zero(s->stream, y);
    s->op->multiply(s->stream, ranks_of(s, y), false, a, b);
    s->op->scale(s->stream, y, s->lora_scale);
}

void nb_trained_head_forward(const nb_pass *p, nb_tensor x, int64_t first)
{
    const steps s = bind_steps(p, x.rows, first);
    const nb_kernels *op = p->kernels;
    const nb_tensor z = s.has_dora ? s.t.unscaled : s.t.logits;
    multiply_by_words(&s, z, x);
    if (!s.part.a.data)
        return;

    if (s.drops)
        op->drop(p->stream, s.t.dropped, x, absent, &s.dropout, s.part.dropout_site, false);
    project_down(&s, s.t.u, stored(s.drops ? s.t.dropped : x), transposed(s.part.a));
    op->multiply(p->stream, words_of(&s, z), true, stored(ranks_of(&s, s.t.u)),
                 transposed(s.part.b));
    if (s.has_rest) {
        op->drop(p->stream, s.t.rest, x, absent, &s.dropout, s.part.dropout_site, true);
        multiply_by_words(&s, s.t.logits, s.t.rest);
    }
    if (s.has_dora)
        op->dora(p->stream, s.t.logits, z, absent, &s.part, s.has_rest);
}

/* The logits are done with by now, so this takes their memory. */
static nb_tensor dz_of_dora(const steps *s)
{
    nb_tensor dz = s->t.logits;
    dz.dtype = s->op->activation_dtype;
    dz.stride *= (int64_t)(sizeof(float) / nb_dtype_size(dz.dtype));
    return dz;
}

void nb_trained_head_backward(const nb_pass *p, nb_tensor dx, nb_tensor x, int64_t first)
{
    const steps s = bind_steps(p, x.rows, first);
    const nb_kernels *op = p->kernels;
    const nb_tensor dz = s.has_dora ? dz_of_dora(&s) : s.t.d_logits;
    if (!s.part.a.data) {
        multiply_by_words_backward(&s, dx, dz, x);
        return;
    }
    const nb_tensor d_rest = s.has_rest ? s.t.d_logits : absent, du = ranks_of(&s, s.t.du);
    if (s.has_dora)
        op->dora_backward(p->stream, dz, d_rest, s.t.d_logits, s.t.unscaled, &s.part.dora);
    op->multiply(p->stream, s.part.b_gradient, true, transposed(words_of(&s, dz)),
                 stored(ranks_of(&s, s.t.u)));
    project_down(&s, s.t.du, stored(words_of(&s, dz)), stored(s.part.b));
    op->multiply(p->stream, s.part.a_gradient, true, transposed(du),
                 stored(s.drops ? s.t.dropped : x));

    multiply_by_words_backward(&s, dx, dz, x);
    op->multiply(p->stream, s.drops ? s.t.through : dx, !s.drops, stored(du), stored(s.part.a));
    if (s.drops)
        op->drop(p->stream, dx, s.t.through, dx, &s.dropout, s.part.dropout_site, false);
    if (s.has_rest) {
        multiply_by_words_backward(&s, s.t.through, d_rest, s.t.rest);
        op->drop(p->stream, dx, s.t.through, dx, &s.dropout, s.part.dropout_site, true);
    }
}

void nb_trained_head_add_cases(nb_job_cases *cases)
{
    const nb_workload *w = cases->workload;
    int32_t vocab_size = nb_vocab_size(w);
    nb_add_case_like(cases, "the job's logits", nb_case_linear,
                     (nb_case){.width = NB_NARROW_WIDTH,
                               .outputs = {NB_ROUND_UP((int64_t)w->config.vocab_size, 8)},
                               .format = NB_WEIGHT_BF16,
                               .has_fp32_output = true});
    nb_add_case_like(
        cases, "the job's loss from its logits", nb_case_cross_entropy,
        (nb_case){.vocab_size = vocab_size, .amplitude = 9, .logit_cap = w->config.logit_cap});
    nb_add_case_like(cases, "the job's products in the head", nb_case_multiply,
                     (nb_case){.vocab_size = vocab_size, .rank = w->lora.rank});
}
