#include "simulator.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "server/coordinator/scheduler.h"

enum { JOB_ID = 1 };
enum { FULL_TOKENS = 2048, TICK_MS = 100, REPORT_MS = 250, KEEPALIVE_MS = 30000, REJOIN_MS = 1000 };
#define NEVER INT64_MAX
#define GIVE_UP_MS (INT64_C(48) * 3600 * 1000)

/* Transfers go a layer at a time, so the last layer's is hidden by nothing. */
enum { LAYER_COUNT = 32 };

typedef enum { ABSENT, LOADING, ASKING, WAITING, FORWARD, BACKWARD, HANDING_IN } phase;
typedef enum { DOWN, UP, DIRECTION_COUNT } direction;

typedef struct {
    uint64_t id;
    phase phase;
    int64_t wake_ms;         /* when the phase ends */
    int64_t silent_until_ms; /* frozen or cut off: nothing goes in or out */
    int64_t dropped_at_ms;   /* when the server gives up on a silent worker */
    int64_t dies_at_ms;      /* of age, or of the long row */
    int64_t reported_ms, pass_start_ms;
    bool cancelled;

    double unsent_ms[DIRECTION_COUNT]; /* what its transfers would still take, alone on the link */
    bool is_refused, has_place;
    int64_t uploading_ms;

    uint64_t lease;
    int64_t version, adapter_version; /* of the step that it works on, and of the adapter it has */
    uint32_t set[SIM_MAX_MICRO_BATCHES];
    size_t set_size, done_count;
    int64_t done_tokens;
} worker;

typedef struct {
    const sim_scenario *scenario;
    nb_random random;
    sim_result result;
    int64_t now_ms, updated_ms;
    uint64_t last_id;

    nb_scheduler *scheduler;
    int step;        /* finished so far */
    int64_t version; /* differs for each step that is started, also after a restart */
    bool step_complete;
    nb_task tasks[SIM_MAX_MICRO_BATCHES];
    bool counted[SIM_MAX_MICRO_BATCHES];
    worker *workers;
} sim;

static int below(nb_random *random, int bound)
{
    return (int)nb_random_below(random, (uint64_t)bound);
}

static void require(sim *s, bool holds, const char *rule)
{
    if (!holds && !s->result.violation)
        s->result.violation = rule;
}

static worker *find(sim *s, uint64_t id)
{
    for (int i = 0; i < s->scenario->worker_count; i++)
        if (s->workers[i].id == id)
            return &s->workers[i];
    return NULL;
}

static bool is_liar(const sim *s, const worker *w)
{
    return s->scenario->has_liar && w == s->workers;
}

static void enter(worker *w, phase next, int64_t wake_ms)
{
    w->phase = next;
    w->wake_ms = wake_ms;
}

static int32_t current_tokens(const sim *s, const worker *w)
{
    return s->tasks[w->set[w->done_count]].token_count;
}

/* Of the current micro-batch, forward and backward. */
static int64_t pass_ms(const sim *s, const worker *w)
{
    return 1 + (int64_t)s->scenario->micro_batch_ms[w - s->workers] * current_tokens(s, w) /
                   FULL_TOKENS;
}

static int64_t forward_ms(const sim *s, const worker *w)
{
    return pass_ms(s, w) / 3;
}

static bool is_long_row(const sim *s, uint32_t micro_batch)
{
    return s->scenario->long_row_factor && s->step == s->scenario->step_count - 1 &&
           micro_batch == 0;
}

static void start_forward(sim *s, worker *w)
{
    if (w - s->workers < s->scenario->small_count && is_long_row(s, w->set[w->done_count]))
        w->dies_at_ms = NB_MIN(w->dies_at_ms, s->now_ms + pass_ms(s, w) / 2);
    w->pass_start_ms = s->now_ms;
    enter(w, FORWARD, s->now_ms + forward_ms(s, w));
}

static void drop_transfers(worker *w)
{
    w->unsent_ms[DOWN] = w->unsent_ms[UP] = 0;
    w->is_refused = w->has_place = false;
    w->uploading_ms = 0;
}

/* -- The server's link -- */

static bool is_sending(const sim *s, const worker *w, direction way)
{
    return w->unsent_ms[way] > 0 && s->now_ms >= w->silent_until_ms &&
           (way == DOWN || w->has_place);
}

static int sender_count(const sim *s, direction way)
{
    int count = 0;
    for (int i = 0; i < s->scenario->worker_count; i++)
        count += is_sending(s, &s->workers[i], way);
    return count;
}

/* A silent upload is evicted. */
static void give_out_places(sim *s)
{
    int free_count = s->scenario->place_count ? s->scenario->place_count : SIM_MAX_WORKERS;
    for (int i = 0; i < s->scenario->worker_count; i++) {
        s->workers[i].has_place &= s->now_ms >= s->workers[i].silent_until_ms;
        free_count -= s->workers[i].has_place;
    }
    for (int i = 0; free_count > 0 && i < s->scenario->worker_count; i++) {
        worker *w = &s->workers[i];
        if (w->is_refused && !w->has_place && s->now_ms >= w->silent_until_ms) {
            w->has_place = true;
            free_count--;
        }
    }
}

/* Lets time pass until `until_ms`, or until a transfer ends if that is sooner. */
static void run_link(sim *s, int64_t until_ms)
{
    int counts[] = {sender_count(s, DOWN), sender_count(s, UP)};
    int64_t duration_ms = NB_MAX(until_ms - s->now_ms, 0);
    for (direction way = DOWN; way < DIRECTION_COUNT; way++)
        for (int i = 0; counts[way] && i < s->scenario->worker_count; i++)
            if (is_sending(s, &s->workers[i], way))
                duration_ms =
                    NB_MIN(duration_ms, (int64_t)ceil(s->workers[i].unsent_ms[way] * counts[way]));
    for (direction way = DOWN; way < DIRECTION_COUNT; way++) {
        for (int i = 0; counts[way] && i < s->scenario->worker_count; i++) {
            worker *w = &s->workers[i];
            if (!is_sending(s, w, way))
                continue;
            w->unsent_ms[way] -= (double)duration_ms / counts[way];
            if (way == UP)
                w->uploading_ms += duration_ms;
            else
                w->wake_ms =
                    NB_MAX(w->wake_ms, s->now_ms + duration_ms + forward_ms(s, w) / LAYER_COUNT);
        }
    }
    s->now_ms += duration_ms;
}

/* When its phase ends, as far as is known. */
static int64_t due_ms(const worker *w)
{
    bool awaits_link = (w->phase == FORWARD && w->unsent_ms[DOWN] > 0) ||
                       (w->phase == HANDING_IN && (w->unsent_ms[UP] > 0 || !w->has_place));
    return awaits_link ? NEVER : NB_MAX(w->wake_ms, w->silent_until_ms);
}

/* -- The server's side -- */

static void take_grant(sim *s, worker *w, const nb_action *action)
{
    bool opens = w->phase == WAITING;
    require(s, opens || w->lease == action->lease, "a grant went to a worker that had not asked");
    require(s, !s->counted[action->micro_batch], "a counted micro-batch was granted");
    if (opens)
        w->set_size = w->done_count = 0;
    w->set[w->set_size++] = action->micro_batch;
    if (!opens)
        return;
    w->lease = action->lease;
    w->version = s->version;
    w->done_tokens = 0;
    w->cancelled = false;
    w->unsent_ms[DOWN] = w->adapter_version == w->version ? 0 : s->scenario->download_ms;
    start_forward(s, w);
}

static void add_to_ledger(sim *s, const worker *w, const nb_fleet_event *event)
{
    NB_ASSERT(event->kind == NB_EVENT_CONTRIBUTION_ARRIVED);
    require(s, w->version == s->version, "a sum for another step was counted");
    for (size_t i = 0; i < event->contribution.count; i++) {
        require(s, !s->counted[event->contribution.micro_batches[i]],
                "a micro-batch was counted twice");
        s->counted[event->contribution.micro_batches[i]] = true;
    }
}

static void complete_step(sim *s)
{
    for (int i = 0; i < s->scenario->micro_batch_count; i++)
        require(s, s->counted[i], "a step was applied without one of its micro-batches");
    s->step_complete = true;
    s->updated_ms = s->now_ms + s->scenario->update_ms;
}

/* Returns whether the event's contribution was counted. */
static bool send(sim *s, nb_fleet_event event)
{
    if (s->result.stopped)
        return false;
    bool counted = false, unaudited = false;
    event.job = event.worker ? 0 : JOB_ID;
    nb_actions actions = nb_scheduler_handle(s->scheduler, &event, s->now_ms);
    for (size_t i = 0; i < actions.count; i++) {
        const nb_action *action = &actions.items[i];
        worker *w = find(s, action->worker);
        require(s, w != NULL, "an action names a worker that has left");
        if (!w)
            break;
        switch (action->kind) {
        case NB_ACTION_GRANT:
            take_grant(s, w, action);
            break;
        case NB_ACTION_REFUSE:
            w->is_refused = true;
            w->unsent_ms[UP] = s->scenario->upload_ms * (LAYER_COUNT - 1) / LAYER_COUNT;
            break;
        case NB_ACTION_CANCEL:
            s->result.cancel_count++;
            /* Sometimes the news is too slow, and the sum comes late. */
            w->cancelled = s->scenario->fault_gap_ms == 0 || below(&s->random, 4) > 0;
            break;
        case NB_ACTION_ADD_TO_SUM:
            require(s, !is_liar(s, w) || !s->tasks[action->micro_batch].audited || unaudited,
                    "a wrong sum passed its audit");
            add_to_ledger(s, w, &event);
            counted = true;
            break;
        case NB_ACTION_APPLY_STEP:
            complete_step(s);
            break;
        case NB_ACTION_NOTE_UNAUDITED:
            unaudited = true;
            break;
        case NB_ACTION_NOTE_TRIAL:
            s->result.trial_count++;
            break;
        case NB_ACTION_STOP_LETHAL:
            require(s,
                    s->scenario->small_count == s->scenario->worker_count &&
                        is_long_row(s, action->micro_batch),
                    "a micro-batch that some worker could compute was convicted");
            s->result.stopped = true;
            return false;
        case NB_ACTION_DROP_WORKER:
            require(s, is_liar(s, w), "a sound worker was dropped");
            s->result.drop_count++;
            *w = (worker){.wake_ms = NEVER, .dropped_at_ms = NEVER, .dies_at_ms = NEVER};
            break;
        case NB_ACTION_STOP_DISPUTED:
            require(s, s->scenario->has_liar, "sound workers were found to disagree");
            s->result.stopped = true;
            return false;
        default:
            require(s, false, "a sound micro-batch was blamed");
        }
    }
    return counted;
}

static void start_step(sim *s)
{
    nb_random sizes =
        nb_random_start(s->scenario->seed, NB_RANDOM_SYNTHETIC, (uint64_t)s->step + 1);
    int32_t tokens = FULL_TOKENS;
    for (int i = 0; i < s->scenario->micro_batch_count; i++) {
        s->tasks[i] = (nb_task){tokens, below(&sizes, 100) < s->scenario->audit_percent};
        if (is_long_row(s, (uint32_t)i))
            s->tasks[i].token_count *= s->scenario->long_row_factor;
        s->counted[i] = false;
        if (s->scenario->uneven)
            tokens -= below(&sizes, 1 + tokens / s->scenario->micro_batch_count);
        tokens = NB_MAX(tokens, 2);
    }
    s->version++;
    s->step_complete = false;
    send(s, (nb_fleet_event){.kind = NB_EVENT_STEP_STARTED,
                             .step.tasks = s->tasks,
                             .step.task_count = (size_t)s->scenario->micro_batch_count});
}

/* -- The workers' side -- */

static void ask(sim *s, worker *w)
{
    drop_transfers(w);
    enter(w, WAITING, NEVER);
    send(s, (nb_fleet_event){.kind = NB_EVENT_LEASE_WANTED,
                             .worker = w->id,
                             .request.process = (uint64_t)(w - s->workers),
                             .request.device_count = 1});
}

static bool hand_in(sim *s, worker *w, size_t count)
{
    return send(s, (nb_fleet_event){.kind = NB_EVENT_CONTRIBUTION_ARRIVED,
                                    .worker = w->id,
                                    .contribution.lease = w->lease,
                                    .contribution.micro_batches = w->set,
                                    .contribution.count = count,
                                    .contribution.upload_ms = w->uploading_ms,
                                    .contribution.digest = {{is_liar(s, w)}}});
}

static void finish_upload(sim *s, worker *w)
{
    int mishap = s->scenario->fault_gap_ms ? below(&s->random, 40) : -1;
    /* 0: the stream is cut half-way. 1: a grant was lost on its way, so the sum lacks it. */
    if (mishap != 0)
        s->result.discard_count += !hand_in(s, w, w->set_size - (mishap == 1));
    if (mishap == 2)
        require(s, !hand_in(s, w, w->set_size), "a sum that was sent twice counted again");
    enter(w, ASKING, s->now_ms);
}

static void finish_backward(sim *s, worker *w)
{
    w->done_tokens += current_tokens(s, w);
    if (++w->done_count < w->set_size) {
        start_forward(s, w);
    } else {
        w->unsent_ms[UP] = fmax(w->unsent_ms[UP], 0) + s->scenario->upload_ms / LAYER_COUNT;
        enter(w, HANDING_IN, s->now_ms);
    }
}

static void join(sim *s, worker *w)
{
    const sim_scenario *scenario = s->scenario;
    w->id = ++s->last_id;
    if (s->now_ms < scenario->short_lives_until_ms)
        w->dies_at_ms = s->now_ms + scenario->life_ms - below(&s->random, scenario->life_ms / 2);
    send(s, (nb_fleet_event){.kind = NB_EVENT_WORKER_JOINED, .worker = w->id});
    if (scenario->loading_ms)
        enter(w, LOADING, s->now_ms + below(&s->random, scenario->loading_ms));
    else
        ask(s, w);
}

static void finish_phase(sim *s, worker *w)
{
    if (w->phase == ABSENT) {
        join(s, w);
    } else if (w->phase == LOADING || w->phase == ASKING) {
        ask(s, w);
    } else if (w->phase == FORWARD) {
        w->adapter_version = w->version;
        w->pass_start_ms = s->now_ms - forward_ms(s, w);
        enter(w, BACKWARD, w->pass_start_ms + pass_ms(s, w));
        send(s, (nb_fleet_event){.kind = NB_EVENT_EXTENSION_WANTED,
                                 .worker = w->id,
                                 .extension.lease = w->lease});
    } else if (w->phase == BACKWARD) {
        finish_backward(s, w);
    } else {
        finish_upload(s, w);
    }
}

static void report_progress(sim *s, worker *w)
{
    int64_t done = w->done_tokens;
    if (w->phase != HANDING_IN)
        done += current_tokens(s, w) *
                NB_MIN(s->now_ms - w->pass_start_ms,
                       w->phase == FORWARD ? forward_ms(s, w) : pass_ms(s, w)) /
                pass_ms(s, w);
    w->reported_ms = s->now_ms;
    send(s, (nb_fleet_event){.kind = NB_EVENT_PROGRESS,
                             .worker = w->id,
                             .progress.lease = w->lease,
                             .progress.done_tokens = (uint64_t)done});
}

static void vanish(worker *w, int64_t back_ms)
{
    drop_transfers(w);
    w->id = 0;
    w->phase = ABSENT;
    w->wake_ms = back_ms;
    w->dropped_at_ms = w->dies_at_ms = NEVER;
    w->adapter_version = 0;
}

static void disconnect(sim *s, worker *w, int64_t back_ms)
{
    if (w->phase == ABSENT)
        return;
    if (w->phase == WAITING && w->id % 2) /* either of its calls may be seen to end first */
        send(s, (nb_fleet_event){.kind = NB_EVENT_REQUEST_WITHDRAWN, .worker = w->id});
    send(s, (nb_fleet_event){.kind = NB_EVENT_WORKER_LEFT, .worker = w->id});
    vanish(w, back_ms);
}

static void advance(sim *s, worker *w)
{
    if (s->now_ms >= w->dropped_at_ms)
        disconnect(s, w, w->silent_until_ms);
    if (s->now_ms >= w->dies_at_ms)
        disconnect(s, w, s->now_ms + 1 + below(&s->random, s->scenario->restart_ms));
    if (s->now_ms < w->silent_until_ms)
        return;
    if (w->phase >= FORWARD && w->cancelled)
        ask(s, w);
    else if (s->now_ms >= due_ms(w))
        finish_phase(s, w);
    else if (w->phase >= FORWARD && s->now_ms - w->reported_ms >= REPORT_MS)
        report_progress(s, w);
}

/* -- Faults -- */

static void start_server(sim *s)
{
    nb_scheduler_free(s->scheduler);
    s->scheduler = nb_scheduler_new();
    nb_scheduler_add_job(s->scheduler, JOB_ID, s->now_ms);
}

static void restart_server(sim *s)
{
    start_server(s);
    s->step -= below(&s->random, NB_MIN(s->step, 2) + 1); /* back to a checkpoint */
    s->result.restart_count++;
    for (int i = 0; i < s->scenario->worker_count; i++)
        if (s->workers[i].phase != ABSENT)
            vanish(&s->workers[i], s->now_ms + below(&s->random, REJOIN_MS));
    start_step(s);
}

/* A frozen worker also stops computing; one that is cut off does not. */
static void silence(sim *s, worker *w, int64_t duration_ms, bool frozen)
{
    if (w->phase == ABSENT || s->now_ms < w->silent_until_ms)
        return;
    w->silent_until_ms = s->now_ms + duration_ms;
    w->dropped_at_ms = duration_ms > KEEPALIVE_MS ? s->now_ms + KEEPALIVE_MS : NEVER;
    if (frozen && w->wake_ms != NEVER) {
        w->wake_ms += duration_ms;
        w->pass_start_ms += duration_ms;
    }
}

static void inject_fault(sim *s)
{
    int worker_count = s->scenario->worker_count, kind = below(&s->random, 40);
    worker *w = &s->workers[below(&s->random, worker_count)];
    int64_t duration_ms = 1 + below(&s->random, kind % 4 ? 5000 : 2 * KEEPALIVE_MS);
    if (kind == 0) {
        for (int i = 0; i < worker_count; i++)
            silence(s, &s->workers[i], duration_ms, false);
    } else if (kind == 1 && w - s->workers > 1) {
        /* Its device hangs for good, while it still answers pings. Two workers are spared. */
        w->silent_until_ms = w->dropped_at_ms = NEVER;
    } else if (kind < 4) {
        restart_server(s);
    } else if (kind < 20) {
        disconnect(s, w, s->now_ms + duration_ms);
    } else {
        silence(s, w, duration_ms, kind < 30);
    }
}

static void run_job(sim *s)
{
    const sim_scenario *scenario = s->scenario;
    int faults_left = scenario->fault_gap_ms ? scenario->fault_count : 0;
    int64_t tick_ms = 0, fault_ms = scenario->fault_gap_ms;
    start_step(s);
    while (!s->result.violation && !s->result.stopped) {
        if (faults_left > 0 && s->now_ms >= fault_ms) {
            inject_fault(s);
            faults_left--;
            fault_ms = s->now_ms + below(&s->random, 2 * scenario->fault_gap_ms);
        }
        if (s->now_ms >= tick_ms) {
            send(s, (nb_fleet_event){.kind = NB_EVENT_TICK});
            tick_ms = s->now_ms + TICK_MS;
        }
        for (int i = 0; i < scenario->worker_count; i++)
            advance(s, &s->workers[i]);
        if (s->step_complete && s->now_ms >= s->updated_ms) {
            if (++s->step == scenario->step_count)
                return;
            start_step(s);
        }

        int64_t next_ms = s->step_complete ? NB_MIN(tick_ms, s->updated_ms) : tick_ms;
        give_out_places(s);
        for (int i = 0; i < scenario->worker_count; i++)
            next_ms = NB_MIN(next_ms, NB_MIN(due_ms(&s->workers[i]), s->workers[i].dies_at_ms));
        run_link(s, next_ms);
        require(s, s->now_ms < GIVE_UP_MS, "the job never ended");
    }
}

sim_result sim_run(const sim_scenario *scenario)
{
    sim s = {
        .scenario = scenario,
        .random = nb_random_start(scenario->seed, NB_RANDOM_SYNTHETIC, 0),
        .workers = nb_alloc((size_t)scenario->worker_count, sizeof(worker)),
    };
    for (int i = 0; i < scenario->worker_count; i++)
        vanish(&s.workers[i], 0);
    start_server(&s);
    run_job(&s);
    s.result.elapsed_ms = s.now_ms;
    nb_scheduler_free(s.scheduler);
    free(s.workers);
    return s.result;
}

sim_scenario sim_random_scenario(uint64_t seed)
{
    nb_random random = nb_random_start(seed, NB_RANDOM_SHUFFLE, 0);
    sim_scenario scenario = {.seed = seed};
    /* Most fleets are small, where each worker matters; one in a hundred is of any size. */
    scenario.worker_count = 1 + below(&random, below(&random, 100) ? 8 : SIM_MAX_WORKERS);
    scenario.step_count = 1 + below(&random, 4);
    scenario.micro_batch_count = 1 + below(&random, 4 * scenario.worker_count);
    scenario.uneven = below(&random, 2);
    scenario.download_ms = scenario.upload_ms = below(&random, 1 + 1000 / scenario.worker_count);
    scenario.place_count = below(&random, 4);
    scenario.update_ms = below(&random, 100);
    scenario.fault_gap_ms = 20 + below(&random, 3000);
    scenario.fault_count = below(&random, 40);
    scenario.audit_percent = below(&random, 4) ? 0 : 1 + below(&random, 100);
    scenario.has_liar =
        scenario.audit_percent > 0 && scenario.worker_count > 1 && below(&random, 2);
    int typical_ms = 10 + below(&random, 1500);
    for (int i = 0; i < scenario.worker_count; i++)
        scenario.micro_batch_ms[i] = typical_ms * (below(&random, 5) ? 1 : 1 + below(&random, 10));
    return scenario;
}

sim_scenario sim_long_row_scenario(uint64_t seed)
{
    nb_random random = nb_random_start(seed, NB_RANDOM_SHUFFLE, 1);
    sim_scenario scenario = {.seed = seed};
    scenario.worker_count = 1 + below(&random, 12);
    scenario.step_count = 1 + below(&random, 8);
    scenario.micro_batch_count = 8 + below(&random, 40);
    scenario.long_row_factor = 10 + below(&random, 40);
    scenario.restart_ms = 1 + below(&random, 2000);
    int typical_ms = 5 + below(&random, 200);
    for (int i = 0; i < scenario.worker_count; i++)
        scenario.micro_batch_ms[i] = typical_ms * (1 + below(&random, 2));

    int kind = below(&random, 3);
    if (kind < 2) { /* all are small, or all but the last to join */
        scenario.small_count = scenario.worker_count - kind;
        scenario.loading_ms = below(&random, 2) ? 0 : 1 + below(&random, 10000);
    } else { /* from far too short for the long row to just long enough */
        scenario.life_ms = typical_ms * (5 + below(&random, 2 * scenario.long_row_factor));
        scenario.short_lives_until_ms = 100 * (int64_t)(scenario.life_ms + scenario.restart_ms);
    }
    return scenario;
}
