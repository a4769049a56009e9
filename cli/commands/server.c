#include "base/log.h"
#include "base/wording.h"
#include "cli/commands/commands.h"
#include "cli/process/notify.h"
#include "cli/process/serving.h"

/* Such as "training, step 12 of 300, loss 1.8421, 3 workers". To answer at all is to be alive. */
static bool check_server(void *server, char status[NB_STATUS_LINE_BYTES])
{
    nb_server_vitals now = nb_server_read_vitals(server);
    char steps[64] = "", loss[32] = "";
    if (now.state == NB_JOB_SERVING)
        snprintf(steps, sizeof steps, ", %d job%s running, %d queued", now.running_count,
                 nb_plural(now.running_count), now.queued_count);
    if (now.total_steps > 0)
        snprintf(steps, sizeof steps, ", step %d of %d", now.step, now.total_steps);
    if (now.loss > 0)
        snprintf(loss, sizeof loss, ", loss %.4f", now.loss);
    snprintf(status, NB_STATUS_LINE_BYTES, "%s%s%s, %zu worker%s",
             nb_job_state_name(now.state).text, steps, loss, now.worker_count,
             nb_plural((long)now.worker_count));
    return true;
}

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
    nb_notifier *notifier = nb_notifier_start(check_server, server);
    bool ok = nb_server_load(server, err) && train_and_see_off(server, options->linger, err);
    nb_notifier_stop(notifier);
    nb_serving_end();
    return ok;
}
