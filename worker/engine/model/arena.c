#include "engine/model/arena.h"

#include "base/macros.h"

#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
enum { GAP_BYTES = 64 };
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
enum { GAP_BYTES = 0 };
#endif

enum { ROW_ALIGNMENT_BYTES = 16 }; /* a GPU loads activations that many at a time */

void *nb_take_bytes(nb_arena *a, size_t size_bytes)
{
    size_t taken_bytes = NB_ROUND_UP(size_bytes + GAP_BYTES, NB_ARENA_ALIGNMENT_BYTES);
    char *data = a->block && size_bytes ? a->block + a->used_bytes : NULL;
    a->used_bytes += taken_bytes;
    if (data && a->guards_gaps)
        ASAN_POISON_MEMORY_REGION(data + size_bytes, taken_bytes - size_bytes);
    return data;
}

nb_tensor nb_take_matrix(nb_arena *a, nb_dtype dtype, int64_t rows, int64_t cols)
{
    return nb_matrix(nb_take_bytes(a, (size_t)(rows * cols) * nb_dtype_size(dtype)), dtype, rows,
                     cols);
}

nb_tensor nb_take_rows(nb_arena *a, int64_t rows, int64_t cols)
{
    int64_t value_bytes = (int64_t)nb_dtype_size(a->activation_dtype);
    int64_t row_bytes = NB_ROUND_UP(cols * value_bytes, ROW_ALIGNMENT_BYTES);
    if (row_bytes > 0 && row_bytes % 1024 == 0)
        row_bytes += a->skew_bytes;
    nb_tensor t = nb_take_matrix(a, a->activation_dtype, rows, row_bytes / value_bytes);
    t.cols = cols;
    return t;
}

nb_tensor nb_take_activation(nb_arena *a, int64_t cols)
{
    if (cols == 0)
        return (nb_tensor){0};
    nb_tensor t = nb_take_rows(a, a->most_tokens, cols);
    t.rows = a->token_count;
    return t;
}

nb_tensor nb_take_linear_operand(nb_arena *a, int64_t cols)
{
    nb_tensor t = nb_take_activation(a, cols + a->spare_cols);
    t.cols = cols;
    return t;
}

nb_tensor nb_take_per_token(nb_arena *a, nb_dtype dtype, int64_t cols)
{
    nb_tensor t = nb_take_matrix(a, dtype, a->most_tokens, cols);
    t.rows = a->token_count;
    return t;
}

void nb_arena_lift_guards(void *block, size_t size_bytes)
{
    ASAN_UNPOISON_MEMORY_REGION(block, size_bytes);
}
