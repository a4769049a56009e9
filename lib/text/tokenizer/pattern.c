#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/component.h"

/* A search may backtrack this often. Real patterns pass over a run of spaces a few times. */
enum { BASE_BACKTRACKS = 1 << 20, BACKTRACKS_PER_BYTE = 16 };

struct nb_pattern {
    pcre2_code *code;
    bool has_jit; /* not where the system forbids making code */
};

struct nb_matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
};

typedef struct {
    char text[128];
} pcre2_reason;

static pcre2_reason reason_for(int code)
{
    pcre2_reason reason = {0};
    pcre2_get_error_message(code, (PCRE2_UCHAR *)reason.text, sizeof reason.text);
    return reason;
}

/* Whether the escape that `at` starts means the same to both engines. Of the properties, only the
 * general categories do, and those have names of one or two letters. */
static bool is_portable_escape(const char *at)
{
    if (at[1] == 'p' || at[1] == 'P')
        return at[2] == '{' && strcspn(at + 3, "}") <= 2;
    return at[1] && (!isalnum((unsigned char)at[1]) || strchr("dDfnrtx", at[1]));
}

static bool translate_escape(nb_buffer *out, const char *at, nb_error *err)
{
    /* PCRE2's own \s also matches U+180E. */
    if (at[1] == 's' || at[1] == 'S')
        nb_buffer_append_text(out, at[1] == 's' ? "\\p{White_Space}" : "\\P{White_Space}");
    else if (is_portable_escape(at))
        nb_buffer_append(out, at, 2);
    else
        return nb_fail_unsupported(err, "the escape at \"%.12s\" in a Split pattern", at);
    return true;
}

/* `expression` ends in a NUL. */
static bool translate(nb_buffer *out, const char *expression, size_t size_bytes, nb_error *err)
{
    bool in_class = false;
    for (const char *at = expression; at < expression + size_bytes; at++) {
        if (*at == '\\') {
            if (!translate_escape(out, at++, err))
                return false;
            continue;
        }
        if (in_class && (*at == '[' || strncmp(at, "&&", 2) == 0))
            return nb_fail_unsupported(err, "a class within a class in a Split pattern");
        in_class = *at == '[' || (in_class && *at != ']');
        nb_buffer_append(out, at, 1);
    }
    return true;
}

static pcre2_code *compile(const nb_buffer *expression, nb_error *err)
{
    int problem;
    size_t offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)expression->data, expression->size,
                      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &problem, &offset, NULL);
    if (!code) {
        nb_fail_unsupported(err, "the Split pattern (%s)", reason_for(problem).text);
        return NULL;
    }
    uint32_t matches_empty = 0;
    pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty) {
        nb_fail_unsupported(err, "a Split pattern that matches an empty text");
        pcre2_code_free(code);
        return NULL;
    }
    return code;
}

nb_pattern *nb_pattern_new(const char *expression, size_t size_bytes, nb_error *err)
{
    nb_buffer translated = {0};
    nb_buffer_append_text(&translated, "");
    pcre2_code *code =
        translate(&translated, expression, size_bytes, err) ? compile(&translated, err) : NULL;
    nb_buffer_free(&translated);
    if (!code)
        return NULL;
    nb_pattern *pattern = nb_alloc(1, sizeof *pattern);
    pattern->code = code;
    size_t jit_bytes = 0;
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    pcre2_pattern_info(code, PCRE2_INFO_JITSIZE, &jit_bytes);
    pattern->has_jit = jit_bytes > 0;
    return pattern;
}

void nb_pattern_free(nb_pattern *pattern)
{
    if (pattern)
        pcre2_code_free(pattern->code);
    free(pattern);
}

nb_matcher *nb_matcher_new(void)
{
    nb_matcher *matcher = nb_alloc(1, sizeof *matcher);
    matcher->data = pcre2_match_data_create(1, NULL);
    matcher->context = pcre2_match_context_create(NULL);
    NB_ASSERT(matcher->data && matcher->context);
    return matcher;
}

void nb_matcher_free(nb_matcher *matcher)
{
    if (!matcher)
        return;
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    free(matcher);
}

static int search(const nb_pattern *pattern, nb_matcher *matcher, PCRE2_SPTR text,
                  size_t size_bytes, size_t from)
{
    /* Checking the UTF-8 again at each match would take quadratic time. */
    const uint32_t options = PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY;
    size_t backtracks = BASE_BACKTRACKS + BACKTRACKS_PER_BYTE * size_bytes;
    pcre2_set_match_limit(matcher->context, (uint32_t)NB_MIN(backtracks, UINT32_MAX));
    if (pattern->has_jit) {
        int result = pcre2_jit_match(pattern->code, text, size_bytes, from, options, matcher->data,
                                     matcher->context);
        if (result != PCRE2_ERROR_JIT_STACKLIMIT)
            return result;
    }
    return pcre2_match(pattern->code, text, size_bytes, from, options | PCRE2_NO_JIT, matcher->data,
                       matcher->context);
}

bool nb_pattern_find(const nb_pattern *pattern, nb_matcher *matcher, nb_match *match,
                     const char *text, size_t size_bytes, size_t from, nb_error *err)
{
    int result = search(pattern, matcher, (PCRE2_SPTR)text, size_bytes, from);
    if (result == PCRE2_ERROR_NOMATCH) {
        *match = (nb_match){size_bytes, size_bytes};
        return true;
    }
    if (result < 0)
        return nb_fail(err, "the tokenizer's pattern gave up on this text (%s); shorten the text",
                       reason_for(result).text);
    const size_t *offsets = pcre2_get_ovector_pointer(matcher->data);
    *match = (nb_match){offsets[0], offsets[1]};
    return true;
}
