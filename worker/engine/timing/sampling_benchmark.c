#include "engine/timing/sampling_benchmark.h"

#include <math.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"

static const nb_micro_batch *give_once(void *context, int32_t *index)
{
    const nb_micro_batch **waiting = context, *batch = *waiting;
    *waiting = NULL;
    *index = 0;
    return batch;
}

static bool run(nb_node *node, const nb_step *step, const nb_micro_batch *batch, nb_error *err)
{
    nb_run_result result;
    return nb_node_run(node, &result, step, give_once, (void *)&batch, err) &&
           (!result.fault || nb_fail(err, "%s", result.fault));
}

static bool bind(nb_node *node, const nb_workload *workload, const float *values, nb_error *err)
{
    bool lacks_room;
    return nb_node_bind(node, workload, &lacks_room, err) && nb_node_set_adapter(node, values, err);
}

static nb_micro_batch made_up_prompts(nb_sampling_trial trial, int32_t vocab_size)
{
    nb_micro_batch batch =
        nb_micro_batch_new(trial.text_count * trial.prompt_length, trial.text_count);
    nb_random random = nb_random_start(0, NB_RANDOM_SYNTHETIC, 0);
    for (int32_t i = 0; i < batch.token_count; i++)
        batch.tokens[i] = (int32_t)nb_random_below(&random, (uint64_t)vocab_size);
    for (int32_t i = 0; i < batch.example_count; i++) {
        batch.example_lengths[i] = trial.prompt_length;
        batch.example_ids[i] = i;
    }
    nb_ask_for_draws(&batch, trial.new_token_count);
    return batch;
}

static bool note_first_draws(void *seconds, const nb_micro_batch *batch, int32_t example,
                             int32_t count)
{
    (void)batch, (void)example;
    if (count == 1)
        *(double *)seconds = nb_now_seconds();
    return true;
}

/* The first of two runs warms up. */
static bool time_sampling(nb_sampling_measure *measure, nb_node *node,
                          const nb_micro_batch *prompts, nb_error *err)
{
    double first_seconds = 0;
    const nb_step step = {.work = NB_WORK_SAMPLE,
                          .sampling = {prompts->draws_per_example, .temperature = 1, .top_p = 1},
                          .decoding = {.on_draw = note_first_draws, .context = &first_seconds}};
    if (!run(node, &step, prompts, err))
        return false;
    const double start_seconds = nb_now_seconds();
    bool ok = run(node, &step, prompts, err);
    measure->first_token_seconds = first_seconds - start_seconds;
    measure->tokens_per_second = prompts->example_count * (prompts->draws_per_example - 1.0) /
                                 (nb_now_seconds() - first_seconds);
    return ok;
}

static bool measure_distance(nb_sampling_measure *measure, nb_node *node,
                             const nb_micro_batch *prompts, nb_error *err)
{
    const int32_t prompt_length = prompts->example_lengths[0], count = prompts->draws_per_example;
    const nb_step step = {.work = NB_WORK_LOSS, .target_count = count, .micro_batch_count = 1};
    nb_micro_batch text = nb_micro_batch_new(prompt_length + count, 1);
    text.example_lengths[0] = text.token_count;
    text.losses = nb_alloc((size_t)count, sizeof *text.losses);
    memset(text.is_target + prompt_length, 1, (size_t)count);
    bool ok = true;
    for (int64_t i = 0; ok && i < prompts->example_count; i++) {
        const nb_draw *draws = prompts->draws + i * count;
        memcpy(text.tokens, prompts->tokens + i * prompt_length,
               (size_t)prompt_length * sizeof *text.tokens);
        for (int32_t n = 0; n < count; n++)
            text.tokens[prompt_length + n] = draws[n].token;
        ok = run(node, &step, &text, err);
        for (int32_t n = 0; n < count; n++) {
            double distance = fabs((double)draws[n].logprob + text.losses[n]);
            measure->mean_distance += distance / count / prompts->example_count;
            measure->largest_distance = fmax(measure->largest_distance, distance);
        }
    }
    nb_micro_batch_free(&text);
    return ok;
}

bool nb_measure_sampling(nb_sampling_measure *measure, nb_node *node, nb_workload workload,
                         const float *values, nb_sampling_trial trial, nb_error *err)
{
    const int32_t length = trial.prompt_length + trial.new_token_count;
    nb_workload for_loss = workload;
    for_loss.purpose = NB_EVALUATE;
    for_loss.limits = (nb_micro_batch_limits){length, length, 0};
    nb_workload_for_sampling(&workload, (nb_sampling_limits){trial.text_count, length});

    *measure = (nb_sampling_measure){0};
    nb_micro_batch prompts = made_up_prompts(trial, workload.config.vocab_size);
    bool ok = bind(node, &workload, values, err) && time_sampling(measure, node, &prompts, err) &&
              bind(node, &for_loss, values, err) && measure_distance(measure, node, &prompts, err);
    nb_micro_batch_free(&prompts);
    return ok;
}
