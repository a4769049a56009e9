/* Joins a model's tokenizer to data files. */
#pragma once

#include "model/hub/source.h"
#include "text/batching/batcher.h"

/* How rows become examples. */
typedef struct {
    int32_t max_length;
    nb_list columns;
    bool skip_bad_rows;
    nb_train_on train_on;
    bool train_on_is_inherited; /* as in nb_labeller */
    nb_objective objective;     /* as the user asks for it */
    nb_chat_settings chat;
    int32_t grown_vocab_size; /* bounds the ids where new tokens take it beyond the config's */
    bool is_held_out;         /* these two as in nb_find_data_parts */
    json_t *pins;
} nb_data_settings;

/* Fetches the tokenizer's files if need be, and reads them, with any tokens that the job adds. */
nb_tokenizer *nb_load_tokenizer(nb_model_source *source, nb_error *err);

/* The same, and binds `chat` to it and to the model's templates. */
nb_tokenizer *nb_load_tokenizer_for_chat(nb_model_source *source, nb_chat *chat, nb_error *err);

/* `names` are those of --data. The tokenizer is loaded only if a row holds text. Without a config,
 * which may be NULL, ids are not checked against the model's vocabulary. */
nb_dataset *nb_load_examples(nb_model_source *source, const nb_model_config *config, nb_list names,
                             const nb_data_settings *settings, int thread_count, nb_error *err);
/* The same, and gives the caller the tokenizer, or NULL if none was loaded. */
nb_dataset *nb_load_examples_and_tokenizer(nb_tokenizer **tokenizer, nb_model_source *source,
                                           const nb_model_config *config, nb_list names,
                                           const nb_data_settings *settings, int thread_count,
                                           nb_error *err);

/* What a job on these examples trains by: NB_OBJECTIVE_SFT or NB_OBJECTIVE_DPO. */
nb_objective nb_objective_of(const nb_dataset *dataset);

/* What leaves the mathematics alone. Dropout gives each example's tokens masks of their own, so it
 * allows none. The config may be NULL. */
nb_sharing nb_sharing_of(const nb_model_config *config, double dropout);

/* Appends each token that ends a trained turn or text, once, by ascending id. */
void nb_list_end_tokens(nb_tokens *out, const nb_dataset *dataset, nb_model_source *source);
