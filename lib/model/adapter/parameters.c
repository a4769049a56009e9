#include "model/adapter/parameters.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

nb_tensor_name nb_parameter_name(const char *prefix, int32_t layer, nb_module_id module,
                                 nb_parameter_role role)
{
    static const char *const suffixes[NB_PARAMETER_ROLE_COUNT] = {
        [NB_LORA_A] = "lora_A.weight", [NB_LORA_B] = "lora_B.weight"};
    nb_tensor_name path = nb_prefixed_name(prefix, nb_module_path(layer, module).text);
    return nb_spell_name(NB_PEFT_PREFIX "%s.%s", path.text, suffixes[role]);
}

static void append(nb_parameters *table, const char *prefix, int32_t layer, nb_module_id module,
                   nb_parameter_role role, int64_t rows, int64_t cols)
{
    table->items[table->count++] = (nb_parameter){
        .name = nb_parameter_name(prefix, layer, module, role),
        .stage = nb_layer_stage(layer),
        .module = module,
        .role = role,
        .offset = table->value_count,
        .rows = rows,
        .cols = cols,
    };
    table->value_count += rows * cols;
}

nb_parameters nb_parameters_new(const nb_lora *lora, const nb_model_config *config)
{
    const char *prefix = nb_module_prefix(&config->layout);
    size_t most_count = (size_t)config->layer_count * NB_MODULE_COUNT * NB_PARAMETER_ROLE_COUNT;
    nb_parameters table = {.items = nb_alloc(most_count, sizeof *table.items)};
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++) {
            if (!lora->targets.has[layer][id])
                continue;
            const nb_module *module = nb_find_module(nb_kind_of(config, layer), id);
            NB_ASSERT(module);
            append(&table, prefix, layer, id, NB_LORA_A, lora->rank, module->inputs);
            append(&table, prefix, layer, id, NB_LORA_B, module->outputs, lora->rank);
        }
    }
    return table;
}

void nb_parameters_free(nb_parameters *table)
{
    free(table->items);
    *table = (nb_parameters){0};
}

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
