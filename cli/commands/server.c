#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/serving.h"

static bool train_and_see_off(nb_server *server, bool linger, nb_error *err)
{
    bool ok = nb_server_train(server, err);
    if (!linger) {
        nb_server_await_absent_workers(server);
        return ok;
    }
    if (!ok)
        nb_log("the job failed: %s", err->message);
    nb_log("answering until SIGTERM or Ctrl-C");
    nb_serving_linger();
    return ok;
}

bool nb_run_server(const nb_options *options, nb_error *err)
{
    nb_serving_handle_signals();
    nb_server *server = nb_serving_start(options, options->listen, err);
    if (!server)
        return false;
    bool ok = nb_server_load(server, err) && train_and_see_off(server, options->linger, err);
    nb_serving_end();
    return ok;
}
