#include "cli/import/data_sets.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/choice.h"
#include "base/file.h"
#include "base/memory.h"
#include "job/data_slice.h"
#include "job/data_splits.h"
#include "text/data/known_columns.h"
#include "text/files/file_pattern.h"

/* Local files have only the split "train", and what save_to_disk leaves has several or none. */
static bool needs_split(nb_their_data_set set, const char *split)
{
    if (!set.is_local || nb_names_data_file(set.name))
        return !set.is_local;
    char *folder = nb_expand_home(set.name);
    bool needs = nb_folder_holds(folder, "dataset_dict.json") ||
                 (strcmp(split, "train") != 0 && !nb_folder_holds(folder, "state.json"));
    free(folder);
    return needs;
}

static void add_split(nb_translation *t, const char *option, const char *key, nb_their_data_set set)
{
    char *split = nb_format("%.*s", (int)strcspn(set.split, "["), set.split);
    nb_buffer name = {0};
    nb_buffer_append_text(&name, set.name);
    if (!set.is_local && set.subset)
        nb_buffer_printf(&name, "/%s", set.subset);
    if (needs_split(set, split))
        nb_buffer_printf(&name, ":%s", split);

    const char *bracket = nb_data_slice_find(set.split);
    nb_data_slice slice;
    nb_error ignored;
    if (bracket && nb_data_slice_parse(&slice, bracket, &ignored))
        nb_buffer_append_text(&name, bracket);
    else if (strchr(set.split, '['))
        nb_leave_out(t, NB_CHANGES, key,
                     "nibble has no slice like %s, and takes every row; add one such as [:1000]",
                     set.split);
    if (!set.is_local && set.revision)
        nb_buffer_printf(&name, "@%s", set.revision);
    nb_add_to_option(t, option, name.data);
    nb_buffer_free(&name);
    free(split);
}

bool nb_names_data_file(const char *path)
{
    char *expanded = nb_expand_home(path);
    bool is_file =
        nb_path_exists(expanded) ? !nb_is_directory(expanded) : nb_is_named_as_data(path);
    free(expanded);
    return is_file;
}

void nb_carry_data_set(nb_translation *t, const char *option, const char *key,
                       nb_their_data_set set)
{
    if (strstr(set.name, "://"))
        nb_leave_out(t, NB_REFUSED, key,
                     "nibble reads files and the Hugging Face hub, but no URL; download the data "
                     "and name its files");
    if (set.is_local && set.subset)
        nb_leave_out(t, NB_CHANGES, key, "nibble reads no subset of local data; name its files");
    nb_list splits = {0};
    nb_list_split(&splits, set.split, "+ ");
    for (size_t i = 0; i < splits.count; i++) {
        set.split = splits.items[i];
        add_split(t, option, key, set);
    }
    nb_list_free(&splits);
}

/* -- Columns -- */

void nb_read_column(nb_translation *t, const char *ours, const char *theirs)
{
    if (!theirs)
        return;
    char *pair = nb_format("%s=%s", ours, theirs);
    json_int_t count = json_integer_value(json_object_get(t->column_use, pair));
    json_object_set_new(t->column_use, pair, json_integer(count + 1));
    free(pair);
}

static bool is_read(const nb_translation *t, const char *column)
{
    const char *pair;
    json_t *count;
    json_object_foreach (t->column_use, pair, count) {
        size_t length = strcspn(pair, "=");
        if (strcasecmp(pair + length + 1, column) == 0 ||
            (length == strlen(column) && strncmp(pair, column, length) == 0))
            return true;
    }
    return false;
}

void nb_carry_columns(nb_translation *t, const char *key, nb_list unread)
{
    const char *pair;
    json_t *count;
    json_object_foreach (t->column_use, pair, count) {
        size_t length = strcspn(pair, "=");
        const char *theirs = pair + length + 1;
        if ((strlen(theirs) == length && strncasecmp(pair, theirs, length) == 0) ||
            nb_choice_find("messages=conversations|messages=conversation", pair) >= 0)
            continue;
        nb_add_to_option(t, "columns", pair);
        if (strchr(theirs, ','))
            nb_leave_out(t, NB_REFUSED, key, "the column \"%s\" has a comma; rename it", theirs);
        if (json_integer_value(count) < t->data_set_count &&
            nb_known_column_find((nb_name){theirs, strlen(theirs)}).name)
            nb_leave_out(t, NB_CHANGES, key,
                         "%s holds for every data set that has such a column, and not all ask for "
                         "it; check with nibble data",
                         pair);
    }
    for (size_t i = 0; i < unread.count; i++) {
        if (is_read(t, unread.items[i]))
            continue;
        char *item = nb_format("ignore=%s", unread.items[i]);
        nb_add_to_option(t, "columns", item);
        nb_explain_option(t, "columns", "what %s would not read is ignored", t->trainer);
        free(item);
    }
}

/* -- Messages -- */

bool nb_reads_message_key(const char *ours, const char *theirs)
{
    return nb_choice_find(strcmp(ours, "role") == 0 ? "role|from" : "content|value", theirs) >= 0;
}

bool nb_reads_role(const char *ours, const char *theirs)
{
    char *pair = nb_format("%s=%s", ours, theirs);
    bool is_known = strcmp(ours, theirs) == 0 ||
                    nb_choice_find("user=human|assistant=gpt|assistant=model|assistant=bot|"
                                   "tool=observation|tool=function|system=developer",
                                   pair) >= 0;
    free(pair);
    return is_known;
}
