/* XXH3-128, which names shards and checks transfers. It detects damage, not forgery. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint8_t bytes[16]; /* xxHash's canonical order, as xxh128sum prints it */
} nb_hash;

typedef struct {
    char text[33];
} nb_hash_text;

nb_hash nb_hash_of(const void *data, size_t size_bytes);
bool nb_hash_equal(nb_hash a, nb_hash b);
nb_hash_text nb_hash_hex(nb_hash hash);

/* The hash of bytes that come in pieces. */
typedef struct nb_hasher nb_hasher;

nb_hasher *nb_hasher_new(void);
void nb_hasher_add(nb_hasher *hasher, const void *data, size_t size_bytes);
nb_hash nb_hasher_result(const nb_hasher *hasher);
void nb_hasher_free(nb_hasher *hasher); /* accepts NULL */

/* Writes 2 * size_bytes lower-case digits and a NUL. */
void nb_hex(char *text, const uint8_t *bytes, size_t size_bytes);
