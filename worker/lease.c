#include "worker/lease.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/trace.h"
#include "rpc/messages/lease.h"
#include "worker/adapter_download.h"
#include "worker/sum_upload.h"

typedef struct {
    nb_assignment *assignment;
    nb_session *session;

    uint64_t id;
    nb_step step;
    nb_hash adapter_hash, bf16_hash;
    bool takes_bf16;
    size_t count, taken_count; /* micro-batches granted, and given to a device */
    uint32_t *indices;
    nb_micro_batch **batches; /* each allocated alone, as devices hold them while the list grows */

    Nibble__V1__ContributionHeader header;
    nb_sum_upload *upload; /* NULL until the last micro-batch is under way */
    nb_lease_costs costs;

    nb_outcome outcome; /* of the last call to the server */
    nb_error *err;
} lease;

static void begin_lease(lease *l, const nb_grant *first)
{
    nb_trace_step(first->step);
    l->id = first->lease;
    l->step = (nb_step){
        .number = first->step,
        .target_count = first->target_count,
        .micro_batch_count = first->micro_batch_count,
        .dpo = first->dpo,
        .work = first->work,
        .pulse = nb_session_begin_lease(l->session, l->id),
    };
    l->adapter_hash = first->adapter_hash;
    l->bf16_hash = first->bf16_hash;
    l->takes_bf16 = l->assignment->computes_in_bf16 && first->has_bf16;
}

/* One for each layer, forward and backward, and for each chunk of the loss. */
static int64_t beats_of(const lease *l, const nb_grant *grant)
{
    const nb_assignment *a = l->assignment;
    int64_t pass_count = l->step.work == NB_WORK_GRADIENT ? 2 : 1;
    bool has_pairs = grant->micro_batch.reference_losses != NULL;
    int64_t head_count = has_pairs && nb_trains_head(&a->workload) ? pass_count : 1;
    return pass_count * a->workload.config.layer_count +
           head_count * NB_CEIL_DIV(grant->prediction_count, a->loss_chunk_rows);
}

static bool add_grant(lease *l, const Nibble__V1__LeaseReply *reply)
{
    const nb_workload *workload = &l->assignment->workload;
    if (l->count > 0 && (reply->lease_id != l->id || l->count == (size_t)l->step.micro_batch_count))
        return nb_fail_as_malformed_lease(l->err);
    nb_grant grant;
    if (!nb_grant_from_message(&grant, reply, workload->limits, nb_vocab_size(workload), l->err))
        return false;
    if (l->count == 0)
        begin_lease(l, &grant);
    if (grant.dpo.pair_count != l->step.dpo.pair_count) {
        nb_micro_batch_free(&grant.micro_batch);
        return nb_fail_as_malformed_lease(l->err);
    }

    nb_micro_batch *batch = nb_alloc(1, sizeof *batch);
    *batch = grant.micro_batch;
    nb_session_add_work(l->session, nb_count_rows(batch), beats_of(l, &grant));
    l->costs.token_count += batch->token_count;
    l->indices = nb_realloc(l->indices, l->count + 1, sizeof *l->indices);
    l->batches = nb_realloc(l->batches, l->count + 1, sizeof(nb_micro_batch *));
    l->indices[l->count] = grant.index;
    l->batches[l->count++] = batch;
    return true;
}

static void ask_for_work(lease *l, const char *method, const ProtobufCMessage *request)
{
    void *received = NULL;
    l->outcome =
        nb_outcome_of(nb_client_ask(nb_session_client(l->session), method, request, &received,
                                    &nibble__v1__lease_reply__descriptor, NB_NO_TIMEOUT, l->err));
    const Nibble__V1__LeaseReply *reply = received;
    if (reply && reply->micro_batch && !add_grant(l, reply))
        l->outcome = NB_GIVE_UP;
    nb_message_free(received);
}

static void start_upload(lease *l)
{
    nb_assignment *a = l->assignment;
    nibble__v1__contribution_header__init(&l->header);
    l->header.job_id = a->job_id;
    l->header.worker_id = a->worker_id;
    l->header.lease_id = l->id;
    l->header.step = (uint64_t)l->step.number;
    l->header.adapter_hash = nb_hash_field(&l->adapter_hash);
    l->header.work = (Nibble__V1__WorkKind)l->step.work;
    l->upload = nb_sum_upload_start(l->session, a->node, &a->workload, &l->header);
}

static const nb_micro_batch *next_micro_batch(void *context, int32_t *index)
{
    lease *l = context;
    if (l->taken_count == l->count && !l->step.pulse->cancelled) {
        Nibble__V1__ExtendLeaseRequest request = NIBBLE__V1__EXTEND_LEASE_REQUEST__INIT;
        request.worker_id = l->assignment->worker_id;
        request.lease_id = l->id;
        ask_for_work(l, NB_METHOD("ExtendLease"), &request.base);
    }
    if (l->taken_count == l->count) {
        if (l->outcome == NB_GO_ON && !l->step.pulse->cancelled)
            start_upload(l);
        return NULL;
    }
    *index = (int32_t)l->indices[l->taken_count];
    return l->batches[l->taken_count++];
}

static bool await_adapter(void *download, int64_t value_count)
{
    return nb_adapter_download_await(download, value_count);
}

/* Returns NULL if the host has the adapter already. */
static nb_adapter_download *start_download(lease *l)
{
    nb_assignment *a = l->assignment;
    if (a->has_adapter && nb_hash_equal(a->adapter_hash, l->adapter_hash))
        return NULL;
    a->has_adapter = a->devices_have_adapter = false;
    nb_adapter_download *download =
        nb_adapter_download_start(l->session, a->adapter->values, a->adapter->value_count,
                                  l->takes_bf16 ? l->bf16_hash : l->adapter_hash, l->takes_bf16);
    l->step.feed = (nb_adapter_feed){a->adapter->values, await_adapter, download};
    return download;
}

static nb_outcome finish_download(lease *l, nb_adapter_download *download, nb_error *err)
{
    nb_adapter_arrival arrival;
    nb_outcome outcome = nb_adapter_download_finish(download, &arrival, err);
    l->costs.transfer_seconds += arrival.stalled_seconds;
    l->assignment->has_adapter = arrival.is_whole;
    l->assignment->adapter_hash = l->adapter_hash;
    return outcome;
}

/* Forward starts on the adapter's first layers, and the upload on the last layers' gradients. */
static nb_outcome compute(lease *l, nb_run_result *result)
{
    nb_assignment *a = l->assignment;
    nb_adapter_download *download = start_download(l);
    nb_error device_error, download_error;
    bool ok = (download || a->devices_have_adapter ||
               nb_node_set_adapter(a->node, a->adapter->values, &device_error)) &&
              nb_node_run(a->node, result, &l->step, next_micro_batch, l, &device_error);
    nb_outcome outcome = download ? finish_download(l, download, &download_error) : NB_GO_ON;
    if (!ok) {
        *l->err = device_error;
        return nb_give_up_for_now(l->err);
    }
    result->cancelled |= !a->has_adapter || l->step.pulse->cancelled;
    a->devices_have_adapter |= !download || !result->cancelled;
    if (outcome != NB_GO_ON)
        *l->err = download_error;
    return outcome != NB_GO_ON ? outcome : l->outcome;
}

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

static nb_outcome send_failure(const lease *l, const Nibble__V1__FailureReport *report)
{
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
    report.worker_id = l->assignment->worker_id;
    report.lease_id = l->id;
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

static nb_outcome contribute(lease *l, const nb_run_result *result)
{
    double computed_seconds = nb_now_seconds();
    Nibble__V1__ContributionTrailer trailer = NIBBLE__V1__CONTRIBUTION_TRAILER__INIT;
    trailer.n_micro_batches = l->count;
    trailer.micro_batches = l->indices;
    trailer.loss_sum = result->loss_sum;
    nb_outcome outcome = nb_sum_upload_finish(l->upload, trailer, l->batches, l->err);
    l->upload = NULL;
    l->costs.transfer_seconds += nb_now_seconds() - computed_seconds;
    return outcome;
}

static nb_outcome compute_and_hand_in(lease *l)
{
    nb_run_result result;
    nb_outcome outcome = compute(l, &result);
    if (outcome == NB_GO_ON)
        outcome = nb_assignment_check_base(l->assignment, l->err);
    if (outcome != NB_GO_ON || result.cancelled)
        return outcome;
    return result.fault ? report_failure(l, &result) : contribute(l, &result);
}

nb_outcome nb_work_one_lease(nb_assignment *assignment, nb_session *session, nb_error *err)
{
    lease l = {.assignment = assignment, .session = session, .err = err};
    Nibble__V1__LeaseRequest request = NIBBLE__V1__LEASE_REQUEST__INIT;
    request.worker_id = assignment->worker_id;
    request.wants_bf16 = assignment->computes_in_bf16;
    double asked_seconds = nb_now_seconds();
    ask_for_work(&l, NB_METHOD("Lease"), &request.base);
    l.costs.wait_seconds = nb_now_seconds() - asked_seconds;
    nb_outcome outcome = l.count > 0 ? compute_and_hand_in(&l) : l.outcome;
    nb_sum_upload_abandon(l.upload);
    l.costs.compute_seconds =
        nb_now_seconds() - asked_seconds - l.costs.wait_seconds - l.costs.transfer_seconds;
    /* An evaluation's tokens are cheaper, and those of a cancelled lease were not all computed. */
    if (l.count > 0 && l.step.work == NB_WORK_GRADIENT && !l.step.pulse->cancelled)
        nb_meter_note_lease(nb_session_meter(session), l.costs);
    nb_session_end_lease(session);

    for (size_t i = 0; i < l.count; i++) {
        nb_micro_batch_free(l.batches[i]);
        free(l.batches[i]);
    }
    free(l.batches);
    free(l.indices);
    return outcome;
}
