#include "job/settings.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "job/setting_table.h"

/* -- Defaults, and what no single setting can say -- */

static bool check_evaluation(const nb_eval_settings *eval, nb_error *err)
{
    if (eval->data.count > 0 && eval->fraction > 0)
        return nb_fail(err,
                       "--eval-data and --eval-fraction both name the held-out data; drop one");
    if (!nb_job_is_evaluated(eval) && (eval->steps || eval->patience))
        return nb_fail(err, "%s needs data to evaluate on; give --eval-data or --eval-fraction",
                       eval->steps ? "--eval-steps" : "--patience");
    return !eval->patience || eval->steps ||
           nb_fail(err, "--patience counts evaluations, so it needs --eval-steps");
}

bool nb_settings_complete(nb_job_settings *settings, const bool *is_stated, nb_error *err)
{
    for (size_t i = 0; i < nb_setting_count; i++) {
        const nb_setting *row = &nb_setting_table[i];
        if (is_stated[i] && row->is_of_dpo)
            settings->stated_dpo_setting = row->name;
        if (is_stated[i] || !row->preset || (row->comes_with_adapter && settings->init_adapter))
            continue;
        bool is_valid = nb_value_parse((char *)settings + row->offset, row->type, row->value,
                                       row->range, row->preset, err);
        NB_ASSERT(is_valid);
    }
    settings->is_quant_stated = is_stated[nb_setting_find("quant") - nb_setting_table];
    settings->is_rate_stated = is_stated[nb_setting_find("learning-rate") - nb_setting_table];
    settings->is_dora_stated = is_stated[nb_setting_find("dora") - nb_setting_table];
    settings->are_tokens_stated = settings->add_tokens.count + settings->train_tokens.count > 0;
    settings->batches.shuffle = !settings->no_shuffle;

    double warmup = settings->schedule.warmup;
    if (warmup >= 1 && warmup != floor(warmup))
        return nb_fail(err, "--warmup-steps must be a whole number, or a fraction below 1");
    return check_evaluation(&settings->eval, err);
}

nb_job_settings nb_settings_defaults(void)
{
    nb_job_settings settings = {0};
    nb_error unused;
    bool agree = nb_settings_complete(&settings, (const bool[NB_MAX_SETTINGS]){0}, &unused);
    NB_ASSERT(agree);
    return settings;
}

void nb_settings_free(nb_job_settings *settings)
{
    for (size_t i = 0; i < nb_setting_count; i++)
        if (nb_value_is_list(nb_setting_table[i].type))
            nb_list_free((nb_list *)((char *)settings + nb_setting_table[i].offset));
}

/* -- What depends on the objective -- */

bool nb_settings_check_objective(const nb_job_settings *settings, nb_objective objective,
                                 nb_error *err)
{
    if (objective == NB_OBJECTIVE_DPO)
        return settings->lora_dropout == 0 ||
               nb_fail(err, "DPO compares the model with its reference, and --lora-dropout would "
                            "add noise to only one of them; leave it out");
    if (!settings->stated_dpo_setting)
        return true;
    if (settings->rows.objective == NB_OBJECTIVE_SFT)
        return nb_fail(err, "--%s is for DPO, and contradicts --objective sft; drop one",
                       settings->stated_dpo_setting);
    return nb_fail(err,
                   "--%s is for DPO, but the data holds no preference pairs; leave it out, or give "
                   "rows with \"chosen\" and \"rejected\"",
                   settings->stated_dpo_setting);
}

nb_schedule nb_settings_schedule(const nb_job_settings *settings, nb_objective objective)
{
    nb_schedule schedule = settings->schedule;
    if (objective == NB_OBJECTIVE_DPO && !settings->is_rate_stated)
        schedule.peak_rate = 1e-5; /* as TRL advises for adapters */
    return schedule;
}

/* -- What is stored -- */

typedef bool row_filter(const nb_setting *row, const json_t *value,
                        const nb_job_settings *in_effect);

static json_t *list_settings(const nb_job_settings *settings, nb_objective objective,
                             const nb_lora *lora, const nb_model_config *config,
                             row_filter *includes)
{
    nb_job_settings in_effect = *settings;
    in_effect.rows.objective = objective;
    in_effect.schedule = nb_settings_schedule(settings, objective);
    in_effect.epochs = settings->max_steps ? 0 : settings->epochs;
    in_effect.lora_rank = lora->rank;
    in_effect.lora_alpha = lora->alpha;
    in_effect.use_dora = lora->use_dora;
    char *targets = nb_lora_target_names(lora, config);
    in_effect.target_modules = NB_LIST(targets);

    json_t *object = json_object();
    for (size_t i = 0; i < nb_setting_count; i++) {
        const nb_setting *row = &nb_setting_table[i];
        json_t *value = nb_value_to_json((char *)&in_effect + row->offset, row->type, row->value);
        char *key = nb_format("--%s", row->name);
        if (includes(row, value, &in_effect))
            json_object_set(object, key, value);
        free(key);
        json_decref(value);
    }
    free(targets);
    return object;
}

static bool is_compared(const nb_setting *row, const json_t *value,
                        const nb_job_settings *in_effect)
{
    (void)value;
    (void)in_effect;
    return row->effect == NB_DECIDES_ADAPTER || row->effect == NB_DECIDES_LENGTH;
}

/* What has played no part is left out. */
static bool is_recorded(const nb_setting *row, const json_t *value,
                        const nb_job_settings *in_effect)
{
    if (row->effect == NB_MAY_CHANGE || row->is_unrecorded || json_is_null(value))
        return false;
    if (row->effect == NB_DECIDES_LENGTH)
        return json_number_value(value) != 0;
    if (row->is_of_dpo)
        return in_effect->rows.objective == NB_OBJECTIVE_DPO;
    return !row->is_of_evaluation || nb_job_is_evaluated(&in_effect->eval);
}

json_t *nb_settings_for_fingerprint(const nb_job_settings *settings, nb_objective objective,
                                    const nb_lora *lora, const nb_model_config *config)
{
    return list_settings(settings, objective, lora, config, is_compared);
}

json_t *nb_settings_for_record(const nb_job_settings *settings, nb_objective objective,
                               const nb_lora *lora, const nb_model_config *config)
{
    json_t *object = list_settings(settings, objective, lora, config, is_recorded);
    if (objective == NB_OBJECTIVE_SFT && settings->rows.objective == NB_OBJECTIVE_AUTO)
        json_object_del(object, "--objective");
    if (!lora->use_dora)
        json_object_del(object, "--dora");
    if (nb_is_quantized(config->stored.linear_format))
        json_object_del(object, "--quant");
    return object;
}
