#include "worker/session.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "rpc/messages/job_description.h"

enum {
    LAST_WORD_MS = 2000,
    REPORT_INTERVAL_MS = 250,
    REPORT_TIMEOUT_MS = 5000,
    LEAVE_MS = 20000, /* Kubernetes and most spot markets allow 30 s after SIGTERM */
};

typedef struct {
    uint64_t id; /* 0 between leases */
    int64_t token_count, beat_count;
} lease_work;

struct nb_session {
    nb_client *client;
    nb_meter *meter;
    nb_call *call;
    Nibble__V1__JobEvent *welcome, *last_word;
    pthread_t listener, reporter; /* they run only after a welcome */
    nb_pulse pulse;
    _Atomic int64_t transfer_count;
    _Atomic int damaged_count;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool welcomed, over, leaving;
    lease_work lease;
    uint64_t cancelled_lease; /* the news may come before the lease itself */
    pthread_cond_t foretold;
    nb_next_turn next_turn; /* its job is 0 once it is taken */
    bool wants_next_turns;
};

nb_session *nb_session_new(nb_client *client)
{
    nb_session *session = nb_alloc(1, sizeof *session);
    session->client = client;
    session->meter = nb_meter_new();
    pthread_mutex_init(&session->lock, NULL);
    pthread_cond_init(&session->changed, NULL);
    pthread_cond_init(&session->foretold, NULL);
    return session;
}

void nb_session_free(nb_session *session)
{
    nb_message_free(session->welcome);
    nb_message_free(session->last_word);
    nb_meter_free(session->meter);
    free(session);
}

nb_client *nb_session_client(const nb_session *session)
{
    return session->client;
}

nb_meter *nb_session_meter(const nb_session *session)
{
    return session->meter;
}

int nb_session_note_download(nb_session *session, bool is_damaged)
{
    if (is_damaged)
        return ++session->damaged_count;
    session->damaged_count = 0;
    return 0;
}

/* -- Listening -- */

static void cancel_lease(nb_session *s, uint64_t id)
{
    pthread_mutex_lock(&s->lock);
    s->cancelled_lease = id;
    if (s->lease.id == id)
        s->pulse.cancelled = true;
    pthread_mutex_unlock(&s->lock);
}

static void note_next_turn(nb_session *s, const Nibble__V1__NextTurn *message)
{
    nb_next_turn next = {.job = message->job_id};
    if (!nb_adapter_offer_from_fields(&next.adapter, message->adapter_hash,
                                      message->bf16_adapter_hash))
        return;
    pthread_mutex_lock(&s->lock);
    s->next_turn = next;
    pthread_cond_signal(&s->foretold);
    pthread_mutex_unlock(&s->lock);
}

/* Reads to the end of the stream, or until the welcome comes. */
static void read_events(nb_session *s, nb_early_shard_handler *on_shard, void *context)
{
    Nibble__V1__JobEvent *event;
    while ((event = nb_call_receive(s->call, &nibble__v1__job_event__descriptor))) {
        Nibble__V1__JobEvent__EventCase kind = event->event_case;
        if (kind == NIBBLE__V1__JOB_EVENT__EVENT_WELCOME && !s->welcome) {
            s->welcome = event;
            return;
        }
        nb_shard shard;
        if (kind == NIBBLE__V1__JOB_EVENT__EVENT_PACKED_SHARD && on_shard &&
            nb_shard_from_message(&shard, event->packed_shard))
            on_shard(context, s, &shard);
        if (kind == NIBBLE__V1__JOB_EVENT__EVENT_CANCELLED_LEASE)
            cancel_lease(s, event->cancelled_lease);
        if (kind == NIBBLE__V1__JOB_EVENT__EVENT_NEXT_TURN)
            note_next_turn(s, event->next_turn);
        if (!s->last_word && (kind == NIBBLE__V1__JOB_EVENT__EVENT_ENDED ||
                              kind == NIBBLE__V1__JOB_EVENT__EVENT_DISMISSAL))
            s->last_word = event;
        else
            nb_message_free(event);
    }
}

static void *listen_to_server(void *argument)
{
    nb_session *s = argument;
    read_events(s, NULL, NULL);
    pthread_mutex_lock(&s->lock);
    s->over = true;
    s->pulse.cancelled = true;
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
    nb_session_interrupt(s);
    return NULL;
}

/* -- Reporting -- */

static bool tell(nb_session *s, const char *method, const ProtobufCMessage *message)
{
    nb_error ignored;
    void *reply = NULL;
    nb_rpc_code code = nb_client_ask(s->client, method, message, &reply,
                                     &nibble__v1__empty__descriptor, REPORT_TIMEOUT_MS, &ignored);
    nb_message_free(reply);
    return code == NB_RPC_OK;
}

typedef struct {
    int64_t activity;
    uint64_t figures_version;
} last_report;

/* Only real progress is reported: silence is how the server learns of a hung device. */
static void report_progress(nb_session *s, lease_work lease, last_report *last)
{
    Nibble__V1__ProgressReport report = NIBBLE__V1__PROGRESS_REPORT__INIT;
    report.worker_id = s->welcome->welcome->worker_id;
    int64_t beat_count = s->pulse.beat_count, activity = beat_count + s->transfer_count;
    if (lease.id && lease.beat_count > 0 && activity != last->activity) {
        last->activity = activity;
        report.lease_id = lease.id;
        /* A beat comes at the start of its piece of work. */
        report.done_tokens =
            (uint64_t)(lease.token_count * NB_MAX(beat_count - 1, 0) / lease.beat_count);
    }
    nb_worker_figures figures;
    uint64_t version = nb_meter_read(s->meter, &figures);
    Nibble__V1__WorkerFigures message = nb_figures_message(&figures);
    report.figures = version != last->figures_version ? &message : NULL;
    last->figures_version = version;
    if (report.lease_id || report.figures)
        tell(s, NB_METHOD("ReportProgress"), &report.base);
}

/* Returns the time by which the dismissal must have come. */
static int64_t ask_to_leave(nb_session *s)
{
    int64_t asked_ms = nb_now_ms();
    Nibble__V1__LeaveRequest request = NIBBLE__V1__LEAVE_REQUEST__INIT;
    request.worker_id = s->welcome->welcome->worker_id;
    return tell(s, NB_METHOD("Leave"), &request.base) ? asked_ms + LEAVE_MS : asked_ms;
}

static void *report_to_server(void *argument)
{
    nb_session *s = argument;
    last_report last = {0};
    int64_t leave_by_ms = INT64_MAX;
    pthread_mutex_lock(&s->lock);
    while (!s->over) {
        lease_work lease = s->lease;
        bool leaving = s->leaving;
        pthread_mutex_unlock(&s->lock);
        if (leaving && leave_by_ms == INT64_MAX)
            leave_by_ms = ask_to_leave(s);
        if (nb_now_ms() >= leave_by_ms)
            nb_call_cancel(s->call);
        report_progress(s, lease, &last);
        pthread_mutex_lock(&s->lock);
        if (!s->over && s->leaving == leaving)
            nb_wait_ms(&s->changed, &s->lock, REPORT_INTERVAL_MS);
    }
    pthread_mutex_unlock(&s->lock);
    return NULL;
}

/* -- Joining and leaving -- */

const Nibble__V1__Welcome *nb_session_join(nb_session *session,
                                           const Nibble__V1__JoinRequest *request,
                                           nb_early_shard_handler *on_shard, void *context)
{
    session->call =
        nb_client_start(session->client, NB_METHOD("Join"), &request->base, NB_NO_TIMEOUT);
    read_events(session, on_shard, context);
    if (!session->welcome)
        return NULL;
    pthread_mutex_lock(&session->lock);
    session->welcomed = true;
    pthread_mutex_unlock(&session->lock);
    int failure = pthread_create(&session->listener, NULL, listen_to_server, session) ||
                  pthread_create(&session->reporter, NULL, report_to_server, session);
    NB_ASSERT(!failure);
    return session->welcome->welcome;
}

void nb_session_leave(nb_session *session)
{
    pthread_mutex_lock(&session->lock);
    session->leaving = true;
    if (!session->welcomed)
        nb_client_cancel_others(session->client, NULL);
    pthread_cond_broadcast(&session->changed);
    pthread_mutex_unlock(&session->lock);
}

void nb_session_interrupt(nb_session *session)
{
    nb_client_cancel_others(session->client, session->call);
}

static bool tell_of_giving_up(nb_session *session, uint64_t job, const nb_error *cause,
                              bool at_planning)
{
    Nibble__V1__GiveUpRequest request = NIBBLE__V1__GIVE_UP_REQUEST__INIT;
    request.worker_id = session->welcome->welcome->worker_id;
    request.reason = nb_printable_copy(cause->message);
    request.at_planning = at_planning;
    request.job_id = job;
    bool is_told = tell(session, NB_METHOD("GiveUp"), &request.base);
    free(request.reason);
    return is_told;
}

void nb_session_give_up(nb_session *session, const nb_error *cause, bool at_planning)
{
    tell_of_giving_up(session, 0, cause, at_planning);
}

nb_outcome nb_session_decline(nb_session *session, uint64_t job, const nb_error *cause,
                              bool at_planning)
{
    nb_warn("leaving a job to other workers: %s", cause->message);
    return tell_of_giving_up(session, job, cause, at_planning) ? NB_GO_ON : NB_JOIN_AGAIN;
}

nb_worker_vitals nb_session_read_vitals(nb_session *session)
{
    pthread_mutex_lock(&session->lock);
    nb_worker_vitals vitals = {
        .is_member = session->welcomed && !session->over,
        .has_lease = session->lease.id != 0,
        .activity = session->pulse.beat_count + session->transfer_count,
    };
    pthread_mutex_unlock(&session->lock);
    return vitals;
}

static void stop_threads(nb_session *s, bool await)
{
    pthread_mutex_lock(&s->lock);
    while (await && !s->over && nb_wait_ms(&s->changed, &s->lock, LAST_WORD_MS))
        continue;
    if (!s->over)
        nb_call_cancel(s->call);
    pthread_mutex_unlock(&s->lock);
    pthread_join(s->listener, NULL);
    pthread_join(s->reporter, NULL);
}

nb_last_word nb_session_end(nb_session *session, bool await, nb_error *err)
{
    if (session->welcome)
        stop_threads(session, await);
    nb_outcome outcome = nb_outcome_of(nb_call_finish(session->call, err));
    const Nibble__V1__JobEvent *event = session->last_word;
    if (!event) {
        if (outcome == NB_GO_ON)
            nb_fail(err, "it ended this worker's membership");
        return outcome == NB_GIVE_UP ? NB_TURNED_AWAY : NB_CONNECTION_LOST;
    }
    if (event->event_case == NIBBLE__V1__JOB_EVENT__EVENT_DISMISSAL) {
        nb_fail(err, "%s", event->dismissal->error);
        return *event->dismissal->error ? NB_TURNED_AWAY : NB_DRAINED;
    }
    nb_fail(err, "the job failed: %s", event->ended->error);
    if (*event->ended->error)
        return NB_JOB_FAILED;
    return event->ended->stopped ? NB_JOB_STOPPED : NB_JOB_FINISHED;
}

/* -- The next lease -- */

bool nb_session_await_next_turn(nb_session *session, nb_next_turn *next)
{
    pthread_mutex_lock(&session->lock);
    while (session->wants_next_turns && !session->next_turn.job)
        pthread_cond_wait(&session->foretold, &session->lock);
    bool is_wanted = session->wants_next_turns;
    *next = session->next_turn;
    session->next_turn.job = 0;
    pthread_mutex_unlock(&session->lock);
    return is_wanted;
}

void nb_session_want_next_turns(nb_session *session, bool are_wanted)
{
    pthread_mutex_lock(&session->lock);
    session->wants_next_turns = are_wanted;
    pthread_cond_signal(&session->foretold);
    pthread_mutex_unlock(&session->lock);
}

/* -- The current lease -- */

nb_pulse *nb_session_begin_lease(nb_session *session, uint64_t lease_id)
{
    pthread_mutex_lock(&session->lock);
    session->lease = (lease_work){.id = lease_id};
    session->transfer_count += session->pulse.beat_count; /* so that the sum of both only grows */
    session->pulse.beat_count = 0;
    session->pulse.cancelled = session->over || session->cancelled_lease == lease_id;
    pthread_mutex_unlock(&session->lock);
    return &session->pulse;
}

void nb_session_add_work(nb_session *session, int64_t token_count, int64_t beat_count)
{
    pthread_mutex_lock(&session->lock);
    session->lease.token_count += token_count;
    session->lease.beat_count += beat_count;
    pthread_mutex_unlock(&session->lock);
}

void nb_session_note_transfer(nb_session *session)
{
    session->transfer_count++;
}

void nb_session_end_lease(nb_session *session)
{
    pthread_mutex_lock(&session->lock);
    session->lease = (lease_work){0};
    pthread_mutex_unlock(&session->lock);
}
