#include "job/new_tokens.h"

#include <stdlib.h>
#include <string.h>

#include "text/tokenizer/utf8.h"

static bool check_is_new(const char *text, const json_t *earlier, const nb_tokenizer *tokenizer,
                         nb_error *err)
{
    size_t size = strlen(text);
    if (size == 0 || nb_utf8_valid_size(text, size) < size)
        return nb_fail(err, "a token is empty or not UTF-8; correct it");
    if (strchr(" \t\r\n", text[size - 1]))
        return nb_fail(err, "\"%.60s\" ends in whitespace; put only a comma between tokens", text);
    if (json_object_get(earlier, text))
        return nb_fail(err, "%.60s is there twice; give it once", text);
    int32_t id = nb_tokenizer_find(tokenizer, text);
    return id < 0 ||
           nb_fail(err,
                   "the tokenizer has %.60s already, as id %d; give it as --train-tokens instead",
                   text, id);
}

json_t *nb_add_tokens(nb_job_settings *settings, nb_model_source *source, nb_error *err)
{
    const nb_list texts = settings->add_tokens;
    json_t *added = json_object();
    if (texts.count == 0)
        return added;
    nb_tokenizer *own = nb_load_tokenizer(source, err);
    bool ok = own != NULL;
    for (size_t i = 0; ok && i < texts.count; i++) {
        ok = check_is_new(texts.items[i], added, own, err);
        json_object_set_new(added, texts.items[i], json_null());
    }
    nb_model_source_add_tokens(source, texts);
    nb_tokenizer *extended = ok ? nb_load_tokenizer(source, err) : NULL;
    for (size_t i = 0; extended && i < texts.count; i++)
        json_object_set_new(added, texts.items[i],
                            json_integer(nb_tokenizer_find(extended, texts.items[i])));
    if (extended) {
        settings->rows.grown_vocab_size = nb_tokenizer_id_count(extended);
    } else {
        nb_fail_at(err, "--add-tokens");
        json_decref(added);
        added = NULL;
    }
    nb_tokenizer_free(extended);
    nb_tokenizer_free(own);
    return added;
}

int32_t nb_first_added_token(json_t *added)
{
    json_int_t first = INT32_MAX;
    const char *text;
    json_t *id;
    json_object_foreach (added, text, id)
        first = NB_MIN(first, json_integer_value(id));
    return (int32_t)first;
}

static bool is_id(const char *item)
{
    return strspn(item, "0123456789") == strlen(item);
}

static bool find_token(int32_t *id, const char *item, const nb_tokenizer *tokenizer,
                       int32_t vocab_size, nb_error *err)
{
    if (is_id(item)) {
        *id = (int32_t)NB_MIN(strtoll(item, NULL, 10), INT32_MAX);
    } else if ((*id = nb_tokenizer_find(tokenizer, item)) < 0) {
        nb_tokens tokens = {0};
        if (nb_tokenizer_encode(tokenizer, &tokens, item, strlen(item), false, err) &&
            tokens.count == 1)
            *id = tokens.ids[0];
        nb_tokens_free(&tokens);
    }
    if (*id < 0)
        return nb_fail(err,
                       "--train-tokens: the tokenizer has no token %.60s; check its spelling, or "
                       "give it as --add-tokens",
                       item);
    return *id < vocab_size ||
           nb_fail(err, "--train-tokens: %.60s is beyond the model's %d tokens; give a lower id",
                   item, vocab_size);
}

static int compare_ids(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* A tokenizer may have ids of its own beyond the base's rows, as Gemma 3's has. New tokens come
 * after those, which then need rows too. */
static bool add_ids(nb_trained_tokens *tokens, const nb_job_settings *settings,
                    const nb_tokenizer *tokenizer, const nb_model_config *config, nb_error *err)
{
    int32_t vocab_size = NB_MAX(config->vocab_size, settings->rows.grown_vocab_size), id;
    bool fits = true;
    for (size_t i = 0; i < settings->train_tokens.count; i++) {
        if (!find_token(&id, settings->train_tokens.items[i], tokenizer, vocab_size, err))
            return false;
        fits &= nb_add_trained_token(tokens, id);
    }
    for (size_t i = 0; i < settings->add_tokens.count; i++)
        fits &= nb_add_trained_token(tokens,
                                     nb_tokenizer_find(tokenizer, settings->add_tokens.items[i]));
    for (id = config->vocab_size; id < vocab_size; id++)
        fits &= nb_add_trained_token(tokens, id);
    qsort(tokens->ids, (size_t)tokens->count, sizeof *tokens->ids, compare_ids);
    return fits ||
           nb_fail(
               err,
               "an adapter can train at most %d tokens; shorten --add-tokens and --train-tokens",
               NB_MAX_TRAINED_TOKENS);
}

bool nb_find_tokens_to_train(nb_trained_tokens *tokens, const nb_job_settings *settings,
                             nb_model_source *source, const nb_model_config *config, nb_error *err)
{
    tokens->count = 0;
    bool has_texts = settings->add_tokens.count > 0;
    for (size_t i = 0; i < settings->train_tokens.count; i++)
        has_texts |= !is_id(settings->train_tokens.items[i]);
    nb_tokenizer *tokenizer = has_texts ? nb_load_tokenizer(source, err) : NULL;
    bool ok = (tokenizer || !has_texts) && add_ids(tokens, settings, tokenizer, config, err);
    nb_tokenizer_free(tokenizer);
    return ok;
}

bool nb_list_tokens_beyond(nb_list *list, const char *folder, nb_model_source *source,
                           nb_error *err)
{
    nb_tokenizer *own = nb_load_tokenizer(source, err);
    nb_tokenizer *other = own ? nb_tokenizer_load(folder, err) : NULL;
    bool ok = other != NULL;
    for (int32_t id = ok ? nb_tokenizer_id_count(own) : 0; ok && id < nb_tokenizer_id_count(other);
         id++) {
        const char *text = nb_tokenizer_added_text(other, id);
        if (!text)
            break;
        nb_list_add(list, text, strlen(text));
    }
    nb_tokenizer_free(other);
    nb_tokenizer_free(own);
    return ok;
}
