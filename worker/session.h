/* One membership of a fleet: the Join stream, and a thread that listens to it. That thread is also
 * what answers the server's pings while the devices compute. */
#pragma once

#include "rpc/client.h"
#include "rpc/protocol.h"
#include "worker/outcome.h"

typedef struct nb_session nb_session;

/* Returns once the server has answered or the attempt has failed. Borrows the client. */
nb_session *nb_session_join(nb_client *client, const Nibble__V1__JoinRequest *request);

/* Valid until the session ends. NULL if the worker was not let in; nb_session_end says why. */
const Nibble__V1__Welcome *nb_session_welcome(const nb_session *session);

/* Leaves, frees the session, and says what the server's last word was: NB_GO_ON if the job has
 * finished. With `await_last_word`, waits a moment for one that may be on its way. */
nb_outcome nb_session_end(nb_session *session, bool await_last_word, nb_error *err);
