/* Tells a data file's format from its first bytes, since a pipe has no telling name. */
#pragma once

#include <stddef.h>

#include "base/error.h"

#define NB_BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Passes what may be JSON Lines. Refuses any other format by name, with the way to convert it. */
bool nb_check_data_format(const char *head, size_t size_bytes, const char *path, nb_error *err);
