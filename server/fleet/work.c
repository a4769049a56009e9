/* Leases go out and contributions come in. */
#include <string.h>

#include "server/fleet/state.h"

Nibble__V1__Job *nb_fleet_describe_job(nb_fleet *fleet, uint64_t job)
{
    nb_fleet_lock(fleet);
    const nb_exchange *x = nb_fleet_find_exchange(fleet, job);
    Nibble__V1__Job *description = x ? nb_message_copy(&x->offer.description->base) : NULL;
    nb_fleet_unlock(fleet);
    return description;
}

/* NULL unless it may still be given work, or hand some in. */
static nb_member *find_worker(nb_fleet *f, uint64_t id)
{
    nb_member *member = f->ending == NB_RUNNING ? nb_roll_find(&f->roll, id) : NULL;
    return member && member->standing <= NB_DRAINING ? member : NULL;
}

static void dismiss_if_drained(nb_fleet *f, uint64_t worker_id)
{
    nb_member *member = find_worker(f, worker_id);
    if (member)
        nb_fleet_try_to_dismiss(f, member);
}

/* -- Leases -- */

static nb_fleet_event asking_event(const nb_member *member, const Nibble__V1__LeaseRequest *request)
{
    const nb_identity *who = &member->identity;
    nb_fleet_event event = {
        .kind = NB_EVENT_LEASE_WANTED,
        .worker = member->id,
        .request.process = who->process_id,
        .request.device_count = who->device_count,
    };
    nb_hash kind = nb_hash_of(who->device_kind, strlen(who->device_kind));
    memcpy(&event.request.device_kind, kind.bytes, sizeof event.request.device_kind);
    for (size_t i = 0; i < NB_MIN(request->n_uploading_leases, NB_MAX_UPLOADING_LEASES); i++)
        event.request.uploading[i] = request->uploading_leases[i];
    return event;
}

static void withdraw(nb_fleet *f, nb_fleet_event asking)
{
    asking.kind = NB_EVENT_REQUEST_WITHDRAWN;
    nb_fleet_dispatch(f, &asking, NULL);
}

/* Returns the member once it has a grant for this request, or NULL if none will come. One that is
 * draining is kept waiting until its last sums have arrived. */
static nb_member *await_grant(nb_fleet *f, nb_call *call, const nb_fleet_event *asking,
                              uint64_t request_number)
{
    for (bool open = true;; open = nb_fleet_wait_in_call(f, &f->for_leases, call)) {
        nb_member *member = find_worker(f, asking->worker);
        if (!member || member->request_count != request_number)
            return NULL;
        if (open && member->grant.micro_batch.token_count > 0)
            return member;
        if (!open || member->standing == NB_DRAINING) {
            withdraw(f, *asking);
            nb_fleet_try_to_dismiss(f, member);
        }
        if (!open || member->standing == NB_DRAINED)
            return NULL;
    }
}

static nb_member *open_lease(nb_fleet *f, nb_call *call, nb_member *member,
                             const Nibble__V1__LeaseRequest *request)
{
    if (!member->ready) {
        f->giving_up = (nb_error){0};
        nb_fleet_wake_jobs(f);
    }
    member->ready = true;
    member->wants_bf16 = request->wants_bf16;
    nb_micro_batch_free(&member->grant.micro_batch);
    nb_fleet_event asking = asking_event(member, request);
    if (member->standing == NB_STAYING)
        nb_fleet_dispatch(f, &asking, NULL);
    return await_grant(f, call, &asking, ++member->request_count);
}

static nb_grant take_grant(nb_member *member)
{
    nb_grant grant = member->grant;
    member->grant = (nb_grant){0};
    return grant;
}

bool nb_fleet_lease(nb_fleet *fleet, nb_call *call, const Nibble__V1__LeaseRequest *request,
                    nb_grant *grant)
{
    nb_fleet_lock(fleet);
    nb_member *member = find_worker(fleet, request->worker_id);
    if (member)
        member = open_lease(fleet, call, member, request);
    *grant = member ? take_grant(member) : (nb_grant){0};
    nb_fleet_unlock(fleet);
    return member != NULL;
}

bool nb_fleet_extend_lease(nb_fleet *fleet, uint64_t worker_id, uint64_t lease, nb_grant *grant)
{
    nb_fleet_lock(fleet);
    nb_member *member = find_worker(fleet, worker_id);
    if (member) {
        nb_fleet_event event = {.kind = NB_EVENT_EXTENSION_WANTED,
                                .worker = worker_id,
                                .extension.lease = lease,
                                .extension.draining = member->standing == NB_DRAINING};
        nb_fleet_dispatch(fleet, &event, NULL);
    }
    *grant = member && member->grant.lease == lease ? take_grant(member) : (nb_grant){0};
    nb_fleet_unlock(fleet);
    return member != NULL;
}

static void note_progress(nb_fleet *f, uint64_t worker_id, uint64_t lease, uint64_t done_tokens)
{
    nb_fleet_event event = {
        .kind = NB_EVENT_PROGRESS,
        .worker = worker_id,
        .progress.lease = lease,
        .progress.done_tokens = done_tokens,
    };
    nb_fleet_dispatch(f, &event, NULL);
}

void nb_fleet_report_progress(nb_fleet *fleet, const Nibble__V1__ProgressReport *report)
{
    nb_fleet_lock(fleet);
    nb_member *member = nb_roll_find(&fleet->roll, report->worker_id);
    if (member && report->figures)
        member->figures = nb_figures_from_message(report->figures);
    if (member)
        note_progress(fleet, member->id, report->lease_id, report->done_tokens);
    nb_fleet_unlock(fleet);
}

void nb_fleet_report_failure(nb_fleet *fleet, const Nibble__V1__FailureReport *report)
{
    nb_fleet_event event = {
        .kind = NB_EVENT_MICRO_BATCH_FAILED,
        .worker = report->worker_id,
        .failure.lease = report->lease_id,
        .failure.micro_batch = report->micro_batch,
    };
    nb_fleet_lock(fleet);
    if (find_worker(fleet, report->worker_id))
        nb_fleet_dispatch(fleet, &event, report);
    dismiss_if_drained(fleet, report->worker_id);
    nb_fleet_unlock(fleet);
}

/* -- The adapter -- */

static const nb_encoded_adapter *find_adapter(const nb_fleet *f, nb_hash hash)
{
    for (const nb_exchange *x = f->exchanges; x; x = x->next) {
        const nb_encoded_adapter *adapter =
            nb_hash_equal(hash, x->step.fp32.hash) ? &x->step.fp32 : &x->step.bf16;
        if (nb_exchange_step_is_open(x) && adapter->bytes && nb_hash_equal(hash, adapter->hash))
            return adapter;
    }
    return NULL;
}

bool nb_fleet_read_adapter(nb_fleet *fleet, nb_hash hash, size_t offset, nb_buffer *chunk,
                           size_t *left_bytes)
{
    nb_fleet_lock(fleet);
    const nb_encoded_adapter *adapter = find_adapter(fleet, hash);
    bool is_found = adapter && offset <= adapter->size_bytes;
    if (is_found) {
        size_t size_bytes = NB_MIN(adapter->size_bytes - offset, NB_CHUNK_BYTES);
        nb_buffer_truncate(chunk, 0);
        nb_buffer_append(chunk, (const char *)adapter->bytes + offset, size_bytes);
        *left_bytes = adapter->size_bytes - offset - size_bytes;
    }
    nb_fleet_unlock(fleet);
    return is_found;
}

/* -- Contributions -- */

/* The job in which a contribution with this header could count, or NULL. */
static nb_exchange *find_taker(nb_fleet *f, const Nibble__V1__ContributionHeader *header)
{
    nb_exchange *x = nb_fleet_find_exchange(f, header->job_id);
    bool could_count =
        x && nb_exchange_step_is_open(x) && find_worker(f, header->worker_id) &&
        header->step == (uint64_t)x->step.number &&
        nb_field_is_hash(header->adapter_hash, x->step.fp32.hash) &&
        (nb_work_kind)header->work == x->step.work && header->lease_id &&
        header->lease_id == nb_scheduler_lease_of(f->scheduler, x->id, header->worker_id);
    return could_count ? x : NULL;
}

bool nb_fleet_expects(nb_fleet *fleet, const Nibble__V1__ContributionHeader *header,
                      nb_expectation *expectation)
{
    nb_fleet_lock(fleet);
    const nb_exchange *x = find_taker(fleet, header);
    if (x) {
        *expectation =
            (nb_expectation){x->offer.value_count, x->wanted_loss_count, x->offer.is_audited};
        note_progress(fleet, header->worker_id, header->lease_id, 0);
    }
    nb_fleet_unlock(fleet);
    return x != NULL;
}

bool nb_fleet_contribute(nb_fleet *fleet, bool *counts,
                         const Nibble__V1__ContributionHeader *header,
                         nb_contribution *contribution, nb_hash digest, int64_t upload_ms,
                         nb_error *err)
{
    const Nibble__V1__ContributionTrailer *trailer = nb_contribution_trailer(contribution);
    nb_fleet_event event = {
        .kind = NB_EVENT_CONTRIBUTION_ARRIVED,
        .worker = header->worker_id,
        .contribution.lease = header->lease_id,
        .contribution.micro_batches = trailer->micro_batches,
        .contribution.count = trailer->n_micro_batches,
        .contribution.upload_ms = upload_ms,
        .contribution.digest = digest,
    };
    nb_fleet_lock(fleet);
    nb_exchange *x = find_taker(fleet, header);
    bool ok = !x || x->wanted_loss_count == 0 ||
              nb_contribution_check_losses(contribution, x->step.batch, err);
    *counts = ok && x && nb_fleet_dispatch(fleet, &event, NULL);
    if (*counts) {
        nb_contribution_deliver_losses(contribution, x->step.batch);
        nb_buffer_append(&x->counted, &contribution, sizeof(nb_contribution *));
    }
    dismiss_if_drained(fleet, header->worker_id);
    nb_fleet_unlock(fleet);
    if (!*counts)
        nb_contribution_free(contribution);
    return ok;
}
