#include "model/config/layout.h"

#include <string.h>

#define OWN_PREFIX "model."
#define MULTIMODAL_PREFIX "model.language_model."
#define NESTED_PREFIX "language_model.model."

/* The last two are those of classes without a head, such as Qwen3_5Model and LlamaModel. */
const char *const nb_text_prefixes[NB_PREFIX_COUNT] = {OWN_PREFIX, MULTIMODAL_PREFIX, NESTED_PREFIX,
                                                       "language_model.", ""};

const char *nb_module_prefix(const nb_checkpoint_layout *layout)
{
    return layout->is_multimodal ? MULTIMODAL_PREFIX : OWN_PREFIX;
}

/* Whether a dotted name is the prefix, then the part, and then more. */
static bool is_within(const char *name, const char *prefix, const char *part)
{
    size_t start = strlen(prefix), length = strlen(part);
    return strncmp(name, prefix, start) == 0 && strncmp(name + start, part, length) == 0 &&
           name[start + length] == '.';
}

const char *nb_find_text_prefix(const nb_tensor_files *files, const char *outer,
                                const char *fallback)
{
    const char *outside_layers = nb_module_name(NB_PER_LAYER_MODEL_PROJECTION);
    const nb_stored_tensor *tensor;
    for (size_t t = 0; (tensor = nb_tensor_files_tensor_at(files, t)); t++) {
        if (strncmp(tensor->name, outer, strlen(outer)) != 0)
            continue;
        const char *name = tensor->name + strlen(outer);
        for (int i = 0; i < NB_PREFIX_COUNT; i++)
            if (is_within(name, nb_text_prefixes[i], "layers") ||
                is_within(name, nb_text_prefixes[i], outside_layers))
                return nb_text_prefixes[i];
    }
    return fallback;
}

nb_tensor_name nb_prefixed_name(const char *prefix, const char *name)
{
    if (strncmp(name, OWN_PREFIX, strlen(OWN_PREFIX)) == 0)
        return nb_spell_name("%s%s", prefix, name + strlen(OWN_PREFIX));
    /* The head lies beside "model", wherever that is. */
    return nb_spell_name("%s%s", strcmp(prefix, NESTED_PREFIX) == 0 ? "language_model." : "", name);
}

bool nb_is_in_other_part(const nb_checkpoint_layout *layout, const char *stored_name)
{
    for (const char *const *part = layout->other_parts; part && *part; part++)
        for (int i = 0; i < NB_PREFIX_COUNT; i++)
            if (is_within(stored_name, nb_text_prefixes[i], *part))
                return true;
    return false;
}
