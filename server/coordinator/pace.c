/* Estimates only decide who does the work, never what counts, so a wrong one costs time alone. */
#include <math.h>

#include "base/macros.h"
#include "rpc/pacing/uploads.h"
#include "server/coordinator/state.h"

enum {
    /* A worker that was found slow, and so gets no work, is given another try after this. */
    SPEED_KNOWN_MS = 30000,
    HUNG_MS = 3 * NB_STALL_MS,
};

/* Estimates are noisy, and a difference below this is not worth acting on. */
static bool is_clearly_sooner(double a_ms, double b_ms)
{
    return 1.25 * a_ms + 100 < b_ms;
}

static double known_ms_per_token(const nb_coordinator *c, const nb_worker_state *w)
{
    double one_try_ms = w->ms_per_token * c->tasks[0].task.token_count;
    bool outdated = (double)(c->now_ms - w->measured_ms) > fmax(SPEED_KNOWN_MS, 10 * one_try_ms);
    return outdated && !w->lease ? 0 : w->ms_per_token;
}

static double busy_devices(const nb_worker_state *w, uint32_t micro_batch_count)
{
    return NB_MIN(w->device_count, micro_batch_count);
}

static bool is_silent_for(const nb_coordinator *c, const nb_worker_state *w, int64_t duration_ms)
{
    return w->loading || (!w->waiting && c->now_ms - w->active_ms >= duration_ms);
}

bool nb_pace_is_stalled(const nb_coordinator *c, const nb_worker_state *w)
{
    return is_silent_for(c, w, NB_STALL_MS);
}

bool nb_pace_is_hung(const nb_coordinator *c, const nb_worker_state *w)
{
    return is_silent_for(c, w, HUNG_MS);
}

bool nb_pace_sum_is_old(const nb_coordinator *c, const nb_worker_state *w)
{
    size_t ready_count = 0;
    for (size_t i = 0; i < c->worker_count; i++)
        ready_count += !c->workers[i].loading;
    double limit_ms = nb_oldest_sum_ms(c->upload_ms, ready_count);
    /* A sum that leaves devices idle is not yet worth handing in. */
    return w->granted_count >= w->device_count && (double)(c->now_ms - w->opened_ms) >= limit_ms;
}

/* How long a micro-batch that is granted now would wait for a device. A worker asks as backward
 * starts, which is about a third of the way through the one before. */
static double queueing_ms(const nb_coordinator *c, const nb_worker_state *w)
{
    if (!w->lease || w->granted_count < w->device_count)
        return 0;
    return 2.0 / 3 * c->tasks[w->cursor].task.token_count * w->ms_per_token;
}

bool nb_pace_others_are_sooner(const nb_coordinator *c, const nb_worker_state *w, uint32_t task)
{
    double tokens = c->tasks[task].task.token_count, own_ms = tokens * known_ms_per_token(c, w);
    if (!is_clearly_sooner(0, own_ms))
        return false;

    /* Only clearly quicker workers are relied on, so the quickest is never turned away. */
    double left_tokens = (double)c->queued_tokens, tokens_per_ms = 0, quickest_ms = INFINITY;
    for (size_t i = 0; i < c->worker_count; i++) {
        const nb_worker_state *other = &c->workers[i];
        double other_ms = tokens * other->ms_per_token;
        if (other_ms == 0 || other->elsewhere || !is_clearly_sooner(other_ms, own_ms) ||
            nb_pace_is_stalled(c, other))
            continue;
        quickest_ms = fmin(quickest_ms, other_ms);
        tokens_per_ms += other->device_count / other->ms_per_token;
        if (other->lease)
            left_tokens += (double)(other->granted_tokens - other->done_tokens);
    }
    /* A tie goes to them, since one more worker also means more transfers. */
    return tokens_per_ms > 0 &&
           fmax(left_tokens / tokens_per_ms, quickest_ms) <= queueing_ms(c, w) + own_ms;
}

double nb_pace_remaining_ms(const nb_coordinator *c, const nb_worker_state *w)
{
    if (nb_pace_is_stalled(c, w))
        return INFINITY;
    const nb_set *set = &c->tasks[w->first].set;
    double not_yet_given_ms = (double)(set->token_count - w->granted_tokens) * w->ms_per_token /
                              busy_devices(w, set->size);
    /* One that is overdue is expected to take as long again as it is late. */
    return fabs((double)(w->due_ms - c->now_ms) + c->upload_ms) + not_yet_given_ms;
}

bool nb_pace_copy_is_sooner(const nb_coordinator *c, const nb_worker_state *w, const nb_set *set,
                            double remaining_ms)
{
    if (isinf(remaining_ms))
        return true;
    double own_ms = (double)set->token_count * w->ms_per_token / busy_devices(w, set->size);
    return own_ms > 0 && is_clearly_sooner(own_ms + c->upload_ms, remaining_ms);
}

void nb_pace_note_grant(const nb_coordinator *c, nb_worker_state *w, uint32_t task)
{
    int32_t tokens = c->tasks[task].task.token_count;
    int64_t due_ms = c->now_ms + (int64_t)(queueing_ms(c, w) + tokens * w->ms_per_token);
    w->granted_count++;
    w->granted_tokens += tokens;
    w->active_ms = c->now_ms;
    w->due_ms = NB_MAX(w->due_ms, due_ms);
}

void nb_pace_note_progress(const nb_coordinator *c, nb_worker_state *w, uint64_t done_tokens)
{
    w->active_ms = c->now_ms;
    int64_t done = (int64_t)NB_MIN(done_tokens, (uint64_t)w->granted_tokens);
    if (done <= w->done_tokens)
        return;
    w->done_tokens = done;
    double ms_per_done_token = (double)(c->now_ms - w->opened_ms) / (double)done;
    w->due_ms = c->now_ms + (int64_t)((double)(w->granted_tokens - done) * ms_per_done_token);
}

void nb_pace_note_upload(nb_coordinator *c, int64_t upload_ms)
{
    if (c->work == NB_WORK_GRADIENT)
        c->upload_ms += ((double)upload_ms - c->upload_ms) / (c->upload_ms > 0 ? 4 : 1);
}

void nb_pace_note_end(const nb_coordinator *c, nb_worker_state *w, bool finished)
{
    if (c->work != NB_WORK_GRADIENT)
        return;
    double device_ms =
        (double)NB_MAX(c->now_ms - w->opened_ms, 1) * busy_devices(w, w->granted_count);
    bool has_sample = finished || w->done_tokens > 0;
    double sample =
        device_ms / (double)(finished || !has_sample ? w->granted_tokens : w->done_tokens);
    if (has_sample)
        w->ms_per_token = w->ms_per_token > 0 ? (w->ms_per_token + sample) / 2 : sample;
    else /* all that is known is that it takes longer than this */
        w->ms_per_token = fmax(w->ms_per_token, sample);
    w->measured_ms = c->now_ms;
}
