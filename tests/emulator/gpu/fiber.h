/* A stack for each thread of a block. swapcontext would make a system call at every switch. */
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__SANITIZE_ADDRESS__)
#define EMULATOR_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define EMULATOR_ASAN 1
#endif
#endif

extern "C" void emulator_switch_stack(void **save, void *load);

namespace emulator
{

constexpr unsigned MAX_FIBERS = 1024;
constexpr size_t FIBER_STACK_BYTES = 256 << 10;

/* A zeroed one stands for the host thread that switches away from it. */
struct fiber {
    void *stack_pointer;
    /* For AddressSanitizer, which must be told of every switch. */
    const void *stack_bottom;
    size_t stack_bytes;
    void *fake_stack;
};

/* All stacks are one mapping, made at load. */
extern char *const fiber_stacks;

inline bool is_on_fiber_stack(const void *address)
{
    return uintptr_t(address) - uintptr_t(fiber_stacks) < MAX_FIBERS * FIBER_STACK_BYTES;
}

/* The first switch to the result calls `entry`, which calls enter_fiber first and never returns. */
fiber make_fiber(unsigned index, void (*entry)());

#ifdef EMULATOR_ASAN
void enter_fiber();
void switch_fiber(fiber &from, const fiber &to);
#else
inline void enter_fiber()
{
}

inline void switch_fiber(fiber &from, const fiber &to)
{
    emulator_switch_stack(&from.stack_pointer, to.stack_pointer);
}
#endif

} // namespace emulator
