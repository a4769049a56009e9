#include "model/adapter/lora.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

int32_t nb_find_trained_token(const nb_trained_tokens *tokens, int32_t id)
{
    for (int32_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] == id)
            return i;
    return -1;
}

bool nb_add_trained_token(nb_trained_tokens *tokens, int32_t id)
{
    if (nb_find_trained_token(tokens, id) >= 0)
        return true;
    if (tokens->count == NB_MAX_TRAINED_TOKENS)
        return false;
    tokens->ids[tokens->count++] = id;
    return true;
}

bool nb_trained_tokens_equal(const nb_trained_tokens *a, const nb_trained_tokens *b)
{
    return a->count == b->count && memcmp(a->ids, b->ids, (size_t)a->count * sizeof *a->ids) == 0;
}

bool nb_loras_are_alike(const nb_lora *a, const nb_lora *b)
{
    return a->rank == b->rank && a->alpha == b->alpha && a->use_rslora == b->use_rslora &&
           a->use_dora == b->use_dora && nb_module_sets_equal(&a->targets, &b->targets) &&
           nb_trained_tokens_equal(&a->embedding_tokens, &b->embedding_tokens) &&
           nb_trained_tokens_equal(&a->head_tokens, &b->head_tokens);
}

float nb_lora_scale(const nb_lora *lora)
{
    return (float)(lora->alpha / (lora->use_rslora ? sqrt(lora->rank) : lora->rank));
}

static nb_module_set all_modules(const nb_model_config *config)
{
    nb_module_set all = {0};
    all.has[0][NB_LM_HEAD] = true;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        const nb_layer_kind *kind = nb_kind_of(config, layer);
        for (int i = 0; i < kind->module_count; i++)
            all.has[layer][kind->modules[i].id] = true;
    }
    return all;
}

static int32_t count_layers_with(const nb_module_set *set, const nb_model_config *config,
                                 nb_module_id id)
{
    int32_t count = 0;
    for (int32_t layer = 0; layer < config->layer_count; layer++)
        count += set->has[layer][id];
    return count;
}

static char *module_names(const nb_module_set *set, const nb_model_config *config)
{
    nb_buffer names = {0};
    nb_buffer_append_text(&names, "");
    for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++) {
        if (count_layers_with(set, config, id) > 0) {
            nb_buffer_append_text(&names, names.size ? ", " : "");
            nb_buffer_append_text(&names, nb_module_name(id));
        }
    }
    return names.data;
}

char *nb_lora_target_names(const nb_lora *lora, const nb_model_config *config)
{
    return module_names(&lora->targets, config);
}

/* Returns whether any layer has a module of that name. */
static bool add_by_name(nb_module_set *set, const nb_model_config *config, const char *name)
{
    bool found = strcmp(name, nb_module_name(NB_LM_HEAD)) == 0;
    set->has[0][NB_LM_HEAD] |= found;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        const nb_layer_kind *kind = nb_kind_of(config, layer);
        for (int i = 0; i < kind->module_count; i++) {
            if (strcmp(name, nb_module_name(kind->modules[i].id)) == 0) {
                set->has[layer][kind->modules[i].id] = true;
                found = true;
            }
        }
    }
    return found;
}

/* The module that the model has in the place of one that it lacks, or NULL. */
static const char *find_fused_module(const nb_module_set *all, const nb_model_config *config,
                                     const char *name)
{
    static const struct {
        nb_module_id part, whole;
    } fusions[] = {{NB_Q_PROJ, NB_QKV_PROJ},
                   {NB_K_PROJ, NB_QKV_PROJ},
                   {NB_V_PROJ, NB_QKV_PROJ},
                   {NB_GATE_PROJ, NB_GATE_UP_PROJ},
                   {NB_UP_PROJ, NB_GATE_UP_PROJ}};
    for (size_t i = 0; i < NB_COUNT(fusions); i++)
        if (strcmp(name, nb_module_name(fusions[i].part)) == 0 &&
            count_layers_with(all, config, fusions[i].whole) > 0)
            return nb_module_name(fusions[i].whole);
    return NULL;
}

static bool is_in_group(nb_module_id id, const char *group)
{
    bool is_linear = strcmp(group, "all-linear") == 0;
    switch (id) {
    case NB_Q_PROJ:
    case NB_K_PROJ:
    case NB_V_PROJ:
    case NB_QKV_PROJ:
    case NB_O_PROJ:
    case NB_IN_PROJ_QKV:
    case NB_IN_PROJ_Z:
    case NB_IN_PROJ_B:
    case NB_IN_PROJ_A:
    case NB_OUT_PROJ:
        return is_linear || strcmp(group, "all-attention") == 0;
    case NB_GATE_PROJ:
    case NB_UP_PROJ:
    case NB_GATE_UP_PROJ:
    case NB_DOWN_PROJ:
        return is_linear || strcmp(group, "all-mlp") == 0;
    case NB_EXPERTS_GATE_UP:
    case NB_EXPERTS_DOWN:
        return strcmp(group, "experts") == 0;
    default:
        return is_linear && id != NB_LM_HEAD;
    }
}

/* False if the model has no module in a group of that name. */
static bool add_group(nb_module_set *set, const nb_module_set *all, const char *group)
{
    bool found = false;
    for (int32_t layer = 0; layer < NB_MAX_LAYERS; layer++)
        for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++)
            if (all->has[layer][id] && is_in_group(id, group))
                found = set->has[layer][id] = true;
    return found;
}

static bool names_part_of_mlp(const char *name)
{
    for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++)
        if (is_in_group(id, "all-mlp") && strcmp(name, nb_module_name(id)) == 0)
            return true;
    return strcmp(name, "all-mlp") == 0;
}

static bool add_option(nb_module_set *set, const nb_model_config *config, const char *name,
                       nb_error *err)
{
    nb_module_set all = all_modules(config);
    if (add_group(set, &all, name) || add_by_name(set, config, name))
        return true;
    if (strcmp(name, nb_module_name(NB_EMBED_TOKENS)) == 0)
        return nb_fail(err, "embed_tokens cannot have a LoRA; to train some of its rows, give "
                            "--train-tokens or --add-tokens");
    const char *whole = find_fused_module(&all, config, name);
    if (whole)
        return nb_fail(
            err, "a %s model has %s only as part of %s, which is adapted whole; name %s instead",
            config->family, name, whole, whole);
    if (names_part_of_mlp(name) && count_layers_with(&all, config, NB_DOWN_PROJ) == 0)
        return nb_fail(err,
                       "this %s model has %s only within its routed experts; leave it out, or name "
                       "experts to adapt them all, which makes a far larger adapter",
                       config->family, name);
    char *valid = module_names(&all, config);
    nb_fail(err, "\"%.64s\" is not a module that can be adapted; use all-linear%s or any of %s",
            name, nb_find_experts(config) ? ", experts" : "", valid);
    free(valid);
    return false;
}

bool nb_lora_set_targets(nb_lora *lora, const nb_model_config *config, nb_list names, nb_error *err)
{
    NB_ASSERT(names.count > 0);
    nb_module_set targets = {0};
    for (size_t i = 0; i < names.count; i++)
        if (!add_option(&targets, config, names.items[i], err))
            return false;
    lora->targets = targets;
    return true;
}

bool nb_lora_adapts_experts(const nb_lora *lora)
{
    for (int32_t layer = 0; layer < NB_MAX_LAYERS; layer++)
        if (lora->targets.has[layer][NB_EXPERTS_GATE_UP] ||
            lora->targets.has[layer][NB_EXPERTS_DOWN])
            return true;
    return false;
}

bool nb_lora_adapts_head(const nb_lora *lora)
{
    return lora->targets.has[0][NB_LM_HEAD];
}

bool nb_lora_shares_rows(const nb_lora *lora, const nb_model_config *config)
{
    return config->tied_embeddings && lora->embedding_tokens.count > 0 &&
           lora->head_tokens.count == 0;
}

const nb_trained_tokens *nb_lora_tokens_in_head(const nb_lora *lora, const nb_model_config *config)
{
    return nb_lora_shares_rows(lora, config) ? &lora->embedding_tokens : &lora->head_tokens;
}

bool nb_lora_changes_head(const nb_lora *lora, const nb_model_config *config)
{
    return nb_lora_adapts_head(lora) || nb_lora_tokens_in_head(lora, config)->count > 0;
}

int32_t nb_lora_vocab_size(const nb_lora *lora, const nb_model_config *config)
{
    int32_t size = config->vocab_size;
    for (int32_t i = 0; i < lora->embedding_tokens.count; i++)
        size = NB_MAX(size, lora->embedding_tokens.ids[i] + 1);
    for (int32_t i = 0; i < lora->head_tokens.count; i++)
        size = NB_MAX(size, lora->head_tokens.ids[i] + 1);
    return size;
}

/* transformers fills the rows by which it grows a table at random, so an adapter must have them
 * all. */
static bool check_growth(const nb_lora *lora, const nb_model_config *config, nb_error *err)
{
    int32_t size = nb_lora_vocab_size(lora, config);
    if (size > config->vocab_size && config->layer_input_size > 0)
        return nb_fail(err,
                       "this %s model has no spare row for a new token, and cannot grow, since an "
                       "adapter has no place for its per-layer embeddings; use its reserved "
                       "tokens, as in --train-tokens '<unused0>'",
                       config->family);
    if (size > config->vocab_size && !config->tied_embeddings && nb_lora_adapts_head(lora))
        return nb_fail(err,
                       "new tokens make this untied head grow, and beside a LoRA it cannot "
                       "have trained rows, here as in PEFT; leave lm_head out of --target-modules");
    for (int32_t id = config->vocab_size; id < size; id++)
        if (nb_find_trained_token(&lora->embedding_tokens, id) < 0 ||
            nb_find_trained_token(nb_lora_tokens_in_head(lora, config), id) < 0)
            return nb_fail(
                err,
                "the adapter makes the vocabulary grow from %d to %d, but does not train "
                "token %d in both the embedding and the head; give the resized model "
                "that it was trained on as --model",
                config->vocab_size, size, id);
    return true;
}

bool nb_lora_check(const nb_lora *lora, const nb_model_config *config, nb_error *err)
{
    if (lora->dropout != 0 && nb_lora_adapts_experts(lora))
        return nb_fail(err, "an adapter on the experts cannot have dropout, here as in PEFT; set "
                            "--lora-dropout to 0, or leave experts out of --target-modules");
    if (lora->use_dora && nb_lora_adapts_experts(lora))
        return nb_fail(err, "an adapter on the experts cannot have DoRA, here as in PEFT; leave "
                            "out --dora, or leave experts out of --target-modules");
    if (nb_lora_adapts_head(lora) && lora->head_tokens.count > 0)
        return nb_fail(err, "lm_head cannot have both a LoRA and trained rows of its own, here as "
                            "in PEFT; use an adapter with one of the two");
    if (lora->use_dora && nb_lora_adapts_head(lora) && nb_lora_shares_rows(lora, config))
        return nb_fail(
            err, "a tied head cannot have both DoRA and trained tokens, as PEFT could "
                 "not run the adapter; leave lm_head out of --target-modules, or leave out --dora");
    return check_growth(lora, config, err);
}

json_t *nb_lora_list_targets(const nb_lora *lora, const nb_model_config *config)
{
    json_t *list = json_array();
    nb_module_set all = all_modules(config);
    for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++) {
        int32_t adapted_count = count_layers_with(&lora->targets, config, id);
        if (adapted_count > 0 && adapted_count == count_layers_with(&all, config, id)) {
            json_array_append_new(list, json_string(nb_module_name(id)));
            continue;
        }
        for (int32_t layer = 0; layer < config->layer_count; layer++)
            if (lora->targets.has[layer][id])
                json_array_append_new(
                    list, json_string(nb_module_path(layer, nb_kind_of(config, layer), id).text));
    }
    return list;
}

bool nb_lora_add_target(nb_lora *lora, const nb_model_config *config, const char *entry)
{
    if (add_by_name(&lora->targets, config, entry))
        return true;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        const nb_layer_kind *kind = nb_kind_of(config, layer);
        for (int i = 0; i < kind->module_count; i++) {
            if (strcmp(entry, nb_module_path(layer, kind, kind->modules[i].id).text) == 0) {
                lora->targets.has[layer][kind->modules[i].id] = true;
                return true;
            }
        }
    }
    return false;
}
