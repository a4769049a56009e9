#include "tensor/micro_batch.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

nb_micro_batch nb_micro_batch_new(int32_t token_count, int32_t example_count)
{
    return (nb_micro_batch){
        .token_count = token_count,
        .example_count = example_count,
        .tokens = nb_alloc((size_t)token_count, sizeof(int32_t)),
        .is_target = nb_alloc((size_t)token_count, sizeof(uint8_t)),
        .example_lengths = nb_alloc((size_t)example_count, sizeof(int32_t)),
        .example_ids = nb_alloc((size_t)example_count, sizeof(int64_t)),
    };
}

/* NULL for NULL. */
static void *copy_words(const void *words, size_t count)
{
    return words ? memcpy(nb_alloc(count, sizeof(int32_t)), words, count * sizeof(int32_t)) : NULL;
}

nb_micro_batch nb_micro_batch_copy(const nb_micro_batch *batch)
{
    size_t tokens = (size_t)batch->token_count, examples = (size_t)batch->example_count;
    nb_micro_batch copy = nb_micro_batch_new(batch->token_count, batch->example_count);
    memcpy(copy.tokens, batch->tokens, tokens * sizeof *copy.tokens);
    memcpy(copy.is_target, batch->is_target, tokens * sizeof *copy.is_target);
    memcpy(copy.example_lengths, batch->example_lengths, examples * sizeof *copy.example_lengths);
    memcpy(copy.example_ids, batch->example_ids, examples * sizeof *copy.example_ids);
    size_t targets = (size_t)nb_count_targets(batch);
    copy.weights = copy_words(batch->weights, targets);
    copy.labels = copy_words(batch->labels, targets);
    copy.sampler_logprobs = copy_words(batch->sampler_logprobs, targets);
    copy.reference_losses = copy_words(batch->reference_losses, examples);
    copy.shared_counts = copy_words(batch->shared_counts, examples);
    if (batch->losses)
        copy.losses = nb_alloc(targets, sizeof *copy.losses);
    if (batch->draws)
        nb_ask_for_draws(&copy, batch->draws_per_example);
    return copy;
}

void nb_ask_for_draws(nb_micro_batch *batch, int32_t max_new_tokens)
{
    batch->draws_per_example = max_new_tokens;
    batch->draws =
        nb_alloc((size_t)batch->example_count * (size_t)max_new_tokens, sizeof *batch->draws);
}

void nb_micro_batch_free(nb_micro_batch *batch)
{
    free(batch->tokens);
    free(batch->is_target);
    free(batch->example_lengths);
    free(batch->example_ids);
    free(batch->weights);
    free(batch->losses);
    free(batch->labels);
    free(batch->sampler_logprobs);
    free(batch->draws);
    free(batch->reference_losses);
    free(batch->shared_counts);
    *batch = (nb_micro_batch){0};
}

int32_t nb_count_targets(const nb_micro_batch *batch)
{
    int32_t count = 0;
    for (int32_t i = 0; i < batch->token_count; i++)
        count += batch->is_target[i] != 0;
    return count;
}

int32_t nb_example_row_count(const uint8_t *is_target, int32_t length)
{
    int32_t last = length - 1;
    while (last > 0 && !is_target[last])
        last--;
    return last;
}

int32_t nb_count_rows(const nb_micro_batch *batch)
{
    int32_t count = 0;
    for (int32_t i = 0, start = 0; i < batch->example_count; start += batch->example_lengths[i++])
        count += nb_example_row_count(batch->is_target + start, batch->example_lengths[i]) -
                 (batch->shared_counts ? batch->shared_counts[i] : 0);
    return count;
}
