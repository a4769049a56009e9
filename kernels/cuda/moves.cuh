/* Small copies of any alignment, several in one launch. */
#pragma once

#include "kernels/cuda/stream.cuh"

namespace nb
{

/* to = from, or its transpose; each is bf16 or fp32. Where `to` is the larger, the rest is zero. */
struct rearrangement {
    nb_tensor to, from;
    bool transposes = false;
};

struct rearrangements {
    rearrangement list[3 * NB_MAX_LINEAR_PARTS];
    unsigned count = 0;

    void add(const rearrangement &r)
    {
        NB_ASSERT(count < NB_COUNT(list));
        list[count++] = r;
    }
};

void rearrange(nb_stream *s, const rearrangements &all);

} // namespace nb
