#include "server/storage/job_card.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "job/template_tokens.h"
#include "job/trained.h"
#include "model/export/chat_templates.h"
#include "server/job/uploads.h"
#include "text/chat/sources.h"

/* -- What holds for every step -- */

static const char *kind_of_data(nb_dataset_counts counts)
{
    if (counts.chat_count > 0)
        return "chat";
    return counts.shape_counts[NB_SHAPE_TOKENS] > 0 ? "tokens" : "raw";
}

/* With those that the initial adapter has learned. */
static json_t *list_end_tokens(const nb_job *job)
{
    const json_t *earlier = job->trained->record.end_tokens;
    json_t *list = earlier ? json_deep_copy(earlier) : json_array();
    nb_tokens tokens = {0};
    if (job->dataset)
        nb_list_end_tokens(&tokens, job->dataset, job->source);
    for (size_t i = 0; i < tokens.count; i++)
        nb_id_list_add(list, tokens.ids[i]);
    nb_tokens_free(&tokens);
    return list;
}

static bool keep_findings(nb_job *job, json_t *digest, nb_error *err)
{
    const nb_chat_settings *chat = &job->settings.rows.chat;
    const char *folder = nb_model_source_folder(job->source);
    /* A client's data is taken to be chats, as that is how its adapter is best asked. */
    nb_dataset_counts counts =
        job->dataset ? nb_dataset_count(job->dataset) : (nb_dataset_counts){.chat_count = 1};
    json_t *templates = counts.chat_count > 0 && !chat->template_source
                            ? nb_chat_templates_read(folder, err)
                            : json_object();
    bool has_reference = job->reference && job->settings.init_adapter;
    nb_hash_text reference =
        nb_hash_hex(has_reference ? nb_adapter_hash(job->reference) : (nb_hash){0});
    nb_training_record findings = {
        .reference_hash = has_reference ? reference.text : NULL,
        .digest = digest,
        .data = kind_of_data(counts),
        .chat_template = chat->template_source ? chat->template_source->data
                                               : nb_json_text(templates, NB_DEFAULT_TEMPLATE),
        .end_tokens = list_end_tokens(job)};
    bool ok = templates != NULL;
    if (ok && counts.chat_count > 0 && findings.chat_template) {
        findings.template_tokens = nb_template_tokens(folder, job->settings.add_tokens,
                                                      findings.chat_template, chat->variables, err);
        ok = findings.template_tokens != NULL;
    }
    json_t *json = nb_training_record_format(&findings);
    ok = ok && nb_training_record_parse(&job->findings, json, err);
    json_decref(json);
    json_decref(findings.template_tokens);
    json_decref(findings.end_tokens);
    json_decref(templates);
    return ok;
}

bool nb_job_card_prepare(nb_job *job, nb_error *err)
{
    const nb_job_settings *settings = &job->settings;
    json_t *digest = nb_digest_base(job->source, &job->config, err);
    /* A checkpoint has a stricter check of its own. */
    bool ok =
        digest &&
        (job->is_resumed || settings->allows_other_base ||
         nb_training_record_check_base(&job->trained->record, settings->model, digest, err)) &&
        keep_findings(job, digest, err);
    json_decref(digest);
    return ok;
}

static json_t *list_settings(const nb_job *job)
{
    json_t *settings =
        nb_settings_for_record(&job->settings, job->objective, &job->adapter->lora, &job->config);
    const char *option;
    json_t *value;
    void *next;
    json_object_foreach_safe(settings, next, option, value)
    {
        if (job->is_driven && !nb_is_learner_setting(option + strlen("--")))
            json_object_del(settings, option);
    }
    nb_hide_upload_paths_in(job->uploads, settings);
    return settings;
}

json_t *nb_job_hyperparameters(const nb_job *job)
{
    json_t *settings = list_settings(job);
    char *model = nb_printable_copy(job->settings.model);
    /* The record leaves these two out where they are usual, but a table needs them of every run. */
    json_t *object = json_pack("{ss ss sb}", "model", model, "objective",
                               nb_choice_name(NB_OBJECTIVE_NAMES, (int)job->objective).text, "dora",
                               job->adapter->lora.use_dora);
    const char *option;
    json_t *value;
    json_object_foreach (settings, option, value)
        if (!json_object_get(object, option + strlen("--")))
            json_object_set(object, option + strlen("--"), value);
    free(model);
    json_decref(settings);
    return object;
}

/* -- One step -- */

static void add_point(json_t *curve, nb_loss_point point)
{
    char step[16];
    snprintf(step, sizeof step, "%d", point.step);
    json_object_set_new(curve, step, json_real(point.loss));
}

/* The record holds them, so that whoever has it can draw the card's plot. */
static void add_curves(json_t *results, const nb_history *history)
{
    json_t *training = json_object(), *held_out = json_object();
    for (int32_t i = 0; i < history->point_count; i++)
        add_point(training, history->curve[i]);
    if (history->initial_eval_loss > 0) {
        json_object_set_new(results, "initial_eval_loss", json_real(history->initial_eval_loss));
        add_point(held_out, (nb_loss_point){0, history->initial_eval_loss});
    }
    for (int32_t i = 0; i < nb_history_eval_point_count(history); i++)
        add_point(held_out, history->eval_curve[i]);
    /* A curve that was thinned out may lack these two. */
    if (history->eval_count > 0) {
        add_point(held_out, history->best_eval);
        add_point(held_out, history->eval);
    }
    if (json_object_size(training) > 0)
        json_object_set(results, "loss_curve", training);
    if (json_object_size(held_out) > 0)
        json_object_set(results, "eval_loss_curve", held_out);
    json_decref(held_out);
    json_decref(training);
}

static json_t *list_results(const nb_job *job, nb_output_folder *output, int32_t step)
{
    json_t *results = json_pack("{si}", "steps", step);
    if (job->is_loaded && job->dataset) {
        nb_dataset_counts counts = nb_dataset_count(job->dataset);
        if (counts.pair_count > 0)
            json_object_set_new(results, "pairs", json_integer(counts.pair_count));
        else
            json_object_set_new(results, "examples", json_integer(counts.example_count));
        json_object_set_new(results, "tokens", json_integer(counts.token_count));
    }
    nb_step_metrics metrics = nb_output_folder_find_step(output, step);
    if (metrics.step > 0 && !metrics.is_empty)
        json_object_set_new(results, "loss", json_real(metrics.loss));
    if (metrics.was_evaluated)
        json_object_set_new(results, "eval_loss", json_real(metrics.eval_loss));
    nb_metrics_add_rewards(results, &metrics);
    nb_history history = nb_output_folder_history_at(output, step);
    add_curves(results, &history);
    return results;
}

static char *summary_of(const nb_job *job)
{
    char *format = job->is_loaded
                       ? nb_format(" (%s)", nb_packed_model_describe(job->base, &job->config).text)
                       : NULL;
    int32_t vocab_size = nb_lora_vocab_size(&job->adapter->lora, &job->config);
    char *resized = nb_format("after the base's `resize_token_embeddings(%d)`", vocab_size);
    char *summary =
        nb_format("Trained by nibble%s against a frozen base%s. PEFT loads it %s, "
                  "and `nibble merge` turns it into a complete model.",
                  job->objective == NB_OBJECTIVE_DPO ? " with DPO," : "", format ? format : "",
                  vocab_size > job->config.vocab_size ? resized : "as it is");
    free(resized);
    free(format);
    return summary;
}

static json_t *record_of(const nb_job *job, nb_output_folder *output, const nb_adapter *adapter,
                         int32_t step)
{
    const nb_job_settings *settings = &job->settings;
    const nb_training_record *known = job->is_loaded ? &job->findings : &job->saved_record;
    const nb_buffer *template = settings->rows.chat.template_source;
    const char *commit = nb_model_source_commit(job->source);
    char *folder = commit ? NULL : realpath(settings->model, NULL);
    char *variables = nb_variables_join(settings->rows.chat.variables);
    nb_hash_text hash = nb_hash_hex(nb_adapter_hash(adapter));
    nb_short_text quant =
        nb_choice_name(NB_QUANT_NAMES, (int)nb_quant_in_effect(&job->config, settings->quant));
    nb_training_record record = {
        .adapter_hash = hash.text,
        .reference_hash = known->reference_hash,
        .job = nb_job_id(job),
        .step = step,
        .model = settings->model,
        .model_folder = folder,
        .commit = commit,
        .digest = known->digest,
        .quant = quant.text,
        .was_prequantized = nb_is_quantized(job->config.stored.linear_format),
        .data = known->data,
        .chat_template = template ? template->data : known->chat_template,
        .replaces_template = template != NULL,
        .variables = variables,
        .template_tokens = known->template_tokens,
        .added_tokens = settings->add_tokens.count > 0 ? job->trained->added_tokens : NULL,
        .end_tokens = known->end_tokens,
        .settings = list_settings(job),
        .results = list_results(job, output, step),
        .course = nb_job_course(job),
    };
    json_t *json = nb_training_record_format(&record);
    json_decref(record.settings);
    json_decref(record.results);
    json_decref(record.course);
    free(variables);
    free(folder);
    return json;
}

nb_card nb_job_card(const nb_job *job, nb_output_folder *output, const nb_adapter *adapter,
                    int32_t step)
{
    return (nb_card){
        .kind = NB_CARD_ADAPTER,
        .base = job->settings.model,
        .commit = nb_model_source_commit(job->source),
        .summary = summary_of(job),
        .record = record_of(job, output, adapter, step),
        .tokenizer = job->tokenizer,
    };
}

void nb_job_card_free(nb_card *card)
{
    free((char *)card->summary);
    json_decref((json_t *)card->record);
}
