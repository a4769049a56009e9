#include "engine/model/pass.h"

void nb_pass_scale(const nb_pass *p, nb_tensor x, float factor)
{
    if (factor != 1)
        p->kernels->scale(p->stream, x, factor);
}

nb_branch_memory nb_bind_memory(const nb_pass *p, int32_t layer, nb_branch_id branch)
{
    nb_branch_memory memory = p->memory->layers[layer].branches[branch].memory;
    memory.own.token_count = memory.overlaid.token_count = p->token_count;
    return memory;
}

/* `flat` holds the values of the parameter's stage, or their gradient. */
static nb_tensor matrix_in(const nb_pass *p, nb_tensor flat, const nb_parameter *parameter)
{
    int64_t at =
        parameter->offset - nb_stage_span(&p->workload->parameters, parameter->stage).first;
    return nb_matrix(nb_tensor_at(flat, 0, at), flat.dtype, parameter->rows, parameter->cols);
}

nb_linear_part nb_bind_module(const nb_pass *p, int32_t layer, nb_module_id module)
{
    const nb_parameters *table = &p->workload->parameters;
    nb_linear_part part = {
        .weight = p->weights->layers[layer].modules[module],
        .bias = p->weights->layers[layer].biases[module],
        .dropout_site = nb_module_key(layer, module),
    };
    const nb_parameter *a = nb_find_parameter(table, nb_layer_stage(layer), module, NB_LORA_A);
    if (!a)
        return part;

    const nb_parameter *b = nb_find_parameter(table, nb_layer_stage(layer), module, NB_LORA_B);
    part.a = matrix_in(p, p->memory->layers[layer].adapter, a);
    part.b = matrix_in(p, p->memory->layers[layer].adapter, b);
    if (p->training) {
        part.a_gradient = matrix_in(p, p->memory->layer_gradient, a);
        part.b_gradient = matrix_in(p, p->memory->layer_gradient, b);
    }
    return part;
}

nb_linear nb_bind_linear(const nb_pass *p, int32_t layer, nb_layer_linear which)
{
    const nb_lora *lora = &p->workload->lora;
    nb_linear linear = {.lora_scale = lora->rank ? nb_lora_scale(lora) : 0,
                        .spare_cols = p->memory->spare_cols,
                        .prepared = p->memory->layers[layer].prepared[which],
                        .decoded = p->memory->layers[layer].decoded[which]};
    const nb_layer_kind *kind = nb_kind_of(&p->workload->config, layer);
    for (int i = 0; i < kind->module_count; i++)
        if (kind->modules[i].linear == which)
            linear.parts[linear.part_count++] = nb_bind_module(p, layer, kind->modules[i].id);
    return linear;
}

nb_dropout nb_bind_dropout(const nb_pass *p)
{
    if (!p->training || p->workload->lora.dropout == 0)
        return (nb_dropout){0};
    return (nb_dropout){
        .probability = (float)p->workload->lora.dropout,
        .token_keys = nb_pass_values(p, p->memory->inputs.token_keys),
    };
}

nb_norm_linear nb_bind_norm_linear(const nb_pass *p, int32_t layer, nb_norm_id norm,
                                   nb_layer_linear which, nb_tensor y, nb_tensor u, nb_tensor x)
{
    return (nb_norm_linear){.y = y,
                            .u = u,
                            .n = nb_pass_rows(p, p->memory->n),
                            .x = x,
                            .norm = p->weights->layers[layer].norms[norm],
                            .eps = p->workload->config.norm_eps,
                            .linear = nb_bind_linear(p, layer, which),
                            .dropout = nb_bind_dropout(p)};
}
