#include "emulator/gpu/shared_memory.h"

#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <utility>

#include "emulator/intrinsics.h"
#include "emulator/support/pages.h"

namespace emulator
{

char *const shared_window = reserve_pages(SHARED_WINDOW_BYTES);

namespace
{

constexpr size_t CAPACITY_BYTES = 256 << 10;
constexpr size_t CHUNK_BYTES = 16;

/* Who accessed a byte, and when. Time advances at every barrier. */
struct stamp {
    uint16_t time;
    uint8_t warp, lane;
};
enum : uint8_t { SEVERAL = 32, WHOLE_WARP = 33 }; /* in place of a warp or a lane */
constexpr uint16_t IN_FLIGHT = UINT16_MAX;        /* in place of a time */

struct byte_history {
    stamp write, read;
};

char *const memory = shared_window + SHARED_WINDOW_BYTES / 2;
size_t memory_bytes;
byte_history history[CAPACITY_BYTES];
uint16_t now, block_barrier_time, warp_barrier_time[32];
/* For each thread: its writes before this time are published, or will be at the next barrier. */
uint16_t published_time[1024], publishing_time[1024];
bool is_publishing;

uint64_t bits(byte_history entry)
{
    return __builtin_bit_cast(uint64_t, entry);
}

/* When time runs out, the past is forgotten, which can hide a race but never invents one. */
uint16_t tick()
{
    if (now == IN_FLIGHT - 1) {
        memset(history, 0, sizeof history);
        memset(warp_barrier_time, 0, sizeof warp_barrier_time);
        now = block_barrier_time = 1;
        std::fill_n(published_time, std::size(published_time), now);
        std::fill_n(publishing_time, std::size(publishing_time), now);
    }
    return ++now;
}

stamp stamp_of(unsigned rank)
{
    return {now, uint8_t(rank / 32), uint8_t(rank % 32)};
}

/* A warp's ldmatrix is over, for all of its lanes, once any of them goes on. */
bool precedes(stamp earlier, stamp later)
{
    if (earlier.time < block_barrier_time)
        return true;
    return earlier.warp == later.warp && (earlier.time < warp_barrier_time[later.warp] ||
                                          earlier.lane == later.lane || earlier.lane == WHOLE_WARP);
}

[[noreturn]] void report_race(size_t offset, access_kind kind, stamp me, stamp other,
                              const char *deed)
{
    char who[32] = "another thread";
    if (other.warp != SEVERAL && other.lane < SEVERAL)
        snprintf(who, sizeof who, "thread %d", other.warp * 32 + other.lane);
    breach("%s byte %zu of shared memory, which %s %s, with no %s between them", verb(kind), offset,
           who, deed, other.warp == me.warp ? "__syncwarp or __syncthreads" : "__syncthreads");
}

/* One stamp that a later write must follow if it must follow both of these reads. */
stamp merge_reads(stamp earlier, stamp me)
{
    if (precedes(earlier, me))
        return me;
    if (earlier.warp != me.warp)
        return {now, SEVERAL, SEVERAL};
    return me.lane == WHOLE_WARP ? earlier : stamp{now, me.warp, SEVERAL};
}

inline byte_history after_access(size_t offset, access_kind kind, stamp me)
{
    byte_history past = history[offset];
    if (past.write.time == IN_FLIGHT)
        breach("%s byte %zu of shared memory before the cp.async to it has been waited for",
               verb(kind), offset);
    if (!precedes(past.write, me))
        report_race(offset, kind, me, past.write, "wrote");
    if (kind == access_kind::read)
        return {past.write, merge_reads(past.read, me)};
    if (!precedes(past.read, me))
        report_race(offset, kind, me, past.read, "read");
    return {me, {}};
}

size_t checked_offset(const void *start, size_t size_bytes, access_kind kind)
{
    size_t offset = uintptr_t(start) - uintptr_t(memory);
    if (!is_shared_address(start))
        breach("%p is not an address in shared memory", start);
    if (offset > memory_bytes || size_bytes > memory_bytes - offset)
        breach("%s shared memory out of bounds: %zu bytes at offset %td of %zu", verb(kind),
               size_bytes, ptrdiff_t(offset), memory_bytes);
    return offset;
}

size_t checked_chunk_offset(const void *start, access_kind kind)
{
    size_t offset = checked_offset(start, CHUNK_BYTES, kind);
    if (offset % CHUNK_BYTES != 0)
        breach("offset %zu of shared memory is not aligned to 16 bytes", offset);
    return offset;
}

/* Bytes that are accessed together nearly always have one history, so the first can stand for all.
 */
inline void record(size_t offset, size_t size_bytes, access_kind kind, stamp me)
{
    byte_history *entries = history + offset;
    uint64_t differences = 0;
    for (size_t i = 0; i < size_bytes; i++)
        differences |= bits(entries[i]) ^ bits(entries[0]);
    if (differences == 0) {
        std::fill_n(entries, size_bytes, after_access(offset, kind, me));
        return;
    }
    for (size_t i = 0; i < size_bytes; i++)
        entries[i] = after_access(offset + i, kind, me);
}

} // namespace

void reset_shared_memory(size_t size_bytes)
{
    if (now == 0)
        set_accessible(memory, CAPACITY_BYTES, true);
    if (now == 0 || size_bytes != memory_bytes) {
        ASAN_POISON_MEMORY_REGION(memory, CAPACITY_BYTES);
        ASAN_UNPOISON_MEMORY_REGION(memory, size_bytes);
    }
    memory_bytes = size_bytes;
    memset(memory, POISON, size_bytes);
    note_block_barrier();
}

void note_block_barrier()
{
    block_barrier_time = tick();
    if (std::exchange(is_publishing, false))
        memcpy(published_time, publishing_time, sizeof published_time);
}

void note_warp_barrier(unsigned warp)
{
    warp_barrier_time[warp] = tick();
}

void touch_shared(unsigned rank, const void *start, size_t size_bytes, access_kind kind)
{
    record(checked_offset(start, size_bytes, kind), size_bytes, kind, stamp_of(rank));
}

void touch_matrix_row(unsigned rank, const void *row)
{
    stamp warp = {now, uint8_t(rank / 32), WHOLE_WARP};
    record(checked_chunk_offset(row, access_kind::read), CHUNK_BYTES, access_kind::read, warp);
}

const void *touch_for_wgmma(unsigned rank, uint32_t address)
{
    const char *row = memory + address;
    touch_matrix_row(rank, row);
    const stamp write = history[address].write;
    if (write.time > 0 && write.time >= published_time[write.warp * 32 + write.lane])
        breach("wgmma reads byte %u of shared memory, which thread %d has not published", address,
               write.warp * 32 + write.lane);
    return row;
}

void note_publication(unsigned rank)
{
    publishing_time[rank] = tick();
    is_publishing = true;
}

void begin_async_write(unsigned rank, void *start)
{
    size_t offset = checked_chunk_offset(start, access_kind::write);
    record(offset, CHUNK_BYTES, access_kind::write, stamp_of(rank));
    std::fill_n(history + offset, CHUNK_BYTES, byte_history{{IN_FLIGHT, SEVERAL, SEVERAL}, {}});
    memset(start, POISON, CHUNK_BYTES);
}

void end_async_write(unsigned rank, const void *start)
{
    size_t offset = uintptr_t(start) - uintptr_t(memory);
    std::fill_n(history + offset, CHUNK_BYTES, byte_history{stamp_of(rank), {}});
}

} // namespace emulator

void *shared_memory()
{
    return emulator::memory;
}

uint32_t shared_address(const void *pointer)
{
    return uint32_t(emulator::checked_offset(pointer, 0, emulator::access_kind::read));
}
