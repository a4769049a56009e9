/* Writes a merged model as one GGUF file, for llama.cpp and Ollama, with the guarantees of
 * export.h. */
#pragma once

#include "model/export/export.h"
#include "model/gguf/header.h"

#define NB_GGUF_FILE "model.gguf"
#define NB_MODELFILE "Modelfile"

/* The merged model, all but its weights. */
typedef struct {
    const char *folder; /* has the files that a merge for transformers would leave */
    const json_t *config_json;
    int32_t vocab_size, context_length;
} nb_gguf_model;

typedef struct {
    nb_rounding rounding; /* of the matrices */
    /* Adds the keys for the tokenizer and the chat. Fills `modelfile`, or leaves it empty for no
     * such file. It gets the context of nb_merge_options, and runs before any weight is fetched. */
    bool (*describe_text)(void *context, const nb_gguf_model *model, nb_gguf_header *header,
                          nb_buffer *modelfile, nb_error *err);
} nb_gguf_options;

/* Of a multimodal model, only the text model is written. */
bool nb_export_gguf(const nb_export_options *options, const nb_merge_options *merge,
                    const nb_gguf_options *gguf, nb_error *err);
