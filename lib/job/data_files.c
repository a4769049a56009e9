#include "job/data_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "job/data_layout.h"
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
    if (is_path || !nb_is_hub_name(parts) || (choice.subset && strchr(choice.subset, '/')))
        nb_list_add(files, name, strlen(name)); /* for the reader to say why it cannot be read */
    else
        ok = add_from_hub(files, choice, revision ? revision : "main", pins, err);
    free(parts);
    return ok;
}

/* As in train[:1000], which would otherwise pass for a pattern. */
static bool has_slice(const char *name)
{
    const char *bracket = strchr(name, '[');
    return bracket && strchr(name, ':') && strchr(name, ':') < bracket && strchr(bracket, ':');
}

static bool add_name(nb_list *files, const char *name, bool is_held_out, json_t *pins,
                     nb_error *err)
{
    bool exists = nb_path_exists(name), ok = true;
    char *folder = nb_strdup(name);
    nb_data_choice choice = {folder, .split = exists ? NULL : cut_at(strrchr(folder, ':')),
                             .is_held_out = is_held_out};
    if (nb_is_directory(folder))
        ok = nb_choose_data_files(files, folder, NULL, choice, err);
    else if (exists)
        nb_list_add(files, name, strlen(name));
    else if (has_slice(name))
        ok = nb_fail(err, "%s: a split is taken whole; to train on less, give --max-steps", name);
    else if (nb_is_file_pattern(name))
        ok = add_matches(files, name, err);
    else
        ok = add_remote(files, name, is_held_out, pins, err);
    free(folder);
    return ok;
}

bool nb_find_data_files(nb_list *files, nb_list names, bool is_held_out, json_t *pins,
                        nb_error *err)
{
    for (size_t i = 0; i < names.count; i++)
        if (!add_name(files, names.items[i], is_held_out, pins, err))
            return false;
    return true;
}
