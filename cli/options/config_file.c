#include "cli/options/config_file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/choice.h"
#include "base/file.h"
#include "base/memory.h"
#include "cli/options/option_hint.h"
#include "text/files/text_file.h"

#define NO_BREAK_SPACE "\xc2\xa0"
#define NO_BREAK_SPACE_REMEDY \
    "a no-break space is no white space in YAML; type an ordinary space in its place"
#define KEY_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

enum { MAX_FILE_BYTES = 1 << 20, MAX_DEPTH = 16 };

typedef struct {
    const char *path;
    nb_buffer text;
    nb_config_visitor *visit;
    void *context;
    json_t *tree; /* without a visitor, what the file holds */
} config_file;

/* -- Values -- */

/* NULL unless the node is a scalar that C can hold. */
static const char *text_of(const yaml_node_t *node)
{
    if (node->type != YAML_SCALAR_NODE)
        return NULL;
    const char *text = (const char *)node->data.scalar.value;
    return strlen(text) == node->data.scalar.length ? text : NULL;
}

static bool is_null(const yaml_node_t *node)
{
    const char *text = text_of(node);
    return text && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Text from a web page often has these for spaces. Unseen, one would become part of a name. */
static bool has_no_break_space_at_an_end(const char *text)
{
    size_t size = strlen(text), mark_size = strlen(NO_BREAK_SPACE);
    return starts_with(text, NO_BREAK_SPACE) ||
           (size > mark_size && starts_with(text + size - mark_size, NO_BREAK_SPACE));
}

typedef struct {
    yaml_document_t *document;
    nb_config_entry entry;
    size_t size_bytes; /* of its scalars, which aliases can repeat without bound */
} entry_reader;

/* An unquoted ~/ is the home folder, as it is when a shell reads the flag. */
static bool read_scalar(entry_reader *r, char **out, int node_id, nb_error *err)
{
    const yaml_node_t *node = yaml_document_get_node(r->document, node_id);
    const char *text = text_of(node), *home = nb_getenv("HOME");
    if (!text && !r->entry.key)
        return nb_fail(err, "a key must be an option's name");
    if (!text || (r->size_bytes += strlen(text)) > MAX_FILE_BYTES)
        return nb_fail(err, "\"%s\" has nested values; put each option at the top level",
                       r->entry.key);
    bool is_plain = node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    if (is_plain && has_no_break_space_at_an_end(text))
        return nb_fail(err, NO_BREAK_SPACE_REMEDY);
    *out = is_plain && home && starts_with(text, "~/") ? nb_format("%s%s", home, text + 1)
                                                       : nb_strdup(text);
    return true;
}

static bool read_item(entry_reader *r, nb_config_item *item, int node_id, nb_error *err)
{
    if (!read_scalar(r, &item->text, node_id, err))
        return false;
    item->is_quoted =
        yaml_document_get_node(r->document, node_id)->data.scalar.style != YAML_PLAIN_SCALAR_STYLE;
    return true;
}

static nb_config_item *make_items(nb_config_entry *entry, nb_config_kind kind, ptrdiff_t count)
{
    entry->kind = kind;
    entry->item_count = (size_t)count;
    entry->items = nb_alloc(entry->item_count, sizeof *entry->items);
    return entry->items;
}

static bool read_value(entry_reader *r, int node_id, nb_error *err)
{
    const yaml_node_t *node = yaml_document_get_node(r->document, node_id);
    bool ok = true;
    if (node->type == YAML_SEQUENCE_NODE) {
        const yaml_node_item_t *ids = node->data.sequence.items.start;
        nb_config_item *items =
            make_items(&r->entry, NB_CONFIG_SEQUENCE, node->data.sequence.items.top - ids);
        for (size_t i = 0; ok && i < r->entry.item_count; i++)
            ok = read_item(r, &items[i], ids[i], err);
    } else if (node->type == YAML_MAPPING_NODE) {
        const yaml_node_pair_t *pairs = node->data.mapping.pairs.start;
        nb_config_item *items =
            make_items(&r->entry, NB_CONFIG_MAPPING, node->data.mapping.pairs.top - pairs);
        for (size_t i = 0; ok && i < r->entry.item_count; i++)
            ok = read_scalar(r, &items[i].name, pairs[i].key, err) &&
                 read_item(r, &items[i], pairs[i].value, err);
    } else if (!is_null(node)) {
        ok = read_item(r, make_items(&r->entry, NB_CONFIG_SCALAR, 1), node_id, err);
    }
    return ok;
}

/* In lower case, and without the dashes of a flag that was pasted in. */
static bool read_key(entry_reader *r, int node_id, nb_error *err)
{
    char *written = NULL;
    if (!read_scalar(r, &written, node_id, err))
        return false;
    r->entry.key = nb_strdup(starts_with(written, "--") ? written + 2 : written);
    for (char *c = r->entry.key; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    free(written);
    return true;
}

static bool visit_pair(const config_file *file, yaml_document_t *document, yaml_node_pair_t pair,
                       nb_error *err)
{
    entry_reader r = {.document = document};
    bool ok = read_key(&r, pair.key, err) && read_value(&r, pair.value, err) &&
              file->visit(file->context, &r.entry, err);
    for (size_t i = 0; i < r.entry.item_count; i++) {
        free(r.entry.items[i].name);
        free(r.entry.items[i].text);
    }
    free(r.entry.items);
    free(r.entry.key);
    return ok || nb_fail_at(err, "%s:%zu", file->path,
                            yaml_document_get_node(document, pair.key)->start_mark.line + 1);
}

/* -- Values of any depth -- */

typedef struct {
    yaml_document_t *document;
    size_t size_bytes; /* about that of the file, were its aliases written out */
} tree_reader;

static json_t *scalar_to_json(const yaml_node_t *node)
{
    const char *text = text_of(node);
    if (!text || is_null(node))
        return text ? json_null() : NULL;
    int word = node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE
                   ? nb_choice_find("false|true|no|yes|off|on", text)
                   : -1;
    return word >= 0 ? json_boolean(word % 2) : json_string(text);
}

/* A merge key brings the keys of a mapping, or of several, that are not given otherwise. */
static bool add_member(json_t *object, const char *key, json_t *value)
{
    bool ok = key && value;
    if (ok && strcmp(key, "<<") != 0)
        json_object_set(object, key, value);
    else if (ok && json_is_object(value))
        json_object_update_missing(object, value);
    else
        for (size_t i = 0; i < json_array_size(value); i++)
            json_object_update_missing(object, json_array_get(value, i));
    json_decref(value);
    return ok;
}

/* NULL for a key that is no text, and for aliases that nest or repeat beyond the limits. */
static json_t *node_to_json(tree_reader *r, const yaml_node_t *node, int depth)
{
    r->size_bytes += 1 + (node->type == YAML_SCALAR_NODE ? node->data.scalar.length : 0);
    if (depth > MAX_DEPTH || r->size_bytes > MAX_FILE_BYTES)
        return NULL;
    if (node->type == YAML_SCALAR_NODE)
        return scalar_to_json(node);
    json_t *json = node->type == YAML_SEQUENCE_NODE ? json_array() : json_object();
    bool ok = true;
    if (node->type == YAML_SEQUENCE_NODE) {
        for (const yaml_node_item_t *id = node->data.sequence.items.start;
             ok && id < node->data.sequence.items.top; id++) {
            json_t *item = node_to_json(r, yaml_document_get_node(r->document, *id), depth + 1);
            ok = json_array_append_new(json, item) == 0;
        }
    } else {
        for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
             ok && pair < node->data.mapping.pairs.top; pair++) {
            const char *key = text_of(yaml_document_get_node(r->document, pair->key));
            r->size_bytes += key ? strlen(key) : 0;
            const yaml_node_t *value = yaml_document_get_node(r->document, pair->value);
            ok = add_member(json, key, node_to_json(r, value, depth + 1));
        }
    }
    if (!ok)
        json_decref(json);
    return ok ? json : NULL;
}

static json_t *document_to_json(yaml_document_t *document)
{
    return node_to_json(&(tree_reader){.document = document}, yaml_document_get_root_node(document),
                        0);
}

static bool check_is_ours(const config_file *file, yaml_document_t *document, nb_error *err)
{
    json_t *job = document_to_json(document);
    nb_trainer trainer = nb_trainer_of(job);
    json_decref(job);
    return trainer == NB_NO_TRAINER ||
           nb_fail(err, "%s is a job of %s; make one of nibble's with: nibble import %s > NEW.yaml",
                   file->path, nb_trainer_name(trainer), file->path);
}

static bool add_to_tree(const config_file *file, yaml_document_t *document, nb_error *err)
{
    return json_object_update_new(file->tree, document_to_json(document)) == 0 ||
           nb_fail(err, "%s has a key that is no text, or aliases without end; write them out",
                   file->path);
}

/* -- Files that are not YAML -- */

/* The cause and the remedy, if the line has a usual slip of typing or pasting; otherwise NULL. */
static const char *slip_in(const char *line)
{
    size_t indent = strspn(line, " \t"), key_size = strspn(line + indent, KEY_CHARACTERS);
    const char *after_key = line + indent + key_size;
    bool has_colon = key_size > 0 && *after_key == ':';
    if (starts_with(line, "```"))
        return "a Markdown code fence is not YAML; remove the lines of backticks";
    if (memchr(line, '\t', indent))
        return "YAML does not allow tabs at the start of a line; use spaces";
    if (starts_with(line + indent, "-\t"))
        return "a tab cannot follow the dash of an item; use a space";
    if (starts_with(after_key + has_colon, NO_BREAK_SPACE))
        return NO_BREAK_SPACE_REMEDY;
    if (indent == 0 && has_colon && !strchr(" \t\n", after_key[1]))
        return "YAML needs a space after a key's colon; write lines like \"lora_r: 16\"";
    return NULL;
}

/* libyaml may notice a slip a line early or late, and its words do not name it. If there is one
 * beside the mark, it replaces the message that `err` holds. */
static bool refuse_near(const config_file *file, yaml_mark_t mark, nb_error *err)
{
    const char *text = file->text.data;
    for (size_t line = 0; *text && line <= mark.line + 1; line++) {
        const char *slip = line + 1 >= mark.line ? slip_in(text) : NULL;
        if (slip)
            return nb_fail(err, "%s:%zu: %s", file->path, line + 1, slip);
        text = strchrnul(text, '\n');
        text += *text == '\n';
    }
    return false;
}

static bool refuse_syntax(const config_file *file, const yaml_parser_t *parser, nb_error *err)
{
    if (parser->error == YAML_READER_ERROR) { /* which knows bytes, not lines */
        size_t line = 1;
        for (size_t at = 0; at < parser->problem_offset; at++)
            line += file->text.data[at] == '\n';
        return nb_fail(err, "%s:%zu: not text in UTF-8 (%s); save the file as UTF-8", file->path,
                       line, parser->problem);
    }
    /* A key without its colon, or an open quote, is noticed only further down. */
    bool started_earlier = parser->error == YAML_SCANNER_ERROR && parser->context;
    yaml_mark_t mark = started_earlier ? parser->context_mark : parser->problem_mark;
    nb_fail(err, "%s:%zu: not valid YAML (%s); write lines like \"lora_r: 16\"", file->path,
            mark.line + 1, parser->problem);
    return refuse_near(file, mark, err);
}

/* -- The file -- */

static bool visit_document(const config_file *file, yaml_document_t *document, nb_error *err)
{
    const yaml_node_t *root = yaml_document_get_root_node(document);
    if (!root || is_null(root))
        return true;
    if (root->type != YAML_MAPPING_NODE) {
        nb_fail(err, "%s must be a list of lines like \"lora_r: 16\"", file->path);
        return refuse_near(file, root->start_mark, err);
    }
    if (file->tree)
        return add_to_tree(file, document, err);
    if (!check_is_ours(file, document, err))
        return false;
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         pair < root->data.mapping.pairs.top; pair++)
        if (!visit_pair(file, document, *pair, err))
            return false;
    return true;
}

static void start_parser(yaml_parser_t *parser, const nb_buffer *text)
{
    int ready = yaml_parser_initialize(parser);
    NB_ASSERT(ready);
    yaml_parser_set_input_string(parser, (const unsigned char *)text->data, text->size);
}

/* libyaml takes time that is quadratic in the depth. Syntax is judged when the file is loaded. */
static bool check_depth(const nb_buffer *text, const char *path, nb_error *err)
{
    yaml_parser_t parser;
    start_parser(&parser, text);
    int depth = 0;
    for (yaml_event_t event; depth <= MAX_DEPTH && yaml_parser_parse(&parser, &event);) {
        yaml_event_type_t type = event.type;
        yaml_event_delete(&event);
        if (type == YAML_STREAM_END_EVENT)
            break;
        depth += type == YAML_SEQUENCE_START_EVENT || type == YAML_MAPPING_START_EVENT;
        depth -= type == YAML_SEQUENCE_END_EVENT || type == YAML_MAPPING_END_EVENT;
    }
    yaml_parser_delete(&parser);
    return depth <= MAX_DEPTH ||
           nb_fail(err, "%s has deeply nested values; put each option at the top level", path);
}

static bool visit_documents(const config_file *file, nb_error *err)
{
    yaml_parser_t parser;
    start_parser(&parser, &file->text);
    bool ok = true;
    for (bool more = true; ok && more;) {
        yaml_document_t document;
        if (!yaml_parser_load(&parser, &document)) {
            ok = refuse_syntax(file, &parser, err);
            break;
        }
        more = yaml_document_get_root_node(&document) != NULL;
        ok = visit_document(file, &document, err);
        yaml_document_delete(&document);
    }
    yaml_parser_delete(&parser);
    return ok;
}

static bool read_file(config_file file, nb_error *err)
{
    bool ok = nb_read_text_file(&file.text, file.path, MAX_FILE_BYTES, err) &&
              check_depth(&file.text, file.path, err) && visit_documents(&file, err);
    nb_buffer_free(&file.text);
    return ok;
}

bool nb_config_file_read(const char *path, nb_config_visitor *visit, void *context, nb_error *err)
{
    return read_file((config_file){.path = path, .visit = visit, .context = context}, err);
}

json_t *nb_config_file_tree(const char *path, nb_error *err)
{
    json_t *tree = json_object();
    if (read_file((config_file){.path = path, .tree = tree}, err))
        return tree;
    json_decref(tree);
    return NULL;
}
