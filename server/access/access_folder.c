#include "server/access/access_folder.h"

#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "job/output_layout.h"

#define CREDENTIALS_KEY "\"worker_token\":"

enum { MAX_SECRET_BYTES = 1 << 20 };

/* "out/" gives "out.access". A path such as "." has no name of its own, so its real one is used. */
static char *path_beside(const char *output, const char *real_output)
{
    char *name = nb_strdup(output);
    for (size_t length = strlen(name); length > 1 && name[length - 1] == '/';)
        name[--length] = '\0';
    const char *last = basename(name);
    bool is_named = strcmp(last, ".") != 0 && strcmp(last, "..") != 0;
    char *path = nb_format("%s.access", is_named ? name : real_output);
    free(name);
    return path;
}

static char *path_in_cache(const char *real_output)
{
    nb_hash hash = nb_hash_of(real_output, strlen(real_output));
    char *name = nb_format("nibble-access/%.16s", nb_hash_hex(hash).text);
    char *path = nb_user_cache_path(name);
    free(name);
    return path;
}

bool nb_access_folder_restore(const char *folder, nb_error *err)
{
    if (!nb_make_directories(folder, err))
        return false;
    chmod(folder, 0700); /* not every file system has modes */
    char *ignore = nb_format("%s/.gitignore", folder);
    bool ok = nb_path_exists(ignore) || nb_write_file(ignore, "*\n", 2, 0666, err);
    free(ignore);
    return ok;
}

static bool make_private(const char *folder, const char *output, nb_error *err)
{
    return nb_is_inside(folder, output) ? nb_fail(err, "%s would be inside it", folder)
                                        : nb_access_folder_restore(folder, err);
}

char *nb_access_folder_make(const char *output, nb_error *err)
{
    char resolved[PATH_MAX];
    const char *real_output = realpath(output, resolved) ? resolved : output;
    char *beside = path_beside(output, real_output), *cached = path_in_cache(real_output);
    char *folder = NULL;
    nb_error unused;
    /* Credentials that are there already may be in use. */
    bool is_exposed = !nb_credentials_exist(beside) && nb_would_be_published(beside);
    if (is_exposed)
        nb_fail(err, "%s would be inside a job's output", beside);
    if (!is_exposed && make_private(beside, output, err))
        folder = nb_strdup(beside);
    else if (!err->is_transient && cached && make_private(cached, output, &unused))
        folder = nb_strdup(cached);
    else
        nb_fail_at(err, "without --credentials, the job's secrets need a folder beside --output");
    free(cached);
    free(beside);
    return folder;
}

/* -- Secrets in the output -- */

typedef struct {
    const char *output;
    const nb_credentials *shared;
    char *destination; /* made once it is needed */
    bool ok;
    nb_error *err;
} sweep;

/* The names are common ones, so a file is ours only if it has one of our keys, even if damaged. */
static const struct {
    const char *name, *key;
} secrets[] = {
    {NB_CREDENTIALS_FILE, CREDENTIALS_KEY},
    {NB_JOIN_FILE, ",\n  \"address\":"},
    {NB_ADMIN_FILE, ",\n  \"address\":"},
    {NB_VIEW_FILE, ",\n  \"address\":"},
};

static bool holds(const nb_buffer *content, const char *text)
{
    return memmem(content->data, content->size, text, strlen(text)) != NULL;
}

static bool is_copy_of(const nb_credentials *shared, const nb_buffer *content)
{
    bool is_copy = false;
    for (nb_role role = 0; shared && role < NB_STORED_ROLE_COUNT; role++)
        is_copy |= holds(content, shared->tokens[role]);
    return is_copy;
}

/* Not a rename, since the output may be a file system of its own. */
static bool copy_out(sweep *s, const char *name, const nb_buffer *content)
{
    if (!s->destination)
        s->destination = nb_access_folder_make(s->output, s->err);
    if (!s->destination)
        return false;
    char *copy = nb_format("%s/%s", s->destination, name);
    bool ok = nb_write_file(copy, content->data, content->size, 0600, s->err);
    free(copy);
    return ok;
}

static bool take(sweep *s, const char *name, const char *key)
{
    char *path = nb_format("%s/%s", s->output, name);
    nb_buffer content = {0};
    bool ok = nb_read_file(&content, path, MAX_SECRET_BYTES, s->err);
    if (ok && holds(&content, key))
        ok = (is_copy_of(s->shared, &content) || copy_out(s, name, &content)) &&
             (unlink(path) == 0 || nb_fail_errno(s->err, "cannot remove %s", path));
    nb_buffer_free(&content);
    free(path);
    return ok;
}

/* A kill may have left one under its temporary name. */
static void take_if_secret(void *context, const char *name)
{
    sweep *s = context;
    for (size_t i = 0; s->ok && i < NB_COUNT(secrets); i++) {
        size_t length = strlen(secrets[i].name);
        if (strncmp(name, secrets[i].name, length) == 0 &&
            (!name[length] || nb_is_temporary_suffix(name + length)))
            s->ok = take(s, name, secrets[i].key);
    }
}

/* They are those of another job or of a fleet, so they are not ours to move. */
static void refuse_if_it_has_keys(void *context, const char *name)
{
    sweep *s = context;
    char *folder = nb_format("%s/%s", s->output, name);
    char *path = nb_format("%s/" NB_CREDENTIALS_FILE, folder);
    nb_buffer content = {0};
    nb_error unread;
    if (s->ok && nb_read_file(&content, path, MAX_SECRET_BYTES, &unread) &&
        holds(&content, CREDENTIALS_KEY) && nb_is_inside(folder, s->output))
        s->ok = nb_fail(s->err,
                        "the credentials in %s would be published with the output; move them out "
                        "of it, or choose another --output",
                        folder);
    nb_buffer_free(&content);
    free(path);
    free(folder);
}

bool nb_access_folder_take_secrets(const char *output, const nb_credentials *shared, nb_error *err)
{
    sweep s = {.output = output, .shared = shared, .ok = true, .err = err};
    bool ok = nb_list_folder(output, refuse_if_it_has_keys, &s, err) &&
              nb_list_folder(output, take_if_secret, &s, err) && s.ok;
    if (ok && s.destination)
        nb_log("moved the job's secrets from %s to %s", output, s.destination);
    free(s.destination);
    return ok;
}
