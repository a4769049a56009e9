/* The running block's shared memory. Each byte remembers its last writer and readers, so a race is
 * found in whichever order the threads happen to run. */
#pragma once

#include <cstddef>
#include <cstdint>

#include "emulator/gpu/memory.h"

namespace emulator
{

/* Far more than any card has, with the memory in the middle, so that a stray address is still
 * recognized as a shared one. */
constexpr size_t SHARED_WINDOW_BYTES = 4 << 20;
extern char *const shared_window;

inline bool is_shared_address(const void *address)
{
    return uintptr_t(address) - uintptr_t(shared_window) < SHARED_WINDOW_BYTES;
}

/* Gives a new block poisoned memory. */
void reset_shared_memory(size_t size_bytes);

/* These alone order accesses by different threads. */
void note_block_barrier();
void note_warp_barrier(unsigned warp);

/* Each announces an access by the block's thread of that rank: a breach if it is out of bounds or
 * races. */
void touch_shared(unsigned rank, const void *start, size_t size_bytes, access_kind kind);
/* The 16 bytes that ldmatrix reads on behalf of the thread's whole warp. */
void touch_matrix_row(unsigned rank, const void *row);
/* The same for wgmma, which sees only what its writer has published before a barrier. */
const void *touch_for_wgmma(unsigned rank, uint32_t address);
void note_publication(unsigned rank);
/* From the one call to the other, 16 bytes belong to cp.async, and nobody may touch them. */
void begin_async_write(unsigned rank, void *start);
void end_async_write(unsigned rank, const void *start);

} // namespace emulator
