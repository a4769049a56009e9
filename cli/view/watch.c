#include "cli/view/watch.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/view/dashboard.h"
#include "cli/view/json_output.h"
#include "rpc/messages/message_json.h"
#include "rpc/messages/states.h"
#include "rpc/transport/client.h"

enum { RETRY_MS = 500 };

typedef struct {
    const char *job; /* or NULL */
    bool json;
    nb_dashboard *dashboard; /* NULL unless on a terminal */

    /* Without a dashboard: what has been said, so that it is not said again. */
    bool is_waiting;
    nb_buffer line;
    char limit[32];
    double last_event_seconds;
} watcher;

typedef enum { GO_ON, ENDED, FAILED } verdict;

static void print_changes(watcher *w, const Nibble__V1__Status *status)
{
    nb_page news = {.screen = nb_screen_of_stdout()}, line = news;
    for (size_t i = 0; i < status->n_events; i++)
        if (status->events[i]->unix_seconds > w->last_event_seconds)
            nb_view_event(&news, status->events[i]);
    if (status->n_events > 0)
        w->last_event_seconds = status->events[status->n_events - 1]->unix_seconds;
    if (news.text.data)
        fputs(news.text.data, stdout);
    nb_buffer_free(&news.text);

    nb_view_one_line(&line, status);
    if (!w->line.data || strcmp(line.text.data, w->line.data) != 0)
        fputs(line.text.data, stdout);
    nb_buffer_free(&w->line);
    w->line = line.text;

    if (*status->limit && strcmp(status->limit, w->limit) != 0)
        printf("limit: %s\n", status->limit_text);
    snprintf(w->limit, sizeof w->limit, "%s", status->limit);
}

static verdict judge(const Nibble__V1__Status *status, nb_error *err)
{
    if (nb_job_state_of(status->state) == NB_JOB_FAILED) {
        nb_fail(err, "the job failed: %s", status->error);
        return FAILED;
    }
    return nb_job_state_is_final(nb_job_state_of(status->state)) ? ENDED : GO_ON;
}

/* Consumes the status. */
static verdict show(watcher *w, Nibble__V1__Status *status, nb_error *err)
{
    nb_message_make_printable(&status->base);
    verdict result = judge(status, err);
    w->is_waiting = false;
    if (w->dashboard) {
        nb_dashboard_show(w->dashboard, status);
    } else {
        if (w->json)
            nb_print_json(nb_message_to_json(&status->base));
        else
            print_changes(w, status);
        nb_message_free(status);
    }
    if (fflush(stdout) == 0 && !ferror(stdout))
        return result;
    nb_fail_errno(err, "cannot write to standard output");
    return FAILED;
}

static void show_trouble(watcher *w, const nb_error *err)
{
    char *trouble = nb_format("waiting: %s", err->message);
    if (w->dashboard)
        nb_dashboard_show_trouble(w->dashboard, trouble);
    else if (!w->is_waiting)
        nb_log("%s", trouble);
    w->is_waiting = true;
    free(trouble);
}

static verdict finish(nb_call *call, const nb_access *access, nb_error *err)
{
    nb_rpc_code code = nb_call_finish(call, err);
    if (code == NB_RPC_OK)
        nb_fail(err, "it ended the watch before the job");
    nb_fail_at(err, "the server at %s", access->address);
    bool is_refused = code == NB_RPC_UNAUTHENTICATED || code == NB_RPC_PERMISSION_DENIED ||
                      code == NB_RPC_UNIMPLEMENTED || code == NB_RPC_NOT_FOUND;
    return is_refused ? FAILED : GO_ON;
}

static verdict follow(watcher *w, const nb_access *access, const char *proxy, nb_error *err)
{
    Nibble__V1__StatusRequest request = NIBBLE__V1__STATUS_REQUEST__INIT;
    request.job = (char *)(w->job ? w->job : "");
    nb_client *client = nb_client_new(access, proxy, err);
    if (!client)
        return FAILED;
    nb_call *call = nb_client_start(client, NB_METHOD("WatchStatus"), &request.base, NB_NO_TIMEOUT);
    verdict result = GO_ON;
    for (void *status;
         result == GO_ON && (status = nb_call_receive(call, &nibble__v1__status__descriptor));)
        result = show(w, status, err);
    if (result == GO_ON)
        result = finish(call, access, err);
    else
        nb_call_discard(call);
    nb_client_free(client);
    return result;
}

/* The file is read anew each time, since the next server may have another port. */
static verdict attempt(watcher *w, const nb_connect_options *connect, nb_error *err)
{
    if (connect->file && !nb_path_exists(connect->file)) {
        nb_fail(err, "%s does not exist yet; the server writes it when it starts", connect->file);
        return GO_ON;
    }
    nb_access access;
    if (!nb_access_resolve(&access, connect, err))
        return FAILED;
    verdict result = follow(w, &access, connect->proxy, err);
    nb_access_free(&access);
    return result;
}

bool nb_watch(const nb_connect_options *connect, const char *job, bool json, nb_error *err)
{
    watcher w = {.job = job, .json = json};
    if (!json && nb_screen_of_stdout().is_terminal)
        w.dashboard = nb_dashboard_open();
    verdict result;
    while ((result = attempt(&w, connect, err)) == GO_ON) {
        show_trouble(&w, err);
        nb_sleep_ms(RETRY_MS);
    }
    nb_dashboard_close(w.dashboard);
    nb_buffer_free(&w.line);
    return result == ENDED;
}
