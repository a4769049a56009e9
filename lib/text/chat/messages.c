#include "text/chat/messages.h"

#include <string.h>
#include <strings.h>

#include "text/chat/content.h"
#include "text/chat/json_fields.h"
#include "text/chat/keys.h"
#include "text/chat/marks.h"
#include "text/chat/template.h"
#include "text/chat/tools.h"

/* ShareGPT's role for a message whose content is a tool call. */
#define CALLER "function_call"

typedef struct {
    const char *written, *meant;
} synonym;

static const synonym keys[] = {
    {"role", "role"},
    {"from", "role"},
    {"content", "content"},
    {"value", "content"},
    {"name", "name"},
    {"tool_calls", "tool_calls"},
    {"function_call", "tool_calls"},
    {"tool_call_id", "tool_call_id"},
    {NB_OWN_RESULTS, NB_OWN_RESULTS},
    {"reasoning_content", "reasoning_content"},
};

static const synonym roles[] = {
    {"system", "system"},       {"developer", "system"},
    {"user", "user"},           {"human", "user"},
    {"assistant", "assistant"}, {"gpt", "assistant"},
    {"chatgpt", "assistant"},   {"model", "assistant"},
    {"bot", "assistant"},       {"ai", "assistant"},
    {"tool", "tool"},           {"observation", "tool"},
    {"function", "tool"},       {"function_response", "tool"},
    {"ipython", "tool"},        {"tool_response", "tool"},
    {"tool_result", "tool"},    {"tool_results", "tool"},
    {"prompter", "user"},       {CALLER, CALLER},
    {"tool_call", CALLER},      {"tool_calls", CALLER},
};

static const char *meaning(const synonym *table, size_t count, const char *word)
{
    for (size_t i = 0; i < count; i++)
        if (strcasecmp(word, table[i].written) == 0)
            return table[i].meant;
    return NULL;
}

/* A column that is passed over may share its name with these. */
static bool is_essential(const char *usual_key)
{
    return usual_key && (strcmp(usual_key, "role") == 0 || strcmp(usual_key, "content") == 0);
}

/* Tables give every message every key, with null for those that it lacks. Keys that mean nothing
 * here are kept for the template. */
static json_t *with_usual_keys(json_t *given, const json_t *ignored_keys)
{
    json_t *message = json_object(), *value;
    const char *key;
    json_object_foreach (given, key, value) {
        const char *usual = meaning(keys, NB_COUNT(keys), key);
        bool is_empty = json_is_null(value) ||
                        (nb_json_member(ignored_keys, key) && !is_essential(usual)) ||
                        (usual && strcmp(usual, "content") != 0 && nb_json_is_blank(value));
        /* Of two names for one thing, one with a value wins, and then the usual one. */
        const json_t *rival = usual ? json_object_get(message, usual) : NULL;
        bool wins = !rival || nb_json_is_blank(rival) ||
                    (strcmp(key, usual) == 0 && !nb_json_is_blank(value));
        if (!is_empty && wins)
            json_object_set_nocheck(message, usual ? usual : key, value);
    }
    return message;
}

/* An unknown role stays, as the template may know it. */
static bool tidy_role(json_t *message, nb_error *err)
{
    const json_t *written = json_object_get(message, "role");
    nb_slice given = nb_slice_trim(nb_slice_of_json(written));
    if (given.size == 0)
        return nb_fail(err, "\"role\" is missing; give system, user, assistant or tool");
    if (given.size < json_string_length(written))
        json_object_set_new(message, "role", json_stringn_nocheck(given.text, given.size));
    const char *role = meaning(roles, NB_COUNT(roles), nb_json_text(message, "role"));
    if (role && strcmp(role, CALLER) == 0) {
        if (!json_object_get(message, "tool_calls")) {
            json_object_set(message, "tool_calls", json_object_get(message, "content"));
            json_object_set_new(message, "content", json_string(""));
        }
        role = "assistant";
    }
    if (role && !nb_message_has_role(message, role))
        json_object_set_new(message, "role", json_string_nocheck(role));
    return true;
}

bool nb_message_is_prompt(const json_t *given)
{
    const json_t *written = nb_json_member(given, "role");
    const char *word = json_string_value(written ? written : nb_json_member(given, "from"));
    const char *role = word ? meaning(roles, NB_COUNT(roles), word) : NULL;
    return role && (strcmp(role, "system") == 0 || strcmp(role, "user") == 0);
}

static bool tidy_reasoning(json_t *message, nb_error *err)
{
    static const char *const other_names[] = {"reasoning", "thinking"};
    const json_t *reasoning = json_object_get(message, "reasoning_content");
    if (reasoning)
        return json_is_string(reasoning) ||
               nb_fail(err, "\"reasoning_content\" is %s; make it a string",
                       nb_json_type_name(json_typeof(reasoning)));
    for (size_t i = 0; i < NB_COUNT(other_names); i++) {
        json_t *other = nb_json_member(message, other_names[i]);
        if (json_array_size(other) > 0 || json_object_size(other) > 0)
            return nb_fail(err, "\"%s\" is %s; make it a string", other_names[i],
                           nb_json_type_name(json_typeof(other)));
        if (json_string_length(other) > 0)
            json_object_set(message, "reasoning_content", other);
    }
    return true;
}

/* Looks at the keys that mean nothing to a template. */
static bool read_other_keys(nb_message_use *use, json_t *message, nb_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach (message, key, value) {
        if (meaning(keys, NB_COUNT(keys), key))
            continue;
        if (nb_key_holds(nb_slice_of_text(key)) == NB_HOLDS_MEDIA && !nb_json_is_blank(value))
            return nb_fail(err, "\"%s\" is not text; only text can be trained on", key);
        /* Any object in a message is as good as its "metadata". */
        bool is_container =
            json_is_object(value) && !nb_key_may_mark(nb_slice_of_text(key), NB_KEY_OF_MESSAGE);
        nb_wish wish =
            nb_wish_of(nb_slice_of_text(is_container ? "metadata" : key), value, NB_KEY_OF_MESSAGE);
        if (wish == NB_WISH_PARTS)
            return nb_fail(err, "\"%.40s\" picks parts of the message, but " NB_TRAINED_WHOLE, key);
        if (wish == NB_WISH_UNCLEAR)
            return nb_fail(
                err, "\"%.40s\" " NB_UNCLEAR_MARK ", or pass over it with --columns ignore=%.40s",
                key, key);
        if (wish == NB_WISH_LEAVE_OUT)
            *use = NB_USE_LEFT_OUT;
    }
    return true;
}

static void append(nb_conversation *conversation, json_t *message, nb_message_use use)
{
    json_array_append(conversation->messages, message);
    *(uint8_t *)nb_buffer_extend(&conversation->uses, 1) = (uint8_t)use;
}

/* Data sets give each call a message, but the model makes them in the turn that it is in: nobody
 * would prompt it again after an end token. */
static bool joins_last_turn(nb_conversation *conversation, const json_t *message,
                            nb_message_use use)
{
    size_t count = json_array_size(conversation->messages);
    json_t *last = json_array_get(conversation->messages, count - 1);
    json_t *calls = json_object_get(message, "tool_calls");
    if (!calls || !nb_message_has_role(last, "assistant") ||
        json_object_get(last, NB_OWN_RESULTS) || !nb_message_has_role(message, "assistant") ||
        (nb_message_use)conversation->uses.data[count - 1] != use ||
        nb_slice_trim(nb_slice_of_json(json_object_get(message, "content"))).size > 0 ||
        json_object_get(message, "reasoning_content"))
        return false;
    if (json_array_extend(json_object_get(last, "tool_calls"), calls) != 0)
        json_object_set(last, "tool_calls", calls);
    return true;
}

/* Empty calls are gone before the content is judged, and its parts may bring more. */
static bool tidy_body(const nb_conversation *conversation, json_t *message, nb_error *err)
{
    if (!nb_message_tidy_calls(message, conversation, err) || !tidy_reasoning(message, err))
        return false;
    bool had_calls = json_object_get(message, "tool_calls") != NULL;
    return nb_message_tidy_content(message, conversation->ignored_keys, err) &&
           (had_calls || nb_message_tidy_calls(message, conversation, err));
}

/* The model stops after its calls, and writes the content once it has their results. So such a
 * message is two turns. */
static bool add_around_results(nb_conversation *conversation, json_t *message, nb_message_use use,
                               nb_error *err)
{
    if (!json_object_get(message, "tool_calls"))
        return nb_fail(err,
                       "\"" NB_OWN_RESULTS "\" has no \"tool_calls\" beside it; add those, or make "
                       "each result a message with the role \"tool\"");
    append(conversation, message, use);
    json_t *content = json_object_get(message, "content");
    if (nb_slice_trim(nb_slice_of_json(content)).size > 0) {
        json_t *reply = json_pack("{ss sO}", "role", "assistant", "content", content);
        append(conversation, reply, use);
        json_decref(reply);
        json_object_set_new(message, "content", json_string(""));
    }
    return true;
}

static bool add_tidy(nb_conversation *conversation, json_t *message, nb_message_use use,
                     nb_error *err)
{
    if (!tidy_body(conversation, message, err))
        return false;
    if (json_object_get(message, NB_OWN_RESULTS) && nb_message_has_role(message, "assistant"))
        return add_around_results(conversation, message, use, err);
    if (!joins_last_turn(conversation, message, use))
        append(conversation, message, use);
    return true;
}

static bool add_with_results(nb_conversation *conversation, json_t *message, nb_message_use use,
                             nb_error *err)
{
    json_t *results = nb_message_take_results(message);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(results); i++)
        ok = add_tidy(conversation, json_array_get(results, i), use, err);
    bool was_only_results =
        json_array_size(results) > 0 && nb_json_is_blank(json_object_get(message, "content"));
    json_decref(results);
    return ok && (was_only_results || add_tidy(conversation, message, use, err));
}

static bool add_message(nb_conversation *conversation, const json_t *given, nb_message_use use,
                        nb_error *err)
{
    json_t *object = nb_json_unquote(given, JSON_OBJECT, "message", err);
    if (!object)
        return nb_fail(err, "it is %s; make it an object with \"role\" and \"content\"",
                       nb_json_type_name(json_typeof(given)));
    json_t *message = with_usual_keys(object, conversation->ignored_keys);
    json_decref(object);
    bool ok = tidy_role(message, err) && read_other_keys(&use, message, err) &&
              add_with_results(conversation, message, use, err);
    json_decref(message);
    return ok;
}

bool nb_conversation_add_list(nb_conversation *conversation, const json_t *messages,
                              const char *column, nb_message_use use, nb_error *err)
{
    json_t *list = nb_json_unquote(messages, JSON_ARRAY, column, err);
    bool ok = list && (json_array_size(list) > 0 ||
                       nb_fail(err, "\"%s\" is empty; fill it in or remove the row", column));
    for (size_t i = 0; ok && i < json_array_size(list); i++)
        ok = add_message(conversation, json_array_get(list, i), use, err) ||
             nb_fail_at(err, "\"%s\", message %zu", column, i + 1);
    json_decref(list);
    return ok;
}

json_t *nb_conversation_add(nb_conversation *conversation, const char *role, json_t *content)
{
    json_t *message = json_pack("{ss so}", "role", role, "content", content);
    append(conversation, message, NB_USE_ORDINARY);
    json_decref(message);
    return message;
}

static bool put_first(nb_conversation *conversation, json_t *system, nb_error *err)
{
    const json_t *first = json_array_get(conversation->messages, 0);
    if (nb_message_has_role(first, "system"))
        return nb_slice_find(nb_slice_of_json(json_object_get(first, "content")),
                             nb_slice_trim(nb_slice_of_json(json_object_get(system, "content")))) ||
               nb_fail(err, "the chat starts with another system message; keep one, or pass over "
                            "the column with --columns ignore=NAME");
    json_array_insert(conversation->messages, 0, system);
    nb_buffer *uses = &conversation->uses;
    nb_buffer_extend(uses, 1);
    memmove(uses->data + 1, uses->data, uses->size - 1);
    uses->data[0] = NB_USE_ORDINARY;
    return true;
}

bool nb_conversation_add_system(nb_conversation *conversation, const json_t *content, nb_error *err)
{
    json_t *system = json_pack("{ss sO}", "role", "system", "content", content);
    bool ok =
        (nb_message_tidy_content(system, NULL, err) && put_first(conversation, system, err)) ||
        nb_fail_at(err, "\"system\"");
    json_decref(system);
    return ok;
}
