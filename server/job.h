/* What is to be trained: the user's settings, and the model, data and adapter that they name. */
#pragma once

#include "base/tensor.h"
#include "model/adapter.h"
#include "model/packed_model.h"
#include "model/source.h"
#include "server/optimizer.h"
#include "server/schedule.h"
#include "text/batcher.h"

/* Everything that decides the adapter's bytes. Nothing here depends on the fleet. */
typedef struct {
    const char *model;
    nb_quant quant;
    nb_precision precision;

    const char *data;
    int32_t max_length;
    nb_batcher_options batches; /* its seed also starts the adapter and keys dropout */
    double epochs;
    int32_t max_steps; /* overrides the epochs, unless 0 */

    /* An init_adapter brings its own rank, alpha and targets. With one, those three are 0 or NULL
     * unless the user stated them, and then they must agree with it. */
    const char *init_adapter;
    int32_t lora_rank;
    double lora_alpha;
    double lora_dropout;
    const char *target_modules;

    nb_schedule schedule;
    nb_optimizer_options optimizer;
} nb_job_settings;

typedef struct {
    nb_job_settings settings;
    uint64_t id;
    nb_model_source *source;
    nb_model_config config;
    nb_buffer config_json;
    nb_dataset *dataset;
    nb_batcher *batcher;
    nb_micro_batch_limits limits;
    int32_t total_steps;
    nb_adapter *adapter;
    nb_packed_model *base; /* NULL until it is packed */
} nb_job;

/* Does all that is quick, so that a mistake shows before the weights are even downloaded. Borrows
 * the settings' strings. */
nb_job *nb_job_open(const nb_job_settings *settings, int thread_count, nb_error *err);
void nb_job_free(nb_job *job); /* accepts NULL */

/* A new adapter of the settings' rank, alpha, dropout and targets, or else their init_adapter. */
nb_adapter *nb_initial_adapter(const nb_job_settings *settings, const nb_model_config *config,
                               nb_error *err);
/* Fetches and packs a model's weights, and logs the result. */
nb_packed_model *nb_load_base(nb_model_source *source, const nb_model_config *config,
                              nb_quant quant, int thread_count, nb_error *err);
