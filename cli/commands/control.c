/* pause, resume, save, stop and drain. */
#include "base/wording.h"
#include "cli/commands/commands.h"
#include "cli/commands/connection.h"

static Nibble__V1__ControlReply *ask(const nb_options *options, const char *method,
                                     const ProtobufCMessage *request, bool *takes_jobs,
                                     nb_error *err)
{
    nb_connection connection;
    void *reply = NULL;
    if (nb_connection_open(&connection, options, err) &&
        nb_client_ask(connection.client, method, request, &reply,
                      &nibble__v1__control_reply__descriptor, NB_NO_TIMEOUT, err) != NB_RPC_OK)
        nb_connection_fail(&connection, err);
    *takes_jobs = reply && connection.status->takes_jobs;
    nb_connection_close(&connection);
    return reply;
}

/* Prints, for instance, "stopped after step 7, saved in runs/a/checkpoints/step-00000007". */
static bool control(const nb_options *options, const char *method, const char *done, nb_error *err)
{
    Nibble__V1__ControlRequest request = NIBBLE__V1__CONTROL_REQUEST__INIT;
    request.job = nb_job_field(options);
    bool is_of_server;
    Nibble__V1__ControlReply *reply = ask(options, method, &request.base, &is_of_server, err);
    if (!reply)
        return false;
    nb_make_printable(reply->checkpoint);
    if (is_of_server)
        printf("%s the server\n", done);
    else
        printf("%s after step %u%s%s\n", done, reply->step, *reply->checkpoint ? ", saved in " : "",
               reply->checkpoint);
    nb_message_free(reply);
    return true;
}

bool nb_run_pause(const nb_options *options, nb_error *err)
{
    return control(options, NB_METHOD("Pause"), "paused", err);
}

bool nb_run_resume(const nb_options *options, nb_error *err)
{
    return control(options, NB_METHOD("Resume"), "resumed", err);
}

bool nb_run_save(const nb_options *options, nb_error *err)
{
    return control(options, NB_METHOD("Save"), "the job is safe", err);
}

bool nb_run_stop(const nb_options *options, nb_error *err)
{
    return control(options, NB_METHOD("Stop"), "stopped", err);
}

bool nb_run_drain(const nb_options *options, nb_error *err)
{
    Nibble__V1__DrainRequest request = NIBBLE__V1__DRAIN_REQUEST__INIT;
    request.name = (char *)options->name;
    Nibble__V1__ControlReply *reply =
        ask(options, NB_METHOD("Drain"), &request.base, &(bool){0}, err);
    if (!reply)
        return false;
    printf("%s will exit once it has handed in its work\n", options->name);
    nb_message_free(reply);
    return true;
}
