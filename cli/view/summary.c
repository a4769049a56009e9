#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "base/wording.h"
#include "cli/view/parts.h"
#include "rpc/messages/states.h"

enum { MAX_BAR_COLUMNS = 100 };

double nb_view_share(double share)
{
    return fmin(fmax(share, 0), 1);
}

static nb_ink ink_of(nb_job_state state)
{
    if (state == NB_JOB_FAILED)
        return NB_BAD;
    bool is_held = state == NB_JOB_WAITING || state == NB_JOB_PAUSED || state == NB_JOB_STOPPED ||
                   state == NB_JOB_QUEUED;
    return is_held ? NB_NOTABLE : NB_GOOD;
}

static void add_job_counts(nb_page *page, const Nibble__V1__Status *status)
{
    int queued_count = 0, ended_count = 0;
    for (size_t i = 0; i < status->n_jobs; i++) {
        nb_job_state state = nb_job_state_of(status->jobs[i]->state);
        queued_count += state == NB_JOB_QUEUED;
        ended_count += nb_job_state_is_final(state);
    }
    int open_count = (int)status->n_jobs - queued_count - ended_count;
    nb_page_add_phrase(page, NB_PLAIN, ", ", "%d job%s under way, %d queued, %d ended", open_count,
                       nb_plural(open_count), queued_count, ended_count);
}

static void add_state(nb_page *page, const Nibble__V1__Status *status)
{
    nb_page_add_phrase(page, ink_of(nb_job_state_of(status->state)), ": ", "%s", status->state);
    if (status->total_steps > 0)
        nb_page_add_phrase(page, NB_PLAIN, ", ", "%u of %u steps done", status->step,
                           status->total_steps);
    else if (status->step > 0)
        nb_page_add_phrase(page, NB_PLAIN, ", ", "%u step%s done", status->step,
                           nb_plural(status->step));
    if (status->takes_jobs)
        add_job_counts(page, status);
    if (status->seconds_left > 0)
        nb_page_add_phrase(page, NB_PLAIN, ", ", "%s left",
                           nb_duration_text(status->seconds_left).text);
}

static void add_rewards(nb_page *page, const char *label, double accuracy, double margin)
{
    nb_page_add_phrase(page, NB_PLAIN, ", ", "%s accuracy %.2f", label, accuracy);
    nb_page_add_phrase(page, NB_PLAIN, ", ", "%s margin %.3f", label, margin);
}

static void add_figures(nb_page *page, const Nibble__V1__Status *status)
{
    const Nibble__V1__LossPoint *eval = status->eval, *best = status->best_eval;
    bool has_rewards = strcmp(status->objective, "dpo") == 0;
    if (status->tokens_per_second > 0) {
        nb_page_add_phrase(page, NB_PLAIN, ", ", "loss %.4f", status->loss);
        if (has_rewards)
            add_rewards(page, "reward", status->reward_accuracy, status->reward_margin);
        nb_page_add_phrase(page, NB_PLAIN, ", ", "%.0f tokens/s", status->tokens_per_second);
    }
    if (eval && eval->step > 0)
        nb_page_add_phrase(page, NB_PLAIN, ", ", "eval loss %.4f at step %u", eval->loss,
                           eval->step);
    if (eval && eval->step > 0 && has_rewards)
        add_rewards(page, "eval", status->eval_reward_accuracy, status->eval_reward_margin);
    if (eval && best && best->step != eval->step)
        nb_page_add_phrase(page, NB_PLAIN, ", ", "best %.4f at step %u", best->loss, best->step);
    if (status->initial_eval_loss > 0)
        nb_page_add_phrase(page, NB_PLAIN, ", ", "%s%.4f before training",
                           eval && eval->step > 0 ? "" : "eval loss ", status->initial_eval_loss);
    if (status->saved_step > 0)
        nb_page_add_phrase(page, NB_PLAIN, ", ", "saved at step %u", status->saved_step);
}

static void add_bar(nb_page *page, double share)
{
    bool has_unicode = page->screen.has_unicode;
    int width = NB_MIN(page->screen.columns, MAX_BAR_COLUMNS) - (int)strlen(" 100%");
    int filled = (int)(share * width);
    for (int i = 0; i < width; i++) {
        const char *full = has_unicode ? "█" : "#", *empty = has_unicode ? "░" : "-";
        nb_page_print(page, i < filled ? NB_GOOD : NB_DIM, "%s", i < filled ? full : empty);
    }
    nb_page_print(page, NB_PLAIN, " %3d%%", (int)(100 * share));
    nb_page_end_line(page);
}

static double share_done(const Nibble__V1__Status *status)
{
    if (*status->activity)
        return nb_view_share(status->activity_fraction);
    return status->total_steps ? nb_view_share((double)status->step / status->total_steps) : 0;
}

static void add_remark(nb_page *page, nb_ink ink, const char *label, const char *text)
{
    if (!*text)
        return;
    char *remark = nb_format("%s%s", label, text);
    nb_page_add_paragraph(page, ink, remark);
    free(remark);
}

void nb_view_summary(nb_page *page, const Nibble__V1__Status *status, bool with_bar)
{
    nb_page_print(page, NB_BOLD, "%s", status->model);
    add_state(page, status);
    nb_page_end_line(page);
    bool has_length = !status->takes_jobs && strcmp(status->objective, "custom") != 0;
    if (with_bar && (has_length || *status->activity))
        add_bar(page, share_done(status));
    add_figures(page, status);
    if (page->column > 0)
        nb_page_end_line(page);
    add_remark(page, NB_PLAIN, "", status->activity);
    add_remark(page, NB_BAD, "", status->error);
    add_remark(page, NB_NOTABLE, "limit: ", status->limit_text);
    if (status->mixed_fleet)
        add_remark(page, NB_NOTABLE, "",
                   "the fleet is mixed, so the adapter is reproducible only up to rounding");
}

void nb_view_one_line(nb_page *page, const Nibble__V1__Status *status)
{
    add_state(page, status);
    add_figures(page, status);
    nb_page_add_phrase(page, NB_PLAIN, ", ", "%zu worker%s", status->n_workers,
                       nb_plural((long)status->n_workers));
    nb_page_end_line(page);
}

void nb_view_event(nb_page *page, const Nibble__V1__Event *event)
{
    time_t seconds = (time_t)fmin(fmax(event->unix_seconds, 0), 1e12);
    struct tm parts = {0};
    localtime_r(&seconds, &parts);
    bool is_warning = strncmp(event->text, "warning: ", strlen("warning: ")) == 0;
    nb_page_print(page, NB_DIM, "%02d:%02d:%02d  ", parts.tm_hour, parts.tm_min, parts.tm_sec);
    nb_page_print(page, is_warning ? NB_NOTABLE : NB_PLAIN, "%s", event->text);
    nb_page_end_line(page);
}
