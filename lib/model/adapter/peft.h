/* Adapters as PEFT stores them: adapter_config.json and adapter_model.safetensors in a folder. */
#pragma once

#include "base/json.h"
#include "model/adapter/adapter.h"

#define NB_PEFT_CONFIG_FILE "adapter_config.json"
#define NB_PEFT_WEIGHTS_FILE "adapter_model.safetensors"

/* Takes the tensors that PEFT would. Refuses, by name, an option that nibble would not honour and a
 * tensor that is stray, missing, not finite or shaped for another model. */
nb_adapter *nb_peft_read(const char *folder, const nb_model_config *config, nb_error *err);
/* PEFT may save a copy of the frozen embedding or head with an adapter, and loads it over the
 * base's. nibble keeps the base's `weight`, so this refuses a copy that differs in a row that is
 * used. */
bool nb_peft_check_copy(const char *folder, const nb_lora *lora, const nb_model_config *config,
                        nb_module_id module, const nb_weight *weight, nb_error *err);
/* adapter_config.json, which the caller releases. */
json_t *nb_peft_read_config(const char *folder, nb_error *err);
/* As nb_adapter_hash, of all the matrices in the folder. It needs no model. */
bool nb_peft_hash(nb_hash *hash, const char *folder, nb_error *err);

/* Writes each file atomically into an existing folder, the weights last. Equal adapters give equal
 * bytes. `base_model` is the folder or hub name to record, and `commit` may be NULL. */
bool nb_peft_write(const char *folder, const nb_adapter *adapter, const nb_model_config *config,
                   const char *base_model, const char *commit, nb_error *err);
