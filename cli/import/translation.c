#include "cli/import/translation.h"

#include <fnmatch.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/memory.h"
#include "cli/options/options.h"

nb_translation nb_translation_start(const char *trainer, const json_t *job)
{
    return (nb_translation){.trainer = trainer,
                            .job = job,
                            .options = json_object(),
                            .remarks = json_object(),
                            .origins = json_object(),
                            .changes = json_object(),
                            .harmless = json_object(),
                            .column_use = json_object()};
}

void nb_translation_free(nb_translation *t)
{
    json_decref(t->options);
    json_decref(t->remarks);
    json_decref(t->origins);
    json_decref(t->changes);
    json_decref(t->harmless);
    json_decref(t->column_use);
}

/* -- Writing ours -- */

static json_t *format_text(const char *format, va_list arguments)
{
    json_t *text = json_vsprintf(format, arguments);
    NB_ASSERT(text); /* all that comes from a YAML or JSON file is UTF-8 */
    return text;
}

static json_t *list_in(json_t *object, const char *key)
{
    if (!json_object_get(object, key))
        json_object_set_new(object, key, json_array());
    return json_object_get(object, key);
}

void nb_set_option(nb_translation *t, const char *option, const char *key, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_object_set_new(t->options, option, format_text(format, arguments));
    va_end(arguments);
    json_object_set_new(t->origins, option, json_string(key));
}

void nb_add_to_option(nb_translation *t, const char *option, const char *item)
{
    json_array_append_new(list_in(t->options, option), json_string(item));
}

void nb_explain_option(nb_translation *t, const char *option, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_object_set_new(t->remarks, option, format_text(format, arguments));
    va_end(arguments);
}

void nb_leave_out(nb_translation *t, nb_fate fate, const char *key, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_t *reason = format_text(format, arguments);
    va_end(arguments);
    if (fate != NB_REFUSED) {
        json_t *by_reason = fate == NB_CHANGES ? t->changes : t->harmless;
        json_array_append_new(list_in(by_reason, json_string_value(reason)), json_string(key));
    } else if (!t->is_refused) {
        t->is_refused = true;
        nb_fail(&t->refusal, "%s: %s", key, json_string_value(reason));
    }
    json_decref(reason);
}

/* -- Reading theirs -- */

/* Job files are full of keys that are there only to be filled in. */
static bool is_blank(const json_t *value)
{
    if (json_is_string(value))
        return json_string_length(value) == 0;
    return !json_is_boolean(value) && !json_is_number(value) && json_array_size(value) == 0 &&
           json_object_size(value) == 0;
}

static const char *text_of(const json_t *value)
{
    if (json_is_boolean(value))
        return json_is_true(value) ? "true" : "false";
    return json_string_value(value);
}

/* NAN unless all of the text is a finite number. Python allows 10_000. */
static double number_in(const char *text)
{
    char *digits = nb_strdup(text), *to = digits, *end;
    for (const char *from = text; *from; from++)
        if (*from != '_')
            *to++ = *from;
    *to = '\0';
    double number = strtod(digits, &end);
    bool is_number = end != digits && !*end && isfinite(number);
    free(digits);
    return is_number ? number : NAN;
}

const char *nb_their_text(nb_translation *t, const json_t *mapping, const char *key)
{
    const json_t *value = json_object_get(mapping, key);
    if (is_blank(value))
        return NULL;
    if (!text_of(value))
        nb_leave_out(t, NB_REFUSED, key, "expected one value, not a list or a mapping");
    return text_of(value);
}

double nb_their_number(nb_translation *t, const char *key, double otherwise)
{
    const char *text = nb_their_text(t, t->job, key);
    if (text && !isnan(number_in(text)))
        return number_in(text);
    if (text)
        nb_leave_out(t, NB_REFUSED, key, "expected a number, not \"%s\"", text);
    return otherwise;
}

bool nb_their_switch(nb_translation *t, const char *key)
{
    const char *text = nb_their_text(t, t->job, key);
    if (text && nb_choice_find("false|0|true|1", text) < 0)
        nb_leave_out(t, NB_REFUSED, key, "expected true or false, not \"%s\"", text);
    return text && nb_choice_find("true|1", text) >= 0;
}

nb_list nb_their_list(nb_translation *t, const json_t *mapping, const char *key,
                      const char *separators)
{
    nb_list list = {0};
    const json_t *value = json_object_get(mapping, key);
    const char *text = json_is_array(value) ? NULL : nb_their_text(t, mapping, key);
    if (text)
        nb_list_split(&list, text, separators);
    for (size_t i = 0; i < json_array_size(value); i++) {
        const char *item = text_of(json_array_get(value, i));
        if (item && *item)
            nb_list_add(&list, item, strlen(item));
        else
            nb_leave_out(t, NB_REFUSED, key, "item %zu is empty or nested; give a text", i + 1);
    }
    return list;
}

/* -- Rules -- */

static const nb_key_rule *find_rule(const nb_key_rule *rules, const char *key)
{
    const nb_key_rule *found = NULL;
    for (const nb_key_rule *rule = rules; rule->keys && !found; rule++) {
        char *pattern = nb_format("@(%s)", rule->keys);
        if (fnmatch(pattern, key, FNM_EXTMATCH) == 0)
            found = rule;
        free(pattern);
    }
    return found;
}

static bool is_usual(const json_t *value, const nb_key_rule *rule)
{
    if (json_array_size(value) == 1)
        value = json_array_get(value, 0);
    const char *text = text_of(value), *usual = rule->usual ? rule->usual : "false|0";
    if (!text)
        return false;
    nb_list values = {0};
    nb_list_split(&values, usual, "|");
    bool is_among = false;
    for (size_t i = 0; i < values.count; i++)
        is_among |=
            strcasecmp(text, values.items[i]) == 0 || number_in(text) == number_in(values.items[i]);
    nb_list_free(&values);
    return is_among;
}

static void carry(nb_translation *t, const json_t *mapping, const nb_key_rule *rule)
{
    const char *text = nb_their_text(t, mapping, rule->keys);
    const nb_option *option = nb_option_find(rule->text);
    if (!text && rule->usual) {
        text = rule->usual;
        nb_explain_option(t, rule->text, "%s's default", t->trainer);
    }
    if (!text && strcmp(rule->text, "model") == 0)
        nb_leave_out(t, NB_REFUSED, rule->keys, "it is empty; name a model");
    if (!text || (option->type == NB_VALUE_SWITCH && strcmp(text, "false") == 0))
        return;
    /* As in 1e3 or 10_000, which Python takes for a whole number. */
    if (option->type == NB_VALUE_INTEGER && !isnan(number_in(text)))
        nb_set_option(t, rule->text, rule->keys, "%.15g", number_in(text));
    else
        nb_set_option(t, rule->text, rule->keys, "%s", text);
}

static void judge(nb_translation *t, const char *name, const json_t *value, const nb_key_rule *rule)
{
    if (!rule)
        nb_leave_out(t, NB_CHANGES, name, "nibble knows nothing like it");
    else if (rule->fate != NB_HARMLESS && is_usual(value, rule))
        nb_leave_out(t, NB_HARMLESS, name, "nibble does as this value says");
    else
        nb_leave_out(t, rule->fate, name, "%s", rule->text);
}

void nb_apply_rules(nb_translation *t, const json_t *mapping, const char *prefix,
                    const nb_key_rule *rules)
{
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)mapping, key, value) {
        const nb_key_rule *rule = find_rule(rules, key);
        if (is_blank(value) || (rule && (rule->fate == NB_CARRIED || rule->fate == NB_BY_CODE)))
            continue;
        char *name = nb_format("%s%s", prefix, key);
        judge(t, name, value, rule);
        free(name);
    }
    for (const nb_key_rule *rule = rules; rule->keys; rule++)
        if (rule->fate == NB_CARRIED)
            carry(t, mapping, rule);
}

void nb_check_options(nb_translation *t)
{
    nb_options parsed = {0};
    const char *name;
    json_t *value;
    json_object_foreach (t->options, name, value) {
        const nb_option *option = nb_option_find(name);
        nb_error err;
        if (json_is_string(value) &&
            !nb_value_parse((char *)&parsed + option->offset, option->type, option->value,
                            option->range, json_string_value(value), &err))
            nb_leave_out(t, NB_REFUSED, nb_json_text(t->origins, name), "as nibble's %s: %s", name,
                         err.message);
    }
    nb_options_free(&parsed);
}
