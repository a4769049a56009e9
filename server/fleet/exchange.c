/* The job's life and the trainer's side. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "server/fleet/state.h"

/* How soon the coordinator notices a straggler. */
enum { TICK_MS = 100 };
/* Once one worker is ready, the first step waits this long for the others that are expected. */
enum { LATECOMER_MS = 20000 };

nb_exchange *nb_exchange_new(int32_t steps_finished, nb_device_history history)
{
    nb_exchange *x = nb_alloc(1, sizeof *x);
    pthread_mutex_init(&x->lock, NULL);
    pthread_cond_init(&x->for_trainer, NULL);
    pthread_cond_init(&x->for_leases, NULL);
    pthread_cond_init(&x->for_streams, NULL);
    x->shelf = nb_shelf_new();
    x->expected_workers = 1;
    x->coordinator = nb_coordinator_new();
    x->roll.history = history;
    x->steps_finished = steps_finished;
    return x;
}

static nb_contribution *pop_counted(nb_exchange *x)
{
    const size_t size = sizeof(nb_contribution *);
    nb_contribution *last = NULL;
    if (x->counted.size > 0) {
        memcpy(&last, x->counted.data + x->counted.size - size, size);
        nb_buffer_truncate(&x->counted, x->counted.size - size);
    }
    return last;
}

void nb_exchange_free(nb_exchange *exchange)
{
    if (!exchange)
        return;
    NB_ASSERT(!exchange->roll.members);
    while (exchange->counted.size > 0)
        nb_contribution_free(pop_counted(exchange));
    nb_buffer_free(&exchange->counted);
    nb_coordinator_free(exchange->coordinator);
    nb_shelf_free(exchange->shelf);
    free(exchange);
}

void nb_exchange_end(nb_exchange *exchange, nb_ending ending, const char *error)
{
    nb_exchange_lock(exchange);
    nb_exchange_end_locked(exchange, ending, error);
    nb_exchange_unlock(exchange);
}

nb_ending nb_exchange_ending(nb_exchange *exchange)
{
    nb_exchange_lock(exchange);
    nb_ending ending = exchange->ending;
    nb_exchange_unlock(exchange);
    return ending;
}

void nb_exchange_expect_workers(nb_exchange *exchange, int count)
{
    nb_exchange_lock(exchange);
    exchange->expected_workers = count;
    pthread_cond_broadcast(&exchange->for_trainer);
    nb_exchange_unlock(exchange);
}

bool nb_exchange_set_paused(nb_exchange *exchange, bool paused)
{
    nb_exchange_lock(exchange);
    exchange->paused = paused;
    pthread_cond_broadcast(&exchange->for_trainer);
    while (exchange->paused && exchange->phase == NB_STEP_APPLYING &&
           exchange->ending == NB_RUNNING)
        pthread_cond_wait(&exchange->for_trainer, &exchange->lock);
    bool running = exchange->ending == NB_RUNNING;
    nb_exchange_unlock(exchange);
    return running;
}

void nb_exchange_set_obstacle(nb_exchange *exchange, const char *text)
{
    nb_exchange_lock(exchange);
    nb_fail(&exchange->obstacle, "%s", text ? text : "");
    nb_make_printable(exchange->obstacle.message);
    nb_exchange_unlock(exchange);
}

/* Also releases the lock. */
static bool still_running(nb_exchange *x, nb_error *err)
{
    bool running = x->ending == NB_RUNNING;
    if (!running)
        *err = x->error;
    nb_exchange_unlock(x);
    return running;
}

void nb_exchange_offer_shard(nb_exchange *exchange, const nb_shard *shard)
{
    nb_shelf_add(exchange->shelf, shard);
    nb_exchange_lock(exchange);
    pthread_cond_broadcast(&exchange->for_streams);
    nb_exchange_unlock(exchange);
}

bool nb_exchange_open(nb_exchange *exchange, nb_error *err)
{
    nb_exchange_lock(exchange);
    exchange->base_ready = true;
    pthread_cond_broadcast(&exchange->for_streams);
    if (exchange->ending == NB_RUNNING && !exchange->roll.members)
        nb_log("waiting for workers");
    for (int64_t none_ready_ms = nb_now_ms(); exchange->ending == NB_RUNNING;) {
        int ready_count = nb_roll_ready_count(&exchange->roll);
        if (ready_count == 0)
            none_ready_ms = nb_now_ms();
        if (ready_count >= exchange->expected_workers || nb_now_ms() - none_ready_ms > LATECOMER_MS)
            break;
        nb_wait_ms(&exchange->for_trainer, &exchange->lock, TICK_MS);
    }
    return still_running(exchange, err);
}

bool nb_exchange_wants_bf16(nb_exchange *exchange)
{
    bool wanted = false;
    nb_exchange_lock(exchange);
    for (const nb_member *member = exchange->roll.members; member; member = member->next)
        wanted |= member->wants_bf16;
    nb_exchange_unlock(exchange);
    return wanted;
}

void nb_exchange_start_step(nb_exchange *exchange, const nb_open_step *step)
{
    nb_fleet_event event = {
        .kind = NB_EVENT_STEP_STARTED,
        .step.tasks = step->tasks,
        .step.work = step->work,
        .step.task_count = (size_t)step->batch->micro_batch_count,
    };
    int64_t wanted_loss_count = 0;
    for (int32_t i = 0; i < step->batch->micro_batch_count; i++)
        if (step->batch->micro_batches[i].losses)
            wanted_loss_count += nb_count_targets(&step->batch->micro_batches[i]);

    nb_exchange_lock(exchange);
    exchange->step = *step;
    exchange->wanted_loss_count = wanted_loss_count;
    exchange->phase = event.step.task_count > 0 ? NB_STEP_OPEN : NB_STEP_COUNTED;
    exchange->round_count++;
    exchange->contributor_count = 0;
    if (step->work == NB_WORK_GRADIENT)
        exchange->micro_batch_count = step->batch->micro_batch_count;
    pthread_cond_broadcast(&exchange->for_trainer); /* a pause need not wait for an evaluation */
    if (event.step.task_count > 0)
        nb_exchange_dispatch(exchange, &event, NULL);
    nb_exchange_unlock(exchange);
}

static void tick_if_due(nb_exchange *x)
{
    if (nb_now_ms() - x->ticked_ms < TICK_MS)
        return;
    x->ticked_ms = nb_now_ms();
    nb_exchange_dispatch(x, &(nb_fleet_event){.kind = NB_EVENT_TICK}, NULL);
}

bool nb_exchange_take_contribution(nb_exchange *exchange, nb_contribution **next, nb_error *err)
{
    nb_exchange_lock(exchange);
    while (exchange->ending == NB_RUNNING && exchange->counted.size == 0 &&
           (exchange->phase == NB_STEP_OPEN || exchange->paused)) {
        tick_if_due(exchange);
        nb_wait_ms(&exchange->for_trainer, &exchange->lock, TICK_MS);
    }
    *next = exchange->ending == NB_RUNNING ? pop_counted(exchange) : NULL;
    if (!*next)
        exchange->phase = NB_STEP_APPLYING;
    return still_running(exchange, err);
}

int nb_exchange_contributor_count(nb_exchange *exchange)
{
    nb_exchange_lock(exchange);
    int count = exchange->contributor_count;
    nb_exchange_unlock(exchange);
    return count;
}

void nb_exchange_finish_step(nb_exchange *exchange)
{
    nb_exchange_lock(exchange);
    exchange->phase = NB_BETWEEN_STEPS;
    exchange->steps_finished = exchange->step.number;
    pthread_cond_broadcast(&exchange->for_trainer);
    nb_exchange_unlock(exchange);
}

void nb_exchange_await_farewells(nb_exchange *exchange, int64_t timeout_ms)
{
    int64_t deadline_ms = nb_now_ms() + timeout_ms;
    nb_exchange_lock(exchange);
    for (int64_t left_ms = timeout_ms; exchange->roll.uninformed.count > 0 && left_ms > 0;
         left_ms = deadline_ms - nb_now_ms())
        nb_wait_ms(&exchange->for_trainer, &exchange->lock, left_ms);
    nb_exchange_unlock(exchange);
}
