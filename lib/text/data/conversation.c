#include "text/data/conversation.h"

#include "text/chat/json_fields.h"
#include "text/chat/messages.h"
#include "text/chat/template.h"
#include "text/chat/tools.h"

/* A string or a whole number, as a string that the caller owns. */
static json_t *words(const json_t *value)
{
    if (json_is_integer(value))
        return json_sprintf("%" JSON_INTEGER_FORMAT, json_integer_value(value));
    return json_stringn_nocheck(json_string_value(value), json_string_length(value));
}

static json_t *question_of(const nb_row *row)
{
    json_t *question = words(row->prompt);
    if (!row->context)
        return question;
    json_t *context = words(row->context);
    json_t *both = json_pack("s%++%", json_string_value(question), json_string_length(question),
                             json_string_length(question) > 0 ? "\n\n" : "",
                             json_string_value(context), json_string_length(context));
    json_decref(question);
    json_decref(context);
    return both;
}

static bool add_history(nb_conversation *conversation, const json_t *history, nb_error *err)
{
    json_t *pairs = nb_json_unquote(history, JSON_ARRAY, "history", err);
    bool are_messages = json_is_object(json_array_get(pairs, 0));
    bool ok = pairs && (!are_messages || nb_conversation_add_list(conversation, pairs, "history",
                                                                  NB_USE_ORDINARY, err));
    for (size_t i = 0; ok && !are_messages && i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i);
        const json_t *question = json_array_get(pair, 0), *answer = json_array_get(pair, 1);
        ok = (json_array_size(pair) == 2 && json_is_string(question) && json_is_string(answer)) ||
             nb_fail(err, "\"history\"[%zu] is not two strings; make it [question, answer]", i);
        if (ok) {
            nb_conversation_add(conversation, "user", words(question));
            nb_conversation_add(conversation, "assistant", words(answer));
        }
    }
    json_decref(pairs);
    return ok;
}

/* Beside a chat that has its last answer, such a column is only a reference. */
static bool check_is_answered(const nb_conversation *conversation, const nb_row *row, nb_error *err)
{
    const json_t *messages = conversation->messages;
    int size = (int)row->spare_answer.size;
    return size == 0 ||
           nb_message_has_role(json_array_get(messages, json_array_size(messages) - 1),
                               "assistant") ||
           nb_fail(err,
                   "\"%.*s\" would be lost, as it is not among \"%s\"; make it their last, or pass "
                   "over it with --columns ignore=%.*s",
                   size, row->spare_answer.text, row->messages_column, size,
                   row->spare_answer.text);
}

/* Starts the conversation with all that comes before a completion, or a pair's answers. */
static bool begin(nb_conversation *conversation, const nb_row *row, const json_t *ignored_keys,
                  nb_error *err)
{
    *conversation = (nb_conversation){.messages = json_array(), .ignored_keys = ignored_keys};
    if (row->tools &&
        !nb_conversation_set_tools(conversation, row->tools, row->has_bare_tools, err))
        return false;
    if (row->messages)
        return nb_conversation_add_list(conversation, row->messages, row->messages_column,
                                        NB_USE_ORDINARY, err);
    if (row->history && !add_history(conversation, row->history, err))
        return false;
    if (json_is_array(row->prompt))
        return nb_conversation_add_list(conversation, row->prompt, "prompt", NB_USE_PROMPT, err);
    if (row->prompt)
        nb_conversation_add(conversation, "user", question_of(row));
    return true;
}

static bool add_completion(nb_conversation *conversation, const nb_row *row, nb_error *err)
{
    if (row->messages)
        return check_is_answered(conversation, row, err);
    if (json_is_array(row->completion))
        return nb_conversation_add_list(conversation, row->completion, "completion",
                                        NB_USE_ORDINARY, err);
    json_t *answer = nb_conversation_add(conversation, "assistant", words(row->completion));
    nb_slice reasoning = nb_slice_trim(nb_slice_of_json(row->reasoning));
    /* The answer may hold it already. */
    if (!nb_slice_find(nb_slice_of_json(row->completion), reasoning))
        json_object_set_new(answer, "reasoning_content", words(row->reasoning));
    return true;
}

static bool finish(nb_conversation *conversation, const nb_row *row, nb_error *err)
{
    if (row->system && !nb_conversation_add_system(conversation, row->system, err))
        return false;
    if (row->variables)
        conversation->variables =
            nb_json_unquote(row->variables, JSON_OBJECT, "chat_template_kwargs", err);
    return !row->variables || conversation->variables;
}

bool nb_conversation_of_row(nb_conversation *conversation, const nb_row *row,
                            const json_t *ignored_keys, nb_error *err)
{
    return begin(conversation, row, ignored_keys, err) && add_completion(conversation, row, err) &&
           finish(conversation, row, err);
}

/* -- Preference pairs -- */

static bool add_answer(nb_conversation *conversation, const json_t *answer, const char *column,
                       nb_error *err)
{
    if (json_is_string(answer)) {
        nb_conversation_add(conversation, "assistant", words(answer));
        return true;
    }
    json_t *list = nb_json_unquote_list(answer, column, err);
    bool ok = list && nb_conversation_add_list(conversation, list, column, NB_USE_ORDINARY, err);
    json_decref(list);
    return ok;
}

/* Each is left at least its last message. */
static size_t count_shared_messages(const json_t *a, const json_t *b)
{
    size_t count = 0, most = NB_MIN(json_array_size(a), json_array_size(b)) - 1;
    while (count < most && json_equal(json_array_get(a, count), json_array_get(b, count)))
        count++;
    return count;
}

static bool mark_prompt(nb_conversation *conversation, size_t prompt_count, const char *column,
                        nb_error *err)
{
    const json_t *messages = conversation->messages;
    uint8_t *uses = (uint8_t *)conversation->uses.data;
    if (!nb_message_has_role(json_array_get(messages, prompt_count), "assistant"))
        return nb_fail(err,
                       "\"%s\" does not go on from the pair's prompt with an answer; give both "
                       "the same prompt, and then a message of the assistant",
                       column);
    if (nb_message_has_role(json_array_get(messages, prompt_count - 1), "assistant"))
        return nb_fail(err,
                       "the prompt of \"%s\" ends with an answer already; end it with a message "
                       "of the user or a tool",
                       column);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (i < prompt_count && uses[i] == NB_USE_ORDINARY)
            uses[i] = NB_USE_PROMPT;
        if (i >= prompt_count && uses[i] == NB_USE_LEFT_OUT)
            return nb_fail(err,
                           "\"%s\" has a message that is marked as not to be learned, but an "
                           "answer of a pair counts whole; remove the mark",
                           column);
    }
    return true;
}

bool nb_conversations_of_pair(nb_conversation conversations[2], const nb_row *row,
                              const json_t *ignored_keys, nb_error *err)
{
    conversations[NB_REJECTED] = (nb_conversation){0};
    size_t prompt_count = 0;
    for (int i = NB_CHOSEN; i <= NB_REJECTED; i++) {
        if (!begin(&conversations[i], row, ignored_keys, err))
            return false;
        prompt_count = json_array_size(conversations[i].messages);
        if (!add_answer(&conversations[i], row->answers[i], row->answer_columns[i], err))
            return false;
    }
    if (prompt_count == 0)
        prompt_count = count_shared_messages(conversations[NB_CHOSEN].messages,
                                             conversations[NB_REJECTED].messages);
    for (int i = NB_CHOSEN; i <= NB_REJECTED; i++)
        if (!mark_prompt(&conversations[i], prompt_count, row->answer_columns[i], err) ||
            !finish(&conversations[i], row, err))
            return false;
    return true;
}
