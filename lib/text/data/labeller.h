/* The rules by which rows are labelled, and the labelling of one example. */
#pragma once

#include "text/chat/chat.h"
#include "text/data/row.h"
#include "text/tokenizer/tokenizer.h"

/* What becomes of a preference pair: with NB_OBJECTIVE_SFT its chosen answer alone, and otherwise
 * two examples. With NB_OBJECTIVE_DPO any other row is bad. */
typedef enum { NB_OBJECTIVE_AUTO, NB_OBJECTIVE_SFT, NB_OBJECTIVE_DPO } nb_objective;
#define NB_OBJECTIVE_NAMES "auto|sft|dpo"

typedef struct {
    const nb_tokenizer *tokenizer; /* may be NULL for a row that needs none */
    int32_t end_token;             /* or -1, and then rows of text are refused */
    nb_tokens end_tokens;          /* that one, and all others at which the model stops */
    json_t *ignored_keys;          /* as in nb_conversation */
    int32_t vocab_size;            /* bounds the ids; 0 if unknown */
    const nb_chat *chat;           /* or NULL, and then chats are refused */
    nb_train_on train_on;
    bool train_on_is_inherited; /* nobody asked for it, so pairs may pass over it */
    nb_objective objective;
    int32_t max_length; /* past it a long chat's turns are not looked for; 0 for no limit */
} nb_labeller;

/* A zeroed struct is empty. */
typedef struct {
    nb_encoding encoding; /* no example's first token is a target, as nothing predicts it */
    nb_row_shape shape;
    bool has_preference;
    bool is_pair;         /* it has two examples, which differ and have targets within max_length */
    bool job_is_at_fault; /* it failed through no fault of the row, so skipping it is no remedy */
} nb_labelled;

/* Sets the tokenizer, which may be NULL, and the end tokens, which the caller frees. Any chat must
 * have been bound to it. */
void nb_labeller_take_tokenizer(nb_labeller *labeller, const nb_tokenizer *tokenizer,
                                const nb_tokens *model_ends);
/* SIZE_MAX for none. */
size_t nb_labeller_length_limit(const nb_labeller *labeller);

/* Each fills an empty `out`. `labels` may be NULL. */
bool nb_label_tokens(nb_encoding *out, const json_t *ids, const json_t *labels, nb_error *err);
bool nb_label_plain(const nb_labeller *labeller, nb_encoding *out, nb_slice prompt,
                    nb_slice completion, bool is_text, nb_error *err);
bool nb_label_conversation(const nb_labeller *labeller, nb_labelled *out,
                           const nb_conversation *conversation, nb_error *err);
