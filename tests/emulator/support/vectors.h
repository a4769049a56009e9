/* What the emulator's two matrix products share. */
#pragma once

#include <cstdint>

/* Compiles a function for AVX2 as well. Without contraction, both versions give the same bits. */
#if defined(__x86_64__) && !defined(__clang__)
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define ALSO_FOR_AVX2
#endif

namespace emulator
{

using float8 = float __attribute__((vector_size(32), aligned(4), may_alias));

inline float from_bf16(uint32_t low_half)
{
    return __builtin_bit_cast(float, low_half << 16);
}

} // namespace emulator
