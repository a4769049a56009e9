/* Where the files of a submitted job lie on the server, which is of no use to its client and is not
 * to be published. `uploads` is their folder, or NULL for a job that has none. */
#pragma once

#include <jansson.h>

/* The folder within the uploads for the files of this setting, or NULL if it names no files. */
const char *nb_upload_folder_of(const char *setting);

/* Makes a text name each file as its client does. */
void nb_hide_upload_paths(const char *uploads, char *text);
/* The same for each text that is a member of an object. */
void nb_hide_upload_paths_in(const char *uploads, json_t *object);
