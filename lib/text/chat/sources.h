/* Where templates and their variables come from: a model's folder, and the user. */
#pragma once

#include "base/list.h"
#include "text/jinja/jinja.h"

enum { NB_MAX_TEMPLATE_BYTES = 1 << 20 };

/* `source` is a file's content, which errors call `origin`. */
nb_jinja *nb_template_parse(const nb_buffer *source, const char *origin, nb_error *err);

/* A model's template of this name, such as "default" or "tool_use". Files beat the "chat_template"
 * of tokenizer_config.json, as in transformers. Last comes chat_template.json, where older
 * multimodal models keep their processor's. Leaves `jinja` NULL if there is none. */
bool nb_template_read_from_model(nb_jinja **jinja, const char *folder, const char *name,
                                 nb_error *err);

/* Adds bos_token, eos_token and their kin, if the model names them and `variables` lacks them. */
bool nb_variables_add_special_tokens(json_t *variables, const char *folder, nb_error *err);
/* Adds those of a list of NAME=VALUE. A value is JSON, one of the words for true, false and none,
 * or else a string. */
bool nb_variables_parse(json_t *variables, nb_list list, nb_error *err);

/* To and from NAME=VALUE,NAME=VALUE, as a flag and a training record spell that list. The text is
 * the caller's to free, and NULL for an empty list. */
char *nb_variables_join(nb_list list);
void nb_variables_split(nb_list *list, const char *text);
