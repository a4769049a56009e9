#include "job/data_card.h"

#include <string.h>
#include <yaml.h>

#include "base/choice.h"
#include "base/file.h"

enum { MAX_CARD_BYTES = 16 << 20, MAX_PATTERNS = 1 << 20 };

typedef struct {
    yaml_document_t document;
    size_t pattern_count; /* aliases could multiply them without end */
} card;

/* Each of these four takes NULL, or a node of another kind, for an empty one. */

static const char *text_of(const yaml_node_t *node)
{
    return node && node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : "";
}

static size_t count_of(const yaml_node_t *node)
{
    bool is_list = node && node->type == YAML_SEQUENCE_NODE;
    return is_list ? (size_t)(node->data.sequence.items.top - node->data.sequence.items.start) : 0;
}

static const yaml_node_t *item_of(card *c, const yaml_node_t *node, size_t index)
{
    return index < count_of(node)
               ? yaml_document_get_node(&c->document, node->data.sequence.items.start[index])
               : NULL;
}

static const yaml_node_t *member_of(card *c, const yaml_node_t *node, const char *key)
{
    if (!node || node->type != YAML_MAPPING_NODE)
        return NULL;
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
         pair < node->data.mapping.pairs.top; pair++)
        if (strcmp(text_of(yaml_document_get_node(&c->document, pair->key)), key) == 0)
            return yaml_document_get_node(&c->document, pair->value);
    return NULL;
}

/* From one pattern, or a list of them. */
static json_t *patterns_of(card *c, const yaml_node_t *node)
{
    json_t *patterns = json_array();
    if (*text_of(node))
        json_array_append_new(patterns, json_string(text_of(node)));
    for (size_t i = 0; i < count_of(node) && c->pattern_count++ < MAX_PATTERNS; i++)
        json_array_append_new(patterns, json_string(text_of(item_of(c, node, i))));
    return patterns;
}

static json_t *splits_of(card *c, const yaml_node_t *data_files)
{
    if (!member_of(c, item_of(c, data_files, 0), "split"))
        return json_pack("{so}", "train", patterns_of(c, data_files));
    json_t *splits = json_object();
    for (size_t i = 0; i < count_of(data_files) && c->pattern_count++ < MAX_PATTERNS; i++) {
        const yaml_node_t *split = item_of(c, data_files, i);
        json_object_set_new(splits, text_of(member_of(c, split, "split")),
                            patterns_of(c, member_of(c, split, "path")));
    }
    return splits;
}

static json_t *subset_of(card *c, const yaml_node_t *config)
{
    /* What `datasets` passes on to its readers, and ours cannot tell from the file. */
    static const char *const unfollowed[] = {"field",        "sample_by", "filters", "names",
                                             "column_names", "skiprows",  "nrows"};
    const yaml_node_t *data_files = member_of(c, config, "data_files");
    const char *folder = text_of(member_of(c, config, "data_dir"));
    bool is_default =
        strcmp(text_of(member_of(c, config, "config_name")), "default") == 0 ||
        nb_choice_find("true|True|TRUE|yes|Yes", text_of(member_of(c, config, "default"))) >= 0;
    json_t *subset =
        json_pack("{sb ss* so*}", "is_default", is_default, "folder", *folder ? folder : NULL,
                  "splits", data_files ? splits_of(c, data_files) : NULL);
    for (size_t i = 0; i < NB_COUNT(unfollowed); i++)
        if (member_of(c, config, unfollowed[i]))
            json_object_set_new(subset, "unfollowed", json_string(unfollowed[i]));
    return subset;
}

static json_t *subsets_of(card *c)
{
    json_t *subsets = json_object();
    const yaml_node_t *configs = member_of(c, yaml_document_get_root_node(&c->document), "configs");
    for (size_t i = 0; i < count_of(configs); i++) {
        const yaml_node_t *config = item_of(c, configs, i);
        const char *name = text_of(member_of(c, config, "config_name"));
        json_object_set_new(subsets, *name ? name : "default", subset_of(c, config));
    }
    return subsets;
}

/* What lies between a first line of --- and the next. Empty if the card has no such lines. */
static size_t find_front_matter(const char **start, const char *text)
{
    text += strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    *start = text + strspn(text, " \t\r\n");
    const char *end = strncmp(*start, "---", 3) == 0 ? strstr(*start, "\n---") : NULL;
    return end ? (size_t)(end + 1 - *start) : 0;
}

json_t *nb_data_card_read(const char *path, nb_error *err)
{
    nb_buffer text = {0};
    if (!nb_read_file(&text, path, MAX_CARD_BYTES, err)) {
        nb_buffer_free(&text);
        return NULL;
    }
    const char *start;
    size_t size = find_front_matter(&start, text.size > 0 ? text.data : "");
    yaml_parser_t parser;
    NB_ASSERT(yaml_parser_initialize(&parser));
    yaml_parser_set_input_string(&parser, (const unsigned char *)start, size);
    card c = {0};
    json_t *subsets = NULL;
    if (yaml_parser_load(&parser, &c.document)) {
        subsets = subsets_of(&c);
        yaml_document_delete(&c.document);
    }
    if (!subsets || c.pattern_count > MAX_PATTERNS) {
        nb_fail(err,
                "the YAML at the top of %s cannot be read (%s); repair it, or name the data files",
                path, subsets ? "it has too many patterns" : parser.problem);
        json_decref(subsets);
        subsets = NULL;
    }
    yaml_parser_delete(&parser);
    nb_buffer_free(&text);
    return subsets;
}
