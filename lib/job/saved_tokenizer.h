/* A tokenizer's files, such that transformers tokenizes as the job did and has its new tokens. */
#pragma once

#include "model/export/companions.h"

/* In place, for a merged model. A file that is right keeps its bytes. */
bool nb_rewrite_tokenizer(const char *folder, nb_list added, const json_t *config_json,
                          nb_error *err);

/* For an adapter: the source's tokenizer with its added tokens. `template` takes the place of the
 * model's chat templates, unless it is NULL. Whatever the result, the caller frees the texts. */
bool nb_save_tokenizer(nb_tokenizer_texts *texts, const nb_model_source *source,
                       const char *template, const json_t *config_json, nb_error *err);
