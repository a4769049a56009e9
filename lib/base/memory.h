/* Allocation. Everything here is released with free().
 *
 * Bookkeeping uses the functions that cannot fail: a process that lacks a few bytes aborts. What
 * grows with the model or the data uses nb_try_alloc, so that the user gets a message. */
#pragma once

#include <stddef.h>

#include "base/error.h"

#define NB_RETURNS_MEMORY __attribute__((returns_nonnull, warn_unused_result))

/* Zeroed. */
void *nb_alloc(size_t count, size_t element_size) NB_RETURNS_MEMORY;
void *nb_realloc(void *memory, size_t count, size_t element_size) NB_RETURNS_MEMORY;
char *nb_strdup(const char *text) NB_RETURNS_MEMORY;
char *nb_format(const char *format, ...) NB_PRINTF(1) NB_RETURNS_MEMORY;

/* Zeroed, or NULL with a message that names the purpose, such as "the adapter". */
void *nb_try_alloc(size_t count, size_t element_size, const char *purpose, nb_error *err);

/* For a process that runs long, with many threads: returns to the system what it has freed, and
 * from then on keeps glibc from holding more in reserve for having once seen a large allocation. */
void nb_release_free_memory(void);

/* The most that this process has had resident. */
size_t nb_peak_resident_bytes(void);
/* What the host, or this process's control group, could still give without swapping. */
size_t nb_available_memory_bytes(void);
