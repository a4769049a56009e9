#include "text/chat/turns.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "text/chat/answer.h"
#include "text/tokenizer/slice.h"
#include "text/tokenizer/utf8.h"

/* Marks are consecutive characters of Unicode's two private planes. */
enum { FIRST_PRIVATE = 0xf0000, PRIVATE_COUNT = 0x20000, MARK_BYTES = 4 };
#define NOWHERE SIZE_MAX
#define USE_ANOTHER "; change the row, or give a --chat-template that keeps it"

typedef struct {
    const nb_turn_search *search;
    size_t message_count;
    int32_t first_mark; /* that of message 0 */
    json_t *messages;   /* with their marks */
    nb_buffer text;
    size_t *mark_places; /* [message_count]: where in the text each mark first is, or NOWHERE */
} twin;

/* The place of the next character that may be private, or `end`. */
static size_t next_private(const char *text, size_t at, size_t end)
{
    while (at < end && (uint8_t)text[at] < 0xf3)
        at++;
    return at;
}

/* Icon fonts use these planes too, so the marks are a run that the text lacks. */
static bool choose_marks(twin *t, nb_error *err)
{
    const nb_buffer *text = t->search->text;
    size_t first = 0, at = next_private(text->data, 0, text->size);
    if (at < text->size) {
        bool *is_taken = nb_alloc(PRIVATE_COUNT, sizeof *is_taken);
        for (; at < text->size; at = next_private(text->data, at + 1, text->size))
            if (nb_utf8_code_point(text->data + at) >= FIRST_PRIVATE)
                is_taken[nb_utf8_code_point(text->data + at) - FIRST_PRIVATE] = true;
        for (size_t i = 0; i < NB_MIN(first + t->message_count, PRIVATE_COUNT); i++)
            first = is_taken[i] ? i + 1 : first;
        free(is_taken);
    }
    t->first_mark = FIRST_PRIVATE + (int32_t)first;
    return first + t->message_count <= PRIVATE_COUNT ||
           nb_fail(err, "the chat has too many messages; split it");
}

/* The message whose mark is at `character`, or NOWHERE. */
static size_t mark_at(const twin *t, const char *character)
{
    if ((uint8_t)*character < 0xf3)
        return NOWHERE;
    size_t index = (size_t)(nb_utf8_code_point(character) - t->first_mark);
    return index < t->message_count ? index : NOWHERE;
}

/* The place of the twin's next mark, or `end`. */
static size_t next_mark(const twin *t, size_t at, size_t end)
{
    at = next_private(t->text.data, at, end);
    while (at < end && mark_at(t, t->text.data + at) == NOWHERE)
        at = next_private(t->text.data, at + 1, end);
    return at;
}

/* The mark goes before any whitespace at the end, which templates often trim. A message without
 * text stays as it is. */
static json_t *with_mark(json_t *message, int32_t mark, nb_buffer *scratch)
{
    const json_t *content = json_object_get(message, "content");
    const char *text = json_string_value(content);
    size_t size = json_string_length(content),
           end = nb_slice_trim_end(nb_slice_of_json(content)).size;
    if (end == 0)
        return json_incref(message);
    nb_buffer_truncate(scratch, 0);
    nb_buffer_append(scratch, text, end);
    nb_buffer_append(scratch, nb_utf8_character(mark).bytes, MARK_BYTES);
    nb_buffer_append(scratch, text + end, size - end);
    json_t *marked = json_copy(message);
    json_object_set_new_nocheck(marked, "content",
                                json_stringn_nocheck(scratch->data, scratch->size));
    return marked;
}

/* Notes where the marks are, and says whether they are all that sets the twin apart. */
static bool locate_marks(twin *t)
{
    const nb_buffer *text = t->search->text;
    for (size_t i = 0; i < t->message_count; i++)
        t->mark_places[i] = NOWHERE;
    for (size_t from = 0, matched = 0;;) {
        size_t at = next_mark(t, from, t->text.size);
        if (at - from > text->size - matched ||
            memcmp(t->text.data + from, text->data + matched, at - from) != 0)
            return false;
        matched += at - from;
        if (at == t->text.size)
            return matched == text->size;
        size_t *place = &t->mark_places[mark_at(t, t->text.data + at)];
        *place = NB_MIN(*place, at);
        from = at + MARK_BYTES;
    }
}

/* Messages that stay without a mark, since it would change more than their end. */
enum {
    SPARES_OTHER_ROLES = 1, /* some templates look at how a user's message ends */
    SPARES_BARE_CALLS = 2,  /* Qwen3.5's looks for any text between a reasoning and its calls */
    SPARES_BOTH = SPARES_OTHER_ROLES | SPARES_BARE_CALLS
};

static bool is_spared(const json_t *message, int spares)
{
    if (!nb_message_has_role(message, "assistant"))
        return spares & SPARES_OTHER_ROLES;
    return (spares & SPARES_BARE_CALLS) && nb_json_get(message, "tool_calls") &&
           nb_answer_reply(message).size == 0;
}

static bool try_marks(twin *t, int spares)
{
    json_array_clear(t->messages);
    for (size_t i = 0; i < t->message_count; i++) {
        json_t *message = json_array_get(t->search->messages, i);
        json_array_append_new(t->messages,
                              is_spared(message, spares)
                                  ? json_incref(message)
                                  : with_mark(message, t->first_mark + (int32_t)i, &t->text));
    }
    nb_error ignored;
    return nb_render(t->search->renderer, &t->text, t->messages, false, &ignored) &&
           locate_marks(t);
}

static long number_of(const twin *t, size_t index)
{
    return t->search->first_number + (long)index;
}

static bool has_calls(const twin *t, size_t message)
{
    return nb_json_get(json_array_get(t->messages, message), "tool_calls") != NULL;
}

/* Whether a message with calls keeps its content when the chat ends with it. gpt-oss takes that for
 * reasoning, and drops it only once the answer has come. */
static bool is_dropped_only_later(const twin *t, size_t message)
{
    if (!has_calls(t, message))
        return false;
    json_t *so_far = json_array();
    for (size_t i = 0; i <= message; i++)
        json_array_append(so_far, json_array_get(t->messages, i));
    nb_character mark = nb_utf8_character(t->first_mark + (int32_t)message);
    nb_buffer text = {0};
    nb_error ignored;
    bool is_kept = nb_render(t->search->renderer, &text, so_far, false, &ignored) &&
                   memmem(text.data, text.size, mark.bytes, MARK_BYTES);
    nb_buffer_free(&text);
    json_decref(so_far);
    return is_kept;
}

static bool render_twin(twin *t, nb_error *err)
{
    int spares = 0;
    while (spares <= SPARES_BOTH && !try_marks(t, spares))
        spares++;
    if (spares > SPARES_BOTH)
        return nb_fail(err,
                       "the chat template rewrites the end of an answer, so its turn cannot be "
                       "found; change the row, or give another --chat-template");
    for (size_t i = 0; i < t->message_count; i++) {
        const json_t *message = json_array_get(t->messages, i);
        bool is_marked = message != json_array_get(t->search->messages, i);
        if (is_marked && t->mark_places[i] == NOWHERE && !is_dropped_only_later(t, i))
            return nb_fail(err,
                           "the chat template drops the content of message %ld (%.40s)" USE_ANOTHER,
                           number_of(t, i), nb_json_text(message, "role"));
    }
    return true;
}

/* Gemma 4 puts the text of a call after its results. A prompt ends the turn there, while a finished
 * chat goes on with the next answer. Gives the size of that end, with its whitespace, or 0. */
static size_t surplus_end(const twin *t, nb_slice prompt_rest, size_t in_twin)
{
    nb_slice token = nb_slice_of_text(t->search->end_of_turn);
    nb_slice twin_rest = nb_slice_from(nb_slice_of_buffer(&t->text), t->text.data + in_twin);
    if (!nb_slice_starts_with(prompt_rest, token) || nb_slice_starts_with(twin_rest, token))
        return 0;
    return token.size + strspn(prompt_rest.text + token.size, "\n");
}

/* Sets both places just past the last mark that the prompt shares with the twin, or to 0. */
static void align(const twin *t, const nb_buffer *prompt, size_t *in_prompt, size_t *in_twin)
{
    *in_prompt = *in_twin = 0;
    for (size_t at = prompt->size; at-- > 0;) {
        size_t message = mark_at(t, prompt->data + at);
        if (message != NOWHERE && t->mark_places[message] != NOWHERE) {
            *in_prompt = at + MARK_BYTES;
            *in_twin = t->mark_places[message] + MARK_BYTES;
            if (has_calls(t, message))
                *in_prompt += surplus_end(
                    t, nb_slice_from(nb_slice_of_buffer(prompt), prompt->data + *in_prompt),
                    *in_twin);
            return;
        }
    }
}

static const char *find(const char *text, size_t size_bytes, const char *part)
{
    return memmem(text, size_bytes, part, strlen(part));
}

/* Sets the turn's start to where the prompt ends in the twin, and its fit. A prompt may hold more
 * than the finished turn does, such as "<think>", and then the turn starts after the last tag or
 * line that the two share. */
static void find_start(const twin *t, nb_turn *turn, const nb_buffer *prompt)
{
    turn->start = prompt->size;
    turn->fit = NB_TURN_FOLLOWS_PROMPT;
    if (nb_slice_starts_with(nb_slice_of_buffer(&t->text), nb_slice_of_buffer(prompt)))
        return;
    size_t p, at;
    align(t, prompt, &p, &at);
    size_t boundary = at, visible_end = nb_slice_trim_end(nb_slice_of_buffer(prompt)).size;
    while (p < prompt->size && at < t->text.size) {
        const char *own = t->text.data + at;
        size_t size = nb_utf8_size(*own);
        if (*own == prompt->data[p] && memcmp(own, prompt->data + p, size) == 0) {
            p += size;
            boundary = *own == '>' || *own == ']' || *own == '\n' ? at + 1 : boundary;
        } else if (!nb_is_space(own) || p >= visible_end) {
            break;
        }
        at += size;
    }
    turn->start = p == prompt->size ? at : boundary;
    turn->fit = p == prompt->size ? NB_TURN_HAS_OTHER_HISTORY : NB_TURN_HAS_OTHER_OPENING;
    if (find(prompt->data + p, prompt->size - p, t->search->end_of_turn))
        turn->fit = NB_TURN_NOT_FOUND;
}

static const char *end_token_of(const twin *t, size_t message)
{
    return has_calls(t, message) ? t->search->end_of_call : t->search->end_of_turn;
}

/* Just past the turn's end token, or NOWHERE if the stretch is not this message's alone. */
static size_t find_end(const twin *t, size_t message, size_t start)
{
    /* The model stops at the first end of a call, even if the message's text comes after that. */
    size_t own = t->mark_places[message],
           from = own == NOWHERE || has_calls(t, message) ? start : own;
    const char *token = find(t->text.data + from, t->text.size - from, end_token_of(t, message));
    if (!token)
        return NOWHERE;
    size_t end = (size_t)(token - t->text.data);
    if (own != NOWHERE && (own < start || own > end))
        return NOWHERE;
    for (size_t at = next_mark(t, start, end); at < end; at = next_mark(t, at + MARK_BYTES, end))
        if (mark_at(t, t->text.data + at) != message)
            return NOWHERE;
    return end + strlen(end_token_of(t, message));
}

/* A call outside its turn would not be trained. */
static bool check_tool_calls(const twin *t, nb_turn turn, nb_error *err)
{
    const json_t *calls = nb_json_get(json_array_get(t->messages, turn.message), "tool_calls");
    const char *at = t->text.data + turn.start, *end = t->text.data + turn.end;
    for (size_t i = 0; at && i < json_array_size(calls); i++) {
        const char *name = nb_json_text(nb_json_get(json_array_get(calls, i), "function"), "name");
        at = name ? find(at, (size_t)(end - at), name) : at;
    }
    return at || nb_fail(err, "the chat template drops the tool call of message %ld" USE_ANOTHER,
                         number_of(t, turn.message));
}

/* Finds the turn that follows `earlier`, in the twin's bytes. */
static bool find_turn(const twin *t, nb_turn *turn, json_t *earlier, nb_buffer *prompt,
                      nb_error *err)
{
    if (!nb_render(t->search->renderer, prompt, earlier, true, err))
        return false;
    turn->message = json_array_size(earlier);
    find_start(t, turn, prompt);
    bool has_start = turn->fit != NB_TURN_NOT_FOUND;
    turn->end = has_start ? find_end(t, turn->message, turn->start) : NOWHERE;
    if (turn->end != NOWHERE)
        return check_tool_calls(t, *turn, err);
    *turn = (nb_turn){.message = turn->message, .fit = NB_TURN_NOT_FOUND};
    if (turn->message + 1 < t->message_count)
        return true;
    if (!has_start)
        return nb_fail(err,
                       "the chat template's prompt for message %ld is not how it writes the whole "
                       "chat; change the row, or give another --chat-template",
                       number_of(t, turn->message));
    return nb_fail(err,
                   "the chat template gives message %ld no turn of its own that ends in %s; "
                   "change the row, or give another --chat-template",
                   number_of(t, turn->message), end_token_of(t, turn->message));
}

/* Turns places in the twin into places in the text, in one pass if they ascend. */
typedef struct {
    size_t passed, mark_bytes;
} cursor;

static size_t place_in_text(const twin *t, cursor *c, size_t place)
{
    if (place < c->passed)
        *c = (cursor){0};
    for (size_t at = next_mark(t, c->passed, place); at < place;
         at = next_mark(t, at + MARK_BYTES, place))
        c->mark_bytes += MARK_BYTES;
    c->passed = place;
    return place - c->mark_bytes;
}

static bool find_each_turn(const twin *t, nb_buffer *turns, nb_error *err)
{
    json_t *earlier = json_array();
    nb_buffer prompt = {0};
    cursor c = {0};
    bool ok = true;
    size_t passed_count = 0; /* of end tokens, up to the cursor */
    for (size_t i = 0; i < t->message_count && passed_count < t->search->turn_limit; i++) {
        json_t *message = json_array_get(t->messages, i);
        if (i >= NB_MAX(1, t->search->first_message) && nb_message_has_role(message, "assistant")) {
            nb_turn turn;
            ok = find_turn(t, &turn, earlier, &prompt, err);
            if (!ok)
                break;
            if (turn.fit != NB_TURN_NOT_FOUND) {
                size_t from = NB_MIN(c.passed, turn.start);
                nb_slice passed = {t->text.data + from, turn.end - from};
                passed_count += nb_slice_count(passed, t->search->end_of_turn);
                turn.start = place_in_text(t, &c, turn.start);
                turn.end = place_in_text(t, &c, turn.end);
            }
            nb_buffer_append(turns, &turn, sizeof turn);
        }
        json_array_append(earlier, message);
    }
    nb_buffer_free(&prompt);
    json_decref(earlier);
    return ok;
}

bool nb_find_turns(nb_buffer *turns, const nb_turn_search *search, nb_error *err)
{
    size_t count = json_array_size(search->messages);
    twin t = {.search = search,
              .message_count = count,
              .messages = json_array(),
              .mark_places = nb_alloc(count, sizeof *t.mark_places)};
    bool ok = choose_marks(&t, err) && render_twin(&t, err) && find_each_turn(&t, turns, err);
    free(t.mark_places);
    nb_buffer_free(&t.text);
    json_decref(t.messages);
    return ok;
}
