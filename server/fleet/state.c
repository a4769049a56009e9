#include "server/fleet/state.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/wording.h"
#include "rpc/transport/listener.h"

/* How soon a waiting call notices that its client has gone. */
enum { CALL_CHECK_MS = 100 };

nb_exchange *nb_fleet_find_exchange(const nb_fleet *f, uint64_t job)
{
    nb_exchange *x = job ? f->exchanges : NULL;
    while (x && x->id != job)
        x = x->next;
    return x;
}

bool nb_fleet_wait_in_call(nb_fleet *f, pthread_cond_t *change, nb_call *call)
{
    nb_wait_ms(change, &f->lock, CALL_CHECK_MS);
    nb_fleet_unlock(f);
    bool over = nb_call_is_over(call);
    nb_fleet_lock(f);
    return !over;
}

void nb_fleet_wake_jobs(nb_fleet *f)
{
    for (nb_exchange *x = f->exchanges; x; x = x->next)
        pthread_cond_broadcast(&x->changed);
}

nb_contribution *nb_exchange_pop_counted(nb_exchange *x)
{
    const size_t size = sizeof(nb_contribution *);
    nb_contribution *last = NULL;
    if (x->counted.size > 0) {
        memcpy(&last, x->counted.data + x->counted.size - size, size);
        nb_buffer_truncate(&x->counted, x->counted.size - size);
    }
    return last;
}

/* Its contributions hold staging memory that other jobs need. */
static void drop_round(nb_exchange *x, const char *error)
{
    nb_fail(&x->error, "%s", error ? error : "");
    nb_make_printable(x->error.message);
    x->must_abandon = x->id != 0;
    while (x->counted.size > 0)
        nb_contribution_free(nb_exchange_pop_counted(x));
    pthread_cond_broadcast(&x->changed);
}

void nb_exchange_mark_end(nb_exchange *x, nb_ending ending, const char *error)
{
    if (x->ending != NB_RUNNING)
        return;
    x->ending = ending;
    drop_round(x, error);
    nb_fleet *f = x->fleet;
    if (f->takes_jobs)
        return;
    f->ending = ending;
    f->error = x->error;
    pthread_cond_broadcast(&f->for_leases);
    pthread_cond_broadcast(&f->for_streams);
}

void nb_exchange_mark_failure(nb_exchange *x, const char *error)
{
    if (!x->offer.is_driven) {
        nb_exchange_mark_end(x, NB_FAILED, error);
    } else if (x->ending == NB_RUNNING) {
        x->phase = NB_STEP_FAILED;
        drop_round(x, error);
    }
}

void nb_exchange_warn(const nb_exchange *x, const char *format, ...)
{
    char text[sizeof x->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const nb_log_listener *own = nb_log_listener_of_thread();
    nb_log_set_listener(x->listener);
    nb_warn("%s", text);
    nb_log_set_listener(own);
}

void nb_exchange_note_kind(nb_exchange *x, const nb_identity *identity)
{
    if (x->ending == NB_RUNNING && nb_device_history_add(&x->history, identity))
        nb_exchange_warn(x,
                         "the fleet is mixed: %s has %s, but the job began on %s, so the adapter "
                         "may differ by rounding from run to run",
                         identity->name, identity->device_kind, x->history.first_kind);
}

nb_adapter_offer nb_exchange_adapter_offer(const nb_exchange *x)
{
    return (nb_adapter_offer){.hash = x->step.fp32.hash,
                              .has_bf16 = x->step.bf16.bytes != NULL,
                              .bf16_hash = x->step.bf16.hash};
}
