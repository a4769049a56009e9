/* A job's life in the fleet, and its steps. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/wording.h"
#include "server/fleet/state.h"

/* How soon the coordinator notices a straggler. */
enum { TICK_MS = 100 };
/* Once one worker is ready, the first step waits this long for the others that are expected. */
enum { LATECOMER_MS = 20000 };

static void lock(nb_exchange *x)
{
    nb_fleet_lock(x->fleet);
}

static void unlock(nb_exchange *x)
{
    nb_fleet_unlock(x->fleet);
}

static void wait_a_tick(nb_exchange *x)
{
    nb_wait_ms(&x->changed, &x->fleet->lock, TICK_MS);
}

nb_exchange *nb_exchange_new(nb_fleet *fleet, const nb_log_listener *listener,
                             int32_t steps_finished, nb_device_history history)
{
    nb_exchange *x = nb_alloc(1, sizeof *x);
    *x = (nb_exchange){.fleet = fleet,
                       .listener = listener,
                       .changed = PTHREAD_COND_INITIALIZER,
                       .expected_workers = 1,
                       .history = history,
                       .steps_finished = steps_finished};
    lock(x);
    x->next = fleet->exchanges;
    fleet->exchanges = x;
    unlock(x);
    return x;
}

void nb_exchange_free(nb_exchange *exchange)
{
    if (!exchange)
        return;
    nb_fleet *fleet = exchange->fleet;
    nb_exchange_end(exchange, NB_STOPPED, NULL);
    nb_fleet_lock(fleet);
    if (exchange->id)
        nb_scheduler_remove_job(fleet->scheduler, exchange->id);
    nb_exchange **link = &fleet->exchanges;
    while (*link != exchange)
        link = &(*link)->next;
    *link = exchange->next;
    nb_fleet_unlock(fleet);
    nb_buffer_free(&exchange->counted);
    nb_buffer_free(&exchange->contributors);
    nb_message_free(exchange->offer.description);
    free(exchange->offer.planning_advice);
    free(exchange);
}

void nb_exchange_end(nb_exchange *exchange, nb_ending ending, const char *error)
{
    lock(exchange);
    nb_exchange_mark_end(exchange, ending, error);
    nb_fleet_dispatch(exchange->fleet, NULL, NULL);
    unlock(exchange);
}

nb_ending nb_exchange_ending(nb_exchange *exchange)
{
    lock(exchange);
    nb_ending ending = exchange->ending;
    unlock(exchange);
    return ending;
}

void nb_exchange_expect_workers(nb_exchange *exchange, int count)
{
    lock(exchange);
    exchange->expected_workers = count;
    pthread_cond_broadcast(&exchange->changed);
    unlock(exchange);
}

bool nb_exchange_set_paused(nb_exchange *exchange, bool paused)
{
    lock(exchange);
    exchange->paused = paused;
    pthread_cond_broadcast(&exchange->changed);
    while (exchange->paused && exchange->phase == NB_STEP_APPLYING &&
           exchange->ending == NB_RUNNING)
        wait_a_tick(exchange);
    bool running = exchange->ending == NB_RUNNING;
    unlock(exchange);
    return running;
}

bool nb_exchange_is_paused(nb_exchange *exchange)
{
    lock(exchange);
    bool paused = exchange->paused;
    unlock(exchange);
    return paused;
}

void nb_exchange_set_obstacle(nb_exchange *exchange, const char *text)
{
    lock(exchange);
    nb_fail(&exchange->obstacle, "%s", text ? text : "");
    nb_make_printable(exchange->obstacle.message);
    unlock(exchange);
}

/* -- For the job's thread -- */

/* Also releases the lock. */
static bool is_still_running(nb_exchange *x, nb_error *err)
{
    bool running = x->ending == NB_RUNNING && x->phase != NB_STEP_FAILED;
    if (!running)
        *err = x->error;
    unlock(x);
    return running;
}

void nb_exchange_open(nb_exchange *exchange, nb_job_offer offer)
{
    nb_fleet *fleet = exchange->fleet;
    lock(exchange);
    exchange->offer = offer;
    exchange->id = offer.description->id;
    nb_scheduler_add_job(fleet->scheduler, exchange->id, nb_now_ms());
    for (const nb_member *member = fleet->roll.members; member; member = member->next)
        nb_exchange_note_kind(exchange, &member->identity);
    if (!fleet->takes_jobs) {
        fleet->is_open = true;
        pthread_cond_broadcast(&fleet->for_streams);
    }
    unlock(exchange);
}

bool nb_exchange_await_workers(nb_exchange *exchange, nb_error *err)
{
    const nb_roll *roll = &exchange->fleet->roll;
    lock(exchange);
    if (exchange->ending == NB_RUNNING && !roll->members)
        nb_log("waiting for workers");
    for (int64_t none_ready_ms = nb_now_ms(); exchange->ending == NB_RUNNING;) {
        int ready_count = nb_roll_ready_count(roll);
        if (ready_count == 0)
            none_ready_ms = nb_now_ms();
        if (ready_count >= exchange->expected_workers || nb_now_ms() - none_ready_ms > LATECOMER_MS)
            break;
        wait_a_tick(exchange);
    }
    return is_still_running(exchange, err);
}

bool nb_exchange_wants_bf16(nb_exchange *exchange)
{
    bool wanted = false;
    lock(exchange);
    for (const nb_member *member = exchange->fleet->roll.members; member; member = member->next)
        wanted |= member->wants_bf16;
    unlock(exchange);
    return wanted;
}

void nb_exchange_start_step(nb_exchange *exchange, const nb_open_step *step)
{
    nb_fleet_event event = {
        .kind = NB_EVENT_STEP_STARTED,
        .job = exchange->id,
        .step.tasks = step->tasks,
        .step.work = step->work,
        .step.task_count = (size_t)step->batch->micro_batch_count,
    };
    size_t wanted_bytes = 0;
    for (int32_t i = 0; i < step->batch->micro_batch_count; i++)
        wanted_bytes += nb_results_of(&step->batch->micro_batches[i]).size_bytes;

    lock(exchange);
    exchange->step = *step;
    exchange->wanted_loss_count = (int64_t)(wanted_bytes / sizeof(float));
    exchange->phase = event.step.task_count > 0 ? NB_STEP_OPEN : NB_STEP_COUNTED;
    exchange->round_count++;
    nb_buffer_truncate(&exchange->contributors, 0);
    if (step->work == NB_WORK_GRADIENT)
        exchange->micro_batch_count = step->batch->micro_batch_count;
    pthread_cond_broadcast(&exchange->changed); /* a pause need not wait for an evaluation */
    if (nb_exchange_step_is_open(exchange))
        nb_fleet_dispatch(exchange->fleet, &event, NULL);
    unlock(exchange);
}

static void tick_if_due(nb_exchange *x)
{
    if (nb_now_ms() - x->ticked_ms < TICK_MS)
        return;
    x->ticked_ms = nb_now_ms();
    nb_fleet_dispatch(x->fleet, &(nb_fleet_event){.kind = NB_EVENT_TICK, .job = x->id}, NULL);
}

bool nb_exchange_take_contribution(nb_exchange *exchange, nb_contribution **next, nb_error *err)
{
    lock(exchange);
    while (exchange->ending == NB_RUNNING && exchange->counted.size == 0 &&
           (exchange->phase == NB_STEP_OPEN || exchange->paused)) {
        tick_if_due(exchange);
        wait_a_tick(exchange);
    }
    *next = nb_exchange_pop_counted(exchange);
    if (!*next && exchange->phase != NB_STEP_FAILED)
        exchange->phase = NB_STEP_APPLYING;
    return is_still_running(exchange, err);
}

void nb_exchange_fail_step(nb_exchange *exchange, const char *error)
{
    lock(exchange);
    nb_exchange_mark_failure(exchange, error);
    nb_fleet_dispatch(exchange->fleet, NULL, NULL);
    unlock(exchange);
}

int nb_exchange_contributor_count(nb_exchange *exchange)
{
    lock(exchange);
    int count = (int)(exchange->contributors.size / sizeof(uint64_t));
    unlock(exchange);
    return count;
}

void nb_exchange_finish_step(nb_exchange *exchange, int32_t steps_finished)
{
    lock(exchange);
    exchange->phase = NB_BETWEEN_STEPS;
    exchange->steps_finished = steps_finished;
    pthread_cond_broadcast(&exchange->changed);
    unlock(exchange);
}
