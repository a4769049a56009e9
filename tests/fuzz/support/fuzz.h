/* What every fuzzer shares. A new one is a file tests/fuzz/fuzz_NAME.c that defines the first two
 * functions; the build and tests/fuzz/run find it by that name. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

/* Borrowed. */
typedef struct {
    const uint8_t *data;
    size_t size;
} nb_fuzz_bytes;

/* Runs once, and calls nb_fuzz_seed for each sample. */
void nb_fuzz_set_up(void);
/* Gives an input to the code under test, and NB_ASSERTs what must hold of the result. Returns
 * whether the input was accepted; a refusal must leave a message. */
bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err);

/* Adds a sample to the corpus. It must be accepted, so that seeds cannot go stale unnoticed. */
void nb_fuzz_seed(const void *data, size_t size_bytes);
/* The same for text in which ' stands for ". */
void nb_fuzz_seed_text(const char *text);
/* Appends such text. */
void nb_fuzz_append_text(nb_buffer *out, const char *text);

/* Between the parts of an input that stands for several files. Unlike a length, it stays right when
 * a part grows. */
#define NB_FUZZ_SEPARATOR "\n--\n"
/* Takes the bytes up to the next separator, or else all that are left. */
nb_fuzz_bytes nb_fuzz_take_part(nb_fuzz_bytes *input);

/* This process's scratch folder. */
const char *nb_fuzz_folder(void);
/* Writes a file there, and returns its path, which lasts until the next call. */
const char *nb_fuzz_write(const char *name, nb_fuzz_bytes content);
/* The same for text in which ' stands for ". */
void nb_fuzz_write_text(const char *name, const char *text);
/* The same for a safetensors file, whose length field it supplies. */
const char *nb_fuzz_write_safetensors(const char *name, nb_fuzz_bytes header, nb_fuzz_bytes data);
