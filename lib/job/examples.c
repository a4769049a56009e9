#include "job/examples.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/wording.h"
#include "job/data_files.h"

typedef struct {
    nb_model_source *source;
    nb_chat *chat;
    nb_tokenizer *tokenizer;
} lazy_tokenizer;

nb_tokenizer *nb_load_tokenizer(nb_model_source *source, nb_error *err)
{
    if (!nb_model_source_fetch_tokenizer(source, err))
        return NULL;
    return nb_tokenizer_load_with(nb_model_source_tokenizer_folder(source),
                                  nb_model_source_added_tokens(source), err);
}

nb_tokenizer *nb_load_tokenizer_for_chat(nb_model_source *source, nb_chat *chat, nb_error *err)
{
    nb_tokenizer *tokenizer = nb_load_tokenizer(source, err);
    if (tokenizer)
        nb_chat_bind(chat, nb_model_source_tokenizer_folder(source), tokenizer);
    return tokenizer;
}

static const nb_tokenizer *provide_tokenizer(void *context, nb_error *err)
{
    lazy_tokenizer *lazy = context;
    return lazy->tokenizer = nb_load_tokenizer_for_chat(lazy->source, lazy->chat, err);
}

/* The model is then to be asked without its template too, which few expect of a chat model. */
static void tell_of_unused_template(nb_dataset_counts counts, const char *path)
{
    int64_t rows = counts.shape_counts[NB_SHAPE_COMPLETION] / (counts.pair_count > 0 ? 2 : 1);
    int64_t texts = counts.shape_counts[NB_SHAPE_TEXT];
    if (rows > 0 && counts.preference_count > 0)
        nb_log("%s: no chat template is used for %" PRId64 " row%s of plain strings; to train "
               "\"prompt\", \"chosen\" and \"rejected\" as chats, add --columns question=prompt",
               path, rows, nb_plural(rows));
    else if (rows > 0)
        nb_log("%s: no chat template is used for %" PRId64 " row%s of \"prompt\" and "
               "\"completion\"; to train them as chats, add --columns "
               "question=prompt,answer=completion",
               path, rows, nb_plural(rows));
    if (texts > 0)
        nb_log("%s: no chat template is used for %" PRId64 " row%s of text; to train chats, give "
               "\"messages\", or \"question\" and \"answer\"",
               path, texts, nb_plural(texts));
}

static void warn_of_doubts(nb_dataset_counts counts, const nb_model_config *config,
                           const char *path, const nb_data_settings *settings)
{
    if (settings->chat.template_file && counts.chat_count == 0)
        nb_warn("%s holds no chats, so --chat-template is not applied to it; for that, give "
                "\"messages\", or \"question\" and \"answer\"",
                path);
    if (config && counts.longest_example > config->max_positions)
        nb_warn("the longest example has %d tokens, but the model was made for %d; consider a "
                "lower --max-length",
                counts.longest_example, config->max_positions);
}

nb_dataset *nb_load_examples_and_tokenizer(nb_tokenizer **tokenizer, nb_model_source *source,
                                           const nb_model_config *config, nb_list names,
                                           const nb_data_settings *settings, int thread_count,
                                           nb_error *err)
{
    lazy_tokenizer lazy = {.source = source, .chat = nb_chat_new(&settings->chat, err)};
    nb_dataset_options options = {
        .tokenizer = provide_tokenizer,
        .tokenizer_context = &lazy,
        .vocab_size = config ? NB_MAX(config->vocab_size, settings->grown_vocab_size) : 0,
        .max_length = settings->max_length,
        .columns = settings->columns,
        .skip_bad_rows = settings->skip_bad_rows,
        .chat = lazy.chat,
        .train_on = settings->train_on,
        .train_on_is_inherited = settings->train_on_is_inherited,
        .objective = settings->objective,
        .thread_count = thread_count,
    };
    for (int32_t i = 0; config && i < config->end_token_count; i++)
        nb_tokens_push(&options.end_tokens, config->end_tokens[i]);
    nb_data_parts parts = {0};
    bool is_ready = lazy.chat && nb_find_data_parts(&parts, names, settings->columns,
                                                    settings->is_held_out, settings->pins, err);
    options.paths = parts.paths;
    options.ranges = parts.ranges;
    nb_dataset *dataset = is_ready ? nb_dataset_load(&options, err) : NULL;
    if (dataset) {
        char *path = nb_list_join(names, ",");
        nb_chat_report(lazy.chat, path);
        if (nb_chat_has_template(lazy.chat))
            tell_of_unused_template(nb_dataset_count(dataset), path);
        warn_of_doubts(nb_dataset_count(dataset), config, path, settings);
        free(path);
    }
    nb_data_parts_free(&parts);
    nb_tokens_free(&options.end_tokens);
    nb_chat_free(lazy.chat);
    *tokenizer = lazy.tokenizer;
    return dataset;
}

nb_dataset *nb_load_examples(nb_model_source *source, const nb_model_config *config, nb_list names,
                             const nb_data_settings *settings, int thread_count, nb_error *err)
{
    nb_tokenizer *tokenizer;
    nb_dataset *dataset = nb_load_examples_and_tokenizer(&tokenizer, source, config, names,
                                                         settings, thread_count, err);
    nb_tokenizer_free(tokenizer);
    return dataset;
}

nb_sharing nb_sharing_of(const nb_model_config *config, double dropout)
{
    bool has_long_rope = config && config->ropes[0].kind == NB_ROPE_LONG;
    return (nb_sharing){
        .is_allowed = dropout == 0,
        .longest_short_example = has_long_rope ? (int32_t)config->ropes[0].original_positions : 0,
    };
}

nb_objective nb_objective_of(const nb_dataset *dataset)
{
    return nb_dataset_count(dataset).pair_count > 0 ? NB_OBJECTIVE_DPO : NB_OBJECTIVE_SFT;
}

/* Adds the special tokens with which the example's last trained stretch ends, apart from
 * whitespace.
 */
static void add_closing_tokens(nb_tokens *closing, nb_example example,
                               const nb_tokenizer *tokenizer)
{
    int32_t at = example.length - 1;
    while (!example.is_target[at])
        at--;
    for (; example.is_target[at]; at--) {
        if (nb_tokenizer_is_special(tokenizer, example.tokens[at]))
            nb_tokens_push(closing, example.tokens[at]);
        else if (!nb_tokenizer_is_blank(tokenizer, example.tokens[at]))
            break;
    }
}

static int compare_ids(const void *a, const void *b)
{
    int32_t left = *(const int32_t *)a, right = *(const int32_t *)b;
    return (left > right) - (left < right);
}

static void sort_ids(nb_tokens *tokens)
{
    if (tokens->count > 0)
        qsort(tokens->ids, tokens->count, sizeof *tokens->ids, compare_ids);
}

/* Ids and texts may have gone through a template elsewhere, and only their ends tell of that. One
 * that was cut may end in any token, so a token must end a good share of them. */
static void add_usual_endings(nb_tokens *ends, const nb_dataset *dataset,
                              const nb_tokenizer *tokenizer)
{
    enum { LEAST_SHARE = 4 }; /* one in so many */
    nb_dataset_counts counts = nb_dataset_count(dataset);
    nb_tokens closing = {0};
    for (int64_t i = 0; i < counts.example_count; i++) {
        nb_example example = nb_dataset_example(dataset, i);
        if (!nb_shape_is_chat(example.shape))
            add_closing_tokens(&closing, example, tokenizer);
    }
    sort_ids(&closing);
    size_t more = (size_t)(counts.example_count - counts.chat_count) / LEAST_SHARE;
    for (size_t i = 0; i + more < closing.count; i++)
        if (closing.ids[i] == closing.ids[i + more])
            nb_tokens_push_new(ends, closing.ids[i]);
    nb_tokens_free(&closing);
}

void nb_list_end_tokens(nb_tokens *out, const nb_dataset *dataset, nb_model_source *source)
{
    const nb_tokens *known = nb_dataset_end_tokens(dataset);
    for (size_t i = 0; i < known->count; i++)
        nb_tokens_push_new(out, known->ids[i]);
    nb_dataset_counts counts = nb_dataset_count(dataset);
    nb_error ignored; /* rows of ids need no tokenizer */
    nb_tokenizer *tokenizer =
        counts.chat_count < counts.example_count ? nb_load_tokenizer(source, &ignored) : NULL;
    if (tokenizer)
        add_usual_endings(out, dataset, tokenizer);
    nb_tokenizer_free(tokenizer);
    sort_ids(out);
}
