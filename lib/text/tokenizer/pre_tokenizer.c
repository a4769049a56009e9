#include "text/tokenizer/pre_tokenizer.h"

#include <stdio.h>

#include "text/tokenizer/byte_level.h"

static const nb_character plain_space = {" ", 1};
static const char gpt2_words[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static bool add_stage(nb_pre_tokenizer *pre, nb_stage stage, nb_error *err)
{
    if (pre->stage_count == NB_MAX_TOKENIZER_STEPS) {
        nb_pattern_free(stage.pattern);
        return nb_fail_unsupported(err, "a pre-tokenizer of over %d steps", NB_MAX_TOKENIZER_STEPS);
    }
    pre->stages[pre->stage_count++] = stage;
    return true;
}

static bool add_split(nb_pre_tokenizer *pre, const char *expression, size_t size_bytes,
                      nb_error *err)
{
    nb_pattern *pattern = nb_pattern_new(expression, size_bytes, err);
    return pattern && add_stage(pre, (nb_stage){NB_STAGE_SPLIT, .pattern = pattern}, err);
}

/* The pattern is a "Regex" or a plain "String". */
static nb_pattern *read_pattern(const json_t *given, nb_error *err)
{
    const json_t *regex = nb_json_get(given, "Regex"), *string = nb_json_get(given, "String");
    if (json_is_string(regex))
        return nb_pattern_new(json_string_value(regex), json_string_length(regex), err);
    if (!json_is_string(string)) {
        nb_fail_malformed(err, "the pattern of Split");
        return NULL;
    }
    const char *text = json_string_value(string);
    nb_buffer escaped = {0};
    nb_buffer_append_text(&escaped, "");
    for (size_t at = 0; at < json_string_length(string); at += nb_utf8_size(text[at]))
        nb_buffer_printf(&escaped, "\\x{%x}", (unsigned)nb_utf8_code_point(text + at));
    nb_pattern *pattern = nb_pattern_new(escaped.data, escaped.size, err);
    nb_buffer_free(&escaped);
    return pattern;
}

static bool read_split(nb_pre_tokenizer *pre, const json_t *component, nb_error *err)
{
    static const char *const behaviors[NB_SPLIT_BEHAVIOR_COUNT] = {
        "Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
    const char *behavior = nb_json_text(component, "behavior");
    if (!behavior)
        return nb_fail_malformed(err, "the behavior of Split");
    nb_stage stage = {NB_STAGE_SPLIT, .is_inverted = nb_component_flag(component, "invert", false)};
    while (stage.behavior < NB_SPLIT_BEHAVIOR_COUNT &&
           strcmp(behavior, behaviors[stage.behavior]) != 0)
        stage.behavior++;
    if (stage.behavior == NB_SPLIT_BEHAVIOR_COUNT)
        return nb_fail_unsupported(err, "Split with the behavior %.40s", behavior);
    stage.pattern = read_pattern(nb_json_get(component, "pattern"), err);
    return stage.pattern && add_stage(pre, stage, err);
}

static bool read_digits(nb_pre_tokenizer *pre, const json_t *component, nb_error *err)
{
    const char *digits =
        nb_component_flag(component, "individual_digits", false) ? "\\p{N}" : "\\p{N}+";
    return add_split(pre, digits, strlen(digits), err);
}

static bool read_byte_level(nb_pre_tokenizer *pre, const json_t *component, nb_error *err)
{
    for (size_t i = 0; i < pre->stage_count; i++)
        if (pre->stages[i].kind == NB_STAGE_BYTES)
            return nb_fail_unsupported(err, "a second ByteLevel pre-tokenizer");
    if (nb_component_flag(component, "add_prefix_space", true) &&
        !add_stage(pre, (nb_stage){NB_STAGE_LEAD, .space = plain_space}, err))
        return false;
    if (nb_component_flag(component, "use_regex", true) &&
        !add_split(pre, gpt2_words, strlen(gpt2_words), err))
        return false;
    return add_stage(pre, (nb_stage){.kind = NB_STAGE_BYTES}, err);
}

static bool read_prepend_scheme(nb_pre_tokenizer *pre, const json_t *component, nb_character space,
                                nb_error *err)
{
    const char *scheme = nb_json_text(component, "prepend_scheme");
    if (!scheme) /* older files */
        scheme = nb_component_flag(component, "add_prefix_space", true) ? "always" : "never";
    if (strcmp(scheme, "always") == 0)
        return add_stage(pre, (nb_stage){NB_STAGE_LEAD, .space = space}, err);
    if (strcmp(scheme, "first") == 0)
        return add_stage(pre, (nb_stage){NB_STAGE_LEAD_FIRST, .space = space}, err);
    return strcmp(scheme, "never") == 0 ||
           nb_fail_unsupported(err, "Metaspace with the prepend_scheme %.40s", scheme);
}

static bool read_metaspace(nb_pre_tokenizer *pre, const json_t *component, nb_error *err)
{
    nb_character space;
    if (!nb_component_character(&space, component, "replacement", err) ||
        !add_stage(pre, (nb_stage){NB_STAGE_SPACES, .space = space}, err) ||
        !read_prepend_scheme(pre, component, space, err))
        return false;
    if (!nb_component_flag(component, "split", true))
        return true;
    char word[32];
    unsigned code_point = (unsigned)nb_utf8_code_point(space.bytes);
    snprintf(word, sizeof word, "\\x{%x}[^\\x{%x}]*", code_point, code_point);
    return add_split(pre, word, strlen(word), err);
}

static bool read_component(void *context, const json_t *component, const char *type, nb_error *err)
{
    if (strcmp(type, "Split") == 0)
        return read_split(context, component, err);
    if (strcmp(type, "Digits") == 0)
        return read_digits(context, component, err);
    if (strcmp(type, "ByteLevel") == 0)
        return read_byte_level(context, component, err);
    if (strcmp(type, "Metaspace") == 0)
        return read_metaspace(context, component, err);
    return nb_fail_unsupported(err, "the pre-tokenizer %.40s", type);
}

bool nb_pre_tokenizer_read(nb_pre_tokenizer *pre_tokenizer, const json_t *component, nb_error *err)
{
    return nb_component_each(component, "pretokenizers", read_component, pre_tokenizer, err);
}

void nb_pre_tokenizer_free(nb_pre_tokenizer *pre_tokenizer)
{
    for (size_t i = 0; i < pre_tokenizer->stage_count; i++)
        nb_pattern_free(pre_tokenizer->stages[i].pattern);
    pre_tokenizer->stage_count = 0;
}

static void spell_bytes(nb_rewrite *out, nb_piece piece)
{
    char *text = nb_buffer_extend(&out->text, 2 * piece.size);
    uint8_t *marks = nb_buffer_extend(&out->marks, 2 * piece.size);
    size_t size = 0;
    for (size_t i = 0; i < piece.size; i++) {
        int32_t code_point = nb_byte_level_character((uint8_t)piece.text[i]);
        marks[size] = marks[size + 1] = piece.marks[i];
        if (code_point < 0x80) {
            text[size++] = (char)code_point;
        } else {
            text[size++] = (char)(0xc0 | code_point >> 6);
            text[size++] = (char)(0x80 | (code_point & 0x3f));
        }
    }
    nb_buffer_truncate(&out->text, size);
    nb_buffer_truncate(&out->marks, size);
}

static bool needs_lead(const nb_stage *stage, nb_piece piece)
{
    return (stage->kind == NB_STAGE_LEAD || piece.is_first) &&
           nb_utf8_code_point(piece.text) != nb_utf8_code_point(stage->space.bytes);
}

/* Runs any stage but a split. */
static nb_piece respell(const nb_stage *stage, nb_rewrite *out, nb_piece piece)
{
    nb_rewrite_clear(out);
    if (stage->kind == NB_STAGE_BYTES) {
        spell_bytes(out, piece);
    } else if (stage->kind == NB_STAGE_SPACES) {
        nb_rewrite_replacing(out, piece, plain_space, stage->space);
    } else if (needs_lead(stage, piece)) {
        nb_rewrite_put(out, stage->space, piece.marks[0]);
        nb_rewrite_copy(out, piece);
    } else {
        return piece;
    }
    return nb_rewrite_result(out, piece);
}

/* Whether two neighbouring stretches, each a delimiter or not, stay in one piece. */
static bool stay_together(nb_split_behavior behavior, bool left, bool right)
{
    return (behavior == NB_SPLIT_MERGED_WITH_PREVIOUS && !left && right) ||
           (behavior == NB_SPLIT_MERGED_WITH_NEXT && left && !right) ||
           (behavior == NB_SPLIT_CONTIGUOUS && left == right);
}

/* Takes a piece through the stages from `index` on. */
static bool run_stages(const nb_pre_tokenizer *pre, nb_pre_tokenizer_run *run, size_t index,
                       nb_piece piece, nb_error *err)
{
    if (piece.size == 0)
        return true;
    for (; index < pre->stage_count && pre->stages[index].kind != NB_STAGE_SPLIT; index++)
        piece = respell(&pre->stages[index], &run->rewrites[index], piece);
    if (index == pre->stage_count)
        return run->sink(run->sink_context, piece, err);

    /* Each stretch is a match or a gap. Those from `start` to `done` make the next piece. */
    const nb_stage *split = &pre->stages[index];
    nb_match match = {0};
    size_t start = 0;
    bool was_delimiter = false;
    for (size_t done = 0; done < piece.size;) {
        if (done == match.end && !nb_pattern_find(split->pattern, run->matcher, &match, piece.text,
                                                  piece.size, done, err))
            return false;
        bool is_match = done == match.start, is_delimiter = is_match != split->is_inverted;
        if (!stay_together(split->behavior, was_delimiter, is_delimiter)) {
            if (!run_stages(pre, run, index + 1, nb_piece_slice(piece, start, done), err))
                return false;
            start = done;
        }
        done = is_match ? match.end : match.start;
        if (is_delimiter && split->behavior == NB_SPLIT_REMOVED)
            start = done;
        was_delimiter = is_delimiter;
    }
    return run_stages(pre, run, index + 1, nb_piece_slice(piece, start, piece.size), err);
}

bool nb_pre_tokenize(const nb_pre_tokenizer *pre_tokenizer, nb_pre_tokenizer_run *run,
                     nb_piece piece, nb_error *err)
{
    if (!run->matcher)
        run->matcher = nb_matcher_new();
    return run_stages(pre_tokenizer, run, 0, piece, err);
}

void nb_pre_tokenizer_run_free(nb_pre_tokenizer_run *run)
{
    nb_matcher_free(run->matcher);
    for (size_t i = 0; i < NB_COUNT(run->rewrites); i++)
        nb_rewrite_free(&run->rewrites[i]);
}
