#include "cli/generate/dialogue.h"

#include <signal.h>
#include <stdlib.h>

#include "base/log.h"
#include "cli/process/signals.h"
#include "text/chat/messages.h"

#define INVITATION "> "

enum { USUAL_CHAT_TOKENS = 2048 };

/* For the thread that handles signals. NULL outside the chat. */
static nb_answerer *_Atomic present_answerer;
static _Atomic bool is_answering;

static bool on_signal(int number)
{
    nb_answerer *answerer = present_answerer;
    if (number != SIGINT || !answerer)
        return false;
    if (is_answering)
        nb_answerer_interrupt(answerer);
    else /* the terminal has dropped what was typed */
        fputs("\n(Ctrl-D ends the chat)\n" INVITATION, stderr);
    return true;
}

void nb_dialogue_take_signals(void)
{
    nb_handle_signals(on_signal);
}

/* Adds the answer to the history, without its reasoning, as templates want earlier turns. */
static bool answer(nb_answerer *answerer, const nb_chat *chat, nb_conversation *history,
                   int64_t turn, nb_error *err)
{
    nb_reply reply = {.id = turn};
    is_answering = true;
    bool ok = nb_chat_ask(chat, &reply.question, history, &answerer->rules.end_tokens, err) &&
              nb_answerer_check(answerer, &reply.question.prompt, err) &&
              nb_answerer_print(answerer, &reply, err);
    is_answering = false;
    nb_buffer text = {0};
    nb_reply_text(&text, &reply, &answerer->rules);
    nb_slice said = nb_chat_reply(chat, nb_slice_of_buffer(&text));
    nb_conversation_add(history, "assistant", json_stringn(said.text, said.size));
    nb_buffer_free(&text);
    nb_reply_free(&reply);
    return ok;
}

bool nb_dialogue_run(nb_answerer *answerer, const nb_chat *chat, const json_t *system,
                     nb_error *err)
{
    nb_conversation history = {.messages = json_array()};
    char *line = NULL;
    size_t capacity = 0;
    bool ok = !system || nb_conversation_add_system(&history, system, err);
    answerer->least_text_length = USUAL_CHAT_TOKENS;
    present_answerer = answerer;
    nb_log("Ctrl-C ends an answer, and Ctrl-D the chat");
    for (int64_t turn = 0; ok;) {
        nb_log_flush();
        fputs(INVITATION, stderr);
        ssize_t size = getline(&line, &capacity, stdin);
        if (size < 0) {
            fputc('\n', stderr);
            break;
        }
        json_t *words = json_stringn(line, (size_t)size - (line[size - 1] == '\n'));
        if (!words) {
            nb_warn("the line is not UTF-8, and is left out; set the terminal to UTF-8");
        } else if (nb_slice_trim(nb_slice_of_json(words)).size > 0) {
            nb_conversation_add(&history, "user", json_incref(words));
            ok = answer(answerer, chat, &history, turn++, err);
        }
        json_decref(words);
    }
    present_answerer = NULL;
    free(line);
    nb_conversation_free(&history);
    return ok;
}
