/* One chat template, and what rendering a few short chats reveals about it. */
#pragma once

#include "text/jinja/jinja.h"
#include "text/tokenizer/tokenizer.h"

/* What a template writes around an answer's reasoning, with any whitespace. */
typedef struct {
    char opens[32], closes[32];
} nb_reasoning_tags;

/* A zeroed struct is no template. */
typedef struct {
    nb_jinja *jinja;
    const char *end_of_turn; /* the tokenizer's text of that token; NULL if turns end in none */
    int32_t end_of_turn_id;
    /* Without one: what only looks like a token in a chat, as "<|user|>,<|end|>"; or empty. */
    char unknown_markers[256];
    int32_t end_of_call_id;       /* of a turn with a tool call; mostly the same */
    int32_t start_id;             /* the special token with which a chat starts, or -1 */
    bool writes_reasoning;        /* that of a chat's last answer, given under its own key */
    bool takes_reasoning_as_part; /* of the content, and in no other way, as Ministral's does */
    /* It drops a call's reasoning from a finished chat that has no later question, though the
     * prompt for the next answer has it, as gpt-oss's does. */
    bool hides_reasoning_of_calls;
    bool doubles_think_tags;    /* it writes its own before those of a content, as Qwen3.8's does */
    nb_reasoning_tags own_tags; /* empty if they are <think> and </think>, or unknown */
    /* It puts the system message into the last message, and loses it unless that is the user's. */
    bool folds_system;
    bool needs_short_ids; /* it takes a tool call only with an id of nine characters, as Mistral's
                             do */
} nb_template;

/* All that a template sees besides the messages. */
typedef struct {
    const nb_jinja *jinja;
    json_t *variables; /* rendering sets some, so each thread needs its own object */
    bool takes_reasoning_as_part;
} nb_renderer;

/* Replaces the content of `text` by what transformers renders. If the template fails on messages
 * that lack a content, it gets them again with an empty one. */
bool nb_render(const nb_renderer *renderer, nb_buffer *text, json_t *messages,
               bool add_generation_prompt, nb_error *err);

/* Fills in all but `jinja`. `with_tools` is for a template that is only used with tools. */
void nb_template_probe(nb_template *template, json_t *variables, const nb_tokenizer *tokenizer,
                       bool with_tools);

/* For a chat with variables of its own, on which that token may depend. */
int32_t nb_template_find_end_of_call(const nb_template *template, const nb_renderer *renderer,
                                     const nb_tokenizer *tokenizer);
/* One of the usual four, or one that the template names. */
bool nb_template_knows_role(const nb_template *template, const char *role);

/* A message that the caller owns, or NULL if the content is not UTF-8. */
json_t *nb_message_new(const char *role, const char *content);
bool nb_message_has_role(const json_t *message, const char *role);
