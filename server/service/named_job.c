/* Finds the job that a request names. */
#include <string.h>

#include "server/service/handlers.h"

nb_rpc_code nb_check_only_job(const nb_service *service, const char *name, nb_error *err)
{
    if (!*name || strcmp(name, service->only->options.name) == 0)
        return NB_RPC_OK;
    return nb_refuse(err, NB_RPC_NOT_FOUND,
                     "this server has one job, of another name; leave out --job");
}

nb_rpc_code nb_check_takes_jobs(const nb_service *service, nb_error *err)
{
    if (service->jobs)
        return NB_RPC_OK;
    return nb_refuse(err, NB_RPC_FAILED_PRECONDITION,
                     "this server has the one job that it was started with; start one without "
                     "--data, which takes jobs");
}

nb_rpc_code nb_borrow_job(const nb_service *service, nb_named_job *job, const char *name,
                          nb_call *call, nb_reach reach, nb_error *err)
{
    *job = (nb_named_job){.live = service->only, .listener = nb_log_listener_of_thread()};
    if (!service->jobs && nb_call_caller(call)->role == NB_ROLE_USER)
        return nb_refuse(err, NB_RPC_PERMISSION_DENIED,
                         "this server's job is the admin's; use " NB_ADMIN_FILE);
    if (!service->jobs)
        return nb_check_only_job(service, name, err);
    nb_rpc_code code = nb_job_list_borrow(service->jobs, &job->loan, name, call, reach, err);
    if (code == NB_RPC_OK && job->loan.hosted) {
        job->live = job->loan.hosted->live;
        nb_log_set_listener(nb_activity_listener(job->loan.hosted->activity));
    }
    return code;
}

void nb_give_back_job(const nb_service *service, nb_named_job *job)
{
    nb_log_set_listener(job->listener);
    if (service->jobs)
        nb_job_list_give_back(service->jobs, &job->loan);
}

nb_rpc_code nb_borrow_learner(const nb_service *service, nb_named_job *job, const char *name,
                              nb_call *call, nb_error *err)
{
    *job = (nb_named_job){0};
    nb_rpc_code code = nb_check_takes_jobs(service, err);
    if (code == NB_RPC_OK)
        code = nb_borrow_job(service, job, name, call, NB_TO_DRIVE, err);
    if (code != NB_RPC_OK || job->live)
        return code;
    nb_give_back_job(service, job);
    if (job->loan.state == NB_JOB_FINISHED)
        nb_fail(err, "the learner %s has finished; make another from one of its states", name);
    else
        nb_fail(err,
                "the learner %s has %s; nibble status --job %s says more, and nibble resume "
                "--job %s lets it go on",
                name, job->loan.state == NB_JOB_FAILED ? "failed" : "been stopped", name, name);
    return NB_RPC_FAILED_PRECONDITION;
}
