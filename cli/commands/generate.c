#include <float.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/commands/local_model.h"
#include "cli/generate/dialogue.h"
#include "cli/generate/scoring.h"
#include "cli/view/json_output.h"
#include "text/files/text_file.h"

typedef enum { ONE_PROMPT, DATA, DIALOGUE } mode;

typedef struct {
    const nb_options *options;
    nb_local_model model;
    nb_chat *chat;
    nb_tokenizer *tokenizer;
    json_t *system; /* or NULL */
    nb_answerer answerer;
} generation;

/* -- Options -- */

static mode mode_of(const nb_options *options)
{
    if (options->prompt)
        return ONE_PROMPT;
    if (options->job.data.count > 0)
        return DATA;
    return isatty(STDIN_FILENO) ? DIALOGUE : ONE_PROMPT;
}

/* A job file has data, columns and a seed for training, so beside one those may have no effect. */
static bool check_options(const nb_options *options, nb_error *err)
{
    const mode m = mode_of(options);
    const bool is_greedy = options->temperature == 0, has_job_file = options->config != NULL;
    const char *const needs_temperature = "needs a --temperature above 0, as 0 always takes the "
                                          "likeliest token";
    const struct {
        const char *name;
        bool is_idle;
        const char *reason;
    } rules[] = {
        {"top-k", is_greedy, needs_temperature},
        {"top-p", is_greedy, needs_temperature},
        {"data", m != DATA && !has_job_file, "cannot go with --prompt; give only one of them"},
        {"columns", m != DATA && !has_job_file, "needs --data"},
        {"skip-bad-rows", m != DATA && !has_job_file, "needs --data"},
        {"system", options->raw,
         "needs the chat template, which --raw leaves out; give only one of them"},
        {"raw", m == DATA,
         "cannot go with --data, as a row's shape decides whether it is a chat; to change that, "
         "use --columns"},
        {"raw", m == DIALOGUE && options->raw, "needs --prompt, as a chat uses the template"},
        {"json", m == DIALOGUE && options->json, "needs --prompt or --data"},
    };
    for (size_t i = 0; i < NB_COUNT(rules); i++)
        if (rules[i].is_idle && nb_option_is_stated(options, rules[i].name))
            return nb_fail(err, "--%s %s", rules[i].name, rules[i].reason);
    for (size_t i = 0; i < options->stops.count; i++) {
        json_t *stop = json_string(options->stops.items[i]);
        bool is_usable = json_string_length(stop) > 0;
        json_decref(stop);
        if (!is_usable)
            return nb_fail(err, "--stop is empty or not UTF-8; give some text");
        if (strstr(options->stops.items[i], "\\n"))
            nb_warn("--stop has a backslash and an n, and no line end; for that, type $'\\n'");
    }
    if (is_greedy && !has_job_file && nb_option_is_stated(options, "seed"))
        nb_log("every --seed gives the same text without a --temperature above 0");
    return true;
}

/* Why a prompt is plain text where the user has not said, or NULL if it is a chat. */
static const char *reason_for_raw(const generation *g)
{
    if (g->options->system || nb_option_is_stated(g->options, "raw"))
        return NULL;
    if (!nb_chat_has_template(g->chat))
        return "the model has no chat template, so it continues the prompt as plain text";
    if (g->model.trained.is_raw && !g->options->job.rows.chat.template_file)
        return "the prompt is continued as plain text, as in training; --raw=false makes it a chat";
    return NULL;
}

/* -- The model -- */

static nb_tokens list_end_tokens(const generation *g)
{
    nb_tokens ends = {0};
    const json_t *trained = g->model.trained.record.end_tokens;
    nb_tokens_push_new(&ends, nb_tokenizer_end_token(g->tokenizer));
    for (int32_t i = 0; i < g->model.config.end_token_count; i++)
        nb_tokens_push_new(&ends, g->model.config.end_tokens[i]);
    for (size_t i = 0; i < json_array_size(trained); i++)
        nb_tokens_push_new(&ends, (int32_t)json_integer_value(json_array_get(trained, i)));
    return ends;
}

/* Does all but the slow packing, so that a bad prompt is refused at once. */
static bool open_model(generation *g, nb_error *err)
{
    const nb_options *o = g->options;
    if (!nb_local_model_open(&g->model, o, err))
        return false;
    if (o->system && !(g->system = json_string(o->system)))
        return nb_fail(err, "--system is not UTF-8; convert it");
    g->chat = nb_chat_new(&g->model.settings.rows.chat, err);
    g->tokenizer = g->chat ? nb_load_tokenizer_for_chat(g->model.source, g->chat, err) : NULL;
    if (!g->tokenizer)
        return false;
    g->answerer = (nb_answerer){
        .backend = g->model.backend,
        .config = &g->model.config,
        .adapter = g->model.adapter,
        .rules = {g->tokenizer, list_end_tokens(g), o->stops, o->max_new_tokens},
        .sampling = {o->max_new_tokens, fmin(o->temperature, FLT_MAX), o->top_k, o->top_p,
                     .seed = o->job.batches.seed},
    };
    return true;
}

static bool pack(generation *g, nb_error *err)
{
    bool ok = nb_local_model_pack(&g->model, g->options, err);
    g->answerer.base = g->model.base;
    return ok;
}

/* -- The three ways to ask -- */

/* Without the last line end, which `echo` or an editor adds. */
static bool read_piped_prompt(nb_buffer *prompt, nb_error *err)
{
    enum { MOST_BYTES = 64 * NB_MAX_MICRO_BATCH_TOKENS };
    if (!nb_read_text_file(prompt, "/dev/stdin", MOST_BYTES, err))
        return false;
    if (prompt->size > 0 && prompt->data[prompt->size - 1] == '\n')
        nb_buffer_truncate(prompt, prompt->size - 1);
    if (prompt->size == 0)
        return nb_fail(err,
                       "there is nothing to answer; give --prompt or --data, pipe a prompt in, "
                       "or run this on a terminal for a chat");
    return strlen(prompt->data) == prompt->size ||
           nb_fail(err, "standard input is no text; for a file of rows, use --data");
}

static bool encode_prompt(generation *g, nb_question *question, const char *prompt, nb_error *err)
{
    const char *reason = reason_for_raw(g);
    if (reason)
        nb_log("%s", reason);
    question->is_chat = !reason && !g->options->raw;
    if (question->is_chat)
        return nb_chat_encode_prompt(g->chat, &question->prompt, &question->end_tokens,
                                     g->options->system, prompt, err);
    return nb_tokenizer_encode_text(g->tokenizer, &question->prompt, prompt, strlen(prompt), err) ||
           nb_fail_at(err, "--prompt");
}

static void print_when_finished(void *rules, nb_reply *reply)
{
    if (reply->state != NB_REPLY_GROWING)
        nb_print_json(nb_reply_json(reply, rules));
}

static bool answer_prompt(generation *g, const char *prompt, nb_error *err)
{
    nb_answerer *a = &g->answerer;
    nb_reply reply = {0};
    bool ok = encode_prompt(g, &reply.question, prompt, err) &&
              (nb_answerer_check(a, &reply.question.prompt, err) || nb_fail_at(err, "--prompt")) &&
              pack(g, err) &&
              (g->options->json ? nb_answerer_run(a, &reply, 1, print_when_finished, &a->rules, err)
                                : nb_answerer_print(a, &reply, err));
    nb_reply_free(&reply);
    return ok;
}

/* The record lacks training's --columns, and without them the same rows can have another shape. */
static void warn_if_unlike_training(const generation *g, const nb_exam *exam)
{
    const nb_trained *trained = &g->model.trained;
    const bool is_for_chats = trained->record.data && strcmp(trained->record.data, "chat") == 0;
    const char *const remedy = "if its training had --columns, give the same here";
    if (trained->is_raw && exam->chat_count > 0 && exam->plain_count == 0)
        nb_warn("the rows are asked as chats, but the finetune is for plain text; %s", remedy);
    if (is_for_chats && exam->plain_count > 0 && exam->chat_count == 0)
        nb_warn("the rows are continued as plain text, but the finetune is for chats; %s", remedy);
}

static bool answer_data(generation *g, nb_error *err)
{
    const nb_list names = g->options->job.data;
    /* A job file's own data is what was trained on, and its score would flatter. */
    for (size_t i = 0; g->options->config && i < names.count; i++)
        nb_log("answering the rows of %s", names.items[i]);
    const nb_asking asking = {g->tokenizer, g->chat, &g->answerer.rules.end_tokens,
                              .system = g->system, .prompts_are_chats = !reason_for_raw(g)};
    nb_exam exam = {0};
    bool ok = nb_exam_read(&exam, names, &g->model.settings.rows, asking, &g->answerer, err);
    if (ok)
        warn_if_unlike_training(g, &exam);
    ok = ok && pack(g, err) && nb_score_exam(&exam, &g->answerer, g->chat, g->options->json, err);
    nb_exam_close(&exam);
    return ok;
}

static bool hold_dialogue(generation *g, nb_error *err)
{
    if (!nb_chat_has_template(g->chat))
        return nb_fail(err, "the model has no chat template, so it cannot chat; give --prompt, "
                            "--data or --chat-template");
    return nb_chat_check(g->chat, &(nb_conversation){0}, err) && pack(g, err) &&
           nb_dialogue_run(&g->answerer, g->chat, g->system, err);
}

bool nb_run_generate(const nb_options *options, nb_error *err)
{
    const mode m = mode_of(options);
    if (!check_options(options, err))
        return false;
    if (m == DIALOGUE)
        nb_dialogue_take_signals();
    nb_buffer piped = {0};
    generation g = {.options = options};
    bool ok = (m != ONE_PROMPT || options->prompt || read_piped_prompt(&piped, err)) &&
              open_model(&g, err);
    if (ok && m == ONE_PROMPT)
        ok = answer_prompt(&g, options->prompt ? options->prompt : piped.data, err);
    else if (ok)
        ok = m == DATA ? answer_data(&g, err) : hold_dialogue(&g, err);
    nb_answerer_close(&g.answerer);
    json_decref(g.system);
    nb_tokenizer_free(g.tokenizer);
    nb_chat_free(g.chat);
    nb_local_model_close(&g.model);
    nb_buffer_free(&piped);
    return ok;
}
