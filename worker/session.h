/* One membership of a fleet. A thread listens to the Join stream, which is also what answers the
 * server's pings while the devices compute. Another reports the current lease's progress. When the
 * membership ends, every call of the client and the current passes are cancelled. */
#pragma once

#include "engine/node/pulse.h"
#include "model/shards/shard.h"
#include "rpc/messages/lease.h"
#include "rpc/transport/client.h"
#include "worker/meter.h"
#include "worker/outcome.h"
#include "worker/vitals.h"

typedef struct nb_session nb_session;

/* Borrows the client. */
nb_session *nb_session_new(nb_client *client);
void nb_session_free(nb_session *session);
nb_client *nb_session_client(const nb_session *session);
/* What is noted there reaches the server within moments. */
nb_meter *nb_session_meter(const nb_session *session);

/* Returns how many downloads in a row have now come damaged. */
int nb_session_note_download(nb_session *session, bool is_damaged);

/* Takes a shard that the server has packed while it is still at work on later ones. */
typedef void nb_early_shard_handler(void *context, nb_session *session, const nb_shard *shard);

/* Waits for the server's answer. The welcome lives as long as the session; NULL if the worker was
 * not let in, and then nb_session_end says why. */
const Nibble__V1__Welcome *nb_session_join(nb_session *session,
                                           const Nibble__V1__JoinRequest *request,
                                           nb_early_shard_handler *on_shard, void *context);

/* Asks the server for a dismissal, which comes once the current lease is handed in. If that takes
 * too long, or the server is out of reach, the work is dropped. From any thread; it does not wait.
 */
void nb_session_leave(nb_session *session);
/* Tells the server why this worker is about to go. `at_planning`: its devices have no room for the
 * job's largest micro-batch. */
void nb_session_give_up(nb_session *session, const nb_error *cause, bool at_planning);
/* The same for one job of several, while it stays for the others. */
nb_outcome nb_session_decline(nb_session *session, uint64_t job, const nb_error *cause,
                              bool at_planning);
/* From any thread: cancels every call but Join, open or yet to come. */
void nb_session_interrupt(nb_session *session);
/* From any thread. */
nb_worker_vitals nb_session_read_vitals(nb_session *session);

/* How a membership ended. With the last three, an error says why. */
typedef enum {
    NB_JOB_FINISHED,
    NB_JOB_STOPPED,
    NB_DRAINED,
    NB_JOB_FAILED,
    NB_CONNECTION_LOST,
    NB_TURNED_AWAY,
} nb_last_word;

/* Once, after joining. With `await`, it gives a last word that may be on its way a moment. */
nb_last_word nb_session_end(nb_session *session, bool await, nb_error *err);

/* -- The next lease -- */

typedef struct {
    uint64_t job;
    nb_adapter_offer adapter;
} nb_next_turn;

/* Waits for what the server foretells, and takes it. False once that is not wanted. */
bool nb_session_await_next_turn(nb_session *session, nb_next_turn *next);
void nb_session_want_next_turns(nb_session *session, bool are_wanted);

/* -- The current lease -- */

/* Returns the pulse for its passes, which is cancelled if the server takes the lease back. */
nb_pulse *nb_session_begin_lease(nb_session *session, uint64_t lease_id);
/* A micro-batch of these tokens, which will take this many beats, has been added to it. */
void nb_session_add_work(nb_session *session, int64_t token_count, int64_t beat_count);
/* Some of its bytes have gone over the network, which is progress too. */
void nb_session_note_transfer(nb_session *session);
void nb_session_end_lease(nb_session *session);
