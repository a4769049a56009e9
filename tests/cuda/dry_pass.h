/* One training pass of the real transformer over weights that were never written, for the
 * emulator's dry runs. The device's memory stays allocated until the process ends. */
#pragma once

#include "kernels/kernels.h"

typedef struct {
    /* NF4 layers with 8 key/value heads of 128 and Qwen3's norms, adapted in every linear. */
    int32_t layer_count, hidden_size, intermediate_size, head_count, vocab_size;
    nb_weight_format head_format;
    bool has_bias;
    int32_t rank;
    double dropout;
    bool keeps_decoded;
    int32_t token_count, example_length, target_count;
    const char *config; /* a config.json in place of that model, or NULL */
} dry_pass;

bool dry_pass_run(const nb_kernels *kernels, const dry_pass *sizes, nb_error *err);
