#include "model/export/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/disk.h"
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/wording.h"

#define LOCK_FILE ".lock"

struct nb_staging {
    char *output, *folder;
    int lock; /* a file, since network file systems lock no folder */
    bool is_locked, made_output;
};

static void add_visible_name(void *names, const char *name)
{
    if (name[0] != '.' && strcmp(name, "lost+found") != 0 && strcmp(name, NB_STAGING_FOLDER) != 0)
        json_array_append_new(names, json_string_nocheck(name));
}

static void add_staged_name(void *names, const char *name)
{
    if (strcmp(name, LOCK_FILE) != 0)
        json_array_append_new(names, json_string_nocheck(name));
}

/* The names that `add` picks, as an array that the caller releases. */
static json_t *list_names(const char *folder, void (*add)(void *, const char *), nb_error *err)
{
    json_t *names = json_array();
    if (nb_list_folder(folder, add, names, err))
        return names;
    json_decref(names);
    return NULL;
}

static bool check_vacant(const char *output, nb_error *err)
{
    json_t *names = list_names(output, add_visible_name, err);
    bool ok = names && (json_array_size(names) == 0 ||
                        nb_fail(err,
                                "%s already holds files, such as %s, and nothing is overwritten; "
                                "give a new or empty folder as --output",
                                output, json_string_value(json_array_get(names, 0))));
    json_decref(names);
    return ok;
}

static bool take_lock(nb_staging *staging, nb_error *err)
{
    struct stat status;
    if (lstat(staging->folder, &status) == 0 && !S_ISDIR(status.st_mode))
        return nb_fail(err, "%s is in the way; move it, or choose another --output",
                       staging->folder);
    if (!nb_make_directories(staging->folder, err))
        return false;
    char *path = nb_format("%s/" LOCK_FILE, staging->folder);
    staging->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    bool ok = staging->lock >= 0 || nb_fail_errno(err, "cannot write %s", path);
    free(path);
    /* A lock that has lost its name was held by an export that ended a moment ago. */
    if (ok && ((flock(staging->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
               (fstat(staging->lock, &status) == 0 && status.st_nlink == 0)))
        return nb_fail(err, "another nibble is writing to %s; choose another --output",
                       staging->output);
    staging->is_locked = ok;
    return ok;
}

bool nb_staging_clear(const nb_staging *staging, nb_error *err)
{
    json_t *names = list_names(staging->folder, add_staged_name, err);
    bool ok = names != NULL;
    for (size_t i = 0; ok && i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        char *path = nb_format("%s/%s", staging->folder, name);
        ok = nb_remove_tree(path, err);
        free(path);
    }
    json_decref(names);
    return ok;
}

nb_staging *nb_staging_open(const char *output, nb_error *err)
{
    nb_staging *staging = nb_alloc(1, sizeof *staging);
    *staging = (nb_staging){.output = nb_strdup(output),
                            .folder = nb_format("%s/" NB_STAGING_FOLDER, output),
                            .lock = -1,
                            .made_output = !nb_path_exists(output)};
    if (nb_make_directories(output, err) && check_vacant(output, err) && take_lock(staging, err) &&
        nb_staging_clear(staging, err))
        return staging;
    nb_staging_free(staging);
    return NULL;
}

void nb_staging_free(nb_staging *staging)
{
    if (!staging)
        return;
    nb_error ignored;
    if (staging->is_locked)
        nb_remove_tree(staging->folder, &ignored);
    if (staging->lock >= 0)
        close(staging->lock);
    if (staging->is_locked) {
        rmdir(staging->folder); /* NFS keeps the name of the lock until it is closed */
        if (staging->made_output)
            rmdir(staging->output); /* only if it is empty */
    }
    free(staging->folder);
    free(staging->output);
    free(staging);
}

const char *nb_staging_folder(const nb_staging *staging)
{
    return staging->folder;
}

bool nb_staging_check_space(const nb_staging *staging, size_t size_bytes, nb_error *err)
{
    size_t free_bytes = nb_free_disk_bytes(staging->folder);
    if (size_bytes <= free_bytes)
        return true;
    nb_fail(err,
            "the model needs %s in %s, but that disk has only %s free; make room or choose "
            "another --output",
            nb_bytes_text((double)size_bytes).text, staging->output,
            nb_bytes_text((double)free_bytes).text);
    return nb_fail_for_now(err);
}

static bool move_up(const nb_staging *staging, const char *name, nb_error *err)
{
    char *from = nb_format("%s/%s", staging->folder, name);
    char *to = nb_format("%s/%s", staging->output, name);
    bool ok = rename(from, to) == 0 || nb_fail_errno(err, "cannot write %s", to);
    free(from);
    free(to);
    return ok;
}

bool nb_staging_commit(nb_staging *staging, const char *last_file, nb_error *err)
{
    json_t *names = list_names(staging->folder, add_staged_name, err);
    /* Again, since somebody may have put files there in the meantime. */
    bool ok = names && check_vacant(staging->output, err);
    for (size_t i = 0; ok && i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        ok = strcmp(name, last_file) == 0 || move_up(staging, name, err);
    }
    json_decref(names);
    return ok && nb_sync_folder(staging->output, err) && move_up(staging, last_file, err) &&
           nb_sync_folder(staging->output, err);
}
