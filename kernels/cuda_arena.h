/* Cuts tensors from a GPU's memory, one after another. Without a `start` it only counts bytes. */
#pragma once

#include "base/macros.h"
#include "tensor/tensor.h"

enum {
    /* cuBLAS chooses its kernel by alignment too, up to this much. */
    NB_CUDA_ALIGNMENT_BYTES = 256,
    /* 16 bytes of bf16, the most that a thread can load or store at once. */
    NB_CUDA_VECTOR_VALUES = 8,
};

typedef struct {
    void *start;
    size_t size_bytes, used_bytes;
} nb_cuda_arena;

static inline nb_tensor nb_cuda_take(nb_cuda_arena *arena, nb_dtype dtype, int64_t rows,
                                     int64_t cols)
{
    void *data = arena->start ? (char *)arena->start + arena->used_bytes : NULL;
    arena->used_bytes +=
        NB_ROUND_UP((size_t)(rows * cols) * nb_dtype_size(dtype), NB_CUDA_ALIGNMENT_BYTES);
    NB_ASSERT(arena->used_bytes <= arena->size_bytes);
    return nb_matrix(data, dtype, rows, cols);
}
