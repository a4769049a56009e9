#include "server/job/job.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "job/examples.h"
#include "job/new_tokens.h"
#include "job/saved_tokenizer.h"
#include "job/starting_point.h"
#include "job/untrained_tokens.h"
#include "model/adapter/from_base.h"
#include "model/adapter/peft.h"
#include "tensor/forest.h"

bool nb_is_learner_setting(const char *name)
{
    return nb_choice_find(
               "model|quant|precision|lora-r|lora-alpha|lora-dropout|target-modules|dora|"
               "add-tokens|train-tokens|seed|max-length|micro-batch-tokens|train-on|"
               "template-vars",
               name) >= 0;
}

static bool keep_tokenizer(nb_job *job, nb_error *err)
{
    if (job->settings.add_tokens.count == 0)
        return true;
    const nb_buffer *template = job->settings.rows.chat.template_source;
    json_t *config =
        nb_json_parse(job->config_json.data, job->config_json.size, 0, "config.json", err);
    bool ok = config && nb_save_tokenizer(&job->tokenizer, job->source,
                                          template ? template->data : NULL, config, err);
    json_decref(config);
    return ok;
}

static bool open_model(nb_job *job, const char *checkpoint, const char *commit, nb_error *err)
{
    nb_error ignored; /* a resume can do without it */
    if (checkpoint)
        nb_training_record_read(&job->saved_record, checkpoint, &ignored);
    /* A resume goes on with what the job took over from its first adapter. */
    const char *origin = job->settings.init_adapter;
    origin = origin && job->saved_record.json ? checkpoint : origin;
    job->source = nb_trained_open(job->trained, &job->settings, origin, commit, &job->config,
                                  &job->config_json, err);
    if (!job->source)
        return false;
    job->adapter = nb_initial_adapter(&job->settings, job->source, &job->config, err);
    if (!job->adapter || !keep_tokenizer(job, err))
        return false;
    job->settings.rows.grown_vocab_size = nb_lora_vocab_size(&job->adapter->lora, &job->config);
    if (!nb_job_is_evaluated(&job->settings.eval))
        return true;
    job->best_values =
        nb_try_alloc((size_t)job->adapter->value_count, sizeof(float), "the best adapter", err);
    return job->best_values != NULL;
}

static bool load_held_out(nb_job *job, int thread_count, nb_error *err)
{
    const nb_job_settings *settings = &job->settings;
    nb_data_settings rows = settings->rows;
    rows.objective = job->objective;
    rows.is_held_out = true;
    job->held_out = settings->eval.data.count > 0
                        ? nb_load_examples(job->source, &job->config, settings->eval.data, &rows,
                                           thread_count, err)
                        : nb_dataset_hold_out(job->dataset, settings->eval.fraction,
                                              settings->batches.seed, err);
    if (!job->held_out)
        return false;
    job->eval_batcher =
        nb_evaluation_batcher(job->held_out, &job->config, settings->batches.micro_batch_tokens);
    return true;
}

void nb_job_measure_batches(nb_job *job)
{
    job->limits = nb_batcher_limits(job->batcher);
    if (!job->eval_batcher)
        return;
    nb_micro_batch_limits held_out = nb_batcher_limits(job->eval_batcher);
    job->limits.token_count = NB_MAX(job->limits.token_count, held_out.token_count);
    job->limits.example_length = NB_MAX(job->limits.example_length, held_out.example_length);
    job->limits.fork_count = NB_MAX(job->limits.fork_count, held_out.fork_count);
}

double nb_job_length(const nb_job *job, int32_t max_steps, double epochs)
{
    return max_steps ? max_steps : ceil(epochs * (double)nb_batcher_steps_per_epoch(job->batcher));
}

bool nb_job_has_held_out(const nb_job *job)
{
    return job->eval_batcher && nb_batcher_has_examples(job->eval_batcher);
}

bool nb_job_patience_is_spent(const nb_job *job)
{
    return nb_job_has_held_out(job) &&
           nb_patience_is_spent(&job->settings.eval, job->best, job->steps_done);
}

/* An example is a datum's tokens and its last target. */
void nb_job_set_driven_limits(nb_job *job)
{
    int32_t length = job->settings.rows.max_length + 1;
    int32_t token_count = NB_MAX(job->settings.batches.micro_batch_tokens, length);
    job->limits =
        (nb_micro_batch_limits){token_count, length, nb_most_forks(token_count, token_count)};
}

bool nb_job_load_data(nb_job *job, int thread_count, nb_error *err)
{
    const nb_job_settings *settings = &job->settings;
    job->course = job->saved_course ? json_deep_copy(job->saved_course) : json_object();
    job->settings.rows.pins = job->course;
    job->dataset = nb_load_examples(job->source, &job->config, settings->data, &settings->rows,
                                    thread_count, err);
    if (!job->dataset)
        return false;
    job->objective = nb_objective_of(job->dataset);
    if (!nb_settings_check_objective(settings, job->objective, err) ||
        (nb_job_is_evaluated(&settings->eval) && !load_held_out(job, thread_count, err)) ||
        !nb_dataset_check_columns(job->dataset, job->held_out, settings->rows.columns, err))
        return false;
    job->batcher = nb_batcher_new(job->dataset, &settings->batches,
                                  nb_sharing_of(&job->config, job->adapter->lora.dropout));
    nb_job_measure_batches(job);
    /* A resume cannot change the option. */
    int32_t better_tokens = job->is_resumed ? 0 : nb_batcher_better_tokens(job->batcher);
    if (better_tokens > 0)
        nb_log("examples share a long beginning; --micro-batch-tokens %d would compute it less "
               "often, and take more memory",
               better_tokens);
    double steps = nb_job_length(job, settings->max_steps, settings->epochs);
    if (steps > INT32_MAX)
        return nb_fail(err, "%.0f steps are too many; lower --epochs", steps);
    job->total_steps = (int32_t)steps;
    return true;
}

bool nb_job_keep_reference(nb_job *job, nb_error *err)
{
    if (job->objective != NB_OBJECTIVE_DPO)
        return true;
    job->reference = nb_adapter_zeroed(&job->adapter->lora, &job->config, err);
    if (job->reference)
        memcpy(job->reference->values, job->adapter->values,
               (size_t)job->adapter->value_count * sizeof(float));
    return job->reference != NULL;
}

bool nb_job_prepare_references(nb_job *job, nb_error *err)
{
    if (job->objective != NB_OBJECTIVE_DPO)
        return true;
    int64_t count = nb_dataset_count(job->dataset).example_count +
                    (job->held_out ? nb_dataset_count(job->held_out).example_count : 0);
    if (job->is_resumed)
        return job->references.count == count ||
               nb_fail(err, "the checkpoint lacks the reference losses of this data; remove its "
                            "folder to resume from an earlier one");
    float *values = nb_try_alloc((size_t)count, sizeof *values, "the reference losses", err);
    job->references = (nb_reference_losses){values, values ? count : 0};
    return values && nb_job_keep_reference(job, err);
}

bool nb_job_meet_base(nb_job *job, int thread_count, nb_error *err)
{
    const nb_model_config *config = &job->config;
    const nb_lora *lora = &job->adapter->lora;
    const nb_shard *shards = job->base->shards;
    const char *origin = job->settings.init_adapter;
    if (!nb_lora_check_base(lora, origin, config, shards, err) ||
        (job->dataset && !nb_check_tokens_are_learned(job->dataset, &job->settings, lora,
                                                      job->source, config, shards, err)))
        return false;
    int32_t first_new = nb_first_added_token(job->trained->added_tokens);
    return origin ||
           ((job->is_resumed || nb_adapter_start_from_base(job->adapter, config, shards, first_new,
                                                           thread_count, err)) &&
            (!job->reference || nb_adapter_start_from_base(job->reference, config, shards,
                                                           first_new, thread_count, err)));
}

bool nb_job_has_adapter(const nb_job *job)
{
    return job->is_loaded || job->is_resumed || job->settings.init_adapter ||
           !nb_lora_starts_from_base(&job->adapter->lora);
}

static void log_adapter(const nb_job *job)
{
    const nb_lora *lora = &job->adapter->lora;
    int32_t token_count = NB_MAX(lora->embedding_tokens.count, lora->head_tokens.count);
    char *targets = nb_lora_target_names(lora, &job->config);
    char *tokens = nb_format(" and %d token%s", token_count, nb_plural(token_count));
    nb_log("adapter: %srank %d, alpha %g, %" PRId64 " values, on %s%s",
           lora->use_dora ? "DoRA, " : "", lora->rank, lora->alpha, job->adapter->value_count,
           targets, token_count > 0 ? tokens : "");
    free(tokens);
    free(targets);
    int32_t vocab_size = nb_lora_vocab_size(lora, &job->config);
    if (vocab_size > job->config.vocab_size)
        nb_log("the vocabulary grows from %d to %d tokens", job->config.vocab_size, vocab_size);
}

nb_job *nb_job_open(const nb_job_settings *settings, const char *checkpoint, const char *commit,
                    int thread_count, nb_error *err)
{
    nb_job *job = nb_alloc(1, sizeof *job);
    job->settings = *settings;
    job->trained = nb_alloc(1, sizeof *job->trained);
    pthread_mutex_init(&job->state_lock, NULL);
    bool is_stated = settings->rows.objective != NB_OBJECTIVE_AUTO;
    job->objective = is_stated ? settings->rows.objective : NB_OBJECTIVE_SFT;
    if ((!is_stated || nb_settings_check_objective(settings, job->objective, err)) &&
        open_model(job, checkpoint, commit, err))
        job->optimizer = nb_optimizer_new(job->adapter->value_count, thread_count, err);
    if (!job->optimizer) {
        nb_job_free(job);
        return NULL;
    }
    log_adapter(job);
    return job;
}

void nb_job_free(nb_job *job)
{
    if (!job)
        return;
    json_decref(job->course);
    json_decref(job->saved_course);
    nb_job_snapshot_free(&job->before_update);
    free(job->best_values);
    free(job->references.values);
    nb_adapter_free(job->reference);
    nb_batcher_free(job->eval_batcher);
    nb_dataset_free(job->held_out);
    nb_optimizer_free(job->optimizer);
    nb_adapter_free(job->adapter);
    nb_batcher_free(job->batcher);
    nb_dataset_free(job->dataset);
    nb_buffer_free(&job->config_json);
    nb_tokenizer_texts_free(&job->tokenizer);
    nb_training_record_free(&job->findings);
    nb_training_record_free(&job->saved_record);
    nb_trained_free(job->trained);
    free(job->trained);
    nb_model_source_free(job->source);
    free(job);
}

int32_t nb_job_steps_done(nb_job *job)
{
    pthread_mutex_lock(&job->state_lock);
    int32_t steps = job->steps_done;
    pthread_mutex_unlock(&job->state_lock);
    return steps;
}

const char *nb_job_id(const nb_job *job)
{
    return job->is_resumed || job->is_loaded ? job->identity.text : NULL;
}

json_t *nb_job_course(const nb_job *job)
{
    const json_t *course = job->is_loaded ? job->course : job->saved_course;
    return course ? json_deep_copy(course) : json_object();
}

/* Copies the state of the last finished step, with the lock held. False if that is lost. */
static bool copy_state(nb_job_snapshot *to, nb_job *job, nb_snapshot_kind kind)
{
    size_t size_bytes = (size_t)job->adapter->value_count * sizeof(float);
    const nb_job_snapshot *held = job->before_update.moments ? &job->before_update : NULL;
    const float *latest = held ? held->adapter.values : job->adapter->values;
    to->step = kind == NB_SNAPSHOT_BEST ? job->best.step : job->steps_done;
    to->best = job->best;
    to->drive = job->drive;
    if (to->step > 0 || kind != NB_SNAPSHOT_BEST)
        memcpy(to->adapter.values, kind == NB_SNAPSHOT_BEST ? job->best_values : latest,
               size_bytes);
    if (to->moments)
        memcpy(to->moments, held ? held->moments : nb_optimizer_moments(job->optimizer),
               2 * size_bytes);
    if (to->best_values)
        memcpy(to->best_values, job->best_values, size_bytes);
    if (to->references.values)
        memcpy(to->references.values, job->references.values,
               (size_t)to->references.count * sizeof(float));
    return !job->spoilt || held || kind == NB_SNAPSHOT_BEST;
}

bool nb_job_take_snapshot(nb_job *job, nb_job_snapshot *snapshot, nb_snapshot_kind kind,
                          nb_error *err)
{
    size_t count = (size_t)job->adapter->value_count;
    bool is_whole = kind == NB_SNAPSHOT_WHOLE, with_best = is_whole && job->best_values;
    bool with_moments = is_whole || kind == NB_SNAPSHOT_UPDATED;
    size_t own_count = (with_moments ? 3U + with_best : 1) * count;
    int64_t reference_count = is_whole ? job->references.count : 0;
    float *values = nb_try_alloc(own_count + (size_t)reference_count, sizeof *values,
                                 "a copy of the adapter", err);
    if (!values)
        return false;
    *snapshot = (nb_job_snapshot){
        .adapter = *job->adapter,
        .moments = with_moments ? values + count : NULL,
        .best_values = with_best ? values + 3 * count : NULL,
        .references = {reference_count > 0 ? values + own_count : NULL, reference_count},
    };
    snapshot->adapter.values = values;

    pthread_mutex_lock(&job->state_lock);
    bool usable = copy_state(snapshot, job, kind);
    pthread_mutex_unlock(&job->state_lock);
    if (!usable)
        nb_job_snapshot_free(snapshot);
    return usable || nb_fail(err, "the adapter is not finite; only earlier checkpoints are of use");
}

void nb_job_snapshot_free(nb_job_snapshot *snapshot)
{
    free(snapshot->adapter.values);
    *snapshot = (nb_job_snapshot){0};
}
