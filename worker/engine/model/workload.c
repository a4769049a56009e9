#include "engine/model/workload.h"

#include "base/memory.h"

/* Prompts are read in passes of this size, so that only the caches grow with them. */
enum { READING_TOKENS = 512 };

void nb_workload_for_sampling(nb_workload *workload, nb_sampling_limits limits)
{
    NB_ASSERT(limits.text_count <= NB_MAX_TEXTS_AT_ONCE);
    int64_t all_tokens = (int64_t)limits.text_count * limits.text_length;
    workload->purpose = NB_GENERATE;
    workload->text_count = limits.text_count;
    workload->limits =
        (nb_micro_batch_limits){.token_count = (int32_t)NB_MIN(all_tokens, READING_TOKENS),
                                .example_length = limits.text_length};
}

int64_t nb_sampling_beat_count(const nb_model_config *config, const nb_micro_batch *batch,
                               const nb_sampling *sampling)
{
    int64_t read_count = batch->token_count - batch->example_count;
    const int32_t *prompt = batch->tokens, *lengths = batch->example_lengths;
    for (int32_t i = 1; i < batch->example_count; prompt += lengths[i++ - 1])
        if (lengths[i] == lengths[i - 1] &&
            memcmp(prompt, prompt + lengths[i], (size_t)lengths[i] * sizeof *prompt) == 0)
            read_count -= lengths[i] - 1;
    return config->layer_count *
           (NB_CEIL_DIV(read_count, READING_TOKENS) + sampling->max_new_tokens);
}

nb_linear_sizes nb_linear_sizes_of(const nb_workload *workload, int32_t layer,
                                   nb_layer_linear linear)
{
    const nb_layer_kind *kind = nb_kind_of(&workload->config, layer);
    nb_linear_sizes sizes = {0};
    for (int i = 0; i < kind->module_count; i++) {
        const nb_module *module = &kind->modules[i];
        if (module->linear != linear)
            continue;
        sizes.input_count = module->inputs;
        sizes.output_count += module->outputs;
        sizes.adapted_count += nb_is_adapted(workload, layer, module->id);
    }
    sizes.rank = sizes.adapted_count > 0 ? workload->lora.rank : 0;
    return sizes;
}

nb_hash nb_workload_shape(const nb_workload *workload)
{
    const nb_lora *lora = &workload->lora;
    const nb_hash table = nb_parameters_hash(&workload->parameters);
    nb_hasher *hasher = nb_hasher_new();
    nb_hasher_add(hasher, &workload->purpose, sizeof workload->purpose);
    nb_hasher_add(hasher, &workload->limits, sizeof workload->limits);
    nb_hasher_add(hasher, &workload->text_count, sizeof workload->text_count);
    nb_hasher_add(hasher, &table, sizeof table);
    nb_hasher_add(hasher, &lora->dropout, sizeof lora->dropout);
    const nb_trained_tokens *lists[] = {&lora->embedding_tokens, &lora->head_tokens};
    for (size_t i = 0; i < NB_COUNT(lists); i++)
        nb_hasher_add(hasher, lists[i]->ids, (size_t)lists[i]->count * sizeof *lists[i]->ids);
    nb_hash shape = nb_hasher_result(hasher);
    nb_hasher_free(hasher);
    return shape;
}

/* A trained head has all of a chunk's logits and their gradient in memory, so it takes fewer. */
int64_t nb_loss_chunk_rows(const nb_workload *workload, const nb_kernels *kernels)
{
    int64_t most_rows = kernels->activation_dtype == NB_F32 ? 256 : 512;
    return nb_trains_head(workload) ? NB_MIN(kernels->loss_chunk_rows, most_rows)
                                    : kernels->loss_chunk_rows;
}
