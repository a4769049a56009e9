#include "cli/import/training.h"

#include <math.h>
#include <stdlib.h>

#include "base/choice.h"
#include "base/wording.h"
#include "job/settings.h"

static double our_number(const nb_translation *t, const char *option)
{
    const char *text = nb_json_text(t->options, option);
    return text ? strtod(text, NULL) : 0;
}

/* Takes back an option, and accounts for its key if the file has that. */
static void drop(nb_translation *t, const char *option, nb_fate fate, const char *reason)
{
    const char *key = nb_json_text(t->origins, option);
    if (key && nb_json_get(t->job, key))
        nb_leave_out(t, fate, key, "%s", reason);
    json_object_del(t->options, option);
}

/* -- Steps -- */

void nb_carry_batch(nb_translation *t, nb_their_batch batch)
{
    double size = batch.micro_batch * batch.accumulation * batch.device_count;
    nb_set_option(t, "batch-size", batch.key, "%.15g", size);
    nb_explain_option(t, "batch-size",
                      "micro-batch %.15g x accumulation %.15g x %.15g device%s (%s%s). In nibble "
                      "this is the whole step, however many devices share it.",
                      batch.micro_batch, batch.accumulation, batch.device_count,
                      batch.device_count == 1 ? "" : "s", batch.device_key ? "from " : "assumed",
                      batch.device_key ? batch.device_key : "");
    if (!batch.device_key)
        nb_leave_out(t, NB_CHANGES, "the number of GPUs",
                     "the file does not give it, so batch-size is for ONE; if the job ran on N, "
                     "set batch-size to %.15g x N",
                     size);
    if (batch.packing_key)
        nb_leave_out(t, NB_CHANGES, batch.packing_key,
                     "batch-size counts examples, and %s's counted packed sequences, of up to "
                     "%.15g tokens a step; for steps as large, set batch-size to that divided by "
                     "the tokens of an average example, which follow from nibble data",
                     t->trainer, size * our_number(t, "max-length"));
}

void nb_carry_length_and_schedule(nb_translation *t, const char *scheduler_key, const char *usual)
{
    double max_steps = nb_their_number(t, "max_steps", -1);
    if (max_steps > 0) {
        nb_set_option(t, "max-steps", "max_steps", "%.15g", max_steps);
        drop(t, "epochs", NB_HARMLESS, "max_steps decides the length");
    }
    const char *name = nb_their_text(t, t->job, scheduler_key);
    bool is_ours = !name || nb_choice_find(NB_SCHEDULE_NAMES, name) >= 0;
    nb_set_option(t, "lr-scheduler", scheduler_key, "%s",
                  !name     ? usual
                  : is_ours ? name
                            : "cosine");
    if (!name)
        nb_explain_option(t, "lr-scheduler", "%s's default", t->trainer);
    if (!is_ours)
        nb_leave_out(t, NB_CHANGES, scheduler_key, "nibble lacks %s, and takes cosine", name);
}

bool nb_carry_warmup(nb_translation *t)
{
    double steps = nb_their_number(t, "warmup_steps", NAN);
    double ratio = nb_their_number(t, "warmup_ratio", NAN);
    if (steps > 0 && ratio > 0)
        nb_leave_out(t, NB_HARMLESS, "warmup_ratio", "warmup_steps decides the warm-up");
    if (steps > 0 || (isnan(ratio) && !isnan(steps)))
        nb_set_option(t, "warmup-steps", "warmup_steps", "%.15g", steps > 1 ? floor(steps) : steps);
    else if (ratio >= 1)
        nb_leave_out(t, NB_REFUSED, "warmup_ratio", "expected a share below 1, not %g", ratio);
    else if (!isnan(ratio))
        nb_set_option(t, "warmup-steps", "warmup_ratio", "%.15g", ratio);
    return !isnan(steps) || !isnan(ratio);
}

void nb_carry_interval(nb_translation *t, const char *option, const char *key, double interval)
{
    double steps = interval >= 1 ? floor(interval) : ceil(interval * our_number(t, "max-steps"));
    if (steps > 0)
        nb_set_option(t, option, key, "%.15g", steps);
    else if (nb_json_get(t->job, key))
        nb_leave_out(t, NB_HARMLESS, key,
                     "it follows from the size of the data; set %s from the steps that nibble data "
                     "prints",
                     option);
}

void nb_carry_evaluation(nb_translation *t, const char *share_key, const char *interval_key,
                         double interval, const char *patience_key)
{
    double share = nb_their_number(t, share_key, 0), patience = nb_their_number(t, patience_key, 0);
    if (share > 0 && json_object_get(t->options, "eval-data")) {
        nb_leave_out(t, NB_CHANGES, share_key, "the job has held-out data of its own");
    } else if (share >= 1) {
        nb_leave_out(t, NB_CHANGES, share_key,
                     "nibble holds out a share, not a count, so all rows are trained on; set "
                     "eval-fraction to %.15g divided by their number",
                     share);
    } else if (share > 0) {
        nb_set_option(t, "eval-fraction", share_key, "%.15g", share);
        nb_explain_option(t, "eval-fraction", "other rows than %s holds out", t->trainer);
    }

    if (json_object_get(t->options, "eval-data") || json_object_get(t->options, "eval-fraction"))
        nb_carry_interval(t, "eval-steps", interval_key, interval);
    else if (interval > 0)
        nb_leave_out(t, NB_HARMLESS, interval_key, "nothing is held out");
    if (patience > 0 && json_object_get(t->options, "eval-steps"))
        nb_set_option(t, "patience", patience_key, "%.15g", patience);
    else if (patience > 0)
        nb_leave_out(t, NB_CHANGES, patience_key,
                     "patience needs held-out data and eval-steps, so the job runs to its end");
}

/* -- The adapter and the objective -- */

void nb_carry_rslora(nb_translation *t, const char *key)
{
    double rank = our_number(t, "lora-r"), alpha = our_number(t, "lora-alpha");
    if (!nb_their_switch(t, key) || rank <= 0 || alpha <= 0)
        return;
    nb_set_option(t, "lora-alpha", key, "%.15g", alpha * sqrt(rank));
    nb_explain_option(t, "lora-alpha", "%g x sqrt(%g), for the scale of %s", alpha, rank, key);
}

void nb_carry_initial_adapter(nb_translation *t, const char *key, const char *folder)
{
    static const char *const options[] = {"lora-r", "lora-alpha", "target-modules", "dora"};
    for (size_t i = 0; i < NB_COUNT(options); i++)
        drop(t, options[i], NB_HARMLESS, "the initial adapter brings its own");
    nb_set_option(t, "init-adapter", key, "%s", folder);
    nb_explain_option(t, "init-adapter", "a folder; it brings its rank, alpha and targets");
}

void nb_set_objective(nb_translation *t, const char *key, bool is_dpo)
{
    nb_set_option(t, "objective", key, "%s", is_dpo ? "dpo" : "sft");
    if (is_dpo) {
        drop(t, "lora-dropout", NB_HARMLESS, "both trainers turn dropout off for DPO");
        drop(t, "train-on", NB_HARMLESS, "DPO compares only the answers");
    } else {
        drop(t, "dpo-beta", NB_HARMLESS, "it is only for DPO");
        drop(t, "dpo-loss", NB_HARMLESS, "it is only for DPO");
        drop(t, "sft-weight", NB_HARMLESS, "it is only for DPO");
    }
}
