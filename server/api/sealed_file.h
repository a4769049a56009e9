/* A file that ends with the hash of its content, so that damage shows. */
#pragma once

#include "base/file.h"

/* Atomically and durably. It makes the folder if need be. */
bool nb_sealed_file_write(const char *folder, const char *name, const void *data, size_t size_bytes,
                          nb_error *err);
/* Replaces `content`. */
bool nb_sealed_file_read(nb_buffer *content, const char *folder, const char *name, nb_error *err);
