#include "cli/merged/gguf_pipeline.h"

#include <string.h>

#include "text/tokenizer/component.h"
#include "text/tokenizer/split_patterns.h"

#define SPLIT(pattern) "Isolated(" pattern ") "
#define DIGITS SPLIT("\\p{N}")
#define GPT2_WORDS "words "
#define BYTES "bytes "
#define SPACES "Replace( ,▁) "
#define CJK "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

static const nb_gguf_pipeline pipelines[] = {
    {GPT2_WORDS BYTES, .name = "gpt-2"},
    {DIGITS GPT2_WORDS BYTES, .name = "smollm"},
    {SPLIT(NB_LLAMA3_PATTERN) BYTES, "llama-bpe", .ignores_merges = true},
    {SPLIT(NB_LLAMA3_PATTERN) BYTES, .name = "smaug-bpe"},
    {SPLIT(NB_QWEN2_PATTERN) BYTES, .name = "qwen2"},
    {SPLIT(NB_QWEN3_5_PATTERN) BYTES, .name = "qwen35"},
    {SPLIT(NB_TEKKEN_PATTERN) BYTES, "tekken", .ignores_merges = true,
     .shortfall = "words with combining marks, as in Hindi or Thai, or with a change of case "
                  "beyond ASCII"},
    {SPLIT("[\r\n]") SPLIT("\\s?\\p{L}+") SPLIT("\\s?\\p{P}+") SPLIT(CJK) DIGITS BYTES,
     .name = "deepseek-coder"},

    {SPACES, .space_prefix = NB_SPACE_NEVER},
    {SPACES "MergedWithPrevious( ) ", .space_prefix = NB_SPACE_NEVER}, /* no space is left to cut */
    {"Metaspace(▁,never) ", .space_prefix = NB_SPACE_NEVER},
    {"Metaspace(▁,first) ", .space_prefix = NB_SPACE_AT_START},
    {"Prepend(▁) " SPACES, .space_prefix = NB_SPACE_AFTER_ADDED_TOKENS_TOO},
};

static const char *text_of(const json_t *component, const char *key)
{
    const char *text = nb_json_text(component, key);
    return text ? text : "";
}

/* NFC is left out: llama.cpp never normalizes, and nearly all text is in that form already. */
static bool spell_step(void *steps, const json_t *step, const char *type, nb_error *err)
{
    (void)err;
    const json_t *pattern = nb_json_get(step, "pattern");
    const char *sought = text_of(pattern, nb_json_get(pattern, "Regex") ? "Regex" : "String");
    if (strcmp(type, "Split") == 0)
        nb_buffer_printf(steps, "%s%s(%s) ", nb_component_flag(step, "invert", false) ? "not " : "",
                         text_of(step, "behavior"), sought);
    else if (strcmp(type, "Digits") == 0 && nb_component_flag(step, "individual_digits", false))
        nb_buffer_append_text(steps, DIGITS);
    else if (strcmp(type, "ByteLevel") == 0)
        nb_buffer_printf(steps, "%s%s" BYTES,
                         nb_component_flag(step, "add_prefix_space", true) ? "space " : "",
                         nb_component_flag(step, "use_regex", true) ? GPT2_WORDS : "");
    else if (strcmp(type, "Metaspace") == 0 && !nb_component_flag(step, "split", true))
        nb_buffer_printf(steps, "Metaspace(%s,%s) ", text_of(step, "replacement"),
                         text_of(step, "prepend_scheme"));
    else if (strcmp(type, "Replace") == 0)
        nb_buffer_printf(steps, "Replace(%s,%s) ", sought, text_of(step, "content"));
    else if (strcmp(type, "Prepend") == 0)
        nb_buffer_printf(steps, "Prepend(%s) ", text_of(step, "prepend"));
    else if (strcmp(type, "NFC") != 0)
        nb_buffer_printf(steps, "%s ", type);
    return true;
}

const nb_gguf_pipeline *nb_gguf_find_pipeline(const json_t *file)
{
    nb_buffer steps = {0};
    nb_error ignored;
    nb_buffer_append_text(&steps, "");
    nb_component_each(nb_json_get(file, "normalizer"), "normalizers", spell_step, &steps, &ignored);
    nb_component_each(nb_json_get(file, "pre_tokenizer"), "pretokenizers", spell_step, &steps,
                      &ignored);
    bool ignores_merges = nb_component_flag(nb_json_get(file, "model"), "ignore_merges", false);
    const nb_gguf_pipeline *found = NULL;
    for (size_t i = 0; i < NB_COUNT(pipelines); i++)
        if (strcmp(pipelines[i].steps, steps.data) == 0 &&
            pipelines[i].ignores_merges == ignores_merges)
            found = &pipelines[i];
    nb_buffer_free(&steps);
    return found;
}
