/* One model's part of the cache that huggingface_hub also reads and writes. A data set's is alike,
 * in datasets--ORG--NAME.
 *
 *     models--ORG--NAME/refs/REVISION            the commit last seen
 *                       blobs/ETAG               a file's content, named by its checksum
 *                       snapshots/COMMIT/FILE    a relative symlink to the blob, or the content
 *                       .no_exist/COMMIT/FILE    empty: the commit has no such file
 *                       trees/COMMIT.json        the commit's list of files
 *     .locks/models--ORG--NAME/ETAG.lock         held by whoever writes the blob
 */
#pragma once

#include "base/json.h"

/* A commit, or a file's checksum: 40 or 64 lower-case hex digits, and so safe in a path. */
typedef struct {
    char text[65];
} nb_hub_id;

/* False if the text, once an ETag's quotes and "W/" are dropped, is no such id. Accepts NULL. */
bool nb_hub_id_parse(nb_hub_id *id, const char *text);

/* Whether it stays within the folder that it is joined to: no part is empty, "." or "..". */
bool nb_hub_path_is_safe(const char *path);

/* Owns its strings. */
typedef struct {
    char *folder, *lock_folder;
    char *revision;
    bool avoids_symlinks;
    nb_hub_id commit;
    char *snapshot; /* the commit's folder; NULL until a commit is chosen */
} nb_hub_cache;

/* `kind` is "models" or "datasets". */
nb_hub_cache nb_hub_cache_of(const char *root, const char *kind, const char *name,
                             const char *revision);
void nb_hub_cache_free(nb_hub_cache *cache); /* accepts a zeroed struct */

/* Chooses the revision's last commit, if its snapshot exists. */
bool nb_hub_cache_use_last_commit(nb_hub_cache *cache);
/* Chooses a commit, leaving refs/ alone, and says whether its snapshot exists. */
bool nb_hub_cache_pin_commit(nb_hub_cache *cache, const nb_hub_id *commit);
/* Chooses a commit and remembers it. */
bool nb_hub_cache_use_commit(nb_hub_cache *cache, const nb_hub_id *commit, nb_error *err);

bool nb_hub_cache_has(const nb_hub_cache *cache, const char *file);
bool nb_hub_cache_knows_absent(const nb_hub_cache *cache, const char *file);
/* Only saves a later request, so it does not matter if this fails. */
void nb_hub_cache_note_absent(const nb_hub_cache *cache, const char *file);

/* The commit's files, as in listing.h, or NULL if they are not known. The caller releases them. */
json_t *nb_hub_cache_read_listing(const nb_hub_cache *cache);
/* Only saves later requests, so it does not matter if this fails. */
void nb_hub_cache_write_listing(const nb_hub_cache *cache, json_t *listing);

/* Where the blob is, or will be. The caller frees it. */
char *nb_hub_cache_blob_path(const nb_hub_cache *cache, const nb_hub_id *etag);

/* Makes the blob at `path`, whole or not at all. */
typedef bool nb_blob_maker(void *context, const char *path, nb_error *err);

/* Puts a file into the snapshot. If its blob is missing, has it made first, under the lock. */
bool nb_hub_cache_add(const nb_hub_cache *cache, const char *file, const nb_hub_id *etag,
                      nb_blob_maker *make, void *context, nb_error *err);
