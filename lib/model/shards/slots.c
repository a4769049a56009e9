#include "model/shards/slots.h"

#include <string.h>

/* The first dimension gives the rows, unless it is the only one. */
static nb_slot make_slot(const char *path, const char *suffix, nb_slot_role role, int32_t stage,
                         nb_shape shape)
{
    nb_slot slot = {.role = role, .stage = stage, .shape = shape, .rows = 1, .cols = 1};
    for (int d = 0; d < shape.dim_count; d++) {
        if (d == 0 && shape.dim_count > 1)
            slot.rows = (uint32_t)shape.dims[d];
        else
            slot.cols *= (uint32_t)shape.dims[d];
    }
    nb_tensor_name name = nb_spell_name("%s%s", path, suffix);
    memcpy(slot.name, name.text, strlen(name.text));
    return slot;
}

static nb_slot norm_slot(const char *path, const char *suffix, int32_t stage, nb_norm norm)
{
    nb_slot slot = make_slot(path, suffix, NB_ROLE_NORM, stage, nb_vector_shape(norm.size));
    slot.is_stored_less_one = norm.is_stored_less_one;
    return slot;
}

static nb_slot constant_slot(int32_t layer, nb_constant_id id, nb_constant c)
{
    nb_shape shape = nb_vector_shape(c.cols);
    if (id == NB_CONVOLUTION_TAPS) /* those of a Conv1d with one input for each output */
        shape = (nb_shape){3, {c.rows, 1, c.cols}};
    else if (id == NB_ROUTER || id == NB_SHARED_GATE)
        shape = nb_matrix_shape(c.rows, c.cols);
    nb_tensor_name name = nb_spell_name("%s.%s", nb_layer_path(layer).text, c.name);
    nb_slot slot = make_slot(name.text, "", NB_ROLE_CONSTANT, nb_layer_stage(layer), shape);
    slot.constant = id;
    return slot;
}

/* Of its weight or of its bias. */
static nb_slot stack_slot(const char *path, nb_slot_role role, int32_t stage, const nb_module *m,
                          const nb_experts_kind *experts)
{
    int64_t count = experts->sizes.count;
    bool is_transposed = experts->naming->is_transposed;
    nb_slot slot;
    if (role == NB_ROLE_BIAS) {
        slot = make_slot(path, "_bias", role, stage, nb_matrix_shape(count, m->outputs));
    } else {
        slot = make_slot(path, "", role, stage, nb_matrix_shape(count * m->outputs, m->inputs));
        slot.is_transposed = is_transposed;
        slot.shape = is_transposed ? (nb_shape){3, {count, m->inputs, m->outputs}}
                                   : (nb_shape){3, {count, m->outputs, m->inputs}};
    }
    slot.expert_count = experts->sizes.count;
    slot.is_interleaved = is_transposed && m->id == NB_EXPERTS_GATE_UP;
    return slot;
}

/* The same for any module. */
static nb_slot module_slot(int32_t layer, const nb_layer_kind *kind, const nb_module *m,
                           nb_slot_role role)
{
    nb_tensor_name path = nb_module_path(layer, kind, m->id);
    int32_t stage = nb_layer_stage(layer);
    nb_slot slot;
    if (nb_is_stack(m->id))
        slot = stack_slot(path.text, role, stage, m, &kind->experts);
    else if (role == NB_ROLE_BIAS)
        slot = make_slot(path.text, ".bias", role, stage, nb_vector_shape(m->outputs));
    else
        slot = make_slot(path.text, ".weight", role, stage, nb_matrix_shape(m->outputs, m->inputs));
    slot.module = m->id;
    return slot;
}

static int layer_slots(nb_slot *slots, const nb_layer_kind *kind, int32_t layer)
{
    int count = 0;
    for (nb_norm_id n = 0; n < NB_NORM_COUNT; n++) {
        if (!kind->norms[n].name)
            continue;
        /* The router's is a parameter of the router, and no module of its own. */
        slots[count] =
            norm_slot(nb_norm_path(layer, kind, n).text, n == NB_ROUTER_NORM ? "" : ".weight",
                      nb_layer_stage(layer), kind->norms[n]);
        slots[count++].norm = n;
    }
    for (nb_constant_id id = 0; id < NB_CONSTANT_COUNT; id++) {
        nb_constant constant = nb_find_constant(kind, id);
        if (constant.name)
            slots[count++] = constant_slot(layer, id, constant);
    }
    for (const nb_module *m = kind->modules; m < kind->modules + kind->module_count; m++) {
        slots[count++] = module_slot(layer, kind, m, NB_ROLE_LINEAR);
        if (m->has_bias)
            slots[count++] = module_slot(layer, kind, m, NB_ROLE_BIAS);
    }
    return count;
}

int nb_shard_slots(nb_slot slots[NB_MAX_SHARD_WEIGHTS], const nb_model_config *config,
                   int32_t stage)
{
    NB_ASSERT(stage >= NB_EMBEDDING_STAGE && stage <= nb_head_stage(config));
    nb_shape words = nb_matrix_shape(config->vocab_size, config->hidden_size);
    if (stage == NB_EMBEDDING_STAGE) {
        slots[0] = make_slot("model.embed_tokens", ".weight", NB_ROLE_EMBEDDING, stage, words);
        if (config->layer_input_size == 0)
            return 1;
        int64_t width = (int64_t)config->layer_count * config->layer_input_size;
        slots[1] = make_slot("model.embed_tokens_per_layer", ".weight", NB_ROLE_LAYER_INPUT_TABLE,
                             stage, nb_matrix_shape(config->vocab_size, width));
        return 2;
    }
    if (stage == nb_head_stage(config)) {
        nb_norm norm = {.size = config->hidden_size,
                        .is_stored_less_one = config->stores_norms_less_one};
        slots[0] = norm_slot("model.norm", ".weight", stage, norm);
        slots[1] = make_slot("lm_head", ".weight", NB_ROLE_HEAD, stage, words);
        return 2;
    }
    int32_t layer = nb_stage_layer(stage);
    return layer_slots(slots, nb_kind_of(config, layer), layer);
}

bool nb_is_passed_over(const nb_model_config *config, const char *prefix, const char *stored_name)
{
    static const char *const unused[] = {"k_proj", "v_proj", "k_norm", "v_norm"};
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        if (nb_kind_of(config, layer)->attention.sharing != NB_KV_BORROWED)
            continue;
        nb_tensor_name path = nb_prefixed_name(prefix, nb_layer_path(layer).text);
        for (size_t i = 0; i < NB_COUNT(unused); i++) {
            nb_tensor_name start = nb_spell_name("%s.self_attn.%s.", path.text, unused[i]);
            if (strncmp(stored_name, start.text, strlen(start.text)) == 0)
                return true;
        }
    }
    return nb_is_in_other_part(&config->layout, stored_name);
}
