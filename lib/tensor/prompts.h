/* Micro-batches for sampling, whose examples are prompts. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "tensor/micro_batch.h"

enum { NB_MAX_TEXTS_AT_ONCE = 256 };

/* What a device plans its memory for. A text is a prompt and all that is drawn for it. */
typedef struct {
    int32_t text_count; /* decoded together; at most NB_MAX_TEXTS_AT_ONCE */
    int32_t text_length;
} nb_sampling_limits;

/* Rounded up coarsely, so that like requests share a plan. The rounding changes no draw. Limits
 * made from any numbers are safe to plan for, but nb_check_prompts may refuse what exceeds them. */
nb_sampling_limits nb_sampling_limits_for(int32_t example_count, int32_t longest_prompt,
                                          int32_t max_new_tokens);

/* These two refuse what a device must not be given, from whichever peer. The second needs a
 * sampling that has passed the first, and trusts only the sizes of the batch's arrays. It does not
 * look at `draws`. */
bool nb_check_sampling(const nb_sampling *sampling, int32_t vocab_size, nb_error *err);
bool nb_check_prompts(const nb_micro_batch *batch, const nb_sampling *sampling,
                      nb_sampling_limits limits, int32_t vocab_size, nb_error *err);
