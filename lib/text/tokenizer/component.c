#include "text/tokenizer/component.h"

#include <string.h>

bool nb_component_each(const json_t *component, const char *list_key, nb_component_reader *read,
                       void *context, nb_error *err)
{
    if (!component)
        return true;
    const char *type = nb_json_text(component, "type");
    if (!type)
        return nb_fail_malformed(err, "the type of one of the %s", list_key);
    if (strcmp(type, "Sequence") != 0)
        return read(context, component, type, err);

    const json_t *list = nb_json_get(component, list_key);
    if (!json_is_array(list))
        return nb_fail_malformed(err, "the list of %s", list_key);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!nb_component_each(json_array_get(list, i), list_key, read, context, err))
            return false;
    return true;
}

bool nb_component_flag(const json_t *component, const char *key, bool if_absent)
{
    const json_t *flag = nb_json_get(component, key);
    return flag ? json_is_true(flag) : if_absent;
}

bool nb_component_character(nb_character *character, const json_t *component, const char *key,
                            nb_error *err)
{
    const json_t *string = nb_json_get(component, key);
    const char *text = json_string_value(string);
    if (!text)
        return nb_fail_malformed(err, "\"%s\"", key);
    if (json_string_length(string) != nb_utf8_size(text[0]))
        return nb_fail_unsupported(err, "a \"%s\" that is not one character", key);
    *character = nb_utf8_character(nb_utf8_code_point(text));
    return true;
}

bool nb_component_replace(nb_character *from, nb_character *to, const json_t *component,
                          nb_error *err)
{
    const json_t *pattern = nb_json_get(component, "pattern");
    if (nb_json_get(pattern, "Regex"))
        return nb_fail_unsupported(err, "Replace with a Regex");
    return (nb_component_character(from, pattern, "String", err) &&
            nb_component_character(to, component, "content", err)) ||
           nb_fail_at(err, "Replace");
}
