/* A decoder-only transformer:
 *
 *     x = embedding(tokens)
 *     for each layer:
 *         x = layer(x)
 *     n = head_input_scale rms_norm(x)
 */
#include "engine/model/transformer.h"

#include "engine/model/branch.h"
#include "engine/model/embedding.h"
#include "engine/model/layer.h"

static const nb_tensor absent;

static bool enter_layer(const nb_pass *p, int32_t layer, int32_t next)
{
    return !p->hooks || p->hooks->before_layer(p->hooks->context, layer, next);
}

static void enter_table(const nb_pass *p, int32_t stage)
{
    if (p->hooks)
        p->hooks->before_table(p->hooks->context, stage);
}

void nb_transformer_forward(const nb_pass *p)
{
    const nb_kernels *op = p->kernels;
    const nb_model_config *config = &p->workload->config;
    const nb_pass narrow = nb_narrow_pass(p);
    nb_tensor output = nb_pass_rows(&narrow, p->memory->output);
    nb_tensor n = nb_pass_rows(&narrow, p->memory->n);

    enter_table(p, NB_EMBEDDING_STAGE);
    nb_embedding_forward(p);
    for (int32_t layer = 0; layer < config->layer_count && enter_layer(p, layer, layer + 1);
         layer++)
        nb_layer_forward(p, layer);
    op->rms_norm(p->stream, n, output, absent, &p->weights->final_norm, config->norm_eps);
    nb_pass_scale(p, n, config->head_input_scale);
    enter_table(p, nb_head_stage(config));
}

static void add_to_sum(const nb_pass *p, int32_t stage, float gradient_limit)
{
    const nb_stage_memory *memory = &p->memory->stages[stage];
    if (memory->sum.cols > 0)
        p->kernels->accumulate(p->stream, memory->sum, p->memory->fault,
                               nb_tensor_cols(memory->gradient, 0, memory->sum.cols),
                               gradient_limit);
    if (p->hooks)
        p->hooks->after_gradient(p->hooks->context, stage);
}

/* One tensor, d, carries the gradient down the residual stream. */
void nb_transformer_backward(const nb_pass *p, float gradient_limit)
{
    const nb_model_config *config = &p->workload->config;
    const nb_pass narrow = nb_narrow_pass(p);
    nb_tensor output = nb_pass_rows(&narrow, p->memory->output);
    nb_tensor dn = nb_pass_rows(&narrow, p->memory->dn), d = p->memory->d_stream;

    add_to_sum(p, nb_head_stage(config), gradient_limit);
    nb_pass_scale(p, dn, config->head_input_scale);
    p->kernels->rms_norm_backward(p->stream, nb_pass_rows(&narrow, d), dn, output, absent,
                                  &p->weights->final_norm, config->norm_eps);
    /* The base is frozen, so the gradient need not flow below the lowest stage that is trained. */
    for (int32_t layer = config->layer_count - 1; layer >= 0; layer--) {
        const nb_span own = nb_span_of(p->workload, nb_layer_stage(layer));
        if (own.first + own.count == 0 || !enter_layer(p, layer, layer - 1))
            return;
        nb_layer_backward(p, layer, own.first > 0);
        add_to_sum(p, nb_layer_stage(layer), gradient_limit);
    }
    nb_embedding_backward(p, nb_pass_rows(p, d));
    add_to_sum(p, NB_EMBEDDING_STAGE, gradient_limit);
}

/* -- Caches, which only mixers have -- */

static const nb_branch *mixer_of(const nb_pass *p, int32_t layer)
{
    return nb_branches_of(&p->workload->config, layer).items[NB_MIXER_BRANCH];
}

void nb_transformer_copy_text(const nb_pass *p, nb_text_copy copy)
{
    for (int32_t layer = 0; layer < p->workload->config.layer_count; layer++)
        mixer_of(p, layer)->copy_text(p, layer, copy);
}

void nb_transformer_trim_texts(const nb_pass *p)
{
    for (int32_t layer = 0; layer < p->workload->config.layer_count; layer++)
        if (mixer_of(p, layer)->trim_texts)
            mixer_of(p, layer)->trim_texts(p, layer);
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

void nb_transformer_refresh_dora(const nb_pass *p, int32_t stage)
{
    const nb_parameters own = nb_stage_parameters(&p->workload->parameters, stage);
    for (int32_t i = 0; i < own.count; i++) {
        const nb_parameter *m = &own.items[i];
        if (m->role != NB_DORA_MAGNITUDES)
            continue;
        const nb_linear_part part =
            m->module == NB_LM_HEAD ? nb_bind_head(p) : nb_bind_module(p, m->layer, m->module);
        nb_dora_refresh(p->kernels, p->stream, &part, nb_lora_scale(&p->workload->lora),
                        &p->memory->dora_room);
    }
}

static void add_dora_cases(nb_job_cases *cases)
{
    const nb_workload *w = cases->workload;
    int32_t width = w->config.hidden_size;
    nb_add_case_like(cases, "the job's DoRA", nb_case_dora,
                     (nb_case){.width = width,
                               .outputs = {width},
                               .format = NB_WEIGHT_NF4,
                               .rank = w->lora.rank,
                               .dropout = w->purpose == NB_TRAIN ? (float)w->lora.dropout : 0,
                               .has_residual = true});
    nb_add_case_like(cases, "the job's products for DoRA", nb_case_multiply,
                     (nb_case){.vocab_size = width, .rank = w->lora.rank});
}

void nb_transformer_add_cases(nb_job_cases *cases)
{
    int64_t width = cases->workload->config.hidden_size;
    nb_embedding_add_cases(cases);
    if (cases->workload->lora.use_dora)
        add_dora_cases(cases);
    nb_add_norm_case(cases, "the job's norms", width, (int32_t)width,
                     nb_norm_format(nb_kind_of(&cases->workload->config, 0), NB_MIXER_NORM));
    nb_add_case_like(cases, "the job's predicting rows", nb_case_gather_backward,
                     (nb_case){.width = width});
    nb_add_case(cases, (nb_case){"the job's sum", nb_case_accumulate, .width = width + 1,
                                 .amplitude = 1e5F});
}
