#include "base/micro_batch.h"

#include <stdlib.h>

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

void nb_micro_batch_free(nb_micro_batch *batch)
{
    free(batch->tokens);
    free(batch->is_target);
    free(batch->example_lengths);
    free(batch->example_ids);
    *batch = (nb_micro_batch){0};
}
