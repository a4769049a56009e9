/* Address space that costs nothing until it is touched. */
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "emulator/support/breach.h"

namespace emulator
{

/* NaN as bf16, fp16 and fp32, and -1 as an index. */
constexpr int POISON = 0xff;

inline size_t page_bytes()
{
    return size_t(sysconf(_SC_PAGESIZE));
}

/* Inaccessible and zero. Given `at`, it replaces the pages there. */
inline char *reserve_pages(size_t size_bytes, void *at = nullptr)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    void *pages = mmap(at, size_bytes, PROT_NONE, flags, -1, 0);
    if (pages == MAP_FAILED)
        breach("the host refused %zu bytes of address space: %s", size_bytes, strerror(errno));
    return static_cast<char *>(pages);
}

inline void set_accessible(void *pages, size_t size_bytes, bool accessible)
{
    if (mprotect(pages, size_bytes, accessible ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
        breach("the host refused to protect %zu bytes: %s", size_bytes, strerror(errno));
}

} // namespace emulator
