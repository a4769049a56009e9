#include "worker/lease.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/trace.h"
#include "worker/lookahead.h"

typedef struct {
    nb_assignment *assignment;
    nb_session *session;
    nb_held_job *job;
    nb_workload workload; /* the job's, or one for sampling */

    nb_grant first; /* without its micro-batch */
    nb_step step;
    size_t count, taken_count; /* micro-batches granted, and given to a device */
    uint32_t *indices;
    nb_micro_batch **batches; /* each allocated alone, as devices hold them while the list grows */
    int64_t *beat_counts;

    nb_sum_upload *upload; /* NULL until the last micro-batch is under way */
    nb_lease_costs costs;

    nb_outcome outcome; /* of the last call to the server */
    nb_error *err;
} lease;

/* -- Grants -- */

/* One for each layer, forward and backward, and for each chunk of the loss. */
static int64_t beats_of(const lease *l, const nb_grant *grant)
{
    const nb_workload *w = &l->workload;
    if (grant->work == NB_WORK_SAMPLE)
        return nb_sampling_beat_count(&w->config, &grant->micro_batch, &grant->terms.sampling);
    int64_t pass_count = grant->work == NB_WORK_GRADIENT ? 2 : 1;
    bool weighs_late = nb_weights_follow_losses(&grant->micro_batch);
    int64_t head_count = weighs_late && nb_trains_head(w) ? pass_count : 1;
    int64_t chunk_rows = nb_loss_chunk_rows(w, l->assignment->backend->kernels);
    return pass_count * w->config.layer_count +
           head_count * NB_CEIL_DIV(grant->prediction_count, chunk_rows);
}

static void take_first(lease *l, const nb_grant *grant)
{
    l->first = *grant;
    l->first.micro_batch = (nb_micro_batch){0};
    l->workload = l->job->workload;
    if (grant->work == NB_WORK_SAMPLE)
        nb_workload_for_sampling(&l->workload, nb_sampling_limits_of(&grant->terms));
    l->step = (nb_step){
        .number = grant->step,
        .target_count = grant->target_count,
        .is_summed = grant->terms.is_summed,
        .micro_batch_count = grant->micro_batch_count,
        .policy = grant->terms.policy,
        .dpo = grant->dpo,
        .sampling = grant->terms.sampling,
        .work = grant->work,
    };
}

/* In all that the devices rely on. */
static bool is_like_first(const lease *l, const nb_grant *grant)
{
    const nb_grant *first = &l->first;
    return grant->lease == first->lease && l->count < (size_t)first->micro_batch_count &&
           grant->work == first->work && grant->dpo.pair_count == first->dpo.pair_count &&
           grant->terms.max_examples == first->terms.max_examples &&
           grant->terms.max_prompt_tokens == first->terms.max_prompt_tokens &&
           grant->terms.sampling.max_new_tokens == first->terms.sampling.max_new_tokens;
}

static bool add_grant(lease *l, const Nibble__V1__LeaseReply *reply)
{
    const nb_workload *workload = &l->job->workload;
    nb_grant grant;
    if (!nb_grant_from_message(&grant, reply, workload->limits, nb_vocab_size(workload), l->err))
        return false;
    if (l->count == 0)
        take_first(l, &grant);
    if (!is_like_first(l, &grant)) {
        nb_micro_batch_free(&grant.micro_batch);
        return nb_fail_as_malformed_lease(l->err);
    }

    nb_micro_batch *batch = nb_alloc(1, sizeof *batch);
    *batch = grant.micro_batch;
    l->costs.token_count += batch->token_count;
    l->indices = nb_realloc(l->indices, l->count + 1, sizeof *l->indices);
    l->batches = nb_realloc(l->batches, l->count + 1, sizeof(nb_micro_batch *));
    l->beat_counts = nb_realloc(l->beat_counts, l->count + 1, sizeof *l->beat_counts);
    l->indices[l->count] = grant.index;
    l->beat_counts[l->count] = beats_of(l, &grant);
    l->batches[l->count++] = batch;
    return true;
}

/* NULL for a refusal or a failure. */
static Nibble__V1__LeaseReply *ask_for_work(lease *l, const char *method,
                                            const ProtobufCMessage *request)
{
    void *received = NULL;
    l->outcome =
        nb_outcome_of(nb_client_ask(nb_session_client(l->session), method, request, &received,
                                    &nibble__v1__lease_reply__descriptor, NB_NO_TIMEOUT, l->err));
    Nibble__V1__LeaseReply *reply = received;
    if (reply && reply->micro_batch)
        return reply;
    nb_message_free(reply);
    return NULL;
}

static void open_lease(lease *l)
{
    nb_assignment *a = l->assignment;
    uint64_t uploading[NB_MAX_UPLOADING_LEASES];
    Nibble__V1__LeaseRequest request = NIBBLE__V1__LEASE_REQUEST__INIT;
    request.worker_id = a->worker_id;
    request.wants_bf16 = a->held.takes_bf16;
    request.uploading_leases = uploading;
    for (size_t i = 0; i < a->outbox.count; i++)
        uploading[request.n_uploading_leases++] = nb_sum_upload_lease(a->outbox.uploads[i]);

    double asked_seconds = nb_now_seconds();
    Nibble__V1__LeaseReply *reply = ask_for_work(l, NB_METHOD("Lease"), &request.base);
    l->costs.transfer_seconds = nb_outbox_busy_seconds(&a->outbox, asked_seconds);
    l->costs.wait_seconds = nb_now_seconds() - asked_seconds - l->costs.transfer_seconds;
    if (reply && !reply->step) {
        nb_fail_as_malformed_lease(l->err);
        l->outcome = NB_GIVE_UP;
    } else if (reply) {
        l->outcome =
            nb_held_jobs_find(&a->held, &l->job, reply->step->job_id, a->bound_job, l->err);
    }
    if (l->job && !add_grant(l, reply))
        l->outcome = NB_GIVE_UP;
    nb_message_free(reply);
}

static void extend_lease(lease *l)
{
    Nibble__V1__ExtendLeaseRequest request = NIBBLE__V1__EXTEND_LEASE_REQUEST__INIT;
    request.worker_id = l->assignment->worker_id;
    request.lease_id = l->first.lease;
    Nibble__V1__LeaseReply *reply = ask_for_work(l, NB_METHOD("ExtendLease"), &request.base);
    if (reply && !add_grant(l, reply))
        l->outcome = NB_GIVE_UP;
    nb_message_free(reply);
}

/* -- Computing -- */

static void start_upload(lease *l)
{
    Nibble__V1__ContributionHeader header = NIBBLE__V1__CONTRIBUTION_HEADER__INIT;
    header.job_id = l->job->id;
    header.worker_id = l->assignment->worker_id;
    header.lease_id = l->first.lease;
    header.step = (uint64_t)l->step.number;
    header.adapter_hash = nb_hash_field(&l->first.adapter.hash);
    header.work = (Nibble__V1__WorkKind)l->step.work;
    l->upload = nb_sum_upload_start(l->session, l->assignment->node, &l->workload, &header);
}

static const nb_micro_batch *next_micro_batch(void *context, int32_t *index)
{
    lease *l = context;
    const nb_pulse *pulse = l->step.pulse;
    if (l->taken_count == l->count && !pulse->cancelled)
        extend_lease(l);
    if (l->taken_count == l->count) {
        if (l->outcome == NB_GO_ON && !pulse->cancelled)
            start_upload(l);
        return NULL;
    }
    *index = (int32_t)l->indices[l->taken_count];
    nb_session_add_work(l->session, nb_work_token_count(l->batches[l->taken_count]),
                        l->beat_counts[l->taken_count]);
    return l->batches[l->taken_count++];
}

static bool await_adapter(void *download, int64_t value_count)
{
    return nb_adapter_download_await(download, value_count);
}

/* Forward starts on the adapter's first layers, and the upload on the last layers' gradients. */
static bool run_on_devices(lease *l, nb_run_result *result, nb_error *err)
{
    nb_assignment *a = l->assignment;
    const nb_held_job *job = l->job;
    if (job->download)
        l->step.feed = (nb_adapter_feed){job->adapter->values, await_adapter, job->download};
    bool is_in_place =
        a->devices_have_adapter && nb_hash_equal(a->device_adapter_hash, job->adapter_hash);
    a->device_adapter_hash = job->adapter_hash;
    nb_lookahead *lookahead = a->takes_jobs ? nb_lookahead_start(&a->held, job->id) : NULL;
    bool ok =
        (job->download || is_in_place || nb_node_set_adapter(a->node, job->adapter->values, err)) &&
        nb_node_run(a->node, result, &l->step, next_micro_batch, l, err);
    nb_lookahead_stop(lookahead);
    return ok;
}

static nb_outcome compute(lease *l, nb_run_result *result)
{
    nb_error device_error, download_error;
    bool is_fed = l->job->download != NULL, ok = run_on_devices(l, result, &device_error);
    nb_outcome outcome =
        nb_held_job_finish_download(l->job, &l->costs.transfer_seconds, &download_error);
    if (!ok) {
        *l->err = device_error;
        return nb_give_up_for_now(l->err);
    }
    result->cancelled |= !l->job->has_adapter || l->step.pulse->cancelled;
    l->assignment->devices_have_adapter = !is_fed || !result->cancelled;
    if (outcome != NB_GO_ON)
        *l->err = download_error;
    return outcome != NB_GO_ON ? outcome : l->outcome;
}

/* -- Failures -- */

static const nb_micro_batch *give_once(void *context, int32_t *index)
{
    const nb_micro_batch **waiting = context, *batch = *waiting;
    *waiting = NULL;
    *index = 0;
    return batch;
}

/* Computes each example or pair of a micro-batch alone, and lists those that are faulty then too.
 */
static bool find_faulty_examples(lease *l, const nb_micro_batch *batch,
                                 Nibble__V1__FailureReport *report)
{
    if (l->step.work == NB_WORK_SAMPLE)
        return true;
    nb_step step = l->step;
    step.feed = (nb_adapter_feed){0};
    int32_t count = batch->reference_losses ? 2 : 1, first_token = 0, first_target = 0;
    for (int32_t i = 0; batch->example_count > count && i < batch->example_count; i += count) {
        int32_t shared_counts[2] = {0};
        if (count == 2 && batch->shared_counts)
            shared_counts[1] = batch->shared_counts[i + 1];
        const nb_micro_batch *part = &(nb_micro_batch){
            .token_count =
                batch->example_lengths[i] + (count == 2 ? batch->example_lengths[i + 1] : 0),
            .example_count = count,
            .tokens = batch->tokens + first_token,
            .is_target = batch->is_target + first_token,
            .example_lengths = &batch->example_lengths[i],
            .example_ids = &batch->example_ids[i],
            .weights = batch->weights ? batch->weights + first_target : NULL,
            .labels = batch->labels ? batch->labels + first_target : NULL,
            .sampler_logprobs =
                batch->sampler_logprobs ? batch->sampler_logprobs + first_target : NULL,
            .reference_losses = batch->reference_losses ? batch->reference_losses + i : NULL,
            .shared_counts = shared_counts,
        };
        first_token += part->token_count;
        first_target += nb_count_targets(part);
        nb_run_result alone;
        if (!nb_node_run(l->assignment->node, &alone, &step, give_once, &part, l->err))
            return false;
        if (alone.fault)
            report->faulty_examples[report->n_faulty_examples++] = (uint32_t)i;
    }
    return true;
}

static nb_outcome send_failure(const lease *l, Nibble__V1__FailureReport *report)
{
    report->worker_id = l->assignment->worker_id;
    report->lease_id = l->first.lease;
    void *reply = NULL;
    nb_rpc_code code =
        nb_client_ask(nb_session_client(l->session), NB_METHOD("ReportFailure"), &report->base,
                      &reply, &nibble__v1__empty__descriptor, NB_NO_TIMEOUT, l->err);
    nb_message_free(reply);
    return nb_outcome_of(code);
}

static nb_outcome report_failure(lease *l, const nb_run_result *result)
{
    nb_sum_upload_abandon(l->upload); /* it must not read the sum while there are further runs */
    l->upload = NULL;
    size_t faulty = 0;
    while (l->indices[faulty] != (uint32_t)result->faulty_index)
        faulty++;
    const nb_micro_batch *batch = l->batches[faulty];

    Nibble__V1__FailureReport report = NIBBLE__V1__FAILURE_REPORT__INIT;
    report.micro_batch = l->indices[faulty];
    report.reason = (char *)result->fault;
    report.faulty_examples = nb_alloc((size_t)batch->example_count, sizeof(uint32_t));
    nb_outcome outcome = find_faulty_examples(l, batch, &report)
                             ? nb_assignment_check_base(l->assignment, l->err)
                             : nb_give_up_for_now(l->err);
    if (outcome == NB_GO_ON && !l->step.pulse->cancelled)
        outcome = send_failure(l, &report);
    free(report.faulty_examples);
    return outcome;
}

/* Too large a call to sample fails by itself. Of any other work it is the job that does not fit. */
static nb_outcome decline(lease *l)
{
    if (l->step.work != NB_WORK_SAMPLE)
        return nb_session_decline(l->session, l->job->id, l->err, true);
    Nibble__V1__FailureReport report = NIBBLE__V1__FAILURE_REPORT__INIT;
    report.micro_batch = l->indices[0];
    report.reason = nb_printable_copy(l->err->message);
    nb_outcome outcome = send_failure(l, &report);
    free(report.reason);
    return outcome;
}

/* -- The whole lease -- */

/* With other jobs to turn to, the devices do not wait for the upload. */
static nb_outcome contribute(lease *l, const nb_run_result *result)
{
    nb_assignment *a = l->assignment;
    double computed_seconds = nb_now_seconds();
    Nibble__V1__ContributionTrailer trailer = NIBBLE__V1__CONTRIBUTION_TRAILER__INIT;
    trailer.n_micro_batches = l->count;
    trailer.micro_batches = l->indices;
    trailer.loss_sum = result->loss_sum;
    if (!nb_sum_upload_seal(l->upload, trailer, l->batches, l->err))
        return nb_give_up_for_now(l->err);
    nb_outbox_add(&a->outbox, l->upload);
    l->upload = NULL;
    nb_outcome outcome =
        nb_outbox_settle(&a->outbox, a->takes_jobs ? NB_MAX_UPLOADING_LEASES : 0, l->err);
    l->costs.transfer_seconds += nb_now_seconds() - computed_seconds;
    return outcome;
}

static nb_outcome compute_and_hand_in(lease *l)
{
    nb_assignment *a = l->assignment;
    nb_held_job_want_adapter(&a->held, l->job, &l->first.adapter);
    a->lacks_room = false;
    nb_outcome outcome = nb_assignment_bind(a, l->job->id, &l->workload, l->err);
    if (outcome != NB_GO_ON)
        return a->lacks_room && a->takes_jobs ? decline(l) : outcome;

    nb_trace_step(l->first.step);
    l->step.pulse = nb_session_begin_lease(l->session, l->first.lease);
    nb_run_result result;
    outcome = compute(l, &result);
    if (outcome == NB_GO_ON)
        outcome = nb_assignment_check_base(a, l->err);
    if (outcome != NB_GO_ON || result.cancelled)
        return outcome;
    return result.fault ? report_failure(l, &result) : contribute(l, &result);
}

nb_outcome nb_work_one_lease(nb_assignment *assignment, nb_error *err)
{
    lease *l = nb_alloc(1, sizeof *l);
    *l = (lease){.assignment = assignment, .session = assignment->session, .err = err};
    double asked_seconds = nb_now_seconds();
    open_lease(l);
    nb_outcome outcome = l->count > 0 ? compute_and_hand_in(l) : l->outcome;
    nb_sum_upload_abandon(l->upload);
    /* An upload that has failed meanwhile is what cancelled the calls. */
    if (outcome == NB_JOIN_AGAIN &&
        nb_outbox_settle(&assignment->outbox, NB_MAX_UPLOADING_LEASES, err) == NB_GIVE_UP)
        outcome = NB_GIVE_UP;
    l->costs.compute_seconds =
        nb_now_seconds() - asked_seconds - l->costs.wait_seconds - l->costs.transfer_seconds;
    /* An evaluation's tokens are cheaper, and those of a cancelled lease were not all computed. */
    if (l->step.pulse && l->step.work == NB_WORK_GRADIENT && !l->step.pulse->cancelled)
        nb_meter_note_lease(nb_session_meter(l->session), l->costs);
    nb_session_end_lease(l->session);

    for (size_t i = 0; i < l->count; i++) {
        nb_micro_batch_free(l->batches[i]);
        free(l->batches[i]);
    }
    free(l->beat_counts);
    free(l->batches);
    free(l->indices);
    free(l);
    return outcome;
}
