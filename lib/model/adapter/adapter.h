/* A LoRA adapter: its settings, the table of its tensors, and their values. */
#pragma once

#include "model/adapter/parameters.h"

typedef struct {
    nb_lora lora;
    nb_parameters parameters; /* owned */
    int64_t value_count;      /* the table's */
    float *values;            /* owned */
} nb_adapter;

/* For values that are about to be read from elsewhere. */
nb_adapter *nb_adapter_zeroed(const nb_lora *lora, const nb_model_config *config, nb_error *err);
/* As PEFT starts one: A uniform within 1 / sqrt(in), from the seed alone, and B zero. What
 * follows from the base is left to from_base.h. */
nb_adapter *nb_adapter_new(const nb_lora *lora, const nb_model_config *config, uint64_t seed,
                           nb_error *err);
void nb_adapter_free(nb_adapter *adapter); /* accepts NULL */

/* One parameter's values in PEFT's order. The caller frees them. */
float *nb_adapter_peft_values(const nb_adapter *adapter, const nb_parameter *parameter);
/* Of all those values, so that PEFT's file alone gives the same hash. */
nb_hash nb_adapter_hash(const nb_adapter *adapter);
