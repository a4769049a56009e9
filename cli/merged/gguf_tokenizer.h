/* A tokenizer.json as the keys from which llama.cpp builds its own tokenizer. That has a fixed set
 * of pipelines, so one that is not among them is refused. */
#pragma once

#include "model/gguf/gguf.h"
#include "text/tokenizer/tokenizer.h"

/* Borrows everything. */
typedef struct {
    const nb_tokenizer *tokenizer; /* of the model's folder */
    const json_t *names;           /* the texts of bos_token and its kin */
    const nb_tokens *end_tokens;   /* the eos_token first, and then the end of a turn */
    bool is_chat;                  /* else the model continues plain text */
    const char *prompt;            /* any chat as the template renders it, or NULL */
} nb_gguf_tokenizer;

/* Sets `start_token` to the one that llama.cpp puts before every prompt by itself, or to -1. */
bool nb_gguf_add_tokenizer(nb_gguf_header *header, int32_t *start_token, const nb_gguf_model *model,
                           const nb_gguf_tokenizer *given, nb_error *err);
