/* Makes a GGUF file render, tokenize and stop in llama.cpp and Ollama as its adapter did in
 * training. */
#pragma once

#include "model/gguf/gguf.h"

/* The `describe_text` of nb_gguf_options, for an nb_merged_text. */
bool nb_describe_gguf_text(void *merged_text, const nb_gguf_model *model, nb_gguf_header *header,
                           nb_buffer *modelfile, nb_error *err);
