/* The steps from one chat to tokens: rendering its messages, finding its turns and tokenizing. */
#pragma once

#include "text/chat/state.h"
#include "text/chat/turns.h"

/* What stays the same while one chat is encoded. */
typedef struct {
    const nb_chat *chat;
    const nb_conversation *conversation;
    const nb_chat_rules *rules;
    const nb_template *template;
    nb_renderer renderer;
    json_t *messages; /* the conversation's, as the template takes them */
    int32_t end_of_call_id;
    const char *end_of_call;
} nb_encoder;

/* The chat's first messages, written as a finished chat. */
typedef struct {
    json_t *messages;
    size_t folded_count; /* the first ones that are no longer among them */
    size_t folded_into;  /* the message that took them in */
    nb_buffer text;
    nb_buffer turns; /* of nb_turn */
} nb_rendering;

/* Borrows all three. */
nb_encoder nb_encoder_for(const nb_chat *chat, const nb_conversation *conversation,
                          const nb_chat_rules *rules);
void nb_encoder_free(nb_encoder *e);
bool nb_encoder_is_answer(const nb_encoder *e, size_t index);
/* Refuses a role that the template does not know. */
bool nb_encoder_check_roles(const nb_encoder *e, nb_error *err);
/* A list that the caller owns. */
json_t *nb_encoder_first_messages(const nb_encoder *e, size_t count);

/* The caller frees the rendering even on failure. */
bool nb_encoder_render(nb_rendering *r, const nb_encoder *e, size_t message_count, nb_error *err);
void nb_rendering_free(nb_rendering *r);
/* Fills in its turns, as nb_find_turns does, and numbers them as the conversation's messages. */
bool nb_encoder_find_turns(nb_rendering *r, const nb_encoder *e, size_t first_message,
                           size_t turn_limit, nb_error *err);
nb_slice nb_rendering_turn_text(const nb_rendering *r, nb_turn turn);

/* marks[text.size] are set for the bytes that are trained. No token spans the byte `seam`, which
 * may be 0. */
bool nb_encoder_add_example(const nb_encoder *e, nb_encoding *out, nb_slice text,
                            const uint8_t *marks, size_t seam, nb_error *err);
