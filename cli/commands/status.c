#include <string.h>

#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/connection.h"

/* protobuf-c points absent strings at one constant, which is empty and so is never written. */
static void make_printable(Nibble__V1__Status *status)
{
    nb_make_printable(status->state);
    nb_make_printable(status->model);
    nb_make_printable(status->error);
    for (size_t i = 0; i < status->n_workers; i++) {
        nb_make_printable(status->workers[i]->name);
        nb_make_printable(status->workers[i]->state);
        nb_make_printable(status->workers[i]->device_kind);
    }
}

static void print_json(const Nibble__V1__Status *status)
{
    json_t *workers = json_array();
    for (size_t i = 0; i < status->n_workers; i++) {
        const Nibble__V1__WorkerStatus *w = status->workers[i];
        json_array_append_new(workers, json_pack("{ss ss ss sI sI}", "name", w->name, "state",
                                                 w->state, "device_kind", w->device_kind,
                                                 "device_count", (json_int_t)w->device_count,
                                                 "micro_batches", (json_int_t)w->micro_batches));
    }
    nb_print_json(json_pack("{ss sI sI so? so? so ss ss sb sI}", "state", status->state, "step",
                            (json_int_t)status->step, "total_steps",
                            (json_int_t)status->total_steps, "loss", json_real(status->loss),
                            "tokens_per_second", json_real(status->tokens_per_second), "workers",
                            workers, "model", status->model, "error", status->error, "mixed_fleet",
                            status->mixed_fleet, "saved_step", (json_int_t)status->saved_step));
}

static void print_table(const Nibble__V1__Status *status)
{
    printf("%s: %s, %u of %u steps done", status->model, status->state, status->step,
           status->total_steps);
    if (status->tokens_per_second > 0)
        printf(", loss %.4f, %.0f tokens/s", status->loss, status->tokens_per_second);
    if (status->saved_step > 0)
        printf(", saved at step %u", status->saved_step);
    printf("\n%s%s", status->error, *status->error ? "\n" : "");
    if (status->mixed_fleet)
        puts("the fleet is mixed, so the adapter is reproducible only up to rounding");
    if (status->n_workers == 0) {
        puts("no workers");
        return;
    }
    int width = (int)strlen("WORKER");
    for (size_t i = 0; i < status->n_workers; i++)
        width = NB_MAX(width, (int)strnlen(status->workers[i]->name, NB_MAX_NAME_BYTES));
    printf("\n%-*s  %-9s  %13s  %s\n", width, "WORKER", "STATE", "MICRO-BATCHES", "DEVICES");
    for (size_t i = 0; i < status->n_workers; i++) {
        const Nibble__V1__WorkerStatus *w = status->workers[i];
        printf("%-*s  %-9s  %13u  %u x %s\n", width, w->name, w->state, w->micro_batches,
               w->device_count, w->device_kind);
    }
}

bool nb_run_status(const nb_options *options, nb_error *err)
{
    nb_connection connection;
    bool ok = nb_connection_open(&connection, &options->connect, err);
    if (ok) {
        make_printable(connection.status);
        (options->json ? print_json : print_table)(connection.status);
    }
    nb_connection_close(&connection);
    return ok;
}
