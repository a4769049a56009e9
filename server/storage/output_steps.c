/* An output folder's record of the steps: metrics.jsonl, and the same for TensorBoard. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "server/storage/output_state.h"
#include "server/storage/tensorboard.h"

/* -- Reading the steps -- */

static bool read_all_metrics(nb_output_folder *output, nb_buffer *text, nb_error *err)
{
    pthread_mutex_lock(&output->lock);
    bool ok = nb_journal_read(&output->metrics, text, err);
    pthread_mutex_unlock(&output->lock);
    return ok || nb_output_folder_fail(output, err);
}

bool nb_output_folder_read_metrics(nb_output_folder *output, nb_buffer *text, int32_t last_step,
                                   nb_error *err)
{
    if (!read_all_metrics(output, text, err))
        return false;
    nb_metrics_keep_lines(text, last_step);
    return true;
}

bool nb_output_folder_recall(nb_output_folder *output, int32_t last_step, nb_error *err)
{
    nb_buffer lines = {0};
    bool ok = nb_output_folder_read_metrics(output, &lines, last_step, err);
    size_t offset = 0;
    pthread_mutex_lock(&output->lock);
    for (nb_step_metrics metrics; ok && nb_metrics_next_line(&metrics, &lines, &offset);)
        nb_history_add(&output->history, &metrics);
    pthread_mutex_unlock(&output->lock);
    nb_buffer_free(&lines);
    return ok;
}

nb_step_metrics nb_output_folder_find_step(nb_output_folder *output, int32_t step)
{
    nb_step_metrics metrics = nb_output_folder_history(output).last;
    nb_buffer lines = {0};
    nb_error ignored;
    if (metrics.step != step && nb_output_folder_read_metrics(output, &lines, step, &ignored))
        for (size_t offset = 0; nb_metrics_next_line(&metrics, &lines, &offset);)
            continue;
    nb_buffer_free(&lines);
    return metrics.step == step ? metrics : (nb_step_metrics){0};
}

/* -- Rewinding -- */

/* Makes the event file that of these lines. It is changed in place, and only
 * from its first wrong byte on, so a TensorBoard that has it open keeps its place. */
static bool replay(nb_output_folder *output, const json_t *hyperparameters, const nb_buffer *lines,
                   nb_error *err)
{
    nb_buffer old = {0}, wanted = {0};
    bool ok =
        nb_journal_open(&output->events, 0, err) && nb_journal_read(&output->events, &old, err);
    nb_tensorboard_make(&wanted, hyperparameters, lines, &old, nb_unix_seconds());
    size_t same_bytes = 0;
    while (same_bytes < NB_MIN(old.size, wanted.size) &&
           old.data[same_bytes] == wanted.data[same_bytes])
        same_bytes++;
    ok = ok && nb_journal_cut(&output->events, same_bytes, err);

    pthread_mutex_lock(&output->lock);
    nb_buffer_append(&output->events.unwritten, wanted.data + same_bytes, wanted.size - same_bytes);
    nb_error ignored; /* the next step tries again */
    if (ok)
        nb_journal_flush(&output->events, &ignored);
    pthread_mutex_unlock(&output->lock);
    nb_buffer_free(&wanted);
    nb_buffer_free(&old);
    return ok;
}

static void warn_of_gaps(const nb_buffer *lines, int32_t last_step)
{
    int32_t count = 0, unbroken_count = 0;
    size_t offset = 0;
    for (nb_step_metrics metrics; nb_metrics_next_line(&metrics, lines, &offset);)
        unbroken_count += metrics.step == ++count;
    if (count < last_step)
        nb_warn(NB_METRICS_FILE " has a gap: %d line%s damaged or missing, first that of step %d; "
                                "the others are kept",
                last_step - count, last_step - count == 1 ? " is" : "s are", unbroken_count + 1);
}

static bool set_metrics_aside(const nb_output_folder *output, const nb_buffer *text, nb_error *err)
{
    char *folder = nb_output_folder_make_set_aside(output, err);
    if (!folder)
        return false;
    char *path = nb_format("%s/" NB_METRICS_FILE, folder),
         *shown = nb_output_folder_shown(output, path);
    bool ok = nb_write_file(path, text->data, text->size, 0666, err);
    if (ok)
        nb_log("the earlier " NB_METRICS_FILE " is kept as %s", shown);
    free(shown);
    free(path);
    free(folder);
    return ok;
}

/* Without a checkpoint, nothing says whose lines they are. */
static bool cut_metrics(nb_output_folder *output, const nb_buffer *old, const nb_buffer *kept,
                        int32_t last_step, nb_error *err)
{
    if (last_step == 0 && old->size > 0 && !set_metrics_aside(output, old, err))
        return false;
    pthread_mutex_lock(&output->lock);
    bool ok = memcmp(old->data, kept->data, kept->size) == 0
                  ? nb_journal_cut(&output->metrics, kept->size, err)
                  : nb_write_file(output->metrics.path, kept->data, kept->size, 0666, err) &&
                        nb_output_folder_lock_metrics(output, 0, err);
    pthread_mutex_unlock(&output->lock);
    return ok;
}

bool nb_output_folder_rewind(nb_output_folder *output, int32_t last_step,
                             const json_t *hyperparameters, nb_error *err)
{
    nb_buffer old = {0}, kept = {0};
    if (!nb_output_folder_hold(output, err))
        return false;
    output->rewound = true;
    bool ok = read_all_metrics(output, &old, err);
    if (ok) {
        nb_buffer_append(&kept, old.data, old.size);
        nb_metrics_keep_lines(&kept, last_step);
        warn_of_gaps(&kept, last_step);
        ok = cut_metrics(output, &old, &kept, last_step, err) &&
             replay(output, hyperparameters, &kept, err);
    }
    nb_buffer_free(&kept);
    nb_buffer_free(&old);
    return ok || nb_output_folder_fail(output, err);
}

/* -- Adding steps -- */

void nb_output_folder_note_initial_eval_loss(nb_output_folder *output, double loss)
{
    pthread_mutex_lock(&output->lock);
    output->history.initial_eval_loss = loss;
    pthread_mutex_unlock(&output->lock);
}

void nb_output_folder_log_step(nb_output_folder *output, const nb_step_metrics *metrics)
{
    char *line = nb_json_line(nb_metrics_to_json(metrics));
    nb_error err;
    pthread_mutex_lock(&output->lock);
    nb_history_add(&output->history, metrics);
    nb_buffer_append_text(&output->metrics.unwritten, line);
    nb_tensorboard_append(&output->events.unwritten, metrics, nb_unix_seconds());
    bool was_behind = output->is_behind;
    output->is_behind =
        !nb_journal_flush(&output->metrics, &err) || !nb_journal_flush(&output->events, &err);
    if (output->is_behind && !was_behind) {
        nb_output_folder_fail(output, &err);
        nb_warn("%s; keeping the metrics in memory until there is room", err.message);
    }
    pthread_mutex_unlock(&output->lock);
    free(line);
}

nb_history nb_output_folder_history(nb_output_folder *output)
{
    pthread_mutex_lock(&output->lock);
    nb_history history = output->history;
    pthread_mutex_unlock(&output->lock);
    return history;
}

nb_history nb_output_folder_history_at(nb_output_folder *output, int32_t step)
{
    nb_history history = nb_output_folder_history(output);
    if (history.last.step == step)
        return history;
    history = (nb_history){0};
    nb_buffer lines = {0};
    nb_error ignored;
    bool is_read = nb_output_folder_read_metrics(output, &lines, step, &ignored);
    size_t offset = 0;
    for (nb_step_metrics metrics; is_read && nb_metrics_next_line(&metrics, &lines, &offset);)
        nb_history_add(&history, &metrics);
    nb_buffer_free(&lines);
    return history;
}

/* The event file may lag, since the next run makes it again from the metrics. */
bool nb_output_folder_sync(nb_output_folder *output, nb_error *err)
{
    nb_error ignored;
    pthread_mutex_lock(&output->lock);
    bool ok = nb_journal_flush(&output->metrics, err);
    if (ok && output->events.unwritten.size > 0)
        nb_journal_flush(&output->events, &ignored);
    int descriptor = output->metrics.descriptor;
    pthread_mutex_unlock(&output->lock);
    return ok &&
           (fsync(descriptor) == 0 || nb_fail_errno(err, "cannot write %s", output->metrics.path));
}
