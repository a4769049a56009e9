#include "model/adapter/adapter.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

nb_adapter *nb_adapter_zeroed(const nb_lora *lora, const nb_model_config *config, nb_error *err)
{
    if (lora->rank < 1 || lora->rank > NB_MAX_RANK) {
        nb_fail(err, "the adapter's rank is %d, but must be from 1 to %d", lora->rank, NB_MAX_RANK);
        return NULL;
    }
    if (!nb_lora_check(lora, config, err))
        return NULL;
    nb_adapter *adapter = nb_alloc(1, sizeof *adapter);
    adapter->lora = *lora;
    adapter->parameters = nb_parameters_new(lora, config);
    adapter->value_count = adapter->parameters.value_count;
    adapter->values = nb_try_alloc((size_t)adapter->value_count, sizeof(float), "the adapter", err);
    if (adapter->values)
        return adapter;
    nb_adapter_free(adapter);
    return NULL;
}

/* Each module has a stream of its own, so its start does not depend on the other targets. */
static void draw_a(float *values, const nb_parameter *a, uint64_t seed)
{
    float bound = (float)(1 / sqrt((double)a->cols));
    nb_random random = nb_random_start(seed, NB_RANDOM_ADAPTER, nb_module_key(a->layer, a->module));
    for (int64_t i = 0; i < a->rows * a->cols; i++)
        values[a->offset + i] = (2 * nb_random_unit(&random) - 1) * bound;
}

nb_adapter *nb_adapter_new(const nb_lora *lora, const nb_model_config *config, uint64_t seed,
                           nb_error *err)
{
    nb_adapter *adapter = nb_adapter_zeroed(lora, config, err);
    for (int32_t i = 0; adapter && i < adapter->parameters.count; i++)
        if (adapter->parameters.items[i].role == NB_LORA_A)
            draw_a(adapter->values, &adapter->parameters.items[i], seed);
    return adapter;
}

void nb_adapter_free(nb_adapter *adapter)
{
    if (!adapter)
        return;
    nb_parameters_free(&adapter->parameters);
    free(adapter->values);
    free(adapter);
}

float *nb_adapter_peft_values(const nb_adapter *adapter, const nb_parameter *parameter)
{
    float *values = nb_alloc((size_t)(parameter->rows * parameter->cols), sizeof *values);
    nb_to_peft_order(values, adapter->values + parameter->offset, parameter);
    return values;
}

nb_hash nb_adapter_hash(const nb_adapter *adapter)
{
    nb_hasher *hasher = nb_hasher_new();
    for (int32_t i = 0; i < adapter->parameters.count; i++) {
        const nb_parameter *p = &adapter->parameters.items[i];
        float *values = nb_adapter_peft_values(adapter, p);
        nb_hasher_add(hasher, values, (size_t)(p->rows * p->cols) * sizeof *values);
        free(values);
    }
    nb_hash hash = nb_hasher_result(hasher);
    nb_hasher_free(hasher);
    return hash;
}
