#include "cli/import/job_text.h"

#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/choice.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/options/option_table.h"

enum { LINE_COLUMNS = 100 };

/* -- Options -- */

static int add_scalar(yaml_document_t *document, const char *text, bool is_quoted)
{
    return yaml_document_add_scalar(document, NULL, (const yaml_char_t *)text, -1,
                                    is_quoted ? YAML_DOUBLE_QUOTED_SCALAR_STYLE
                                              : YAML_ANY_SCALAR_STYLE);
}

/* libyaml quotes what YAML's syntax requires, but leaves words that would be read as no text. */
static int add_text(yaml_document_t *document, const char *text)
{
    return add_scalar(document, text, strchr(text, '\n') || nb_choice_find("~|null", text) >= 0);
}

static int add_variable(yaml_document_t *document, const json_t *value)
{
    if (json_is_boolean(value))
        return add_text(document, json_is_true(value) ? "true" : "false");
    const char *text = json_string_value(value);
    bool is_number = *text && !text[strspn(text, "0123456789.")];
    return add_scalar(document, text, !is_number);
}

static int add_value(yaml_document_t *document, const json_t *value)
{
    if (json_is_string(value))
        return add_text(document, json_string_value(value));
    if (json_is_array(value)) {
        int list = yaml_document_add_sequence(document, NULL, YAML_FLOW_SEQUENCE_STYLE);
        for (size_t i = 0; i < json_array_size(value); i++)
            yaml_document_append_sequence_item(
                document, list, add_text(document, json_string_value(json_array_get(value, i))));
        return list;
    }
    int mapping = yaml_document_add_mapping(document, NULL, YAML_FLOW_MAPPING_STYLE);
    const char *name;
    json_t *variable;
    json_object_foreach ((json_t *)value, name, variable) {
        int key = add_text(document, name);
        yaml_document_append_mapping_pair(document, mapping, key, add_variable(document, variable));
    }
    return mapping;
}

static int append_output(void *text, unsigned char *bytes, size_t size_bytes)
{
    nb_buffer_append(text, bytes, size_bytes);
    return 1;
}

/* "name: value" and a line end. */
static void emit_option(nb_buffer *text, const char *name, const json_t *value)
{
    yaml_document_t document;
    yaml_emitter_t emitter;
    int ok = yaml_document_initialize(&document, NULL, NULL, NULL, 1, 1) &&
             yaml_emitter_initialize(&emitter);
    NB_ASSERT(ok);
    int root = yaml_document_add_mapping(&document, NULL, YAML_BLOCK_MAPPING_STYLE);
    int key = add_text(&document, name);
    yaml_document_append_mapping_pair(&document, root, key, add_value(&document, value));
    yaml_emitter_set_output(&emitter, append_output, text);
    yaml_emitter_set_unicode(&emitter, 1);
    yaml_emitter_set_width(&emitter, -1);
    ok = yaml_emitter_dump(&emitter, &document); /* which also deletes it */
    NB_ASSERT(ok);
    yaml_emitter_delete(&emitter);
}

/* -- Comments -- */

/* Nothing in it can end a comment, or be refused by a YAML parser. The caller frees it. */
static char *comment_copy(const char *words)
{
    static const char *const unsafe[] = {"\u2028", "\u2029", "\ufffe", "\uffff"};
    char *copy = nb_printable_copy(words);
    for (size_t i = 0; i < NB_COUNT(unsafe); i++)
        for (char *at = copy; (at = strstr(at, unsafe[i]));)
            memset(at, '?', strlen(unsafe[i]));
    return copy;
}

/* Broken at spaces, with `lead` before the first line and `indent` before the others. */
static void add_comment(nb_buffer *text, const char *lead, const char *indent, const char *words)
{
    char *copy = comment_copy(words);
    size_t line_start = text->size;
    nb_buffer_append_text(text, lead);
    char *rest;
    for (char *word = strtok_r(copy, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        if (word != copy && text->size - line_start + 1 + strlen(word) > LINE_COLUMNS) {
            line_start = text->size + 1;
            nb_buffer_printf(text, "\n%s", indent);
        }
        nb_buffer_printf(text, " %s", word);
    }
    nb_buffer_append_text(text, "\n");
    free(copy);
}

static void add_option(nb_buffer *text, const char *name, const json_t *value, const char *remark)
{
    nb_buffer line = {0};
    emit_option(&line, name, value);
    bool fits = remark && line.size + strlen("  # ") + strlen(remark) <= LINE_COLUMNS;
    if (remark && !fits)
        add_comment(text, "#", "#", remark);
    nb_buffer_append(text, line.data, line.size - fits);
    if (fits)
        add_comment(text, "  #", "#", remark);
    nb_buffer_free(&line);
}

/* "a, b: why". The caller frees it. */
static char *describe_loss(const json_t *keys, const char *reason)
{
    nb_buffer line = {0};
    for (size_t i = 0; i < json_array_size(keys); i++)
        nb_buffer_printf(&line, "%s%s", i ? ", " : "", json_string_value(json_array_get(keys, i)));
    nb_buffer_printf(&line, ": %s", reason);
    return line.data;
}

static void add_losses(nb_buffer *text, const char *heading, json_t *by_reason)
{
    if (json_object_size(by_reason) > 0)
        nb_buffer_printf(text, "\n# %s\n", heading);
    const char *reason;
    json_t *keys;
    json_object_foreach (by_reason, reason, keys) {
        char *line = describe_loss(keys, reason);
        add_comment(text, "# -", "#  ", line);
        free(line);
    }
}

void nb_job_text_write(nb_buffer *text, const nb_translation *t, const char *path)
{
    char *origin = nb_format("Imported from %s, a job of %s.", path, t->trainer);
    add_comment(text, "#", "#", origin);
    free(origin);
    nb_buffer_append_text(text, "# See what it would learn with: nibble data --config FILE\n");
    for (const nb_option *o = nb_option_table; o < nb_option_table + nb_option_count; o++)
        if (json_object_get(t->options, o->name))
            add_option(text, o->name, json_object_get(t->options, o->name),
                       nb_json_text(t->remarks, o->name));
    add_losses(text, "Not carried over, which can change the result:", t->changes);
    add_losses(text, "Not carried over, which makes no difference to the result:", t->harmless);
}

void nb_job_text_log(const nb_translation *t)
{
    const char *reason;
    json_t *keys;
    json_object_foreach (t->harmless, reason, keys) {
        char *line = describe_loss(keys, reason);
        nb_log("makes no difference: %s", line);
        free(line);
    }
    json_object_foreach (t->changes, reason, keys) {
        char *line = describe_loss(keys, reason);
        nb_warn("can change the result: %s", line);
        free(line);
    }
    nb_log("batch-size %s: %s", nb_json_text(t->options, "batch-size"),
           nb_json_text(t->remarks, "batch-size"));
}
