/* A thread of the running block, as the scheduler and the instructions share it. */
#pragma once

#include <vector>

#include "emulator/gpu/fiber.h"
#include "emulator/intrinsics.h"

namespace emulator
{

constexpr unsigned WARP_LANES = 32;
constexpr unsigned ALL_LANES = ~0U;

struct gpu_thread;

/* Where a thread waits for others. */
struct meeting_point {
    const char *name;
    /* Runs once all `lanes` of the warp have come. Null for those that are not a warp's. */
    void (*execute)(gpu_thread *warp, unsigned lanes);
};

struct async_copy {
    void *to;
    const void *from; /* null for zeros */
    unsigned group;
};

struct gpu_thread {
    fiber context;
    gpu_thread *next; /* the lane that runs when this one stops; null for the scheduler */
    uint3 index;
    unsigned rank; /* in the block */

    const meeting_point *waits_at;
    unsigned mask; /* of the lanes that it waits for */
    /* The operands of the instruction there. */
    unsigned source_lane;
    const void *a, *b;
    void *result;

    std::vector<async_copy> copies; /* in flight, oldest first */
    unsigned committed_groups;
    std::vector<async_product> products; /* likewise */
    unsigned committed_products;
    bool has_wgmma_fence; /* since its last wait */
};

extern gpu_thread *running_thread;

/* Suspends the running thread until the lanes of `mask` have met at `point`. */
void meet(const meeting_point &point, unsigned mask);

/* Completes the thread's copies of the groups before `end_group`. */
void land_copies(gpu_thread &thread, unsigned end_group);

} // namespace emulator
