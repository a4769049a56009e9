#include "text/chat/answer.h"

#include <ctype.h>
#include <stdio.h>

#include "text/chat/json_fields.h"
#include "text/tokenizer/utf8.h"

/* A content of the form BEFORE<think>REASONING</think>REPLY. Without the second tag, all is the
 * reply. */
typedef struct {
    nb_slice before, reasoning, reply;
} content_parts;

static content_parts split_content(const json_t *answer)
{
    nb_slice content = nb_slice_of_json(json_object_get(answer, "content")), none = {"", 0};
    nb_slice opens = nb_slice_of_text(NB_REASONING_OPENS);
    nb_slice closes = nb_slice_of_text(NB_REASONING_CLOSES);
    const char *end = nb_slice_find(content, closes);
    if (!end)
        return (content_parts){none, none, content};
    nb_slice head = nb_slice_until(content, end);
    const char *start = nb_slice_find(head, opens);
    return (content_parts){.before = start ? nb_slice_until(head, start) : none,
                           .reasoning = start ? nb_slice_from(head, start + opens.size) : head,
                           .reply = nb_slice_from(content, end + closes.size)};
}

/* Some data sets repeat under that key what the content has. */
static nb_slice own_reasoning(const json_t *answer)
{
    nb_slice own = nb_slice_trim(nb_slice_of_json(json_object_get(answer, "reasoning_content")));
    if (nb_slice_find(nb_slice_of_json(json_object_get(answer, "content")), own))
        own.size = 0;
    return own;
}

nb_slice nb_answer_reasoning(const json_t *answer)
{
    nb_slice own = own_reasoning(answer);
    return own.size > 0 ? own : nb_slice_trim(split_content(answer).reasoning);
}

nb_slice nb_answer_reply(const json_t *answer)
{
    return nb_slice_trim(split_content(answer).reply);
}

json_t *nb_answer_with_reasoning_apart(const json_t *answer)
{
    content_parts parts = split_content(answer);
    bool has_tags = parts.reply.size < json_string_length(json_object_get(answer, "content"));
    if (!has_tags || nb_slice_trim(parts.before).size > 0 || own_reasoning(answer).size > 0)
        return NULL;
    nb_slice reasoning = nb_slice_trim(parts.reasoning), reply = nb_slice_trim(parts.reply);
    json_t *copy = json_copy((json_t *)answer);
    json_object_set_new(copy, "reasoning_content",
                        json_stringn_nocheck(reasoning.text, reasoning.size));
    json_object_set_new(copy, "content", json_stringn_nocheck(reply.text, reply.size));
    return copy;
}

bool nb_answer_is_empty(const json_t *answer)
{
    content_parts parts = split_content(answer);
    return nb_slice_trim(parts.reply).size == 0 && nb_slice_trim(parts.before).size == 0 &&
           nb_answer_reasoning(answer).size == 0 && !json_object_get(answer, "tool_calls");
}

static bool spells(nb_slice string, const void *token)
{
    return nb_slice_has(string, token);
}

bool nb_answer_spells(const json_t *answer, const char *token)
{
    static const char *const keys[] = {"content", "reasoning_content", "tool_calls"};
    for (size_t i = 0; i < NB_COUNT(keys); i++)
        if (nb_json_any_string(json_object_get(answer, keys[i]), spells, token))
            return true;
    return false;
}

/* Moves `rest` past `part`, if it has that. */
static bool pass(nb_slice *rest, nb_slice part)
{
    const char *found = nb_slice_find(*rest, part);
    if (found)
        *rest = nb_slice_from(*rest, found + part.size);
    return found != NULL;
}

typedef bool character_test(const char *character);

/* The same for each word of the text in turn. */
static bool pass_words(nb_slice *rest, nb_slice text, character_test *is_between_words)
{
    for (size_t start = 0, at = 0; start < text.size;) {
        size_t size = at < text.size ? nb_utf8_size(text.text[at]) : 1;
        if (at == text.size || is_between_words(text.text + at)) {
            if (!pass(rest, (nb_slice){text.text + start, at - start}))
                return false;
            start = at + size;
        }
        at += size;
    }
    return true;
}

/* Mostly it is there as it was written. */
static bool pass_text(nb_slice *rest, nb_slice text)
{
    return pass(rest, nb_slice_trim(text)) || pass_words(rest, text, nb_is_space);
}

/* An argument may be written with escapes, which leave these as they are. */
static bool may_be_escaped(const char *character)
{
    return (uint8_t)*character >= 0x80 || !isalnum((uint8_t)*character);
}

/* Values mostly come in their order, so the search starts from `rest`, but a template may sort. */
static bool has_value(nb_slice turn, nb_slice *rest, nb_slice value)
{
    if (pass_words(rest, value, may_be_escaped))
        return true;
    *rest = turn;
    return pass_words(rest, value, may_be_escaped);
}

static bool has_values(nb_slice turn, nb_slice *rest, json_t *value)
{
    const char *key;
    json_t *member;
    json_object_foreach (value, key, member)
        if (!has_values(turn, rest, member))
            return false;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!has_values(turn, rest, json_array_get(value, i)))
            return false;
    if (!json_is_integer(value))
        return has_value(turn, rest, nb_slice_of_json(value));
    char digits[32];
    snprintf(digits, sizeof digits, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    return has_value(turn, rest, nb_slice_of_text(digits));
}

static bool has_arguments(nb_slice turn, const json_t *answer)
{
    const json_t *calls = json_object_get(answer, "tool_calls");
    nb_slice rest = turn;
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = nb_json_get(json_array_get(calls, i), "function");
        if (!has_values(turn, &rest, nb_json_get(function, "arguments")))
            return false;
    }
    return true;
}

static bool has_text(nb_slice turn, nb_slice reasoning, content_parts parts)
{
    return pass_text(&turn, reasoning) && pass_text(&turn, parts.before) &&
           pass_text(&turn, parts.reasoning) && pass_text(&turn, parts.reply);
}

/* The parts are looked for in their order, so that one cannot stand in for another. */
nb_loss nb_answer_loss(const json_t *answer, nb_slice turn)
{
    content_parts parts = split_content(answer);
    bool is_whole = has_text(turn, own_reasoning(answer), parts);
    nb_slice rest = turn;
    /* What stands before the reasoning may be found within it, so then the text is to blame. */
    if (!is_whole && (nb_slice_trim(parts.before).size > 0 || !pass_text(&rest, parts.reply)))
        return NB_LOSS_TEXT;
    if (!has_arguments(turn, answer))
        return NB_LOSS_ARGUMENTS;
    return is_whole ? NB_LOSS_NONE : NB_LOSS_REASONING;
}
