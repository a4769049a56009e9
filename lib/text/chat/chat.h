/* A model's chat template, with the variables that it is rendered with. Once it has been bound to a
 * model, any number of threads may use it. */
#pragma once

#include "base/json.h"
#include "base/list.h"
#include "text/tokenizer/encoding.h"

typedef struct nb_chat nb_chat;

typedef enum { NB_TRAIN_ON_ASSISTANT, NB_TRAIN_ON_ALL } nb_train_on;

typedef struct {
    const char *template_file; /* or NULL for the model's own */
    nb_list variables;         /* each NAME=VALUE */
    /* Or NULL. Stands for the file's content, or for a template that is in no file. */
    const nb_buffer *template_source;
} nb_chat_settings;

/* Reads any template file into `source`, which the settings then borrow. A job reads it just once,
 * since it may be a pipe, or be edited while the job runs. */
bool nb_chat_settings_load(nb_chat_settings *settings, nb_buffer *source, nb_error *err);

typedef enum {
    NB_USE_ORDINARY, /* trained if it is an answer */
    NB_USE_PROMPT,   /* only context, even as an answer, unless all is trained */
    NB_USE_LEFT_OUT, /* marked as never to be trained */
} nb_message_use;

/* A chat as a template expects it: each message has a "role" and a string as its "content". */
typedef struct {
    json_t *messages;
    json_t *tools;              /* or NULL */
    json_t *variables;          /* those of this chat alone, or NULL */
    nb_buffer uses;             /* a byte for each message: its nb_message_use */
    const json_t *ignored_keys; /* of messages, which --columns passes over: an object, or NULL */
} nb_conversation;

void nb_conversation_free(nb_conversation *conversation); /* accepts a zeroed struct */

/* Checks what the user gave, which needs no model. */
nb_chat *nb_chat_new(const nb_chat_settings *settings, nb_error *err);
void nb_chat_free(nb_chat *chat); /* accepts NULL */

/* Reads the templates and special tokens in a model's folder, and borrows its tokenizer. Data
 * without chats needs no template, so what is wrong with it is left for nb_chat_check to say. */
void nb_chat_bind(nb_chat *chat, const char *folder, const nb_tokenizer *tokenizer);

/* Whether the user or the model gave a template, usable or not. */
bool nb_chat_has_template(const nb_chat *chat);
/* The token that ends an answer, or -1. */
int32_t nb_chat_end_of_turn(const nb_chat *chat);
/* Fails if no chat like this one can be rendered, whatever its messages. */
bool nb_chat_check(const nb_chat *chat, const nb_conversation *conversation, nb_error *err);
/* The same for training, which may also need to know how a turn ends. */
bool nb_chat_check_for_training(const nb_chat *chat, const nb_conversation *conversation,
                                nb_train_on train_on, nb_error *err);

typedef struct {
    nb_train_on train_on;
    size_t max_length;           /* past it a long chat's turns are not looked for */
    const nb_tokens *end_tokens; /* all at which the model stops */
} nb_chat_rules;

/* Fills an empty `out` with one example or more, or leaves it so if nothing is to be trained.
 * Refuses a chat of which the template would lose anything but the reasoning of earlier turns. */
bool nb_chat_encode(const nb_chat *chat, nb_encoding *out, const nb_conversation *conversation,
                    const nb_chat_rules *rules, nb_error *err);

/* Appends the tokens that ask for an answer to `prompt`. `system` may be NULL. Adds to
 * `end_tokens` those with which the template ends an answer or a call. */
bool nb_chat_encode_prompt(const nb_chat *chat, nb_tokens *tokens, nb_tokens *end_tokens,
                           const char *system, const char *prompt, nb_error *err);

/* What is left untrained on purpose, in a row that is good. */
typedef enum {
    NB_REMARK_LOST_REASONING,
    NB_REMARK_EMPTY_ANSWER,
    NB_REMARK_OPENING_ANSWER,
    NB_REMARK_COUNT
} nb_remark;

/* Counts a row. */
void nb_chat_remark(const nb_chat *chat, nb_remark remark);
/* Warns of the rows counted since the last call, which came from `path`. */
void nb_chat_report(nb_chat *chat, const char *path);
