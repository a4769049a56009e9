#include <limits.h>
#include <stdlib.h>

#include "base/memory.h"
#include "cli/commands/commands.h"
#include "cli/commands/connection.h"
#include "cli/view/json_output.h"
#include "cli/view/parts.h"
#include "rpc/messages/job_summary.h"
#include "rpc/messages/message_json.h"

static void print_table(const Nibble__V1__Status *status)
{
    if (status->n_jobs == 0) {
        puts("there are no jobs yet; send one with nibble submit");
        return;
    }
    nb_page page = {.screen = nb_screen_of_stdout()};
    nb_view_jobs(&page, status, INT_MAX);
    for (size_t i = 0; i < status->n_jobs; i++) {
        const Nibble__V1__JobSummary *job = status->jobs[i];
        char *remark = *job->error ? nb_format("%s: %s", job->name, job->error) : nb_strdup("");
        nb_page_add_paragraph(&page, NB_BAD, remark);
        free(remark);
    }
    fputs(page.text.data, stdout);
    nb_buffer_free(&page.text);
}

static void print_json(const Nibble__V1__Status *status)
{
    json_t *list = json_array();
    for (size_t i = 0; i < status->n_jobs; i++)
        json_array_append_new(list, nb_message_to_json(&status->jobs[i]->base));
    nb_print_json(list);
}

bool nb_run_jobs(const nb_options *options, nb_error *err)
{
    nb_connection connection;
    bool ok = nb_connection_open(&connection, options, err);
    Nibble__V1__Status *status = connection.status;
    if (ok && !status->takes_jobs) {
        status->jobs =
            nb_realloc(status->jobs, status->n_jobs + 1, sizeof(Nibble__V1__JobSummary *));
        status->jobs[status->n_jobs++] = nb_job_summary_of(status);
    }
    if (ok) {
        nb_message_make_printable(&status->base);
        (options->json ? print_json : print_table)(status);
    }
    nb_connection_close(&connection);
    return ok;
}
