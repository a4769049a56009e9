/* What Gemma 3 and 4 share: a norm before and after each branch and on each head of q and k, GELU,
 * embeddings times sqrt(D), and two types of layer, each with its own RoPE. */
#pragma once

#include "model/families/layers.h"

/* The types of layer, which also index the config's ropes. */
enum { NB_GEMMA_FULL, NB_GEMMA_SLIDING, NB_GEMMA_TYPE_COUNT };

typedef struct {
    nb_layer_design designs[NB_GEMMA_TYPE_COUNT];
    int type_of[NB_MAX_LAYERS];
} nb_gemma_layers;

/* Makes both designs from Llama's, and sets the config's embedding scale and cap. Without
 * layer_types, the last of every `period` layers is full. */
bool nb_read_gemma(nb_gemma_layers *layers, nb_model_config *config, nb_layer_design layer,
                   int32_t period, const json_t *root, nb_error *err);
/* Sets the config's ropes from `settings`, which has a member for each type. */
bool nb_read_gemma_ropes(nb_model_config *config, const nb_gemma_layers *layers,
                         const json_t *settings, const json_t *root, nb_error *err);

const char *nb_gemma_type_name(int type); /* "full_attention" */
