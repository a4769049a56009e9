/* What nvcc and kernels/cuda/primitives/ptx.cuh give a kernel, for a host compiler. The vector
 * types, bf16 and the runtime's prototypes are the toolkit's own. */
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "emulator/maths.h"

#undef __launch_bounds__
#define __launch_bounds__(...)
/* A static array would be neither poisoned nor watched, so it must not compile. */
#undef __shared__
#define __shared__ call_shared_memory_instead_of_declaring_an_array

/* Constant as any one thread sees them. The scheduler writes them under other names. */
#pragma GCC visibility push(hidden)
extern const uint3 threadIdx __asm__("emulator_thread_index");
extern const uint3 blockIdx __asm__("emulator_block_index");
extern const dim3 blockDim __asm__("emulator_block_size");
extern const dim3 gridDim __asm__("emulator_grid_size");
#pragma GCC visibility pop
constexpr int warpSize = 32;

void __syncthreads();
void __syncwarp(unsigned mask = ~0U);
unsigned __ballot_sync(unsigned mask, int predicate);

void *shared_memory();
void ldmatrix(uint32_t r[4], const void *row);
void ldmatrix_trans(uint32_t r[4], const void *row);
void mma(float c[4], const uint32_t a[4], const uint32_t b[2]);
void cp_async(void *shared, const void *global, bool inside);
void cp_async_commit();
uint32_t shared_address(const void *pointer);
[[noreturn]] void __trap();

void wgmma_fence();
void wgmma_commit();
void publish_to_wgmma();
template <class T> void pin_register(T &)
{
}

namespace emulator
{

enum class shuffle_kind { index, up, down, butterfly };

/* Replaces *bits with those of another lane. */
void shuffle_bits(uint64_t *bits, unsigned mask, shuffle_kind kind, int operand, int width);
void wait_for_copies(unsigned pending_groups);

/* One lane's view of a wgmma. */
struct async_product {
    float *c;
    int col_count;
    bool adds, has_a_in_registers, describes_b;
    uint32_t a_registers[4];
    uint64_t a, b;
    unsigned group;
};

void start_product(async_product product);
void wait_for_products(unsigned pending_groups);

template <class T> T shuffle(T value, unsigned mask, shuffle_kind kind, int operand, int width)
{
    static_assert(sizeof value <= sizeof(uint64_t));
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    shuffle_bits(&bits, mask, kind, operand, width);
    __builtin_memcpy(static_cast<void *>(&value), &bits, sizeof value);
    return value;
}

struct kernel_launch {
    const void *kernel;
    dim3 grid, block;
    size_t shared_bytes;
    /* The kernel bound to its arguments, as bytes to copy, and the function that calls it. */
    const void *closure;
    size_t closure_bytes;
    void (*run_thread)(const void *closure);
};

/* `pointers` has an element for each parameter: its value if it is a pointer, or else null. */
void launch_kernel(const kernel_launch &launch, cudaStream_t stream,
                   std::initializer_list<const void *> pointers);

template <class T> const void *pointer_or_null(const T &value)
{
    if constexpr (std::is_pointer_v<T>)
        return value;
    else
        return nullptr;
}

} // namespace emulator

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize)
{
    return emulator::shuffle(value, mask, emulator::shuffle_kind::index, lane, width);
}

template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize)
{
    return emulator::shuffle(value, mask, emulator::shuffle_kind::up, int(delta), width);
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize)
{
    return emulator::shuffle(value, mask, emulator::shuffle_kind::down, int(delta), width);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize)
{
    return emulator::shuffle(value, mask, emulator::shuffle_kind::butterfly, lane_mask, width);
}

template <int Pending> void cp_async_wait()
{
    emulator::wait_for_copies(Pending);
}

template <int Pending> void wgmma_wait()
{
    emulator::wait_for_products(Pending);
}

template <int N, bool Adds> void wgmma(float *c, uint64_t a, uint64_t b)
{
    emulator::start_product({c, N, Adds, false, false, {}, a, b, 0});
}

template <bool Adds, bool DescribesB>
void wgmma_from_registers(float *c, const uint32_t a[4], uint64_t b)
{
    emulator::start_product({c, 64, Adds, true, DescribesB, {a[0], a[1], a[2], a[3]}, 0, b, 0});
}

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, Arguments... arguments)
{
    static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel takes 4 KB of arguments");
    auto closure = [=] { kernel(arguments...); };
    auto run_thread = [](const void *copy) { (*static_cast<const decltype(closure) *>(copy))(); };
    emulator::launch_kernel({reinterpret_cast<const void *>(kernel), grid, block, shared_bytes,
                             &closure, sizeof closure, run_thread},
                            stream, {emulator::pointer_or_null(arguments)...});
    return cudaGetLastError();
}
