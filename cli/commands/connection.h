/* A short-lived connection to a server, for the commands that do not wait for one. */
#pragma once

#include "cli/options/options.h"
#include "rpc/messages/protocol.h"
#include "rpc/transport/client.h"

typedef struct {
    nb_access access;
    nb_client *client;
    Nibble__V1__Status *status; /* the answer that opened it */
} nb_connection;

/* Fails within ten seconds unless the server answers; a call may then take as long as it needs. */
bool nb_connection_open(nb_connection *connection, const nb_options *options, nb_error *err);
/* Puts the server's address before the message of a failed call. Always false. */
bool nb_connection_fail(const nb_connection *connection, nb_error *err);
void nb_connection_close(nb_connection *connection); /* also after a failed open */

/* --job, as a request has it. Borrowed. */
char *nb_job_field(const nb_options *options);
