#include "job/data_layout.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "job/data_card.h"
#include "job/data_splits.h"
#include "text/files/file_pattern.h"

#define CARD_FILE "README.md"
#define SAVED_SPLITS_FILE "dataset_dict.json"
#define SAVED_PARTS_FILE "state.json"

enum { MAX_LISTED_CHOICES_BYTES = 700 };

typedef struct {
    const char *root;
    nb_hub_repo *hub;
    nb_list files; /* from the root, sorted */
    nb_data_choice choice;
} layout;

static bool has(const layout *l, const char *file)
{
    for (size_t i = 0; i < l->files.count; i++)
        if (strcmp(l->files.items[i], file) == 0)
            return true;
    return false;
}

/* The caller frees it. */
static char *path_of(const layout *l, const char *file)
{
    return nb_format("%s%s%s", l->root, l->root[strlen(l->root) - 1] == '/' ? "" : "/", file);
}

static bool fetch(const layout *l, nb_list files, nb_error *err)
{
    return !l->hub || nb_hub_repo_fetch_listed(l->hub, files, err);
}

/* Completes a message with the keys of `choices`, and with how the first would be written. */
static bool offer(json_t *choices, const char *mark, const layout *l, nb_error *err)
{
    nb_buffer names = {0};
    const char *name;
    json_t *unused;
    json_object_foreach (choices, name, unused) {
        bool is_full = names.size > MAX_LISTED_CHOICES_BYTES;
        nb_buffer_printf(&names, "%s%.80s", names.size > 0 ? ", " : "", is_full ? "..." : name);
        if (is_full)
            break;
    }
    nb_fail(err, "%s; add %s to its name, with one of: %s", err->message, mark, names.data);
    nb_buffer_free(&names);
    return nb_fail_at(err, "%s", l->choice.name);
}

/* Sets the choice's split to a key of `splits`, which it borrows. */
static bool choose_split(layout *l, json_t *splits, nb_error *err)
{
    nb_data_choice *choice = &l->choice;
    if (json_object_size(splits) == 0)
        return nb_fail(err,
                       "%s has no file that ends in .parquet, .arrow, .jsonl, .json, .csv, .tsv or "
                       ".txt; name the data files themselves",
                       choice->name);
    if (!choice->split && json_object_size(splits) == 1)
        choice->split = json_object_iter_key(json_object_iter(splits));
    if (!choice->split && !choice->is_held_out && json_object_get(splits, "train"))
        choice->split = "train";
    if (choice->split && json_object_get(splits, choice->split))
        return true;
    if (choice->split)
        nb_fail(err, "there is no split \"%.80s\"", choice->split);
    else
        nb_fail(err, "there are several splits");
    return offer(splits, ":SPLIT", l, err);
}

static void tell(const layout *l, size_t file_count)
{
    nb_buffer line = {0};
    nb_buffer_printf(&line, "%s: %zu file%s", l->choice.name, file_count,
                     nb_plural((long)file_count));
    if (l->choice.subset)
        nb_buffer_printf(&line, ", subset %s", l->choice.subset);
    if (l->choice.split)
        nb_buffer_printf(&line, ", split %s", l->choice.split);
    if (l->hub)
        nb_buffer_printf(&line, ", commit %s", nb_hub_repo_commit(l->hub));
    nb_log("%s", line.data);
    nb_buffer_free(&line);
}

/* -- What save_to_disk wrote -- */

/* The list that one of its JSON files has under `key`. The caller releases it. */
static json_t *read_list(const layout *l, const char *file, const char *key, nb_error *err)
{
    char *path = path_of(l, file);
    json_t *content = fetch(l, NB_LIST(file), err) ? nb_json_read(path, 0, err) : NULL;
    json_t *list = json_incref(json_object_get(content, key));
    if (content && json_array_size(list) == 0) {
        nb_fail(err, "%s lists no \"%s\"; save the data set again", path, key);
        json_decref(list);
        list = NULL;
    }
    json_decref(content);
    free(path);
    return list;
}

/* Only the list tells the parts from the .arrow files that `map` leaves beside them. */
static bool add_saved_parts(const layout *l, nb_list *chosen, const char *folder, nb_error *err)
{
    char *state = nb_format("%s" SAVED_PARTS_FILE, folder);
    json_t *parts = has(l, state) ? read_list(l, state, "_data_files", err) : NULL;
    bool ok = parts ||
              (!has(l, state) &&
               nb_fail(err, "%s lacks %s; copy or save the data set again", l->choice.name, state));
    for (size_t i = 0; ok && i < json_array_size(parts); i++) {
        const char *name = nb_json_text(json_array_get(parts, i), "filename");
        char *file = nb_format("%s%s", folder, name ? name : "");
        nb_list_add(chosen, file, strlen(file));
        ok = has(l, file) ||
             nb_fail(err, "%s lacks %s; copy or save the data set again", l->choice.name, file);
        free(file);
    }
    if (ok)
        tell(l, chosen->count);
    json_decref(parts);
    free(state);
    return ok;
}

static bool choose_saved(layout *l, nb_list *chosen, nb_error *err)
{
    const nb_data_choice *choice = &l->choice;
    bool has_splits = has(l, SAVED_SPLITS_FILE);
    if (choice->subset || (choice->split && !has_splits))
        return nb_fail(err, "%s has no %s; leave that out of its name", choice->name,
                       choice->subset ? "subsets" : "splits");
    if (!has_splits)
        return add_saved_parts(l, chosen, "", err);

    json_t *names = read_list(l, SAVED_SPLITS_FILE, "splits", err), *splits = json_object();
    for (size_t i = 0; i < json_array_size(names); i++)
        json_object_set(splits, json_string_value(json_array_get(names, i)), json_null());
    bool ok = names && choose_split(l, splits, err);
    char *folder = ok ? nb_format("%s/", choice->split) : NULL;
    ok = ok && add_saved_parts(l, chosen, folder, err);
    free(folder);
    json_decref(splits);
    json_decref(names);
    return ok;
}

/* -- What load_dataset reads -- */

/* Borrows from `subsets`. Gives NULL if the user must choose. */
static const char *default_subset(json_t *subsets)
{
    const char *name, *found = NULL;
    json_t *subset;
    json_object_foreach (subsets, name, subset) {
        if (json_object_size(subsets) > 1 && !json_is_true(json_object_get(subset, "is_default")))
            continue;
        if (found)
            return NULL;
        found = name;
    }
    return found;
}

/* Without a card to declare any, a subset is a folder, as in the hub's refs/convert/parquet. */
static json_t *undeclared_subsets(const layout *l)
{
    json_t *subsets = json_pack("{s{sb}}", "default", "is_default", true);
    for (size_t i = 0; i < l->files.count; i++) {
        const char *file = l->files.items[i], *slash = strchr(file, '/');
        if (!l->choice.subset || !slash || !nb_is_named_as_data(file))
            continue;
        char *folder = nb_format("%.*s", (int)(slash - file), file);
        json_object_set_new(subsets, folder, json_pack("{ss}", "folder", folder));
        free(folder);
    }
    return subsets;
}

/* The subset as data_card.h describes it, or NULL. Borrows from `subsets`. */
static const json_t *choose_subset(layout *l, json_t *subsets, nb_error *err)
{
    const char *name = l->choice.subset ? l->choice.subset : default_subset(subsets);
    const json_t *subset = name ? json_object_get(subsets, name) : NULL;
    if (!subset) {
        if (name)
            nb_fail(err, "there is no subset \"%.80s\"", name);
        else
            nb_fail(err, "there are several subsets");
        if (l->hub)
            offer(subsets, "/SUBSET", l, err);
        else
            nb_fail(err, "%s: %s in its " CARD_FILE "; name the folder or the files of one",
                    l->choice.name, err->message);
        return NULL;
    }
    const char *unfollowed = nb_json_text(subset, "unfollowed");
    if (unfollowed) {
        nb_fail(err,
                "%s: its card sets \"%s\", which nibble does not follow; load it with `datasets`, "
                "and give what save_to_disk writes",
                l->choice.name, unfollowed);
        return NULL;
    }
    if (json_object_size(subsets) > 1)
        l->choice.subset = name;
    return subset;
}

static json_t *splits_of(const layout *l, const json_t *subset)
{
    const char *given = nb_json_text(subset, "folder");
    nb_list parts = {0};
    nb_list_split(&parts, given ? given : "", "/");
    nb_buffer folder = {0};
    nb_buffer_extend(&folder, 0);
    for (size_t i = 0; i < parts.count; i++)
        if (strcmp(parts.items[i], ".") != 0)
            nb_buffer_printf(&folder, "%s/", parts.items[i]);
    json_t *patterns = json_object_get(subset, "splits");
    json_t *splits = patterns ? nb_splits_by_patterns(l->files, folder.data, patterns)
                              : nb_splits_by_names(l->files, folder.data);
    nb_buffer_free(&folder);
    nb_list_free(&parts);
    return splits;
}

/* The data files that none of the splits has, as the keys of an object that the caller releases. */
static json_t *find_strays(const layout *l, json_t *splits)
{
    json_t *everything = json_pack("{s[s]}", "", "**"), *strays = json_object(), *paths, *path;
    json_t *all = nb_splits_by_patterns(l->files, "", everything);
    const char *split;
    size_t index;
    json_array_foreach (json_object_get(all, ""), index, path)
        json_object_set_nocheck(strays, json_string_value(path), json_null());
    json_object_foreach (splits, split, paths)
        json_array_foreach (paths, index, path)
            json_object_del(strays, json_string_value(path));
    json_decref(all);
    json_decref(everything);
    return strays;
}

/* A file is easily left out of a folder by its name, which nobody should learn of too late. Beside
 * chats.jsonl, test.jsonl is the only split, and would be trained on in its place. */
static bool check_unread(const layout *l, json_t *splits, nb_list chosen, bool is_split_named,
                         nb_error *err)
{
    const nb_data_choice *choice = &l->choice;
    size_t format_count = json_array_size(json_object_get(splits, choice->split)) - chosen.count;
    if (format_count > 0)
        nb_warn("%s: passed over %zu file%s of another format than %s; to read all, give a pattern",
                choice->name, format_count, nb_plural((long)format_count), chosen.items[0]);
    if (l->hub || choice->subset)
        return true;

    json_t *strays = find_strays(l, splits);
    const char *stray = json_object_iter_key(json_object_iter(strays));
    long stray_count = (long)json_object_size(strays);
    bool ok =
        !stray || is_split_named || choice->is_held_out || strcmp(choice->split, "train") == 0;
    if (!ok)
        nb_fail(err,
                "%s: its only split is \"%s\", and %s is in none; name the files to train on, or "
                "add :%s",
                choice->name, choice->split, stray, choice->split);
    else if (stray)
        nb_warn("%s: passed over %ld file%s that no split has, such as %s; to read all, give a "
                "pattern",
                choice->name, stray_count, nb_plural(stray_count), stray);
    json_decref(strays);
    return ok;
}

static json_t *read_subsets(const layout *l, nb_error *err)
{
    if (!has(l, CARD_FILE))
        return undeclared_subsets(l);
    char *path = path_of(l, CARD_FILE);
    json_t *subsets = fetch(l, NB_LIST(CARD_FILE), err) ? nb_data_card_read(path, err) : NULL;
    free(path);
    if (!subsets || json_object_size(subsets) > 0)
        return subsets;
    json_decref(subsets);
    return undeclared_subsets(l);
}

static bool choose_loaded(layout *l, nb_list *chosen, nb_error *err)
{
    json_t *subsets = read_subsets(l, err);
    const json_t *subset = subsets ? choose_subset(l, subsets, err) : NULL;
    json_t *splits = subset ? splits_of(l, subset) : NULL;
    bool is_split_named = l->choice.split != NULL;
    bool ok = splits && choose_split(l, splits, err);
    if (ok) {
        nb_keep_commonest_format(chosen, json_object_get(splits, l->choice.split));
        ok = chosen->count > 0 || nb_fail(err,
                                          "%s: no data file matches what its card gives for the "
                                          "split %.80s; name the data files themselves",
                                          l->choice.name, l->choice.split);
    }
    if (ok) {
        tell(l, chosen->count);
        ok = check_unread(l, splits, *chosen, is_split_named, err);
    }
    json_decref(splits);
    json_decref(subsets);
    return ok;
}

/* Its files are then only what the script starts from. */
static bool check_has_no_script(const layout *l, nb_error *err)
{
    char *script = nb_format("%s.py", strchr(l->choice.name, '/') + 1);
    bool ok = !has(l, script) ||
              nb_fail(err,
                      "%s is made by the script %s, which nibble does not run; try the hub's "
                      "conversion, %s/SUBSET@refs/convert/parquet",
                      l->choice.name, script, l->choice.name);
    free(script);
    return ok;
}

bool nb_choose_data_files(nb_list *paths, const char *folder, nb_hub_repo *hub,
                          nb_data_choice choice, nb_error *err)
{
    layout l = {.root = folder, .hub = hub, .choice = choice};
    bool ok = hub ? nb_hub_repo_list(hub, &l.files, err) && check_has_no_script(&l, err)
                  : nb_list_files_below(&l.files, folder, err);
    nb_sort_files(l.files);
    bool was_saved =
        has(&l, SAVED_SPLITS_FILE) || (has(&l, SAVED_PARTS_FILE) && has(&l, "dataset_info.json"));
    nb_list chosen = {0};
    ok = ok && (was_saved ? choose_saved(&l, &chosen, err) : choose_loaded(&l, &chosen, err)) &&
         fetch(&l, chosen, err);
    for (size_t i = 0; ok && i < chosen.count; i++) {
        char *path = path_of(&l, chosen.items[i]);
        nb_list_add(paths, path, strlen(path));
        free(path);
    }
    nb_list_free(&chosen);
    nb_list_free(&l.files);
    return ok;
}
