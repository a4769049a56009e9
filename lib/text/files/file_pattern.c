#include "text/files/file_pattern.h"

#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"

char *nb_expand_home(const char *path)
{
    const char *home = nb_getenv("HOME");
    return home && strncmp(path, "~/", 2) == 0 ? nb_format("%s%s", home, path + 1)
                                               : nb_strdup(path);
}

bool nb_is_file_pattern(const char *text)
{
    return strpbrk(text, "*?[") != NULL;
}

/* -- Matching. Each function looks at the first part of a pattern or of a path. -- */

static const char *after_part(const char *text)
{
    text += strcspn(text, "/");
    return text + strspn(text, "/");
}

static bool is_any_depth(const char *pattern)
{
    return strncmp(pattern, "**", 2) == 0 && strcspn(pattern, "/") == 2;
}

static bool part_matches(const char *pattern, const char *path, bool is_folder)
{
    char wanted[PATH_MAX], name[PATH_MAX];
    snprintf(wanted, sizeof wanted, "%.*s", (int)strcspn(pattern, "/"), pattern);
    snprintf(name, sizeof name, "%.*s", (int)strcspn(path, "/"), path);
    if (is_folder && strncmp(name, "__", 2) == 0 && strncmp(wanted, "__", 2) != 0)
        return false;
    return fnmatch(wanted, name, FNM_PERIOD | FNM_NOESCAPE) == 0;
}

/* For a folder, it tells whether a file in it could match. */
static bool matches(const char *pattern, const char *path, bool is_folder)
{
    /* On a mismatch, the last ** takes one more part. */
    const char *last_any = NULL, *untaken = NULL;
    while (*path) {
        if (is_any_depth(pattern)) {
            last_any = pattern;
            untaken = path;
            pattern = after_part(pattern);
        } else if (part_matches(pattern, path, is_folder || *after_part(path))) {
            pattern = after_part(pattern);
            path = after_part(path);
        } else if (last_any && part_matches("*", untaken, is_folder || *after_part(untaken))) {
            pattern = after_part(last_any);
            path = untaken = after_part(untaken);
        } else {
            return false;
        }
    }
    return is_folder ? *pattern || last_any : !*pattern;
}

bool nb_file_pattern_matches(const char *pattern, const char *path)
{
    return matches(pattern, path, false);
}

/* -- Folders -- */

/* Adds `prefix` and the path from the folder, for each file that matches. It follows links, as the
 * hub's cache is made of them. One that leads nowhere is listed, so that it is missed aloud. */
static bool add_matches(nb_list *files, const char *folder, const char *pattern, const char *prefix,
                        nb_error *err)
{
    char *root = nb_format("%s/.", folder);
    FTS *walk = fts_open((char *[]){root, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    bool ok = walk || nb_fail_errno(err, "cannot read %s", folder);
    for (FTSENT *entry; ok && (entry = fts_read(walk));) {
        int kind = entry->fts_info;
        const char *path = entry->fts_level > 0 ? entry->fts_path + strlen(root) + 1 : "";
        bool is_file = kind == FTS_F || kind == FTS_SLNONE;
        bool is_wanted = matches(pattern, path, !is_file);
        if (kind == FTS_D && !is_wanted) {
            fts_set(walk, entry, FTS_SKIP);
        } else if (is_file && is_wanted) {
            char *whole = nb_format("%s%s", prefix, path);
            nb_list_add(files, whole, strlen(whole));
            free(whole);
        } else if (is_wanted && (kind == FTS_DNR || kind == FTS_NS || kind == FTS_ERR)) {
            errno = entry->fts_errno;
            ok = nb_fail_errno(err, "cannot read %s%s%s", folder, *path ? "/" : "", path);
        }
    }
    if (walk)
        fts_close(walk);
    free(root);
    return ok;
}

/* The last part, or the first that has a wildcard and is not the very name of a folder. */
static const char *first_wild_part(const char *pattern)
{
    const char *part = pattern;
    for (const char *slash; (slash = strchr(part, '/')); part = slash + 1) {
        char *folder = nb_format("%.*s", (int)(slash - pattern), pattern);
        bool is_wild = nb_is_file_pattern(folder + (part - pattern)) && !nb_is_directory(folder);
        free(folder);
        if (is_wild)
            break;
    }
    return part;
}

bool nb_file_pattern_expand(nb_list *files, const char *pattern, nb_error *err)
{
    const char *wild = first_wild_part(pattern);
    char *prefix = nb_format("%.*s", (int)(wild - pattern), pattern);
    size_t first = files->count;
    bool ok = add_matches(files, *prefix ? prefix : ".", wild, prefix, err);
    if (files->count > first)
        nb_sort_files((nb_list){files->items + first, files->count - first});
    free(prefix);
    return ok;
}

bool nb_list_files_below(nb_list *files, const char *folder, nb_error *err)
{
    return add_matches(files, folder, "**", "", err);
}

static int compare_paths(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

void nb_sort_files(nb_list paths)
{
    if (paths.count > 0)
        qsort((void *)paths.items, paths.count, sizeof *paths.items, compare_paths);
}
