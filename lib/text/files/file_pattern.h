/* Patterns of paths, as `datasets` has them. *, ? and [...] stay within a name, and a part that is
 * ** stands for any number of folders. None matches a name that starts with a dot, or a folder that
 * starts with two underscores, as __MACOSX does. */
#pragma once

#include "base/error.h"
#include "base/list.h"

/* With the home folder for a leading ~/, which a shell leaves within the quotes that a pattern
 * needs. The caller frees it. */
char *nb_expand_home(const char *path);

bool nb_is_file_pattern(const char *text);
bool nb_file_pattern_matches(const char *pattern, const char *path);

/* Adds the paths of the files that match, sorted. A leading folder that exists is no pattern. */
bool nb_file_pattern_expand(nb_list *files, const char *pattern, nb_error *err);
/* Adds the paths of all files below a folder, from there. It enters no hidden folder. */
bool nb_list_files_below(nb_list *files, const char *folder, nb_error *err);

/* By their bytes, so that the order of a data set does not depend on the locale. */
void nb_sort_files(nb_list paths);
