#include <string.h>

#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/commands/local_model.h"
#include "engine/sampling/generator.h"
#include "job/examples.h"

typedef struct {
    nb_tokenizer *tokenizer;
    nb_tokens tokens;
    bool is_chat;
    nb_tokens end_tokens; /* the template's */
} encoded_prompt;

/* Prints the continuation as it grows. */
typedef struct {
    const encoded_prompt *prompt;
    const nb_local_model *model;
    bool has_ended;
    nb_tokens tokens;
    size_t printed_bytes;
} printer;

/* Everything is decoded again, since a character may span tokens. One that is still incomplete
 * decodes to U+FFFD, and waits for the next token. */
static void print_new_text(printer *p, bool at_end)
{
    static const char replacement[] = "\xef\xbf\xbd";
    const size_t mark_bytes = sizeof replacement - 1;
    nb_buffer text = {0};
    /* Within an answer, special tokens are all that sets reasoning and calls apart. */
    nb_tokenizer_decode(p->prompt->tokenizer, &text, p->tokens.ids, p->tokens.count,
                        !p->prompt->is_chat);
    size_t end = text.size;
    while (!at_end && end >= mark_bytes &&
           memcmp(text.data + end - mark_bytes, replacement, mark_bytes) == 0)
        end -= mark_bytes;
    /* A broken byte can change how those before it decode: never resume inside a character. */
    while (p->printed_bytes < end && (text.data[p->printed_bytes] & 0xc0) == 0x80)
        p->printed_bytes++;
    if (end > p->printed_bytes) {
        fwrite(text.data + p->printed_bytes, 1, end - p->printed_bytes, stdout);
        fflush(stdout);
        p->printed_bytes = end;
    }
    nb_buffer_free(&text);
}

static bool take_token(void *context, int32_t token)
{
    printer *p = context;
    if (!nb_packed_model_check(p->model->base, &(nb_error){0}))
        return false;
    const nb_model_config *config = &p->model->config;
    const nb_tokens *ends = &p->prompt->end_tokens;
    p->has_ended = nb_count_token(ends->ids, ends->count, token) > 0 ||
                   token == nb_tokenizer_end_token(p->prompt->tokenizer) ||
                   nb_id_list_has(p->model->trained.record.end_tokens, token);
    for (int32_t i = 0; i < config->end_token_count; i++)
        p->has_ended |= token == config->end_tokens[i];
    if (p->has_ended)
        return false;
    nb_tokens_push(&p->tokens, token);
    print_new_text(p, false);
    return true;
}

static bool asks_raw(const nb_chat *chat, const nb_trained *trained, const nb_options *options)
{
    if (nb_option_is_stated(options, "raw") || options->system)
        return options->raw;
    if (!nb_chat_has_template(chat)) {
        nb_log("the model has no chat template, so it continues the prompt as plain text");
        return true;
    }
    if (!trained->is_raw || options->job.rows.chat.template_file)
        return false;
    nb_log("the prompt is continued as plain text, as in training; --raw=false makes it a chat");
    return true;
}

static bool encode(encoded_prompt *prompt, const nb_chat *chat, const nb_trained *trained,
                   const nb_options *options, nb_error *err)
{
    prompt->is_chat = !asks_raw(chat, trained, options);
    if (prompt->is_chat)
        return nb_chat_encode_prompt(chat, &prompt->tokens, &prompt->end_tokens, options->system,
                                     options->prompt, err);
    return nb_tokenizer_encode_text(prompt->tokenizer, &prompt->tokens, options->prompt,
                                    strlen(options->prompt), err) ||
           nb_fail_at(err, "--prompt");
}

static bool check_tokens(const nb_tokens *prompt, int32_t vocab_size, nb_error *err)
{
    if (prompt->count < 1 || prompt->count > NB_MAX_MICRO_BATCH_TOKENS)
        return nb_fail(err, "--prompt gives %zu tokens; it needs 1 to %d", prompt->count,
                       NB_MAX_MICRO_BATCH_TOKENS);
    for (size_t i = 0; i < prompt->count; i++)
        if (prompt->ids[i] >= vocab_size)
            return nb_fail(err,
                           "--prompt has the token %d, but the model has only %d; use the "
                           "model's own tokenizer",
                           prompt->ids[i], vocab_size);
    return true;
}

/* The caller frees the prompt's tokenizer and tokens even on failure. */
static bool prepare_prompt(encoded_prompt *prompt, const nb_local_model *model,
                           const nb_options *options, nb_error *err)
{
    nb_chat *chat = nb_chat_new(&model->settings.rows.chat, err);
    prompt->tokenizer = chat ? nb_load_tokenizer_for_chat(model->source, chat, err) : NULL;
    bool ok =
        prompt->tokenizer && encode(prompt, chat, &model->trained, options, err) &&
        check_tokens(&prompt->tokens,
                     NB_MAX(model->config.vocab_size, model->settings.rows.grown_vocab_size), err);
    nb_chat_free(chat);
    return ok;
}

static bool continue_prompt(const nb_local_model *model, const encoded_prompt *prompt,
                            const nb_options *options, nb_error *err)
{
    nb_generation generation = {
        .config = &model->config,
        .shards = model->base->shards,
        .adapter = model->adapter,
        .prompt = prompt->tokens.ids,
        .prompt_length = (int32_t)prompt->tokens.count,
        .max_new_tokens = options->max_new_tokens,
        .temperature = options->temperature,
        .seed = options->job.batches.seed,
    };
    printer p = {.prompt = prompt, .model = model};
    bool ok = nb_generate(&model->backend, &generation, take_token, &p, err);
    ok = nb_packed_model_check(model->base, err) && ok;
    print_new_text(&p, true);
    if (ok || p.printed_bytes > 0)
        putchar('\n');
    fflush(stdout);
    if (ok && !p.has_ended)
        nb_log("the text is cut short: it reached --max-new-tokens %d before an end token",
               options->max_new_tokens);
    nb_tokens_free(&p.tokens);
    return ok;
}

bool nb_run_generate(const nb_options *options, nb_error *err)
{
    if (options->raw && options->system)
        return nb_fail(err, "--system needs the chat template, which --raw leaves out; give only "
                            "one of them");
    nb_local_model model;
    encoded_prompt prompt = {0};
    bool ok = nb_local_model_open(&model, options, err) &&
              prepare_prompt(&prompt, &model, options, err) &&
              nb_local_model_pack(&model, options, err) &&
              continue_prompt(&model, &prompt, options, err);
    nb_tokens_free(&prompt.tokens);
    nb_tokens_free(&prompt.end_tokens);
    nb_tokenizer_free(prompt.tokenizer);
    nb_local_model_close(&model);
    return ok;
}
