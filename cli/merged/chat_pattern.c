#include "cli/merged/chat_pattern.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/answer.h"

/* No template holds these texts, and a change of case or a quotation would show on them. */
#define SYSTEM "Be \"brief\", xq"
#define FIRST "Which \"way\", xq"
#define ANSWER "Go \"north\", xq"
#define LAST "How \"far\", xq"
#define THOUGHT NB_REASONING_OPENS "\nIt is cold, xq\n" NB_REASONING_CLOSES
#define PADDED(text) "\t" text "\t"

/* The user and the assistant take turns. NULL if the template refuses; else the caller frees it. */
static char *render(const nb_renderer *renderer, const char *system, nb_list turns)
{
    json_t *messages = json_array();
    if (system)
        json_array_append_new(messages, nb_message_new("system", system));
    for (size_t i = 0; i < turns.count; i++)
        json_array_append_new(messages,
                              nb_message_new(i % 2 ? "assistant" : "user", turns.items[i]));
    nb_buffer text = {0};
    nb_error ignored;
    if (!nb_render(renderer, &text, messages, true, &ignored))
        nb_buffer_free(&text);
    json_decref(messages);
    return text.data;
}

/* A copy of what lies between the two, where NULL stands for an end of the text; or NULL. */
static char *between(const char *text, const char *left, const char *right)
{
    const char *start = text && left ? strstr(text, left) : text;
    if (!start)
        return NULL;
    start += left ? strlen(left) : 0;
    const char *end = right ? strstr(start, right) : start + strlen(start);
    return end ? nb_format("%.*s", (int)(end - start), start) : NULL;
}

static bool has(const char *text, const char *part)
{
    return text && strstr(text, part);
}

static bool find_turns(nb_chat_pattern *p, const nb_renderer *renderer)
{
    char *text = render(renderer, NULL, NB_LIST(FIRST, ANSWER, LAST));
    p->opening = between(text, NULL, FIRST);
    p->before_answer = between(text, FIRST, ANSWER);
    p->before_question = between(text, ANSWER, LAST);
    p->asking = between(text, LAST, NULL);
    free(text);

    text = render(renderer, NULL, NB_LIST(FIRST, "\n\n\n" PADDED(ANSWER), PADDED(LAST)));
    p->skips_line_ends = !has(text, "\n\n\n\t" ANSWER);
    p->trims_start.assistant = !has(text, "\t" ANSWER);
    p->trims_end.assistant = !has(text, ANSWER "\t");
    p->trims_start.user = !has(text, "\t" LAST);
    p->trims_end.user = !has(text, LAST "\t");
    free(text);
    return p->opening && p->before_answer && p->before_question && p->asking;
}

static bool find_system(nb_chat_pattern *p, const nb_renderer *renderer)
{
    char *single = render(renderer, SYSTEM, NB_LIST(FIRST));
    char *padded = render(renderer, PADDED(SYSTEM), NB_LIST(FIRST));
    char *longer = render(renderer, SYSTEM, NB_LIST(FIRST, ANSWER, LAST));
    p->before_system = between(single, NULL, SYSTEM);
    p->after_system = between(single, SYSTEM, FIRST);
    p->before_late_system = between(longer, ANSWER, SYSTEM);
    p->trims_start.system = !has(padded, "\t" SYSTEM);
    p->trims_end.system = !has(padded, SYSTEM "\t");
    if (p->before_system)
        p->system_place = p->before_late_system ? NB_SYSTEM_LAST : NB_SYSTEM_FIRST;
    free(longer);
    free(padded);
    free(single);
    return !p->before_system || p->after_system;
}

static bool find_reasoning(nb_chat_pattern *p, const nb_renderer *renderer)
{
    char *text = render(renderer, NULL, NB_LIST(FIRST, THOUGHT "\n\n" ANSWER, LAST));
    char *before = between(text, FIRST, ANSWER), *kept = nb_format("%s\n\n", p->before_answer);
    p->before_reasoning = between(text, FIRST, THOUGHT "\n\n" ANSWER);
    p->drops_line_ends = before && strcmp(before, p->before_answer) == 0;
    p->drops_reasoning = p->drops_line_ends || (before && strcmp(before, kept) == 0);
    free(kept);
    free(before);
    free(text);
    return p->drops_reasoning || p->before_reasoning;
}

static bool predicts(const nb_chat_pattern *p, const nb_renderer *renderer, const char *system,
                     nb_list turns)
{
    const size_t carrier = p->system_place == NB_SYSTEM_LAST ? turns.count - 1 : 0;
    nb_buffer expected = {0};
    for (size_t i = 0; i < turns.count; i++) {
        if (system && i == carrier)
            nb_buffer_printf(&expected, "%s%s%s", i == 0 ? p->before_system : p->before_late_system,
                             system, p->after_system);
        else
            nb_buffer_append_text(&expected, i == 0  ? p->opening
                                             : i % 2 ? p->before_answer
                                                     : p->before_question);
        nb_buffer_append_text(&expected, turns.items[i]);
    }
    nb_buffer_append_text(&expected, p->asking);
    char *text = render(renderer, system, turns);
    bool is_right = text && strcmp(text, expected.data) == 0;
    free(text);
    nb_buffer_free(&expected);
    return is_right;
}

bool nb_chat_pattern_find(nb_chat_pattern *pattern, const nb_renderer *renderer)
{
    *pattern = (nb_chat_pattern){0};
    bool ok = find_turns(pattern, renderer) && find_system(pattern, renderer) &&
              find_reasoning(pattern, renderer);
    const char *turns[] = {"One?", "Two.\n\nThree.", "<Four> & 5?", "{\"six\": 6}", "Sieben\u00e9?",
                           "8",    "Nine?"};
    for (size_t count = 1; ok && count <= NB_COUNT(turns); count += 2)
        ok = predicts(pattern, renderer, NULL, (nb_list){turns, count}) &&
             (pattern->system_place == NB_SYSTEM_REFUSED ||
              predicts(pattern, renderer, "Zero.", (nb_list){turns, count}));
    return ok;
}

void nb_chat_pattern_free(nb_chat_pattern *pattern)
{
    free(pattern->opening);
    free(pattern->before_answer);
    free(pattern->before_question);
    free(pattern->asking);
    free(pattern->before_system);
    free(pattern->before_late_system);
    free(pattern->after_system);
    free(pattern->before_reasoning);
}
