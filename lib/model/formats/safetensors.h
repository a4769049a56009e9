/* One safetensors file. Its header is checked in full on opening; its data is read on demand and
 * never mapped, so that it does not count as this process's memory. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/file.h"
#include "base/json.h"

enum { NB_MAX_DIMS = 8 };

typedef struct {
    int dim_count;
    int64_t dims[NB_MAX_DIMS];
} nb_shape;

typedef struct {
    char text[24 * NB_MAX_DIMS];
} nb_shape_text;

static inline nb_shape nb_vector_shape(int64_t size)
{
    return (nb_shape){1, {size}};
}

static inline nb_shape nb_matrix_shape(int64_t rows, int64_t cols)
{
    return (nb_shape){2, {rows, cols}};
}

bool nb_shape_equal(const nb_shape *a, const nb_shape *b);
nb_shape_text nb_shape_format(const nb_shape *shape); /* "[64, 128]" */

typedef struct nb_safetensors nb_safetensors;

/* Borrowed from its file. */
typedef struct {
    const nb_safetensors *file;
    const char *name;
    const char *dtype; /* as the format spells it: "BF16" */
    nb_shape shape;
    size_t first_byte; /* in the file */
    size_t size_bytes;
} nb_stored_tensor;

struct nb_safetensors {
    char *path;
    int descriptor;
    json_t *header;
    size_t tensor_count;
    nb_stored_tensor *tensors; /* in the order of their data */
};

nb_safetensors *nb_safetensors_open(const char *path, nb_error *err);
void nb_safetensors_free(nb_safetensors *file); /* accepts NULL */

/* Reads part of a tensor's bytes. Thread-safe. */
bool nb_stored_tensor_read(void *out, const nb_stored_tensor *tensor, size_t first_byte,
                           size_t size_bytes, nb_error *err);

typedef struct {
    const char *name;
    const char *dtype;
    nb_shape shape;
    const void *data;
} nb_tensor_to_write;

/* Writes a file atomically, with the tensors in the given order. Put wide types first, so that
 * every tensor is aligned. */
bool nb_safetensors_write(const char *path, const nb_tensor_to_write *tensors, size_t tensor_count,
                          nb_error *err);
/* The same for tensors that are not all at hand: writes only the header, and ignores their `data`.
 * The caller writes their bytes in order, commits the file and frees it. */
nb_atomic_file *nb_safetensors_begin(const char *path, const nb_tensor_to_write *tensors,
                                     size_t tensor_count, nb_error *err);
size_t nb_size_to_write(const nb_tensor_to_write *tensor); /* in bytes */
