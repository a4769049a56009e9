#include <limits.h>

#include "cli/commands/commands.h"
#include "cli/commands/connection.h"
#include "cli/view/json_output.h"
#include "cli/view/parts.h"
#include "cli/view/watch.h"
#include "rpc/messages/message_json.h"

static void print_table(const Nibble__V1__Status *status)
{
    nb_page page = {.screen = nb_screen_of_stdout()};
    nb_view_summary(&page, status, false);
    if (status->n_jobs > 0)
        nb_page_end_line(&page);
    nb_view_jobs(&page, status, INT_MAX);
    if (status->n_workers > 0)
        nb_page_end_line(&page);
    nb_view_workers(&page, status, INT_MAX);
    fputs(page.text.data, stdout);
    nb_buffer_free(&page.text);
}

bool nb_run_status(const nb_options *options, nb_error *err)
{
    if (options->watch)
        return nb_watch(&options->connect, options->job_name, options->json, err);
    nb_connection connection;
    bool ok = nb_connection_open(&connection, options, err);
    if (ok) {
        nb_message_make_printable(&connection.status->base);
        if (options->json)
            nb_print_json(nb_message_to_json(&connection.status->base));
        else
            print_table(connection.status);
    }
    nb_connection_close(&connection);
    return ok;
}
