#include "cli/import/targets.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/config/layer.h"

#define OPTION "target-modules"
#define EVERY_LAYER "nibble adapts a module in every layer that has it"

static void add_target(nb_translation *t, const char *key, const char *name)
{
    const json_t *added = json_object_get(t->options, OPTION);
    for (size_t i = 0; i < json_array_size(added); i++)
        if (strcmp(json_string_value(json_array_get(added, i)), name) == 0)
            return;
    nb_add_to_option(t, OPTION, name);
    json_object_set_new(t->origins, OPTION, json_string(key));
}

/* The longest of our names that the path ends with, or NULL. */
static const char *module_at_end(const char *path)
{
    if (strcmp(path, "all-linear") == 0)
        return path;
    for (const char *end = path; end; end = strchr(end, '.') ? strchr(end, '.') + 1 : NULL)
        for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++)
            if (id != NB_EMBED_TOKENS && strcmp(end, nb_module_name(id)) == 0)
                return end;
    return NULL;
}

void nb_carry_target_names(nb_translation *t, const char *key, nb_list names)
{
    for (size_t i = 0; i < names.count; i++) {
        const char *path = names.items[i], *name = module_at_end(path);
        char *item = nb_format("%s (%s)", key, path);
        if (name)
            add_target(t, key, name);
        if (!name)
            nb_leave_out(t, NB_CHANGES, item, "nibble cannot put a LoRA there");
        else if (strpbrk(path, "0123456789"))
            nb_leave_out(t, NB_CHANGES, item, EVERY_LAYER);
        free(item);
    }
}

/* The model is not at hand, so a pattern is tried on the paths that the families have. */
enum { TRIED_LAYER_COUNT = 16 };
static const char *const stacks[] = {"model.layers", "model.language_model.layers",
                                     "language_model.model.layers"};

static int count_matching_layers(const pcre2_code *code, const char *module)
{
    pcre2_match_data *match = pcre2_match_data_create_from_pattern(code, NULL);
    NB_ASSERT(match);
    int most = 0;
    for (size_t i = 0; i < NB_COUNT(stacks); i++) {
        int count = 0;
        for (int layer = 0; layer < TRIED_LAYER_COUNT; layer++) {
            char path[128];
            snprintf(path, sizeof path, "%s.%d.%s", stacks[i], layer, module);
            count +=
                pcre2_match(code, (PCRE2_SPTR)path, PCRE2_ZERO_TERMINATED, 0, 0, match, NULL) >= 0;
        }
        most = NB_MAX(most, count);
    }
    pcre2_match_data_free(match);
    return most;
}

void nb_carry_target_pattern(nb_translation *t, const char *key, const char *pattern)
{
    /* A module of one family is taken only if the pattern spells out its mark, since a broad
     * pattern would otherwise name what the model lacks. */
    static const struct {
        const char *path, *mark;
    } modules[] = {
        {"self_attn.q_proj", ""},
        {"self_attn.k_proj", ""},
        {"self_attn.v_proj", ""},
        {"self_attn.o_proj", ""},
        {"mlp.gate_proj", ""},
        {"mlp.up_proj", ""},
        {"mlp.down_proj", ""},
        {"self_attn.qkv_proj", "qkv"},
        {"mlp.gate_up_proj", "gate_up"},
        {"mlp.shared_expert.gate_proj", "shared_expert"},
        {"mlp.shared_expert.up_proj", "shared_expert"},
        {"mlp.shared_expert.down_proj", "shared_expert"},
        {"linear_attn.in_proj_qkv", "linear_attn"},
        {"linear_attn.in_proj_z", "linear_attn"},
        {"linear_attn.in_proj_b", "linear_attn"},
        {"linear_attn.in_proj_a", "linear_attn"},
        {"linear_attn.out_proj", "linear_attn"},
    };
    int problem;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                     PCRE2_ANCHORED | PCRE2_ENDANCHORED, &problem, &offset, NULL);
    if (!code) {
        nb_leave_out(t, NB_REFUSED, key, "the pattern is broken at character %zu; correct it",
                     offset);
        return;
    }
    bool spares_layers = false;
    for (size_t i = 0; i < NB_COUNT(modules); i++) {
        int count =
            strstr(pattern, modules[i].mark) ? count_matching_layers(code, modules[i].path) : 0;
        if (count > 0)
            add_target(t, key, module_at_end(modules[i].path));
        spares_layers |= count > 0 && count < TRIED_LAYER_COUNT;
    }
    pcre2_code_free(code);
    nb_explain_option(t, OPTION, "what the pattern matches in a text model's layers");
    if (spares_layers)
        nb_leave_out(t, NB_CHANGES, key, EVERY_LAYER);
    if (fnmatch("*@(visual|vision|audio|projector|lm_head|embed|.experts)*", pattern,
                FNM_EXTMATCH) == 0)
        nb_leave_out(t, NB_CHANGES, key,
                     "only the text model's attention and MLPs are taken from a pattern; "
                     "target-modules also takes lm_head and experts");
}
