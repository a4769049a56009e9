#include "server/storage/final_adapters.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "model/adapter/peft.h"
#include "model/formats/tensor_files.h"
#include "server/storage/job_card.h"

static const char *const file_names[] = {
    NB_TRAINING_RECORD_FILE,  NB_CARD_FILE,        NB_LOSS_PLOT_FILE,   NB_TOKENIZER_FILE,
    NB_TOKENIZER_CONFIG_FILE, NB_PEFT_CONFIG_FILE, NB_PEFT_WEIGHTS_FILE};

/* One of the two adapters that a job leaves. */
typedef struct {
    const char *name; /* of its folder in the output, or NULL for the output itself */
    int32_t step;     /* 0 if the job has none yet */
    float *values;
} result;

static result last_of(const nb_job *job)
{
    return (result){NULL, job->steps_done, job->adapter->values};
}

static result best_of(const nb_job *job)
{
    return (result){NB_BEST_FOLDER, job->best.step, job->best_values};
}

/* -- What is there -- */

/* PEFT may also have left its weights as a pickle. */
static bool holds_weights(const char *folder)
{
    return nb_folder_holds(folder, NB_PEFT_WEIGHTS_FILE) ||
           nb_folder_holds(folder, "adapter_model.bin");
}

typedef enum {
    NOTHING,
    SAME,    /* the job's own, as it would write it */
    EARLIER, /* the job's own, and no loss if it is replaced */
    LATER,   /* the job's own, from beyond its checkpoint */
    FOREIGN, /* its record names another job */
    UNKNOWN, /* damaged, or without a record that names a job */
} finding;

typedef struct {
    bool is_recorded;
    nb_hash_text job; /* empty if the record names none */
    json_int_t step;
} origin;

/* A card of the first release names no job, but has its step's loss to fifteen digits. */
static bool has_own_loss(const nb_training_record *record, nb_output_folder *output)
{
    const json_t *loss = json_object_get(record->results, "loss");
    double own = nb_output_folder_find_step(output, record->step).loss;
    return own > 0 && fabs(json_number_value(loss) - own) <= 1e-14 * own;
}

static origin read_origin(const char *folder, const nb_adapter *adapter, const nb_job *job,
                          nb_output_folder *output)
{
    nb_training_record record;
    nb_error unused;
    origin found = {0};
    if (nb_training_record_read(&record, folder, &unused) &&
        nb_training_record_is_for(&record, nb_adapter_hash(adapter))) {
        found = (origin){.is_recorded = true, .step = record.step};
        const char *id = !record.job && has_own_loss(&record, output) ? nb_job_id(job) : record.job;
        snprintf(found.job.text, sizeof found.job.text, "%s", id ? id : "");
    }
    nb_training_record_free(&record);
    return found;
}

static bool is_equal(const nb_adapter *found, const nb_job *job, result wanted)
{
    const nb_adapter *own = job->adapter;
    return wanted.step > 0 && nb_loras_are_alike(&found->lora, &own->lora) &&
           memcmp(found->values, wanted.values, (size_t)own->value_count * sizeof(float)) == 0;
}

static finding judge(const nb_adapter *found, origin from, const nb_job *job, result wanted)
{
    bool is_named = from.job.text[0], is_own = strcmp(from.job.text, nb_job_id(job)) == 0;
    if (is_equal(found, job, wanted))
        return from.is_recorded ? SAME : EARLIER;
    if (!is_own)
        return is_named ? FOREIGN : UNKNOWN;
    if (from.step == wanted.step)
        return UNKNOWN;
    return from.step < wanted.step ? EARLIER : LATER;
}

static finding inspect(const nb_job *job, nb_output_folder *output, result wanted)
{
    char *folder = nb_output_folder_path(output, wanted.name);
    nb_error unused;
    finding seen = holds_weights(folder) ? UNKNOWN : NOTHING;
    nb_adapter *found = seen == NOTHING ? NULL : nb_peft_read(folder, &job->config, &unused);
    if (found)
        seen = judge(found, read_origin(folder, found, job, output), job, wanted);
    nb_adapter_free(found);
    free(folder);
    return seen;
}

static bool refuse_fresh(const nb_output_folder *output, bool is_best, nb_error *err)
{
    return nb_fail(err,
                   "%s already holds an adapter%s, and no checkpoint to resume from; choose "
                   "another --output, where --init-adapter can start from this adapter",
                   nb_output_folder_name(output), is_best ? " in " NB_BEST_FOLDER "/" : "");
}

static bool refuse_tokenizer(const nb_output_folder *output, const char *name, bool is_best,
                             nb_error *err)
{
    return nb_fail(err,
                   "%s holds %s%s, which the tokenizer with the new tokens would replace; move it, "
                   "or choose another --output",
                   nb_output_folder_name(output), is_best ? NB_BEST_FOLDER "/" : "", name);
}

bool nb_final_adapters_check_fresh(const nb_output_folder *output, const nb_job_settings *settings,
                                   nb_error *err)
{
    char *last = nb_output_folder_path(output, NULL),
         *best = nb_output_folder_path(output, NB_BEST_FOLDER);
    /* Its card would be replaced, and transformers would from then on load it with the adapter. */
    bool has_model = nb_folder_holds_model(last);
    const char *tokenizer = nb_has_tokenizer(last) ? NB_TOKENIZER_FILE
                            : nb_folder_holds(last, NB_TOKENIZER_CONFIG_FILE)
                                ? NB_TOKENIZER_CONFIG_FILE
                                : NULL;
    bool may_own_best = nb_job_is_evaluated(&settings->eval) &&
                        !(settings->init_adapter && nb_is_same_file(settings->init_adapter, best));
    bool has_last = holds_weights(last) || nb_folder_holds(last, NB_PEFT_CONFIG_FILE) ||
                    nb_folder_holds(last, NB_TRAINING_RECORD_FILE);
    bool is_free = !has_last && (may_own_best || !holds_weights(best));
    free(best);
    free(last);
    if (has_model)
        return nb_fail(err, "%s holds a model; give the adapter a folder of its own as --output",
                       nb_output_folder_name(output));
    if (!is_free)
        return refuse_fresh(output, !has_last, err);
    return !tokenizer || settings->add_tokens.count == 0 ||
           refuse_tokenizer(output, tokenizer, false, err);
}

/* Only now are the tokens of an --init-adapter known, and a best/ from before a kill told from
 * somebody's own. */
static bool check_no_tokenizer_is_lost(const nb_job *job, const nb_output_folder *output,
                                       result wanted, nb_error *err)
{
    char *folder = nb_output_folder_path(output, wanted.name);
    const char *name = nb_tokenizer_texts_obstacle(folder, &job->tokenizer);
    free(folder);
    return !name || refuse_tokenizer(output, name, wanted.name != NULL, err);
}

bool nb_final_adapters_check_own(const nb_job *job, nb_output_folder *output, nb_error *err)
{
    finding best = inspect(job, output, best_of(job));
    /* A job that was killed as it wrote best/ has left at least the line of its first step. */
    if (job->steps_done == 0) {
        if (best == FOREIGN || (best == UNKNOWN && nb_output_folder_find_step(output, 1).step == 0))
            return refuse_fresh(output, true, err);
        return check_no_tokenizer_is_lost(job, output, last_of(job), err) &&
               (!nb_job_is_evaluated(&job->settings.eval) ||
                check_no_tokenizer_is_lost(job, output, best_of(job), err));
    }
    if (best != FOREIGN && inspect(job, output, last_of(job)) != FOREIGN)
        return true;
    return nb_fail(err,
                   "the adapter in %s%s is from another job than the checkpoints there; move it "
                   "elsewhere to resume",
                   best == FOREIGN ? NB_BEST_FOLDER "/ of " : "", nb_output_folder_name(output));
}

static nb_hash hash_weights(const char *folder)
{
    char *path = nb_format("%s/" NB_PEFT_WEIGHTS_FILE, folder);
    nb_hash hash = {0};
    size_t size_bytes;
    nb_error unused;
    nb_hash_file(&hash, &size_bytes, path, &unused);
    free(path);
    return hash;
}

bool nb_final_adapters_is_whole(const nb_job *job, nb_output_folder *output, const char *checkpoint)
{
    char *folder = nb_output_folder_path(output, NULL);
    bool whole = nb_hash_equal(hash_weights(folder), hash_weights(checkpoint)) &&
                 (job->tokenizer.tokenizer.size == 0 || nb_has_tokenizer(folder)) &&
                 inspect(job, output, last_of(job)) == SAME &&
                 (job->best.step == 0 || inspect(job, output, best_of(job)) == SAME);
    free(folder);
    return whole;
}

/* -- Writing -- */

/* The weights move, last. The rest is copied, since a README.md may be the user's own. */
static bool set_file_aside(const char *from, const char *to, const char *name, nb_error *err)
{
    char *source = nb_format("%s/%s", from, name), *copy = nb_format("%s/%s", to, name);
    nb_buffer content = {0};
    bool ok = !nb_path_exists(source) ||
              (strcmp(name, NB_PEFT_WEIGHTS_FILE) == 0
                   ? rename(source, copy) == 0 || nb_fail_errno(err, "cannot move %s", source)
                   : nb_read_file(&content, source, SIZE_MAX, err) &&
                         nb_write_file(copy, content.data, content.size, 0666, err));
    nb_buffer_free(&content);
    free(copy);
    free(source);
    return ok;
}

static bool set_aside(const char *folder, const nb_output_folder *output, nb_error *err)
{
    char *aside = nb_output_folder_make_set_aside(output, err);
    bool ok = aside != NULL;
    for (size_t i = 0; ok && i < NB_COUNT(file_names); i++)
        ok = set_file_aside(folder, aside, file_names[i], err);
    if (ok) {
        char *from = nb_output_folder_shown(output, folder),
             *to = nb_output_folder_shown(output, aside);
        nb_warn("the adapter in %s is damaged, or not what this job's checkpoint holds; it is "
                "kept in %s",
                from, to);
        free(to);
        free(from);
    }
    free(aside);
    return ok;
}

/* One that was put there or edited since the job began. */
static bool set_tokenizer_aside(const char *folder, const nb_job *job,
                                const nb_output_folder *output, nb_error *err)
{
    const char *name = nb_tokenizer_texts_obstacle(folder, &job->tokenizer);
    if (!name)
        return true;
    char *aside = nb_output_folder_make_set_aside(output, err);
    bool ok = aside && set_file_aside(folder, aside, NB_TOKENIZER_FILE, err) &&
              set_file_aside(folder, aside, NB_TOKENIZER_CONFIG_FILE, err);
    if (ok) {
        char *from = nb_output_folder_shown(output, folder),
             *to = nb_output_folder_shown(output, aside);
        nb_warn("the %s in %s is not this job's; it is kept in %s", name, from, to);
        free(to);
        free(from);
    }
    free(aside);
    return ok;
}

/* What a kill left half written would otherwise be published with the adapter. */
static void remove_if_draft(void *folder, const char *name)
{
    for (size_t i = 0; i < NB_COUNT(file_names); i++) {
        size_t length = strlen(file_names[i]);
        if (strncmp(name, file_names[i], length) != 0 || !nb_is_temporary_suffix(name + length))
            continue;
        char *path = nb_format("%s/%s", (const char *)folder, name);
        unlink(path);
        free(path);
    }
}

/* The weights come last, since they are what says that an adapter is there. */
static bool write_adapter(const char *folder, const nb_job *job, nb_output_folder *output,
                          result wanted, nb_error *err)
{
    nb_adapter adapter = *job->adapter;
    adapter.values = wanted.values;
    nb_card card = nb_job_card(job, output, &adapter, wanted.step);
    bool ok = nb_make_directories(folder, err) && nb_card_write(folder, &card, err) &&
              nb_peft_write(folder, &adapter, &job->config, job->settings.model, card.commit, err);
    nb_job_card_free(&card);
    return ok;
}

static bool put(const nb_job *job, nb_output_folder *output, result wanted, nb_error *err)
{
    if (!nb_output_folder_hold(output, err))
        return false;
    finding seen = inspect(job, output, wanted);
    if (seen == LATER && job->steps_done < job->total_steps)
        return true;
    char *folder = nb_output_folder_path(output, wanted.name);
    bool may_replace = seen == NOTHING || seen == SAME || seen == EARLIER;
    bool ok = nb_list_folder(folder, remove_if_draft, folder, err) &&
              (may_replace ? wanted.step == 0 || set_tokenizer_aside(folder, job, output, err)
                           : set_aside(folder, output, err)) &&
              (wanted.step == 0 || write_adapter(folder, job, output, wanted, err));
    free(folder);
    return ok || nb_output_folder_fail(output, err);
}

bool nb_final_adapters_write_best(const nb_job *job, nb_output_folder *output, nb_error *err)
{
    return !nb_job_is_evaluated(&job->settings.eval) || put(job, output, best_of(job), err);
}

bool nb_final_adapters_write(const nb_job *job, nb_output_folder *output, nb_error *err)
{
    if (!nb_final_adapters_write_best(job, output, err) || !put(job, output, last_of(job), err))
        return false;
    char *held = nb_output_folder_path(output, NULL),
         *folder = nb_output_folder_shown(output, held);
    if (job->best.step > 0)
        nb_log(
            "the lowest eval loss was %.4f, after step %d; that adapter is in %s/" NB_BEST_FOLDER,
            job->best.loss, job->best.step, folder);
    double initial_loss = nb_output_folder_history(output).initial_eval_loss;
    if (job->best.step > 0 && initial_loss > 0 && job->best.loss >= initial_loss)
        nb_warn("training did not lower the eval loss, which was %.4f before step 1", initial_loss);
    nb_log("wrote the adapter to %s", folder);
    free(folder);
    free(held);
    return true;
}
