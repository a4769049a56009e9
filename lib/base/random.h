/* Seeded random numbers that are the same on every machine (SplitMix64). */
#pragma once

#include <stdint.h>
#include <sys/random.h>

#include "base/macros.h"

/* Derives an independent key from a key and a value. Chain it to key on several values. */
NB_HOST_DEVICE static inline uint64_t nb_mix(uint64_t key, uint64_t value)
{
    uint64_t z = key + (value + 1) * 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31);
}

/* What a job's seed is used for. The numbers decide the adapter's bytes, so they never change. */
typedef enum {
    NB_RANDOM_ADAPTER = 1,
    NB_RANDOM_SHUFFLE = 2,
    NB_RANDOM_DROPOUT = 3,
    NB_RANDOM_SAMPLING = 4,
    NB_RANDOM_SYNTHETIC = 5, /* made-up weights and tokens */
} nb_random_purpose;

typedef struct {
    uint64_t key;
    uint64_t draws;
} nb_random;

/* `stream` tells apart the sequences of one purpose: an epoch, a step or a tensor. */
static inline nb_random nb_random_start(uint64_t seed, nb_random_purpose purpose, uint64_t stream)
{
    return (nb_random){.key = nb_mix(nb_mix(seed, purpose), stream), .draws = 0};
}

static inline uint64_t nb_random_next(nb_random *random)
{
    return nb_mix(random->key, random->draws++);
}

/* In [0, bound), with a bias below bound / 2^64. */
static inline uint64_t nb_random_below(nb_random *random, uint64_t bound)
{
    return nb_random_next(random) % bound;
}

/* In [0, 1). */
static inline float nb_random_unit(nb_random *random)
{
    return (float)(nb_random_next(random) >> 40) * 0x1p-24F;
}

/* Unpredictable, for names that must not collide. */
static inline uint64_t nb_system_random(void)
{
    uint64_t value = 0;
    ssize_t size = getrandom(&value, sizeof value, 0);
    NB_ASSERT(size == sizeof value);
    return value;
}
