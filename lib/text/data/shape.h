/* Recognizes what a record holds, whatever its keys and whatever file it came from. */
#pragma once

#include "text/data/record.h"

typedef enum {
    NB_SHAPE_TOKENS,
    NB_SHAPE_COMPLETION,
    NB_SHAPE_TEXT,
    /* The rest are chats. */
    NB_SHAPE_MESSAGES,
    NB_SHAPE_SHAREGPT,
    NB_SHAPE_CHAT_COMPLETION,
    NB_SHAPE_ALPACA,
    NB_SHAPE_QUESTION,
    NB_SHAPE_COUNT
} nb_row_shape;

static inline bool nb_shape_is_chat(nb_row_shape shape)
{
    return shape >= NB_SHAPE_MESSAGES;
}

/* For a person: "ShareGPT". */
const char *nb_shape_name(nb_row_shape shape);

enum { NB_CHOSEN, NB_REJECTED };

/* Borrows the record's values. Only its shape's fields are set. */
typedef struct {
    nb_row_shape shape;
    const json_t *input_ids, *labels; /* arrays; labels may be NULL */
    const json_t *text;               /* a string */
    /* Strings. In a chat either may be a list of messages, or a whole number. */
    const json_t *prompt, *completion;

    /* Of chats, and each may be NULL. Lists and objects may still be JSON in a string. */
    const json_t *messages;
    const char *messages_column;
    nb_name spare_answer;    /* an unread column that holds an answer which they lack, or empty */
    const json_t *system;    /* like a message's content */
    const json_t *context;   /* like the prompt, which it follows */
    const json_t *reasoning; /* a string */
    const json_t *history;   /* a list of [question, answer], or of messages */
    const json_t *tools;
    bool has_bare_tools; /* they may lack the {"type", "function"} around each */
    const json_t *variables;

    /* Of a preference pair, which has no completion. Each is a string, a message or a list of them.
     * They follow the messages or the prompt; without either, both start with the prompt. In
     * the shape of tokens, each should be an object with "input_ids" and "labels". */
    const json_t *answers[2];
    const char *answer_columns[2];
} nb_row;

/* A record of several shapes takes the first of: tokens, pair, completion, messages, question,
 * text. But a shape whose columns --columns names beats one that the record happens to have too. */
bool nb_row_recognize(nb_row *row, nb_data_record *record, nb_error *err);
