#include "cli/generate/reply.h"

#include <stdio.h>

void nb_reply_free(nb_reply *reply)
{
    nb_question_free(&reply->question);
    nb_tokens_free(&reply->tokens);
}

/* Everything is decoded again, since a character may span tokens. Within a chat's answer, special
 * tokens are all that sets reasoning and calls apart, so they stay. */
static void decode(nb_buffer *text, const nb_reply *reply, const nb_reply_rules *rules)
{
    nb_buffer_append_text(text, "");
    nb_tokenizer_decode(rules->tokenizer, text, reply->tokens.ids, reply->tokens.count,
                        !reply->question.is_chat);
}

/* A character that is still incomplete decodes to U+FFFD. */
static nb_slice without_broken_end(nb_slice text)
{
    const nb_slice replacement = nb_slice_of_text("\xef\xbf\xbd");
    while (nb_slice_ends_with(text, replacement))
        text.size -= replacement.size;
    return text;
}

static nb_slice until_first_stop(nb_slice text, nb_list stops)
{
    const char *end = text.text + text.size;
    for (size_t i = 0; i < stops.count; i++) {
        const char *found = nb_slice_find(text, nb_slice_of_text(stops.items[i]));
        end = found && found < end ? found : end;
    }
    return nb_slice_until(text, end);
}

static nb_slice without_start_of_stop(nb_slice text, nb_list stops)
{
    size_t longest = 0;
    for (size_t i = 0; i < stops.count; i++)
        for (nb_slice start = nb_slice_of_text(stops.items[i]); start.size > longest; start.size--)
            longest = nb_slice_ends_with(text, start) ? start.size : longest;
    text.size -= longest;
    return text;
}

static bool has_stopped(const nb_reply *reply, const nb_reply_rules *rules)
{
    if (rules->stops.count == 0)
        return false;
    nb_buffer text = {0};
    decode(&text, reply, rules);
    nb_slice whole = without_broken_end(nb_slice_of_buffer(&text));
    bool is_found = until_first_stop(whole, rules->stops).size < whole.size;
    nb_buffer_free(&text);
    return is_found;
}

void nb_reply_add(nb_reply *reply, const nb_reply_rules *rules, int32_t token)
{
    const nb_tokens *own = &reply->question.end_tokens, *others = &rules->end_tokens;
    if (nb_count_token(own->ids, own->count, token) > 0 ||
        nb_count_token(others->ids, others->count, token) > 0) {
        reply->state = NB_REPLY_ENDED;
        return;
    }
    nb_tokens_push(&reply->tokens, token);
    if (has_stopped(reply, rules))
        reply->state = NB_REPLY_ENDED;
    else if (reply->tokens.count == (size_t)rules->max_new_tokens)
        reply->state = NB_REPLY_CUT;
}

void nb_reply_text(nb_buffer *text, const nb_reply *reply, const nb_reply_rules *rules)
{
    decode(text, reply, rules);
    nb_slice all = nb_slice_of_buffer(text);
    nb_buffer_truncate(text, reply->state == NB_REPLY_GROWING
                                 ? without_start_of_stop(without_broken_end(all), rules->stops).size
                                 : until_first_stop(all, rules->stops).size);
}

void nb_reply_print(nb_reply *reply, const nb_reply_rules *rules)
{
    nb_buffer text = {0};
    nb_reply_text(&text, reply, rules);
    /* A broken byte can change how those before it decode: never resume inside a character. */
    while (reply->printed_bytes < text.size && (text.data[reply->printed_bytes] & 0xc0) == 0x80)
        reply->printed_bytes++;
    if (text.size > reply->printed_bytes) {
        fwrite(text.data + reply->printed_bytes, 1, text.size - reply->printed_bytes, stdout);
        fflush(stdout);
        reply->printed_bytes = text.size;
    }
    nb_buffer_free(&text);
}

json_t *nb_reply_json(const nb_reply *reply, const nb_reply_rules *rules)
{
    nb_buffer text = {0};
    nb_reply_text(&text, reply, rules);
    json_t *object =
        json_pack("{sI ss% ss}", "row", (json_int_t)reply->id + 1, "text", text.data, text.size,
                  "stop_reason", reply->state == NB_REPLY_ENDED ? "end" : "length");
    nb_buffer_free(&text);
    return object;
}
