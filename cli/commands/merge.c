#include <fnmatch.h>

#include "base/choice.h"
#include "base/file.h"
#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/merged/gguf_text.h"
#include "cli/merged/text_files.h"

/* Only the weights that the adapter was trained against reproduce the trained model. */
static bool check_quant(const nb_job_settings *settings, const nb_training_record *record,
                        const nb_model_config *config, nb_error *err)
{
    if (nb_is_quantized(config->stored.linear_format)) {
        if (settings->is_quant_stated && settings->quant == NB_QUANT_NONE)
            nb_warn("%s is prequantized, so --quant none changes nothing; to merge onto the "
                    "original weights, give their model as --model",
                    settings->model);
        return true;
    }
    if (settings->is_quant_stated)
        return true;
    if (!record->json)
        nb_log("the adapter does not record its base's format; give --quant unless it was %s",
               nb_choice_name(NB_QUANT_NAMES, (int)settings->quant).text);
    return !record->was_prequantized ||
           nb_fail(err, "the adapter was trained on a prequantized model, and this is none; give "
                        "that one as --model, or --quant none to merge onto these weights");
}

static bool merge(const nb_model_source *source, nb_merged_text *text, const nb_options *options,
                  nb_error *err)
{
    nb_export_options export = {.model = text->settings->model,
                                .commit = nb_model_source_commit(source),
                                .output = options->output,
                                .file_limit_bytes = NB_EXPORT_FILE_BYTES,
                                .thread_count = options->thread_count};
    nb_merge_options how = {.adapter = options->adapter,
                            .quant = text->settings->quant,
                            .record = *text->record,
                            .allows_other_base = text->settings->allows_other_base,
                            .amend = nb_amend_merged_text,
                            .context = text};
    if (options->format == NB_EXPORT_SAFETENSORS)
        return nb_export_merged(&export, &how, err);
    static const nb_rounding roundings[] = {
        [NB_EXPORT_BF16] = NB_AS_BF16, [NB_EXPORT_F16] = NB_AS_F16, [NB_EXPORT_Q8_0] = NB_AS_Q8_0};
    nb_gguf_options gguf = {roundings[options->gguf_type], nb_describe_gguf_text};
    return nb_export_gguf(&export, &how, &gguf, err);
}

bool nb_run_merge(const nb_options *options, nb_error *err)
{
    if (nb_option_is_stated(options, "gguf-type") && options->format != NB_EXPORT_GGUF)
        return nb_fail(err, "--gguf-type is for a GGUF file; add --format gguf, or leave it out");
    if (fnmatch("*.gguf", options->output, FNM_CASEFOLD) == 0 && !nb_is_directory(options->output))
        return nb_fail(err, "--output names a folder, not a file; for FOLDER/" NB_GGUF_FILE
                            ", give --output FOLDER --format gguf");
    nb_job_settings settings = options->job;
    nb_trained trained;
    nb_model_config config;
    nb_model_source *source =
        nb_trained_open(&trained, &settings, options->adapter, NULL, &config, NULL, err);
    nb_merged_text text = {options->adapter, &trained.record, &settings,
                           .is_raw = trained.is_raw && !options->job.rows.chat.template_file};
    bool ok = source && check_quant(&settings, &trained.record, &config, err) &&
              merge(source, &text, options, err);
    nb_model_source_free(source);
    nb_trained_free(&trained);
    return ok;
}
