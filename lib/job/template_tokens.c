#include "job/template_tokens.h"

#include <string.h>

#include "text/chat/sources.h"
#include "text/tokenizer/tokenizer.h"

static bool mentions(nb_list variables, const char *name)
{
    for (size_t i = 0; i < variables.count; i++)
        if (strstr(variables.items[i], name))
            return true;
    return false;
}

json_t *nb_template_tokens(const char *folder, nb_list more, const char *template,
                           nb_list variables, nb_error *err)
{
    json_t *named = json_object(), *tokens = NULL, *text;
    nb_tokenizer *tokenizer = nb_variables_add_special_tokens(named, folder, err)
                                  ? nb_tokenizer_load_with(folder, more, err)
                                  : NULL;
    if (tokenizer) {
        tokens = json_object();
        const char *name;
        json_object_foreach (named, name, text)
            if (strstr(template, name) && !mentions(variables, name))
                json_object_set(tokens, name, text);
        for (int32_t id = 0; id < nb_tokenizer_id_count(tokenizer); id++) {
            const char *added = nb_tokenizer_added_text(tokenizer, id);
            if (added && !nb_tokenizer_is_blank(tokenizer, id) && strstr(template, added))
                json_object_set_new(tokens, added, json_integer(id));
        }
    }
    nb_tokenizer_free(tokenizer);
    json_decref(named);
    return tokens;
}

bool nb_check_template_tokens(json_t *expected, const char *folder, nb_list more,
                              const char *template, nb_error *err)
{
    if (json_object_size(expected) == 0)
        return true;
    json_t *found = nb_template_tokens(folder, more, template, (nb_list){0}, err), *value;
    bool ok = found != NULL;
    const char *name;
    json_object_foreach (expected, name, value)
        ok =
            ok && (json_equal(value, json_object_get(found, name)) ||
                   nb_fail(err,
                           "the tokenizer in %s differs in %.64s from the one that the adapter was "
                           "trained with; put that one's files beside these weights, or add "
                           "--allow-other-base if you mean it",
                           folder, name));
    json_decref(found);
    return ok;
}
