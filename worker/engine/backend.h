/* Turns the user's wishes about devices into a kernel table. */
#pragma once

#include "kernels/kernels.h"

typedef enum { NB_DEVICE_AUTO, NB_DEVICE_CPU, NB_DEVICE_CUDA } nb_device_choice;

typedef enum { NB_ACTIVATIONS_AUTO, NB_ACTIVATIONS_KEEP, NB_ACTIVATIONS_RECOMPUTE } nb_activations;

enum { NB_MAX_DEVICES = 64 };

typedef struct {
    nb_device_choice choice;
    int device_count; /* 0 for every GPU, or one CPU device */
    int thread_count; /* of the whole node; each device gets at least one */
    nb_activations activations;
    const char *cuda_module; /* or NULL for the one beside the program */
} nb_device_options;

typedef struct {
    const nb_kernels *kernels;
    int device_count;
    int thread_count;
    char device_kind[64];
} nb_backend;

bool nb_backend_choose(nb_backend *backend, const nb_device_options *options, nb_error *err);

/* Opens one of the node's devices, with its share of the threads. */
nb_device *nb_backend_open(const nb_backend *backend, int index, nb_error *err);

/* "2 devices (cpu avx512), 8 threads". The caller frees it. */
char *nb_backend_describe(const nb_backend *backend);
