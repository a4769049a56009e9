/* Runs operations on any back end, through the table alone, and compares the outcome with
 * another's.
 *
 * A rig makes seeded tensors, so two rigs that are asked for the same things hold the same values.
 * Each tensor has a row stride and is surrounded by NaNs, which no operation may write or use. */
#pragma once

#include "base/random.h"
#include "kernels/kernels.h"

typedef struct nb_rig_tensor nb_rig_tensor;

typedef struct {
    const nb_kernels *kernels;
    nb_device *device;
    nb_stream *stream;
    nb_random random;
    nb_rig_tensor *tensors;
    size_t tensor_count;
} nb_rig;

nb_rig nb_rig_open(const nb_kernels *kernels, int thread_count, const nb_kernel_limits *limits);
/* Releases the tensors and rewinds the seed. The stream, and its scratch memory, stay. */
void nb_rig_restart(nb_rig *rig);
void nb_rig_close(nb_rig *rig);

/* A tensor that holds values[rows, cols]. `name` must outlive the rig. */
nb_tensor nb_rig_upload(nb_rig *rig, const char *name, nb_dtype dtype, int64_t rows, int64_t cols,
                        const void *values);
/* fp32 values between -1 and 1. Outputs start like this too, so that one left unwritten shows. */
nb_tensor nb_rig_random(nb_rig *rig, const char *name, int64_t rows, int64_t cols);
/* The same, between -amplitude and amplitude. */
nb_tensor nb_rig_scaled(nb_rig *rig, const char *name, int64_t rows, int64_t cols, float amplitude);
/* Room for values whose meaning is the back end's own, and which only its equal can match. */
nb_tensor nb_rig_opaque(nb_rig *rig, const char *name, int64_t rows, int64_t cols);
/* int32 [1, count], each below `bound`. */
nb_tensor nb_rig_indices(nb_rig *rig, const char *name, int64_t count, int64_t bound);
/* Values up to about 1 in magnitude. */
nb_weight nb_rig_weight(nb_rig *rig, nb_weight_format format, int64_t rows, int64_t cols);

/* The tensor that was first given this name. */
nb_tensor nb_rig_find(const nb_rig *rig, const char *name);
/* values[t.rows, t.cols] = t, once the stream is idle. */
void nb_rig_read(nb_rig *rig, void *values, nb_tensor t);
/* One element of an fp32 tensor. */
float nb_rig_get(nb_rig *rig, nb_tensor t, int64_t row, int64_t col);
void nb_rig_set(nb_rig *rig, nb_tensor t, int64_t row, int64_t col, float value);

/* Checks the guards around every tensor, and that its values are finite and within `tolerance` of
 * the expected ones, relative to the largest of those. A tolerance of 0 asks for equal bits. */
bool nb_rig_compare(nb_rig *actual, nb_rig *expected, double tolerance, nb_error *err);
