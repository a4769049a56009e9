#include "job/data_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "job/data_layout.h"
#include "job/data_slice.h"
#include "job/data_splits.h"
#include "text/files/file_pattern.h"

#define COMMITS "data_commits"

/* Ends the text at `mark`, and gives what followed. Both may be NULL. */
static const char *cut_at(char *mark)
{
    if (mark)
        *mark = '\0';
    return mark ? mark + 1 : NULL;
}

static bool add_matches(nb_list *files, const char *pattern, nb_error *err)
{
    size_t earlier_count = files->count;
    return nb_file_pattern_expand(files, pattern, err) &&
           (files->count > earlier_count ||
            nb_fail(err, "no file matches %s; correct the pattern", pattern));
}

static bool add_from_hub(nb_list *files, nb_data_choice choice, const char *revision, json_t *pins,
                         nb_error *err)
{
    char *key = nb_format("%s@%s", choice.name, revision);
    const char *pinned = nb_json_text(json_object_get(pins, COMMITS), key);
    nb_hub_repo *hub = nb_hub_repo_open(NB_HUB_DATA_SET, choice.name, revision, pinned, err);
    bool ok = hub && nb_choose_data_files(files, nb_hub_repo_folder(hub), hub, choice, err);
    if (ok && pins) {
        json_t *commits = json_pack("{s{ss}}", COMMITS, key, nb_hub_repo_commit(hub));
        json_object_update_recursive(pins, commits);
        json_decref(commits);
    }
    nb_hub_repo_free(hub);
    free(key);
    return ok;
}

/* For a name that is no path or pattern. */
static bool add_remote(nb_list *files, const char *name, bool is_held_out, json_t *pins,
                       nb_error *err)
{
    char *parts = nb_strdup(name);
    const char *revision = cut_at(strchr(parts, '@'));
    nb_data_choice choice = {parts, .split = cut_at(strchr(parts, ':')),
                             .is_held_out = is_held_out};
    char *slash = strchr(parts, '/');
    choice.subset = cut_at(slash ? strchr(slash + 1, '/') : NULL);
    /* The hub need not hear of a mistyped data/train.jsonl. */
    bool is_path = !revision && !choice.split && nb_is_named_as_data(name);
    bool ok = true;
    bool is_on_hub = nb_is_hub_name(parts) && !(choice.subset && strchr(choice.subset, '/'));
    if (is_on_hub && !is_path)
        ok = add_from_hub(files, choice, revision ? revision : "main", pins, err);
    else if (choice.split && !nb_is_named_as_data(name))
        ok = nb_fail(err,
                     "there is no folder %.*s; correct the path, or name a data set on the hub as "
                     "OWNER/NAME",
                     (int)(strrchr(name, ':') - name), name);
    else
        nb_list_add(files, name, strlen(name)); /* for the reader to say why it cannot be read */
    free(parts);
    return ok;
}

static bool add_files(nb_list *files, const char *written, bool is_held_out, json_t *pins,
                      nb_error *err)
{
    char *name = nb_expand_home(written), *folder = nb_strdup(name);
    bool exists = nb_path_exists(name), ok = true;
    nb_data_choice choice = {folder, .split = exists ? NULL : cut_at(strrchr(folder, ':')),
                             .is_held_out = is_held_out};
    if (nb_is_directory(folder))
        ok = nb_choose_data_files(files, folder, NULL, choice, err);
    else if (exists)
        nb_list_add(files, name, strlen(name));
    else if (nb_path_exists(folder))
        ok = nb_fail(err, "%s is a file, which has no splits; leave out :%s", folder, choice.split);
    else if (strstr(name, "://"))
        ok = nb_fail(err, "nibble reads no URL; download the data, or name a data set on the hub "
                          "as OWNER/NAME");
    else if (nb_is_file_pattern(name))
        ok = add_matches(files, name, err);
    else
        ok = add_remote(files, name, is_held_out, pins, err);
    free(folder);
    free(name);
    return ok;
}

/* A file's own name may end as a slice does. */
static const char *slice_in(const char *name)
{
    return nb_path_exists(name) ? NULL : nb_data_slice_find(name);
}

static void add_part(nb_data_parts *parts, const char *path, nb_row_range range)
{
    parts->ranges = nb_realloc(parts->ranges, parts->paths.count + 1, sizeof *parts->ranges);
    parts->ranges[parts->paths.count] = range;
    nb_list_add(&parts->paths, path, strlen(path));
}

static bool add_parts(nb_data_parts *parts, const char *name, const nb_columns *columns,
                      bool is_held_out, json_t *pins, nb_error *err)
{
    const char *bracket = slice_in(name);
    nb_data_slice slice = {0};
    if (bracket && !nb_data_slice_parse(&slice, bracket, err))
        return nb_fail_at(err, "%s", name);
    char *whole = bracket
                      ? nb_format("%.*s%s", (int)(bracket - name), name, strchr(bracket, ']') + 1)
                      : nb_strdup(name);
    nb_list files = {0};
    bool ok = add_files(&files, whole, is_held_out, pins, err);
    nb_row_range *ranges = nb_alloc(files.count, sizeof *ranges);
    if (ok && bracket)
        ok =
            nb_data_slice_divide(ranges, slice, files, columns, err) || nb_fail_at(err, "%s", name);
    for (size_t i = 0; ok && i < files.count; i++)
        if (!bracket || ranges[i].first < ranges[i].end)
            add_part(parts, files.items[i], bracket ? ranges[i] : NB_ALL_ROWS);
    free(ranges);
    nb_list_free(&files);
    free(whole);
    return ok;
}

bool nb_find_data_parts(nb_data_parts *parts, nb_list names, nb_list columns, bool is_held_out,
                        json_t *pins, nb_error *err)
{
    nb_columns parsed = {0};
    bool ok = nb_columns_parse(&parsed, columns, err);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = add_parts(parts, names.items[i], &parsed, is_held_out, pins, err);
    return ok;
}

void nb_data_parts_free(nb_data_parts *parts)
{
    nb_list_free(&parts->paths);
    free(parts->ranges);
}
