/* The tokens that ask a model for an answer. */
#include "text/chat/state.h"
#include "text/tokenizer/slice.h"

static bool add_message(json_t *messages, const char *role, const char *content, const char *option,
                        nb_error *err)
{
    return json_array_append_new(messages, nb_message_new(role, content)) == 0 ||
           nb_fail(err, "%s is not UTF-8; convert it", option);
}

static bool encode_prompt(const nb_chat *chat, nb_tokens *tokens,
                          const nb_conversation *conversation, const char *system, nb_error *err)
{
    nb_renderer renderer = nb_chat_renderer_for(chat, conversation);
    nb_buffer text = {0};
    nb_slice told = nb_slice_trim(nb_slice_of_text(system ? system : ""));
    bool ok = nb_render(&renderer, &text, conversation->messages, true, err) &&
              (nb_slice_find(nb_slice_of_buffer(&text), told) ||
               nb_fail(err, "the chat template drops the system message; put it into --prompt")) &&
              nb_tokenizer_encode(chat->tokenizer, tokens, text.data, text.size, false, err);
    nb_buffer_free(&text);
    json_decref(renderer.variables);
    return ok;
}

bool nb_chat_encode_prompt(const nb_chat *chat, nb_tokens *tokens, nb_tokens *end_tokens,
                           const char *system, const char *prompt, nb_error *err)
{
    nb_conversation conversation = {.messages = json_array()};
    bool ok = nb_chat_check(chat, &conversation, err) &&
              (!system || add_message(conversation.messages, "system", system, "--system", err)) &&
              add_message(conversation.messages, "user", prompt, "--prompt", err) &&
              encode_prompt(chat, tokens, &conversation, system, err);
    if (ok) {
        const nb_template *template = nb_chat_template_for(chat, &conversation);
        nb_tokens_push_new(end_tokens, template->end_of_turn_id);
        nb_tokens_push_new(end_tokens, template->end_of_call_id);
    }
    nb_conversation_free(&conversation);
    return ok;
}
