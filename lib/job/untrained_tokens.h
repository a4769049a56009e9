/* Added tokens that a base never learned. Unless the adapter changes their rows, training cannot
 * teach them: an answer that should end in one never ends. */
#pragma once

#include "job/settings.h"
#include "model/shards/shard.h"
#include "text/batching/dataset.h"

/* Refuses data that trains such a token, and names the option that would. `shards` are all of the
 * base's. */
bool nb_check_tokens_are_learned(const nb_dataset *dataset, const nb_job_settings *settings,
                                 const nb_lora *lora, nb_model_source *source,
                                 const nb_model_config *config, const nb_shard *shards,
                                 nb_error *err);
