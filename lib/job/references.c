#include "job/references.h"

#include <stdlib.h>

#include "base/memory.h"

void nb_batch_want_losses(nb_batch *batch)
{
    for (int32_t i = 0; i < batch->micro_batch_count; i++) {
        nb_micro_batch *part = &batch->micro_batches[i];
        part->losses = nb_alloc((size_t)nb_count_targets(part), sizeof *part->losses);
    }
}

void nb_references_store(float *table, const nb_batch *batch)
{
    for (int32_t i = 0; i < batch->micro_batch_count; i++) {
        const nb_micro_batch *part = &batch->micro_batches[i];
        float *sums = nb_alloc((size_t)part->example_count, sizeof *sums);
        nb_sum_example_losses(sums, part, part->losses);
        for (int32_t example = 0; example < part->example_count; example++)
            table[part->example_ids[example]] = sums[example];
        free(sums);
    }
}

void nb_references_attach(nb_batch *batch, const float *table)
{
    for (int32_t i = 0; i < batch->micro_batch_count; i++) {
        nb_micro_batch *part = &batch->micro_batches[i];
        part->reference_losses = nb_alloc((size_t)part->example_count, sizeof(float));
        for (int32_t example = 0; example < part->example_count; example++)
            part->reference_losses[example] = table[part->example_ids[example]];
    }
}

void nb_batch_tally_pairs(nb_dpo_tally *tally, const nb_batch *batch,
                          const nb_dpo_settings *settings)
{
    for (int32_t i = 0; i < batch->micro_batch_count; i++)
        nb_dpo_tally_add(tally, &batch->micro_batches[i], settings);
}
