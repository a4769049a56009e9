/* nb_weight_decode, a vector at a time. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum { BLOCK_BYTES = NB_NF4_BLOCK_VALUES / 2 };

INLINE vec decode_codes(const uint8_t *pairs, float scale)
{
    return look_up_levels(load_codes(pairs)) * scale;
}

/* Whole vectors within a block are looked up; the definition does the values between them. */
INLINE void decode_nf4(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint8_t *pairs = w->values;
    for (int64_t i = first, end = first + count; i < end;) {
        int64_t block = i / NB_NF4_BLOCK_VALUES;
        int64_t run = NB_MIN((block + 1) * NB_NF4_BLOCK_VALUES, end) - i;
        float scale = nb_nf4_block_scale(w, block);
        if (run == NB_NF4_BLOCK_VALUES) {
            UNROLLED
            for (int64_t j = 0; j < NB_NF4_BLOCK_VALUES; j += LANES)
                store(out + j, decode_codes(pairs + block * BLOCK_BYTES + j / 2, scale));
        } else if (run >= LANES && i % 2 == 0) {
            run = LANES;
            store(out, decode_codes(pairs + i / 2, scale));
        } else {
            run = i % 2 ? 1 : run;
            nb_weight_decode(out, w, i, run);
        }
        i += run;
        out += run;
    }
}

static void decode(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint16_t *halves = w->values;
    int64_t i = 0;
    if (w->format == NB_WEIGHT_NF4) {
        decode_nf4(out, w, first, count);
        return;
    }
    for (; w->format == NB_WEIGHT_BF16 && i + LANES <= count; i += LANES)
        store(out + i, load_bf16(halves + first + i));
    for (; w->format == NB_WEIGHT_F16 && i + LANES <= count; i += LANES)
        store(out + i, load_f16(halves + first + i));
    if (i < count)
        nb_weight_decode(out + i, w, first + i, count - i);
}
