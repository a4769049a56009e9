#include "model/export/chat_templates.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "model/export/companions.h"

#define EXTENSION ".jinja"
#define CONFIG_KEY "chat_template"

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

static char *path_of(const char *folder, const char *name)
{
    return strcmp(name, NB_DEFAULT_TEMPLATE) == 0
               ? nb_format("%s/" NB_TEMPLATE_FILE, folder)
               : nb_format("%s/" NB_NAMED_TEMPLATES_FOLDER "/%s" EXTENSION, folder, name);
}

static void add_name(void *names, const char *file)
{
    const char *dot = strrchr(file, '.');
    if (dot && strcmp(dot, EXTENSION) == 0)
        json_array_append_new(names, json_stringn(file, (size_t)(dot - file)));
}

/* It is no failure if there is no such file. */
static bool add_file(json_t *templates, const char *folder, const char *name, nb_error *err)
{
    char *path = path_of(folder, name);
    nb_buffer text = {0};
    bool ok = !nb_path_exists(path) ||
              (nb_read_file(&text, path, MAX_TEMPLATE_BYTES, err) &&
               (json_object_set_new(templates, name, json_stringn(text.data, text.size)) == 0 ||
                nb_fail(err, "%s is not UTF-8; convert it", path)));
    nb_buffer_free(&text);
    free(path);
    return ok;
}

static bool add_files(json_t *templates, const char *folder, nb_error *err)
{
    char *named = nb_format("%s/" NB_NAMED_TEMPLATES_FOLDER, folder);
    json_t *names = json_pack("[s]", NB_DEFAULT_TEMPLATE);
    bool ok = nb_list_folder(named, add_name, names, err);
    for (size_t i = 0; ok && i < json_array_size(names); i++)
        ok = add_file(templates, folder, json_string_value(json_array_get(names, i)), err);
    json_decref(names);
    free(named);
    return ok;
}

static void add_text(json_t *templates, const char *name, json_t *text)
{
    if (name && !strchr(name, '/') && json_is_string(text) && !json_object_get(templates, name))
        json_object_set(templates, name, text);
}

/* The file has one string, a list of {name, template}, or an object of names. It counts only if
 * there is no default template yet. */
static bool add_from_settings(json_t *templates, const char *folder, const char *file_name,
                              nb_error *err)
{
    if (json_object_get(templates, NB_DEFAULT_TEMPLATE))
        return true;
    json_t *config = nb_read_settings_file(folder, file_name, err);
    json_t *stated = nb_json_get(config, CONFIG_KEY), *value;
    const char *name;
    size_t index;
    add_text(templates, NB_DEFAULT_TEMPLATE, stated);
    json_array_foreach (stated, index, value)
        add_text(templates, nb_json_text(value, "name"), nb_json_get(value, "template"));
    json_object_foreach (stated, name, value)
        add_text(templates, name, value);
    bool ok = config != NULL;
    json_decref(config);
    return ok;
}

json_t *nb_chat_templates_read(const char *folder, nb_error *err)
{
    json_t *templates = json_object();
    if (add_files(templates, folder, err) &&
        add_from_settings(templates, folder, NB_TOKENIZER_CONFIG_FILE, err) &&
        add_from_settings(templates, folder, NB_OLD_TEMPLATE_FILE, err))
        return templates;
    json_decref(templates);
    return NULL;
}

static bool write_files(const char *folder, json_t *templates, nb_error *err)
{
    char *usual = path_of(folder, NB_DEFAULT_TEMPLATE);
    char *old = nb_format("%s/" NB_OLD_TEMPLATE_FILE, folder);
    char *named = nb_format("%s/" NB_NAMED_TEMPLATES_FOLDER, folder);
    bool ok = nb_remove_tree(usual, err) && nb_remove_tree(old, err) && nb_remove_tree(named, err);
    const char *name;
    json_t *text;
    json_object_foreach (templates, name, text) {
        char *path = path_of(folder, name);
        ok = ok && (strcmp(path, usual) == 0 || nb_make_directories(named, err)) &&
             nb_write_file(path, json_string_value(text), json_string_length(text), 0666, err);
        free(path);
    }
    free(named);
    free(old);
    free(usual);
    return ok;
}

static json_t *config_value(json_t *templates)
{
    json_t *text = json_object_get(templates, NB_DEFAULT_TEMPLATE);
    if (text && json_object_size(templates) == 1)
        return json_incref(text);
    json_t *list = json_array();
    const char *name;
    json_object_foreach (templates, name, text)
        json_array_append_new(list, json_pack("{ss sO}", "name", name, "template", text));
    return list;
}

void nb_chat_templates_set(json_t *settings, json_t *templates)
{
    json_object_set_new(settings, CONFIG_KEY, config_value(templates));
}

/* transformers prefers the files, and llama.cpp the tokenizer's config. */
bool nb_chat_templates_write(const char *folder, json_t *templates, nb_error *err)
{
    json_t *config = nb_read_settings_file(folder, NB_TOKENIZER_CONFIG_FILE, err);
    if (!config)
        return false;
    nb_chat_templates_set(config, templates);
    bool ok = write_files(folder, templates, err) &&
              nb_write_settings_file(folder, NB_TOKENIZER_CONFIG_FILE, config, err);
    json_decref(config);
    return ok;
}
