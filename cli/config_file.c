#include "cli/config_file.h"

#include <string.h>
#include <yaml.h>

#include "base/file.h"

enum { MAX_FILE_BYTES = 1 << 20 };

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

static bool append_scalar(nb_buffer *value, const yaml_node_t *node)
{
    const char *text = text_of(node);
    if (text)
        nb_buffer_append_text(value, text);
    return text != NULL;
}

static bool flatten(nb_buffer *value, yaml_document_t *document, const yaml_node_t *node)
{
    if (node->type != YAML_SEQUENCE_NODE)
        return is_null(node) || append_scalar(value, node);
    nb_buffer_append_text(value, "");
    const yaml_node_item_t *first = node->data.sequence.items.start;
    for (const yaml_node_item_t *item = first; item < node->data.sequence.items.top; item++) {
        nb_buffer_append_text(value, item == first ? "" : ",");
        if (!append_scalar(value, yaml_document_get_node(document, *item)) ||
            value->size > MAX_FILE_BYTES)
            return false;
    }
    return true;
}

static bool visit_document(yaml_document_t *document, const char *path, nb_config_visitor *visit,
                           void *context, nb_error *err)
{
    const yaml_node_t *root = yaml_document_get_root_node(document);
    if (!root || is_null(root))
        return true;
    if (root->type != YAML_MAPPING_NODE)
        return nb_fail(err, "%s must be a list of lines like \"lora_r: 16\"", path);

    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         pair < root->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(document, pair->key);
        const yaml_node_t *node = yaml_document_get_node(document, pair->value);
        nb_config_entry entry = {.key = text_of(key),
                                 .is_sequence = node->type == YAML_SEQUENCE_NODE};
        nb_buffer value = {0};
        bool ok =
            (entry.key || nb_fail(err, "a key must be an option's name")) &&
            (flatten(&value, document, node) ||
             nb_fail(err, "\"%s\" has nested values; put each option at the top level", entry.key));
        entry.value = value.data;
        ok = ok && visit(context, &entry, err);
        nb_buffer_free(&value);
        if (!ok)
            return nb_fail_at(err, "%s:%zu", path, key->start_mark.line + 1);
    }
    return true;
}

static bool visit_documents(yaml_parser_t *parser, const char *path, nb_config_visitor *visit,
                            void *context, nb_error *err)
{
    for (bool more = true; more;) {
        yaml_document_t document;
        if (!yaml_parser_load(parser, &document))
            return nb_fail(err, "%s:%zu: not valid YAML (%s); repair that line", path,
                           parser->problem_mark.line + 1, parser->problem);
        more = yaml_document_get_root_node(&document) != NULL;
        bool ok = visit_document(&document, path, visit, context, err);
        yaml_document_delete(&document);
        if (!ok)
            return false;
    }
    return true;
}

bool nb_config_file_read(const char *path, nb_config_visitor *visit, void *context, nb_error *err)
{
    nb_buffer text = {0};
    bool ok = nb_read_file(&text, path, MAX_FILE_BYTES, err);
    if (ok) {
        yaml_parser_t parser;
        int ready = yaml_parser_initialize(&parser);
        NB_ASSERT(ready);
        yaml_parser_set_input_string(&parser, (const unsigned char *)text.data, text.size);
        ok = visit_documents(&parser, path, visit, context, err);
        yaml_parser_delete(&parser);
    }
    nb_buffer_free(&text);
    return ok;
}
