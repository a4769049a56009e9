#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"
#include "text/tokenizer/component.h"

enum { MAX_ID = (1 << 24) - 1 };

/* The slot that holds the spelling's id, or else the empty one where it belongs. */
static int32_t *slot_for(const nb_vocabulary *vocabulary, const char *text, size_t size_bytes)
{
    for (size_t at = XXH3_64bits(text, size_bytes);; at++) {
        int32_t *slot = &vocabulary->slots[at & vocabulary->slot_mask];
        if (*slot == NB_NO_TOKEN)
            return slot;
        nb_vocabulary_entry entry = vocabulary->entries[*slot];
        if (entry.size == size_bytes &&
            memcmp(vocabulary->spellings.data + entry.offset, text, size_bytes) == 0)
            return slot;
    }
}

static bool count_ids(nb_vocabulary *vocabulary, json_t *ids, nb_error *err)
{
    const char *text;
    const json_t *value;
    json_object_foreach (ids, text, value) {
        json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
        if (id < 0 || id > MAX_ID)
            return nb_fail_malformed(err, "the id of the token \"%.40s\"", text);
        vocabulary->id_count = NB_MAX(vocabulary->id_count, (int32_t)id + 1);
    }
    return true;
}

static bool add_token(nb_vocabulary *vocabulary, const char *text, int32_t id, nb_error *err)
{
    if (vocabulary->entries[id].offset != 0)
        return nb_fail_unsupported(err, "a second token with the id %d", id);
    size_t size = strlen(text);
    *slot_for(vocabulary, text, size) = id;
    vocabulary->entries[id] =
        (nb_vocabulary_entry){(uint32_t)vocabulary->spellings.size, (uint32_t)size};
    nb_buffer_append(&vocabulary->spellings, text, size);
    vocabulary->token_count++;
    return true;
}

bool nb_vocabulary_read(nb_vocabulary *vocabulary, json_t *ids, nb_error *err)
{
    if (json_object_size(ids) == 0)
        return nb_fail_malformed(err, "the vocab");
    if (!count_ids(vocabulary, ids, err))
        return false;

    size_t slot_count = nb_slot_count_for(json_object_size(ids));
    vocabulary->slot_mask = slot_count - 1;
    vocabulary->slots = nb_alloc(slot_count, sizeof *vocabulary->slots);
    for (size_t i = 0; i < slot_count; i++)
        vocabulary->slots[i] = NB_NO_TOKEN;
    vocabulary->entries = nb_alloc((size_t)vocabulary->id_count, sizeof *vocabulary->entries);
    nb_buffer_append(&vocabulary->spellings, "", 1); /* so that no token has offset 0 */

    const char *text;
    const json_t *id;
    json_object_foreach (ids, text, id)
        if (!add_token(vocabulary, text, (int32_t)json_integer_value(id), err))
            return false;
    return true;
}

void nb_vocabulary_free(nb_vocabulary *vocabulary)
{
    nb_buffer_free(&vocabulary->spellings);
    free(vocabulary->entries);
    free(vocabulary->slots);
    *vocabulary = (nb_vocabulary){0};
}

int32_t nb_vocabulary_find(const nb_vocabulary *vocabulary, const char *text, size_t size_bytes)
{
    return *slot_for(vocabulary, text, size_bytes);
}

nb_spelling nb_vocabulary_spelling(const nb_vocabulary *vocabulary, int32_t id)
{
    if (id < 0 || id >= vocabulary->id_count || vocabulary->entries[id].offset == 0)
        return (nb_spelling){0};
    nb_vocabulary_entry entry = vocabulary->entries[id];
    return (nb_spelling){vocabulary->spellings.data + entry.offset, entry.size};
}
