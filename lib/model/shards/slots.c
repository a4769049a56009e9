#include "model/shards/slots.h"

#include <string.h>

/* The first dimension gives the rows, unless it is the only one. */
static nb_slot make_slot(const char *path, const char *leaf, nb_slot_role role, int32_t stage,
                         nb_shape shape)
{
    nb_slot slot = {.role = role, .stage = stage, .shape = shape, .rows = 1, .cols = 1};
    for (int d = 0; d < shape.dim_count; d++) {
        if (d == 0 && shape.dim_count > 1)
            slot.rows = (uint32_t)shape.dims[d];
        else
            slot.cols *= (uint32_t)shape.dims[d];
    }
    nb_tensor_name name = nb_spell_name("%s.%s", path, leaf);
    memcpy(slot.name, name.text, strlen(name.text));
    return slot;
}

static nb_slot norm_slot(const char *path, int32_t stage, int32_t size, bool is_stored_less_one)
{
    nb_slot slot = make_slot(path, "weight", NB_ROLE_NORM, stage, nb_vector_shape(size));
    slot.is_stored_less_one = is_stored_less_one;
    return slot;
}

static int layer_slots(nb_slot *slots, const nb_layer_kind *kind, int32_t layer)
{
    int32_t stage = nb_layer_stage(layer);
    int count = 0;
    for (nb_norm_id n = 0; n < NB_NORM_COUNT; n++) {
        nb_norm norm = kind->norms[n];
        if (!norm.name)
            continue;
        slots[count] =
            norm_slot(nb_norm_path(layer, kind, n).text, stage, norm.size, norm.is_stored_less_one);
        slots[count++].norm = n;
    }
    for (nb_constant_id id = 0; id < NB_CONSTANT_COUNT; id++) {
        nb_constant c = nb_find_constant(kind, id);
        if (!c.name)
            continue;
        /* The taps are those of a Conv1d with one input for each output. */
        nb_shape shape = id == NB_CONVOLUTION_TAPS ? (nb_shape){3, {c.rows, 1, c.cols}}
                                                   : nb_vector_shape(c.cols);
        slots[count] = make_slot(nb_layer_path(layer).text, c.name, NB_ROLE_CONSTANT, stage, shape);
        slots[count++].constant = id;
    }
    for (int i = 0; i < kind->module_count; i++) {
        const nb_module *m = &kind->modules[i];
        nb_tensor_name path = nb_module_path(layer, m->id);
        slots[count] = make_slot(path.text, "weight", NB_ROLE_LINEAR, stage,
                                 nb_matrix_shape(m->outputs, m->inputs));
        slots[count++].module = m->id;
        if (m->has_bias) {
            slots[count] =
                make_slot(path.text, "bias", NB_ROLE_BIAS, stage, nb_vector_shape(m->outputs));
            slots[count++].module = m->id;
        }
    }
    return count;
}

int nb_shard_slots(nb_slot slots[NB_MAX_SHARD_WEIGHTS], const nb_model_config *config,
                   int32_t stage)
{
    NB_ASSERT(stage >= NB_EMBEDDING_STAGE && stage <= nb_head_stage(config));
    nb_shape words = nb_matrix_shape(config->vocab_size, config->hidden_size);
    if (stage == NB_EMBEDDING_STAGE) {
        slots[0] = make_slot("model.embed_tokens", "weight", NB_ROLE_EMBEDDING, stage, words);
        if (config->layer_input_size == 0)
            return 1;
        int64_t width = (int64_t)config->layer_count * config->layer_input_size;
        slots[1] = make_slot("model.embed_tokens_per_layer", "weight", NB_ROLE_LAYER_INPUT_TABLE,
                             stage, nb_matrix_shape(config->vocab_size, width));
        return 2;
    }
    if (stage == nb_head_stage(config)) {
        slots[0] =
            norm_slot("model.norm", stage, config->hidden_size, config->stores_norms_less_one);
        slots[1] = make_slot("lm_head", "weight", NB_ROLE_HEAD, stage, words);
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
