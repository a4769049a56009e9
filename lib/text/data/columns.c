#include "text/data/columns.h"

#include <ctype.h>
#include <string.h>

#include "text/data/known_columns.h"

bool nb_renaming_ignores(const nb_renaming *renaming)
{
    return strcmp(renaming->ours, "ignore") == 0;
}

/* Copies the name in lower case, and says whether some shape has such a column. */
static bool spell_as_ours(nb_renaming *renaming, nb_name name)
{
    if (name.size >= sizeof renaming->ours)
        return false;
    for (size_t i = 0; i < name.size; i++)
        renaming->ours[i] = (char)tolower((uint8_t)name.text[i]);
    renaming->ours[name.size] = '\0';
    return nb_known_column_find(name).name != NULL;
}

static bool add_renaming(nb_columns *columns, nb_name item, nb_error *err)
{
    const char *equals = memchr(item.text, '=', item.size);
    size_t left_size = equals ? (size_t)(equals - item.text) : 0;
    nb_name ours = nb_name_trim((nb_name){item.text, left_size});
    nb_renaming renaming = {0};
    if (equals)
        renaming.theirs = nb_name_trim((nb_name){equals + 1, item.size - left_size - 1});
    if (ours.size == 0 || renaming.theirs.size == 0)
        return nb_fail(err, "\"%.*s\" is not a pair of names; write it like prompt=Frage",
                       (int)item.size, item.text);

    if (!spell_as_ours(&renaming, ours) && !nb_renaming_ignores(&renaming)) {
        if (spell_as_ours(&renaming, renaming.theirs))
            return nb_fail(err, "the file's name for a column comes second; write %s=%.*s",
                           renaming.ours, (int)ours.size, ours.text);
        return nb_fail(err,
                       "no kind of row has a column \"%.*s\"; before the =, put a name such as "
                       "messages, question, answer, prompt, completion, instruction, input, "
                       "output, chosen, rejected, system, text or ignore",
                       (int)ours.size, ours.text);
    }
    for (size_t i = 0; i < columns->count; i++)
        if (strcmp(columns->renamings[i].ours, renaming.ours) == 0 &&
            nb_names_match(columns->renamings[i].theirs, renaming.theirs))
            return true;
    if (columns->count == NB_MAX_RENAMINGS)
        return nb_fail(err, "there are over %d pairs; give fewer", NB_MAX_RENAMINGS);
    columns->renamings[columns->count++] = renaming;
    return true;
}

bool nb_columns_parse(nb_columns *columns, nb_list list, nb_error *err)
{
    columns->count = 0;
    for (size_t i = 0; i < list.count; i++)
        if (!add_renaming(columns, (nb_name){list.items[i], strlen(list.items[i])}, err))
            return nb_fail_at(err, "--columns");
    return true;
}

bool nb_columns_know(const nb_columns *columns, nb_name name)
{
    for (size_t i = 0; i < columns->count; i++)
        if (!nb_renaming_ignores(&columns->renamings[i]) &&
            nb_names_match(columns->renamings[i].theirs, name))
            return true;
    return nb_known_column_find(name).name != NULL;
}

bool nb_columns_check_used(const nb_columns *columns, uint32_t used, nb_error *err)
{
    for (size_t i = 0; i < columns->count; i++) {
        nb_name theirs = columns->renamings[i].theirs;
        if (!(used >> i & 1) && !nb_renaming_ignores(&columns->renamings[i]))
            return nb_fail(err,
                           "--columns names \"%.*s\", but no row of the data has it; correct its "
                           "spelling, or leave it out",
                           (int)theirs.size, theirs.text);
    }
    return true;
}

json_t *nb_columns_ignored_keys(const nb_columns *columns)
{
    json_t *keys = json_object();
    for (size_t i = 0; i < columns->count; i++) {
        nb_name name = columns->renamings[i].theirs;
        if (nb_renaming_ignores(&columns->renamings[i]))
            json_object_setn_new(keys, name.text, name.size, json_true());
    }
    return keys;
}
