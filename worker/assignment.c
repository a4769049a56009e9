#include "worker/assignment.h"

#include "base/log.h"
#include "rpc/messages/job_description.h"

static void note_binding(nb_assignment *a, uint64_t job, const nb_workload *workload)
{
    a->bound_job = job;
    a->bound_shape = nb_workload_shape(workload);
    nb_meter_note_plan(nb_session_meter(a->session), nb_node_placement(a->node),
                       nb_node_memory_use(a->node).size_bytes);
}

static bool open_node(nb_assignment *a, uint64_t job, const nb_workload *workload, nb_error *err)
{
    nb_node_free(a->node);
    a->node = nb_node_try_open(a->backend, workload, &a->lacks_room, err);
    if (a->node)
        note_binding(a, job, workload);
    return a->node != NULL;
}

static nb_outcome place_base(nb_assignment *a, nb_error *err)
{
    bool is_placed = nb_node_place_base(a->node, a->shards, err);
    nb_outcome outcome = nb_assignment_check_base(a, err);
    return outcome == NB_GO_ON && !is_placed ? NB_GIVE_UP : outcome;
}

nb_outcome nb_assignment_prepare(nb_assignment *assignment, const Nibble__V1__Welcome *welcome,
                                 nb_session *session, const nb_backend *backend,
                                 const nb_shard_cache *cache, nb_error *err)
{
    nb_assignment *a = assignment;
    *a = (nb_assignment){
        .worker_id = welcome->worker_id,
        .takes_jobs = !welcome->job,
        .session = session,
        .backend = backend,
        .held = {.session = session,
                 .base = &a->base,
                 .takes_bf16 = backend->kernels->activation_dtype == NB_BF16},
    };
    if (a->takes_jobs)
        nb_client_separate_lanes(nb_session_client(session));
    if (!nb_base_from_welcome(&a->base.config, a->shards, welcome, err))
        return NB_GIVE_UP;
    a->base.base_bytes = nb_base_bytes(&a->base.config, a->shards);

    /* Memory comes first: a worker that cannot fit should say so before a long download. */
    if (welcome->job) {
        const nb_held_job *job = nb_held_jobs_add(&a->held, welcome->job, 0, err);
        if (!job || !open_node(a, job->id, &job->workload, err))
            return NB_GIVE_UP;
    }
    nb_outcome outcome =
        nb_fetch_shards(session, a->shards, nb_shard_count(&a->base.config), cache, err);
    return outcome == NB_GO_ON && a->node ? place_base(a, err) : outcome;
}

void nb_assignment_release(nb_assignment *assignment)
{
    nb_outbox_abandon(&assignment->outbox);
    nb_node_free(assignment->node);
    for (size_t i = 0; i < NB_COUNT(assignment->shards); i++)
        nb_shard_release(&assignment->shards[i]);
    nb_held_jobs_release(&assignment->held);
}

nb_outcome nb_assignment_bind(nb_assignment *assignment, uint64_t job, const nb_workload *workload,
                              nb_error *err)
{
    nb_assignment *a = assignment;
    if (a->bound_job == job && nb_hash_equal(a->bound_shape, nb_workload_shape(workload)))
        return NB_GO_ON;
    a->bound_job = 0;
    a->devices_have_adapter = false;
    if (a->node && nb_node_bind(a->node, workload, &a->lacks_room, err)) {
        note_binding(a, job, workload);
        return NB_GO_ON;
    }
    if (a->node && !a->lacks_room)
        return nb_give_up_for_now(err);
    return open_node(a, job, workload, err) ? place_base(a, err) : NB_GIVE_UP;
}

nb_outcome nb_assignment_check_base(const nb_assignment *assignment, nb_error *err)
{
    if (nb_shards_check(assignment->shards, nb_shard_count(&assignment->base.config), err))
        return NB_GO_ON;
    nb_warn("%s; dropping what was computed from it, and loading the base again", err->message);
    return NB_LOAD_AGAIN;
}
