#include "model/config/quantization.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/config/fields.h"

#define REMEDY "; use the 16-bit model, or one in bitsandbytes' NF4 or in FP8"

enum { DEFAULT_BLOCK_SIZE = 128, MAX_BLOCK_SIZE = 1 << 22, MAX_MODULE_NAMES = 2048 };

/* -- The modules that were left in 16 bits -- */

typedef struct {
    bool head;
    nb_module_set modules;
} named_modules;

/* Whether `name` is one or more whole parts of the dotted path. */
static bool names_part_of(const char *path, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = strstr(path, name); length > 0 && at; at = strstr(at + 1, name))
        if ((at == path || at[-1] == '.') && (at[length] == '\0' || at[length] == '.'))
            return true;
    return false;
}

typedef struct {
    const char *name;
    pcre2_code *pattern; /* NULL for a plain name, and for a pattern that is not valid */
    pcre2_match_data *match;
    pcre2_match_context *limits;
} module_filter;

static bool covers(const module_filter *filter, const char *path)
{
    if (!filter->pattern)
        return names_part_of(path, filter->name);
    return pcre2_match(filter->pattern, (PCRE2_SPTR)path, strlen(path), 0, 0, filter->match,
                       filter->limits) >= 0;
}

/* One way to spell a module's path, and its place in a named_modules. */
typedef struct {
    nb_tensor_name path;
    bool *is_named;
} spelling;

/* Lists are written against whichever class was quantized, so each prefix counts. The caller frees
 * the result, which ends with a zeroed item. */
static spelling *spell_modules(named_modules *set, const nb_model_config *c)
{
    size_t most_count = NB_PREFIX_COUNT * ((size_t)c->layer_count * NB_MODULE_COUNT + 1);
    spelling *all = nb_alloc(most_count + 1, sizeof *all), *next = all;
    for (int p = 0; p < (c->layout.other_parts ? NB_PREFIX_COUNT : 1); p++) {
        const char *prefix = nb_text_prefixes[p];
        *next++ = (spelling){nb_prefixed_name(prefix, "lm_head"), &set->head};
        for (int32_t layer = 0; layer < c->layer_count; layer++) {
            const nb_layer_kind *kind = nb_kind_of(c, layer);
            for (const nb_module *m = kind->modules; m < kind->modules + kind->module_count; m++)
                *next++ =
                    (spelling){nb_prefixed_name(prefix, nb_module_path(layer, kind, m->id).text),
                               &set->modules.has[layer][m->id]};
        }
    }
    return all;
}

static void add_modules(const spelling *spellings, module_filter *filter, const char *name)
{
    enum { MAX_PATTERN_LENGTH = 256 };
    filter->name = name + (strncmp(name, "re:", 3) == 0 ? 3 : 0);
    bool is_pattern = filter->name != name || strpbrk(name, "*+?[(|^$\\");
    int problem;
    PCRE2_SIZE place;
    filter->pattern = is_pattern && strlen(name) <= MAX_PATTERN_LENGTH
                          ? pcre2_compile((PCRE2_SPTR)filter->name, PCRE2_ZERO_TERMINATED,
                                          PCRE2_ANCHORED, &problem, &place, NULL)
                          : NULL;
    for (const spelling *s = spellings; s->is_named; s++)
        *s->is_named |= covers(filter, s->path.text);
    pcre2_code_free(filter->pattern);
}

static bool parse_modules(named_modules *set, const nb_model_config *c, const json_t *names,
                          const char *key, nb_error *err)
{
    enum { MAX_MATCH_STEPS = 2000 };
    *set = (named_modules){0};
    bool is_list = json_is_array(names) && json_array_size(names) <= MAX_MODULE_NAMES;
    for (size_t i = 0; is_list && i < json_array_size(names); i++)
        is_list = json_is_string(json_array_get(names, i));
    if (!is_list)
        return nb_fail(err, "%s must be a list of at most %d module names", key, MAX_MODULE_NAMES);

    module_filter filter = {.match = pcre2_match_data_create(1, NULL),
                            .limits = pcre2_match_context_create(NULL)};
    NB_ASSERT(filter.match && filter.limits);
    pcre2_set_match_limit(filter.limits, MAX_MATCH_STEPS);
    spelling *spellings = spell_modules(set, c);
    for (size_t i = 0; i < json_array_size(names); i++)
        add_modules(spellings, &filter, json_string_value(json_array_get(names, i)));
    free(spellings);
    pcre2_match_context_free(filter.limits);
    pcre2_match_data_free(filter.match);
    return true;
}

static bool parse_skipped(nb_model_config *c, const json_t *object, const char *key, nb_error *err)
{
    const json_t *names = nb_json_get(object, key);
    named_modules skipped;
    if (!names)
        return true;
    if (!parse_modules(&skipped, c, names, key, err))
        return false;
    /* A list replaces the usual exception for the head. */
    c->stored.packs_head = !c->tied_embeddings && !skipped.head;
    for (int32_t layer = 0; layer < c->layer_count; layer++)
        for (nb_module_id m = 0; m < NB_MODULE_COUNT; m++)
            c->stored.skipped.has[layer][m] |= skipped.modules.has[layer][m];
    return true;
}

/* The targets of all groups that quantize weights, or NULL if one of them takes every module. The
 * caller releases the list. */
static json_t *list_targets(json_t *groups)
{
    json_t *all = json_array(), *group, *target;
    const char *name;
    bool takes_all = false;
    json_object_foreach (groups, name, group) {
        json_t *targets = nb_json_get(group, "targets");
        if (!nb_json_get(group, "weights"))
            continue;
        takes_all |= json_array_extend(all, targets) != 0;
        size_t i;
        json_array_foreach (targets, i, target)
            takes_all |= json_is_string(target) && strcmp(json_string_value(target), "Linear") == 0;
    }
    if (!takes_all)
        return all;
    json_decref(all);
    return NULL;
}

static bool skip_untargeted(nb_model_config *c, json_t *groups, nb_error *err)
{
    json_t *names = list_targets(groups);
    if (!names)
        return true;
    named_modules targets;
    bool ok = parse_modules(&targets, c, names, "targets", err);
    json_decref(names);
    c->stored.packs_head &= targets.head;
    for (int32_t layer = 0; layer < c->layer_count; layer++)
        for (nb_module_id m = 0; m < NB_MODULE_COUNT; m++)
            if (nb_find_module(nb_kind_of(c, layer), m) && !targets.modules.has[layer][m])
                c->stored.skipped.has[layer][m] = true;
    return ok;
}

/* -- The methods -- */

static bool parse_bitsandbytes(nb_model_config *c, const json_t *object, nb_error *err)
{
    const char *type = "fp4";
    if (!nb_field_is_set(object, "load_in_4bit") && !nb_field_is_set(object, "_load_in_4bit"))
        return nb_fail(err, "bitsandbytes' int8 (load_in_8bit) is not supported" REMEDY);
    if (!nb_field_text(&type, object, "bnb_4bit_quant_type", err))
        return false;
    if (strcmp(type, "nf4") != 0)
        return nb_fail(err, "bnb_4bit_quant_type %.64s is not supported" REMEDY, type);
    c->stored.linear_format = NB_WEIGHT_NF4;
    return nb_field_flag(&c->stored.is_double_quantized, object, "bnb_4bit_use_double_quant",
                         err) &&
           parse_skipped(c, object, "llm_int8_skip_modules", err);
}

static bool parse_block(nb_fp8_block *block, const json_t *object, const char *key, nb_error *err)
{
    int rows = 0, cols = 0;
    json_t *sizes = nb_json_get(object, key);
    bool in_range = json_integer_value(json_array_get(sizes, 0)) <= MAX_BLOCK_SIZE &&
                    json_integer_value(json_array_get(sizes, 1)) <= MAX_BLOCK_SIZE;
    if (!in_range || json_unpack(sizes, "[ii!]", &rows, &cols) != 0 || rows < 1 || cols < 1)
        return nb_fail(err, "%s must be two whole numbers from 1 to %d", key, MAX_BLOCK_SIZE);
    *block = (nb_fp8_block){rows, cols};
    return true;
}

static bool parse_fp8(nb_model_config *c, const json_t *object, nb_error *err)
{
    const char *type = "e4m3";
    if (!nb_field_text(&type, object, "fmt", err))
        return false;
    if (strcmp(type, "e4m3") != 0)
        return nb_fail(err, "the FP8 fmt %.64s is not supported; use a model in e4m3", type);
    c->stored.linear_format = NB_WEIGHT_FP8;
    const json_t *sizes = json_object_get(object, "weight_block_size");
    if (!sizes)
        c->stored.block = (nb_fp8_block){DEFAULT_BLOCK_SIZE, DEFAULT_BLOCK_SIZE};
    else if (!json_is_null(sizes) &&
             !parse_block(&c->stored.block, object, "weight_block_size", err))
        return false;
    return parse_skipped(c, object, "modules_to_not_convert", err) &&
           parse_skipped(c, object, "ignored_layers", err);
}

static bool parse_fbgemm(nb_model_config *c, const json_t *object, nb_error *err)
{
    c->stored.linear_format = NB_WEIGHT_FP8;
    c->stored.block.rows = 1;
    return parse_skipped(c, object, "modules_to_not_convert", err);
}

static bool parse_mxfp4(nb_model_config *c, const json_t *object, nb_error *err)
{
    const nb_experts_kind *experts = nb_find_experts(c);
    if (!experts || !experts->naming->is_transposed)
        return nb_fail(err, "the quant_method mxfp4 is supported only for gpt_oss" REMEDY);
    if (c->hidden_size % NB_MXFP4_BLOCK_VALUES != 0 ||
        experts->sizes.width % NB_MXFP4_BLOCK_VALUES != 0)
        return nb_fail(err,
                       "mxfp4 needs a hidden_size and an intermediate_size that are multiples of "
                       "%d" REMEDY,
                       NB_MXFP4_BLOCK_VALUES);
    c->stored.has_mxfp4_experts = true;
    return parse_skipped(c, object, "modules_to_not_convert", err);
}

static bool parse_group(nb_model_config *c, const json_t *weights, nb_error *err)
{
    const char *type = "int", *strategy = "tensor";
    int32_t bit_count = 8;
    bool is_symmetric = true;
    if (!nb_field_text(&type, weights, "type", err) ||
        !nb_field_text(&strategy, weights, "strategy", err) ||
        !nb_field_integer(&bit_count, weights, "num_bits", 1, 64, err) ||
        !nb_field_flag(&is_symmetric, weights, "symmetric", err))
        return false;
    if (strcmp(type, "float") != 0 || bit_count != 8 || !is_symmetric)
        return nb_fail(err, "%sweights of type %.64s with num_bits %d are not supported" REMEDY,
                       is_symmetric ? "" : "asymmetric ", type, bit_count);
    c->stored.linear_format = NB_WEIGHT_FP8;
    if (strcmp(strategy, "block") == 0) {
        nb_fp8_block earlier = c->stored.block;
        return parse_block(&c->stored.block, weights, "block_structure", err) &&
               (earlier.cols == 0 || memcmp(&earlier, &c->stored.block, sizeof earlier) == 0 ||
                nb_fail(err, "groups that differ in block_structure are not supported" REMEDY));
    }
    if (strcmp(strategy, "channel") == 0 && c->stored.block.cols == 0)
        c->stored.block.rows = 1;
    return strcmp(strategy, "channel") == 0 || strcmp(strategy, "tensor") == 0 ||
           nb_fail(err, "the strategy %.64s is not supported; use tensor, channel or block scales",
                   strategy);
}

static bool parse_compressed_tensors(nb_model_config *c, const json_t *object, nb_error *err)
{
    /* In the dense format, the zeros of a sparse model are stored like any other value. */
    const char *sparse_format = nb_json_text(nb_json_get(object, "sparsity_config"), "format");
    bool is_dense = sparse_format && strcmp(sparse_format, "dense") == 0;
    if (nb_field_is_set(object, "sparsity_config") && !is_dense)
        return nb_fail(err, "a sparsity_config whose format is not dense is not supported" REMEDY);
    if (nb_field_is_set(object, "transform_config"))
        return nb_fail(err, "transform_config is not supported" REMEDY);
    if (is_dense && !nb_field_is_set(object, "config_groups"))
        return true;
    const char *name;
    json_t *groups = nb_json_get(object, "config_groups"), *group;
    json_object_foreach (groups, name, group) {
        const json_t *weights = nb_json_get(group, "weights");
        if (weights && !parse_group(c, weights, err))
            return nb_fail_at(err, "%.64s", name);
    }
    if (c->stored.linear_format != NB_WEIGHT_FP8)
        return nb_fail(err, "config_groups describes no weights" REMEDY);
    return parse_skipped(c, object, "ignore", err) && skip_untargeted(c, groups, err);
}

static bool parse_method(nb_model_config *c, const json_t *object, nb_error *err)
{
    static const struct {
        const char *name;
        bool (*parse)(nb_model_config *c, const json_t *object, nb_error *err);
    } methods[] = {{"bitsandbytes", parse_bitsandbytes},
                   {"fp8", parse_fp8},
                   {"fbgemm_fp8", parse_fbgemm},
                   {"mxfp4", parse_mxfp4},
                   {"compressed-tensors", parse_compressed_tensors}};
    /* The first bitsandbytes checkpoints named no method. */
    const char *name = nb_json_get(object, "load_in_4bit") ? "bitsandbytes" : "unnamed";
    if (!nb_field_text(&name, object, "quant_method", err))
        return false;
    for (size_t i = 0; i < NB_COUNT(methods); i++)
        if (strcmp(name, methods[i].name) == 0)
            return methods[i].parse(c, object, err);
    return nb_fail(err, "the quant_method (%.64s) is not supported" REMEDY, name);
}

static nb_weight_format parse_float_format(const json_t *root)
{
    const char *name = nb_json_text(root, "dtype");
    name = name ? name : nb_json_text(root, "torch_dtype");
    if (name && strcmp(name, "float32") == 0)
        return NB_WEIGHT_F32;
    return name && strcmp(name, "float16") == 0 ? NB_WEIGHT_F16 : NB_WEIGHT_BF16;
}

bool nb_stored_formats_parse(nb_model_config *config, const json_t *root, nb_error *err)
{
    /* The first compressed-tensors checkpoints have the other name. */
    bool is_early = !nb_field_is_set(root, "quantization_config") &&
                    nb_field_is_set(nb_json_get(root, "compression_config"), "config_groups");
    const char *key = is_early ? "compression_config" : "quantization_config";
    config->stored.linear_format = config->stored.float_format = parse_float_format(root);
    return !nb_field_is_set(root, key) || parse_method(config, nb_json_get(root, key), err) ||
           nb_fail_at(err, "%s", key);
}
