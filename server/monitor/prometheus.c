#include "server/monitor/prometheus.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/thread.h"
#include "rpc/messages/message.h"
#include "rpc/messages/states.h"

enum { INTERVAL_MS = 2000 };

struct nb_prometheus_file {
    const char *path;
    nb_figure_source *source;
    void *context;
    char *folder; /* of the output, which tells this job's series from another's on the machine */
    bool is_failing;

    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool is_ending;
    pthread_t thread;
};

/* -- The format. Every metric is a gauge, since a resume can take any of them back. -- */

typedef struct {
    nb_buffer text;
    const char *folder;
    const char *name; /* of the metric being written */
} writer;

static void append_and_free(writer *w, char *text)
{
    nb_buffer_append_text(&w->text, text);
    free(text);
}

static void begin_metric(writer *w, const char *name, const char *help)
{
    w->name = name;
    append_and_free(w,
                    nb_format("# HELP nibble_%s %s\n# TYPE nibble_%s gauge\n", name, help, name));
}

/* Values are printable, so they have no newline to escape. */
static void add_label(writer *w, const char *name, const char *value)
{
    bool is_first = w->text.data[w->text.size - 1] == '{';
    append_and_free(w, nb_format("%s%s=\"", is_first ? "" : ",", name));
    for (; *value; value++) {
        nb_buffer_append_text(&w->text, *value == '"' || *value == '\\' ? "\\" : "");
        nb_buffer_append(&w->text, value, 1);
    }
    nb_buffer_append_text(&w->text, "\"");
}

static void begin_sample(writer *w)
{
    append_and_free(w, nb_format("nibble_%s{", w->name));
    add_label(w, "output", w->folder);
}

static void end_sample(writer *w, double value)
{
    append_and_free(w, isnan(value) ? nb_strdup("} NaN\n") : nb_format("} %.17g\n", value));
}

/* -- The jobs -- */

typedef struct {
    const char *name, *help;
    double value;
    bool is_known;
} job_figure;

enum { JOB_FIGURE_COUNT = 15 };

static job_figure figure_of_job(const Nibble__V1__Status *s, int index)
{
    const Nibble__V1__LossPoint none = NIBBLE__V1__LOSS_POINT__INIT;
    const Nibble__V1__LossPoint *eval = s->eval ? s->eval : &none,
                                *best = s->best_eval ? s->best_eval : &none;
    bool is_job = !s->takes_jobs, has_steps = s->n_loss_curve > 0, has_eval = eval->step > 0;
    bool has_rewards = strcmp(s->objective, "dpo") == 0;
    const job_figure figures[JOB_FIGURE_COUNT] = {
        {"step", "Steps finished.", s->step, is_job},
        {"total_steps", "Steps of the whole job.", s->total_steps, is_job},
        {"saved_step", "The step of the newest checkpoint.", s->saved_step, is_job},
        {"workers", "Workers in the fleet.", (double)s->n_workers, true},
        {"mixed_fleet", "1 if devices of several kinds have joined.", s->mixed_fleet, true},
        {"loss", "The loss of the last step.", s->loss, has_steps},
        {"tokens_per_second", "The rate of the last step.", s->tokens_per_second, has_steps},
        {"remaining_seconds", "An estimate of the time left.", s->seconds_left, has_steps},
        {"initial_eval_loss", "The evaluation loss before step 1.", s->initial_eval_loss,
         s->initial_eval_loss > 0},
        {"eval_loss", "The loss of the latest evaluation.", eval->loss, has_eval},
        {"best_eval_loss", "The lowest evaluation loss.", best->loss, has_eval},
        {"reward_accuracy", "The share of the last step's pairs that were ranked right.",
         s->reward_accuracy, has_rewards && has_steps},
        {"reward_margin", "The mean reward margin of the last step.", s->reward_margin,
         has_rewards && has_steps},
        {"eval_reward_accuracy", "The reward accuracy of the latest evaluation.",
         s->eval_reward_accuracy, has_rewards && has_eval},
        {"eval_reward_margin", "The reward margin of the latest evaluation.", s->eval_reward_margin,
         has_rewards && has_eval},
    };
    return figures[index];
}

/* The server's comes first, and then each job's. */
static const Nibble__V1__Status *status_at(const nb_figures *figures, size_t index)
{
    return index == 0 ? figures->server : figures->jobs[index - 1];
}

/* Prometheus has a label "job" of its own. */
static void begin_job_sample(writer *w, const nb_figures *figures, size_t index)
{
    begin_sample(w);
    if (index > 0)
        add_label(w, "name", status_at(figures, index)->name);
}

/* A series for each of the first `count` choices: 1 for the current one and 0 for the rest. */
static void add_choices(writer *w, const nb_figures *figures, size_t index, const char *current,
                        const char *choices, int count)
{
    for (int i = 0; i < count; i++) {
        nb_short_text choice = nb_choice_name(choices, i);
        begin_job_sample(w, figures, index);
        add_label(w, w->name, choice.text);
        end_sample(w, strcmp(choice.text, current) == 0);
    }
}

static void add_jobs(writer *w, const nb_figures *figures)
{
    begin_metric(w, "info", "The job's model.");
    begin_sample(w);
    add_label(w, "model", figures->server->model);
    end_sample(w, 1);
    /* The states from that one on are only those of a server that takes jobs. */
    int state_count = figures->server->takes_jobs ? NB_JOB_STATE_COUNT : NB_JOB_QUEUED;
    begin_metric(w, "state", "1 for the state that the job is in.");
    for (size_t i = 0; i <= figures->job_count; i++)
        add_choices(w, figures, i, status_at(figures, i)->state, NB_JOB_STATE_NAMES, state_count);
    begin_metric(w, "limit", "1 for what holds the job back most.");
    for (size_t i = 0; i <= figures->job_count; i++)
        add_choices(w, figures, i, status_at(figures, i)->limit, NB_LIMIT_NAMES, NB_NO_LIMIT);

    for (int index = 0; index < JOB_FIGURE_COUNT; index++) {
        for (size_t i = 0, count = 0; i <= figures->job_count; i++) {
            job_figure f = figure_of_job(status_at(figures, i), index);
            if (!f.is_known)
                continue;
            if (count++ == 0)
                begin_metric(w, f.name, f.help);
            begin_job_sample(w, figures, i);
            end_sample(w, f.value);
        }
    }
}

/* -- The workers -- */

/* Names need not be unique, and series must. */
static void begin_worker_sample(writer *w, const Nibble__V1__Status *status, size_t index)
{
    int ordinal = 1;
    for (size_t i = 0; i < index; i++)
        ordinal += strcmp(status->workers[i]->name, status->workers[index]->name) == 0;
    char text[16];
    snprintf(text, sizeof text, "%d", ordinal);
    begin_sample(w);
    add_label(w, "worker", status->workers[index]->name);
    add_label(w, "ordinal", text);
}

typedef struct {
    const char *name, *help;
    double value;
} figure;

enum { WORKER_FIGURE_COUNT = 8 };

static figure worker_figure(const Nibble__V1__WorkerStatus *worker, int index)
{
    const Nibble__V1__WorkerFigures *f = worker->figures;
    double seconds = f->compute_seconds + f->transfer_seconds + f->wait_seconds;
    double per_second = seconds > 0 ? 1 / seconds : 0;
    const figure figures[WORKER_FIGURE_COUNT] = {
        {"worker_devices", "A worker's devices.", worker->device_count},
        {"worker_micro_batches", "Micro-batches counted since it joined.", worker->micro_batches},
        {"worker_memory_bytes", "Memory in use on its fullest device.", (double)f->memory_bytes},
        {"worker_download_ratio", "The share of the base that it has.",
         f->download_bytes ? (double)f->downloaded_bytes / (double)f->download_bytes : 0},
        {"worker_tokens_per_second", "Its rate while it computes.", f->tokens_per_second},
        {"worker_compute_ratio", "The share of its recent time spent computing.",
         f->compute_seconds * per_second},
        {"worker_transfer_ratio", "The share of its recent time spent on transfers.",
         f->transfer_seconds * per_second},
        {"worker_wait_ratio", "The share of its recent time spent waiting for work.",
         f->wait_seconds * per_second},
    };
    return figures[index];
}

static void add_workers(writer *w, const Nibble__V1__Status *status)
{
    if (status->n_workers == 0)
        return;
    begin_metric(w, "worker_info", "A worker's kind of device and its placement of the base.");
    for (size_t i = 0; i < status->n_workers; i++) {
        begin_worker_sample(w, status, i);
        add_label(w, "device_kind", status->workers[i]->device_kind);
        add_label(w, "placement", status->workers[i]->figures->placement);
        end_sample(w, 1);
    }
    for (int index = 0; index < WORKER_FIGURE_COUNT; index++) {
        for (size_t i = 0; i < status->n_workers; i++) {
            figure f = worker_figure(status->workers[i], index);
            if (i == 0)
                begin_metric(w, f.name, f.help);
            begin_worker_sample(w, status, i);
            end_sample(w, f.value);
        }
    }
}

/* -- The file -- */

/* Even if nothing has changed, so that the file's age tells whether the server lives. */
static bool write_file(const nb_prometheus_file *textfile, nb_error *err)
{
    nb_figures figures = textfile->source(textfile->context);
    writer w = {.folder = textfile->folder};
    add_jobs(&w, &figures);
    add_workers(&w, figures.server);
    bool ok = nb_write_file(textfile->path, w.text.data, w.text.size, 0644, err);
    nb_buffer_free(&w.text);
    nb_message_free(figures.server);
    for (size_t i = 0; i < figures.job_count; i++)
        nb_message_free(figures.jobs[i]);
    free(figures.jobs);
    return ok || nb_fail_at(err, "--prometheus");
}

static void *keep_up_to_date(void *argument)
{
    nb_prometheus_file *textfile = argument;
    for (bool is_ending = false; !is_ending;) {
        pthread_mutex_lock(&textfile->lock);
        if (!textfile->is_ending)
            nb_wait_ms(&textfile->ended, &textfile->lock, INTERVAL_MS);
        is_ending = textfile->is_ending;
        pthread_mutex_unlock(&textfile->lock);

        nb_error err;
        bool ok = write_file(textfile, &err);
        if (!ok && !textfile->is_failing)
            nb_warn("%s; the job goes on", err.message);
        textfile->is_failing = !ok;
    }
    return NULL;
}

nb_prometheus_file *nb_prometheus_file_start(const char *path, const char *output,
                                             nb_figure_source *source, void *context, nb_error *err)
{
    char *absolute = realpath(output, NULL);
    nb_prometheus_file *textfile = nb_alloc(1, sizeof *textfile);
    *textfile = (nb_prometheus_file){.path = path,
                                     .source = source,
                                     .context = context,
                                     .folder = nb_printable_copy(absolute ? absolute : output),
                                     .lock = PTHREAD_MUTEX_INITIALIZER,
                                     .ended = PTHREAD_COND_INITIALIZER};
    free(absolute);
    if (!write_file(textfile, err)) {
        free(textfile->folder);
        free(textfile);
        return NULL;
    }
    bool is_started = nb_thread_start(&textfile->thread, keep_up_to_date, textfile);
    NB_ASSERT(is_started);
    return textfile;
}

void nb_prometheus_file_free(nb_prometheus_file *textfile)
{
    if (!textfile)
        return;
    pthread_mutex_lock(&textfile->lock);
    textfile->is_ending = true;
    pthread_cond_signal(&textfile->ended);
    pthread_mutex_unlock(&textfile->lock);
    pthread_join(textfile->thread, NULL);
    free(textfile->folder);
    free(textfile);
}
