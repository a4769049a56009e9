/* Device memory and pinned host memory. A device's pages are accessible only while it works, and
 * remember which operation touched them last. */
#pragma once

#include <cstddef>

#include "emulator/gpu/vector_clock.h"

namespace emulator
{

/* In place of a device's index. */
constexpr int PINNED_HOST = -1;

enum class access_kind { read, write };

inline const char *verb(access_kind kind)
{
    return kind == access_kind::read ? "reads" : "writes";
}

/* Poisoned and aligned to 256 bytes, or null if the device is full. */
void *allocate(int owner, size_t size_bytes);
/* `start` must be that of a live allocation. Its addresses are never used again. */
void release(void *start);
size_t free_bytes(int device);

/* Who owns the live allocation that starts there; a breach if there is none. */
int owner_of_allocation(const void *start);
bool is_device_memory(const void *address);
bool is_pinned(const void *address);

/* A breach unless the bytes lie within one live allocation of `owner`. `what` names them. */
void require_inside(const char *what, const void *start, size_t size_bytes, int owner);

struct accessor {
    operation_id id;
    const vector_clock *after; /* the operations that are sure to have finished before this one */
    unsigned device_mask;
};

/* Opens the memory of the operation's devices and closes the rest. A zeroed one closes all. */
void set_accessor(const accessor &who);

/* Announces an access by that operation. A breach if the bytes are not its devices', or if another
 * stream's access conflicts with it and nothing orders the two. */
void touch(const void *start, size_t size_bytes, access_kind kind);

} // namespace emulator
