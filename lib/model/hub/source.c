#include "model/hub/source.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "model/config_reader.h"
#include "model/formats/tensor_files.h"
#include "model/hub/hub.h"

struct nb_model_source {
    char *name;             /* as the user gave it */
    nb_hub_repo *hub;       /* NULL for a folder */
    char *tokenizer_folder; /* NULL for the model's own */
    nb_list added_tokens;
};

static bool open_hub(nb_model_source *source, const char *commit, nb_error *err)
{
    if (nb_path_exists(source->name))
        return nb_fail(err, "%s is a file; give the model's folder, which holds config.json",
                       source->name);
    if (!nb_is_hub_name(source->name))
        return nb_fail(err,
                       "there is no folder %s; give a model's folder, or a Hugging Face name such "
                       "as Qwen/Qwen3-0.6B",
                       source->name);
    source->hub = nb_hub_repo_open(NB_HUB_MODEL, source->name, "main", commit, err);
    return source->hub != NULL;
}

nb_model_source *nb_model_source_open(const char *model, nb_error *err)
{
    return nb_model_source_open_at(model, NULL, err);
}

nb_model_source *nb_model_source_open_at(const char *model, const char *commit, nb_error *err)
{
    nb_model_source *source = nb_alloc(1, sizeof *source);
    source->name = nb_strdup(model);
    if (nb_is_directory(model) || open_hub(source, commit, err))
        return source;
    nb_model_source_free(source);
    return NULL;
}

void nb_model_source_free(nb_model_source *source)
{
    if (!source)
        return;
    nb_hub_repo_free(source->hub);
    free(source->tokenizer_folder);
    nb_list_free(&source->added_tokens);
    free(source->name);
    free(source);
}

const char *nb_model_source_commit(const nb_model_source *source)
{
    return source->hub ? nb_hub_repo_commit(source->hub) : NULL;
}

const char *nb_model_source_folder(const nb_model_source *source)
{
    return source->hub ? nb_hub_repo_folder(source->hub) : source->name;
}

void nb_model_source_set_tokenizer_folder(nb_model_source *source, const char *folder)
{
    free(source->tokenizer_folder);
    source->tokenizer_folder = nb_strdup(folder);
}

const char *nb_model_source_tokenizer_folder(const nb_model_source *source)
{
    return source->tokenizer_folder ? source->tokenizer_folder : nb_model_source_folder(source);
}

nb_list nb_model_source_added_tokens(const nb_model_source *source)
{
    return source->added_tokens;
}

void nb_model_source_add_tokens(nb_model_source *source, nb_list tokens)
{
    nb_list_add_all(&source->added_tokens, tokens);
}

static char *path_of(const nb_model_source *source, const char *file)
{
    return nb_format("%s/%s", nb_model_source_folder(source), file);
}

static bool has(const nb_model_source *source, const char *file)
{
    char *path = path_of(source, file);
    bool exists = nb_path_exists(path);
    free(path);
    return exists;
}

/* It is no failure if the model has no such file. */
static bool fetch(nb_model_source *source, const char *file, nb_error *err)
{
    return !source->hub || nb_hub_repo_fetch(source->hub, &file, 1, err);
}

/* For a file that the cache lacks. */
static bool check_hub_was_asked(const nb_model_source *source, const char *what, nb_error *err)
{
    const nb_error *outage = source->hub ? nb_hub_repo_outage(source->hub) : NULL;
    if (outage)
        *err = *outage;
    return !outage || nb_fail_at(err, "cannot download %s of %s", what, source->name);
}

bool nb_model_source_fetch_companions(nb_model_source *source, const char *const *files,
                                      size_t file_count, nb_error *err)
{
    if (!source->hub)
        return true;
    if (nb_hub_repo_fetch(source->hub, files, file_count, err) &&
        check_hub_was_asked(source, "the small files", err) &&
        nb_hub_repo_fetch_folder(source->hub, NB_NAMED_TEMPLATES_FOLDER, err) &&
        check_hub_was_asked(source, "the chat templates", err))
        return true;
    bool is_transient = err->is_transient;
    nb_fail(err, "%s, or set HF_HUB_OFFLINE=1 if the cache has all that you need", err->message);
    return is_transient && nb_fail_for_now(err);
}

static bool fail_for_lack_of(const nb_model_source *source, const char *what, const char *remedy,
                             nb_error *err)
{
    if (!check_hub_was_asked(source, what, err))
        return false;
    if (source->hub && nb_hub_repo_is_offline(source->hub))
        return nb_fail(err,
                       "the cached copy of %s has no %s; run once with the hub in reach and "
                       "HF_HUB_OFFLINE unset",
                       source->name, what);
    return nb_fail(err, "%s has no %s; %s", source->name, what, remedy);
}

static bool fetch_config(nb_model_source *source, nb_error *err)
{
    if (!fetch(source, "config.json", err))
        return false;
    if (has(source, "config.json"))
        return true;
    return fail_for_lack_of(source, "config.json",
                            has(source, "adapter_config.json")
                                ? "it holds an adapter, so give its base model instead"
                                : "give a model in the format of transformers",
                            err);
}

static bool read_generation_config(nb_model_source *source, nb_model_config *config, nb_error *err)
{
    static const char file[] = "generation_config.json";
    if (!fetch(source, file, err))
        return false;
    if (!has(source, file))
        return true;
    char *path = path_of(source, file);
    json_t *root = nb_json_read(path, 0, err);
    bool ok = root && (nb_add_end_tokens(config, root, err) || nb_fail_at(err, "%s", path));
    json_decref(root);
    free(path);
    return ok;
}

bool nb_model_source_config(nb_model_source *source, nb_model_config *config, nb_buffer *json,
                            nb_error *err)
{
    nb_buffer unwanted = {0}, *text = json ? json : &unwanted;
    char *path = path_of(source, "config.json");
    bool ok = fetch_config(source, err) && nb_read_file(text, path, NB_MAX_CONFIG_BYTES, err) &&
              nb_model_config_parse(config, text->data, text->size, path, err) &&
              read_generation_config(source, config, err);
    free(path);
    nb_buffer_free(&unwanted);
    return ok;
}

bool nb_model_source_fetch_tokenizer(nb_model_source *source, nb_error *err)
{
    static const char *const files[] = {"tokenizer_config.json", "special_tokens_map.json",
                                        "added_tokens.json", NB_TEMPLATE_FILE};
    if (source->tokenizer_folder)
        return true;
    for (size_t i = 0; i < NB_COUNT(files); i++)
        if (!fetch(source, files[i], err))
            return false;
    /* Only a model that keeps its template in a file keeps another beside it. Any other may have it
     * where older processors do. */
    const char *other = has(source, NB_TEMPLATE_FILE) ? NB_NAMED_TEMPLATES_FOLDER "/tool_use.jinja"
                                                      : NB_OLD_TEMPLATE_FILE;
    if (!fetch(source, other, err))
        return false;
    /* Last, so that an interrupted run never leaves it without its companions. */
    return fetch(source, "tokenizer.json", err) &&
           (has(source, "tokenizer.json") || check_hub_was_asked(source, "tokenizer.json", err));
}

static bool fetch_listed_weights(nb_model_source *source, nb_error *err)
{
    json_t *files = nb_tensor_files_list(nb_model_source_folder(source), err), *unused;
    if (!files)
        return false;
    const char **names = nb_alloc(json_object_size(files), sizeof *names), *name;
    size_t count = 0;
    json_object_foreach (files, name, unused)
        names[count++] = name;
    bool ok = nb_hub_repo_fetch(source->hub, names, count, err);
    for (size_t i = 0; ok && i < count; i++)
        ok = has(source, names[i]) ||
             fail_for_lack_of(source, names[i], "its index lists it, so tell the model's owner",
                              err);
    free(names);
    json_decref(files);
    return ok;
}

bool nb_model_source_fetch_weights(nb_model_source *source, nb_error *err)
{
    /* What a folder lacks is for the loader to say. */
    if (!source->hub)
        return true;
    if (!fetch(source, NB_WEIGHTS_FILE, err))
        return false;
    if (has(source, NB_WEIGHTS_FILE))
        return true;
    if (!fetch(source, NB_WEIGHTS_INDEX_FILE, err))
        return false;
    if (has(source, NB_WEIGHTS_INDEX_FILE))
        return fetch_listed_weights(source, err);
    return fail_for_lack_of(source, "safetensors weights",
                            "nibble reads neither .bin nor GGUF files, so use a copy that has them",
                            err);
}
