/* Where a model's files are: in a folder, or on the Hugging Face hub behind the standard cache.
 * Files are downloaded only when asked for, all from one commit. */
#pragma once

#include "base/buffer.h"
#include "base/list.h"
#include "model/config/config.h"

#define NB_TEMPLATE_FILE "chat_template.jinja"
#define NB_OLD_TEMPLATE_FILE "chat_template.json"
#define NB_NAMED_TEMPLATES_FOLDER "additional_chat_templates"

typedef struct nb_model_source nb_model_source;

/* `model` is a folder or a hub name such as "Qwen/Qwen3-8B". A folder wins. */
nb_model_source *nb_model_source_open(const char *model, nb_error *err);
/* The same, but unless `commit` is NULL a hub model is pinned to it, and the hub is asked only for
 * what the cache lacks. A folder ignores it. */
nb_model_source *nb_model_source_open_at(const char *model, const char *commit, nb_error *err);
void nb_model_source_free(nb_model_source *source); /* accepts NULL */

/* The hub commit that the files come from, or NULL for a folder. Borrowed. */
const char *nb_model_source_commit(const nb_model_source *source);
/* The folder that holds the files fetched so far. Borrowed. */
const char *nb_model_source_folder(const nb_model_source *source);
/* Where the tokenizer's files and the chat templates are: there too, unless an adapter has its own.
 */
const char *nb_model_source_tokenizer_folder(const nb_model_source *source);
void nb_model_source_set_tokenizer_folder(nb_model_source *source, const char *folder);
/* The special tokens that a job adds to that tokenizer. It keeps copies, which the list borrows. */
nb_list nb_model_source_added_tokens(const nb_model_source *source);
void nb_model_source_add_tokens(nb_model_source *source, nb_list tokens);

/* Reads and parses config.json. `json`, unless NULL, receives its text. The end tokens include
 * those of generation_config.json. */
bool nb_model_source_config(nb_model_source *source, nb_model_config *config, nb_buffer *json,
                            nb_error *err);
/* Brings those of these files that the model has, and all its named chat templates. Unlike the
 * others here, it fails if the hub is out of reach and the cache cannot tell whether one exists. */
bool nb_model_source_fetch_companions(nb_model_source *source, const char *const *files,
                                      size_t file_count, nb_error *err);
/* Brings whichever of tokenizer.json and its companions the model has into the folder. */
bool nb_model_source_fetch_tokenizer(nb_model_source *source, nb_error *err);
/* Brings the safetensors files into the folder, once it has checked that the disk has room. */
bool nb_model_source_fetch_weights(nb_model_source *source, nb_error *err);
