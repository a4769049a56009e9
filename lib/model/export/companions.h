/* The files of a model's folder besides its weights. */
#pragma once

#include "base/json.h"
#include "model/hub/source.h"

#define NB_TOKENIZER_FILE "tokenizer.json"
#define NB_TOKENIZER_CONFIG_FILE "tokenizer_config.json"

/* The content of those two files, for an adapter that adds tokens. A zeroed struct is none. */
typedef struct {
    nb_buffer tokenizer, config;
} nb_tokenizer_texts;

/* Does nothing if there is none. */
bool nb_tokenizer_texts_write(const char *folder, const nb_tokenizer_texts *texts, nb_error *err);
/* The name of a file that writing them would replace with other bytes, or NULL. */
const char *nb_tokenizer_texts_obstacle(const char *folder, const nb_tokenizer_texts *texts);
void nb_tokenizer_texts_free(nb_tokenizer_texts *texts);

bool nb_has_tokenizer(const char *folder);

/* Fetches the tokenizer's files, the chat templates, generation_config.json, the licence and a
 * multimodal model's processor files. Copies those that it has into the folder, byte for byte. */
bool nb_copy_companions(nb_model_source *source, bool is_multimodal, const char *folder,
                        nb_error *err);
/* Puts whichever of a tokenizer's files another folder has in place of this one's. */
bool nb_replace_tokenizer(const char *folder, const char *from_folder, nb_error *err);

/* Reads config.json, or a file like it, to change it. An absent one is an empty object. */
json_t *nb_read_settings_file(const char *folder, const char *name, nb_error *err);
/* Writes one, with its numbers as a person would write them. */
bool nb_write_settings_file(const char *folder, const char *name, const json_t *value,
                            nb_error *err);
