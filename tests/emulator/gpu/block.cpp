/* A warp runs all the way to the next __syncthreads before another starts, and a lane all the way
 * to the next warp instruction, so threads drift as far apart as they may. */
#include "emulator/gpu/block.h"

#include <cstring>

#include "emulator/gpu/shared_memory.h"
#include "emulator/gpu/thread.h"
#include "emulator/support/settings.h"

namespace emulator
{

uint3 thread_index __asm__("emulator_thread_index");
uint3 block_index __asm__("emulator_block_index");
dim3 block_size __asm__("emulator_block_size");
dim3 grid_size __asm__("emulator_grid_size");

gpu_thread *running_thread;

namespace
{

const meeting_point BLOCK_BARRIER = {"__syncthreads", nullptr};
const meeting_point EXIT = {"the kernel's end", nullptr};

gpu_thread threads[MAX_FIBERS];
unsigned fiber_count;
fiber scheduler;

/* Static, as kernels may read the module's own memory but no other of the host's. */
alignas(64) char closure[8192];
void (*run_thread)(const void *closure);

/* A fiber serves the thread of its rank in one block after another. */
[[noreturn]] void fiber_main()
{
    enter_fiber();
    for (;;) {
        run_thread(closure);
        meet(EXIT, 0);
    }
}

inline void resume(fiber &from, gpu_thread &thread)
{
    running_thread = &thread;
    thread_index = thread.index;
    switch_fiber(from, thread.context);
}

/* Lanes hand over to each other, which takes half the switches of going through the scheduler. */
void run_lanes(gpu_thread *warp, unsigned lanes, const std::vector<uint32_t> &order)
{
    gpu_thread *first = nullptr;
    for (size_t i = WARP_LANES; i-- > 0;) {
        if (lanes >> order[i] & 1) {
            warp[order[i]].next = first;
            first = &warp[order[i]];
        }
    }
    if (first)
        resume(scheduler, *first);
}

/* Those of `lanes` that wait at the same point, and for the same lanes, as `thread`. */
unsigned lanes_waiting_like(const gpu_thread &thread, const gpu_thread *warp, unsigned lanes)
{
    unsigned alike = 0;
    for (unsigned lane = 0; lane < WARP_LANES; lane++)
        alike |= unsigned(warp[lane].waits_at == thread.waits_at && warp[lane].mask == thread.mask)
                 << lane;
    return alike & lanes;
}

/* Executes each instruction that has all its lanes, and returns those lanes. Takes the lanes that
 * have exited out of `alive`: nobody waits for them. */
unsigned execute_meetings(gpu_thread *warp, unsigned &alive)
{
    struct gathering {
        const gpu_thread *first;
        unsigned lanes;
    } gatherings[WARP_LANES];
    unsigned count = 0;
    for (unsigned rest = alive; rest != 0;) {
        const gpu_thread &first = warp[__builtin_ctz(rest)];
        unsigned lanes = lanes_waiting_like(first, warp, rest);
        if (first.waits_at == &EXIT)
            alive &= ~lanes;
        else if (first.waits_at != &BLOCK_BARRIER)
            gatherings[count++] = {&first, lanes};
        rest &= ~lanes;
    }

    unsigned released = 0;
    for (unsigned i = 0; i < count; i++) {
        if (gatherings[i].lanes == (gatherings[i].first->mask & alive)) {
            gatherings[i].first->waits_at->execute(warp, gatherings[i].lanes);
            released |= gatherings[i].lanes;
        }
    }
    if (count > 0 && released == 0) {
        const gpu_thread &first = *gatherings[0].first;
        const gpu_thread &absent = warp[__builtin_ctz(first.mask & alive & ~gatherings[0].lanes)];
        breach("a warp diverges: thread %u waits at %s for thread %u, which waits at %s",
               first.rank, first.waits_at->name, absent.rank, absent.waits_at->name);
    }
    return released;
}

/* Runs the warp until each of its lanes has exited or waits at __syncthreads. */
void run_warp(gpu_thread *warp, unsigned &alive)
{
    static std::vector<uint32_t> order;
    arrange(order, WARP_LANES);
    for (unsigned ready = alive; ready != 0; ready = execute_meetings(warp, alive))
        run_lanes(warp, ready, order);
}

void prepare_threads(dim3 size, unsigned *alive)
{
    unsigned rank = 0;
    for (unsigned z = 0; z < size.z; z++) {
        for (unsigned y = 0; y < size.y; y++) {
            for (unsigned x = 0; x < size.x; x++, rank++) {
                if (rank == fiber_count)
                    threads[fiber_count++].context = make_fiber(rank, fiber_main);
                threads[rank].index = {x, y, z};
                threads[rank].rank = rank;
                threads[rank].committed_groups = 0;
                threads[rank].committed_products = 0;
                threads[rank].has_wgmma_fence = false;
                alive[rank / WARP_LANES] |= 1U << rank % WARP_LANES;
            }
        }
    }
}

} // namespace

void meet(const meeting_point &point, unsigned mask)
{
    gpu_thread &self = *running_thread;
    self.waits_at = &point;
    self.mask = mask;
    if (self.next)
        resume(self.context, *self.next);
    else
        switch_fiber(self.context, scheduler);
}

void run_block(const kernel_launch &launch, uint3 index)
{
    block_index = index;
    block_size = launch.block;
    grid_size = launch.grid;
    run_thread = launch.run_thread;
    memcpy(closure, launch.closure, launch.closure_bytes);
    reset_shared_memory(launch.shared_bytes);

    unsigned thread_count = launch.block.x * launch.block.y * launch.block.z;
    unsigned alive[MAX_FIBERS / WARP_LANES] = {}; /* a mask of lanes for each warp */
    prepare_threads(launch.block, alive);

    static std::vector<uint32_t> order;
    for (bool is_over = false; !is_over; note_block_barrier()) {
        is_over = true;
        arrange(order, (thread_count + WARP_LANES - 1) / WARP_LANES);
        for (size_t warp : order) {
            run_warp(&threads[warp * WARP_LANES], alive[warp]);
            is_over = is_over && alive[warp] == 0;
        }
    }
    for (unsigned rank = 0; rank < thread_count; rank++) {
        if (!threads[rank].copies.empty())
            land_copies(threads[rank], UINT32_MAX);
        if (!threads[rank].products.empty())
            breach("thread %u ends before its wgmma has been waited for", rank);
    }
}

} // namespace emulator

void __trap()
{
    emulator::breach("traps");
}

void __syncthreads()
{
    emulator::meet(emulator::BLOCK_BARRIER, 0);
}
