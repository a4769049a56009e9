#include "server/monitor/limit.h"

#include <math.h>
#include <stdio.h>

#include "rpc/access/credentials.h"

/* Less than this is the ordinary cost of working in steps. */
#define NOTABLE_SHARE 0.2
/* A straggler's devices are slower than this share of the others' mean. */
#define STRAGGLING_PACE 0.6

/* Sums over the devices of the workers that take work. */
typedef struct {
    double device_count;
    double timed_count; /* those whose workers have reported their times; the rest is of these */
    double transferring, waiting; /* shares of time */
    double tokens_per_second;
    const nb_worker_status *slowest; /* by its rate a device */
} totals;

static double total_seconds(const nb_worker_figures *figures)
{
    return figures->compute_seconds + figures->transfer_seconds + figures->wait_seconds;
}

static double pace_of(const nb_worker_status *worker)
{
    return worker->figures.tokens_per_second / worker->identity.device_count;
}

static totals add_up(const nb_fleet_status *now)
{
    totals sum = {0};
    for (size_t i = 0; i < now->worker_count; i++) {
        const nb_worker_status *worker = &now->workers[i];
        const nb_worker_figures *figures = &worker->figures;
        double devices = worker->identity.device_count, seconds = total_seconds(figures);
        if (worker->state == NB_MEMBER_LOADING || devices == 0)
            continue;
        sum.device_count += devices;
        if (!(seconds > 0 && figures->tokens_per_second > 0))
            continue;
        sum.timed_count += devices;
        sum.transferring += devices * figures->transfer_seconds / seconds;
        sum.waiting += devices * figures->wait_seconds / seconds;
        sum.tokens_per_second += figures->tokens_per_second;
        if (!sum.slowest || pace_of(worker) < pace_of(sum.slowest))
            sum.slowest = worker;
    }
    return sum;
}

static nb_limit blocked_output(const nb_fleet_status *now)
{
    nb_limit limit = {.kind = NB_LIMIT_OUTPUT, .wasted_share = 1};
    snprintf(limit.text, sizeof limit.text, "%s", now->obstacle.message);
    return limit;
}

static nb_limit no_workers(const nb_fleet_status *now)
{
    nb_limit limit = {.kind = NB_LIMIT_NO_WORKERS, .wasted_share = 1};
    if (now->giving_up.message[0])
        snprintf(limit.text, sizeof limit.text, "no worker is ready; %s", now->giving_up.message);
    else if (now->worker_count == 0)
        snprintf(limit.text, sizeof limit.text,
                 "there are no workers; start one with: nibble worker --join " NB_JOIN_FILE);
    else
        snprintf(limit.text, sizeof limit.text,
                 "no worker is ready yet; %zu %s fetching and loading the base", now->worker_count,
                 now->worker_count == 1 ? "is" : "are");
    return limit;
}

/* The share of devices that a step has no micro-batch for. */
static double spare_share(const nb_fleet_status *now, const totals *sum)
{
    return now->micro_batch_count > 0 ? fmax(1 - now->micro_batch_count / sum->device_count, 0) : 0;
}

static nb_limit micro_batches(const nb_fleet_status *now, const totals *sum)
{
    nb_limit limit = {.kind = NB_LIMIT_MICRO_BATCHES, .wasted_share = spare_share(now, sum)};
    /* An uneven last round idles devices too, unless their speeds happen to make up for it. */
    if (now->micro_batch_count > sum->device_count && sum->timed_count > 0) {
        double rounds = now->micro_batch_count / sum->device_count;
        limit.wasted_share = fmin(1 - rounds / ceil(rounds), sum->waiting / sum->timed_count);
    }
    snprintf(limit.text, sizeof limit.text,
             "a step has only %d micro-batch%s for %.0f devices, which idles %.0f%% of their time; "
             "lower --micro-batch-tokens or raise --batch-size",
             now->micro_batch_count, now->micro_batch_count == 1 ? "" : "es", sum->device_count,
             100 * limit.wasted_share);
    return limit;
}

static nb_limit slow_link(const totals *sum)
{
    nb_limit limit = {.kind = NB_LIMIT_LINK};
    if (sum->timed_count > 0)
        limit.wasted_share = sum->transferring / sum->timed_count;
    snprintf(limit.text, sizeof limit.text,
             "the link to the server is slow: transfers take %.0f%% of the devices' time; raise "
             "--batch-size, lower --lora-r or use a faster network",
             100 * limit.wasted_share);
    return limit;
}

/* A slow worker is no harm in itself, as it takes less work: the others must be waiting. */
static nb_limit straggler(const nb_fleet_status *now, const totals *sum)
{
    nb_limit limit = {.kind = NB_LIMIT_STRAGGLER};
    const nb_worker_status *slowest = sum->slowest;
    if (!slowest || sum->timed_count == slowest->identity.device_count)
        return limit;
    const nb_worker_figures *figures = &slowest->figures;
    double own_count = slowest->identity.device_count, other_count = sum->timed_count - own_count;
    double pace =
        pace_of(slowest) * other_count / (sum->tokens_per_second - figures->tokens_per_second);
    double own_wait = figures->wait_seconds / total_seconds(figures);
    double others_wait = (sum->waiting - own_count * own_wait) / other_count;
    /* What it waits itself, or what spare devices would anyway, is not its doing. */
    if (pace < STRAGGLING_PACE)
        limit.wasted_share = others_wait - fmax(own_wait, spare_share(now, sum));
    snprintf(limit.text, sizeof limit.text,
             "worker %s computes at %.0f%% of the others' speed, and they wait %.0f%% of the time; "
             "lower --micro-batch-tokens, or let it go with nibble drain",
             slowest->identity.name, 100 * pace, 100 * others_wait);
    return limit;
}

nb_limit nb_limit_of(const nb_fleet_status *now)
{
    nb_limit worst = {.kind = NB_NO_LIMIT, .wasted_share = NOTABLE_SHARE};
    if (now->obstacle.message[0])
        return blocked_output(now);
    if (now->state != NB_JOB_WAITING && now->state != NB_JOB_TRAINING &&
        now->state != NB_JOB_EVALUATING && now->state != NB_JOB_SERVING)
        return worst;
    totals sum = add_up(now);
    if (sum.device_count == 0)
        return no_workers(now);
    if (now->is_shared) /* what one job leaves idle, another uses */
        return worst;
    const nb_limit candidates[] = {micro_batches(now, &sum), slow_link(&sum), straggler(now, &sum)};
    for (size_t i = 0; i < NB_COUNT(candidates); i++)
        if (candidates[i].wasted_share > worst.wasted_share)
            worst = candidates[i];
    return worst;
}
