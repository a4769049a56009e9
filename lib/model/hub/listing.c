#include "model/hub/listing.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

/* A page has at most 1,000 entries. */
enum { MAX_PAGE_BYTES = 16 << 20, MAX_PAGES = 1000 };

static bool keep_page(void *page, int64_t offset, const void *data, size_t size_bytes,
                      nb_error *err)
{
    nb_buffer_truncate(page, (size_t)offset);
    nb_buffer_append(page, data, size_bytes);
    return offset < MAX_PAGE_BYTES || nb_fail(err, "the hub's list of files has no end");
}

static void add_entry(json_t *listing, const json_t *entry)
{
    const char *type = nb_json_text(entry, "type"), *path = nb_json_text(entry, "path");
    if (!type || !path || strcmp(type, "file") != 0)
        return;
    const json_t *lfs = nb_json_get(entry, "lfs");
    json_object_set_new(listing, path,
                        json_pack("{sO* sO* sO* sO* sO*}", "size", nb_json_get(entry, "size"),
                                  "blob_id", nb_json_get(entry, "oid"), "lfs_sha256",
                                  nb_json_get(lfs, "oid"), "lfs_size", nb_json_get(lfs, "size"),
                                  "xet_hash", nb_json_get(entry, "xetHash")));
}

static int add_page(json_t *listing, nb_http *http, const char *url, nb_error *err)
{
    nb_buffer page = {0};
    int status, retry = 0;
    do {
        status = nb_http_get(http, url, 0, keep_page, &page, err);
        if (status != 0)
            nb_fail(err, "the hub answered with HTTP status %d", status);
    } while (nb_http_wait_to_retry(http, retry++, err));

    json_t *entries = status == 200 && page.size ? json_loadb(page.data, page.size, 0, NULL) : NULL;
    if (status == 200 && !json_is_array(entries)) {
        nb_fail(err, "the hub's answer is no list of files");
        status = 0;
    }
    for (size_t i = 0; i < json_array_size(entries); i++)
        add_entry(listing, json_array_get(entries, i));
    json_decref(entries);
    nb_buffer_free(&page);
    return status;
}

/* From a header such as `<URL>; rel="prev", <URL>; rel="next"`, or NULL. The caller frees it. */
static char *next_url(const char *links)
{
    for (const char *at = links; at && (at = strchr(at, '<'));) {
        const char *url = at + 1, *after = url + strcspn(url, ">");
        size_t size = strcspn(after, "<");
        if (memmem(after, size, "rel=\"next\"", 10) || memmem(after, size, "rel=next", 8))
            return nb_format("%.*s", (int)(after - url), url);
        at = after;
    }
    return NULL;
}

int nb_hub_listing_get(json_t *listing, nb_http *http, const char *first_url, nb_error *err)
{
    char *url = nb_strdup(first_url);
    int status = 200;
    for (int page_count = 0; url && page_count < MAX_PAGES; page_count++) {
        status = add_page(listing, http, url, err);
        free(url);
        url = status == 200 ? next_url(nb_http_header(http, "Link")) : NULL;
    }
    if (url) {
        nb_fail(err, "the hub's list of files has over %d pages", MAX_PAGES);
        status = 0;
    }
    free(url);
    return status;
}
