#include "cli/import/data_sets.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/choice.h"
#include "base/file.h"
#include "base/memory.h"
#include "text/data/known_columns.h"

static void add_split(nb_translation *t, const char *option, const char *key, nb_their_data_set set)
{
    int length = (int)strcspn(set.split, "[ ");
    if (strchr(set.split, '['))
        nb_leave_out(t, NB_CHANGES, key,
                     "nibble takes all of a split, and not %s; save that part as a file, or set "
                     "max-steps",
                     set.split);
    nb_buffer name = {0};
    nb_buffer_append_text(&name, set.name);
    /* Local files have only the split "train", and what save_to_disk leaves has several or none. */
    bool is_train = length == strlen("train") && strncmp(set.split, "train", strlen("train")) == 0;
    bool has_splits = !set.is_local || nb_folder_holds(set.name, "dataset_dict.json") ||
                      (!is_train && !nb_folder_holds(set.name, "state.json"));
    if (!set.is_local && set.subset)
        nb_buffer_printf(&name, "/%s", set.subset);
    if (has_splits)
        nb_buffer_printf(&name, ":%.*s", length, set.split);
    if (!set.is_local && set.revision)
        nb_buffer_printf(&name, "@%s", set.revision);
    nb_add_to_option(t, option, name.data);
    nb_buffer_free(&name);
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
    nb_list_split(&splits, set.split, "+");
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
