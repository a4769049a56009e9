#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/commands/commands.h"
#include "cli/commands/local_model.h"
#include "cli/view/json_output.h"
#include "engine/node/node.h"
#include "job/examples.h"
#include "job/new_tokens.h"
#include "job/references.h"
#include "model/adapter/from_base.h"
#include "model/adapter/peft.h"

typedef struct {
    nb_node *node;
    nb_batcher *batcher;
    nb_dataset_counts counts;
    const nb_dpo_settings *dpo;

    nb_batch round;
    int32_t next;
    int64_t tokens_started, token_count; /* of all sweeps over the data */

    int64_t loss_sum;
    float *references; /* for pairs: [example_count] */
    nb_dpo_tally pairs;
} evaluation;

/* -- Sweeps over the data -- */

static const nb_micro_batch *next_micro_batch(void *context, int32_t *index)
{
    evaluation *e = context;
    if (e->next == e->round.micro_batch_count)
        return NULL;
    nb_progress("evaluating", (double)e->tokens_started / (double)e->token_count,
                "%" PRId64 " of %" PRId64 " tokens", e->tokens_started, e->token_count);
    *index = e->next++;
    e->tokens_started += e->round.micro_batches[*index].token_count;
    return &e->round.micro_batches[*index];
}

static void keep_references(evaluation *e)
{
    nb_references_store(e->references, &e->round);
}

static void tally_pairs(evaluation *e)
{
    nb_references_attach(&e->round, e->references);
    nb_batch_tally_pairs(&e->pairs, &e->round, e->dpo);
}

/* At an adapter, or NULL for none. `use_losses`, unless NULL, follows each round. */
static bool sweep(evaluation *e, const nb_adapter *adapter, void (*use_losses)(evaluation *),
                  nb_error *err)
{
    nb_step whole_file = {.target_count = e->counts.target_count};
    bool ok = !adapter || nb_node_set_adapter(e->node, adapter->values, err);
    e->loss_sum = 0;
    for (int64_t round = 1; ok && round <= nb_batcher_steps_per_epoch(e->batcher); round++) {
        nb_run_result result = {0};
        e->round = nb_batcher_step(e->batcher, round);
        e->next = 0;
        if (use_losses)
            nb_batch_want_losses(&e->round);
        ok = nb_node_run(e->node, &result, &whole_file, next_micro_batch, e, err);
        if (ok && result.fault)
            ok = nb_fail(err, "%s; check the model's weights and the adapter", result.fault);
        if (ok && use_losses)
            use_losses(e);
        e->loss_sum += result.loss_sum;
        nb_batch_free(&e->round);
    }
    nb_progress_clear();
    return ok;
}

static void print_loss(const evaluation *e, bool as_json)
{
    int64_t target_count = e->counts.target_count;
    double loss = nb_mean_loss(e->loss_sum, target_count);
    if (as_json) /* a perplexity beyond a double is null */
        nb_print_json(json_pack("{sf so? sI}", "loss", loss, "perplexity", json_real(exp(loss)),
                                "target_tokens", (json_int_t)target_count));
    else
        printf("loss           %.6f\nperplexity     %.6g\ntarget tokens  %" PRId64 "\n", loss,
               exp(loss), target_count);
}

static void print_rewards(const evaluation *e, bool as_json)
{
    double loss = nb_dpo_tally_loss(&e->pairs, e->dpo);
    nb_rewards rewards = nb_dpo_tally_rewards(&e->pairs);
    if (as_json)
        nb_print_json(json_pack("{sf sf sf sI}", "loss", loss, "reward_accuracy", rewards.accuracy,
                                "reward_margin", rewards.margin, "pairs",
                                (json_int_t)e->pairs.pair_count));
    else
        printf("loss             %.6f\nreward accuracy  %.4f\nreward margin    %.6f\n"
               "pairs            %" PRId64 "\n",
               loss, rewards.accuracy, rewards.margin, e->pairs.pair_count);
}

/* `reference` is for pairs, and otherwise NULL. */
static bool evaluate(nb_local_model *model, const nb_dataset *dataset, const nb_adapter *reference,
                     const nb_options *options, nb_error *err)
{
    evaluation e = {
        .batcher =
            nb_evaluation_batcher(dataset, &model->config, options->job.batches.micro_batch_tokens),
        .counts = nb_dataset_count(dataset),
        .dpo = &model->settings.dpo,
    };
    e.token_count = (reference ? 2 : 1) * e.counts.token_count;
    e.references = reference ? nb_alloc((size_t)e.counts.example_count, sizeof(float)) : NULL;
    nb_workload workload = {
        .purpose = NB_EVALUATE,
        .config = model->config,
        .lora = model->adapter ? model->adapter->lora : (nb_lora){0},
        .parameters = model->adapter ? model->adapter->parameters : (nb_parameters){0},
        .limits = nb_batcher_limits(e.batcher),
        .base_bytes = nb_base_bytes(&model->config, model->base->shards),
        .base_is_loaded = true,
    };
    e.node = nb_node_open(&model->backend, &workload, err);
    bool ok = e.node && nb_node_place_base(e.node, model->base->shards, err) &&
              (!reference || sweep(&e, reference, keep_references, err)) &&
              sweep(&e, model->adapter, reference ? tally_pairs : NULL, err);
    ok = nb_packed_model_check(model->base, err) && ok;
    if (ok && reference)
        print_rewards(&e, options->json);
    else if (ok)
        print_loss(&e, options->json);
    nb_node_free(e.node);
    nb_batcher_free(e.batcher);
    free(e.references);
    return ok;
}

/* -- What the adapter's job had -- */

/* Sets it as the adapter's job had it, unless the user has. */
static void take_recorded(const char *name, nb_local_model *model, const nb_options *options)
{
    const nb_setting *row = nb_setting_find(name);
    char *key = nb_format("--%s", name);
    const json_t *recorded = json_object_get(model->trained.record.settings, key);
    char *text = json_is_string(recorded)
                     ? nb_strdup(json_string_value(recorded))
                     : json_dumps(recorded, JSON_ENCODE_ANY | JSON_REAL_PRECISION(DBL_DIG));
    nb_error ignored;
    if (text && !nb_option_is_stated(options, name) && strcmp(text, row->preset) != 0 &&
        !(json_is_real(recorded) && json_real_value(recorded) == strtod(row->preset, NULL)) &&
        nb_value_parse((char *)&model->settings + row->offset, row->type, row->value, row->range,
                       text, &ignored))
        nb_log("using %s %s, which the adapter was trained with", key, text);
    free(text);
    free(key);
}

/* So that the result is the job's own held-out loss. Another split would hold trained rows. */
static void take_settings(nb_local_model *model, const nb_options *options)
{
    take_recorded("train-on", model, options);
    model->settings.rows.train_on_is_inherited = !nb_option_is_stated(options, "train-on");
    if (model->settings.eval.fraction > 0) {
        take_recorded("objective", model, options);
        take_recorded("seed", model, options);
        take_recorded("max-length", model, options);
    }
}

/* With --eval-fraction, only the share that a job of the same seed holds out. */
static nb_dataset *load_data(nb_local_model *model, const nb_options *options, nb_error *err)
{
    take_settings(model, options);
    const nb_job_settings *job = &model->settings;
    nb_dataset *all = nb_load_examples(model->source, &model->config, job->data, &job->rows,
                                       options->thread_count, err);
    /* A job's file may serve for data that has the usual names. */
    if (all && !nb_dataset_check_columns(all, NULL, job->rows.columns, err))
        nb_warn("%s", err->message);
    if (!all || job->eval.fraction == 0)
        return all;
    nb_dataset *held_out = nb_dataset_hold_out(all, job->eval.fraction, job->batches.seed, err);
    nb_dataset_free(all);
    return held_out;
}

static bool check_reference(const nb_adapter *reference, const char *folder,
                            const nb_local_model *model, bool is_stated, nb_error *err)
{
    if (!nb_loras_are_alike(&model->adapter->lora, &reference->lora))
        return nb_fail(err,
                       "the reference in %s differs from --adapter in its rank, scale, targets, "
                       "DoRA or trained tokens; give the adapter that its job began with as "
                       "--reference-adapter",
                       folder);
    return is_stated ||
           strcmp(nb_hash_hex(nb_adapter_hash(reference)).text,
                  model->trained.record.reference_hash) == 0 ||
           nb_fail(err,
                   "%s no longer holds the adapter that the job began with, which is its "
                   "reference; give that as --reference-adapter",
                   folder);
}

/* The adapter that the job began with. For the base alone it is one of zeros, which must yet start
 * from that base. */
static nb_adapter *open_reference(bool *is_base, nb_local_model *model, const nb_options *options,
                                  nb_error *err)
{
    if (!model->adapter) {
        nb_fail(err, "the data holds preference pairs, whose rewards compare an adapter with its "
                     "reference; give --adapter, or --objective sft for the loss on the chosen "
                     "answers");
        return NULL;
    }
    take_recorded("dpo-beta", model, options);
    take_recorded("dpo-loss", model, options);
    take_recorded("sft-weight", model, options);
    const nb_training_record *record = &model->trained.record;
    const char *folder = options->reference_adapter;
    if (!folder && record->reference_hash)
        folder = nb_json_text(record->settings, "--init-adapter");
    static const char *const losses[] = {
        [NB_DPO_SIGMOID] = "sigmoid", [NB_DPO_IPO] = "ipo", [NB_DPO_HINGE] = "hinge"};
    const nb_dpo_settings *dpo = &model->settings.dpo;
    nb_log("evaluating pairs with --dpo-beta %g, --dpo-loss %s and --sft-weight %g", dpo->beta,
           losses[dpo->loss], dpo->sft_weight);
    *is_base = !folder;
    if (*is_base) {
        nb_log(
            "using the base as the reference%s",
            record->settings
                ? ""
                : "; if the adapter's job began with an adapter, give that as --reference-adapter");
        return nb_adapter_zeroed(&model->adapter->lora, &model->config, err);
    }

    bool is_stated = options->reference_adapter != NULL;
    nb_adapter *reference = nb_peft_read(folder, &model->config, err);
    if (!reference && !is_stated)
        nb_fail(err,
                "the job's reference was its --init-adapter %.300s, which cannot be read from "
                "here; give it as --reference-adapter",
                folder);
    if (!reference || !check_reference(reference, folder, model, is_stated, err)) {
        nb_adapter_free(reference);
        return NULL;
    }
    nb_log("using %s as the reference", folder);
    return reference;
}

bool nb_run_eval(const nb_options *options, nb_error *err)
{
    nb_local_model model;
    nb_dataset *dataset =
        nb_local_model_open(&model, options, err) ? load_data(&model, options, err) : NULL;
    nb_adapter *reference = NULL;
    bool ok = dataset != NULL, is_base = false;
    if (ok && nb_objective_of(dataset) == NB_OBJECTIVE_DPO) {
        reference = open_reference(&is_base, &model, options, err);
        ok = reference != NULL;
    } else if (ok && options->reference_adapter) {
        ok = nb_fail(err, "--reference-adapter is for the rewards of preference pairs, and none "
                          "are evaluated; leave it out");
    } else if (ok) {
        ok = nb_settings_check_objective(&model.settings, NB_OBJECTIVE_SFT, err);
    }
    ok = ok && nb_local_model_pack(&model, options, err) &&
         (!is_base || nb_adapter_start_from_base(reference, &model.config, model.base->shards,
                                                 nb_first_added_token(model.trained.added_tokens),
                                                 options->thread_count, err)) &&
         evaluate(&model, dataset, reference, options, err);
    nb_adapter_free(reference);
    nb_dataset_free(dataset);
    nb_local_model_close(&model);
    return ok;
}
