/* What the files beside tokenizer.json say about tokens, as transformers reads them:
 * tokenizer_config.json, and for a config without "added_tokens_decoder" also the older
 * special_tokens_map.json and added_tokens.json. */
#pragma once

#include "base/json.h"

/* Each token is an object like the "added_tokens" of tokenizer.json, but its id does not count. */
typedef struct {
    json_t *overriding;   /* a list; their flags beat those of tokenizer.json */
    json_t *further;      /* a list, to be added in this order unless they are there already */
    json_t *names;        /* the text of bos_token, eos_token and their kin */
    json_t *from_map;     /* the settings that the older map has decided, with tokens as texts */
    json_t *word_pattern; /* the "pretokenize_regex", or NULL */
    bool splits_special_tokens;
} nb_token_files;

/* The caller frees the result even on failure. */
bool nb_token_files_read(nb_token_files *files, const char *folder, nb_error *err);
void nb_token_files_free(nb_token_files *files);

/* Puts the `word_pattern` into the content of tokenizer.json, and says whether that changed it.
 * Qwen3.5's config names Qwen2's class, so a copy that this class saved has Qwen2's pattern in the
 * file. The config still has the model's own, which transformers gives that model too. */
bool nb_token_files_restore_pattern(const nb_token_files *files, json_t *tokenizer);

/* One of a folder's files of settings. An absent one is an empty object. */
json_t *nb_token_file_read(const char *folder, const char *file_name, nb_error *err);
