#include "model/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

bool nb_hub_id_parse(nb_hub_id *id, const char *text)
{
    if (!text)
        return false;
    text += strncmp(text, "W/", 2) == 0 ? 2 : 0;
    text += *text == '"';
    size_t length = strspn(text, "0123456789abcdef");
    if ((length != 40 && length != 64) || text[length + strspn(text + length, "\"\n")] != '\0')
        return false;
    *id = (nb_hub_id){0};
    memcpy(id->text, text, length);
    return true;
}

bool nb_hub_path_is_safe(const char *path)
{
    for (;; path++) {
        size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length)
            return false;
        path += length;
        if (!*path)
            return true;
    }
}

nb_hub_cache nb_hub_cache_of(const char *root, const char *kind, const char *name,
                             const char *revision)
{
    int owner_length = (int)strcspn(name, "/");
    char *folder = nb_format("%s--%.*s--%s", kind, owner_length, name, name + owner_length + 1);
    nb_hub_cache cache = {.folder = nb_format("%s/%s", root, folder),
                          .lock_folder = nb_format("%s/.locks/%s", root, folder),
                          .revision = nb_strdup(revision)};
    free(folder);
    return cache;
}

void nb_hub_cache_free(nb_hub_cache *cache)
{
    free(cache->folder);
    free(cache->lock_folder);
    free(cache->revision);
    free(cache->snapshot);
    *cache = (nb_hub_cache){0};
}

static bool make_parent(const char *path, nb_error *err)
{
    char *parent = nb_format("%.*s", (int)(strrchr(path, '/') - path), path);
    bool ok = nb_make_directories(parent, err);
    free(parent);
    return ok;
}

bool nb_hub_cache_pin_commit(nb_hub_cache *cache, const nb_hub_id *commit)
{
    cache->commit = *commit;
    free(cache->snapshot);
    cache->snapshot = nb_format("%s/snapshots/%s", cache->folder, commit->text);
    return nb_is_directory(cache->snapshot);
}

bool nb_hub_cache_use_last_commit(nb_hub_cache *cache)
{
    nb_hub_id commit;
    if (nb_hub_id_parse(&commit, cache->revision))
        return nb_hub_cache_pin_commit(cache, &commit);
    char *path = nb_format("%s/refs/%s", cache->folder, cache->revision);
    nb_buffer text = {0};
    nb_error ignored;
    bool cached = nb_read_file(&text, path, sizeof commit, &ignored) &&
                  nb_hub_id_parse(&commit, text.data) && nb_hub_cache_pin_commit(cache, &commit);
    nb_buffer_free(&text);
    free(path);
    return cached;
}

bool nb_hub_cache_use_commit(nb_hub_cache *cache, const nb_hub_id *commit, nb_error *err)
{
    /* Writing nothing when nothing changed lets a read-only cache serve. */
    if (nb_hub_cache_use_last_commit(cache) && strcmp(cache->commit.text, commit->text) == 0)
        return true;
    nb_hub_cache_pin_commit(cache, commit);
    char *path = nb_format("%s/refs/%s", cache->folder, cache->revision);
    bool ok = nb_make_directories(cache->snapshot, err);
    if (ok && strcmp(cache->revision, commit->text) != 0)
        ok = make_parent(path, err) &&
             nb_write_file(path, commit->text, strlen(commit->text), 0666, err);
    free(path);
    return ok || nb_fail(err, "%s; point HF_HOME at a folder that can be written", err->message);
}

static char *path_of(const nb_hub_cache *cache, const char *area, const char *file)
{
    return nb_format("%s/%s/%s/%s", cache->folder, area, cache->commit.text, file);
}

static bool area_has(const nb_hub_cache *cache, const char *area, const char *file)
{
    char *path = path_of(cache, area, file);
    bool exists = nb_path_exists(path);
    free(path);
    return exists;
}

bool nb_hub_cache_has(const nb_hub_cache *cache, const char *file)
{
    return area_has(cache, "snapshots", file);
}

bool nb_hub_cache_knows_absent(const nb_hub_cache *cache, const char *file)
{
    return area_has(cache, ".no_exist", file);
}

void nb_hub_cache_note_absent(const nb_hub_cache *cache, const char *file)
{
    char *path = path_of(cache, ".no_exist", file);
    nb_error ignored;
    if (make_parent(path, &ignored))
        nb_write_file(path, "", 0, 0666, &ignored);
    free(path);
}

enum { LISTING_VERSION = 1 };
#define LISTING_PATH "%s/trees/%s.json"

json_t *nb_hub_cache_read_listing(const nb_hub_cache *cache)
{
    char *path = nb_format(LISTING_PATH, cache->folder, cache->commit.text);
    json_t *tree = json_load_file(path, 0, NULL), *files = json_object_get(tree, "files");
    bool is_usable =
        json_integer_value(json_object_get(tree, "format_version")) == LISTING_VERSION &&
        json_is_object(files);
    json_t *listing = is_usable ? json_incref(files) : NULL;
    json_decref(tree);
    free(path);
    return listing;
}

void nb_hub_cache_write_listing(const nb_hub_cache *cache, json_t *listing)
{
    char *path = nb_format(LISTING_PATH, cache->folder, cache->commit.text);
    json_t *tree = json_pack("{si sO}", "format_version", LISTING_VERSION, "files", listing);
    nb_error ignored;
    if (make_parent(path, &ignored))
        nb_json_write(path, tree, 0666, &ignored);
    json_decref(tree);
    free(path);
}

/* Returns a descriptor that holds the lock until it is closed, or -1. On a file system without
 * flock it holds nothing, and the checksum is what catches two writers. */
static int take_lock(const char *path, const char *file, nb_error *err)
{
    for (;;) {
        int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
        if (descriptor < 0) {
            nb_fail_errno(err, "cannot create the lock %s", path);
            return -1;
        }
        fchmod(descriptor, 0664); /* whatever the umask, so that a group can share the cache */
        if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
            nb_log("waiting for another process that is downloading %s", file);
            while (flock(descriptor, LOCK_EX) != 0 && errno == EINTR)
                continue;
        }
        /* Some versions of Python's filelock remove the file as they release it. */
        if (nb_is_still_named(descriptor, path))
            return descriptor;
        close(descriptor);
    }
}

static bool copy_blob(const char *blob, const char *path, nb_error *err)
{
    nb_mapping content = {0};
    bool ok = nb_map_file(&content, blob, err) &&
              nb_write_file(path, content.data, content.size_bytes, 0666, err);
    nb_unmap_file(&content);
    return ok;
}

/* Without symlinks, a new blob is moved. An older one may serve other commits, and is copied. */
static bool place_blob(const nb_hub_cache *cache, const char *file, const char *blob, bool is_new,
                       nb_error *err)
{
    char *path = path_of(cache, "snapshots", file);
    nb_buffer target = {0};
    for (const char *slash = file; (slash = strchr(slash, '/')); slash++)
        nb_buffer_append_text(&target, "../");
    nb_buffer_printf(&target, "../../blobs%s", strrchr(blob, '/'));
    unlink(path); /* a symlink whose blob was deleted */
    bool ok = make_parent(path, err);
    bool is_symlinked =
        ok && !cache->avoids_symlinks && (symlink(target.data, path) == 0 || errno == EEXIST);
    if (ok && !is_symlinked)
        ok = is_new ? rename(blob, path) == 0 || nb_fail_errno(err, "cannot write %s", path)
                    : copy_blob(blob, path, err);
    nb_buffer_free(&target);
    free(path);
    return ok;
}

char *nb_hub_cache_blob_path(const nb_hub_cache *cache, const nb_hub_id *etag)
{
    return nb_format("%s/blobs/%s", cache->folder, etag->text);
}

bool nb_hub_cache_add(const nb_hub_cache *cache, const char *file, const nb_hub_id *etag,
                      nb_blob_maker *make, void *context, nb_error *err)
{
    char *blob = nb_hub_cache_blob_path(cache, etag);
    char *lock_path = nb_format("%s/%s.lock", cache->lock_folder, etag->text);
    bool ok = make_parent(blob, err) && make_parent(lock_path, err);
    int lock = ok ? take_lock(lock_path, file, err) : -1;
    bool is_new = !nb_path_exists(blob);
    ok = lock >= 0 &&
         (nb_hub_cache_has(cache, file) ||
          ((!is_new || make(context, blob, err)) && place_blob(cache, file, blob, is_new, err)));
    if (lock >= 0)
        close(lock);
    free(lock_path);
    free(blob);
    return ok;
}
