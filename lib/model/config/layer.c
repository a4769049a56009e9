#include "model/config/layer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *parent, *name;
} module_names[NB_MODULE_COUNT] = {
    [NB_Q_PROJ] = {"self_attn.", "q_proj"},
    [NB_K_PROJ] = {"self_attn.", "k_proj"},
    [NB_V_PROJ] = {"self_attn.", "v_proj"},
    [NB_O_PROJ] = {"self_attn.", "o_proj"},
    [NB_GATE_PROJ] = {"mlp.", "gate_proj"},
    [NB_UP_PROJ] = {"mlp.", "up_proj"},
    [NB_DOWN_PROJ] = {"mlp.", "down_proj"},
    [NB_QKV_PROJ] = {"self_attn.", "qkv_proj"},
    [NB_GATE_UP_PROJ] = {"mlp.", "gate_up_proj"},
    [NB_IN_PROJ_QKV] = {"linear_attn.", "in_proj_qkv"},
    [NB_IN_PROJ_Z] = {"linear_attn.", "in_proj_z"},
    [NB_IN_PROJ_B] = {"linear_attn.", "in_proj_b"},
    [NB_IN_PROJ_A] = {"linear_attn.", "in_proj_a"},
    [NB_OUT_PROJ] = {"linear_attn.", "out_proj"},
    [NB_PER_LAYER_INPUT_GATE] = {"", "per_layer_input_gate"},
    [NB_PER_LAYER_PROJECTION] = {"", "per_layer_projection"},
    [NB_PER_LAYER_MODEL_PROJECTION] = {"", "per_layer_model_projection"},
    [NB_EXPERTS_GATE_UP] = {"", "experts.gate_up_proj"},
    [NB_EXPERTS_DOWN] = {"", "experts.down_proj"},
    [NB_LM_HEAD] = {"", "lm_head"},
    [NB_EMBED_TOKENS] = {"", "embed_tokens"},
};

static nb_constant constant_if(bool is_present, const char *name, int32_t rows, int32_t cols)
{
    return is_present ? (nb_constant){name, rows, cols} : (nb_constant){0};
}

nb_constant nb_find_constant(const nb_layer_kind *kind, nb_constant_id id)
{
    static const nb_expert_naming no_names;
    const nb_experts_kind *experts = &kind->experts;
    const nb_expert_naming *names = experts->naming ? experts->naming : &no_names;
    bool is_delta = kind->mixer == NB_MIXER_GATED_DELTA;
    int32_t delta_head_count = kind->delta.value_head_count, count = experts->sizes.count;
    int32_t width = kind->norms[NB_FEED_NORM].size;
    const nb_constant constants[NB_CONSTANT_COUNT] = {
        [NB_CONVOLUTION_TAPS] =
            constant_if(is_delta, "linear_attn.conv1d.weight", nb_delta_qkv_width(kind->delta),
                        kind->convolution_taps),
        [NB_DECAY_LOGS] = constant_if(is_delta, "linear_attn.A_log", 1, delta_head_count),
        [NB_STEP_BIASES] = constant_if(is_delta, "linear_attn.dt_bias", 1, delta_head_count),
        [NB_OUTPUT_SCALE] = constant_if(kind->has_output_scale, "layer_scalar", 1, 1),
        [NB_SINKS] = constant_if(kind->attention.has_sinks, "self_attn.sinks", 1,
                                 kind->attention.head_count),
        [NB_ROUTER] = constant_if(names->router, names->router, count, width),
        [NB_ROUTER_BIAS] = constant_if(names->router_bias, names->router_bias, 1, count),
        [NB_EXPERT_SCALES] =
            constant_if(experts->beside == NB_NORMED_MLP, "router.per_expert_scale", 1, count),
        [NB_SHARED_GATE] =
            constant_if(experts->beside == NB_GATED_MLP, "mlp.shared_expert_gate.weight", 1, width),
    };
    return constants[id];
}

const nb_module *nb_find_module(const nb_layer_kind *kind, nb_module_id id)
{
    for (int i = 0; i < kind->module_count; i++)
        if (kind->modules[i].id == id)
            return &kind->modules[i];
    return NULL;
}

int64_t nb_active_weight_count(const nb_layer_kind *kind)
{
    nb_constant router = nb_find_constant(kind, NB_ROUTER);
    int64_t count = (int64_t)router.rows * router.cols;
    for (const nb_module *m = kind->modules; m < kind->modules + kind->module_count; m++)
        count += (int64_t)m->inputs * m->outputs *
                 (m->linear == NB_NO_LINEAR ? kind->experts.sizes.chosen_count : 1);
    return count;
}

/* Keys come in pages of seven modules for every layer, so adding a module changes no other's key.
 * On the first page it is 7 * layer + id. */
uint32_t nb_module_key(int32_t layer, nb_module_id id)
{
    enum { PAGE_MODULES = 7 };
    uint32_t page = id / PAGE_MODULES;
    return (page * NB_MAX_LAYERS + (uint32_t)layer) * PAGE_MODULES + id % PAGE_MODULES;
}

bool nb_module_sets_equal(const nb_module_set *a, const nb_module_set *b)
{
    return memcmp(a->has, b->has, sizeof a->has) == 0;
}

nb_tensor_name nb_spell_name(const char *format, ...)
{
    nb_tensor_name name;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    NB_ASSERT(length >= 0 && (size_t)length < sizeof name.text);
    return name;
}

const char *nb_module_name(nb_module_id id)
{
    NB_ASSERT(id < NB_MODULE_COUNT);
    return module_names[id].name;
}

nb_tensor_name nb_layer_path(int32_t layer)
{
    return nb_spell_name("model.layers.%d", layer);
}

nb_tensor_name nb_module_path(int32_t layer, const nb_layer_kind *kind, nb_module_id id)
{
    const char *name = nb_module_name(id), *parent = module_names[id].parent;
    if (id == NB_LM_HEAD)
        return nb_spell_name("%s", name);
    if (id == NB_PER_LAYER_MODEL_PROJECTION || id == NB_EMBED_TOKENS)
        return nb_spell_name("model.%s", name);
    if (nb_is_stack(id))
        parent = kind->experts.naming->block;
    else if (kind->experts.beside != NB_NO_MLP && strcmp(parent, "mlp.") == 0)
        parent = kind->experts.naming->mlp;
    return nb_spell_name("%s.%s%s", nb_layer_path(layer).text, parent, name);
}

nb_tensor_name nb_norm_path(int32_t layer, const nb_layer_kind *kind, nb_norm_id id)
{
    if (id == NB_LAYER_INPUTS_NORM)
        return nb_spell_name("model.%s", kind->norms[id].name);
    return nb_spell_name("%s.%s", nb_layer_path(layer).text, kind->norms[id].name);
}
