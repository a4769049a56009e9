/* Data files as tokenized, labelled examples in file order. */
#pragma once

#include "base/list.h"
#include "text/data/labels.h"
#include "text/data/reader.h"

typedef struct nb_dataset nb_dataset;

/* A view into the data set. It has at least one target, and position 0 is never one. A chat
 * may give several in a row. In a data set of pairs, each even one has a chosen answer, and the
 * next the rejected one. */
typedef struct {
    const char *path;
    int64_t row; /* its place among the rows of all files, from 0; bad and dropped rows count too */
    int64_t line; /* from 1, for messages */
    nb_row_shape shape;
    int32_t length;
    int32_t target_count;
    const int32_t *tokens;    /* [length] */
    const uint8_t *is_target; /* [length] */
} nb_example;

/* Gives the model's tokenizer, which the caller keeps owning. Called at most once, from the loading
 * thread, and only if a row holds text: rows of input_ids need no tokenizer. */
typedef const nb_tokenizer *nb_tokenizer_provider(void *context, nb_error *err);

typedef struct {
    nb_list paths;
    const nb_row_range *ranges; /* [paths.count], or NULL for every row */
    nb_list columns;            /* each OURS=THEIRS */
    bool skip_bad_rows;
    const nb_chat *chat; /* or NULL; read only once the tokenizer has been provided */
    nb_train_on train_on;
    bool train_on_is_inherited; /* as in nb_labeller */
    nb_objective objective;
    nb_tokenizer_provider *tokenizer;
    void *tokenizer_context;
    int32_t vocab_size;   /* the embedding's rows, which bound the ids; 0 if unknown */
    nb_tokens end_tokens; /* the model's, borrowed; the first serves a tokenizer that names none */
    int32_t max_length;
    int thread_count;
} nb_dataset_options;

typedef struct {
    int64_t row_count;
    int64_t example_count;    /* at least 1 */
    int64_t pair_count;       /* 0, or half the examples */
    int64_t preference_count; /* rows with a chosen answer, whether trained as pairs or not */
    int64_t chat_count;       /* the examples that went through the chat template */
    int64_t cut_count;        /* rows cut to max_length */
    int64_t dropped_count;    /* rows left without a target */
    int64_t skipped_count;    /* bad rows */
    int64_t shape_counts[NB_SHAPE_COUNT]; /* of the examples */
    int64_t token_count;
    int64_t target_count;
    int32_t longest_example;
} nb_dataset_counts;

/* Refuses bad rows by file, line and field: the first in `err`, and all of them in the log. Refuses
 * a file that leaves no example. Logs a line of counts for each file, and a warning if rows were
 * cut, dropped or skipped. */
nb_dataset *nb_dataset_load(const nb_dataset_options *options, nb_error *err);
/* Refuses a name in `list`, the columns that both were loaded with, that no row of either has: what
 * it was meant for would go unread. `other` may be NULL. */
bool nb_dataset_check_columns(const nb_dataset *dataset, const nb_dataset *other, nb_list list,
                              nb_error *err);
/* Moves a random share of the rows, at least one, to a new data set that the caller owns. Which
 * ones depends only on their count, the fraction and the seed, and both sets keep the file order.
 * Refuses to leave none. After a failure, `dataset` can only be freed. */
nb_dataset *nb_dataset_hold_out(nb_dataset *dataset, double fraction, uint64_t seed, nb_error *err);
void nb_dataset_free(nb_dataset *dataset); /* accepts NULL */

nb_dataset_counts nb_dataset_count(const nb_dataset *dataset);
/* The tokens that end its trained turns and texts; rows of ids tell of none. Borrowed. */
const nb_tokens *nb_dataset_end_tokens(const nb_dataset *dataset);
/* The examples that always stay together: 2 in a data set of pairs, and otherwise 1. */
int32_t nb_dataset_group_size(const nb_dataset *dataset);
nb_example nb_dataset_example(const nb_dataset *dataset, int64_t index);
