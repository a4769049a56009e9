#include "cli/commands/connection.h"

enum { ANSWER_TIMEOUT_MS = 8000 };

char *nb_job_field(const nb_options *options)
{
    return (char *)(options->job_name ? options->job_name : "");
}

bool nb_connection_open(nb_connection *connection, const nb_options *options, nb_error *err)
{
    *connection = (nb_connection){0};
    if (!nb_access_resolve(&connection->access, &options->connect, err))
        return false;
    connection->client = nb_client_new(&connection->access, options->connect.proxy, err);
    if (!connection->client)
        return false;

    Nibble__V1__StatusRequest request = NIBBLE__V1__STATUS_REQUEST__INIT;
    request.job = nb_job_field(options);
    void *status = NULL;
    nb_rpc_code code =
        nb_client_ask(connection->client, NB_METHOD("GetStatus"), &request.base, &status,
                      &nibble__v1__status__descriptor, ANSWER_TIMEOUT_MS, err);
    connection->status = status;
    if (code == NB_RPC_DEADLINE_EXCEEDED)
        nb_fail(err, "no answer in %d s; check the address and any firewall",
                ANSWER_TIMEOUT_MS / 1000);
    return code == NB_RPC_OK || nb_connection_fail(connection, err);
}

bool nb_connection_fail(const nb_connection *connection, nb_error *err)
{
    return nb_fail_at(err, "the server at %s", connection->access.address);
}

void nb_connection_close(nb_connection *connection)
{
    nb_message_free(connection->status);
    nb_client_free(connection->client);
    nb_access_free(&connection->access);
}
