#include "job/new_tokens.h"

#include <stdlib.h>
#include <string.h>

#include "text/tokenizer/utf8.h"

/* -- What a text means -- */

static bool is_id(const char *item)
{
    return strspn(item, "0123456789") == strlen(item);
}

/* The token that the text becomes on its own, or -1 if that is not one. */
static int32_t encode_as_one(const char *text, const nb_tokenizer *tokenizer)
{
    nb_tokens tokens = {0};
    nb_error ignored;
    bool is_one = nb_tokenizer_encode(tokenizer, &tokens, text, strlen(text), false, &ignored) &&
                  tokens.count == 1;
    int32_t id = is_one ? tokens.ids[0] : -1;
    nb_tokens_free(&tokens);
    return id;
}

/* A vocabulary's spelling need not be its token's text: a byte-level one spells the byte 0xE9 as
 * the letter e with an acute accent, which is two other bytes. */
static bool is_text_of(int32_t id, const char *text, const nb_tokenizer *tokenizer)
{
    if (nb_tokenizer_added_text(tokenizer, id))
        return strcmp(nb_tokenizer_added_text(tokenizer, id), text) == 0;
    nb_buffer decoded = {0};
    nb_tokenizer_decode(tokenizer, &decoded, &id, 1, false);
    bool is_same = decoded.size == strlen(text) && strcmp(decoded.data, text) == 0;
    nb_buffer_free(&decoded);
    return is_same;
}

int32_t nb_token_of_item(const char *item, const nb_tokenizer *tokenizer, nb_error *err)
{
    if (is_id(item))
        return (int32_t)NB_MIN(strtoll(item, NULL, 10), INT32_MAX);
    int32_t spelt = nb_tokenizer_find(tokenizer, item), encoded = encode_as_one(item, tokenizer);
    if (spelt >= 0 && is_text_of(spelt, item, tokenizer)) {
        if (encoded < 0 || encoded == spelt || nb_tokenizer_added_text(tokenizer, spelt))
            return spelt;
        nb_fail(err,
                "\"%.60s\" is ambiguous: it is id %d at the start of a text, and id %d within a "
                "word; give the id that you mean",
                item, encoded, spelt);
    } else if (encoded >= 0) {
        return encoded;
    } else if (spelt >= 0) {
        nb_fail(err,
                "the text \"%.60s\" is several tokens, and the vocabulary spells id %d so, which "
                "stands for another text; give the ids that you mean",
                item, spelt);
    } else {
        nb_fail(err,
                "the tokenizer has no token \"%.60s\"; check its spelling, or give it as "
                "--add-tokens",
                item);
    }
    return -1;
}

/* -- Adding -- */

static bool has_outer_whitespace(const char *text)
{
    return strchr(" \t\r\n", text[0]) || strchr(" \t\r\n", text[strlen(text) - 1]);
}

static bool check_is_new(const char *text, const json_t *earlier, const nb_tokenizer *tokenizer,
                         nb_error *err)
{
    size_t size = strlen(text);
    if (size == 0 || nb_utf8_valid_size(text, size) < size)
        return nb_fail(err, "a token is empty or not UTF-8; correct it");
    if (has_outer_whitespace(text))
        return nb_fail(
            err, "\"%.60s\" starts or ends in whitespace; put only a comma between tokens", text);
    if (json_object_get(earlier, text))
        return nb_fail(err, "%.60s is there twice; give it once", text);
    int32_t spelt = nb_tokenizer_find(tokenizer, text);
    if (spelt < 0)
        return true;
    int32_t id = is_text_of(spelt, text, tokenizer) ? spelt : encode_as_one(text, tokenizer);
    if (id < 0)
        return nb_fail(err,
                       "the vocabulary spells id %d, which stands for another text, as %.60s, and "
                       "a new token would get that id; choose another text for it",
                       spelt, text);
    return nb_fail(err, "the tokenizer has %.60s already; give it as --train-tokens %d instead",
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

/* -- Training -- */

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
        const char *item = settings->train_tokens.items[i];
        id = nb_token_of_item(item, tokenizer, err);
        if (id < 0)
            return nb_fail_at(err, "--train-tokens");
        if (id >= vocab_size)
            return nb_fail(err,
                           "--train-tokens: %.60s is beyond the model's %d tokens; give a lower id",
                           item, vocab_size);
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

/* -- Another trainer's -- */

/* By their texts. Saving a tokenizer may make a token of the model's own special, as when it is
 * named for padding, and that changes no id. The caller releases the object. */
static json_t *describe_added(const nb_tokenizer *tokenizer, int32_t first_new)
{
    json_t *list = nb_tokenizer_list_added(tokenizer), *described = json_object(), *token;
    size_t i;
    json_array_foreach (list, i, token) {
        if (json_integer_value(json_object_get(token, "id")) < first_new)
            json_object_del(token, "special");
        json_object_set(described, nb_json_text(token, "content"), token);
    }
    json_decref(list);
    return described;
}

/* A job's record has only the texts of its new tokens, and makes them as --add-tokens does. */
static bool check_can_be_remade(const nb_tokenizer *theirs, const nb_tokenizer *remade,
                                int32_t first_new, const char *folder, nb_error *err)
{
    json_t *wanted = describe_added(theirs, first_new), *made = describe_added(remade, first_new);
    const char *text, *differing = NULL;
    json_t *token;
    json_object_foreach (wanted, text, token) {
        bool is_new = json_integer_value(json_object_get(token, "id")) >= first_new;
        if (!differing && (!json_equal(token, json_object_get(made, text)) ||
                           (is_new && has_outer_whitespace(text))))
            differing = text;
    }
    bool ok = !differing ||
              nb_fail(err,
                      "a job cannot keep the token \"%.60s\" as the tokenizer in %s has it, since "
                      "it only appends special tokens, without lstrip, rstrip or normalized; merge "
                      "the adapter, and train on the result with --train-tokens",
                      differing, folder);
    json_decref(made);
    json_decref(wanted);
    return ok;
}

bool nb_list_tokens_beyond(nb_list *list, const char *folder, nb_model_source *source,
                           nb_error *err)
{
    nb_tokenizer *own = nb_load_tokenizer(source, err);
    nb_tokenizer *theirs = own ? nb_tokenizer_load(folder, err) : NULL;
    int32_t first_new = own ? nb_tokenizer_id_count(own) : 0;
    for (int32_t id = first_new; theirs && nb_tokenizer_added_text(theirs, id); id++) {
        const char *text = nb_tokenizer_added_text(theirs, id);
        nb_list_add(list, text, strlen(text));
    }
    nb_tokenizer *remade =
        theirs ? nb_tokenizer_load_with(nb_model_source_tokenizer_folder(source), *list, err)
               : NULL;
    bool ok = remade && check_can_be_remade(theirs, remade, first_new, folder, err);
    nb_tokenizer_free(remade);
    nb_tokenizer_free(theirs);
    nb_tokenizer_free(own);
    return ok;
}
