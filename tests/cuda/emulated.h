/* The emulated CUDA module, and one of its devices to work on. Any failure fails the test. */
#pragma once

#include "engine/rig/cases.h"
#include "kernels/cuda_module.h"
#include "support/suite.h"

/* Sets CUDA_EMULATOR_`name`. The emulator reads these once in a process, at its first call. */
void emulate(const char *name, const char *value);
const nb_cuda_module *emulated_module(void);

/* From now on, the functions below use the FP8 table. */
void multiply_in_fp8(void);
const nb_kernels *emulated_kernels(void);

nb_rig_target emulated_target(void);
/* Runs the case on the emulator and on `twin`, and compares them as the self-check does. */
void assert_matches(const nb_case *c, const nb_kernels *twin);

/* A device and a stream on it. */
typedef struct {
    const nb_kernels *op;
    nb_device *device;
    nb_stream *s;
} gpu;

gpu gpu_open(int index, const nb_kernel_limits *limits);
void gpu_close(const gpu *g);
void gpu_wait(const gpu *g);

/* Device memory stays until the test's process ends. */
void *gpu_bytes(const gpu *g, size_t size_bytes);
nb_tensor gpu_matrix(const gpu *g, nb_dtype dtype, int64_t rows, int64_t cols);
/* Each waits for the copy. */
void gpu_write(const gpu *g, void *device_memory, const void *host, size_t size_bytes);
void gpu_read(const gpu *g, void *host, const void *device_memory, size_t size_bytes);
/* A matrix that holds values[rows, cols], which are of its type. */
nb_tensor gpu_matrix_of(const gpu *g, nb_dtype dtype, int64_t rows, int64_t cols,
                        const void *values);

/* Examples of these lengths, which share nothing. */
nb_forest gpu_roots(const gpu *g, const int32_t *lengths, int32_t count);

/* Gives it its memory, and waits. */
void gpu_prepare(const gpu *g, nb_linear *linear);

/* For a value that bf16 holds exactly. */
uint16_t bf16_of(float value);
