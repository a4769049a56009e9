/* What a record holds, and how the columns that several shapes share are read. */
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

/* The columns of one question and its answer, in the order in which they are tried. */
typedef struct {
    nb_row_shape shape;
    const char *question, *answer;
} nb_question_columns;

enum { NB_EXCHANGE_COUNT = 6, NB_CHAT_COLUMN_COUNT = 3 };
extern const nb_question_columns nb_exchanges[NB_EXCHANGE_COUNT];
extern const char *const nb_chat_columns[NB_CHAT_COLUMN_COUNT];

bool nb_is_message_list(const json_t *value);

/* Sets the value even if it is refused for its type. */
bool nb_column_get(const json_t **value, nb_data_record *record, const char *name, json_type type,
                   nb_error *err);
/* Leaves a value that is already set, so that the first of several names counts. */
bool nb_column_get_optional(const json_t **value, nb_data_record *record, const char *name,
                            nb_error *err);
/* A string or a whole number, as the answers of arithmetic often are. */
bool nb_column_get_words(const json_t **value, nb_data_record *record, const char *name,
                         nb_error *err);
/* A string or a list of messages. */
bool nb_column_get_side(const json_t **value, nb_data_record *record, const char *name,
                        nb_error *err);

/* What any chat may have beside its messages. */
bool nb_row_read_setting(nb_row *row, nb_data_record *record, nb_error *err);
/* `name` is one of nb_chat_columns. */
bool nb_row_read_messages(nb_row *row, nb_data_record *record, const char *name, nb_error *err);
/* What a question may have beside it. */
bool nb_row_read_background(nb_row *row, nb_data_record *record, nb_error *err);

/* Refuses tokens that are padded at the start or packed, going by their "attention_mask",
 * "position_ids" and "seq_lengths". Each may be NULL. */
bool nb_check_token_layout(const json_t *mask, const json_t *positions, const json_t *lengths,
                           nb_error *err);
