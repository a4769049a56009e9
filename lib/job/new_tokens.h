/* --add-tokens and --train-tokens: from their texts to ids. */
#pragma once

#include "job/settings.h"

/* The id that an item of --train-tokens means, or -1 with err set. Digits alone are an id, and need
 * no tokenizer. */
int32_t nb_token_of_item(const char *item, const nb_tokenizer *tokenizer, nb_error *err);

/* Gives the source's tokenizer the settings' new tokens, and raises their bound on ids. Returns the
 * id of each by its text, in an object that the caller releases. */
json_t *nb_add_tokens(nb_job_settings *settings, nb_model_source *source, nb_error *err);
/* The lowest id in such an object, which may be NULL; or INT32_MAX. */
int32_t nb_first_added_token(json_t *added);

/* After that: the ids of both options, ascending. */
bool nb_find_tokens_to_train(nb_trained_tokens *tokens, const nb_job_settings *settings,
                             nb_model_source *source, const nb_model_config *config, nb_error *err);

/* Adds to `list` the tokens that the tokenizer in `folder` has after all of the source's.
 * Refuses one whose added tokens are not what adding those texts to the source's would make. */
bool nb_list_tokens_beyond(nb_list *list, const char *folder, nb_model_source *source,
                           nb_error *err);
