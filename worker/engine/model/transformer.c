/* A decoder-only transformer:
 *
 *     x = embedding_scale Embedding(tokens)
 *     for each layer:
 *         x = layer(x)
 *     n = head_input_scale rms_norm(x)
 */
#include "engine/model/transformer.h"

#include "engine/model/layer.h"

static const nb_tensor absent;

static bool enter_layer(const nb_pass *p, int32_t layer, int32_t next)
{
    return !p->hooks || p->hooks->before_layer(p->hooks->context, layer, next);
}

void nb_transformer_forward(const nb_pass *p)
{
    const nb_kernels *op = p->kernels;
    const nb_model_config *config = &p->workload->config;
    nb_tensor input = nb_pass_rows(p, nb_layer_input(p->memory, 0));
    nb_tensor output = nb_pass_rows(p, p->memory->output), n = nb_pass_rows(p, p->memory->n);

    op->embed(p->stream, input, &p->weights->embedding, nb_pass_values(p, p->embedding_rows));
    nb_pass_scale(p, input, config->embedding_scale);
    for (int32_t layer = 0; layer < config->layer_count && enter_layer(p, layer, layer + 1);
         layer++)
        nb_layer_forward(p, layer);
    op->rms_norm(p->stream, n, output, absent, &p->weights->final_norm, config->norm_eps);
    nb_pass_scale(p, n, config->head_input_scale);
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

/* One tensor, d, carries the gradient down the residual stream. */
void nb_transformer_backward(const nb_pass *p, float gradient_limit)
{
    const nb_model_config *config = &p->workload->config;
    nb_tensor output = nb_pass_rows(p, p->memory->output), dn = nb_pass_rows(p, p->memory->dn);
    nb_tensor d = nb_pass_rows(p, p->memory->d_stream);

    nb_pass_scale(p, dn, config->head_input_scale);
    p->kernels->rms_norm_backward(p->stream, d, dn, output, absent, &p->weights->final_norm,
                                  config->norm_eps);
    /* The base is frozen, so the gradient need not flow below the lowest adapted layer. */
    bool is_adapted_below = true;
    for (int32_t layer = config->layer_count - 1;
         is_adapted_below && enter_layer(p, layer, layer - 1); layer--) {
        is_adapted_below = nb_layer_span(p->workload, layer).first > 0;
        nb_layer_backward(p, layer, d, is_adapted_below);
        add_to_sum(p, layer, gradient_limit);
    }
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
    nb_add_norm_case(cases, "the job's norms", width, (int32_t)width,
                     nb_norm_format(nb_kind_of(&cases->workload->config, 0), NB_MIXER_NORM));
    nb_add_case(cases, (nb_case){"the job's sum", nb_case_accumulate, .width = width + 1,
                                 .amplitude = 1e5F});
}
