/* Workers die of a micro-batch because they are too small for it, because it is beyond any worker,
 * or for no fault of its own: on spot machines most of them may, and then a long one sees the most
 * deaths. Three steps tell these apart.
 *
 * 1. A suspect goes to the longest-lived worker, since those who died on it and were started again
 *    are the youngest. So all who were there when it became one, its elders, try it in turn.
 * 2. Once its deaths cannot be explained by the rate seen on all the others, it is on trial. The
 *    longest-lived worker must first live without it for much longer than anyone has lived with it.
 *    If that worker dies meanwhile, workers die by themselves, and the trial is put off.
 * 3. It is convicted when several have passed that test and then died promptly, and after them
 *    everyone else who was there. */
#include <math.h>

#include "base/macros.h"
#include "server/coordinator/state.h"

enum { SUSPICIOUS_DEATHS = 2, FEWEST_TRIAL_DEATHS = 3, TELLING_DEATHS = 3 };
enum { SHORTEST_PROBATION_MS = 1000 };
#define TRIAL_ODDS 1e-9

bool nb_deaths_suspect(const nb_task_state *task)
{
    return task->suspicion.death_count >= SUSPICIOUS_DEATHS;
}

static bool is_elder(const nb_worker_state *w, const nb_suspicion *s)
{
    return w->rank <= s->youngest_elder;
}

bool nb_deaths_need_eldest(const nb_coordinator *c, const nb_task_state *task)
{
    const nb_suspicion *s = &task->suspicion;
    if (!nb_deaths_suspect(task) || s->death_count < s->next_trial_from_count)
        return false;
    for (size_t i = 0; i < c->worker_count; i++)
        if (is_elder(&c->workers[i], s) && !nb_pace_is_stalled(c, &c->workers[i]))
            return true;
    /* Where lives are of one length, the eldest has the least left, so others get a turn too. */
    return s->is_on_trial || s->death_count % 2 == 0;
}

static int64_t probation_ms(const nb_suspicion *s)
{
    return NB_MAX(4 * s->longest_held_ms, SHORTEST_PROBATION_MS);
}

static bool wants_probation(const nb_suspicion *s)
{
    return s->is_on_trial && s->telling_count < TELLING_DEATHS;
}

bool nb_deaths_allow(const nb_coordinator *c, const nb_worker_state *w, const nb_task_state *task)
{
    const nb_suspicion *s = &task->suspicion;
    return !wants_probation(s) || c->now_ms - NB_MAX(s->died_ms, w->ready_ms) >= probation_ms(s);
}

static bool is_beyond_chance(const nb_coordinator *c, const nb_suspicion *s)
{
    double other_deaths = (double)(c->death_total - s->death_count);
    double death_rate = (other_deaths + 1) / (other_deaths + (double)c->counted_total + 2);
    return s->death_count >= FEWEST_TRIAL_DEATHS && pow(death_rate, s->death_count) < TRIAL_ODDS;
}

/* One that is still loading counts: the largest machine may be the last to be ready. */
static bool has_other_elder(const nb_coordinator *c, const nb_suspicion *s,
                            const nb_worker_state *dead)
{
    for (const nb_worker_state *w = c->workers; w < c->workers + c->worker_count; w++)
        if (w != dead && is_elder(w, s) && (w->loading || !nb_pace_is_hung(c, w)))
            return true;
    return false;
}

static nb_death weigh_death(const nb_coordinator *c, nb_suspicion *s, const nb_worker_state *w)
{
    int64_t held_ms = c->now_ms - w->opened_ms;
    if (wants_probation(s)) {
        s->telling_count = 2 * held_ms <= probation_ms(s) ? s->telling_count + 1 : 0;
        s->youngest_elder = c->last_rank;
    }
    s->died_ms = c->now_ms;
    if (w->granted_count == 1)
        s->longest_held_ms = NB_MAX(s->longest_held_ms, held_ms);

    if (s->is_on_trial)
        return wants_probation(s) || has_other_elder(c, s, w) ? NB_DEATH_ORDINARY
                                                              : NB_DEATH_CONVICTS;
    s->is_on_trial = s->death_count >= s->next_trial_from_count && is_beyond_chance(c, s);
    return s->is_on_trial ? NB_DEATH_OPENS_TRIAL : NB_DEATH_ORDINARY;
}

/* Until as many again have died, anyone may take them. */
static void put_off_trials_that_awaited(nb_coordinator *c, const nb_worker_state *w)
{
    for (uint32_t i = 0; i < c->task_count; i++) {
        nb_task_state *task = &c->tasks[i];
        nb_suspicion *s = &task->suspicion;
        if (!wants_probation(s) || task->state != NB_QUEUED || nb_trust_eldest(c, task) != w)
            continue;
        *s = (nb_suspicion){
            .death_count = s->death_count,
            .longest_held_ms = s->longest_held_ms,
            .next_trial_from_count = 2 * s->death_count,
        };
    }
}

nb_death nb_deaths_note(nb_coordinator *c, const nb_worker_state *w)
{
    if (!w->lease || !nb_deaths_suspect(&c->tasks[w->cursor]))
        put_off_trials_that_awaited(c, w);
    /* Twins that are lost together, as in an outage, are one piece of evidence and not several. */
    if (!w->lease || c->tasks[w->first].set.holder_count > 1)
        return NB_DEATH_ORDINARY;

    /* Each device may have been in one micro-batch's backward pass, with the next one granted. */
    c->death_total++;
    uint32_t index = w->first;
    for (uint64_t left = w->granted_count; left > 0; left--, index = c->tasks[index].next) {
        nb_suspicion *s = &c->tasks[index].suspicion;
        if (left <= 2 * (uint64_t)w->device_count && ++s->death_count == SUSPICIOUS_DEATHS)
            s->youngest_elder = c->last_rank;
    }
    return weigh_death(c, &c->tasks[w->cursor].suspicion, w);
}
