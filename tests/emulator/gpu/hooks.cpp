/* Kernels are compiled with the instrumentation of ThreadSanitizer and UBSan, but linked with these
 * functions in place of their run-time libraries. So the emulator sees every load and store. */
#include "emulator/gpu/shared_memory.h"
#include "emulator/gpu/thread.h"

/* The linker puts these at the two ends of the module. */
extern "C" const char __ehdr_start[], _end[];

namespace emulator
{
namespace
{

/* Where __constant__ tables, literals and the launch's arguments are. */
bool is_in_module(const void *address)
{
    return uintptr_t(address) >= uintptr_t(__ehdr_start) && uintptr_t(address) < uintptr_t(_end);
}

inline void on_access(const void *address, size_t size_bytes, access_kind kind)
{
    if (is_on_fiber_stack(address) || is_in_module(address))
        return;
    char local = 0;
    bool is_host_code = !is_on_fiber_stack(&local);
    if (is_host_code || is_reporting)
        return;
    if (is_shared_address(address))
        touch_shared(running_thread->rank, address, size_bytes, kind);
    else
        touch(address, size_bytes, kind);
}

/* The start of what UBSan says about a bad pointer. */
struct pointer_check {
    const char *file;
    uint32_t line, column;
    const void *type;
    uint8_t log_alignment;
};

} // namespace
} // namespace emulator

using namespace emulator;

#define ACCESS_HOOKS(size)                            \
    void __tsan_read##size(void *address)             \
    {                                                 \
        on_access(address, size, access_kind::read);  \
    }                                                 \
    void __tsan_write##size(void *address)            \
    {                                                 \
        on_access(address, size, access_kind::write); \
    }

/* Host code in a .cu file uses atomics too, if only within the C++ library. */
#define UPDATE_HOOK(bits, name, builtin)                                                       \
    uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t *at, uint##bits##_t value, int) \
    {                                                                                          \
        return builtin(at, value, __ATOMIC_SEQ_CST);                                           \
    }

#define ATOMIC_HOOKS(bits)                                                          \
    uint##bits##_t __tsan_atomic##bits##_load(const uint##bits##_t *at, int)        \
    {                                                                               \
        return __atomic_load_n(at, __ATOMIC_SEQ_CST);                               \
    }                                                                               \
    void __tsan_atomic##bits##_store(uint##bits##_t *at, uint##bits##_t value, int) \
    {                                                                               \
        __atomic_store_n(at, value, __ATOMIC_SEQ_CST);                              \
    }                                                                               \
    UPDATE_HOOK(bits, exchange, __atomic_exchange_n)                                \
    UPDATE_HOOK(bits, fetch_add, __atomic_fetch_add)                                \
    UPDATE_HOOK(bits, fetch_sub, __atomic_fetch_sub)                                \
    UPDATE_HOOK(bits, fetch_or, __atomic_fetch_or)

#define OVERFLOW_HOOK(name, noun)                                       \
    void __ubsan_handle_##name##_overflow_abort(void *, void *, void *) \
    {                                                                   \
        breach("a signed " noun " overflows");                          \
    }

extern "C" {

ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
ATOMIC_HOOKS(8)
ATOMIC_HOOKS(32)
ATOMIC_HOOKS(64)
OVERFLOW_HOOK(add, "sum")
OVERFLOW_HOOK(sub, "difference")
OVERFLOW_HOOK(mul, "product")
OVERFLOW_HOOK(divrem, "quotient")

void __tsan_read_range(void *address, size_t size_bytes)
{
    on_access(address, size_bytes, access_kind::read);
}

void __tsan_write_range(void *address, size_t size_bytes)
{
    on_access(address, size_bytes, access_kind::write);
}

void __tsan_init()
{
}

void __tsan_vptr_update(void *, void *)
{
}

void __ubsan_handle_negate_overflow_abort(void *, void *)
{
    breach("a signed negation overflows");
}

void __ubsan_handle_out_of_bounds_abort(void *, void *)
{
    breach("an index is out of its array's bounds");
}

void __ubsan_handle_type_mismatch_v1_abort(void *check, void *address)
{
    breach("%p is not aligned to %d bytes, as its type must be", address,
           1 << static_cast<const pointer_check *>(check)->log_alignment);
}

} // extern "C"
