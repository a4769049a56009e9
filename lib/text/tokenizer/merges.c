#include "text/tokenizer/merges.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/component.h"

static nb_spelling spelling_of(const json_t *string)
{
    return (nb_spelling){json_string_value(string), json_string_length(string)};
}

/* A rule is ["a", "b"] or, in older files, "a b". */
static bool split_rule(nb_spelling *left, nb_spelling *right, const json_t *rule)
{
    if (json_is_string(rule)) {
        nb_spelling both = spelling_of(rule);
        const char *space = memchr(both.text, ' ', both.size);
        if (!space)
            return false;
        *left = (nb_spelling){both.text, (size_t)(space - both.text)};
        *right = (nb_spelling){space + 1, both.size - left->size - 1};
    } else {
        *left = spelling_of(json_array_get(rule, 0));
        *right = spelling_of(json_array_get(rule, 1));
    }
    return left->size > 0 && right->size > 0 && json_array_size(rule) <= 2;
}

static bool add_rule(nb_merges *merges, const json_t *rule, int32_t rank,
                     const nb_vocabulary *vocabulary, nb_buffer *joined)
{
    nb_spelling left, right;
    if (!split_rule(&left, &right, rule))
        return false;
    nb_buffer_truncate(joined, 0);
    nb_buffer_append(joined, left.text, left.size);
    nb_buffer_append(joined, right.text, right.size);

    nb_merge merge = {nb_vocabulary_find(vocabulary, left.text, left.size),
                      nb_vocabulary_find(vocabulary, right.text, right.size), rank};
    int32_t result = nb_vocabulary_find(vocabulary, joined->data, joined->size);
    if (merge.left == NB_NO_TOKEN || merge.right == NB_NO_TOKEN || result == NB_NO_TOKEN)
        return false;
    *nb_merges_slot(merges, merge.left, merge.right) = merge;
    merges->results[rank] = result;
    merges->seams[(uint8_t)left.text[left.size - 1]][(uint8_t)right.text[0]] = true;
    return true;
}

static nb_token_edges *find_edges(const nb_vocabulary *vocabulary)
{
    nb_token_edges *edges = nb_alloc((size_t)vocabulary->id_count, sizeof *edges);
    for (int32_t id = 0; id < vocabulary->id_count; id++) {
        nb_spelling token = nb_vocabulary_spelling(vocabulary, id);
        if (token.size > 0)
            edges[id] =
                (nb_token_edges){(uint8_t)token.text[0], (uint8_t)token.text[token.size - 1]};
    }
    return edges;
}

bool nb_merges_read(nb_merges *merges, const json_t *list, const nb_vocabulary *vocabulary,
                    nb_error *err)
{
    if (!json_is_array(list))
        return nb_fail_malformed(err, "the list of merges");
    size_t count = json_array_size(list), slot_count = nb_slot_count_for(count);
    merges->slot_mask = slot_count - 1;
    merges->slots = nb_alloc(slot_count, sizeof *merges->slots);
    for (size_t i = 0; i < slot_count; i++)
        merges->slots[i].rank = NB_NO_RANK;
    merges->results = nb_alloc(count, sizeof *merges->results);
    merges->edges = find_edges(vocabulary);

    nb_buffer joined = {0};
    size_t rank = 0;
    while (rank < count &&
           add_rule(merges, json_array_get(list, rank), (int32_t)rank, vocabulary, &joined))
        rank++;
    nb_buffer_free(&joined);
    return rank == count || nb_fail_malformed(err, "a token of merge %zu", rank + 1);
}

void nb_merges_free(nb_merges *merges)
{
    free(merges->slots);
    free(merges->results);
    free(merges->edges);
}
