#include "support/mutator.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "support/libfuzzer.h"

enum { LOAD_FLAGS = JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL };

static const char edge_cases[] =
    "[null, true, false, 0, 1, 2, -1, -100, 255, 256, 257, 1024, 65536, 262144, 4194304,"
    " 2147483647, 2147483648, 4294967296, 4611686018427387904, 9223372036854775807,"
    " -9223372036854775808, 0.5, 1.000000001, 1e-6, 1e15, 1e-300, 1e300, \"\", \" \", \"\\u0000\","
    " \"\\ud83d\\ude00\", [], [[]], [0], {}]";

static json_t *edge_values;
static json_t *known_members; /* [key, value] pairs */

static size_t below(nb_random *random, size_t bound)
{
    return nb_random_below(random, NB_MAX(bound, 1));
}

static bool opens_container(uint8_t byte)
{
    return byte == '{' || byte == '[';
}

void nb_mutator_learn(nb_fuzz_bytes seed)
{
    if (!known_members) {
        known_members = json_array();
        edge_values = json_loads(edge_cases, LOAD_FLAGS, NULL);
    }
    for (size_t at = 0; at < seed.size; at++) {
        if (seed.data[at] != '{')
            continue;
        json_t *object = json_loadb((const char *)seed.data + at, seed.size - at, LOAD_FLAGS, NULL);
        const char *key;
        json_t *value;
        json_object_foreach (object, key, value)
            json_array_append_new(known_members, json_pack("[sO]", key, value));
        json_decref(object);
    }
}

/* NULL if the result is not UTF-8. */
static json_t *mutate_text(const char *text, size_t size)
{
    char mutated[256];
    size = NB_MIN(size, sizeof mutated);
    memcpy(mutated, text, size);
    size = LLVMFuzzerMutate((uint8_t *)mutated, size, NB_MIN(size + 8, sizeof mutated));
    return json_stringn(mutated, size);
}

static const json_t *any_of(const json_t *array, nb_random *random)
{
    return json_array_get(array, below(random, json_array_size(array)));
}

/* A value to take the place of `old`, which may be NULL; or NULL. */
static json_t *vary(const json_t *old, nb_random *random)
{
    bool stays_close = below(random, 2);
    if (stays_close && json_is_string(old))
        return mutate_text(json_string_value(old), json_string_length(old));
    if (stays_close && json_is_integer(old))
        return json_integer((json_int_t)((uint64_t)json_integer_value(old) + below(random, 9) - 4));
    return json_deep_copy(below(random, 3) ? any_of(edge_values, random)
                                           : json_array_get(any_of(known_members, random), 1));
}

static void mutate_array(json_t *array, nb_random *random)
{
    size_t index = below(random, json_array_size(array));
    switch (below(random, 5)) {
    case 0:
        json_array_remove(array, index);
        break;
    case 1:
        json_array_insert_new(array, index, json_deep_copy(any_of(array, random)));
        break;
    case 2:
        json_array_append_new(array, vary(json_array_get(array, index), random));
        break;
    default:
        json_array_set_new(array, index, vary(json_array_get(array, index), random));
    }
}

static void mutate_object(json_t *object, nb_random *random)
{
    void *member = json_object_iter(object);
    for (size_t skip = below(random, json_object_size(object)); skip > 0; skip--)
        member = json_object_iter_next(object, member);
    const char *key = json_object_iter_key(member);
    size_t choice = member ? below(random, 8) : 0;
    if (choice < 2) {
        const json_t *pair = any_of(known_members, random);
        json_object_set_new(object, json_string_value(json_array_get(pair, 0)),
                            json_deep_copy(json_array_get(pair, 1)));
    } else if (choice == 2) {
        json_object_del(object, key);
    } else if (choice == 3) {
        json_t *new_key = mutate_text(key, strlen(key));
        json_object_set_new(object, json_string_value(new_key),
                            vary(json_object_iter_value(member), random));
        json_decref(new_key);
    } else {
        json_object_set_new(object, key, vary(json_object_iter_value(member), random));
    }
}

/* Where a random container starts, or `size`. */
static size_t choose_container(const uint8_t *data, size_t size, nb_random *random)
{
    size_t chosen = size, seen_count = 0;
    for (size_t at = 0; at < size; at++)
        if (opens_container(data[at]) && below(random, ++seen_count) == 0)
            chosen = at;
    return chosen;
}

/* Returns the new size, or 0 if it has changed nothing. */
static size_t mutate_json(uint8_t *data, size_t size, size_t max_size, nb_random *random)
{
    size_t start = choose_container(data, size, random);
    json_error_t parsed;
    json_t *container = json_loadb((const char *)data + start, size - start, LOAD_FLAGS, &parsed);
    if (!container)
        return 0;
    (json_is_array(container) ? mutate_array : mutate_object)(container, random);
    char *text = json_dumps(container, JSON_COMPACT);
    NB_ASSERT(text);
    size_t end = start + (size_t)parsed.position, text_bytes = strlen(text);
    size_t new_size = start + text_bytes + (size - end);
    if (new_size <= max_size) {
        memmove(data + start + text_bytes, data + end, size - end);
        // NOLINTNEXTLINE(bugprone-not-null-terminated-result): an input is bytes, not a string
        memcpy(data + start, text, text_bytes);
    }
    free(text);
    json_decref(container);
    return new_size <= max_size ? new_size : 0;
}

/* Changes the bytes of one part, so that a short part gets its share. Returns the new size. */
static size_t mutate_part(uint8_t *data, size_t size, size_t max_size, nb_random *random)
{
    nb_fuzz_bytes rest = {data, size}, chosen = nb_fuzz_take_part(&rest);
    for (size_t seen_count = 2; rest.size > 0; seen_count++) {
        nb_fuzz_bytes part = nb_fuzz_take_part(&rest);
        chosen = below(random, seen_count) == 0 ? part : chosen;
    }
    if (chosen.size == 0 || size > max_size)
        return 0;
    uint8_t *start = data + (chosen.data - data);
    size_t room = chosen.size + max_size - size;
    size_t tail_bytes = size - (size_t)(start - data) - chosen.size;
    memmove(start + room, start + chosen.size, tail_bytes);
    size_t part_bytes = LLVMFuzzerMutate(start, chosen.size, room);
    memmove(start + part_bytes, start + room, tail_bytes);
    return size - chosen.size + part_bytes;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    nb_random random = {.key = seed};
    size_t new_size = below(&random, 4) ? mutate_json(data, size, max_size, &random) : 0;
    if (new_size == 0 && below(&random, 4))
        new_size = mutate_part(data, size, max_size, &random);
    return new_size ? new_size : LLVMFuzzerMutate(data, size, max_size);
}
