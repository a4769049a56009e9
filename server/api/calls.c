#include "server/api/calls.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/wording.h"
#include "server/api/call_journal.h"
#include "server/api/frozen.h"
#include "server/api/loss_batch.h"
#include "server/api/named_states.h"
#include "server/storage/final_adapters.h"
#include "server/storage/saved_job.h"
#include "tensor/fixed_point.h"

enum {
    /* Whatever the job's own settings, a step is saved once the journal has gained this much. A
     * call counts as at least a 1,024th of it. So neither the journal nor a replay grows without
     * bound. */
    MAX_UNSAVED_BYTES = 256 << 20,
    MIN_CALL_BYTES = MAX_UNSAVED_BYTES / 1024,
};

/* What the calls since the last update have added to the gradient. */
typedef struct {
    bool has_gradient;
    nb_loss_total loss;
    int64_t token_count, computed_count;
    int worker_count;
} pending_step;

struct nb_calls {
    const nb_live_job *live;
    nb_job *job;
    nb_learner *learner;
    const char *root;
    char *journal_folder, *frozen_folder;
    bool is_replaying;

    uint64_t count;
    nb_hash last_hash;
    nb_buffer last_answer;
    uint64_t saved_count; /* the calls in the newest checkpoint, when the journal was last pruned */
    size_t unsaved_bytes; /* about what the journal has gained since */

    pending_step pending;
    int64_t *addend; /* a call's own gradient, once there is one to add it to; zero between calls */
    nb_adapter *other; /* frozen, or a state's; or NULL */
    char *other_name;
};

static size_t value_count(const nb_calls *c)
{
    return (size_t)c->job->adapter->value_count;
}

/* -- Rounds -- */

/* Even one without a micro-batch waits out a pause. */
static nb_rpc_code run_round(nb_calls *c, nb_open_step round, const nb_adapter *adapter,
                             int64_t *gradient, nb_error *err)
{
    int64_t unused_loss = 0;
    round.number = (int32_t)((c->count + 1) % INT32_MAX); /* which keys dropout */
    nb_learner_start_round(c->learner, round, adapter);
    if (nb_learner_collect(c->learner, gradient, &unused_loss, err))
        return NB_RPC_OK;
    return nb_exchange_ending(c->live->exchange) == NB_RUNNING
               ? NB_RPC_FAILED_PRECONDITION
               : nb_refuse(err, NB_RPC_UNAVAILABLE, "the job has been ended");
}

static nb_rpc_code await_resume(nb_calls *c, nb_error *err)
{
    const nb_open_step nothing = {.batch = &(nb_batch){0}, .work = NB_WORK_LOSS};
    return run_round(c, nothing, c->job->adapter, NULL, err);
}

static nb_rpc_code load_other(nb_calls *c, const Nibble__V1__Weights *weights, nb_error *err)
{
    nb_adapter_free(c->other);
    if (*weights->state) {
        nb_loaded_state state;
        nb_rpc_code code = nb_state_load(&state, c->root, weights->state, false, c->live, err);
        c->other = state.adapter;
        return code;
    }
    c->other = nb_adapter_zeroed(&c->job->adapter->lora, &c->job->config, err);
    return c->other ? nb_frozen_read(c->other, c->frozen_folder, weights->frozen, err)
                    : NB_RPC_INTERNAL;
}

static nb_rpc_code find_weights(nb_calls *c, const nb_adapter **adapter,
                                const Nibble__V1__Weights *weights, nb_error *err)
{
    *adapter = c->job->adapter;
    if (!weights || (!weights->frozen && !*weights->state))
        return NB_RPC_OK;
    if (weights->frozen && *weights->state)
        return nb_refuse(err, NB_RPC_INVALID_ARGUMENT,
                         "name a frozen adapter or a state, not both");
    /* A freeze may have been written, and the server killed before it counted. */
    if (weights->frozen > c->count)
        return nb_refuse(err, NB_RPC_NOT_FOUND, "no call has frozen that adapter yet");
    uint64_t version =
        weights->frozen ? weights->frozen : nb_state_stamp(c->root, weights->state, c->live);
    char *name = nb_format("%" PRIu64 " %s", version, weights->state);
    nb_rpc_code code = NB_RPC_OK;
    if (!c->other_name || strcmp(name, c->other_name) != 0) {
        nb_learner_forget_adapter(c->learner);
        code = load_other(c, weights, err);
    }
    free(c->other_name);
    c->other_name = code == NB_RPC_OK ? nb_strdup(name) : NULL;
    free(name);
    *adapter = c->other;
    return code;
}

/* -- Calls that change nothing -- */

static nb_rpc_code forward(nb_calls *c, const nb_learn_call *call, nb_buffer *answer, nb_error *err)
{
    const Nibble__V1__Forward *request = call->header->forward;
    nb_loss_batch data;
    if (!nb_loss_batch_make(&data, call, request->loss, false, c->job, err))
        return NB_RPC_INVALID_ARGUMENT;
    const nb_adapter *adapter;
    nb_rpc_code code = find_weights(c, &adapter, request->weights, err);
    if (code == NB_RPC_OK)
        code = run_round(c, (nb_open_step){.batch = &data.batch, .work = NB_WORK_LOSS}, adapter,
                         NULL, err);
    if (code == NB_RPC_OK)
        nb_answer_add_result(answer, c->job->steps_done, nb_loss_batch_answer(&data, answer).sum,
                             0);
    nb_batch_free(&data.batch);
    return code;
}

nb_rpc_code nb_calls_sample(nb_calls *calls, const nb_sample_batch *samples,
                            const Nibble__V1__Weights *weights, nb_error *err)
{
    const nb_open_step round = {
        .batch = &samples->batch, .work = NB_WORK_SAMPLE, .terms = samples->terms};
    const nb_adapter *adapter;
    nb_rpc_code code = find_weights(calls, &adapter, weights, err);
    if (code == NB_RPC_OK)
        code = run_round(calls, round, adapter, NULL, err);
    nb_exchange_finish_step(calls->live->exchange, calls->job->steps_done);
    return code;
}

/* -- Numbered calls. Each does all that can fail, is recorded, and only then changes the job. -- */

static nb_rpc_code record(nb_calls *c, const nb_learn_call *call, nb_error *err)
{
    c->unsaved_bytes += NB_MAX(call->frames.size, (size_t)MIN_CALL_BYTES);
    if (c->is_replaying || nb_call_journal_write(c->journal_folder, c->count + 1, call, err))
        return NB_RPC_OK;
    nb_call_journal_remove(c->journal_folder, c->count + 1);
    nb_fail_at(err, "the server cannot record the call");
    return NB_RPC_INTERNAL;
}

static bool sums_fit(const int64_t *a, const int64_t *b, size_t count)
{
    bool overflows = false;
    for (size_t i = 0; i < count; i++) {
        int64_t sum;
        overflows |= __builtin_add_overflow(a[i], b[i], &sum);
    }
    return !overflows;
}

static nb_rpc_code add_gradient(nb_calls *c, const nb_loss_batch *data, nb_error *err)
{
    bool is_first = !c->pending.has_gradient;
    if (!is_first && !c->addend)
        c->addend = nb_try_alloc(value_count(c), sizeof *c->addend, "a second gradient", err);
    int64_t *gradient = nb_learner_gradient(c->learner), *own = is_first ? gradient : c->addend;
    if (!own)
        return NB_RPC_INTERNAL;
    const nb_open_step round = {.batch = &data->batch,
                                .work = NB_WORK_GRADIENT,
                                .terms = {.is_summed = true, .policy = data->policy}};
    nb_rpc_code code = run_round(c, round, c->job->adapter, own, err);
    if (code == NB_RPC_OK && !is_first && !sums_fit(gradient, own, value_count(c)))
        code = nb_refuse(
            err, NB_RPC_FAILED_PRECONDITION,
            "with the calls before it, the gradient is too large to sum; scale the weights "
            "down, or take a step first");
    if (code == NB_RPC_OK)
        code = record(c, data->call, err);
    if (code == NB_RPC_OK && !is_first)
        nb_add_exactly(gradient, own, (int64_t)value_count(c));
    if (code != NB_RPC_OK || !is_first)
        memset(own, 0, value_count(c) * sizeof *own);
    return code;
}

static nb_rpc_code forward_backward(nb_calls *c, const nb_learn_call *call, nb_buffer *answer,
                                    nb_error *err)
{
    nb_loss_batch data;
    if (!nb_loss_batch_make(&data, call, call->header->forward_backward, true, c->job, err))
        return NB_RPC_INVALID_ARGUMENT;
    pending_step *pending = &c->pending;
    if (!pending->has_gradient)
        nb_learner_start_clock(c->learner);
    nb_rpc_code code = add_gradient(c, &data, err);
    if (code == NB_RPC_OK) {
        nb_loss_total loss = nb_loss_batch_answer(&data, answer);
        nb_answer_add_result(answer, c->job->steps_done, loss.sum, 0);
        pending->has_gradient = true;
        pending->loss.sum += loss.sum;
        pending->loss.term_count += loss.term_count;
        pending->token_count += call->token_count;
        pending->computed_count += data.batch.row_count;
        pending->worker_count =
            NB_MAX(pending->worker_count, nb_exchange_contributor_count(c->live->exchange));
    }
    nb_batch_free(&data.batch);
    return code;
}

static bool is_between(double value, double low, double high)
{
    return value >= low && value <= high;
}

/* Within these bounds, a finite gradient gives a finite update. */
static bool read_adam(nb_adam *adam, const Nibble__V1__AdamParams *given, nb_error *err)
{
    *adam = (nb_adam){given->learning_rate, given->beta1,        given->beta2,
                      given->epsilon,       given->weight_decay, given->max_gradient_norm};
    return (is_between(adam->learning_rate, 0, 100) && is_between(adam->beta1, 0, 0.999999) &&
            is_between(adam->beta2, 0, 0.999999) && is_between(adam->epsilon, 1e-20, 1e6) &&
            is_between(adam->weight_decay, 0, 1e9) &&
            adam->weight_decay * adam->learning_rate <= 1 &&
            is_between(adam->max_gradient_norm, 0, 1e30)) ||
           nb_fail(err, "Adam needs a learning rate from 0 to 100, betas from 0 to 0.999999, an "
                        "epsilon from 1e-20 to 1e6, a weight decay from 0 to 1 / the rate, and a "
                        "clipping norm of 0 or more");
}

static void note_oldest(void *oldest, const char *name)
{
    char **own = oldest;
    if (*name != '.' && strstr(name, "step-") == name && (!*own || strcmp(name, *own) < 0)) {
        free(*own);
        *own = nb_strdup(name);
    }
}

/* The calls in the oldest checkpoint that is kept, or 0 in any doubt. */
static uint64_t oldest_saved_count(const nb_calls *c)
{
    char *folder = nb_output_folder_path(c->live->output, NB_CHECKPOINTS_FOLDER), *oldest = NULL;
    uint64_t count = 0;
    nb_error ignored;
    if (nb_list_folder(folder, note_oldest, (void *)&oldest, &ignored) && oldest) {
        char *path = nb_format("%s/%s", folder, oldest);
        count = nb_saved_job_call_count(path);
        free(path);
    }
    free(oldest);
    free(folder);
    return count;
}

/* The journal goes back to the oldest checkpoint, in case the others are damaged. */
static void bound_journal(nb_calls *c)
{
    nb_error err;
    if (c->unsaved_bytes >= MAX_UNSAVED_BYTES) {
        c->unsaved_bytes = 0;
        if (!nb_checkpoint_saver_save(c->live->saver, NULL, &err))
            nb_warn("%s", err.message);
    }
    uint64_t saved_count = nb_checkpoint_saver_saved_call_count(c->live->saver);
    if (saved_count == c->saved_count)
        return;
    c->saved_count = saved_count;
    c->unsaved_bytes = 0;
    uint64_t oldest_count = oldest_saved_count(c);
    nb_call_journal_remove_before(c->journal_folder, NB_MIN(oldest_count, saved_count));
}

static nb_rpc_code optim_step(nb_calls *c, const nb_learn_call *call, nb_buffer *answer,
                              nb_error *err)
{
    nb_adam adam;
    if (!read_adam(&adam, call->header->optim_step, err))
        return NB_RPC_INVALID_ARGUMENT;
    nb_rpc_code code = record(c, call, err);
    if (code != NB_RPC_OK)
        return code;
    const pending_step *p = &c->pending;
    nb_step_metrics metrics = {.step = c->job->steps_done + 1,
                               .is_empty = !p->has_gradient,
                               .loss = p->loss.sum / (double)NB_MAX(p->loss.term_count, 1),
                               .token_count = p->token_count,
                               .computed_count = p->computed_count,
                               .worker_count = p->worker_count};
    nb_drive drive = {c->count + 1, c->job->drive.adam_steps + p->has_gradient};
    if (!nb_learner_update(c->learner, &adam, drive, &metrics, err)) {
        /* Memory is spoilt, but a resume comes back to the state before this call. */
        nb_call_journal_remove(c->journal_folder, c->count + 1);
        nb_exchange_end(c->live->exchange, NB_FAILED, err->message);
        return NB_RPC_FAILED_PRECONDITION;
    }
    c->pending = (pending_step){0};
    nb_log_figures(nb_metrics_to_json(&metrics), "step %d  loss %.4f  grad norm %.3f  lr %.2e",
                   metrics.step, metrics.loss, metrics.gradient_norm, metrics.learning_rate);
    nb_answer_add_result(answer, metrics.step, 0, metrics.gradient_norm);
    bound_journal(c);
    nb_checkpoint_saver_step_done(c->live->saver, metrics.step);
    return NB_RPC_OK;
}

/* A state as the journal keeps it: Adam's steps, the adapter's values, and any moments. */
static nb_rpc_code read_state(const nb_calls *c, nb_buffer *image,
                              const Nibble__V1__LoadState *request, nb_error *err)
{
    size_t size_bytes = value_count(c) * sizeof(float);
    if (c->is_replaying) {
        size_t wanted_bytes = sizeof(int32_t) + (request->with_optimizer ? 3 : 1) * size_bytes;
        bool ok = nb_call_journal_read_input(image, c->journal_folder, c->count + 1, err) &&
                  (image->size == wanted_bytes || nb_fail(err, "its state is another learner's"));
        return ok ? NB_RPC_OK : NB_RPC_DATA_LOSS;
    }
    nb_loaded_state state;
    nb_rpc_code code =
        nb_state_load(&state, c->root, request->state, request->with_optimizer, c->live, err);
    if (code != NB_RPC_OK)
        return code;
    nb_buffer_append(image, &state.adam_steps, sizeof state.adam_steps);
    nb_buffer_append(image, state.adapter->values, size_bytes);
    if (state.moments)
        nb_buffer_append(image, state.moments, 2 * size_bytes);
    nb_loaded_state_free(&state);
    if (nb_call_journal_write_input(c->journal_folder, c->count + 1, image, err))
        return NB_RPC_OK;
    nb_fail_at(err, "the server cannot record the call");
    return NB_RPC_INTERNAL;
}

static void take_state(nb_calls *c, const nb_buffer *image, bool with_optimizer)
{
    nb_job *job = c->job;
    size_t size_bytes = value_count(c) * sizeof(float);
    int32_t adam_steps;
    memcpy(&adam_steps, image->data, sizeof adam_steps);
    const char *values = image->data + sizeof adam_steps;
    pthread_mutex_lock(&job->state_lock);
    memcpy(job->adapter->values, values, size_bytes);
    if (with_optimizer)
        memcpy(nb_optimizer_moments(job->optimizer), values + size_bytes, 2 * size_bytes);
    else
        memset(nb_optimizer_moments(job->optimizer), 0, 2 * size_bytes);
    job->drive = (nb_drive){c->count + 1, adam_steps};
    pthread_mutex_unlock(&job->state_lock);
    nb_learner_forget_adapter(c->learner);
    memset(nb_learner_gradient(c->learner), 0, value_count(c) * sizeof(int64_t));
    c->pending = (pending_step){0};
}

static nb_rpc_code load_state(nb_calls *c, const nb_learn_call *call, nb_error *err)
{
    const Nibble__V1__LoadState *request = call->header->load_state;
    nb_buffer image = {0};
    nb_rpc_code code = read_state(c, &image, request, err);
    if (code == NB_RPC_OK)
        code = record(c, call, err);
    if (code == NB_RPC_OK) {
        take_state(c, &image, request->with_optimizer);
        c->unsaved_bytes += image.size;
    }
    nb_buffer_free(&image);
    return code;
}

/* What this and a freeze write is on disk before they are recorded, so a replay skips it. */
static nb_rpc_code save_state(nb_calls *c, const nb_learn_call *call, nb_error *err)
{
    const char *name = call->header->save_state;
    nb_rpc_code code =
        c->is_replaying ? NB_RPC_OK : nb_state_save(c->live, name, c->count + 1, err);
    if (code != NB_RPC_OK)
        return code;
    code = record(c, call, err);
    if (code != NB_RPC_OK)
        nb_state_remove(c->live, name);
    return code;
}

static nb_rpc_code freeze(nb_calls *c, const nb_learn_call *call, nb_error *err)
{
    bool is_written =
        c->is_replaying || nb_frozen_write(c->frozen_folder, c->count + 1, c->job->adapter, err);
    if (!is_written || record(c, call, err) != NB_RPC_OK) {
        nb_frozen_remove(c->frozen_folder, c->count + 1);
        return NB_RPC_INTERNAL;
    }
    if (!c->is_replaying)
        nb_frozen_prune(c->frozen_folder);
    /* The one in memory may be among those that went. */
    free(c->other_name);
    c->other_name = NULL;
    return NB_RPC_OK;
}

/* It is recorded like any call, as the queue hears of the end only after the client has. */
static nb_rpc_code finish(nb_calls *c, const nb_learn_call *call, nb_error *err)
{
    nb_job *job = c->job;
    if (job->steps_done == 0)
        return nb_refuse(
            err, NB_RPC_FAILED_PRECONDITION,
            "the learner has taken no step, so it has no adapter to write; end it with "
            "nibble stop");
    job->total_steps = job->steps_done;
    if (!nb_checkpoint_saver_save(c->live->saver, NULL, err) ||
        !nb_final_adapters_write(job, c->live->output, err) || record(c, call, err) != NB_RPC_OK) {
        job->total_steps = 0;
        return NB_RPC_INTERNAL;
    }
    nb_exchange_end(c->live->exchange, NB_FINISHED, NULL);
    return NB_RPC_OK;
}

static nb_rpc_code apply(nb_calls *c, const nb_learn_call *call, nb_buffer *answer, nb_error *err)
{
    Nibble__V1__LearnHeader__CallCase kind = call->header->call_case;
    if (kind == NIBBLE__V1__LEARN_HEADER__CALL_FORWARD_BACKWARD)
        return forward_backward(c, call, answer, err);
    if (kind == NIBBLE__V1__LEARN_HEADER__CALL__NOT_SET || call->datum_count > 0)
        return nb_refuse(err, NB_RPC_INVALID_ARGUMENT, "the call is unknown, or takes no data");
    nb_rpc_code code = await_resume(c, err);
    if (code != NB_RPC_OK)
        return code;
    if (kind == NIBBLE__V1__LEARN_HEADER__CALL_OPTIM_STEP)
        return optim_step(c, call, answer, err);
    if (kind == NIBBLE__V1__LEARN_HEADER__CALL_LOAD_STATE)
        code = load_state(c, call, err);
    else if (kind == NIBBLE__V1__LEARN_HEADER__CALL_SAVE_STATE)
        code = save_state(c, call, err);
    else if (kind == NIBBLE__V1__LEARN_HEADER__CALL_FREEZE)
        code = freeze(c, call, err);
    else
        code = finish(c, call, err);
    nb_answer_add_result(answer, c->job->steps_done, 0, 0);
    return code;
}

/* -- Numbers -- */

static nb_hash hash_of(const nb_learn_call *call)
{
    return nb_hash_of(call->frames.data, call->frames.size);
}

static nb_rpc_code apply_once(nb_calls *c, const nb_learn_call *call, nb_buffer *answer,
                              nb_error *err)
{
    uint64_t number = call->header->number;
    if (number > 0 && number == c->count && nb_hash_equal(hash_of(call), c->last_hash)) {
        nb_buffer_append(answer, c->last_answer.data, c->last_answer.size);
        return NB_RPC_OK;
    }
    if (number != c->count + 1) {
        nb_fail(err,
                "this call has the number %" PRIu64 ", but the learner has applied %" PRIu64
                "; let one client drive it at a time, and open it anew to go on from there",
                number, c->count);
        return NB_RPC_ABORTED;
    }
    nb_rpc_code code = apply(c, call, answer, err);
    if (code == NB_RPC_OK) {
        c->count = number;
        c->last_hash = hash_of(call);
        nb_buffer_free(&c->last_answer);
        nb_buffer_append(&c->last_answer, answer->data, answer->size);
    }
    return code;
}

nb_rpc_code nb_calls_answer(nb_calls *calls, const nb_learn_call *call, nb_buffer *answer,
                            nb_error *err)
{
    nb_rpc_code code = call->header->call_case == NIBBLE__V1__LEARN_HEADER__CALL_FORWARD
                           ? forward(calls, call, answer, err)
                           : apply_once(calls, call, answer, err);
    nb_exchange_finish_step(calls->live->exchange, calls->job->steps_done);
    return code;
}

uint64_t nb_calls_count(const nb_calls *calls)
{
    return calls->count;
}

/* The checkpoint may have been written before the client had the answer to its last call. */
static void recall_last_answer(nb_calls *c)
{
    nb_learn_call last = {0};
    if (nb_call_journal_read(&last, c->journal_folder, c->count, &(nb_error){0})) {
        bool is_step = last.header->call_case == NIBBLE__V1__LEARN_HEADER__CALL_OPTIM_STEP;
        double norm = nb_output_folder_find_step(c->live->output, c->job->steps_done).gradient_norm;
        c->last_hash = hash_of(&last);
        nb_answer_add_result(&c->last_answer, c->job->steps_done, 0, is_step ? norm : 0);
    }
    nb_learn_call_free(&last);
}

bool nb_calls_replay(nb_calls *calls, nb_error *err)
{
    uint64_t last;
    if (!nb_call_journal_find_last(&last, calls->journal_folder, err))
        return false;
    recall_last_answer(calls);
    if (last > calls->count)
        nb_log("applying %" PRIu64 " recorded call%s again", last - calls->count,
               nb_plural((long)(last - calls->count)));
    bool ok = calls->is_replaying = true;
    while (ok && calls->count < last) {
        nb_learn_call call = {0};
        nb_buffer answer = {0};
        ok = (nb_call_journal_read(&call, calls->journal_folder, calls->count + 1, err) &&
              nb_calls_answer(calls, &call, &answer, err) == NB_RPC_OK) ||
             nb_fail_at(err, "cannot apply call %" PRIu64 " again", calls->count + 1);
        nb_buffer_free(&answer);
        nb_learn_call_free(&call);
    }
    calls->is_replaying = false;
    return ok;
}

nb_calls *nb_calls_open(const nb_live_job *live, const char *root, const char *own, nb_error *err)
{
    nb_learner *learner = nb_learner_open(live, err);
    if (!learner)
        return NULL;
    nb_calls *calls = nb_alloc(1, sizeof *calls);
    *calls = (nb_calls){.live = live,
                        .job = live->job,
                        .learner = learner,
                        .root = root,
                        .journal_folder = nb_format("%s/calls", own),
                        .frozen_folder = nb_format("%s/frozen", own),
                        .count = live->job->drive.call_count};
    return calls;
}

void nb_calls_free(nb_calls *calls)
{
    if (!calls)
        return;
    nb_learner_free(calls->learner);
    nb_buffer_free(&calls->last_answer);
    nb_adapter_free(calls->other);
    free(calls->other_name);
    free(calls->addend);
    free(calls->frozen_folder);
    free(calls->journal_folder);
    free(calls);
}
