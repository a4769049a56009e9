/* The families that GGUF is offered for, as llama.cpp's architectures. Each of those computes one
 * fixed graph, so a config that it cannot follow is refused. */
#pragma once

#include "model/config/config.h"
#include "model/gguf/header.h"

typedef struct {
    const char *name;
    const char *families; /* their model_type, as "first|second" */
    /* Its RoPE pairs neighbours, where transformers pairs the two halves of a head. */
    bool pairs_neighbours;
    bool takes_rope_factors; /* a tensor that divides each pair's frequency */
    bool takes_all_biases;
    bool needs_experts; /* in every layer */
    bool is_gemma;      /* it has sliding layers, and a fixed scale for attention's scores */
} nb_gguf_architecture;

/* Static; or NULL, with the converter's command in the message where that would help. */
const nb_gguf_architecture *nb_gguf_find_architecture(const nb_model_config *config, nb_error *err);

/* The most positions for which the architecture computes this model. */
int32_t nb_gguf_context_length(const nb_gguf_architecture *architecture,
                               const nb_model_config *config);
/* What the queries' norm must multiply the values that RoPE turns by, to give the config's scores.
 */
float nb_gguf_query_scale(const nb_gguf_architecture *architecture, const nb_model_config *config);
/* Adds the keys for the model's sizes and arithmetic. */
void nb_gguf_describe_model(nb_gguf_header *header, const nb_gguf_architecture *architecture,
                            const nb_model_config *config, int32_t vocab_size);
