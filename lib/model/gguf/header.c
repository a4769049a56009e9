#include "model/gguf/header.h"

#include <string.h>

enum { FORMAT_VERSION = 3, QUANTIZATION_VERSION = 2 };

typedef enum { U32 = 4, I32 = 5, F32 = 6, BOOL = 7, STRING = 8, ARRAY = 9 } value_type;

/* GGML's number for a tensor's type, and llama.cpp's for a file of such matrices. */
static const struct {
    int32_t of_tensor, of_file;
} type_numbers[] = {
    [NB_AS_F32] = {0, 0}, [NB_AS_F16] = {1, 1}, [NB_AS_Q8_0] = {8, 7}, [NB_AS_BF16] = {30, 32}};

static void put_32(nb_buffer *out, int32_t value)
{
    nb_buffer_append(out, &value, sizeof value);
}

static void put_64(nb_buffer *out, uint64_t value)
{
    nb_buffer_append(out, &value, sizeof value);
}

static void put_text(nb_buffer *out, const char *text, size_t size_bytes)
{
    put_64(out, size_bytes);
    nb_buffer_append(out, text, size_bytes);
}

static void begin_key(nb_gguf_header *header, const char *key, value_type type)
{
    const char *prefix = key[0] == '.' ? header->architecture : "";
    put_64(&header->keys, strlen(prefix) + strlen(key));
    nb_buffer_printf(&header->keys, "%s%s", prefix, key);
    put_32(&header->keys, (int32_t)type);
    header->key_count++;
}

static void begin_array(nb_gguf_header *header, const char *key, value_type type, size_t count)
{
    begin_key(header, key, ARRAY);
    put_32(&header->keys, (int32_t)type);
    put_64(&header->keys, count);
}

void nb_gguf_header_free(nb_gguf_header *header)
{
    nb_buffer_free(&header->keys);
    nb_buffer_free(&header->tensors);
}

void nb_gguf_add_unsigned(nb_gguf_header *header, const char *key, int32_t value)
{
    NB_ASSERT(value >= 0);
    begin_key(header, key, U32);
    put_32(&header->keys, value);
}

void nb_gguf_add_signed(nb_gguf_header *header, const char *key, int32_t value)
{
    begin_key(header, key, I32);
    put_32(&header->keys, value);
}

void nb_gguf_add_real(nb_gguf_header *header, const char *key, double value)
{
    begin_key(header, key, F32);
    nb_buffer_append(&header->keys, &(float){(float)value}, sizeof(float));
}

void nb_gguf_add_flag(nb_gguf_header *header, const char *key, bool value)
{
    begin_key(header, key, BOOL);
    nb_buffer_append(&header->keys, &(uint8_t){value}, 1);
}

void nb_gguf_add_text(nb_gguf_header *header, const char *key, const char *text)
{
    begin_key(header, key, STRING);
    put_text(&header->keys, text, strlen(text));
}

void nb_gguf_add_integers(nb_gguf_header *header, const char *key, const int32_t *values,
                          size_t count)
{
    begin_array(header, key, I32, count);
    nb_buffer_append(&header->keys, values, count * sizeof *values);
}

void nb_gguf_add_reals(nb_gguf_header *header, const char *key, const float *values, size_t count)
{
    begin_array(header, key, F32, count);
    nb_buffer_append(&header->keys, values, count * sizeof *values);
}

void nb_gguf_begin_texts(nb_gguf_header *header, const char *key, size_t count)
{
    begin_array(header, key, STRING, count);
}

void nb_gguf_next_text(nb_gguf_header *header, const char *text, size_t size_bytes)
{
    put_text(&header->keys, text, size_bytes);
}

void nb_gguf_add_file_type(nb_gguf_header *header, nb_rounding rounding)
{
    nb_gguf_add_unsigned(header, "general.file_type", type_numbers[rounding].of_file);
    nb_gguf_add_unsigned(header, "general.quantization_version", QUANTIZATION_VERSION);
}

void nb_gguf_add_tensor(nb_gguf_header *header, const char *name, nb_shape shape,
                        nb_rounding rounding)
{
    int64_t value_count = 1;
    put_text(&header->tensors, name, strlen(name));
    put_32(&header->tensors, shape.dim_count);
    for (int d = shape.dim_count - 1; d >= 0; d--) {
        put_64(&header->tensors, (uint64_t)shape.dims[d]);
        value_count *= shape.dims[d];
    }
    put_32(&header->tensors, type_numbers[rounding].of_tensor);
    put_64(&header->tensors, header->data_bytes);
    header->data_bytes += NB_ROUND_UP(nb_rounded_bytes(rounding, value_count), NB_GGUF_ALIGNMENT);
    header->tensor_count++;
}

void nb_gguf_header_encode(nb_buffer *out, const nb_gguf_header *header)
{
    nb_buffer_append_text(out, "GGUF");
    put_32(out, FORMAT_VERSION);
    put_64(out, header->tensor_count);
    put_64(out, header->key_count);
    nb_buffer_append(out, header->keys.data, header->keys.size);
    nb_buffer_append(out, header->tensors.data, header->tensors.size);
    size_t padding = NB_ROUND_UP(out->size, NB_GGUF_ALIGNMENT) - out->size;
    memset(nb_buffer_extend(out, padding), 0, padding);
}
