#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/wording.h"
#include "cli/view/parts.h"
#include "cli/view/table.h"

enum { NAME, STATE, DEVICES, PLACEMENT, MEMORY, RATE, COMPUTE, TRANSFER, WAIT, DONE, COLUMN_COUNT };

static const nb_column_style columns[COLUMN_COUNT] = {
    [NAME] = {"WORKER", false, 0},     [STATE] = {"STATE", false, 0},
    [DEVICES] = {"DEVICES", false, 4}, [PLACEMENT] = {"PLACEMENT", false, 2},
    [MEMORY] = {"MEMORY", true, 3},    [RATE] = {"TOKENS/S", true, 6},
    [COMPUTE] = {"COMPUTE", true, 5},  [TRANSFER] = {"TRANSFER", true, 5},
    [WAIT] = {"WAIT", true, 5},        [DONE] = {"MICRO-BATCHES", true, 1},
};

static void set_figures(nb_table_row *r, const Nibble__V1__WorkerFigures *figures, bool is_loading)
{
    if (is_loading && figures->downloaded_bytes < figures->download_bytes)
        NB_SET_CELL(
            r, STATE, "fetching %d%%",
            (int)(100 * (double)figures->downloaded_bytes / (double)figures->download_bytes));
    if (*figures->placement)
        NB_SET_CELL(r, PLACEMENT, "%s", figures->placement);
    if (figures->memory_bytes > 0)
        NB_SET_CELL(r, MEMORY, "%s", nb_bytes_text((double)figures->memory_bytes).text);
    if (figures->tokens_per_second > 0)
        NB_SET_CELL(r, RATE, "%.0f", figures->tokens_per_second);
    double seconds = figures->compute_seconds + figures->transfer_seconds + figures->wait_seconds;
    if (seconds > 0) {
        NB_SET_CELL(r, COMPUTE, "%.0f%%", 100 * nb_view_share(figures->compute_seconds / seconds));
        NB_SET_CELL(r, TRANSFER, "%.0f%%",
                    100 * nb_view_share(figures->transfer_seconds / seconds));
        NB_SET_CELL(r, WAIT, "%.0f%%", 100 * nb_view_share(figures->wait_seconds / seconds));
    }
}

/* The build is worth its width only where it may be what tells workers apart. */
static void set_row(nb_table_row *r, const Nibble__V1__WorkerStatus *worker, bool shows_build)
{
    const char *kind = worker->device_kind,
               *build = shows_build ? NULL : strstr(kind, NB_BUILD_MARK);
    NB_SET_CELL(r, NAME, "%s", worker->name);
    NB_SET_CELL(r, STATE, "%s", worker->state);
    NB_SET_CELL(r, DEVICES, "%u x %.*s", worker->device_count, build ? (int)(build - kind) : -1,
                kind);
    NB_SET_CELL(r, DONE, "%u", worker->micro_batches);
    if (worker->figures)
        set_figures(r, worker->figures, strcmp(worker->state, "loading") == 0);
}

void nb_view_workers(nb_page *page, const Nibble__V1__Status *status, int line_limit)
{
    if (status->n_workers == 0)
        return;
    size_t room = (size_t)line_limit - 1;
    size_t shown = status->n_workers <= room ? status->n_workers : room - 1;
    nb_table_row *rows = nb_alloc(shown, sizeof *rows);
    for (size_t i = 0; i < shown; i++)
        set_row(&rows[i], status->workers[i], status->mixed_fleet);
    nb_view_table(page, columns, COLUMN_COUNT, rows, shown, status->n_workers - shown);
    free(rows);
}
