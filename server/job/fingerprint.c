#include "server/job/fingerprint.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "job/setting_table.h"
#include "text/chat/json_fields.h"

#define SETTINGS "settings"
#define CONTENTS "contents"

/* What is known by its hash. Checkpoints hold the keys, so a key never changes. A content that is
 * added must be left out of any job that has no use for it, or no older checkpoint would resume. */
typedef enum { CONFIG, HAS_EVAL_DATA, INITIAL_ADAPTER, DATA, HELD_OUT, WEIGHTS } content;

static const struct {
    const char *key, *words;
} contents[] = {
    [CONFIG] = {"config", "the config.json of --model"},
    [HAS_EVAL_DATA] = {"has_eval_data", "whether there is --eval-data"},
    [INITIAL_ADAPTER] = {"initial_adapter", "the initial adapter (--init-adapter)"},
    [DATA] = {"data", "the content of --data"},
    [HELD_OUT] = {"held_out", "the held-out data"},
    [WEIGHTS] = {"weights", "the weights of --model"},
};

/* Consumes the value. */
static void add(json_t *fingerprint, content what, json_t *value)
{
    json_object_set_new(json_object_get(fingerprint, CONTENTS), contents[what].key, value);
}

static json_t *hash_text(nb_hash hash)
{
    return json_string(nb_hash_hex(hash).text);
}

static json_t *finish_hash(nb_hasher *hasher)
{
    json_t *text = hash_text(nb_hasher_result(hasher));
    nb_hasher_free(hasher);
    return text;
}

/* Of the tokens and masks, so a change of tokenizer shows too, and a change of line endings not. */
static json_t *hash_examples(const nb_dataset *dataset)
{
    nb_hasher *hasher = nb_hasher_new();
    for (int64_t i = 0, count = nb_dataset_count(dataset).example_count; i < count; i++) {
        nb_example example = nb_dataset_example(dataset, i);
        nb_hasher_add(hasher, &example.length, sizeof example.length);
        nb_hasher_add(hasher, example.tokens, (size_t)example.length * sizeof *example.tokens);
        nb_hasher_add(hasher, example.is_target, (size_t)example.length);
    }
    return finish_hash(hasher);
}

/* Checkpoints hold the hash of this form: a byte for each layer, with a bit for each of Llama's
 * modules. Any other goes by its name. */
static void add_targets(nb_hasher *hasher, const nb_parameters *table, int32_t layer_count)
{
    uint8_t bytes[NB_MAX_LAYERS] = {0};
    for (int32_t i = 0; i < table->count; i++) {
        const nb_parameter *p = &table->items[i];
        if (p->module <= NB_DOWN_PROJ)
            bytes[p->layer] |= (uint8_t)(1U << p->module);
        else
            nb_hasher_add(hasher, p->name.text, strlen(p->name.text) + 1);
    }
    nb_hasher_add(hasher, bytes, (size_t)layer_count);
}

static json_t *hash_adapter(const nb_adapter *adapter, int32_t layer_count)
{
    nb_hasher *hasher = nb_hasher_new();
    nb_hasher_add(hasher, &adapter->lora.use_rslora, sizeof adapter->lora.use_rslora);
    add_targets(hasher, &adapter->parameters, layer_count);
    const nb_trained_tokens *lists[] = {&adapter->lora.embedding_tokens,
                                        &adapter->lora.head_tokens};
    for (size_t i = 0; i < NB_COUNT(lists); i++)
        nb_hasher_add(hasher, lists[i]->ids, (size_t)lists[i]->count * sizeof(int32_t));
    nb_hasher_add(hasher, adapter->values, (size_t)adapter->value_count * sizeof(float));
    return finish_hash(hasher);
}

static json_t *settings_of(const nb_job *job)
{
    return nb_settings_for_fingerprint(&job->settings, job->objective, &job->adapter->lora,
                                       &job->config);
}

static json_t *default_settings(const nb_model_config *config)
{
    nb_job_settings defaults = nb_settings_defaults();
    nb_lora lora = {.rank = defaults.lora_rank, .alpha = defaults.lora_alpha};
    nb_error unused;
    bool has_targets = nb_lora_set_targets(&lora, config, defaults.target_modules, &unused);
    NB_ASSERT(has_targets);
    json_t *settings = nb_settings_for_fingerprint(&defaults, NB_OBJECTIVE_SFT, &lora, config);
    nb_settings_free(&defaults);
    return settings;
}

json_t *nb_fingerprint_of_job(const nb_job *job)
{
    json_t *fingerprint = json_pack("{so s{}}", SETTINGS, settings_of(job), CONTENTS);
    add(fingerprint, CONFIG, hash_text(nb_hash_of(job->config_json.data, job->config_json.size)));
    add(fingerprint, HAS_EVAL_DATA, json_boolean(job->settings.eval.data.count > 0));
    add(fingerprint, INITIAL_ADAPTER, hash_adapter(job->adapter, job->config.layer_count));
    return fingerprint;
}

void nb_fingerprint_add_data(json_t *fingerprint, const nb_job *job)
{
    json_object_set_new(fingerprint, SETTINGS, settings_of(job)); /* with the data's objective */
    add(fingerprint, DATA, hash_examples(job->dataset));
    add(fingerprint, HELD_OUT, job->held_out ? hash_examples(job->held_out) : json_string(""));
}

nb_hash nb_fingerprint_weights(const nb_packed_model *base)
{
    nb_hasher *hasher = nb_hasher_new();
    for (int32_t i = 0; i < base->shard_count; i++)
        nb_hasher_add(hasher, &base->shards[i].hash, sizeof(nb_hash));
    nb_hash hash = nb_hasher_result(hasher);
    nb_hasher_free(hasher);
    return hash;
}

void nb_fingerprint_add_base(json_t *fingerprint, const nb_packed_model *base)
{
    add(fingerprint, WEIGHTS, hash_text(nb_fingerprint_weights(base)));
}

bool nb_fingerprints_share_base(const json_t *a, const json_t *b)
{
    const char *key = contents[WEIGHTS].key;
    return json_equal(json_object_get(json_object_get(a, CONTENTS), key),
                      json_object_get(json_object_get(b, CONTENTS), key));
}

nb_hash_text nb_fingerprint_id(const json_t *fingerprint, const nb_model_config *config)
{
    /* Ids that are stored count these even at their defaults, so this list never changes. */
    static const char always_counted[] =
        " --quant --max-length --batch-size --micro-batch-tokens --no-shuffle --lora-r "
        "--lora-alpha --lora-dropout --target-modules --epochs --max-steps --learning-rate "
        "--lr-scheduler --warmup-steps --weight-decay --max-grad-norm --eval-fraction "
        "--eval-steps --patience --seed ";
    json_t *settings = json_copy(json_object_get(fingerprint, SETTINGS));
    json_t *defaults = default_settings(config), *value;
    const char *key;
    json_object_foreach (defaults, key, value)
        if (!nb_key_is_in(always_counted, nb_slice_of_text(key)) &&
            json_equal(value, json_object_get(settings, key)))
            json_object_del(settings, key);
    json_decref(defaults);

    json_t *parts = json_pack("[o?O?]", settings, json_object_get(fingerprint, CONTENTS));
    char *text = json_dumps(parts, JSON_SORT_KEYS);
    nb_hash_text id = nb_hash_hex(nb_hash_of(text, strlen(text)));
    free(text);
    json_decref(parts);
    return id;
}

/* -- One that was saved -- */

void nb_fingerprint_add_defaults(json_t *saved, const nb_model_config *config)
{
    json_t *settings = default_settings(config);
    json_object_update(settings, json_object_get(saved, SETTINGS));
    json_object_set_new(saved, SETTINGS, settings);
}

nb_objective nb_fingerprint_objective(const json_t *saved)
{
    const char *name = nb_json_text(json_object_get(saved, SETTINGS), "--objective");
    return name && strcmp(name, "dpo") == 0 ? NB_OBJECTIVE_DPO : NB_OBJECTIVE_SFT;
}

int32_t nb_fingerprint_length(const json_t *saved, const nb_job *job)
{
    const json_t *settings = json_object_get(saved, SETTINGS);
    double length =
        nb_job_length(job, (int32_t)json_integer_value(json_object_get(settings, "--max-steps")),
                      json_number_value(json_object_get(settings, "--epochs")));
    return (int32_t)NB_MIN(length, INT32_MAX);
}

/* Describes the last setting of that effect which differs, since --max-steps overrides --epochs. */
static bool settings_differ(nb_error *description, const json_t *saved, const json_t *current,
                            nb_setting_effect effect)
{
    bool differ = false;
    const char *key;
    json_t *value;
    json_object_foreach (json_object_get(current, SETTINGS), key, value) {
        const json_t *old = json_object_get(json_object_get(saved, SETTINGS), key);
        if (nb_setting_find(key + strlen("--"))->effect != effect || json_equal(old, value))
            continue;
        size_t flags = JSON_ENCODE_ANY | JSON_REAL_PRECISION(15);
        char *was = json_dumps(old, flags), *is = json_dumps(value, flags);
        nb_fail(description, "%s was %s and is now %s", key, was, is);
        free(was);
        free(is);
        differ = true;
    }
    return differ;
}

nb_difference nb_fingerprint_compare(nb_error *description, const json_t *saved,
                                     const json_t *current)
{
    const char *key;
    json_t *value;
    json_object_foreach (json_object_get(saved, SETTINGS), key, value) {
        if (!json_object_get(json_object_get(current, SETTINGS), key)) {
            nb_fail(description, "%.64s", key);
            return NB_UNKNOWN_SETTING;
        }
    }
    if (settings_differ(description, saved, current, NB_DECIDES_ADAPTER))
        return NB_OTHER_SETTING;
    for (size_t i = 0; i < NB_COUNT(contents); i++) {
        const json_t *old = json_object_get(json_object_get(saved, CONTENTS), contents[i].key);
        value = json_object_get(json_object_get(current, CONTENTS), contents[i].key);
        if (value && !json_equal(old, value)) {
            nb_fail(description, "there is a change in %s", contents[i].words);
            return i == DATA || i == HELD_OUT ? NB_OTHER_EXAMPLES : NB_OTHER_CONTENT;
        }
    }
    return settings_differ(description, saved, current, NB_DECIDES_LENGTH) ? NB_OTHER_LENGTH
                                                                           : NB_NO_DIFFERENCE;
}
