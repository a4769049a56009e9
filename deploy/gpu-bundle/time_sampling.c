/* time-sampling MODEL PROMPT_TOKENS NEW_TOKENS MOST_TEXTS [CUDA_MODULE]: times sampling on one GPU,
 * for 1, 8, 64 and 256 texts up to the most, in NF4 with an adapter of rank 16.
 *
 * MODEL is a folder. If it has no model.safetensors, the weights are random. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/timing/sampling_benchmark.h"
#include "job/starting_point.h"

static bool print_trials(nb_node *node, const nb_workload *workload, const nb_adapter *adapter,
                         nb_sampling_trial largest, nb_error *err)
{
    static const int32_t counts[] = {1, 8, 64, NB_MAX_TEXTS_AT_ONCE};
    printf("%d tokens after prompts of %d\n%5s %10s %12s   %s\n", largest.new_token_count,
           largest.prompt_length, "texts", "tokens/s", "first token",
           "log-probabilities from the trainer's");
    for (size_t i = 0; i < NB_COUNT(counts) && counts[i] <= largest.text_count; i++) {
        nb_sampling_trial trial = largest;
        trial.text_count = counts[i];
        nb_sampling_measure m;
        if (!nb_measure_sampling(&m, node, *workload, adapter->values, trial, err))
            return false;
        printf("%5d %10.1f %10.3f s   %.4f on average, %.4f at most\n", trial.text_count,
               m.tokens_per_second, m.first_token_seconds, m.mean_distance, m.largest_distance);
        fflush(stdout);
    }
    return true;
}

static bool time_model(const nb_backend *backend, const nb_model_config *config,
                       const nb_packed_model *base, nb_sampling_trial largest, nb_error *err)
{
    nb_workload workload = {.purpose = NB_EVALUATE,
                            .config = *config,
                            .lora = {.rank = 16, .alpha = 32},
                            .limits = {1, 1, 0},
                            .base_bytes = nb_base_bytes(config, base->shards),
                            .base_is_loaded = true};
    nb_adapter *adapter = nb_lora_set_targets(&workload.lora, config, NB_LIST("all-linear"), err)
                              ? nb_adapter_new(&workload.lora, config, 0, err)
                              : NULL;
    if (!adapter)
        return false;
    workload.parameters = adapter->parameters;
    nb_node *node = nb_node_open(backend, &workload, err);
    bool ok = node && nb_node_place_base(node, base->shards, err) &&
              print_trials(node, &workload, adapter, largest, err);
    nb_node_free(node);
    nb_adapter_free(adapter);
    return ok;
}

static bool run(const char *folder, nb_sampling_trial largest, const char *module, nb_error *err)
{
    const int thread_count = (int)sysconf(_SC_NPROCESSORS_ONLN);
    const nb_device_options options = {NB_DEVICE_CUDA, 1, thread_count, .cuda_module = module};
    nb_backend backend;
    nb_model_config config;
    nb_packed_model *base = NULL;
    char *weights = nb_format("%s/model.safetensors", folder);
    nb_model_source *source = nb_model_source_open(folder, err);
    if (source && nb_model_source_config(source, &config, NULL, err) &&
        nb_backend_choose(&backend, &options, err))
        base = nb_path_exists(weights)
                   ? nb_load_base(source, &config, NB_QUANT_NF4, NULL, thread_count, NULL, err)
                   : nb_packed_model_random(&config, NB_QUANT_NF4, thread_count, err);
    bool ok = base && time_model(&backend, &config, base, largest, err);
    nb_packed_model_free(base);
    nb_model_source_free(source);
    free(weights);
    return ok;
}

static int32_t number_of(const char *word)
{
    long number = strtol(word, NULL, 10);
    return number > 0 && number < 1 << 16 ? (int32_t)number : 0;
}

int main(int argc, char **argv)
{
    nb_sampling_trial largest = {0};
    if (argc == 5 || argc == 6)
        largest = (nb_sampling_trial){number_of(argv[4]), number_of(argv[2]), number_of(argv[3])};
    if (largest.text_count < 1 || largest.prompt_length < 1 || largest.new_token_count < 2) {
        fputs("usage: time-sampling MODEL PROMPT_TOKENS NEW_TOKENS MOST_TEXTS [CUDA_MODULE]\n",
              stderr);
        return 2;
    }
    nb_error err;
    if (run(argv[1], largest, argv[5], &err))
        return EXIT_SUCCESS;
    nb_log_error("%s", err.message);
    return EXIT_FAILURE;
}
