#include "cli/commands/commands.h"
#include "cli/local_workers.h"
#include "cli/signals.h"
#include "engine/precision.h"

static bool on_signal(void)
{
    nb_local_workers_kill();
    return false;
}

bool nb_run_train(const nb_options *options, nb_error *err)
{
    nb_handle_signals(on_signal);
    nb_server_options settings = {
        .job = options->job,
        .output = options->output,
        .listen = "127.0.0.1:0",
        .thread_count = options->thread_count,
    };
    /* The workers would refuse a device too, but only after the base had been packed. */
    nb_backend backend;
    if (!nb_backend_choose(&backend, &options->device, err) ||
        !nb_check_precision(&backend, options->job.precision, err))
        return false;
    nb_server *server = nb_server_start(&settings, err);
    if (!server)
        return false;

    bool ok = nb_server_pack_base(server, err) && nb_local_workers_start(server, options, err) &&
              nb_server_train(server, err);
    if (!ok)
        nb_local_workers_kill();
    nb_local_workers_end();
    nb_server_free(server);
    return ok;
}
