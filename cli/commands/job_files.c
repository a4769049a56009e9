#include "cli/commands/job_files.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "job/data_files.h"
#include "model/adapter/peft.h"
#include "model/adapter/training_record.h"
#include "model/export/card.h"
#include "model/hub/source.h"

static bool is_taken(const nb_job_files *files, const char *name)
{
    for (size_t i = 0; i < files->count; i++)
        if (strcmp(files->items[i].name, name) == 0)
            return true;
    return false;
}

/* It keeps its name, whose ending may tell its format. A number tells it from a namesake. */
static bool add_file(nb_job_files *files, const char *setting, const char *path, nb_error *err)
{
    struct stat status;
    if (stat(path, &status) != 0)
        return nb_fail_errno(err, "cannot read %s", path);
    const char *slash = strrchr(path, '/');
    char *own = nb_printable_copy(slash ? slash + 1 : path), *name = nb_strdup(own);
    for (int number = 2; is_taken(files, name); number++) {
        free(name);
        name = nb_format("%d-%s", number, own);
    }
    free(own);
    files->items = nb_realloc(files->items, files->count + 1, sizeof *files->items);
    files->items[files->count++] =
        (nb_job_file){setting, nb_strdup(path), name, .size_bytes = (size_t)status.st_size};
    return true;
}

/* Only what a job reads of it, since the folder may also hold checkpoints and secrets. */
static bool add_adapter(nb_job_files *files, const char *folder, nb_error *err)
{
    static const char *const names[] = {NB_PEFT_CONFIG_FILE,       NB_PEFT_WEIGHTS_FILE,
                                        NB_TRAINING_RECORD_FILE,   NB_CARD_FILE,
                                        NB_TOKENIZER_FILE,         NB_TEMPLATE_FILE,
                                        NB_TOKENIZER_CONFIG_FILE,  NB_OLD_TEMPLATE_FILE,
                                        "special_tokens_map.json", "added_tokens.json"};
    json_t *config = nb_peft_read_config(folder, err);
    bool ok = config != NULL;
    json_decref(config);
    for (size_t i = 0; ok && i < NB_COUNT(names); i++) {
        char *path = nb_format("%s/%s", folder, names[i]);
        ok = !nb_path_exists(path) || add_file(files, "init-adapter", path, err);
        free(path);
    }
    return ok;
}

static bool add_data(nb_job_files *files, const nb_job_settings *settings, bool is_held_out,
                     nb_error *err)
{
    nb_data_parts parts = {0};
    bool ok = nb_find_data_parts(&parts, is_held_out ? settings->eval.data : settings->data,
                                 settings->rows.columns, is_held_out, NULL, err);
    for (size_t i = 0; ok && i < parts.paths.count; i++) {
        ok = add_file(files, is_held_out ? "eval-data" : "data", parts.paths.items[i], err);
        if (ok && (parts.ranges[i].first > 0 || parts.ranges[i].end < NB_ALL_ROWS.end))
            files->items[files->count - 1].slice = parts.ranges[i];
    }
    nb_data_parts_free(&parts);
    return ok;
}

/* FILE may be a path here, or the name by which the server's messages know the file. */
static void add_skipped_line(nb_job_files *files, const char *address)
{
    const char *colon = strrchr(address, ':');
    char *path = nb_format("%.*s", colon ? (int)(colon - address) : 0, address);
    bool is_found = false;
    for (size_t i = 0; colon && i < files->count; i++) {
        if (!nb_is_same_file(path, files->items[i].path))
            continue;
        char *renamed = nb_format("%s%s", files->items[i].name, colon);
        nb_list_add(&files->skip_lines, renamed, strlen(renamed));
        free(renamed);
        is_found = true;
    }
    if (!is_found)
        nb_list_add(&files->skip_lines, address, strlen(address));
    free(path);
}

bool nb_job_files_find(nb_job_files *files, const nb_job_settings *settings, nb_error *err)
{
    const char *template = settings->rows.chat.template_file;
    /* The adapter's come first, as they must keep their names. */
    if ((settings->init_adapter && !add_adapter(files, settings->init_adapter, err)) ||
        !add_data(files, settings, false, err) || !add_data(files, settings, true, err) ||
        (template && !add_file(files, "chat-template", template, err)))
        return false;
    for (size_t i = 0; i < settings->skip_lines.count; i++)
        add_skipped_line(files, settings->skip_lines.items[i]);
    return true;
}

void nb_job_files_free(nb_job_files *files)
{
    for (size_t i = 0; i < files->count; i++) {
        free(files->items[i].path);
        free(files->items[i].name);
    }
    free(files->items);
    nb_list_free(&files->skip_lines);
}
