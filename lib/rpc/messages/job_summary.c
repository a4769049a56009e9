#include "rpc/messages/job_summary.h"

#include "base/memory.h"
#include "base/wording.h"
#include "rpc/messages/message.h"

static Nibble__V1__LossPoint *copy_point(const Nibble__V1__LossPoint *point)
{
    return point ? nb_message_copy(&point->base)
                 : nb_message_alloc(&nibble__v1__loss_point__descriptor);
}

Nibble__V1__JobSummary *nb_job_summary_of(const Nibble__V1__Status *status)
{
    Nibble__V1__JobSummary *summary = nb_message_alloc(&nibble__v1__job_summary__descriptor);
    summary->name = nb_strdup(status->name);
    summary->state = nb_strdup(status->state);
    summary->step = status->step;
    summary->total_steps = status->total_steps;
    summary->loss = status->loss;
    summary->eval = copy_point(status->eval);
    summary->best_eval = copy_point(status->best_eval);
    summary->tokens_per_second = status->tokens_per_second;
    summary->seconds_left = status->seconds_left;
    summary->objective = nb_strdup(status->objective);
    summary->error = nb_format("%.200s", status->error);
    nb_make_printable(summary->error);
    return summary;
}

void nb_status_drop_workers(Nibble__V1__Status *status)
{
    while (status->n_workers > 0)
        nb_message_free(status->workers[--status->n_workers]);
    status->seconds_left = status->activity_fraction = 0;
    nb_message_set_text(&status->activity, "");
    nb_message_set_text(&status->limit, "");
    nb_message_set_text(&status->limit_text, "");
}
