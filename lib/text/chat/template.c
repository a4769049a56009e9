#include "text/chat/template.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "text/chat/answer.h"

#define SYSTEM "Be brief"
#define QUESTION "Which way is north"
#define ANSWER "Follow the needle"
#define REASONING "It points there"
#define SHORT_ID "012345678"

/* As transformers does, gives a message's reasoning under "thinking" too, which gpt-oss reads. That
 * key comes first, and a message's own value for it wins. The caller owns the result. */
static json_t *with_thinking(json_t *message, bool as_part)
{
    json_t *reasoning = json_object_get(message, "reasoning_content");
    if (!reasoning)
        return json_incref(message);
    json_t *given = json_pack("{sO}", "thinking", reasoning);
    json_object_update(given, message);
    if (as_part) {
        json_t *parts = json_pack("[{ss sO}]", "type", "thinking", "thinking", reasoning);
        json_t *content = json_object_get(message, "content");
        if (json_string_length(content) > 0)
            json_array_append_new(parts, json_pack("{ss sO}", "type", "text", "text", content));
        json_object_set_new(given, "content", parts);
    }
    return given;
}

/* Replaces each message that has no content by a copy with an empty one. False if there is none. */
static bool fill_missing_contents(json_t *messages)
{
    bool has_filled = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (json_object_get(json_array_get(messages, i), "content"))
            continue;
        json_t *copy = json_copy(json_array_get(messages, i));
        json_object_set_new(copy, "content", json_string(""));
        json_array_set_new(messages, i, copy);
        has_filled = true;
    }
    return has_filled;
}

static nb_jinja_outcome render_afresh(const nb_renderer *renderer, nb_buffer *text, nb_error *err)
{
    nb_buffer_truncate(text, 0);
    nb_buffer_append_text(text, "");
    return nb_jinja_render(renderer->jinja, renderer->variables, text, NULL, err);
}

bool nb_render(const nb_renderer *renderer, nb_buffer *text, json_t *messages,
               bool add_generation_prompt, nb_error *err)
{
    json_t *given = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++)
        json_array_append_new(
            given, with_thinking(json_array_get(messages, i), renderer->takes_reasoning_as_part));
    json_object_set_new_nocheck(renderer->variables, "messages", given);
    json_object_set_nocheck(renderer->variables, "add_generation_prompt",
                            json_boolean(add_generation_prompt));
    nb_jinja_outcome outcome = render_afresh(renderer, text, err);
    /* Many published templates fail on a tool call without content, which data sets often have. */
    if (outcome != NB_JINJA_RENDERED && fill_missing_contents(given))
        outcome = render_afresh(renderer, text, err);
    if (outcome == NB_JINJA_RENDERED)
        return true;
    return nb_fail(
        err, "the chat template %s: %.700s; change the messages, or give another --chat-template",
        outcome == NB_JINJA_RAISED ? "refuses the messages" : "fails", err->message);
}

json_t *nb_message_new(const char *role, const char *content)
{
    return json_pack("{ss ss}", "role", role, "content", content);
}

bool nb_message_has_role(const json_t *message, const char *role)
{
    const char *own = nb_json_text(message, "role");
    return own && strcmp(own, role) == 0;
}

bool nb_template_knows_role(const nb_template *template, const char *role)
{
    static const char *const usual[] = {"user", "assistant", "system", "tool"};
    for (size_t i = 0; i < NB_COUNT(usual); i++)
        if (strcmp(role, usual[i]) == 0)
            return true;
    return nb_jinja_quotes(template->jinja, role);
}

/* `system` may be NULL. Without an answer, the chat ends in the generation prompt. */
static bool render_exchange(const nb_renderer *renderer, nb_buffer *text, const char *system,
                            const char *question, const char *answer)
{
    json_t *messages = json_array();
    if (system)
        json_array_append_new(messages, nb_message_new("system", system));
    json_array_append_new(messages, nb_message_new("user", question));
    if (answer)
        json_array_append_new(messages, nb_message_new("assistant", answer));
    nb_error ignored;
    bool ok = nb_render(renderer, text, messages, !answer, &ignored);
    json_decref(messages);
    return ok;
}

/* The first or the last added token of the text that is not whitespace, or -1. */
static int32_t find_added_token(const nb_tokenizer *tokenizer, const char *text, bool takes_last)
{
    nb_tokens tokens = {0};
    nb_error ignored;
    int32_t id = -1;
    if (nb_tokenizer_encode(tokenizer, &tokens, text, strlen(text), false, &ignored))
        for (size_t i = 0; (id < 0 || takes_last) && i < tokens.count; i++)
            if (nb_tokenizer_added_text(tokenizer, tokens.ids[i]) &&
                !nb_tokenizer_is_blank(tokenizer, tokens.ids[i]))
                id = tokens.ids[i];
    nb_tokens_free(&tokens);
    return id;
}

/* It need be neither the eos_token (Phi-3) nor special (DeepSeek Coder). */
static int32_t find_end_of_turn(const nb_renderer *renderer, const nb_tokenizer *tokenizer)
{
    nb_buffer text = {0};
    bool rendered = render_exchange(renderer, &text, NULL, QUESTION, ANSWER) ||
                    render_exchange(renderer, &text, SYSTEM, QUESTION, ANSWER);
    const char *answer = rendered ? strstr(text.data, ANSWER) : NULL;
    /* A template that takes neither chat has its say on the real rows. */
    int32_t id = answer ? find_added_token(tokenizer, answer + strlen(ANSWER), false)
                        : nb_tokenizer_end_token(tokenizer);
    nb_buffer_free(&text);
    return id;
}

/* The length of what looks like a special token at the start of the text, or 0. */
static size_t marker_size(const char *text)
{
    if (*text != '<' && *text != '[')
        return 0;
    size_t inside = strcspn(text + 1, "<>[] \t\r\n,'");
    return inside > 0 && text[1 + inside] == (*text == '<' ? '>' : ']') ? inside + 2 : 0;
}

/* Leaves none unless one of them comes after the answer, and so would end it. */
static void find_unknown_markers(nb_template *template, const nb_renderer *renderer,
                                 const nb_tokenizer *tokenizer)
{
    nb_buffer text = {0}, found = {0};
    bool rendered = render_exchange(renderer, &text, SYSTEM, QUESTION, ANSWER) ||
                    render_exchange(renderer, &text, NULL, QUESTION, ANSWER);
    const char *answer = rendered ? strstr(text.data, ANSWER) : NULL;
    bool ends_answer = false;
    nb_buffer_append_text(&found, "");
    for (const char *at = text.data; answer && *at; at++) {
        char *marker = nb_format("%.*s", (int)marker_size(at), at);
        if (*marker && nb_tokenizer_find(tokenizer, marker) < 0) {
            ends_answer |= at > answer;
            if (!strstr(found.data, marker))
                nb_buffer_printf(&found, "%s%s", found.size ? "," : "", marker);
        }
        free(marker);
    }
    if (ends_answer && found.size < sizeof template->unknown_markers)
        memcpy(template->unknown_markers, found.data, found.size);
    nb_buffer_free(&found);
    nb_buffer_free(&text);
}

static int32_t find_start(const nb_renderer *renderer, const nb_tokenizer *tokenizer)
{
    nb_buffer text = {0};
    int32_t id = render_exchange(renderer, &text, NULL, QUESTION, NULL)
                     ? find_added_token(tokenizer, text.data, false)
                     : -1;
    bool starts = nb_tokenizer_is_special(tokenizer, id) &&
                  strstr(text.data, nb_tokenizer_added_text(tokenizer, id)) == text.data;
    nb_buffer_free(&text);
    return starts ? id : -1;
}

static bool folds_system(const nb_renderer *renderer)
{
    nb_buffer apart = {0}, folded = {0};
    bool folds = render_exchange(renderer, &apart, SYSTEM, QUESTION, ANSWER) &&
                 !strstr(apart.data, SYSTEM) &&
                 render_exchange(renderer, &apart, SYSTEM, QUESTION, NULL) &&
                 render_exchange(renderer, &folded, NULL, SYSTEM "\n\n" QUESTION, NULL) &&
                 strcmp(apart.data, folded.data) == 0;
    nb_buffer_free(&apart);
    nb_buffer_free(&folded);
    return folds;
}

/* Consumes the answer. */
static bool render_answer(const nb_renderer *renderer, nb_buffer *text, json_t *answer)
{
    json_t *messages = json_pack("[oo]", nb_message_new("user", QUESTION), answer);
    nb_error ignored;
    bool ok = nb_render(renderer, text, messages, false, &ignored);
    json_decref(messages);
    return ok;
}

static json_t *with_reasoning(json_t *answer)
{
    json_object_set_new(answer, "reasoning_content", json_string(REASONING));
    return answer;
}

/* Leaves the rendering of an answer with reasoning in `text`. */
static bool writes_reasoning(const nb_renderer *renderer, nb_buffer *text)
{
    const char *reasoning =
        render_answer(renderer, text, with_reasoning(nb_message_new("assistant", ANSWER)))
            ? strstr(text->data, REASONING)
            : NULL;
    /* A template that knows no parts may print their list, with its keys. */
    return reasoning && !(renderer->takes_reasoning_as_part && strstr(reasoning, "type"));
}

/* They are what an answer gains by having reasoning. `reasoned` is the rendering of one that has.
 */
static nb_reasoning_tags find_own_tags(const nb_renderer *renderer, const char *reasoned)
{
    nb_reasoning_tags tags = {0};
    nb_buffer bare = {0};
    const char *bare_answer =
        render_exchange(renderer, &bare, NULL, QUESTION, ANSWER) ? strstr(bare.data, ANSWER) : NULL;
    size_t head_size = bare_answer ? (size_t)(bare_answer - bare.data) : 0;
    bool has_same_head = bare_answer && strncmp(reasoned, bare.data, head_size) == 0;
    nb_buffer_free(&bare);
    const char *reasoning = has_same_head ? strstr(reasoned + head_size, REASONING) : NULL;
    const char *answer = reasoning ? strstr(reasoning, ANSWER) : NULL;
    if (!answer)
        return tags;
    const char *opening = reasoned + head_size, *closing = reasoning + strlen(REASONING);
    nb_slice opens = {opening, (size_t)(reasoning - opening)},
             closes = {closing, (size_t)(answer - closing)};
    if (opens.size < sizeof tags.opens && closes.size < sizeof tags.closes &&
        !nb_slice_has(closes, NB_REASONING_CLOSES)) {
        memcpy(tags.opens, opens.text, opens.size);
        memcpy(tags.closes, closes.text, closes.size);
    }
    return tags;
}

static json_t *sample_call(const char *id)
{
    return json_pack("{ss ss s[{ss ss s{ss s{ss}}}]}", "role", "assistant", "content", "",
                     "tool_calls", "id", id, "type", "function", "function", "name", "compass",
                     "arguments", "task", ANSWER);
}

static bool takes_call(const nb_renderer *renderer, const char *id)
{
    nb_buffer text = {0};
    bool ok = render_answer(renderer, &text, sample_call(id));
    nb_buffer_free(&text);
    return ok;
}

static bool hides_reasoning_of_calls(const nb_renderer *renderer)
{
    json_t *messages =
        json_pack("[o o {ss ss ss} o]", nb_message_new("user", QUESTION),
                  with_reasoning(sample_call(SHORT_ID)), "role", "tool", "content", "North",
                  "tool_call_id", SHORT_ID, nb_message_new("assistant", ANSWER));
    nb_buffer text = {0};
    nb_error ignored;
    bool hides =
        nb_render(renderer, &text, messages, false, &ignored) && !strstr(text.data, REASONING);
    nb_buffer_free(&text);
    json_decref(messages);
    return hides;
}

static bool doubles_think_tags(const nb_renderer *renderer)
{
    nb_buffer text = {0};
    const char *content = NB_REASONING_OPENS REASONING NB_REASONING_CLOSES ANSWER;
    const char *rest = render_exchange(renderer, &text, NULL, QUESTION, content)
                           ? strstr(text.data, QUESTION)
                           : NULL;
    bool doubles = rest && nb_slice_count(nb_slice_of_text(rest), NB_REASONING_CLOSES) > 1;
    nb_buffer_free(&text);
    return doubles;
}

static void probe_reasoning(nb_template *template, nb_renderer renderer)
{
    nb_buffer text = {0};
    renderer.takes_reasoning_as_part = !writes_reasoning(&renderer, &text);
    template->writes_reasoning = writes_reasoning(&renderer, &text);
    if (template->writes_reasoning) {
        template->takes_reasoning_as_part = renderer.takes_reasoning_as_part;
        template->hides_reasoning_of_calls = hides_reasoning_of_calls(&renderer);
        template->doubles_think_tags = doubles_think_tags(&renderer);
        template->own_tags = find_own_tags(&renderer, text.data);
    }
    nb_buffer_free(&text);
}

/* gpt-oss ends a call in <|call|>, and Llama 3.1 in <|eom_id|> if it has built-in tools. */
int32_t nb_template_find_end_of_call(const nb_template *template, const nb_renderer *renderer,
                                     const nb_tokenizer *tokenizer)
{
    nb_buffer text = {0};
    const char *rest =
        render_answer(renderer, &text, sample_call(SHORT_ID)) ? strstr(text.data, ANSWER) : NULL;
    bool has_own = rest && template->end_of_turn && !strstr(rest, template->end_of_turn);
    int32_t id = has_own ? find_added_token(tokenizer, rest, true) : -1;
    nb_buffer_free(&text);
    return id >= 0 ? id : template->end_of_turn_id;
}

static json_t *sample_tools(void)
{
    return json_pack("[{ss s{ss ss s{ss s{} s[]}}}]", "type", "function", "function", "name",
                     "compass", "description", "Finds north", "parameters", "type", "object",
                     "properties", "required");
}

void nb_template_probe(nb_template *template, json_t *variables, const nb_tokenizer *tokenizer,
                       bool with_tools)
{
    nb_renderer renderer = {.jinja = template->jinja, .variables = json_copy(variables)};
    nb_buffer text = {0};
    /* Hermes' template for tools takes no chat without them, even where it is the only one. */
    bool takes_bare_chat = render_exchange(&renderer, &text, NULL, QUESTION, ANSWER);
    nb_buffer_free(&text);
    if (with_tools || !takes_bare_chat)
        json_object_set_new(renderer.variables, "tools", sample_tools());
    template->end_of_turn_id = find_end_of_turn(&renderer, tokenizer);
    template->end_of_turn = nb_tokenizer_added_text(tokenizer, template->end_of_turn_id);
    if (!template->end_of_turn)
        find_unknown_markers(template, &renderer, tokenizer);
    template->end_of_call_id = nb_template_find_end_of_call(template, &renderer, tokenizer);
    template->start_id = find_start(&renderer, tokenizer);
    probe_reasoning(template, renderer);
    template->folds_system = folds_system(&renderer);
    template->needs_short_ids =
        !takes_call(&renderer, "call_0123456789") && takes_call(&renderer, SHORT_ID);
    json_decref(renderer.variables);
}
