#include "model/adapter/parameters.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/formats/interleaving.h"

/* PEFT wraps the module "experts" once for each stack, first for gate and up, and the inner of two
 * wrappers is the base_layer of the outer. */
static nb_tensor_name wrapper_path(nb_tensor_name stack_path, bool is_inner)
{
    *strrchr(stack_path.text, '.') = '\0';
    return nb_spell_name("%s%s", stack_path.text, is_inner ? ".base_layer" : "");
}

const char *nb_role_suffix(nb_parameter_role role)
{
    static const char *const suffixes[NB_PARAMETER_ROLE_COUNT] = {
        [NB_LORA_A] = ".lora_A.weight",
        [NB_LORA_B] = ".lora_B.weight",
        [NB_DORA_MAGNITUDES] = ".lora_magnitude_vector",
        [NB_TOKEN_ROWS] = ".token_adapter.trainable_tokens_delta",
    };
    return suffixes[role];
}

nb_tensor_name nb_parameter_name(const char *prefix, const nb_model_config *config,
                                 const nb_module_set *targets, int32_t layer, nb_module_id module,
                                 nb_parameter_role role)
{
    nb_tensor_name path =
        nb_prefixed_name(prefix, nb_module_path(layer, nb_kind_of(config, layer), module).text);
    if (nb_is_stack(module))
        path = wrapper_path(path,
                            module == NB_EXPERTS_GATE_UP && targets->has[layer][NB_EXPERTS_DOWN]);
    return nb_spell_name(NB_PEFT_PREFIX "%s%s", path.text, nb_role_suffix(role));
}

typedef struct {
    nb_parameters table;
    const nb_lora *lora;
    const nb_model_config *config;
} listing;

/* `p` comes with its module and the module's place. */
static void append(listing *list, nb_parameter p, nb_parameter_role role, int64_t rows,
                   int64_t cols)
{
    p.name = nb_parameter_name(nb_module_prefix(&list->config->layout), list->config,
                               &list->lora->targets, p.layer, p.module, role);
    p.role = role;
    p.offset = list->table.value_count;
    p.rows = rows * p.expert_count;
    p.cols = cols;
    list->table.items[list->table.count++] = p;
    list->table.value_count += p.rows * p.cols;
}

static void append_lora(listing *list, nb_parameter p, int32_t inputs, int32_t outputs)
{
    append(list, p, NB_LORA_A, list->lora->rank, inputs);
    append(list, p, NB_LORA_B, outputs, list->lora->rank);
    if (list->lora->use_dora)
        append(list, p, NB_DORA_MAGNITUDES, 1, outputs);
}

static void append_layer(listing *list, int32_t layer)
{
    const nb_layer_kind *kind = nb_kind_of(list->config, layer);
    for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++) {
        const nb_module *module = nb_find_module(kind, id);
        if (!module || !list->lora->targets.has[layer][id])
            continue;
        const nb_parameter p = {
            .stage = nb_layer_stage(layer),
            .layer = layer,
            .module = id,
            .expert_count = nb_is_stack(id) ? kind->experts.sizes.count : 1,
            .is_interleaved = id == NB_EXPERTS_GATE_UP && kind->experts.naming->is_transposed,
        };
        append_lora(list, p, module->inputs, module->outputs);
    }
}

nb_parameters nb_parameters_new(const nb_lora *lora, const nb_model_config *config)
{
    size_t most_count = (size_t)config->layer_count * NB_MODULE_COUNT * NB_PARAMETER_ROLE_COUNT;
    listing list = {{.items = nb_alloc(most_count, sizeof(nb_parameter))}, lora, config};
    const nb_parameter embedding = {
        .stage = NB_EMBEDDING_STAGE, .module = NB_EMBED_TOKENS, .expert_count = 1};
    const nb_parameter head = {
        .stage = nb_head_stage(config), .module = NB_LM_HEAD, .expert_count = 1};
    if (lora->embedding_tokens.count > 0)
        append(&list, embedding, NB_TOKEN_ROWS, lora->embedding_tokens.count, config->hidden_size);
    for (int32_t layer = 0; layer < config->layer_count; layer++)
        append_layer(&list, layer);
    if (nb_lora_adapts_head(lora))
        append_lora(&list, head, config->hidden_size, nb_lora_vocab_size(lora, config));
    if (lora->head_tokens.count > 0)
        append(&list, head, NB_TOKEN_ROWS, lora->head_tokens.count, config->hidden_size);
    return list.table;
}

void nb_parameters_free(nb_parameters *table)
{
    free(table->items);
    *table = (nb_parameters){0};
}

int64_t nb_active_value_count(const nb_parameters *table, const nb_model_config *config)
{
    int64_t count = 0;
    for (const nb_parameter *p = table->items; p < table->items + table->count; p++)
        count += p->rows * p->cols / p->expert_count *
                 (nb_is_stack(p->module) ? nb_find_experts(config)->sizes.chosen_count : 1);
    return count;
}

/* -- PEFT's order -- */

nb_shape nb_peft_shape(const nb_parameter *p)
{
    if (p->role == NB_DORA_MAGNITUDES)
        return nb_vector_shape(p->cols);
    return p->role == NB_LORA_B
               ? nb_matrix_shape(p->rows / p->expert_count, p->cols * p->expert_count)
               : nb_matrix_shape(p->rows, p->cols);
}

static void reorder(float *out, const float *values, const nb_parameter *p, bool to_peft)
{
    if (p->role != NB_LORA_B || !nb_is_stack(p->module)) {
        memcpy(out, values, (size_t)(p->rows * p->cols) * sizeof *out);
        return;
    }
    int64_t count = p->expert_count, outputs = p->rows / count, rank = p->cols;
    for (int64_t o = 0; o < outputs; o++) {
        int64_t peft_row =
            p->is_interleaved ? (int64_t)nb_interleaved_place((size_t)o, (size_t)outputs) : o;
        for (int64_t e = 0; e < count; e++) {
            for (int64_t k = 0; k < rank; k++) {
                int64_t own = (e * outputs + o) * rank + k,
                        peft = (peft_row * rank + k) * count + e;
                out[to_peft ? peft : own] = values[to_peft ? own : peft];
            }
        }
    }
}

void nb_to_peft_order(float *out, const float *values, const nb_parameter *parameter)
{
    reorder(out, values, parameter, true);
}

void nb_from_peft_order(float *out, const float *values, const nb_parameter *parameter)
{
    reorder(out, values, parameter, false);
}

/* -- Finding parameters -- */

/* The index of the first parameter of this stage or a later one, or else the count. */
static int32_t first_from(const nb_parameters *table, int32_t stage)
{
    int32_t low = 0, high = table->count;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (table->items[middle].stage < stage)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const nb_parameter *nb_find_parameter(const nb_parameters *table, int32_t stage,
                                      nb_module_id module, nb_parameter_role role)
{
    for (int32_t i = first_from(table, stage), end = first_from(table, stage + 1); i < end; i++)
        if (table->items[i].module == module && table->items[i].role == role)
            return &table->items[i];
    return NULL;
}

static int64_t values_before(const nb_parameters *table, int32_t stage)
{
    int32_t i = first_from(table, stage);
    return i < table->count ? table->items[i].offset : table->value_count;
}

nb_span nb_stage_span(const nb_parameters *table, int32_t stage)
{
    int64_t first = values_before(table, stage);
    return (nb_span){.first = first, .count = values_before(table, stage + 1) - first};
}

nb_parameters nb_stage_parameters(const nb_parameters *table, int32_t stage)
{
    int32_t first = first_from(table, stage), count = first_from(table, stage + 1) - first;
    return (nb_parameters){count > 0 ? table->items + first : NULL, count,
                           nb_stage_span(table, stage).count};
}

nb_hash nb_parameters_hash(const nb_parameters *table)
{
    nb_hasher *hasher = nb_hasher_new();
    for (int32_t i = 0; i < table->count; i++) {
        const nb_parameter *p = &table->items[i];
        const int64_t numbers[] = {p->stage, p->offset, p->rows, p->cols};
        nb_hasher_add(hasher, p->name.text, strlen(p->name.text) + 1);
        nb_hasher_add(hasher, numbers, sizeof numbers);
    }
    nb_hash hash = nb_hasher_result(hasher);
    nb_hasher_free(hasher);
    return hash;
}
