#include "engine/model/pass.h"

nb_pass nb_narrow_pass(const nb_pass *whole)
{
    nb_pass narrow = *whole;
    narrow.token_count = whole->prediction_count;
    narrow.forest = (nb_forest){0};
    narrow.whole = whole;
    return narrow;
}

void nb_pass_scale(const nb_pass *p, nb_tensor x, float factor)
{
    if (factor != 1)
        p->kernels->scale(p->stream, x, factor);
}

nb_tensor nb_take_u(nb_arena *a, const nb_workload *workload, int32_t layer, nb_layer_linear linear,
                    int64_t rank_count)
{
    if (!workload->lora.use_dora)
        return nb_take_activation(a, rank_count);
    nb_linear_sizes sizes = nb_linear_sizes_of(workload, layer, linear);
    int64_t output_count = sizes.adapted_count > 0 ? sizes.output_count : 0;
    return nb_take_linear_operand(a, nb_dora_kept_cols(rank_count, output_count));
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

nb_tensor nb_bind_values(const nb_pass *p, const nb_parameter *parameter)
{
    return matrix_in(p, p->memory->stages[parameter->stage].adapter, parameter);
}

nb_tensor nb_bind_gradient(const nb_pass *p, const nb_parameter *parameter)
{
    return p->training ? matrix_in(p, p->memory->stages[parameter->stage].gradient, parameter)
                       : (nb_tensor){0};
}

nb_dora nb_bind_dora(const nb_pass *p, const nb_parameter *magnitudes)
{
    int64_t first = 0;
    for (const nb_parameter *other =
             nb_stage_parameters(&p->workload->parameters, magnitudes->stage).items;
         other < magnitudes; other++)
        first += other->role == NB_DORA_MAGNITUDES ? NB_ROUND_UP(other->cols, 8) : 0;
    nb_tensor own =
        nb_tensor_cols(p->memory->stages[magnitudes->stage].dora, first, magnitudes->cols);
    return (nb_dora){nb_tensor_rows(own, 0, 1), nb_tensor_rows(own, 1, 1),
                     nb_tensor_rows(own, 2, 1), nb_bind_gradient(p, magnitudes)};
}

/* A module's B follows its A in the table, and any magnitudes follow that. */
static nb_linear_part with_adapter(const nb_pass *p, nb_linear_part part, int32_t stage,
                                   nb_module_id module)
{
    const nb_parameter *a = nb_find_parameter(&p->workload->parameters, stage, module, NB_LORA_A);
    if (!a)
        return part;
    part.a = nb_bind_values(p, a);
    part.b = nb_bind_values(p, a + 1);
    part.a_gradient = nb_bind_gradient(p, a);
    part.b_gradient = nb_bind_gradient(p, a + 1);
    if (p->workload->lora.use_dora)
        part.dora = nb_bind_dora(p, a + 2);
    return part;
}

nb_linear_part nb_bind_module(const nb_pass *p, int32_t layer, nb_module_id module)
{
    const nb_linear_part part = {
        .weight = p->weights->layers[layer].modules[module],
        .bias = p->weights->layers[layer].biases[module],
        .dropout_site = nb_module_key(layer, module),
    };
    return with_adapter(p, part, nb_layer_stage(layer), module);
}

nb_linear_part nb_bind_head(const nb_pass *p)
{
    const nb_linear_part part = {.weight = p->weights->head,
                                 .dropout_site = nb_module_key(0, NB_LM_HEAD)};
    return with_adapter(p, part, nb_head_stage(&p->workload->config), NB_LM_HEAD);
}

nb_linear nb_bind_linear(const nb_pass *p, int32_t layer, nb_layer_linear which)
{
    const nb_lora *lora = &p->workload->lora;
    nb_linear linear = {.lora_scale = lora->rank ? nb_lora_scale(lora) : 0,
                        .spare_cols = p->memory->spare_cols,
                        .prepared = p->memory->layers[layer].prepared[which],
                        .decoded = p->memory->layers[layer].decoded[which],
                        .input_room = nb_pass_rows(p, p->memory->input_room),
                        .output_room = nb_pass_rows(p, p->memory->output_room)};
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
    const nb_input_tensors *inputs = &p->memory->inputs;
    return (nb_dropout){
        .probability = (float)p->workload->lora.dropout,
        .token_keys = nb_pass_values(p, p->whole ? inputs->prediction_keys : inputs->token_keys),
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
