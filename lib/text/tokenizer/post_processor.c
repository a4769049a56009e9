#include "text/tokenizer/post_processor.h"

#include <string.h>

#include "text/tokenizer/component.h"

static bool read_special_token(nb_tokens *out, const json_t *component, const json_t *item)
{
    const char *name = nb_json_text(nb_json_get(item, "SpecialToken"), "id");
    const json_t *token = name ? nb_json_get(nb_json_get(component, "special_tokens"), name) : NULL;
    const json_t *ids = nb_json_get(token, "ids");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *value = json_array_get(ids, i);
        json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
        if (id < 0 || id > INT32_MAX)
            return false;
        nb_tokens_push(out, (int32_t)id);
    }
    return json_is_array(ids);
}

static bool read_template(nb_post_processor *processor, const json_t *component, nb_error *err)
{
    if (processor->has_template)
        return nb_fail_unsupported(err, "a second TemplateProcessing");
    processor->has_template = true;

    const json_t *items = nb_json_get(component, "single");
    int text_count = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        nb_tokens *side = text_count == 0 ? &processor->before : &processor->after;
        if (nb_json_get(item, "Sequence"))
            text_count++;
        else if (!read_special_token(side, component, item))
            return nb_fail_malformed(err, "a special token of TemplateProcessing");
    }
    return text_count == 1 ||
           nb_fail_unsupported(err, "TemplateProcessing that holds the text %d times", text_count);
}

static bool read_component(void *context, const json_t *component, const char *type, nb_error *err)
{
    if (strcmp(type, "TemplateProcessing") == 0)
        return read_template(context, component, err);
    /* ByteLevel changes only offsets. */
    return strcmp(type, "ByteLevel") == 0 ||
           nb_fail_unsupported(err, "the post-processor %.40s", type);
}

bool nb_post_processor_read(nb_post_processor *processor, const json_t *component, nb_error *err)
{
    return nb_component_each(component, "processors", read_component, processor, err);
}

void nb_post_processor_free(nb_post_processor *processor)
{
    nb_tokens_free(&processor->before);
    nb_tokens_free(&processor->after);
}
