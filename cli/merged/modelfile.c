#include "cli/merged/modelfile.h"

#include <string.h>

#include "model/gguf/gguf.h"
#include "text/chat/answer.h"
#include "text/tokenizer/utf8.h"

/* Ollama's default on a small machine. It drops what does not fit, without a word. */
enum { LEAST_DEFAULT_CONTEXT = 4096 };

/* The bytes that Jinja's trim takes, as far as ASCII goes. */
#define BLANKS "9 10 11 12 13 28 29 30 31 32"

/* Every line is an action that swallows the whitespace before it, so only these texts are written.
 * They are spelt in ASCII, since a Modelfile loses the characters that do not print. */
static void add_text(nb_buffer *out, int depth, const char *text)
{
    if (*text == '\0')
        return;
    nb_buffer_printf(out, "%*s{{- \"", 2 * depth, "");
    for (; *text; text += nb_utf8_size(*text)) {
        unsigned code_point = (unsigned)nb_utf8_code_point(text);
        if (*text == '\n')
            nb_buffer_append_text(out, "\\n");
        else if (*text == '"' || *text == '\\')
            nb_buffer_printf(out, "\\%c", *text);
        else if (code_point >= ' ' && code_point <= '~')
            nb_buffer_append(out, text, 1);
        else
            nb_buffer_printf(out, code_point > 0xffff ? "\\U%08x" : "\\u%04x", code_point);
    }
    nb_buffer_append_text(out, "\" }}\n");
}

static void add_action(nb_buffer *out, int depth, const char *action)
{
    nb_buffer_printf(out, "%*s{{- %s }}\n", 2 * depth, "", action);
}

/* Go's templates cannot raise an error, but a call of a missing template fails with its name. */
static void add_refusal(nb_buffer *out, int depth, const char *reason)
{
    nb_buffer_printf(out, "%*s{{- template \"%s\" . }}\n", 2 * depth, "", reason);
}

static void add_skipping(nb_buffer *out, int depth, const char *bytes)
{
    nb_buffer_printf(out,
                     "%*s{{- range len $text }}{{ if eq (index $text 0) %s }}"
                     "{{ $text = slice $text 1 }}{{ else }}{{ break }}{{ end }}{{ end }}\n",
                     2 * depth, "", bytes);
}

/* Returns whether it has opened an `if`. */
static bool add_test_of_role(nb_buffer *out, nb_trimmed_roles roles)
{
    if (!roles.system && !roles.user && !roles.assistant)
        return false;
    nb_buffer_printf(out, "  {{- if eq .Role%s%s%s }}\n", roles.system ? " \"system\"" : "",
                     roles.user ? " \"user\"" : "", roles.assistant ? " \"assistant\"" : "");
    return true;
}

/* Ollama's templates have neither a function that trims nor subtraction. */
static void add_trimming(nb_buffer *out, const nb_chat_pattern *p)
{
    if (add_test_of_role(out, p->trims_start)) {
        add_skipping(out, 2, BLANKS);
        add_action(out, 1, "end");
    }
    if (add_test_of_role(out, p->trims_end)) {
        nb_buffer_append_text(out, "    {{- range len $text }}{{ $end := len (slice $text 1) }}"
                                   "{{ if eq (index $text $end) " BLANKS " }}"
                                   "{{ $text = slice $text 0 $end }}{{ else }}{{ break }}{{ end }}"
                                   "{{ end }}\n");
        add_action(out, 1, "end");
    }
}

static const char *without_start(const char *text, const char *start_token)
{
    size_t size_bytes = strlen(start_token);
    return strncmp(text, start_token, size_bytes) == 0 ? text + size_bytes : text;
}

/* A chat that Ollama has shortened may start with an answer. That then follows an empty question.
 */
static void add_lead(nb_buffer *out, const nb_chat_pattern *p, const char *start_token)
{
    if (p->system_place != NB_SYSTEM_REFUSED) {
        bool is_first = p->system_place == NB_SYSTEM_FIRST;
        add_action(out, 1,
                   is_first ? "if and $has_system $is_first"
                            : "if and $has_system $is_last (eq .Role \"user\")");
        if (!is_first)
            add_action(out, 2, "if $is_first");
        add_text(out, 2 + !is_first, without_start(p->before_system, start_token));
        if (!is_first) {
            add_action(out, 2, "else");
            add_text(out, 3, p->before_late_system);
            add_action(out, 2, "end");
        }
        add_action(out, 2, "$system");
        add_text(out, 2, p->after_system);
    }
    add_action(out, 1, p->system_place == NB_SYSTEM_REFUSED ? "if $is_first" : "else if $is_first");
    add_text(out, 2, without_start(p->opening, start_token));
    add_action(out, 1, "else if eq .Role \"user\"");
    add_text(out, 2, p->before_question);
    add_action(out, 1, "end");
    add_action(out, 1, "$is_first = false");
}

static void add_earlier_answer(nb_buffer *out, const nb_chat_pattern *p)
{
    if (p->skips_line_ends && !p->trims_start.assistant)
        add_skipping(out, 2, "10");
    if (!p->drops_reasoning && strcmp(p->before_reasoning, p->before_answer) == 0) {
        add_text(out, 2, p->before_answer);
        add_action(out, 2, "$text");
        return;
    }
    const size_t tag_bytes = strlen(NB_REASONING_CLOSES);
    add_action(out, 2, "$rest := $text");
    nb_buffer_printf(out,
                     "    {{- range $at := len $text }}{{ $from := slice $text $at }}"
                     "{{ if eq (printf \"%%.%zus\" $from) \"" NB_REASONING_CLOSES "\" }}"
                     "{{ $rest = slice $from %zu }}{{ end }}{{ end }}\n",
                     tag_bytes, tag_bytes);
    add_action(out, 2, "if eq $rest $text");
    add_text(out, 3, p->before_answer);
    add_action(out, 2, "else");
    add_text(out, 3, p->drops_reasoning ? p->before_answer : p->before_reasoning);
    if (p->drops_reasoning)
        add_action(out, 3, "$text = $rest");
    if (p->drops_line_ends)
        add_skipping(out, 3, "10");
    add_action(out, 2, "end");
    add_action(out, 2, "$text");
}

/* Ollama offers tools only if the template reads them. This one does not, since Ollama's JSON would
 * not be the bytes that training saw. */
static void add_template(nb_buffer *out, const nb_chat_pattern *p, const char *start_token)
{
    nb_buffer_append_text(out, "TEMPLATE \"\"\"\n");
    add_action(out, 0, "$is_first := true }}{{ $has_system := false }}{{ $system := \"\"");
    add_action(out, 0, "range $i, $_ := .Messages");
    add_action(out, 1, "$text := .Content }}{{ $is_last := eq (len (slice $.Messages $i)) 1");
    add_trimming(out, p);

    add_action(out, 1, "if and (eq .Role \"system\") (eq $i 0)");
    if (p->system_place == NB_SYSTEM_REFUSED)
        add_refusal(out, 2, "this model takes no system message");
    else
        add_action(out, 2, "$has_system = true }}{{ $system = $text }}{{ continue");
    add_action(out, 1, "else if not (eq .Role \"user\" \"assistant\")");
    add_refusal(out, 2, "only questions and answers may follow the system message");
    add_action(out, 1, "end");
    add_lead(out, p, start_token);

    add_action(out, 1, "if eq .Role \"user\"");
    add_action(out, 2, "$text");
    add_action(out, 2, "if $is_last");
    add_text(out, 3, p->asking);
    add_action(out, 2, "end");
    add_action(out, 1, "else if $is_last"); /* the start of an answer, to be continued */
    add_text(out, 2, p->asking);
    add_action(out, 2, ".Content");
    add_action(out, 1, "else");
    add_earlier_answer(out, p);
    add_action(out, 1, "end");
    nb_buffer_append_text(out, "{{- end }}\"\"\"\n");
}

void nb_modelfile_format(nb_buffer *out, const nb_modelfile *modelfile)
{
    nb_buffer_append_text(out, "FROM ./" NB_GGUF_FILE "\n\n");
    if (modelfile->pattern)
        add_template(out, modelfile->pattern, modelfile->start_token);
    else
        nb_buffer_append_text(out, "TEMPLATE {{ .Prompt }}\n");

    nb_buffer_append_text(out, "\n");
    /* A Modelfile has no escapes. The model's file has every end token, by its id. */
    for (size_t i = 0; i < modelfile->end_tokens.count; i++)
        if (!strpbrk(modelfile->end_tokens.items[i], "\"\r\n"))
            nb_buffer_printf(out, "PARAMETER stop \"%s\"\n", modelfile->end_tokens.items[i]);
    if (modelfile->trained_length > LEAST_DEFAULT_CONTEXT)
        nb_buffer_printf(out, "PARAMETER num_ctx %d\n", modelfile->trained_length);
    nb_buffer_append_text(out,
                          "\n# As in `nibble generate`: the likeliest token, and no penalty or "
                          "cut-off at another temperature.\n"
                          "PARAMETER temperature 0\n"
                          "PARAMETER repeat_penalty 1\n"
                          "PARAMETER top_k 0\n"
                          "PARAMETER top_p 1\n");
}
