#include "worker/held_jobs.h"

#include "rpc/messages/job_description.h"

static void drop(nb_held_job *job)
{
    nb_adapter_download_abandon(job->download);
    nb_adapter_free(job->adapter);
    job->id = job->used_at = 0;
    job->adapter = NULL;
    job->download = NULL;
    job->has_adapter = false;
}

void nb_held_jobs_release(nb_held_jobs *held)
{
    for (size_t i = 0; i < NB_COUNT(held->jobs); i++)
        drop(&held->jobs[i]);
}

nb_held_job *nb_held_jobs_add(nb_held_jobs *held, const Nibble__V1__Job *description,
                              uint64_t spared, nb_error *err)
{
    nb_held_job *job = NULL;
    for (nb_held_job *other = held->jobs; other < held->jobs + NB_COUNT(held->jobs); other++)
        if ((!other->id || other->id != spared) && (!job || other->used_at < job->used_at))
            job = other;
    NB_ASSERT(job);
    drop(job);
    nb_job_description read;
    if (!nb_job_from_message(&read, description, &held->base->config, err))
        return NULL;
    job->id = read.id;
    job->adapter = read.adapter;
    job->used_at = ++held->use_count;
    job->workload = *held->base;
    job->workload.purpose = NB_TRAIN;
    job->workload.lora = read.adapter->lora;
    job->workload.parameters = read.adapter->parameters;
    job->workload.limits = read.limits;
    job->workload.seed = read.seed;
    return job;
}

nb_outcome nb_held_jobs_find(nb_held_jobs *held, nb_held_job **job, uint64_t id, uint64_t spared,
                             nb_error *err)
{
    for (*job = held->jobs; *job < held->jobs + NB_COUNT(held->jobs); ++*job) {
        if (id && (*job)->id == id) {
            (*job)->used_at = ++held->use_count;
            return NB_GO_ON;
        }
    }
    Nibble__V1__JobRequest request = NIBBLE__V1__JOB_REQUEST__INIT;
    request.job_id = id;
    void *description = NULL;
    nb_rpc_code code =
        nb_client_ask(nb_session_client(held->session), NB_METHOD("GetJob"), &request.base,
                      &description, &nibble__v1__job__descriptor, NB_NO_TIMEOUT, err);
    *job = description ? nb_held_jobs_add(held, description, spared, err) : NULL;
    nb_message_free(description);
    if (code == NB_RPC_OK && !*job)
        return nb_session_decline(held->session, id, err, false);
    return code == NB_RPC_NOT_FOUND ? NB_GO_ON : nb_outcome_of(code);
}

void nb_held_job_want_adapter(const nb_held_jobs *held, nb_held_job *job,
                              const nb_adapter_offer *adapter)
{
    bool is_coming = job->download && !nb_adapter_download_has_failed(job->download);
    if ((job->has_adapter || is_coming) && nb_hash_equal(job->adapter_hash, adapter->hash))
        return;
    nb_adapter_download_abandon(job->download);
    bool is_bf16 = held->takes_bf16 && adapter->has_bf16;
    job->has_adapter = false;
    job->adapter_hash = adapter->hash;
    job->download =
        nb_adapter_download_start(held->session, job->adapter->values, job->adapter->value_count,
                                  is_bf16 ? adapter->bf16_hash : adapter->hash, is_bf16);
}

nb_outcome nb_held_job_finish_download(nb_held_job *job, double *stalled_seconds, nb_error *err)
{
    if (!job->download)
        return NB_GO_ON;
    nb_adapter_arrival arrival;
    nb_outcome outcome = nb_adapter_download_finish(job->download, &arrival, err);
    job->download = NULL;
    job->has_adapter = arrival.is_whole;
    *stalled_seconds += arrival.stalled_seconds;
    return outcome;
}
