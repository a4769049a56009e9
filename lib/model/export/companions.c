#include "model/export/companions.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "model/formats/json_text.h"

#define TOKENIZER_FILES                                                                          \
    NB_TOKENIZER_FILE, NB_TOKENIZER_CONFIG_FILE, "special_tokens_map.json", "added_tokens.json", \
        "vocab.json", "merges.txt", "tokenizer.model", "tekken.json"

enum { MAX_COMPANION_BYTES = 256 << 20 };

/* It is no failure if there is no such file. */
static bool copy_file(const char *from_folder, const char *to_folder, const char *name,
                      nb_error *err)
{
    char *from = nb_format("%s/%s", from_folder, name), *to = nb_format("%s/%s", to_folder, name);
    nb_buffer content = {0};
    bool ok = !nb_path_exists(from) || nb_is_directory(from) ||
              (nb_read_file(&content, from, MAX_COMPANION_BYTES, err) &&
               nb_make_directories(to_folder, err) &&
               nb_write_file(to, content.data, content.size, 0666, err));
    nb_buffer_free(&content);
    free(from);
    free(to);
    return ok;
}

typedef struct {
    char *from, *to;
    bool ok;
    nb_error *err;
} folder_copy;

static void copy_entry(void *context, const char *name)
{
    folder_copy *copy = context;
    copy->ok = copy->ok && copy_file(copy->from, copy->to, name, copy->err);
}

static bool copy_named_templates(const char *from_folder, const char *to_folder, nb_error *err)
{
    folder_copy copy = {.from = nb_format("%s/" NB_NAMED_TEMPLATES_FOLDER, from_folder),
                        .to = nb_format("%s/" NB_NAMED_TEMPLATES_FOLDER, to_folder),
                        .ok = true,
                        .err = err};
    bool ok = nb_list_folder(copy.from, copy_entry, &copy, err) && copy.ok;
    free(copy.from);
    free(copy.to);
    return ok;
}

static bool copy_files(const char *from_folder, const char *to_folder, const char *const *names,
                       size_t count, nb_error *err)
{
    for (size_t i = 0; i < count; i++)
        if (!copy_file(from_folder, to_folder, names[i], err))
            return false;
    return true;
}

static bool write_text(const char *folder, const char *name, const nb_buffer *text, nb_error *err)
{
    char *path = nb_format("%s/%s", folder, name);
    bool ok = nb_write_file(path, text->data, text->size, 0666, err);
    free(path);
    return ok;
}

bool nb_tokenizer_texts_write(const char *folder, const nb_tokenizer_texts *texts, nb_error *err)
{
    return texts->tokenizer.size == 0 ||
           (write_text(folder, NB_TOKENIZER_CONFIG_FILE, &texts->config, err) &&
            write_text(folder, NB_TOKENIZER_FILE, &texts->tokenizer, err));
}

static bool holds_other_text(const char *folder, const char *name, const nb_buffer *text)
{
    char *path = nb_format("%s/%s", folder, name);
    nb_buffer old = {0};
    nb_error too_long;
    bool differs = nb_path_exists(path) &&
                   !(nb_read_file(&old, path, text->size, &too_long) && old.size == text->size &&
                     memcmp(old.data, text->data, text->size) == 0);
    nb_buffer_free(&old);
    free(path);
    return differs;
}

const char *nb_tokenizer_texts_obstacle(const char *folder, const nb_tokenizer_texts *texts)
{
    if (texts->tokenizer.size == 0)
        return NULL;
    if (holds_other_text(folder, NB_TOKENIZER_FILE, &texts->tokenizer))
        return NB_TOKENIZER_FILE;
    return holds_other_text(folder, NB_TOKENIZER_CONFIG_FILE, &texts->config)
               ? NB_TOKENIZER_CONFIG_FILE
               : NULL;
}

void nb_tokenizer_texts_free(nb_tokenizer_texts *texts)
{
    nb_buffer_free(&texts->tokenizer);
    nb_buffer_free(&texts->config);
}

bool nb_has_tokenizer(const char *folder)
{
    char *path = nb_format("%s/" NB_TOKENIZER_FILE, folder);
    bool exists = nb_path_exists(path);
    free(path);
    return exists;
}

bool nb_copy_companions(nb_model_source *source, bool is_multimodal, const char *folder,
                        nb_error *err)
{
    /* nibble reads only some of these, but converters want the others. */
    static const char *const names[] = {
        TOKENIZER_FILES, NB_TEMPLATE_FILE, NB_OLD_TEMPLATE_FILE, "generation_config.json",
        "LICENSE",       "LICENSE.txt",    "LICENSE.md",         "NOTICE",
        "USE_POLICY.md"};
    static const char *const processor_names[] = {
        "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"};
    const char *from = nb_model_source_folder(source);
    if (!nb_model_source_fetch_companions(source, names, NB_COUNT(names), err))
        return false;
    if (is_multimodal &&
        (!nb_model_source_fetch_companions(source, processor_names, NB_COUNT(processor_names),
                                           err) ||
         !copy_files(from, folder, processor_names, NB_COUNT(processor_names), err)))
        return false;
    if (!nb_has_tokenizer(from))
        nb_warn("%s has no tokenizer.json, so neither will the result; copy one in to run it on "
                "text",
                from);
    return copy_files(from, folder, names, NB_COUNT(names), err) &&
           copy_named_templates(from, folder, err);
}

bool nb_replace_tokenizer(const char *folder, const char *from_folder, nb_error *err)
{
    static const char *const names[] = {TOKENIZER_FILES};
    /* Files of two whole tokenizers must not be mixed. */
    bool ok = true, is_whole = nb_has_tokenizer(from_folder);
    for (size_t i = 0; ok && is_whole && i < NB_COUNT(names); i++) {
        char *path = nb_format("%s/%s", folder, names[i]);
        ok = nb_remove_tree(path, err);
        free(path);
    }
    return ok && copy_files(from_folder, folder, names, NB_COUNT(names), err);
}

bool nb_write_settings_file(const char *folder, const char *name, const json_t *value,
                            nb_error *err)
{
    char *text = nb_json_shortest_text(value, JSON_INDENT(2));
    char *path = nb_format("%s/%s", folder, name), *lines = nb_format("%s\n", text);
    bool ok = nb_write_file(path, lines, strlen(lines), 0666, err);
    free(lines);
    free(path);
    free(text);
    return ok;
}

/* Returns a new reference to the value, in which whole reals have become integers again. */
static json_t *restore_integers(json_t *value)
{
    double number = json_real_value(value);
    if (json_is_real(value) && number == floor(number) && fabs(number) < 0x1p63)
        return json_integer((json_int_t)number);
    for (size_t i = 0; i < json_array_size(value); i++)
        json_array_set_new(value, i, restore_integers(json_array_get(value, i)));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        json_object_iter_set_new(value, at, restore_integers(json_object_iter_value(at)));
    return json_incref(value);
}

json_t *nb_read_settings_file(const char *folder, const char *name, nb_error *err)
{
    char *path = nb_format("%s/%s", folder, name);
    json_t *settings =
        nb_path_exists(path) ? nb_json_read(path, JSON_ALLOW_NUL, err) : json_object();
    /* transformers writes 10^30 for no limit on the length, which is no 64-bit integer. */
    if (!settings && (settings = nb_json_read(path, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, err)))
        json_decref(restore_integers(settings));
    free(path);
    return settings;
}
