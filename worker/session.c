#include "worker/session.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"

enum { LAST_WORD_MS = 2000 };

struct nb_session {
    nb_call *call;
    Nibble__V1__JobEvent *welcome;
    Nibble__V1__JobEvent *ended;

    pthread_t listener; /* runs only after a welcome */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool stream_over;
};

/* Reads to the end of the stream, or until the welcome comes. */
static void read_events(nb_session *session)
{
    Nibble__V1__JobEvent *event;
    while ((event = nb_call_receive(session->call, &nibble__v1__job_event__descriptor))) {
        if (event->event_case == NIBBLE__V1__JOB_EVENT__EVENT_WELCOME && !session->welcome) {
            session->welcome = event;
            return;
        }
        if (event->event_case == NIBBLE__V1__JOB_EVENT__EVENT_ENDED && !session->ended)
            session->ended = event;
        else
            nb_message_free(event);
    }
}

static void *listen_to_server(void *argument)
{
    nb_session *session = argument;
    read_events(session);
    pthread_mutex_lock(&session->lock);
    session->stream_over = true;
    pthread_cond_signal(&session->changed);
    pthread_mutex_unlock(&session->lock);
    return NULL;
}

nb_session *nb_session_join(nb_client *client, const Nibble__V1__JoinRequest *request)
{
    nb_session *session = nb_alloc(1, sizeof *session);
    *session = (nb_session){
        .call = nb_client_start(client, NB_METHOD("Join"), &request->base, NB_NO_TIMEOUT),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    read_events(session);
    if (session->welcome) {
        int failure = pthread_create(&session->listener, NULL, listen_to_server, session);
        NB_ASSERT(!failure);
    }
    return session;
}

const Nibble__V1__Welcome *nb_session_welcome(const nb_session *session)
{
    return session->welcome ? session->welcome->welcome : NULL;
}

static void stop_listening(nb_session *session, bool await_last_word)
{
    pthread_mutex_lock(&session->lock);
    if (await_last_word && !session->stream_over)
        nb_wait_ms(&session->changed, &session->lock, LAST_WORD_MS);
    if (!session->stream_over)
        nb_call_cancel(session->call);
    pthread_mutex_unlock(&session->lock);
    pthread_join(session->listener, NULL);
}

nb_outcome nb_session_end(nb_session *session, bool await_last_word, nb_error *err)
{
    if (session->welcome)
        stop_listening(session, await_last_word);
    nb_outcome outcome = nb_outcome_of(nb_call_finish(session->call, err));
    if (session->ended) {
        const char *error = session->ended->ended->error;
        nb_fail(err, "the job failed: %s", error);
        outcome = *error ? NB_GIVE_UP : NB_GO_ON;
    } else if (outcome == NB_GO_ON) {
        nb_fail(err, "it ended this worker's membership");
        outcome = NB_JOIN_AGAIN;
    }
    nb_message_free(session->welcome);
    nb_message_free(session->ended);
    free(session);
    return outcome;
}
