#include "text/tokenizer/token_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"

#define EXTRA "extra_special_tokens"
#define OLDER_EXTRA "additional_special_tokens"

/* In the order in which transformers adds them. */
static const char *const usual_names[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                          "pad_token", "cls_token", "mask_token"};

json_t *nb_token_file_read(const char *folder, const char *file_name, nb_error *err)
{
    char *path = nb_format("%s/%s", folder, file_name);
    /* model_max_length is often 10^30, written as an integer. */
    json_t *file =
        nb_path_exists(path) ? nb_json_read(path, JSON_DECODE_INT_AS_REAL, err) : json_object();
    free(path);
    return file;
}

/* A token is written as its text, or as an object with that as its "content". */
static json_t *text_of(json_t *token)
{
    json_t *text = json_is_object(token) ? nb_json_get(token, "content") : token;
    return json_string_length(text) > 0 ? text : NULL;
}

static void add_special(json_t *list, json_t *token)
{
    if (!text_of(token))
        return;
    json_t *entry = json_is_object(token) ? json_copy(token) : json_pack("{sO}", "content", token);
    json_object_set(entry, "special", json_true());
    json_array_append_new(list, entry);
}

static void add_named(nb_token_files *files, json_t *specials, const char *name, json_t *token)
{
    if (!text_of(token) || json_object_get(files->names, name))
        return;
    json_object_set(files->names, name, text_of(token));
    add_special(specials, token);
}

static bool is_name_of_token(const char *key)
{
    const char *last_word = strrchr(key, '_');
    return last_word && strcmp(last_word, "_token") == 0;
}

/* Lists the tokens that have a name, and then the extra ones. */
static json_t *read_specials(nb_token_files *files, json_t *config)
{
    json_t *specials = json_array(), *token, *extra = nb_json_get(config, EXTRA);
    const char *key;
    for (size_t i = 0; i < NB_COUNT(usual_names); i++)
        add_named(files, specials, usual_names[i], nb_json_get(config, usual_names[i]));
    json_object_foreach (config, key, token)
        if (is_name_of_token(key))
            add_named(files, specials, key, token);
    json_object_foreach (extra, key, token)
        add_named(files, specials, key, token);
    json_t *list = json_array_size(extra) > 0 ? extra : nb_json_get(config, OLDER_EXTRA);
    for (size_t i = 0; i < json_array_size(list); i++)
        add_special(specials, json_array_get(list, i));
    return specials;
}

/* A copy of a setting, in which each token is only its text. */
static json_t *without_flags(json_t *value)
{
    if (text_of(value))
        return json_incref(text_of(value));
    json_t *copy = json_copy(value), *item;
    const char *key;
    for (size_t i = 0; i < json_array_size(value); i++)
        json_array_set_new(copy, i, without_flags(json_array_get(value, i)));
    json_object_foreach (value, key, item)
        json_object_set_new(copy, key, without_flags(item));
    return copy;
}

/* The map beats the config, but for the list of extra tokens, which it extends. */
static void merge_map(nb_token_files *files, json_t *config, json_t *map)
{
    json_t *own = nb_json_get(config, EXTRA);
    own = json_array_size(own) > 0 ? own : nb_json_get(config, OLDER_EXTRA);
    json_t *list = json_is_array(own) ? json_copy(own) : json_array();
    json_array_extend(list, nb_json_get(map, EXTRA));
    json_object_update(config, map);
    if (json_array_size(list) > 0)
        json_object_set(config, EXTRA, list);
    json_decref(list);
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *key = json_object_iter_key(at);
        json_object_set_new(files->from_map, key, without_flags(json_object_get(config, key)));
    }
}

typedef struct {
    double id;
    json_t *token;
} numbered;

static int compare_ids(const void *a, const void *b)
{
    double left = ((const numbered *)a)->id, right = ((const numbered *)b)->id;
    return (left > right) - (left < right);
}

/* Consumes a buffer of `numbered`, and its tokens. */
static void add_by_id(json_t *list, nb_buffer *buffer)
{
    numbered *tokens = (void *)buffer->data;
    size_t count = buffer->size / sizeof *tokens;
    if (count > 0)
        qsort(tokens, count, sizeof *tokens, compare_ids);
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, tokens[i].token);
    nb_buffer_free(buffer);
}

static void add_decoder(nb_token_files *files, json_t *decoder)
{
    nb_buffer tokens = {0};
    const char *id;
    json_t *token;
    json_object_foreach (decoder, id, token)
        nb_buffer_append(&tokens, &(numbered){strtod(id, NULL), json_incref(token)},
                         sizeof(numbered));
    add_by_id(files->overriding, &tokens);
}

static bool is_among(const json_t *tokens, const char *text)
{
    for (size_t i = 0; i < json_array_size(tokens); i++)
        if (strcmp(nb_json_text(json_array_get(tokens, i), "content"), text) == 0)
            return true;
    return false;
}

static void add_encoder(nb_token_files *files, json_t *encoder, const json_t *specials)
{
    nb_buffer tokens = {0};
    const char *text;
    json_t *id;
    json_object_foreach (encoder, text, id) {
        json_t *token = json_pack("{ss sb}", "content", text, "special", is_among(specials, text));
        nb_buffer_append(&tokens, &(numbered){json_number_value(id), token}, sizeof(numbered));
    }
    add_by_id(files->further, &tokens);
}

bool nb_token_files_read(nb_token_files *files, const char *folder, nb_error *err)
{
    *files = (nb_token_files){.overriding = json_array(),
                              .further = json_array(),
                              .names = json_object(),
                              .from_map = json_object()};
    json_t *config = nb_token_file_read(folder, "tokenizer_config.json", err);
    json_t *decoder = json_incref(nb_json_get(config, "added_tokens_decoder"));
    json_t *map = config ? nb_token_file_read(folder, "special_tokens_map.json", err) : NULL;
    json_t *encoder = !map      ? NULL
                      : decoder ? json_object()
                                : nb_token_file_read(folder, "added_tokens.json", err);
    bool ok = encoder != NULL;
    if (ok) {
        if (!decoder)
            merge_map(files, config, map);
        json_t *specials = read_specials(files, config);
        add_decoder(files, decoder);
        add_encoder(files, encoder, specials);
        json_array_extend(files->further, specials);
        json_decref(specials);
        files->word_pattern = json_incref(nb_json_get(config, "pretokenize_regex"));
        files->splits_special_tokens = json_is_true(nb_json_get(config, "split_special_tokens"));
    }
    /* Beside a decoder the map adds no token, but it may be all that names the end token. */
    for (size_t i = 0; ok && i < NB_COUNT(usual_names); i++)
        if (!json_object_get(files->names, usual_names[i]))
            json_object_set(files->names, usual_names[i],
                            text_of(nb_json_get(map, usual_names[i])));
    json_decref(encoder);
    json_decref(map);
    json_decref(decoder);
    json_decref(config);
    return ok;
}

void nb_token_files_free(nb_token_files *files)
{
    json_decref(files->overriding);
    json_decref(files->further);
    json_decref(files->names);
    json_decref(files->from_map);
    json_decref(files->word_pattern);
}

bool nb_token_files_restore_pattern(const nb_token_files *files, json_t *tokenizer)
{
    const json_t *steps = nb_json_get(nb_json_get(tokenizer, "pre_tokenizer"), "pretokenizers");
    json_t *pattern = nb_json_get(json_array_get(steps, 0), "pattern");
    const json_t *present = nb_json_get(pattern, "Regex");
    if (!json_is_string(files->word_pattern) || !present ||
        json_equal(present, files->word_pattern))
        return false;
    json_object_set(pattern, "Regex", files->word_pattern);
    return true;
}
