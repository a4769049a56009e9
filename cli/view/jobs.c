#include <stdlib.h>
#include <string.h>

#include "base/list.h"
#include "base/memory.h"
#include "base/wording.h"
#include "cli/view/parts.h"
#include "cli/view/table.h"
#include "rpc/messages/states.h"

enum { NAME, STATE, STEP, LOSS, EVAL, BEST, RATE, LEFT, USER, SETTINGS, COLUMN_COUNT };

static const nb_column_style columns[COLUMN_COUNT] = {
    [NAME] = {"JOB", false, 0},     [STATE] = {"STATE", false, 0},
    [STEP] = {"STEP", true, 8},     [LOSS] = {"LOSS", true, 7},
    [EVAL] = {"EVAL", true, 6},     [BEST] = {"BEST", true, 4},
    [RATE] = {"TOKENS/S", true, 2}, [LEFT] = {"LEFT", true, 5},
    [USER] = {"USER", false, 1},    [SETTINGS] = {"SETTINGS THAT DIFFER", false, 3},
};

static bool has_setting(const Nibble__V1__JobSummary *job, const char *setting)
{
    size_t length = strlen(setting);
    for (const char *at = job->settings; (at = strstr(at, setting)); at++)
        if ((at == job->settings || at[-1] == ' ') && (!at[length] || at[length] == ' '))
            return true;
    return false;
}

/* What all the jobs have in common tells none from another. */
static void set_settings(nb_table_row *r, const Nibble__V1__JobSummary *job,
                         const Nibble__V1__Status *status)
{
    nb_list own = {0}, differing = {0};
    nb_list_split(&own, job->settings, " ");
    for (size_t i = 0; i < own.count; i++) {
        size_t other = 0;
        while (other < status->n_jobs && has_setting(status->jobs[other], own.items[i]))
            other++;
        if (other < status->n_jobs)
            nb_list_add(&differing, own.items[i], strlen(own.items[i]));
    }
    char *text = nb_list_join(differing, " ");
    NB_SET_CELL(r, SETTINGS, "%s", text ? text : "");
    nb_make_printable(r->cells[SETTINGS]); /* the cut may split a character */
    free(text);
    nb_list_free(&differing);
    nb_list_free(&own);
}

static bool has_ended(const Nibble__V1__JobSummary *job)
{
    return nb_job_state_is_final(nb_job_state_of(job->state));
}

static void set_row(nb_table_row *r, const Nibble__V1__JobSummary *job)
{
    NB_SET_CELL(r, NAME, "%s", job->name);
    NB_SET_CELL(r, STATE, "%s", job->state);
    NB_SET_CELL(r, USER, "%s", job->user);
    if (job->total_steps > 0)
        NB_SET_CELL(r, STEP, "%u/%u", job->step, job->total_steps);
    else
        NB_SET_CELL(r, STEP, "%u", job->step);
    if (job->step > 0)
        NB_SET_CELL(r, LOSS, "%.4f", job->loss);
    if (job->eval && job->eval->step > 0)
        NB_SET_CELL(r, EVAL, "%.4f", job->eval->loss);
    if (job->best_eval && job->best_eval->step > 0)
        NB_SET_CELL(r, BEST, "%.4f", job->best_eval->loss);
    if (job->tokens_per_second > 0 && !has_ended(job))
        NB_SET_CELL(r, RATE, "%.0f", job->tokens_per_second);
    if (job->seconds_left > 0)
        NB_SET_CELL(r, LEFT, "%s", nb_duration_text(job->seconds_left).text);
}

/* Without room for all, the oldest of those that have ended go first. */
void nb_view_jobs(nb_page *page, const Nibble__V1__Status *status, int line_limit)
{
    if (status->n_jobs == 0)
        return;
    size_t room = (size_t)line_limit - 1,
           shown = status->n_jobs <= room ? status->n_jobs : room - 1;
    nb_table_row *rows = nb_alloc(shown, sizeof *rows);
    for (size_t i = 0, count = 0, surplus = status->n_jobs - shown; count < shown; i++) {
        if (surplus > 0 && has_ended(status->jobs[i])) {
            surplus--;
            continue;
        }
        set_row(&rows[count], status->jobs[i]);
        set_settings(&rows[count++], status->jobs[i], status);
    }
    nb_view_table(page, columns, COLUMN_COUNT, rows, shown, status->n_jobs - shown);
    free(rows);
}
