/* A decoder-only transformer:
 *
 *     x = embedding_scale Embedding(tokens)
 *     for each layer:
 *         h = x + mixer(x)
 *         x = h + feed(h)
 *     n = head_input_scale rms_norm(x)
 *
 * half.h says what a mixer and a feed-forward part are. */
#include "engine/model/transformer.h"

#include "engine/model/half.h"

/* A layer's halves, and the residual stream before, between and after them. */
typedef struct {
    const nb_half *mixer, *feed;
    nb_tensor x, h, y;
} block;

static block bind_block(const nb_pass *p, int32_t layer);
static bool enter_layer(const nb_pass *p, int32_t layer, int32_t next);
static void recompute(const nb_pass *p, int32_t layer, const block *b);
static void add_to_sum(const nb_pass *p, int32_t layer, float gradient_limit);

static void scale(const nb_pass *p, nb_tensor x, float factor)
{
    if (factor != 1)
        p->kernels->scale(p->stream, x, factor);
}

void nb_transformer_forward(const nb_pass *p)
{
    const nb_kernels *op = p->kernels;
    const nb_model_config *config = &p->workload->config;
    nb_tensor tokens = nb_tensor_cols(p->memory->inputs.tokens, 0, p->token_count);
    nb_tensor input = nb_pass_rows(p, p->memory->layers[0].x);
    nb_tensor output = nb_pass_rows(p, p->memory->output), n = nb_pass_rows(p, p->memory->n);

    op->embed(p->stream, input, &p->weights->embedding, tokens);
    scale(p, input, config->embedding_scale);
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        if (!enter_layer(p, layer, layer + 1))
            break;
        const block b = bind_block(p, layer);
        b.mixer->forward(p, layer, b.h, b.x);
        b.feed->forward(p, layer, b.y, b.h);
    }
    op->rms_norm(p->stream, n, output, (nb_tensor){0}, &p->weights->final_norm, config->norm_eps);
    scale(p, n, config->head_input_scale);
}

/* One tensor, d, carries the gradient down the residual stream: that of y, then h, then x. */
void nb_transformer_backward(const nb_pass *p, float gradient_limit)
{
    const nb_kernels *op = p->kernels;
    const nb_model_config *config = &p->workload->config;
    nb_tensor output = nb_pass_rows(p, p->memory->output), dn = nb_pass_rows(p, p->memory->dn);
    nb_tensor d = nb_pass_rows(p, p->memory->d_stream);

    scale(p, dn, config->head_input_scale);
    op->zero(p->stream, d);
    op->rms_norm_backward(p->stream, d, dn, output, d, &p->weights->final_norm, config->norm_eps);
    /* The base is frozen, so the gradient need not flow below the lowest adapted layer. */
    bool is_adapted_below = true;
    for (int32_t layer = config->layer_count - 1; is_adapted_below; layer--) {
        if (!enter_layer(p, layer, layer - 1))
            break;
        is_adapted_below = nb_layer_span(p->workload, layer).first > 0;
        const block b = bind_block(p, layer);
        recompute(p, layer, &b);
        b.feed->backward(p, layer, d, d, b.h);
        b.mixer->backward(p, layer, is_adapted_below ? d : (nb_tensor){0}, d, b.x);
        add_to_sum(p, layer, gradient_limit);
    }
}

/* -- Around each layer -- */

static bool is_last(const nb_pass *p, int32_t layer)
{
    return layer + 1 == p->workload->config.layer_count;
}

static block bind_block(const nb_pass *p, int32_t layer)
{
    const nb_layer_kind *kind = nb_kind_of(&p->workload->config, layer);
    const nb_layer_memory *layers = p->memory->layers;
    return (block){
        .mixer = nb_mixer_of(kind),
        .feed = nb_feed_of(kind),
        .x = nb_pass_rows(p, layers[layer].x),
        .h = nb_pass_rows(p, layers[layer].h),
        .y = nb_pass_rows(p, is_last(p, layer) ? p->memory->output : layers[layer + 1].x),
    };
}

static bool enter_layer(const nb_pass *p, int32_t layer, int32_t next)
{
    return !p->hooks || p->hooks->before_layer(p->hooks->context, layer, next);
}

/* Brings back what later layers have overwritten. None has run since the last layer. */
static void recompute(const nb_pass *p, int32_t layer, const block *b)
{
    const nb_layer_memory *memory = &p->memory->layers[layer];
    if (is_last(p, layer))
        return;
    if (memory->mixer.own_from > NB_RECOMPUTABLE)
        b->mixer->recompute(p, layer, b->h, b->x);
    if (memory->feed.own_from > NB_RECOMPUTABLE)
        b->feed->recompute(p, layer, b->y, b->h);
}

static void add_to_sum(const nb_pass *p, int32_t layer, float gradient_limit)
{
    nb_tensor sum = p->memory->layers[layer].sum;
    if (sum.cols > 0)
        p->kernels->accumulate(p->stream, sum, p->memory->fault,
                               nb_tensor_cols(p->memory->layer_gradient, 0, sum.cols),
                               gradient_limit);
    if (p->hooks)
        p->hooks->after_gradient(p->hooks->context, layer);
}

/* -- Ahead of the passes -- */

static void prepare_layer(const nb_pass *p, int32_t layer,
                          void (*prepare)(nb_stream *, const nb_linear *))
{
    for (nb_layer_linear which = 0; which < NB_LINEAR_COUNT; which++) {
        nb_linear linear = nb_bind_linear(p, layer, which);
        if (linear.part_count > 0)
            prepare(p->stream, &linear);
    }
}

void nb_transformer_prepare_base(const nb_pass *p, int32_t layer)
{
    prepare_layer(p, layer, p->kernels->preparation->prepare_base);
}

void nb_transformer_prepare_adapter(const nb_pass *p, int32_t layer)
{
    prepare_layer(p, layer, p->kernels->preparation->prepare_adapter);
}

void nb_transformer_add_cases(nb_job_cases *cases)
{
    int64_t width = cases->workload->config.hidden_size;
    nb_add_case(cases,
                (nb_case){"the job's embedding", nb_case_moves, .tokens = NB_FEW_TOKENS,
                          .width = width, .vocab_size = NB_FEW_WORDS, .format = NB_WEIGHT_BF16});
    nb_add_case(cases, (nb_case){"the job's norms", nb_case_rms_norm, .tokens = NB_FEW_TOKENS,
                                 .width = width, .format = NB_WEIGHT_BF16});
    nb_add_case(cases, (nb_case){"the job's sum", nb_case_accumulate, .width = width + 1,
                                 .amplitude = 1e5F});
}
