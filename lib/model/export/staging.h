/* The folder that an export fills. Files are written to OUTPUT/nibble-unfinished and move up only
 * once all are on disk, so nothing takes a part for a model. Staging inside the output, and not
 * beside it, lets the output be a mount point. */
#pragma once

#include <stddef.h>

#include "base/error.h"

#define NB_STAGING_FOLDER "nibble-unfinished"

typedef struct nb_staging nb_staging;

/* Creates and locks the output. It must be new, or hold only hidden files (such as .git) and what
 * an interrupted export left, which is removed. */
nb_staging *nb_staging_open(const char *output, nb_error *err);
/* Removes all that was made, unless it was committed. Accepts NULL. */
void nb_staging_free(nb_staging *staging);

/* Where to write. Borrowed. */
const char *nb_staging_folder(const nb_staging *staging);
/* Fails, with the figures, unless the disk has this much free. */
bool nb_staging_check_space(const nb_staging *staging, size_t size_bytes, nb_error *err);
/* Removes all that has been written so far. */
bool nb_staging_clear(const nb_staging *staging, nb_error *err);
/* `last_file` is the one by which programs recognize a model. */
bool nb_staging_commit(nb_staging *staging, const char *last_file, nb_error *err);
