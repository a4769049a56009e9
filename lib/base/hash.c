#include "base/hash.h"

#include <string.h>
#include <xxhash.h>

#include "base/macros.h"

static nb_hash canonical(XXH128_hash_t value)
{
    XXH128_canonical_t ordered;
    XXH128_canonicalFromHash(&ordered, value);
    nb_hash hash;
    memcpy(hash.bytes, ordered.digest, sizeof hash.bytes);
    return hash;
}

nb_hash nb_hash_of(const void *data, size_t size_bytes)
{
    return canonical(XXH3_128bits(data, size_bytes));
}

bool nb_hash_equal(nb_hash a, nb_hash b)
{
    return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}

nb_hash_text nb_hash_hex(nb_hash hash)
{
    nb_hash_text out;
    nb_hex(out.text, hash.bytes, sizeof hash.bytes);
    return out;
}

nb_hasher *nb_hasher_new(void)
{
    XXH3_state_t *state = XXH3_createState();
    NB_ASSERT(state);
    XXH3_128bits_reset(state);
    return (nb_hasher *)state;
}

void nb_hasher_add(nb_hasher *hasher, const void *data, size_t size_bytes)
{
    XXH3_128bits_update((XXH3_state_t *)hasher, data, size_bytes);
}

nb_hash nb_hasher_result(const nb_hasher *hasher)
{
    return canonical(XXH3_128bits_digest((const XXH3_state_t *)hasher));
}

void nb_hasher_free(nb_hasher *hasher)
{
    XXH3_freeState((XXH3_state_t *)hasher);
}

void nb_hex(char *text, const uint8_t *bytes, size_t size_bytes)
{
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < size_bytes; i++) {
        text[2 * i] = digits[bytes[i] >> 4];
        text[2 * i + 1] = digits[bytes[i] & 15];
    }
    text[2 * size_bytes] = '\0';
}
