/* The start of a GGUF file, in version 3: its typed keys, and then the table of its tensors. */
#pragma once

#include "base/buffer.h"
#include "model/export/rounding.h"
#include "model/formats/safetensors.h"

/* Of the first tensor's data in the file, and of each further one's. */
enum { NB_GGUF_ALIGNMENT = 32 };

/* A zeroed struct is empty. */
typedef struct {
    nb_buffer keys, tensors;
    uint64_t key_count, tensor_count;
    size_t data_bytes;        /* with the padding after each tensor */
    const char *architecture; /* goes before a key that starts with a dot */
} nb_gguf_header;

void nb_gguf_header_free(nb_gguf_header *header);

/* llama.cpp refuses a key of another type than it expects, even one that could hold the value. */
void nb_gguf_add_unsigned(nb_gguf_header *header, const char *key, int32_t value);
void nb_gguf_add_signed(nb_gguf_header *header, const char *key, int32_t value);
void nb_gguf_add_real(nb_gguf_header *header, const char *key, double value); /* as fp32 */
void nb_gguf_add_flag(nb_gguf_header *header, const char *key, bool value);
void nb_gguf_add_text(nb_gguf_header *header, const char *key, const char *text);
void nb_gguf_add_integers(nb_gguf_header *header, const char *key, const int32_t *values,
                          size_t count);
void nb_gguf_add_reals(nb_gguf_header *header, const char *key, const float *values, size_t count);
/* Exactly `count` calls of nb_gguf_next_text must follow. */
void nb_gguf_begin_texts(nb_gguf_header *header, const char *key, size_t count);
void nb_gguf_next_text(nb_gguf_header *header, const char *text, size_t size_bytes);

/* The key that names the type of most matrices, which only listings show. */
void nb_gguf_add_file_type(nb_gguf_header *header, nb_rounding rounding);
/* In the order of the data. The shape is torch's, with the contiguous dimension last. */
void nb_gguf_add_tensor(nb_gguf_header *header, const char *name, nb_shape shape,
                        nb_rounding rounding);
/* Appends all that comes before the first tensor's data. */
void nb_gguf_header_encode(nb_buffer *out, const nb_gguf_header *header);
