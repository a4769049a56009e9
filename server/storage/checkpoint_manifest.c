#include "server/storage/checkpoint_manifest.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/memory.h"
#include "model/adapter/peft.h"

#define MANIFEST_FILE "checkpoint.json"

enum { MAX_MANIFEST_BYTES = 16 << 20 };

static const char *const data_files[] = {NB_PEFT_CONFIG_FILE, NB_PEFT_WEIGHTS_FILE,
                                         NB_OPTIMIZER_FILE};

/* Returns the manifest's record of a file as it now is, or NULL. */
static json_t *describe_file(const char *folder, const char *name, nb_error *err)
{
    char *path = nb_format("%s/%s", folder, name);
    nb_hash hash;
    size_t size_bytes;
    bool ok = nb_hash_file(&hash, &size_bytes, path, err);
    free(path);
    return ok ? json_pack("{s:I, s:s}", "size", (json_int_t)size_bytes, "xxh128",
                          nb_hash_hex(hash).text)
              : NULL;
}

/* In every version, the first line opens the object with the hash of all the bytes after it. So a
 * damaged version number is never taken for a newer format. */
static char *first_line_for(const char *rest, size_t size_bytes)
{
    return nb_format("{ \"xxh128\": \"%s\",\n", nb_hash_hex(nb_hash_of(rest, size_bytes)).text);
}

static bool write_sealed(const char *path, const json_t *manifest, nb_error *err)
{
    char *plain = json_dumps(manifest, JSON_INDENT(2));
    NB_ASSERT(plain);
    char *rest = nb_format("%s\n", plain + strlen("{\n"));
    char *first_line = first_line_for(rest, strlen(rest));
    char *text = nb_format("%s%s", first_line, rest);
    NB_ASSERT(strlen(text) <= MAX_MANIFEST_BYTES);
    bool ok = nb_write_file(path, text, strlen(text), 0666, err);
    free(text);
    free(first_line);
    free(rest);
    free(plain);
    return ok;
}

static bool is_sealed(const nb_buffer *text)
{
    const char *newline = memchr(text->data, '\n', text->size);
    if (!newline)
        return false;
    size_t line_bytes = (size_t)(newline + 1 - text->data);
    char *first_line = first_line_for(newline + 1, text->size - line_bytes);
    bool sealed = strncmp(text->data, first_line, strlen(first_line)) == 0;
    free(first_line);
    return sealed;
}

bool nb_checkpoint_manifest_write(const char *folder, const nb_checkpoint_content *state,
                                  nb_error *err)
{
    json_t *files = json_object();
    json_t *manifest = json_pack("{s:i, s:i, s:o, s:o}", "version", NB_CHECKPOINT_VERSION, "step",
                                 state->step, "job", json_deep_copy(state->job), "files", files);
    if (state->best.step > 0)
        json_object_set_new(
            manifest, "best",
            json_pack("{s:i, s:f}", "step", state->best.step, "loss", state->best.loss));
    bool ok = true;
    for (size_t i = 0; ok && i < NB_COUNT(data_files); i++)
        ok = json_object_set_new(files, data_files[i], describe_file(folder, data_files[i], err)) ==
             0;
    char *path = nb_format("%s/" MANIFEST_FILE, folder);
    ok = ok && write_sealed(path, manifest, err);
    free(path);
    json_decref(manifest);
    return ok;
}

/* After a failed read. Only what the file itself shows is damage: a file that this user may not
 * read, or that the disk does not give, may be sound. */
static nb_soundness judge_unread(const char *folder, const char *name, off_t limit_bytes)
{
    char *path = nb_format("%s/%s", folder, name);
    struct stat status;
    bool is_damaged = stat(path, &status) == 0
                          ? !S_ISREG(status.st_mode) || status.st_size > limit_bytes
                          : errno == ENOENT || errno == ENOTDIR;
    free(path);
    return is_damaged ? NB_DAMAGED : NB_UNREADABLE;
}

static nb_soundness damaged(nb_error *err, const char *name, const char *fault)
{
    nb_fail(err, "%s %s", name, fault);
    return NB_DAMAGED;
}

static nb_soundness read_manifest(json_t **manifest, const char *folder, nb_error *err)
{
    char *path = nb_format("%s/" MANIFEST_FILE, folder);
    nb_buffer text = {0};
    nb_soundness state = NB_WHOLE;
    *manifest = NULL;
    if (!nb_read_file(&text, path, MAX_MANIFEST_BYTES, err))
        state = judge_unread(folder, MANIFEST_FILE, MAX_MANIFEST_BYTES);
    else if (!is_sealed(&text))
        state = damaged(err, MANIFEST_FILE, "does not match its checksum");
    else
        *manifest = nb_json_parse(text.data, text.size, JSON_ALLOW_NUL, path, err);
    nb_buffer_free(&text);
    free(path);
    return state == NB_WHOLE && !*manifest ? NB_DAMAGED : state;
}

json_int_t nb_checkpoint_manifest_version(const json_t *manifest)
{
    return json_integer_value(json_object_get(manifest, "version"));
}

static nb_soundness check_contents(const char *folder, int32_t step, const json_t *manifest,
                                   nb_error *err)
{
    json_int_t version = nb_checkpoint_manifest_version(manifest);
    if (version < 1 || version > NB_CHECKPOINT_VERSION ||
        !json_is_object(json_object_get(manifest, "job")))
        return damaged(err, MANIFEST_FILE, "lacks its version or its job");
    if (step != NB_ANY_STEP && json_integer_value(json_object_get(manifest, "step")) != step)
        return damaged(err, MANIFEST_FILE, "is that of another step");
    for (size_t i = 0; i < NB_COUNT(data_files); i++) {
        json_t *actual = describe_file(folder, data_files[i], err);
        if (!actual)
            return judge_unread(folder, data_files[i], INT64_MAX);
        bool equal =
            json_equal(actual, json_object_get(json_object_get(manifest, "files"), data_files[i]));
        json_decref(actual);
        if (!equal)
            return damaged(err, data_files[i], "does not match its checksum");
    }
    return NB_WHOLE;
}

/* -- What is known to be whole -- */

/* Stamps of the checkpoints that this process has written or read in full, the latest first, which
 * spare pruning from reading them again. They are not stored, since a disk can damage a file
 * without changing its times: each process checks for itself, once. */
static nb_hash whole_stamps[2 * NB_KEPT_CHECKPOINTS];
static pthread_mutex_t stamps_lock = PTHREAD_MUTEX_INITIALIZER;

/* Changes whenever a file of the checkpoint is written, replaced or removed. */
static nb_hash stamp_of(const char *folder)
{
    struct {
        ino_t inode;
        off_t size_bytes;
        struct timespec modified, changed;
    } facts[NB_COUNT(data_files) + 1] = {0};
    for (size_t i = 0; i < NB_COUNT(facts); i++) {
        char *path =
            nb_format("%s/%s", folder, i < NB_COUNT(data_files) ? data_files[i] : MANIFEST_FILE);
        struct stat status;
        if (stat(path, &status) == 0) {
            facts[i].inode = status.st_ino;
            facts[i].size_bytes = status.st_size;
            facts[i].modified = status.st_mtim;
            facts[i].changed = status.st_ctim;
        }
        free(path);
    }
    return nb_hash_of(facts, sizeof facts);
}

/* Says whether the stamp was there. */
static bool take_stamp(nb_hash stamp)
{
    bool known = false;
    pthread_mutex_lock(&stamps_lock);
    for (size_t i = 0; i < NB_COUNT(whole_stamps); i++) {
        known |= nb_hash_equal(whole_stamps[i], stamp);
        if (known)
            whole_stamps[i] = i + 1 < NB_COUNT(whole_stamps) ? whole_stamps[i + 1] : (nb_hash){0};
    }
    pthread_mutex_unlock(&stamps_lock);
    return known;
}

static void put_stamp(nb_hash stamp)
{
    pthread_mutex_lock(&stamps_lock);
    memmove(whole_stamps + 1, whole_stamps, sizeof whole_stamps - sizeof *whole_stamps);
    whole_stamps[0] = stamp;
    pthread_mutex_unlock(&stamps_lock);
}

nb_soundness nb_checkpoint_manifest_verify(json_t **manifest, const char *folder, int32_t step,
                                           nb_error *err)
{
    nb_hash stamp = stamp_of(folder);
    take_stamp(stamp);
    nb_soundness state = read_manifest(manifest, folder, err);
    if (state == NB_WHOLE)
        state = check_contents(folder, step, *manifest, err);
    if (state == NB_WHOLE)
        put_stamp(stamp);
    return state;
}

bool nb_checkpoint_manifest_is_whole(const char *folder, int32_t step)
{
    nb_hash stamp = stamp_of(folder);
    json_t *manifest = NULL;
    nb_error damage;
    bool whole = take_stamp(stamp);
    if (whole)
        put_stamp(stamp);
    else
        whole = nb_checkpoint_manifest_verify(&manifest, folder, step, &damage) == NB_WHOLE;
    json_decref(manifest);
    return whole;
}

void nb_checkpoint_manifest_note_whole(const char *folder)
{
    put_stamp(stamp_of(folder));
}

nb_best nb_checkpoint_manifest_best(const json_t *manifest)
{
    const json_t *best = json_object_get(manifest, "best");
    return (nb_best){.step = (int32_t)json_integer_value(json_object_get(best, "step")),
                     .loss = json_number_value(json_object_get(best, "loss"))};
}
