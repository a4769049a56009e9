#include <stdio.h>

#include "cli/commands/commands.h"
#include "cli/import/job_text.h"
#include "cli/import/trainers.h"
#include "cli/options/config_file.h"
#include "cli/options/option_hint.h"

static bool translate(const json_t *job, nb_trainer trainer, const char *path, nb_error *err)
{
    nb_translation t = nb_translation_start(nb_trainer_name(trainer), job);
    if (trainer == NB_AXOLOTL)
        nb_translate_axolotl(&t);
    else
        nb_translate_llamafactory(&t);
    nb_check_options(&t);
    if (!t.is_refused) {
        nb_buffer text = {0};
        nb_job_text_write(&text, &t, path);
        fputs(text.data, stdout);
        nb_buffer_free(&text);
        nb_job_text_log(&t);
    }
    bool ok = !t.is_refused || nb_fail(err, "%s: %s", path, t.refusal.message);
    nb_translation_free(&t);
    return ok;
}

bool nb_run_import(const nb_options *options, nb_error *err)
{
    const char *path = options->foreign_job;
    json_t *job = nb_config_file_tree(path, err);
    if (!job)
        return false;
    nb_trainer trainer = nb_trainer_of(job);
    bool ok = trainer != NB_NO_TRAINER
                  ? translate(job, trainer, path, err)
                  : nb_fail(err,
                            "%s is no job of Axolotl, which has base_model and datasets, nor of "
                            "LlamaFactory, which has model_name_or_path and dataset; the format "
                            "of LlamaFactory's v1 is not read",
                            path);
    json_decref(job);
    return ok;
}
