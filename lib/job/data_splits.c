#include "job/data_splits.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "text/files/file_pattern.h"

/* -- Formats -- */

typedef enum { PARQUET, ARROW, JSON, TABLE, TEXT, ARCHIVE } format;

/* In a draw, the earlier wins. */
static const struct {
    const char *extension;
    format format;
} extensions[] = {
    {"parquet", PARQUET}, {"arrow", ARROW}, {"feather", ARROW}, {"jsonl", JSON},  {"json", JSON},
    {"csv", TABLE},       {"txt", TEXT},    {"tsv", TABLE},     {"ndjson", JSON}, {"zip", ARCHIVE},
};

static const char *name_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* The row of its last extension that the table has, or -1. */
static int extension_of(const char *path)
{
    int found = -1;
    for (const char *at = strchr(name_of(path), '.'); at; at = strchr(at + 1, '.')) {
        size_t length = strcspn(at + 1, ".");
        for (int i = 0; i < (int)NB_COUNT(extensions); i++)
            if (strlen(extensions[i].extension) == length &&
                strncasecmp(at + 1, extensions[i].extension, length) == 0)
                found = i;
    }
    return found;
}

bool nb_is_named_as_data(const char *path)
{
    return extension_of(path) >= 0;
}

/* `datasets` reads archives beside any format. They are kept so that the reader refuses them. */
void nb_keep_commonest_format(nb_list *kept, const json_t *paths)
{
    size_t counts[NB_COUNT(extensions)] = {0}, commonest = 0, index;
    const json_t *path;
    json_array_foreach (paths, index, path)
        counts[extension_of(json_string_value(path))]++;
    for (size_t i = 0; i < NB_COUNT(extensions); i++)
        commonest = counts[i] > counts[commonest] ? i : commonest;
    json_array_foreach (paths, index, path) {
        format own = extensions[extension_of(json_string_value(path))].format;
        if (own == extensions[commonest].format || own == ARCHIVE)
            nb_list_add(kept, json_string_value(path), json_string_length(path));
    }
}

/* -- Splits -- */

static bool is_match(const char *file, const char *folder, const char *pattern)
{
    /* Taken only by their very names: what describes data, and, unlike in `datasets`, what other
     * programs leave beside it, since rows.jsonl.bak would bring every row a second time. */
    static const char no_data[] =
        "@(config.json|dataset_info.json|dataset_infos.json|dataset_dict.json|dummy_data.zip|"
        "*.@(bak|old|orig|tmp|swp|lock|dvc|crdownload))";
    while (strncmp(pattern, "./", 2) == 0 || *pattern == '/')
        pattern = strchr(pattern, '/') + 1;
    return strncmp(file, folder, strlen(folder)) == 0 &&
           nb_file_pattern_matches(pattern, file + strlen(folder)) && nb_is_named_as_data(file) &&
           (fnmatch(no_data, name_of(file), FNM_EXTMATCH) != 0 ||
            strcmp(name_of(file), name_of(pattern)) == 0);
}

/* In the order of the patterns, and each file once. */
static json_t *find_matches(nb_list files, const char *folder, const json_t *patterns)
{
    json_t *paths = json_array();
    bool *is_taken = nb_alloc(files.count, sizeof *is_taken);
    for (size_t p = 0; p < json_array_size(patterns); p++) {
        const char *pattern = json_string_value(json_array_get(patterns, p));
        for (size_t i = 0; i < files.count; i++) {
            if (is_taken[i] || !is_match(files.items[i], folder, pattern))
                continue;
            is_taken[i] = true;
            json_array_append_new(paths, json_string_nocheck(files.items[i]));
        }
    }
    free(is_taken);
    return paths;
}

json_t *nb_splits_by_patterns(nb_list files, const char *folder, json_t *patterns)
{
    json_t *splits = json_object(), *of_split;
    const char *split;
    json_object_foreach (patterns, split, of_split)
        json_object_set_new(splits, split, find_matches(files, folder, of_split));
    return splits;
}

/* Consumes the patterns. */
static void add_if_found(json_t *splits, const char *split, nb_list files, const char *folder,
                         json_t *patterns)
{
    json_t *paths = find_matches(files, folder, patterns);
    if (json_array_size(paths) > 0)
        json_object_set(splits, split, paths);
    json_decref(paths);
    json_decref(patterns);
}

/* As push_to_hub names them: data/SPLIT-00000-of-00002.parquet. */
static void add_numbered_parts(json_t *splits, nb_list files, const char *folder)
{
#define NUMBERS "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*"
    for (size_t i = 0; i < files.count; i++) {
        if (!is_match(files.items[i], folder, "data/*" NUMBERS))
            continue;
        const char *name = name_of(files.items[i]), *numbers = name;
        while (*numbers && !nb_file_pattern_matches(NUMBERS, numbers))
            numbers++;
        char *split = nb_format("%.*s", (int)(numbers - name), name);
        if (!json_object_get(splits, split))
            json_object_set_new_nocheck(splits, split, json_array());
        json_array_append_new(json_object_get(splits, split), json_string_nocheck(files.items[i]));
        free(split);
    }
}

/* What stands around a split's word in a path. */
typedef struct {
    const char *before, *after;
} setting;

static void add_by_words(json_t *splits, nb_list files, const char *folder, const setting *settings,
                         size_t setting_count)
{
    /* The first of each is the split's name. */
    static const char *const words[][4] = {{"train", "training"},
                                           {"validation", "valid", "dev", "val"},
                                           {"test", "testing", "eval", "evaluation"}};
    for (size_t split = 0; split < NB_COUNT(words); split++) {
        json_t *patterns = json_array();
        for (size_t w = 0; w < NB_COUNT(words[split]) && words[split][w]; w++)
            for (size_t s = 0; s < setting_count; s++)
                json_array_append_new(patterns, json_sprintf("**/%s%s%s", settings[s].before,
                                                             words[split][w], settings[s].after));
        add_if_found(splits, words[split][0], files, folder, patterns);
    }
}

json_t *nb_splits_by_names(nb_list files, const char *folder)
{
#define GAP "[-._ 0-9]"
    static const setting in_folder_name[] = {
        {"", "/**"}, {"", GAP "*/**"}, {"*" GAP, "/**"}, {"*" GAP, GAP "*/**"}};
    static const setting in_file_name[] = {{"", GAP "*"}, {"*" GAP, GAP "*"}};

    json_t *splits = json_object();
    add_numbered_parts(splits, files, folder);
    if (json_object_size(splits) == 0)
        add_by_words(splits, files, folder, in_folder_name, NB_COUNT(in_folder_name));
    if (json_object_size(splits) == 0)
        add_by_words(splits, files, folder, in_file_name, NB_COUNT(in_file_name));
    if (json_object_size(splits) == 0)
        add_if_found(splits, "train", files, folder, json_pack("[s]", "**"));
    return splits;
}
