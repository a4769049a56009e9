/* What a chat template needs of its tokenizer. The same weights may have another beside them, which
 * would spell out the template's tokens or swap them. */
#pragma once

#include "base/json.h"
#include "base/list.h"

/* An object, which the caller releases. It has the id of each added token that the template writes,
 * and the text of each variable like eos_token that it reads and `variables` leaves
 * alone. The tokenizer is the folder's, with `more` tokens. */
json_t *nb_template_tokens(const char *folder, nb_list more, const char *template,
                           nb_list variables, nb_error *err);

/* Refuses a model's folder whose tokenizer does not give the `expected` ones. */
bool nb_check_template_tokens(json_t *expected, const char *folder, nb_list more,
                              const char *template, nb_error *err);
