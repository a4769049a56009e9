#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/serving.h"

bool nb_run_server(const nb_options *options, nb_error *err)
{
    nb_serving_handle_signals();
    nb_server *server = nb_serving_start(options, options->listen, err);
    if (!server)
        return false;
    bool packed = nb_server_pack_base(server, err), ok = packed && nb_server_train(server, err);
    /* A base that is refused leaves nothing to linger for. */
    if (options->linger && packed) {
        if (!ok)
            nb_log("the job failed: %s", err->message);
        nb_log("answering until SIGTERM or Ctrl-C");
        nb_serving_linger();
    } else {
        nb_server_await_absent_workers(server);
    }
    nb_serving_end();
    return ok;
}
