#include "base/json.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"

enum { MAX_FILE_BYTES = 256 << 20 };

json_t *nb_json_parse(const char *text, size_t size_bytes, size_t jansson_flags, const char *origin,
                      nb_error *err)
{
    size_t mark_bytes = size_bytes >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    json_error_t problem;
    json_t *value = json_loadb(text + mark_bytes, size_bytes - mark_bytes, jansson_flags, &problem);
    if (json_is_object(value))
        return value;
    if (value)
        nb_fail(err, "%s must hold a JSON object; check that it is the right file", origin);
    else
        nb_fail(err, "%s is not valid JSON (line %d: %s); repair or replace it", origin,
                problem.line, problem.text);
    json_decref(value);
    return NULL;
}

json_t *nb_json_read(const char *path, size_t jansson_flags, nb_error *err)
{
    nb_buffer text = {0};
    json_t *value = NULL;
    if (nb_read_file(&text, path, MAX_FILE_BYTES, err))
        value = nb_json_parse(text.data, text.size, jansson_flags, path, err);
    nb_buffer_free(&text);
    return value;
}

bool nb_json_write(const char *path, const json_t *value, mode_t mode, nb_error *err)
{
    char *text = json_dumps(value, JSON_INDENT(2));
    if (!text)
        return nb_fail(err, "cannot write %s: a name in it is not valid UTF-8", path);
    char *lines = nb_format("%s\n", text);
    bool ok = nb_write_file(path, lines, strlen(lines), mode, err);
    free(lines);
    free(text);
    return ok;
}

json_t *nb_json_get(const json_t *object, const char *key)
{
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

const char *nb_json_text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

char *nb_json_line(json_t *value)
{
    char *text = json_dumps(value, 0);
    NB_ASSERT(text);
    char *line = nb_format("%s\n", text);
    free(text);
    json_decref(value);
    return line;
}
