#include "text/chat/sources.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "text/tokenizer/token_files.h"

nb_jinja *nb_template_parse(const nb_buffer *source, const char *origin, nb_error *err)
{
    /* A model's or a recorded template may have a byte-order mark, which would start every example.
     */
    size_t skipped = source->size >= 3 && memcmp(source->data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    return nb_jinja_parse(source->data + skipped, source->size - skipped, origin, err);
}

static nb_jinja *read_from_file(const char *path, nb_error *err)
{
    nb_buffer source = {0};
    nb_jinja *jinja = nb_read_file(&source, path, NB_MAX_TEMPLATE_BYTES, err)
                          ? nb_template_parse(&source, path, err)
                          : NULL;
    nb_buffer_free(&source);
    return jinja;
}

/* `templates` is one string, a list of {name, template}, or an object of names. */
static const json_t *find_named(const json_t *templates, const char *name)
{
    if (!json_is_array(templates) && !json_is_object(templates))
        return strcmp(name, "default") == 0 ? templates : NULL;
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        const char *own_name = nb_json_text(entry, "name");
        if (own_name && strcmp(own_name, name) == 0)
            return nb_json_get(entry, "template");
    }
    return nb_json_get(templates, name);
}

static bool read_from_settings(nb_jinja **jinja, const char *folder, const char *file_name,
                               const char *name, nb_error *err)
{
    json_t *config = nb_token_file_read(folder, file_name, err);
    if (!config)
        return false;
    const json_t *source = find_named(nb_json_get(config, "chat_template"), name);
    char *origin = nb_format("the chat_template of %s/%s", folder, file_name);
    if (json_is_string(source))
        *jinja = nb_jinja_parse(json_string_value(source), json_string_length(source), origin, err);
    else if (source)
        nb_fail(err, "%s is not a string", origin);
    bool ok = !source || *jinja;
    free(origin);
    json_decref(config);
    return ok;
}

bool nb_template_read_from_model(nb_jinja **jinja, const char *folder, const char *name,
                                 nb_error *err)
{
    *jinja = NULL;
    char *default_path = nb_format("%s/chat_template.jinja", folder);
    char *path = strcmp(name, "default") == 0
                     ? nb_strdup(default_path)
                     : nb_format("%s/additional_chat_templates/%s.jinja", folder, name);
    bool ok = true;
    if (nb_path_exists(path)) {
        *jinja = read_from_file(path, err);
        ok = *jinja != NULL;
    } else if (!nb_path_exists(default_path)) {
        ok = read_from_settings(jinja, folder, "tokenizer_config.json", name, err) &&
             (*jinja || read_from_settings(jinja, folder, "chat_template.json", name, err));
    }
    free(path);
    free(default_path);
    return ok;
}

bool nb_variables_add_special_tokens(json_t *variables, const char *folder, nb_error *err)
{
    nb_token_files files;
    bool ok = nb_token_files_read(&files, folder, err);
    json_object_update_missing(variables, files.names);
    nb_token_files_free(&files);
    return ok;
}

typedef struct {
    const char *name, *value; /* `value` is NULL if the text does not start with NAME= */
    size_t name_size;
} assignment;

static assignment assignment_at(const char *text)
{
    assignment found = {.name = text + strspn(text, " ")};
    while (isalnum((unsigned char)found.name[found.name_size]) ||
           found.name[found.name_size] == '_')
        found.name_size++;
    const char *sign = found.name + found.name_size + strspn(found.name + found.name_size, " ");
    if (found.name_size > 0 && *sign == '=')
        found.value = sign + 1 + strspn(sign + 1, " ");
    return found;
}

/* A comma ends a value only before another NAME=, so that dates may hold some, and never inside
 * JSON. */
static const char *end_of_value(const char *value)
{
    json_error_t read;
    json_t *json = json_loads(value, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &read);
    const char *end = strchrnul(value + (json ? read.position : 0), ',');
    json_decref(json);
    while (*end && end[1] && !assignment_at(end + 1).value)
        end = strchrnul(end + 1, ',');
    return end;
}

static json_t *parse_value(const char *text, size_t size)
{
    const struct {
        const char *word;
        json_t *value;
    } words[] = {{"true", json_true()},   {"yes", json_true()}, {"on", json_true()},
                 {"false", json_false()}, {"no", json_false()}, {"off", json_false()},
                 {"none", json_null()}};
    /* "False" or "off" as a string would be true. */
    for (size_t i = 0; i < NB_COUNT(words); i++)
        if (size == strlen(words[i].word) && strncasecmp(text, words[i].word, size) == 0)
            return words[i].value;
    json_t *value = json_loadb(text, size, JSON_DECODE_ANY, NULL);
    return value ? value : json_stringn(text, size);
}

bool nb_variables_parse(json_t *variables, nb_list list, nb_error *err)
{
    for (size_t i = 0; i < list.count; i++) {
        assignment next = assignment_at(list.items[i]);
        if (!next.value)
            return nb_fail(err, "\"%.40s\" is not NAME=VALUE, as enable_thinking=false is",
                           list.items[i]);
        if (json_object_setn_new(variables, next.name, next.name_size,
                                 parse_value(next.value, strlen(next.value))) != 0)
            return nb_fail(err, "the value of %.*s is not UTF-8; convert it", (int)next.name_size,
                           next.name);
    }
    return true;
}

char *nb_variables_join(nb_list list)
{
    nb_buffer text = {0};
    for (size_t i = 0; i < list.count; i++) {
        const char *item = list.items[i], *value = assignment_at(item).value;
        /* A string that would be cut short, or run on into the next, is spelled as JSON. */
        json_t *parsed = value && (*end_of_value(value) || strspn(value, "\"[{") > 0)
                             ? parse_value(value, strlen(value))
                             : NULL;
        char *quoted = json_is_string(parsed) ? json_dumps(parsed, JSON_ENCODE_ANY) : NULL;
        nb_buffer_append_text(&text, i > 0 ? "," : "");
        nb_buffer_append(&text, item, quoted ? (size_t)(value - item) : strlen(item));
        nb_buffer_append_text(&text, quoted ? quoted : "");
        free(quoted);
        json_decref(parsed);
    }
    return text.data;
}

void nb_variables_split(nb_list *list, const char *text)
{
    while (*text) {
        const char *value = assignment_at(text).value;
        const char *end = value ? end_of_value(value) : text + strlen(text);
        nb_list_add(list, text, (size_t)(end - text));
        text = end + (*end == ',');
    }
}
