#include "rpc/gradient_codec.h"

#include <string.h>

#include "base/fixed_point.h"
#include "base/macros.h"

enum { BLOCK_VALUES = 128 };

static size_t payload_bytes(size_t count, unsigned width)
{
    return NB_CEIL_DIV(count * width, 8);
}

size_t nb_gradient_packed_limit(size_t count)
{
    return NB_CEIL_DIV(count, BLOCK_VALUES) + payload_bytes(count, 64);
}

static size_t pack_block(uint8_t *packed, const int64_t *values, size_t count)
{
    uint64_t codes[BLOCK_VALUES], all_bits = 0;
    for (size_t i = 0; i < count; i++) {
        codes[i] = ((uint64_t)values[i] << 1) ^ (0 - ((uint64_t)values[i] >> 63));
        all_bits |= codes[i];
    }
    unsigned width = all_bits ? 64 - (unsigned)__builtin_clzll(all_bits) : 0;

    uint64_t words[BLOCK_VALUES + 1], word = 0;
    size_t word_count = 0;
    for (size_t i = 0, filled = 0; i < count; i++) {
        word |= codes[i] << filled;
        if (filled + width >= 64) {
            words[word_count++] = word;
            word = codes[i] >> 1 >> (63 - filled); /* in two steps, as `filled` may be 0 */
        }
        filled = (filled + width) % 64;
    }
    words[word_count] = word;

    packed[0] = (uint8_t)width;
    memcpy(packed + 1, words, payload_bytes(count, width));
    return 1 + payload_bytes(count, width);
}

size_t nb_gradient_pack(uint8_t *packed, const int64_t *values, size_t count)
{
    size_t size_bytes = 0;
    for (size_t first = 0; first < count; first += BLOCK_VALUES)
        size_bytes +=
            pack_block(packed + size_bytes, values + first, NB_MIN(count - first, BLOCK_VALUES));
    return size_bytes;
}

bool nb_gradient_is_valid(const uint8_t *packed, size_t size_bytes, size_t count)
{
    size_t at = 0;
    for (size_t first = 0; first < count; first += BLOCK_VALUES) {
        if (at >= size_bytes || packed[at] > 64)
            return false;
        at += 1 + payload_bytes(NB_MIN(count - first, BLOCK_VALUES), packed[at]);
    }
    return at == size_bytes;
}

static size_t unpack_block(int64_t *values, const uint8_t *packed, size_t count)
{
    unsigned width = packed[0];
    size_t size_bytes = payload_bytes(count, width);
    /* Every value reads two words, so zeros follow the payload. */
    uint64_t words[BLOCK_VALUES + 2];
    words[size_bytes / 8] = words[size_bytes / 8 + 1] = 0;
    memcpy(words, packed + 1, size_bytes);

    uint64_t mask = width == 64 ? UINT64_MAX : (UINT64_C(1) << width) - 1;
    for (size_t i = 0; i < count; i++) {
        size_t word = i * width / 64, shift = i * width % 64;
        uint64_t code = (words[word] >> shift | words[word + 1] << 1 << (63 - shift)) & mask;
        values[i] = (int64_t)((code >> 1) ^ (0 - (code & 1)));
    }
    return 1 + size_bytes;
}

bool nb_gradient_add(int64_t *sum, const uint8_t *packed, size_t count)
{
    for (size_t first = 0; first < count; first += BLOCK_VALUES) {
        int64_t values[BLOCK_VALUES];
        size_t block_count = NB_MIN(count - first, BLOCK_VALUES);
        packed += unpack_block(values, packed, block_count);
        if (!nb_add_exactly(sum + first, values, (int64_t)block_count))
            return false;
    }
    return true;
}
