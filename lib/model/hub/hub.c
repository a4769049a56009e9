#include "model/hub/hub.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/disk.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/hub/download.h"
#include "model/hub/listing.h"

enum { MAX_NAME_PART_LENGTH = 96 };

typedef struct {
    const char *noun, *local_noun; /* the second for what its name could also mean */
    const char *plural;            /* in the hub's API and in the cache */
    const char *url_prefix;
    const char *usual_file; /* whose reply names the commit */
} repo_kind;

static const repo_kind kinds[] = {
    [NB_HUB_MODEL] = {"model", "folder", "models", "", "config.json"},
    [NB_HUB_DATA_SET] = {"data set", "file or folder", "datasets", "datasets/", "README.md"},
};

struct nb_hub_repo {
    const repo_kind *kind;
    char *name;
    nb_hub_settings settings;
    nb_hub_cache cache;
    nb_http *http;   /* NULL when only the cache answers */
    bool is_pinned;  /* to a commit that the caller named */
    bool is_untried; /* the cache has had every file so far, and the hub may be out of reach */
    nb_error outage; /* why it was given up for the cache; else empty */
};

static bool is_name_part(const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (!isalnum((unsigned char)text[i]) && !strchr("_.-", text[i]))
            return false;
    return length > 0 && length <= MAX_NAME_PART_LENGTH && !strchr(".-", text[0]);
}

bool nb_is_hub_name(const char *text)
{
    const char *slash = strchr(text, '/');
    return slash && is_name_part(text, (size_t)(slash - text)) &&
           is_name_part(slash + 1, strlen(slash + 1)) && !strstr(text, "--") && !strstr(text, "..");
}

static void append_segment(nb_buffer *url, nb_http *http, const char *segment)
{
    char *escaped = nb_http_escape(http, segment);
    nb_buffer_printf(url, "/%s", escaped);
    free(escaped);
}

/* A slash in the revision is escaped, and one in the file's path is not. */
static char *url_of(const nb_hub_repo *repo, const char *revision, const char *file)
{
    nb_buffer url = {0};
    nb_buffer_printf(&url, "%s/%s%s/resolve", repo->settings.endpoint, repo->kind->url_prefix,
                     repo->name);
    append_segment(&url, repo->http, revision);
    char *segments = nb_strdup(file);
    for (char *rest = segments; rest;)
        append_segment(&url, repo->http, strsep(&rest, "/"));
    free(segments);
    return url.data;
}

static bool has_error_code(const nb_hub_repo *repo, const char *code)
{
    const char *given = nb_http_header(repo->http, "X-Error-Code");
    return given && strcmp(given, code) == 0;
}

/* Returns the last status, as nb_http_head does. */
static int look_up(const nb_hub_repo *repo, const char *url, bool retries, nb_error *err)
{
    for (int retry = 0;; retry++) {
        int status = nb_http_head(repo->http, url, err);
        if (status != 0)
            nb_fail(err, "the hub answered with HTTP status %d", status);
        if (!retries || !nb_http_wait_to_retry(repo->http, retry, err))
            return status;
    }
}

static bool is_found(int status)
{
    return status >= 200 && status < 400;
}

/* Completes the message of a failed look_up. */
static bool explain(const nb_hub_repo *repo, int status, nb_error *err)
{
    if (status == 0) {
        nb_fail(err, "%s; check the network and HF_ENDPOINT", err->message);
        return nb_http_may_recover(repo->http) && nb_fail_for_now(err);
    }
    const char *token_remedy = repo->settings.token ? "check that your token may read it"
                                                    : "set HF_TOKEN to a token that may read it";
    if (has_error_code(repo, "GatedRepo"))
        return nb_fail(err, "the hub's %s is gated; accept its terms at %s/%s%s and %s",
                       repo->kind->noun, repo->settings.endpoint, repo->kind->url_prefix,
                       repo->name, token_remedy);
    if (has_error_code(repo, "RevisionNotFound") && repo->is_pinned)
        return nb_fail(err,
                       "the hub no longer has it; restore it to the cache, or start a new job");
    if (has_error_code(repo, "RevisionNotFound"))
        return nb_fail(
            err, "the hub's %s has no revision %.200s; name another, or download it into a folder",
            repo->kind->noun, repo->cache.revision);

    const char *said = nb_http_header(repo->http, "X-Error-Message");
    if (said)
        nb_fail(err, "%s: %.200s", err->message, said);
    if (status == 401 || status == 403 || status == 404)
        return nb_fail(err,
                       "the hub shows no such %s (%s); check the spelling, or if it is private, "
                       "%s",
                       repo->kind->noun, err->message, token_remedy);
    nb_fail(err, "%s; try again later", err->message);
    return nb_fail_for_now(err);
}

static bool ask_for_commit(nb_hub_repo *repo, nb_hub_id *commit, bool retries, nb_error *err)
{
    char *url = url_of(repo, repo->is_pinned ? repo->cache.commit.text : repo->cache.revision,
                       repo->kind->usual_file);
    int status = look_up(repo, url, retries, err);
    free(url);
    /* The hub names the commit even when it lacks the file. */
    if (!is_found(status) && !(status == 404 && has_error_code(repo, "EntryNotFound")))
        return explain(repo, status, err);
    return nb_hub_id_parse(commit, nb_http_header(repo->http, "X-Repo-Commit")) ||
           nb_fail(err, "%s names no commit, so it is not a hub; check HF_ENDPOINT and any proxy",
                   repo->settings.endpoint);
}

static void fall_back_on_cache(nb_hub_repo *repo, const nb_error *cause)
{
    nb_warn("using only the cached files of %s, as %s", repo->name, cause->message);
    repo->outage = *cause;
    nb_http_free(repo->http);
    repo->http = NULL;
}

/* The name may be a mistyped folder, so a failure speaks of both. */
static bool choose_commit(nb_hub_repo *repo, nb_error *err)
{
    bool cached = nb_hub_cache_use_last_commit(&repo->cache);
    if (repo->settings.offline)
        return cached ||
               nb_fail(err,
                       "there is no %s %s, and no such %s in %s; correct the name, "
                       "or unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it",
                       repo->kind->local_noun, repo->name, repo->kind->noun, repo->settings.cache);
    repo->http = nb_http_new(&repo->settings, err);
    if (!repo->http)
        return false;
    nb_hub_id commit;
    if (ask_for_commit(repo, &commit, !cached, err))
        return nb_hub_cache_use_commit(&repo->cache, &commit, err);
    if (!cached) {
        bool is_transient = err->is_transient;
        nb_fail(err, "there is no %s %s, and %s", repo->kind->local_noun, repo->name, err->message);
        return is_transient && nb_fail_for_now(err);
    }
    nb_warn("using the cached commit of %s, as %s", repo->name, err->message);
    repo->is_untried = true;
    return true;
}

static bool pin_commit(nb_hub_repo *repo, const char *text, nb_error *err)
{
    nb_hub_id commit;
    if (!nb_hub_id_parse(&commit, text))
        return nb_fail(err, "%.80s is not a commit of %s; give all of its hex digits", text,
                       repo->name);
    repo->is_pinned = true;
    bool cached = repo->is_untried = nb_hub_cache_pin_commit(&repo->cache, &commit);
    if (repo->settings.offline)
        return cached || nb_fail(err,
                                 "commit %s of %s is not in %s; unset HF_HUB_OFFLINE and "
                                 "TRANSFORMERS_OFFLINE to download it",
                                 text, repo->name, repo->settings.cache);
    repo->http = nb_http_new(&repo->settings, err);
    if (!repo->http || cached)
        return repo->http != NULL;
    return (ask_for_commit(repo, &commit, true, err) &&
            nb_make_directories(repo->cache.snapshot, err)) ||
           nb_fail_at(err, "cannot download commit %s of %s", text, repo->name);
}

nb_hub_repo *nb_hub_repo_open(nb_hub_kind kind, const char *name, const char *revision,
                              const char *commit, nb_error *err)
{
    NB_ASSERT(nb_is_hub_name(name));
    if (!nb_hub_path_is_safe(revision)) {
        nb_fail(err, "\"%.200s\" is no revision of %s; name a branch, a tag or a commit", revision,
                name);
        return NULL;
    }
    nb_hub_repo *repo = nb_alloc(1, sizeof *repo);
    repo->kind = &kinds[kind];
    repo->name = nb_strdup(name);
    if (nb_hub_settings_read(&repo->settings, err)) {
        repo->cache = nb_hub_cache_of(repo->settings.cache, repo->kind->plural, name, revision);
        repo->cache.avoids_symlinks = repo->settings.avoids_symlinks;
        if (commit ? pin_commit(repo, commit, err) : choose_commit(repo, err))
            return repo;
    }
    nb_hub_repo_free(repo);
    return NULL;
}

void nb_hub_repo_free(nb_hub_repo *repo)
{
    if (!repo)
        return;
    nb_http_free(repo->http);
    nb_hub_cache_free(&repo->cache);
    nb_hub_settings_free(&repo->settings);
    free(repo->name);
    free(repo);
}

const char *nb_hub_repo_commit(const nb_hub_repo *repo)
{
    return repo->cache.commit.text;
}

const char *nb_hub_repo_folder(const nb_hub_repo *repo)
{
    return repo->cache.snapshot;
}

bool nb_hub_repo_is_offline(const nb_hub_repo *repo)
{
    return !repo->http;
}

const nb_error *nb_hub_repo_outage(const nb_hub_repo *repo)
{
    return repo->outage.message[0] ? &repo->outage : NULL;
}

/* A redirect's own ETag and length are those of its body; the X-Linked ones are the file's. */
static bool describe(nb_remote_file *remote, int status, nb_error *err)
{
    const char *etag = nb_http_header(remote->http, "X-Linked-Etag");
    if (!nb_hub_id_parse(&remote->etag, etag ? etag : nb_http_header(remote->http, "ETag")))
        return nb_fail(err, "the hub gives no checksum for %s; check HF_ENDPOINT and any proxy",
                       remote->name);
    const char *size = nb_http_header(remote->http, "X-Linked-Size");
    if (!size && status < 300)
        size = nb_http_header(remote->http, "Content-Length");
    /* Proxies drop the length from a reply that they might compress. */
    remote->size_bytes = size && isdigit((unsigned char)*size) ? strtoll(size, NULL, 10) : -1;
    return true;
}

/* Mirrors send a bare 404. */
static bool is_absent(const nb_hub_repo *repo, int status)
{
    return status == 404 &&
           (has_error_code(repo, "EntryNotFound") || !nb_http_header(repo->http, "X-Error-Code"));
}

/* Leaves the ETag empty if there is nothing to download. The caller frees the URL. */
static bool find_file(nb_hub_repo *repo, nb_remote_file *remote, const char *file, nb_error *err)
{
    *remote = (nb_remote_file){.http = repo->http, .name = file};
    if (!repo->http || nb_hub_cache_has(&repo->cache, file) ||
        nb_hub_cache_knows_absent(&repo->cache, file))
        return true;
    remote->url = url_of(repo, repo->cache.commit.text, file);
    int status = look_up(repo, remote->url, true, err);
    if (!is_found(status) && !is_absent(repo, status)) {
        explain(repo, status, err);
        if (repo->is_untried)
            fall_back_on_cache(repo, err);
        return repo->is_untried || nb_fail_at(err, "cannot download %s of %s", file, repo->name);
    }
    repo->is_untried = false;
    /* A bare 404 is too weak to record, for good, in a cache that others trust. */
    if (has_error_code(repo, "EntryNotFound"))
        nb_hub_cache_note_absent(&repo->cache, file);
    return !is_found(status) || describe(remote, status, err);
}

static bool check_room(const nb_hub_repo *repo, const nb_remote_file *remotes, size_t count,
                       nb_error *err)
{
    double missing_bytes = 0; /* a sum of the hub's figures could overflow an integer */
    for (size_t i = 0; i < count; i++) {
        if (remotes[i].size_bytes <= 0)
            continue;
        char *blob = nb_hub_cache_blob_path(&repo->cache, &remotes[i].etag);
        missing_bytes += (double)nb_download_missing_bytes(&remotes[i], blob);
        free(blob);
    }
    double free_bytes = (double)nb_free_disk_bytes(repo->cache.folder);
    if (missing_bytes <= free_bytes)
        return true;
    nb_fail(err,
            "downloading %s needs %s more in %s, but that disk has only %s free; make room or set "
            "HF_HUB_CACHE to a folder on another",
            repo->name, nb_bytes_text(missing_bytes).text, repo->settings.cache,
            nb_bytes_text(free_bytes).text);
    return nb_fail_for_now(err);
}

bool nb_hub_repo_fetch(nb_hub_repo *repo, const char *const *files, size_t file_count,
                       nb_error *err)
{
    nb_remote_file *remotes = nb_alloc(file_count, sizeof *remotes);
    bool ok = true;
    for (size_t i = 0; ok && i < file_count; i++)
        ok = find_file(repo, &remotes[i], files[i], err);
    ok = ok && check_room(repo, remotes, file_count, err);
    for (size_t i = 0; i < file_count; i++) {
        nb_remote_file *remote = &remotes[i];
        if (ok && remote->etag.text[0])
            ok = nb_hub_cache_add(&repo->cache, files[i], &remote->etag, nb_download, remote, err);
        free((void *)remote->url);
    }
    free(remotes);
    return ok;
}

/* For what the cache lacks, once only the cache answers. */
static bool fail_for_want_of_hub(const nb_hub_repo *repo, const char *what, nb_error *err)
{
    if (!nb_hub_repo_outage(repo))
        return nb_fail(err,
                       "the cached copy of %s has no %s; run once with the hub in reach and "
                       "HF_HUB_OFFLINE unset",
                       repo->name, what);
    *err = repo->outage;
    return nb_fail_at(err, "cannot download %s of %s", what, repo->name);
}

bool nb_hub_repo_fetch_listed(nb_hub_repo *repo, nb_list files, nb_error *err)
{
    if (!nb_hub_repo_fetch(repo, files.items, files.count, err))
        return false;
    for (size_t i = 0; i < files.count; i++) {
        if (nb_hub_cache_has(&repo->cache, files.items[i]))
            continue;
        if (!repo->http)
            return fail_for_want_of_hub(repo, files.items[i], err);
        return nb_fail(err, "the hub lists %s of %s, but does not serve it; check HF_ENDPOINT",
                       files.items[i], repo->name);
    }
    return true;
}

/* `scope` follows the commit in the URL. Returns a status, as nb_hub_listing_get does. */
static int get_listing(const nb_hub_repo *repo, json_t *listing, const char *scope, nb_error *err)
{
    char *url = nb_format("%s/api/%s/%s/tree/%s%s", repo->settings.endpoint, repo->kind->plural,
                          repo->name, repo->cache.commit.text, scope);
    int status = nb_hub_listing_get(listing, repo->http, url, err);
    free(url);
    return status;
}

static json_t *list_all(nb_hub_repo *repo, nb_error *err)
{
    json_t *listing = nb_hub_cache_read_listing(&repo->cache);
    if (listing)
        return listing;
    if (!repo->http) {
        fail_for_want_of_hub(repo, "list of its files", err);
        return NULL;
    }
    listing = json_object();
    int status = get_listing(repo, listing, "?recursive=true&expand=false", err);
    if (status == 200) {
        nb_hub_cache_write_listing(&repo->cache, listing);
        return listing;
    }
    json_decref(listing);
    explain(repo, status, err);
    nb_error_prefix(err, "cannot list the files of %s", repo->name);
    return NULL;
}

bool nb_hub_repo_list(nb_hub_repo *repo, nb_list *files, nb_error *err)
{
    json_t *listing = list_all(repo, err), *unused;
    const char *path;
    json_object_foreach (listing, path, unused)
        if (nb_hub_path_is_safe(path))
            nb_list_add(files, path, strlen(path));
    json_decref(listing);
    return listing != NULL;
}

static bool is_file_in(const char *folder, const char *path)
{
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && strrchr(path, '/') == path + length &&
           path[length + 1] && path[length + 1] != '.';
}

bool nb_hub_repo_fetch_folder(nb_hub_repo *repo, const char *folder, nb_error *err)
{
    if (!repo->http)
        return true;
    json_t *listing = json_object(), *unused;
    char *scope = nb_format("/%s", folder);
    int status = get_listing(repo, listing, scope, err);
    /* There may be no such folder, and a mirror may serve only files. As in transformers, a cache
     * that has had every file also serves without a network. */
    bool ok = status == 0 ? repo->is_untried : !nb_http_may_recover(repo->http);
    if (!ok) {
        explain(repo, status, err);
        nb_error_prefix(err, "cannot list %s of %s", folder, repo->name);
    }
    const char *path;
    json_object_foreach (listing, path, unused)
        ok = ok && (!is_file_in(folder, path) || nb_hub_repo_fetch(repo, &path, 1, err));
    json_decref(listing);
    free(scope);
    return ok;
}
