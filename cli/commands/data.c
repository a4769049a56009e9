#include <inttypes.h>

#include "cli/commands/commands.h"
#include "cli/view/data_view.h"
#include "cli/view/page.h"
#include "job/new_tokens.h"

static void print_tokens(nb_example example)
{
    fputs("\"input_ids\": [", stdout);
    for (int32_t i = 0; i < example.length; i++)
        printf("%s%d", i ? ", " : "", example.tokens[i]);
    fputs("], \"labels\": [", stdout);
    for (int32_t i = 0; i < example.length; i++)
        printf("%s%d", i ? ", " : "", example.is_target[i] ? example.tokens[i] : NB_NOT_TRAINED);
    putchar(']');
}

/* As rows that give the same examples or pairs again. */
static void print_json(const nb_dataset *dataset)
{
    int32_t group_size = nb_dataset_group_size(dataset);
    for (int64_t i = 0, count = nb_dataset_count(dataset).example_count; i < count;
         i += group_size) {
        nb_example example = nb_dataset_example(dataset, i);
        printf("{\"row\": %" PRId64 ", %s", example.row, group_size == 2 ? "\"chosen\": {" : "");
        print_tokens(example);
        if (group_size == 2) {
            fputs("}, \"rejected\": {", stdout);
            print_tokens(nb_dataset_example(dataset, i + 1));
            putchar('}');
        }
        puts("}");
    }
}

static double saved_share(const nb_dataset *dataset, const nb_model_config *config,
                          const nb_job_settings *job)
{
    nb_batcher_options packing = job->batches;
    packing.shuffle = !job->no_shuffle;
    nb_batcher *batcher =
        nb_batcher_new(dataset, &packing, nb_sharing_of(config, job->lora_dropout));
    double share = nb_batcher_saved_share(batcher);
    nb_batcher_free(batcher);
    return share;
}

/* The tokenizer and the config may be NULL. */
static bool print_data(nb_dataset *dataset, const nb_tokenizer *tokenizer,
                       const nb_model_config *config, const nb_options *options, nb_error *err)
{
    const nb_job_settings *job = &options->job;
    nb_dataset *held_out = NULL;
    if (job->eval.fraction > 0) {
        held_out = nb_dataset_hold_out(dataset, job->eval.fraction, job->batches.seed, err);
        if (!held_out)
            return false;
    }
    if (options->json)
        print_json(dataset);
    else
        nb_data_view_print(&(nb_data_view){.dataset = dataset,
                                           .held_out = held_out,
                                           .tokenizer = tokenizer,
                                           .job = job,
                                           .saved_share = saved_share(dataset, config, job),
                                           .shown_count = options->shown_count,
                                           .has_colour = nb_screen_of_stdout().has_colour});
    nb_dataset_free(held_out);
    return true;
}

bool nb_run_data(const nb_options *options, nb_error *err)
{
    nb_job_settings settings = options->job;
    const nb_job_settings *job = &settings;
    nb_model_source *source = nb_model_source_open(job->model, err);
    json_t *added = source ? nb_add_tokens(&settings, source, err) : NULL;
    if (!added) {
        nb_model_source_free(source);
        return false;
    }
    json_decref(added);
    /* The tokenizer's files are enough. A usable config adds the check of the vocabulary. */
    nb_error ignored;
    nb_model_config config;
    bool has_config = nb_model_source_config(source, &config, NULL, &ignored);
    nb_tokenizer *tokenizer;
    nb_dataset *dataset =
        nb_load_examples_and_tokenizer(&tokenizer, source, has_config ? &config : NULL, job->data,
                                       &job->rows, options->thread_count, err);
    /* Rows of ids need no tokenizer, but a person reads them better with one. */
    if (dataset && !tokenizer && !options->json && options->shown_count > 0)
        tokenizer = nb_load_tokenizer(source, &ignored);
    bool ok = dataset && nb_dataset_check_columns(dataset, NULL, job->rows.columns, err) &&
              print_data(dataset, tokenizer, has_config ? &config : NULL, options, err);
    nb_dataset_free(dataset);
    nb_tokenizer_free(tokenizer);
    nb_model_source_free(source);
    return ok;
}
