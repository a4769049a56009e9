#include "cli/merged/gguf_text.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/merged/gguf_tokenizer.h"
#include "cli/merged/modelfile.h"
#include "cli/merged/text_files.h"
#include "model/export/chat_templates.h"
#include "model/export/companions.h"
#include "text/chat/sources.h"

#define TEMPLATE_KEY "tokenizer.chat_template"

/* The merged folder, as training would read it. Its templates hold the job's variables already. */
typedef struct {
    const nb_gguf_model *model;
    nb_tokenizer *tokenizer;
    json_t *names;        /* the texts of bos_token and its kin */
    nb_template template; /* zeroed if the model continues plain text */
    nb_renderer renderer;
    nb_buffer prompt; /* empty if the template refuses a plain question */
    nb_tokens end_tokens;
} text_model;

static bool read_template(text_model *t, nb_error *err)
{
    if (!nb_template_read_from_model(&t->template.jinja, t->model->folder, NB_DEFAULT_TEMPLATE,
                                     err))
        return false;
    if (!t->template.jinja)
        return true;
    t->renderer = (nb_renderer){.jinja = t->template.jinja,
                                .variables = json_pack("{sn sn}", "tools", "documents")};
    json_object_update(t->renderer.variables, t->names);
    nb_template_probe(&t->template, t->renderer.variables, t->tokenizer, false);
    json_t *question = json_pack("[o]", nb_message_new("user", "?"));
    nb_error refusal;
    if (!nb_render(&t->renderer, &t->prompt, question, true, &refusal))
        nb_buffer_free(&t->prompt);
    json_decref(question);
    return true;
}

static void add_end_token(text_model *t, json_int_t id)
{
    if (id >= 0 && id < t->model->vocab_size)
        nb_tokens_push_new(&t->end_tokens, (int32_t)id);
}

static void add_stated_end_tokens(text_model *t, const json_t *settings)
{
    const json_t *stated = nb_json_get(settings, NB_END_TOKENS_KEY);
    if (json_is_integer(stated))
        add_end_token(t, json_integer_value(stated));
    for (size_t i = 0; i < json_array_size(stated); i++)
        if (json_is_integer(json_array_get(stated, i)))
            add_end_token(t, json_integer_value(json_array_get(stated, i)));
}

static bool find_end_tokens(text_model *t, nb_error *err)
{
    add_end_token(t, nb_tokenizer_end_token(t->tokenizer));
    if (t->template.jinja) {
        add_end_token(t, t->template.end_of_turn_id);
        add_end_token(t, t->template.end_of_call_id);
    }
    json_t *generation = nb_read_settings_file(t->model->folder, NB_GENERATION_FILE, err);
    bool ok = generation != NULL;
    add_stated_end_tokens(t, generation);
    add_stated_end_tokens(t, t->model->config_json);
    json_decref(generation);
    return ok;
}

/* Opens a template with lines that give it the variables that transformers would. The newline after
 * a tag is trimmed, so they render as nothing. */
static void add_template(nb_gguf_header *header, const char *key, const char *source,
                         const json_t *names)
{
    /* llama.cpp sets these by itself, which would beat the template's defaults and the job's. */
    static const char *const imposed[] = {"enable_thinking", "date_string", "datetime"};
    /* It has only the first two, and makes them up where the model names none. */
    static const char *const tokens[] = {"bos_token", "eos_token", "unk_token", "pad_token",
                                         "sep_token", "cls_token", "mask_token"};
    static const char *const absent[] = {"tools", "documents"};
    nb_buffer text = {0};
    for (size_t i = 0; i < NB_COUNT(imposed); i++)
        if (strstr(source, imposed[i]))
            nb_buffer_printf(&text, "{%% set %s = left_undefined %%}\n", imposed[i]);
    for (size_t i = 0; i < NB_COUNT(tokens); i++) {
        const char *token = nb_json_text(names, tokens[i]);
        char *literal = token ? json_dumps(nb_json_get(names, tokens[i]), JSON_ENCODE_ANY) : NULL;
        if (strstr(source, tokens[i]))
            nb_buffer_printf(&text, "{%% set %s = %s %%}\n", tokens[i],
                             literal ? literal : "left_undefined");
        free(literal);
    }
    for (size_t i = 0; i < NB_COUNT(absent); i++)
        if (strstr(source, absent[i]))
            nb_buffer_printf(&text,
                             "{%% if %s is not defined %%}{%% set %s = none %%}{%% endif %%}\n",
                             absent[i], absent[i]);
    nb_buffer_append_text(&text, source);
    nb_gguf_add_text(header, key, text.data);
    nb_buffer_free(&text);
}

static bool add_templates(nb_gguf_header *header, const text_model *t, nb_error *err)
{
    json_t *templates = nb_chat_templates_read(t->model->folder, err), *source;
    if (!templates)
        return false;
    const char *name;
    json_object_foreach (templates, name, source) {
        char *key = strcmp(name, NB_DEFAULT_TEMPLATE) == 0 ? nb_strdup(TEMPLATE_KEY)
                                                           : nb_format(TEMPLATE_KEY ".%s", name);
        add_template(header, key, json_string_value(source), t->names);
        free(key);
    }
    json_decref(templates);
    return true;
}

/* The defaults of llama.cpp's programs become those of `nibble generate`. */
static void add_sampling(nb_gguf_header *header)
{
    nb_gguf_add_real(header, "general.sampling.temp", 0);
    nb_gguf_add_signed(header, "general.sampling.top_k", 0);
    nb_gguf_add_real(header, "general.sampling.top_p", 1);
    nb_gguf_add_real(header, "general.sampling.min_p", 0);
}

static void format_modelfile(nb_buffer *out, const text_model *t, int32_t start_token,
                             const nb_training_record *record)
{
    const char *start = nb_tokenizer_added_text(t->tokenizer, start_token);
    json_int_t trained_length = json_integer_value(nb_json_get(record->settings, "--max-length"));
    nb_chat_pattern pattern = {0};
    nb_modelfile modelfile = {
        .pattern = t->template.jinja ? &pattern : NULL,
        .start_token = start ? start : "",
        .trained_length = (int32_t)NB_MIN(trained_length, t->model->context_length),
    };
    for (size_t i = 0; i < t->end_tokens.count; i++) {
        const char *text = nb_tokenizer_added_text(t->tokenizer, t->end_tokens.ids[i]);
        if (text)
            nb_list_add(&modelfile.end_tokens, text, strlen(text));
    }
    if (!modelfile.pattern || nb_chat_pattern_find(&pattern, &t->renderer))
        nb_modelfile_format(out, &modelfile);
    else
        nb_warn("the chat template does more than put fixed texts around the messages, so "
                "no " NB_MODELFILE " for Ollama is written; llama.cpp runs the template itself");
    nb_list_free(&modelfile.end_tokens);
    nb_chat_pattern_free(&pattern);
}

bool nb_describe_gguf_text(void *merged_text, const nb_gguf_model *model, nb_gguf_header *header,
                           nb_buffer *modelfile, nb_error *err)
{
    const nb_merged_text *m = merged_text;
    if (!nb_has_tokenizer(model->folder))
        return nb_fail(err,
                       "a GGUF file holds its tokenizer, but %s has no " NB_TOKENIZER_FILE
                       "; copy one in",
                       m->settings->model);
    text_model t = {
        .model = model, .tokenizer = nb_tokenizer_load(model->folder, err), .names = json_object()};
    bool ok = t.tokenizer && nb_variables_add_special_tokens(t.names, model->folder, err) &&
              (m->is_raw || read_template(&t, err)) && find_end_tokens(&t, err);
    const nb_gguf_tokenizer tokenizer = {.tokenizer = t.tokenizer,
                                         .names = t.names,
                                         .end_tokens = &t.end_tokens,
                                         .is_chat = t.template.jinja != NULL,
                                         .prompt = t.prompt.data};
    int32_t start_token = -1;
    ok = ok && nb_gguf_add_tokenizer(header, &start_token, model, &tokenizer, err) &&
         (!tokenizer.is_chat || add_templates(header, &t, err));
    if (ok) {
        if (m->is_raw)
            nb_log(
                "the adapter learned to continue plain text, so the model gets no chat template");
        add_sampling(header);
        format_modelfile(modelfile, &t, start_token, m->record);
    }
    nb_tokens_free(&t.end_tokens);
    nb_buffer_free(&t.prompt);
    json_decref(t.renderer.variables);
    nb_jinja_free(t.template.jinja);
    json_decref(t.names);
    nb_tokenizer_free(t.tokenizer);
    return ok;
}
