#include "worker/outbox.h"

#include <math.h>

#include "base/clock.h"

void nb_outbox_add(nb_outbox *outbox, nb_sum_upload *upload)
{
    NB_ASSERT(outbox->count < NB_COUNT(outbox->uploads));
    outbox->uploads[outbox->count++] = upload;
}

static nb_outcome finish(nb_outbox *outbox, size_t index, nb_error *err)
{
    nb_outcome outcome = nb_sum_upload_finish(outbox->uploads[index], err);
    for (outbox->count--; index < outbox->count; index++)
        outbox->uploads[index] = outbox->uploads[index + 1];
    return outcome;
}

nb_outcome nb_outbox_settle(nb_outbox *outbox, size_t kept_count, nb_error *err)
{
    nb_outcome outcome = NB_GO_ON;
    for (size_t i = outbox->count; outcome == NB_GO_ON && i-- > 0;)
        if (nb_sum_upload_end_seconds(outbox->uploads[i]) > 0)
            outcome = finish(outbox, i, err);
    while (outcome == NB_GO_ON && outbox->count > kept_count)
        outcome = finish(outbox, 0, err);
    for (size_t i = 0; outcome == NB_GO_ON && i < outbox->count; i++)
        nb_sum_upload_leave_behind(outbox->uploads[i]);
    return outcome;
}

double nb_outbox_busy_seconds(const nb_outbox *outbox, double since_seconds)
{
    double until_seconds = since_seconds;
    for (size_t i = 0; i < outbox->count; i++) {
        double end_seconds = nb_sum_upload_end_seconds(outbox->uploads[i]);
        until_seconds = fmax(until_seconds, end_seconds > 0 ? end_seconds : nb_now_seconds());
    }
    return until_seconds - since_seconds;
}

void nb_outbox_abandon(nb_outbox *outbox)
{
    while (outbox->count > 0)
        nb_sum_upload_abandon(outbox->uploads[--outbox->count]);
}
