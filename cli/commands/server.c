#include "server/server.h"

#include <semaphore.h>
#include <stdatomic.h>

#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/signals.h"

static _Atomic(nb_server *) lingering_server; /* set only with --linger */
static sem_t stop_lingering;

/* Once the job has ended, a signal is the ordinary way to stop a server that lingers. */
static bool on_signal(void)
{
    nb_server *server = atomic_exchange(&lingering_server, NULL);
    return server && nb_server_has_ended(server) && sem_post(&stop_lingering) == 0;
}

bool nb_run_server(const nb_options *options, nb_error *err)
{
    sem_init(&stop_lingering, 0, 0);
    nb_handle_signals(on_signal);
    nb_server_options settings = {
        .job = options->job,
        .output = options->output,
        .listen = options->listen,
        .advertise = options->advertise,
        .insecure = options->connect.insecure,
        .thread_count = options->thread_count,
    };
    nb_server *server = nb_server_start(&settings, err);
    if (!server)
        return false;
    atomic_store(&lingering_server, options->linger ? server : NULL);
    bool ok = nb_server_pack_base(server, err) && nb_server_train(server, err);

    if (options->linger) {
        nb_log("the job %s%s; answering until SIGTERM or Ctrl-C",
               ok ? "has finished" : "failed: ", ok ? "" : err->message);
        while (sem_wait(&stop_lingering) != 0)
            continue;
    } else {
        nb_server_await_absent_workers(server);
    }
    nb_server_free(server);
    return ok;
}
