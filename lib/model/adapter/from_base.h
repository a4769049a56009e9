/* What an adapter has to do with its base's weights. `shards` are all of the base's. */
#pragma once

#include "model/adapter/adapter.h"
#include "model/shards/shard.h"

/* A token's row that is shorter counts as zero: weight decay left Llama 3's unused rows at about
 * 1e-21. Training cannot start from one, as every norm that it meets multiplies its gradient. */
#define NB_ZERO_ROW_LENGTH 1e-5

/* Whether a new adapter is incomplete without nb_adapter_start_from_base. */
bool nb_lora_starts_from_base(const nb_lora *lora);

/* Makes an adapter whose B is zero change nothing, as PEFT does: DoRA's magnitudes become the
 * lengths of the base's rows, and trained tokens get the base's rows. But a token from `first_new`
 * on, or beyond the base's, gets the mean of the rows before those, and so does a row of zeros. */
bool nb_adapter_start_from_base(nb_adapter *adapter, const nb_model_config *config,
                                const nb_shard *shards, int32_t first_new, int thread_count,
                                nb_error *err);

/* Refuses a base on which PEFT would make something else of the adapter. `folder` is the one that
 * the adapter was read from, or NULL. */
bool nb_lora_check_base(const nb_lora *lora, const char *folder, const nb_model_config *config,
                        const nb_shard *shards, nb_error *err);
/* The part of that which needs only to know whether the base's head is its embedding. */
bool nb_lora_check_tie(const nb_lora *lora, const nb_model_config *config, bool is_tied,
                       nb_error *err);
