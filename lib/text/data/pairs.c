#include "text/data/pairs.h"

#include <string.h>

#include "base/macros.h"

static bool continues_character(char byte)
{
    return ((uint8_t)byte & 0xc0) == 0x80;
}

nb_slice nb_take_shared_prompt(nb_slice texts[2])
{
    const char *text = texts[0].text;
    size_t shortest = NB_MIN(texts[0].size, texts[1].size), size = 0;
    while (size < shortest && text[size] == texts[1].text[size])
        size++;
    bool differ = size < shortest;
    size -= !differ && size > 0;
    while (size > 0 && continues_character(text[size]))
        size--;
    size -= differ && size > 0 && text[size - 1] == ' ';
    for (int i = 0; i < 2; i++)
        texts[i] = nb_slice_from(texts[i], texts[i].text + size);
    return (nb_slice){text, size};
}

static size_t count_shared_tokens(const nb_tokens *a, const nb_tokens *b)
{
    size_t count = 0;
    while (count < a->count && count < b->count && a->ids[count] == b->ids[count])
        count++;
    return count;
}

bool nb_labels_make_pair(const nb_encoding *chosen, const nb_encoding *rejected)
{
    size_t prompt_count = 0, shared_count = count_shared_tokens(&chosen->tokens, &rejected->tokens);
    while (prompt_count < shared_count && !chosen->is_target.data[prompt_count])
        prompt_count++;
    const nb_buffer *marks[] = {&chosen->is_target, &rejected->is_target};
    for (size_t side = 0; side < NB_COUNT(marks); side++)
        for (size_t i = 1; i < marks[side]->size; i++) /* the first is never a target */
            if (marks[side]->data[i] != (i >= prompt_count))
                return false;
    return true;
}

/* Lowers *start to the answer's first target. */
static bool find_start(size_t *start, const nb_encoding *answer, const char *column, nb_error *err)
{
    const nb_buffer *marks = &answer->is_target;
    const char *first = marks->size > 0 ? memchr(marks->data, 1, marks->size) : NULL;
    if (!first)
        return nb_fail(err, "\"%s\" is empty; fill it in or remove the row", column);
    if (nb_encoding_example_count(answer) > 1)
        return nb_fail(err,
                       "\"%s\" has several turns, which the chat template does not write as one "
                       "text; give it one turn",
                       column);
    *start = NB_MIN(*start, (size_t)(first - marks->data));
    return true;
}

static void append_answer(nb_encoding *out, const nb_encoding *answer, size_t start)
{
    for (size_t i = 0; i < answer->tokens.count; i++) {
        nb_tokens_push(&out->tokens, answer->tokens.ids[i]);
        *(uint8_t *)nb_buffer_extend(&out->is_target, 1) = i >= start;
    }
    for (size_t i = 0; i < answer->end_tokens.count; i++)
        nb_tokens_push_new(&out->end_tokens, answer->end_tokens.ids[i]);
}

bool nb_join_pair(nb_encoding *out, const nb_encoding answers[2], const nb_tokens *prompt,
                  size_t max_length, const char *const columns[2], nb_error *err)
{
    const nb_tokens *chosen = &answers[0].tokens, *rejected = &answers[1].tokens;
    size_t shared_count = count_shared_tokens(chosen, rejected);
    size_t start =
        prompt ? NB_MIN(shared_count, count_shared_tokens(prompt, chosen)) : shared_count;
    for (int i = 0; i < 2; i++) {
        if (!find_start(&start, &answers[i], columns[i], err))
            return false;
        /* Nothing predicts the first token. */
        if (answers[i].tokens.count < 2)
            return nb_fail(err, "\"%s\" is one token, without a prompt; add one", columns[i]);
    }
    if (shared_count == chosen->count && shared_count == rejected->count)
        return nb_fail(err, "\"%s\" and \"%s\" are the same; change one or remove the row",
                       columns[0], columns[1]);
    if (shared_count >= max_length)
        return nb_fail(err,
                       "\"%s\" and \"%s\" are the same once they are cut to %zu tokens; raise "
                       "--max-length above %zu, or remove the row",
                       columns[0], columns[1], max_length, shared_count);
    append_answer(out, &answers[0], start);
    nb_buffer_append(&out->later_starts, &out->tokens.count, sizeof(size_t));
    append_answer(out, &answers[1], start);
    return true;
}
