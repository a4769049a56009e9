/* A device, a stream, and the one way in which work reaches them.
 *
 * An operation reports nothing. Its stream keeps the first failure, does nothing from then on, and
 * returns that failure from every `synchronize`. */
#pragma once

#include <cuda_runtime.h>

#include <initializer_list>

#include "kernels/cuda/contracts.cuh"
#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/runtime/cublas_library.cuh"
#include "kernels/cuda/runtime/slab_rooms.cuh"
#include "kernels/cuda/runtime/staging.cuh"

struct nb_device {
    int index;
    char kind[NB_DEVICE_KIND_BYTES];
    uint8_t card_id[NB_CARD_ID_BYTES];
    size_t shared_limit_bytes; /* for one block */
    const nb::cublas_library *cublas;
    bool multiplies_in_fp8;
    /* Which way is faster depends on the card; see docs/internals/gpu-checks.md. The first two
     * change the rounding, so they are part of the device's kind. */
    bool folds_lora, uses_wgmma, decodes_ahead;
    /* It runs a collective that could not be aborted, so its resources are never released. */
    bool is_stuck;
};

struct nb_stream {
    nb_device *device;
    nb_kernel_limits limits;
    cudaStream_t queue;
    cublasLtHandle_t cublas;
    void *workspace; /* cuBLAS's */
    nb::staging staging;
    nb::slab_rooms slabs;
    /* Aligned to 256 bytes. Each operation finds it undefined. It ends with the slabs' rooms. */
    void *scratch;
    size_t scratch_bytes;
    bool failed;
    nb_error error;
};

namespace nb
{

/* Whether a runtime call succeeded. If not, err names the device, `action` and the cause. */
bool succeeded(const nb_device *device, cudaError_t status, const char *action, nb_error *err);
bool make_current(const nb_device *device, nb_error *err);

/* The same for a call on behalf of a stream, which keeps its first failure. */
bool check(nb_stream *s, cudaError_t status, const char *action);
bool check(nb_stream *s, cublasStatus_t status, const char *action);
/* Fails the stream with a message of the caller's, such as for a shape that it cannot do. */
void refuse(nb_stream *s, const char *format, ...) NB_PRINTF(2);

/* Fails the stream unless each tensor is in vectors. One that is absent passes. */
inline bool require_vectors(nb_stream *s, const char *operation,
                            std::initializer_list<nb_tensor> tensors)
{
    for (const nb_tensor &t : tensors) {
        if (!is_in_vectors(t))
            refuse(s,
                   "on a GPU, a model's sizes must be multiples of %d, but %s has rows of %lld "
                   "values, %lld apart; use --device cpu",
                   VECTOR_VALUES, operation, static_cast<long long>(t.cols),
                   static_cast<long long>(t.stride));
    }
    return !s->failed;
}

/* Precedes every call into CUDA, as a stream may pass from one host thread to another: makes its
 * device the current one. Returns false if the stream has failed. */
bool enter(nb_stream *s);

/* What a block gets without asking for more. */
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;

/* Enqueues kernel(arguments...), unless the grid is empty. `name` is for error messages. */
template <class... Parameters, class... Arguments>
void enqueue(nb_stream *s, const char *name, void (*kernel)(Parameters...),
             launch_geometry geometry, Arguments... arguments)
{
    if (geometry.grid.x == 0 || geometry.grid.y == 0 || geometry.grid.z == 0 || !enter(s))
        return;
    /* The permission is per kernel and per device. Asking every time costs a microsecond, and needs
     * no record of either. */
    if (geometry.shared_bytes > DEFAULT_SHARED_BYTES &&
        !check(s,
               cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel),
                                    cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(geometry.shared_bytes)),
               name))
        return;
    check(s,
          launch(kernel, geometry.grid, geometry.block, geometry.shared_bytes, s->queue,
                 arguments...),
          name);
}

} // namespace nb
