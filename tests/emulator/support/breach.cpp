#include "emulator/support/breach.h"

#include <backtrace.h>
#include <cxxabi.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "emulator/gpu/fiber.h"
#include "emulator/intrinsics.h"

namespace emulator
{
namespace
{

thread_local const activity *current_activity;

/* Without symbols, a report only says less. */
void ignore_error(void *, const char *, int)
{
}

backtrace_state *debug_information()
{
    static backtrace_state *state = backtrace_create_state(nullptr, 1, ignore_error, nullptr);
    return state;
}

/* "void nb::(anonymous namespace)::f<int>(int)" becomes "nb::f<int>". */
std::string without_signature(std::string name)
{
    for (const char *noise : {"(anonymous namespace)::", "void "}) {
        for (size_t at = name.find(noise); at != std::string::npos; at = name.find(noise))
            name.erase(at, strlen(noise));
    }
    int depth = 0;
    for (size_t i = 0; i < name.size(); i++) {
        depth += (name[i] == '<') - (name[i] == '>');
        if (name[i] == '(' && depth == 0)
            return name.substr(0, i);
    }
    return name;
}

void store_name(void *name, uintptr_t, const char *symbol, uintptr_t, uintptr_t)
{
    if (!symbol)
        return;
    char *demangled = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
    *static_cast<std::string *>(name) = without_signature(demangled ? demangled : symbol);
    free(demangled);
}

int print_if_cuda_source(void *, uintptr_t, const char *file, int line, const char *)
{
    const char *extension = file ? strrchr(file, '.') : nullptr;
    if (extension && strncmp(extension, ".cu", 3) == 0)
        fprintf(stderr, "    at %s:%d\n", file, line);
    return 0;
}

void print_activity(const activity &doing)
{
    if (!doing.kernel) {
        fprintf(stderr, "%s: ", doing.call);
        return;
    }
    fprintf(stderr, "%s %s", doing.call, kernel_name(doing.kernel));
    if (is_on_fiber_stack(__builtin_frame_address(0)))
        fprintf(stderr, ", block (%u, %u, %u), thread (%u, %u, %u)", blockIdx.x, blockIdx.y,
                blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
    fputs(": ", stderr);
}

} // namespace

activity::activity(const char *call_name, const void *kernel_address)
    : call(call_name), kernel(kernel_address), outer(current_activity)
{
    current_activity = this;
}

activity::~activity()
{
    current_activity = outer;
}

const char *kernel_name(const void *kernel)
{
    static std::map<const void *, std::string> names;
    auto [entry, is_new] = names.try_emplace(kernel, "without a symbol");
    if (is_new)
        backtrace_syminfo(debug_information(), reinterpret_cast<uintptr_t>(kernel), store_name,
                          ignore_error, &entry->second);
    return entry->second.c_str();
}

void breach(const char *format, ...)
{
    is_reporting = true;
    flockfile(stderr);
    fputs("CUDA emulator: ", stderr);
    if (current_activity)
        print_activity(*current_activity);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    backtrace_full(debug_information(), 0, print_if_cuda_source, ignore_error, nullptr);
    abort();
}

} // namespace emulator
