/* Tokens' spellings by id, and ids by spelling. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/json.h"

enum { NB_NO_TOKEN = -1 };

typedef struct {
    const char *text; /* NULL for an id that names no token */
    size_t size;
} nb_spelling;

typedef struct {
    uint32_t offset; /* in `spellings`; 0 for an id that names no token */
    uint32_t size;
} nb_vocabulary_entry;

typedef struct {
    nb_buffer spellings;
    nb_vocabulary_entry *entries; /* [id_count] */
    int32_t id_count;             /* one above the highest id */
    int32_t token_count;
    int32_t *slots; /* a hash table of ids, with linear probing */
    size_t slot_mask;
} nb_vocabulary;

/* Reads an object that maps spellings to ids. The caller frees the vocabulary even on failure. */
bool nb_vocabulary_read(nb_vocabulary *vocabulary, json_t *ids, nb_error *err);
void nb_vocabulary_free(nb_vocabulary *vocabulary); /* accepts a zeroed struct */

/* The id, or NB_NO_TOKEN. */
int32_t nb_vocabulary_find(const nb_vocabulary *vocabulary, const char *text, size_t size_bytes);
/* Takes any id. */
nb_spelling nb_vocabulary_spelling(const nb_vocabulary *vocabulary, int32_t id);

/* The size of a hash table that `count` entries fill by at most half: a power of two. */
static inline size_t nb_slot_count_for(size_t count)
{
    size_t slot_count = 2;
    while (slot_count < 2 * count)
        slot_count *= 2;
    return slot_count;
}
