/* All of a folder's chat templates, as an object from their names to their texts. */
#pragma once

#include "base/json.h"

#define NB_DEFAULT_TEMPLATE "default"

/* As in transformers, files beat tokenizer_config.json. The caller releases the object. */
json_t *nb_chat_templates_read(const char *folder, nb_error *err);
/* Puts them into the content of a tokenizer_config.json. */
void nb_chat_templates_set(json_t *settings, json_t *templates);
/* Makes them the folder's only ones, in both places where programs look. */
bool nb_chat_templates_write(const char *folder, json_t *templates, nb_error *err);
