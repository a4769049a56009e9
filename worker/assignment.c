#include "worker/assignment.h"

#include <string.h>

#include "base/log.h"
#include "rpc/messages/job_description.h"

nb_outcome nb_assignment_prepare(nb_assignment *assignment, const Nibble__V1__Welcome *welcome,
                                 nb_session *session, const nb_backend *backend,
                                 const nb_shard_cache *cache, nb_error *err)
{
    nb_shard *shards = assignment->shards;
    nb_workload *workload = &assignment->workload;
    *assignment = (nb_assignment){.job_id = welcome->job_id, .worker_id = welcome->worker_id};
    nb_job_description job;
    if (!nb_job_from_welcome(&job, welcome, err))
        return NB_GIVE_UP;
    assignment->adapter = job.adapter;
    memcpy(shards, job.shards, sizeof job.shards);
    *workload = (nb_workload){
        .purpose = NB_TRAIN,
        .config = job.config,
        .lora = job.adapter->lora,
        .parameters = job.adapter->parameters,
        .limits = job.limits,
        .seed = job.seed,
        .base_bytes = nb_base_bytes(&job.config, shards),
    };

    /* Memory comes first: a worker that cannot fit should say so before a long download. */
    assignment->node = nb_node_try_open(backend, workload, &assignment->failed_at_planning, err);
    if (!assignment->node)
        return NB_GIVE_UP;
    nb_meter_note_plan(nb_session_meter(session), nb_node_placement(assignment->node),
                       nb_node_memory_use(assignment->node).size_bytes);
    assignment->computes_in_bf16 = backend->kernels->activation_dtype == NB_BF16;
    assignment->loss_chunk_rows = nb_loss_chunk_rows(workload, backend->kernels);

    nb_outcome outcome =
        nb_fetch_shards(session, shards, nb_shard_count(&workload->config), cache, err);
    if (outcome != NB_GO_ON)
        return outcome;
    bool is_placed = nb_node_place_base(assignment->node, shards, err);
    outcome = nb_assignment_check_base(assignment, err);
    return outcome == NB_GO_ON && !is_placed ? NB_GIVE_UP : outcome;
}

void nb_assignment_release(nb_assignment *assignment)
{
    nb_node_free(assignment->node);
    for (size_t i = 0; i < NB_COUNT(assignment->shards); i++)
        nb_shard_release(&assignment->shards[i]);
    nb_adapter_free(assignment->adapter);
}

nb_outcome nb_assignment_check_base(const nb_assignment *assignment, nb_error *err)
{
    if (nb_shards_check(assignment->shards, nb_shard_count(&assignment->workload.config), err))
        return NB_GO_ON;
    nb_warn("%s; dropping what was computed from it, and loading the base again", err->message);
    return NB_LOAD_AGAIN;
}
