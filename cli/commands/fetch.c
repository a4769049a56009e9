#include <stdlib.h>

#include "base/memory.h"
#include "cli/commands/commands.h"
#include "cli/commands/connection.h"
#include "job/output_layout.h"
#include "model/adapter/peft.h"
#include "model/adapter/training_record.h"
#include "model/export/card.h"
#include "model/formats/tensor_files.h"
#include "rpc/messages/job_description.h"

enum { MAX_METRICS_LINE_BYTES = 1024, MAX_TOKENIZER_BYTES = 256 << 20 };

/* The server sends no file names: it fills these, and the files are made here. */
typedef struct {
    bool is_best;
    Nibble__V1__FetchPart *first; /* the header */
    nb_model_config config;
    nb_training_record record;
    nb_adapter *adapter;
    size_t adapter_bytes;
    nb_buffer metrics;
    nb_tokenizer_texts tokenizer;
} result;

static bool fail_as_malformed(nb_error *err)
{
    return nb_fail(err, "what it sent is damaged; try again");
}

static bool take_header(result *r, nb_error *err)
{
    if (r->first->part_case != NIBBLE__V1__FETCH_PART__PART_HEADER)
        return fail_as_malformed(err);
    const Nibble__V1__FetchHeader *header = r->first->header;
    json_t *json = json_loads(header->training_json, 0, NULL);
    bool is_record = json && nb_training_record_parse(&r->record, json, err);
    json_decref(json);
    if (!is_record)
        return fail_as_malformed(err);
    if (nb_config_from_message(&r->config, header->model_config, err))
        r->adapter = nb_adapter_from_message(&r->config, header->lora, err);
    return r->adapter != NULL;
}

static bool take_bytes(result *r, const Nibble__V1__FetchPart *part, nb_error *err)
{
    if (part->part_case == NIBBLE__V1__FETCH_PART__PART_ADAPTER && part->adapter.len > 0) {
        if (part->adapter.len > (size_t)r->adapter->value_count * sizeof(float) - r->adapter_bytes)
            return fail_as_malformed(err);
        memcpy((char *)r->adapter->values + r->adapter_bytes, part->adapter.data,
               part->adapter.len);
        r->adapter_bytes += part->adapter.len;
    } else if (part->part_case == NIBBLE__V1__FETCH_PART__PART_METRICS) {
        nb_buffer_append(&r->metrics, part->metrics.data, part->metrics.len);
    } else if (part->part_case == NIBBLE__V1__FETCH_PART__PART_TOKENIZER) {
        nb_buffer_append(&r->tokenizer.tokenizer, part->tokenizer.data, part->tokenizer.len);
    } else if (part->part_case == NIBBLE__V1__FETCH_PART__PART_TOKENIZER_CONFIG) {
        nb_buffer_append(&r->tokenizer.config, part->tokenizer_config.data,
                         part->tokenizer_config.len);
    }
    return (r->metrics.size <= (size_t)r->first->header->step * MAX_METRICS_LINE_BYTES &&
            r->tokenizer.tokenizer.size + r->tokenizer.config.size <= MAX_TOKENIZER_BYTES) ||
           fail_as_malformed(err);
}

static bool download(result *r, nb_client *client, char *job, nb_error *err)
{
    const ProtobufCMessageDescriptor *type = &nibble__v1__fetch_part__descriptor;
    Nibble__V1__FetchRequest request = NIBBLE__V1__FETCH_REQUEST__INIT;
    request.best = r->is_best;
    request.job = job;
    nb_call *call = nb_client_start(client, NB_METHOD("Fetch"), &request.base, NB_NO_TIMEOUT);
    r->first = nb_call_receive(call, type);
    bool ok = !r->first || take_header(r, err);
    for (Nibble__V1__FetchPart *part; ok && r->first && (part = nb_call_receive(call, type));) {
        ok = take_bytes(r, part, err);
        nb_message_free(part);
    }
    if (!ok) {
        nb_call_discard(call);
        return false;
    }
    if (nb_call_finish(call, err) != NB_RPC_OK)
        return false;
    return (r->first && r->adapter_bytes == (size_t)r->adapter->value_count * sizeof(float) &&
            nb_field_is_hash(r->first->header->adapter_hash,
                             nb_hash_of(r->adapter->values, r->adapter_bytes))) ||
           fail_as_malformed(err);
}

static void report(const result *r, const char *folder)
{
    const Nibble__V1__FetchHeader *header = r->first->header;
    bool knows_total = header->total_steps > 0;
    const char *kind = knows_total && header->step == header->total_steps ? "final" : "latest";
    printf("fetched the %s adapter, after step %u", r->is_best ? "best" : kind, header->step);
    if (knows_total)
        printf(" of %u", header->total_steps);
    printf(", into %s\n", folder);
}

static bool store(const result *r, const char *folder, nb_error *err)
{
    const Nibble__V1__FetchHeader *header = r->first->header;
    nb_card card = {.kind = NB_CARD_ADAPTER,
                    .base = header->model,
                    .commit = *header->model_commit ? header->model_commit : NULL,
                    .summary = header->summary,
                    .record = r->record.json,
                    .tokenizer = r->tokenizer};
    char *metrics_path = nb_format("%s/" NB_METRICS_FILE, folder);
    bool ok = nb_make_directories(folder, err) &&
              nb_write_file(metrics_path, r->metrics.data, r->metrics.size, 0666, err) &&
              nb_card_write(folder, &card, err) &&
              nb_peft_write(folder, r->adapter, &r->config, r->record.model, card.commit, err);
    free(metrics_path);
    if (ok)
        report(r, folder);
    return ok;
}

static bool check_is_for_adapters(const char *folder, nb_error *err)
{
    if (nb_folder_holds(folder, NB_CHECKPOINTS_FOLDER) || nb_output_is_held(folder))
        return nb_fail(err, "%s is a job's own output folder; fetch into another --output", folder);
    /* transformers would from then on load it with the adapter. */
    return !nb_folder_holds_model(folder) ||
           nb_fail(err, "%s holds a base or a merged model; fetch into another --output", folder);
}

/* Whether the fetched metrics start with all of the folder's. */
static bool continues_metrics(const result *r, const char *folder)
{
    char *path = nb_format("%s/" NB_METRICS_FILE, folder);
    nb_buffer old = {0};
    nb_error too_long;
    bool continues = nb_read_file(&old, path, r->metrics.size, &too_long) &&
                     (r->metrics.size == 0 || memcmp(old.data, r->metrics.data, old.size) == 0);
    nb_buffer_free(&old);
    free(path);
    return continues;
}

/* A card of the first release names no job, and neither does an untrained adapter of a loading one.
 */
static bool is_same_job(const result *r, const nb_training_record *old, const char *folder)
{
    if (!old->job)
        return continues_metrics(r, folder);
    return r->record.job && strcmp(old->job, r->record.job) == 0;
}

/* Without weights, a record is a merged model's, or what a fetch left that was cut short. */
static bool check_remains_are_own(const result *r, const char *folder, nb_error *err)
{
    nb_training_record old;
    if (!nb_training_record_read(&old, folder, err))
        return false;
    bool is_own = !old.merged_onto && (!old.job || is_same_job(r, &old, folder));
    const char *what = old.merged_onto ? "a merged model" : "the record of another job";
    nb_training_record_free(&old);
    if (!is_own)
        return nb_fail(err, "%s holds %s; fetch into another --output", folder, what);
    return !nb_folder_holds(folder, NB_METRICS_FILE) || continues_metrics(r, folder) ||
           nb_fail(err, "%s holds the metrics of another job; fetch into another --output", folder);
}

/* Only a later step of the same job may replace an adapter. */
static bool check_nothing_is_lost(const result *r, const char *folder, nb_error *err)
{
    bool has_adapter = nb_folder_holds(folder, NB_PEFT_WEIGHTS_FILE) ||
                       nb_folder_holds(folder, "adapter_model.bin");
    if (!has_adapter)
        return check_remains_are_own(r, folder, err);
    nb_training_record old;
    nb_error unknown;
    bool fits = false;
    bool ok = nb_training_record_read(&old, folder, &unknown) &&
              nb_training_record_fits(&fits, &old, folder, &unknown) && fits &&
              is_same_job(r, &old, folder);
    if (!ok)
        nb_fail(err, "%s holds the adapter of another job; fetch into another --output", folder);
    else if (old.step > r->record.step)
        ok =
            nb_fail(err,
                    "%s holds this job's adapter after step %d, which is later than step %d; fetch "
                    "into another --output",
                    folder, old.step, r->record.step);
    nb_training_record_free(&old);
    return ok;
}

static bool check_no_tokenizer_is_lost(const result *r, const char *folder, nb_error *err)
{
    const char *name = nb_tokenizer_texts_obstacle(folder, &r->tokenizer);
    return !name || nb_fail(err,
                            "%s holds a %s that the adapter's own would replace; move it, or fetch "
                            "into another --output",
                            folder, name);
}

bool nb_run_fetch(const nb_options *options, nb_error *err)
{
    if (!check_is_for_adapters(options->output, err))
        return false;
    result r = {.is_best = options->best};
    nb_connection connection;
    bool ok = nb_connection_open(&connection, options, err) &&
              (download(&r, connection.client, nb_job_field(options), err) ||
               nb_connection_fail(&connection, err)) &&
              check_nothing_is_lost(&r, options->output, err) &&
              check_no_tokenizer_is_lost(&r, options->output, err) &&
              store(&r, options->output, err);
    nb_connection_close(&connection);
    nb_buffer_free(&r.metrics);
    nb_tokenizer_texts_free(&r.tokenizer);
    nb_training_record_free(&r.record);
    nb_adapter_free(r.adapter);
    nb_message_free(r.first);
    return ok;
}
