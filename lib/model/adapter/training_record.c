#include "model/adapter/training_record.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/memory.h"
#include "model/adapter/peft.h"
#include "model/shards/digest.h"

#define CARD_KEY "\nnibble: "
#define REMEDY \
    "; restore it, or remove it and give the job's --model, --quant and template yourself"

enum { VERSION = 1, MAX_CARD_BYTES = 1 << 20 };

json_t *nb_training_record_format(const nb_training_record *r)
{
    /* Text that JSON cannot hold is left out, which is no reason to lose an adapter. */
    json_t *base = json_pack("{so* so* ss* sb sO*}", "model", json_string(r->model), "folder",
                             json_string(r->model_folder), "commit", r->commit, "prequantized",
                             r->was_prequantized, "digest", r->digest);
    json_t *chat = json_pack("{so* sb so* sO*}", "template", json_string(r->chat_template),
                             "replaces_template", r->replaces_template, "variables",
                             json_string(r->variables), "tokens", r->template_tokens);
    return json_pack("{si ss* ss* ss* ss* si so ss* ss* so sO* sO* sO* sO* sO*}", "version",
                     VERSION, "merged_onto", r->merged_onto, "adapter_xxh128", r->adapter_hash,
                     "reference_xxh128", r->reference_hash, "job", r->job, "step", r->step, "base",
                     base, "quant", r->quant, "data", r->data, "chat", chat, "added_tokens",
                     r->added_tokens, "end_tokens", r->end_tokens, "settings", r->settings,
                     "course", r->course, "results", r->results);
}

static bool is_list_of_ids(const json_t *list)
{
    bool ok = json_is_array(list);
    for (size_t i = 0; ok && i < json_array_size(list); i++)
        ok = json_is_integer(json_array_get(list, i));
    return ok;
}

bool nb_training_record_parse(nb_training_record *r, json_t *json, nb_error *err)
{
    *r = (nb_training_record){.json = json_incref(json)};
    json_int_t version = json_integer_value(json_object_get(json, "version"));
    if (version > VERSION)
        return nb_fail(err, "it has version %lld, but this nibble reads up to %d; use a newer one",
                       version, VERSION);
    int was_prequantized = false, replaces_template = false;
    json_error_t problem;
    if (json_unpack_ex(
            json, &problem, 0,
            "{sI s?s s?s s?s s?s s?i s?{s?s s?s s?s s?b s?o} s?s s?s s?{s?s s?b s?s s?o} s?o s?o "
            "s?o s?o s?o}",
            "version", &version, "merged_onto", &r->merged_onto, "adapter_xxh128", &r->adapter_hash,
            "reference_xxh128", &r->reference_hash, "job", &r->job, "step", &r->step, "base",
            "model", &r->model, "folder", &r->model_folder, "commit", &r->commit, "prequantized",
            &was_prequantized, "digest", &r->digest, "quant", &r->quant, "data", &r->data, "chat",
            "template", &r->chat_template, "replaces_template", &replaces_template, "variables",
            &r->variables, "tokens", &r->template_tokens, "end_tokens", &r->end_tokens, "settings",
            &r->settings, "course", &r->course, "results", &r->results, "added_tokens",
            &r->added_tokens) != 0)
        return nb_fail(err, "it is damaged (%s)" REMEDY, problem.text);
    r->was_prequantized = was_prequantized;
    r->replaces_template = replaces_template;
    if (r->added_tokens && !json_is_object(r->added_tokens))
        return nb_fail(err, "added_tokens is no object" REMEDY);
    return !r->end_tokens || is_list_of_ids(r->end_tokens) ||
           nb_fail(err, "end_tokens is no list of ids" REMEDY);
}

/* The first release kept its record in a line of the card's front matter. */
static void read_card(nb_training_record *record, const char *folder)
{
    char *path = nb_format("%s/README.md", folder);
    nb_buffer text = {0};
    nb_error ignored;
    struct stat status;
    bool is_read = stat(path, &status) == 0 && S_ISREG(status.st_mode) &&
                   nb_read_file(&text, path, MAX_CARD_BYTES, &ignored);
    const char *line = is_read ? strstr(text.data, CARD_KEY) : NULL;
    json_t *card = line ? json_loads(line + strlen(CARD_KEY), JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    const json_t *training = nb_json_get(card, "training"), *chat = nb_json_get(training, "chat");
    json_t *settings = nb_json_get(training, "settings");
    json_t *results = nb_json_get(training, "results");
    if (nb_json_text(card, "adapter_xxh128"))
        *record = (nb_training_record){
            .json = json_incref(card),
            .adapter_hash = nb_json_text(card, "adapter_xxh128"),
            .step = (int32_t)json_integer_value(nb_json_get(results, "steps")),
            .model = nb_json_text(card, "base"),
            .commit = nb_json_text(card, "base_commit"),
            .quant = nb_json_text(settings, "--quant"),
            .was_prequantized = !nb_json_text(settings, "--quant"),
            .chat_template = nb_json_text(chat, "template"),
            .replaces_template = nb_json_text(settings, "--chat-template") != NULL,
            .variables = nb_json_text(chat, "variables"),
            .settings = settings,
            .results = results,
        };
    json_decref(card);
    nb_buffer_free(&text);
    free(path);
}

bool nb_training_record_read(nb_training_record *record, const char *folder, nb_error *err)
{
    *record = (nb_training_record){0};
    char *path = nb_format("%s/" NB_TRAINING_RECORD_FILE, folder);
    bool ok = true;
    if (nb_path_exists(path)) {
        json_t *json = nb_json_read(path, 0, err);
        ok = json && (nb_training_record_parse(record, json, err) || nb_fail_at(err, "%s", path));
        json_decref(json);
    } else {
        read_card(record, folder);
    }
    if (!ok)
        nb_training_record_free(record);
    free(path);
    return ok;
}

bool nb_training_record_is_for(const nb_training_record *record, nb_hash adapter_hash)
{
    return record->adapter_hash &&
           strcmp(record->adapter_hash, nb_hash_hex(adapter_hash).text) == 0;
}

bool nb_training_record_fits(bool *fits, const nb_training_record *record, const char *folder,
                             nb_error *err)
{
    nb_hash hash = {0};
    bool ok = !record->json || nb_peft_hash(&hash, folder, err);
    *fits = ok && nb_training_record_is_for(record, hash);
    return ok;
}

bool nb_training_record_write(const char *folder, const json_t *json, nb_error *err)
{
    char *path = nb_format("%s/" NB_TRAINING_RECORD_FILE, folder);
    char *text = json_dumps(json, JSON_INDENT(2) | JSON_REAL_PRECISION(DBL_DIG));
    NB_ASSERT(text);
    char *lines = nb_format("%s\n", text);
    bool ok = nb_write_file(path, lines, strlen(lines), 0666, err);
    free(lines);
    free(text);
    free(path);
    return ok;
}

void nb_training_record_free(nb_training_record *record)
{
    json_decref(record->json);
    *record = (nb_training_record){0};
}

bool nb_training_record_is_on_quantized(const nb_training_record *record)
{
    return record->merged_onto && strcmp(record->merged_onto, "none") != 0;
}

bool nb_training_record_check_base(const nb_training_record *record, const char *model,
                                   const json_t *digest, nb_error *err)
{
    if (!record->digest || nb_digests_agree(record->digest, digest))
        return true;
    const char *trained_on = record->model_folder ? record->model_folder : record->model;
    return nb_fail(err,
                   "%s has other weights than the adapter was trained on, which were those of "
                   "%.300s%s%.64s; use those, or add --allow-other-base if you mean it",
                   model, trained_on ? trained_on : "another model",
                   record->commit ? " at commit " : "", record->commit ? record->commit : "");
}

bool nb_id_list_has(const json_t *list, json_int_t id)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_integer_value(json_array_get(list, i)) == id)
            return true;
    return false;
}

bool nb_id_list_add(json_t *list, json_int_t id)
{
    return !nb_id_list_has(list, id) && json_array_append_new(list, json_integer(id)) == 0;
}
