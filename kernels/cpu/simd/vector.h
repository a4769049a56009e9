/* The vector type, and what an instruction set must supply for it. Arithmetic, comparisons and
 * shifts are the compiler's vector operators. The including file defines LANES first. */
#pragma once

#include <math.h>

#include "base/macros.h"
#include "kernels/cpu/routines.h"

#define INLINE static inline __attribute__((always_inline))

/* Marks a loop of constant length that must unroll for its arrays to become registers. Clang does
 * that by itself, and given a count it unrolls too early, before the length is known. */
#if defined(__clang__)
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

enum {
    LINE_BYTES = 64,
    HALF_BYTES = sizeof(uint16_t),
    FLOAT_BYTES = sizeof(float),
    LINE_FLOATS = LINE_BYTES / FLOAT_BYTES,
    VECTOR_HALVES = 2 * LANES,
};

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t ivec __attribute__((vector_size(sizeof(vec)))); /* also a comparison's result */
typedef uint32_t uvec __attribute__((vector_size(sizeof(vec))));

/* -- Supplied by each instruction set -- */

INLINE vec splat(float value);
/* a * b + c, in one rounding where the processor can. */
INLINE vec multiply_add(vec a, vec b, vec c);
/* If either is NaN, the result may be either. */
INLINE vec maximum(vec a, vec b);
/* The first count < LANES values, touching no memory beyond them. Other lanes load as zero. */
INLINE vec load_first(const float *from, int64_t count);
INLINE void store_first(float *to, vec values, int64_t count);
INLINE vec load_bf16(const uint16_t *from);
INLINE vec load_f16(const uint16_t *from);
/* The LANES codes of pairs[LANES / 2], each in the low four bits of a lane. The first code of a
 * pair starts at first_bit, which is 0 or 4. */
INLINE uvec load_codes(const uint8_t *pairs, uint32_t first_bit);
/* The level that each lane's low four bits name, for a constant format: NF4 or MXFP4. */
INLINE vec look_up_levels(uvec codes, nb_weight_format format);
INLINE void transpose_square(vec rows[LANES]);
#ifdef HAS_NF4_SHUFFLES
/* Faster forms for NF4 of look_up_run and look_up_words, in decode.h. */
INLINE void shuffle_nf4_run(vec levels[4], const uint8_t *pairs);
INLINE void shuffle_nf4_words(vec levels[8], uvec words);
#endif
#ifdef HAS_BF16_DOT
/* c + the two products of the bf16 halves of a and b, in each lane. */
INLINE vec dot_pairs(vec a, vec b, vec c);
#endif
#ifdef HAS_BF16_ROUNDING
/* halves = the values of both vectors in bf16. Returns whether those equal round_to_bf16's. */
INLINE bool try_rounding(uvec *halves, vec first, vec second);
INLINE vec round_to_pairs(vec low, vec high);
#endif

/* -- The same for all -- */

INLINE const float *levels_of(nb_weight_format format)
{
    return format == NB_WEIGHT_NF4 ? nb_nf4_levels : nb_mxfp4_levels;
}

/* Asks for the cache line at base + offset_bytes, which may lie outside any object. */
INLINE void prefetch(const void *base, int64_t offset_bytes)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic must stay within an object */
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset_bytes), 0, 2);
}

/* The same, into the first-level cache. */
INLINE void prefetch_near(const void *base, int64_t offset_bytes)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset_bytes), 0, 3);
}

/* The same, for a line that will be written. */
INLINE void prefetch_to_write(const void *base, int64_t offset_bytes)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset_bytes), 1, 3);
}

INLINE vec load(const float *from)
{
    vec values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(float *to, vec values)
{
    memcpy(to, &values, sizeof values);
}

/* For loops over rows of any length: a whole vector, or the `remaining` values if fewer. */
INLINE vec load_up_to(const float *from, int64_t remaining)
{
    return __builtin_expect(remaining >= LANES, 1) ? load(from) : load_first(from, remaining);
}

INLINE void store_up_to(float *to, vec values, int64_t remaining)
{
    if (__builtin_expect(remaining >= LANES, 1))
        store(to, values);
    else
        store_first(to, values, remaining);
}

/* Out of line, so that the loops whose rare last step it is keep their vectors in registers. */
static __attribute__((noinline)) uvec load_some_halves(const uint16_t *from, int64_t count)
{
    uvec words = {0};
    memcpy(&words, from, (size_t)count * sizeof *from);
    return words;
}

/* The bits of `remaining` bf16 values, or of as many as fill the vector. Others load as zero. */
INLINE uvec load_halves_up_to(const uint16_t *from, int64_t remaining)
{
    uvec words = {0};
    if (__builtin_expect(remaining >= VECTOR_HALVES, 1))
        memcpy(&words, from, sizeof words);
    else
        words = load_some_halves(from, remaining);
    return words;
}

INLINE vec load_bf16_up_to(const uint16_t *from, int64_t remaining)
{
    if (__builtin_expect(remaining >= LANES, 1))
        return load_bf16(from);
    uint16_t padded[VECTOR_HALVES];
    uvec words = load_some_halves(from, remaining);
    memcpy(padded, &words, sizeof padded);
    return load_bf16(padded);
}

/* From a matrix in fp32 or bf16. */
INLINE vec load_either(nb_tensor t, int64_t row, int64_t col, int64_t remaining)
{
    int64_t at = row * t.stride + col;
    return t.dtype == NB_F32 ? load_up_to((const float *)t.data + at, remaining)
                             : load_bf16_up_to((const uint16_t *)t.data + at, remaining);
}

INLINE ivec load_integers(const int32_t *from)
{
    ivec values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE ivec lane_numbers(void)
{
    static const int32_t numbers[NB_MAX_LANES] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
    return load_integers(numbers);
}

INLINE vec choose(ivec condition, vec if_true, vec if_false)
{
    return (vec)((condition & (ivec)if_true) | (~condition & (ivec)if_false));
}

#define UPPER_HALF 0xffff0000U

/* Leaves the nearest bf16, ties to even, in the upper half of each lane, and anything below it. */
INLINE uvec round_to_bf16(vec x)
{
    uvec bits = (uvec)x;
    /* Rounding could carry a NaN into the sign. */
    ivec is_nan = x != x; /* NOLINT(misc-redundant-expression) */
    return (uvec)choose(is_nan, splat(NAN), (vec)(bits + 0x7fffU + (bits >> 16 & 1)));
}

#ifndef HAS_BF16_ROUNDING
/* Words for a product, of the nearest bf16 to each lane of both. */
INLINE vec round_to_pairs(vec low, vec high)
{
    return (vec)(round_to_bf16(low) >> 16 | (round_to_bf16(high) & UPPER_HALF));
}
#endif

/* Rounds and stores the values of both vectors, or the `remaining` ones if fewer. */
INLINE void store_bf16_up_to(uint16_t *to, vec first, vec second, int64_t remaining)
{
#ifdef HAS_BF16_ROUNDING
    uvec words;
    if (__builtin_expect(remaining >= VECTOR_HALVES && try_rounding(&words, first, second), 1)) {
        memcpy(to, &words, sizeof words);
        return;
    }
#endif
    typedef uint16_t halves __attribute__((vector_size(LANES * sizeof(uint16_t))));
    halves rounded[2] = {__builtin_convertvector(round_to_bf16(first) >> 16, halves),
                         __builtin_convertvector(round_to_bf16(second) >> 16, halves)};
    if (__builtin_expect(remaining >= VECTOR_HALVES, 1)) {
        memcpy(to, &rounded[0], sizeof(halves));
        memcpy(to + LANES, &rounded[1], sizeof(halves));
    } else {
        memcpy(to, rounded, (size_t)remaining * sizeof *to);
    }
}

INLINE vec magnitude(vec x)
{
    return (vec)((ivec)x & INT32_MAX);
}

INLINE float sum_lanes(vec values)
{
    float lanes[LANES];
    store(lanes, values);
    UNROLLED
    for (int half = LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[half + i];
    return lanes[0];
}

/* e^x for x < 88, within two units in the last place. NaN stays NaN.
 *
 * Results below e^-44, about 2^-63, are zero. They vanish in any sum with the softmax's largest
 * term, and products of them would be subnormal, which some processors take 100 cycles over. */
INLINE vec exponential(vec x)
{
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves it in the low bits. */
    const vec rounder = splat(0x1.8p23F + 127);
    vec biased = multiply_add(x, splat(1.44269504F), rounder);
    vec n = biased - rounder;
    vec r = multiply_add(n, splat(-0.693359375F), x); /* ln 2 in two parts, the first exact */
    r = multiply_add(n, splat(2.12194440e-4F), r);

    /* Taylor's series, whose next term is below 6e-9 for |r| < ln 2 / 2. */
    static const float coefficients[] = {1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1, 1};
    vec series = splat(1 / 5040.0F);
    UNROLLED
    for (size_t i = 0; i < NB_COUNT(coefficients); i++)
        series = multiply_add(series, r, splat(coefficients[i]));
    return (vec)((ivec)(series * (vec)((uvec)biased << 23)) & ~(x < -44.0F));
}
