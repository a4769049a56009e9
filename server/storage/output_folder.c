#include "server/storage/output_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "server/storage/output_state.h"

const char *nb_output_folder_name(const nb_output_folder *output)
{
    return output->folder;
}

char *nb_output_folder_path(const nb_output_folder *output, const char *name)
{
    return name ? nb_format("%s/%s", output->held_path, name) : nb_strdup(output->held_path);
}

char *nb_output_folder_shown(const nb_output_folder *output, const char *text)
{
    char moved[PATH_MAX] = "";
    bool has_moved = !nb_is_same_file(output->folder, output->held_path) &&
                     readlink(output->held_path, moved, sizeof moved - 1) > 0;
    const char *name = has_moved ? moved : output->folder;
    bool has_slash = name[strlen(name) - 1] == '/';
    nb_buffer shown = {0};
    for (const char *found; (found = strstr(text, output->held_path));) {
        nb_buffer_printf(&shown, "%.*s%s", (int)(found - text), text, name);
        text = found + strlen(output->held_path);
        text += has_slash && *text == '/';
    }
    nb_buffer_append_text(&shown, text);
    return shown.data;
}

bool nb_output_folder_fail(const nb_output_folder *output, nb_error *err)
{
    char *shown = nb_output_folder_shown(output, err->message);
    snprintf(err->message, sizeof err->message, "%s", shown);
    free(shown);
    return false;
}

bool nb_output_folder_lock_metrics(nb_output_folder *output, int flags, nb_error *err)
{
    nb_journal opened = {.path = output->metrics.path};
    if (!nb_journal_open(&opened, flags, err))
        return false;
    /* A file that has lost its name was removed by the server that held it a moment ago. */
    if ((flock(opened.descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
        !nb_is_still_named(opened.descriptor, opened.path)) {
        close(opened.descriptor);
        return nb_fail(err, "another server is using %s; stop it or choose another --output",
                       output->folder);
    }
    if (output->locked)
        close(output->metrics.descriptor);
    output->metrics.descriptor = opened.descriptor;
    output->locked = true;
    return true;
}

nb_output_folder *nb_output_folder_open(const char *folder, nb_error *err)
{
    bool is_new = !nb_path_exists(folder);
    if (!nb_make_directories(folder, err))
        return NULL;
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) {
        nb_fail_errno(err, "cannot read the folder %s", folder);
        return NULL;
    }
    nb_output_folder *output = nb_alloc(1, sizeof *output);
    *output = (nb_output_folder){.folder = nb_strdup(folder),
                                 .descriptor = descriptor,
                                 .held_path = nb_format("/proc/self/fd/%d", descriptor),
                                 .is_new = is_new,
                                 .lock = PTHREAD_MUTEX_INITIALIZER};
    output->metrics = nb_journal_at(nb_output_folder_path(output, NB_METRICS_FILE));
    output->events = nb_journal_at(nb_output_folder_path(output, NB_TENSORBOARD_FILE));
    if (nb_output_folder_lock_metrics(output, 0, err))
        return output;
    nb_output_folder_fail(output, err);
    nb_output_folder_free(output);
    return NULL;
}

/* With the lock held, or else alone. */
static bool is_ours(const nb_output_folder *output)
{
    return output->locked && nb_is_still_named(output->metrics.descriptor, output->metrics.path);
}

void nb_output_folder_free(nb_output_folder *output)
{
    if (!output)
        return;
    /* A job that was refused leaves no trace: rmdir removes only a folder that is empty. */
    if (is_ours(output) && !output->rewound && nb_journal_size(&output->metrics) == 0 &&
        unlink(output->metrics.path) == 0 && output->is_new)
        rmdir(output->folder);
    nb_journal_free(&output->events);
    nb_journal_free(&output->metrics);
    close(output->descriptor);
    free(output->held_path);
    free(output->folder);
    free(output);
}

bool nb_output_folder_check(nb_output_folder *output, nb_error *err)
{
    pthread_mutex_lock(&output->lock);
    bool ours = is_ours(output);
    pthread_mutex_unlock(&output->lock);
    return ours || nb_fail(err,
                           "the output folder %s is gone, or its " NB_METRICS_FILE
                           " was removed or replaced",
                           output->folder);
}

/* As an editor leaves it. The times in the first line are those of no other run. */
static bool is_copy_of_metrics(const nb_output_folder *output, const nb_buffer *lines)
{
    nb_buffer copy = {0};
    nb_error unused;
    size_t length = strcspn(lines->data, "\n");
    bool is_copy = length > 0 && nb_read_file(&copy, output->metrics.path, SIZE_MAX, &unused) &&
                   strncmp(copy.data, lines->data, length) == 0;
    nb_buffer_free(&copy);
    return is_copy && !nb_output_is_held(output->held_path);
}

/* Any other job would have left metrics of its own, and a folder that was removed takes no file. */
static void lock_again(nb_output_folder *output)
{
    nb_buffer lines = {0};
    nb_error unused;
    bool ok = nb_journal_read(&output->metrics, &lines, &unused);
    if (ok && is_copy_of_metrics(output, &lines))
        unlink(output->metrics.path);
    if (ok && nb_output_folder_lock_metrics(output, O_EXCL, &unused)) {
        nb_buffer_truncate(&output->metrics.unwritten, 0);
        nb_buffer_append(&output->metrics.unwritten, lines.data, lines.size);
        nb_journal_flush(&output->metrics, &unused);
    }
    nb_buffer_free(&lines);
}

bool nb_output_folder_hold(nb_output_folder *output, nb_error *err)
{
    pthread_mutex_lock(&output->lock);
    if (!is_ours(output))
        lock_again(output);
    pthread_mutex_unlock(&output->lock);
    return nb_output_folder_check(output, err);
}

char *nb_output_folder_make_set_aside(const nb_output_folder *output, nb_error *err)
{
    char *path = NULL;
    for (int number = 1; !path || nb_path_exists(path); number++) {
        free(path);
        path = nb_format("%s/" NB_CHECKPOINTS_FOLDER "/set-aside-%d", output->held_path, number);
    }
    if (nb_make_directories(path, err))
        return path;
    free(path);
    return NULL;
}
