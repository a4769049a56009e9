/* An input is a LeaseReply, as a worker receives it. What it accepts, kernels use as indices. */
#include <stdlib.h>

#include "base/memory.h"
#include "rpc/messages/lease.h"
#include "rpc/messages/message.h"
#include "support/fuzz.h"
#include "tensor/batch_rows.h"

enum { VOCAB_SIZE = 100 };

static const nb_micro_batch_limits limits = {90, 60, 3};

/* Every target is predicted by a row whose path spells the target's example up to there. */
static void check_paths(const nb_micro_batch *batch, const nb_batch_rows *rows)
{
    for (int32_t i = 0, start = 0, target = 0; i < batch->example_count;
         start += batch->example_lengths[i++]) {
        for (int32_t position = 1; position < batch->example_lengths[i]; position++) {
            if (!batch->is_target[start + position])
                continue;
            int32_t label = batch->labels ? batch->labels[target] : batch->tokens[start + position];
            int32_t prediction = rows->predictions[target++], index = 0;
            int32_t row = rows->predicting_rows[prediction];
            while (index + 1 < rows->forest.limbs.rows &&
                   nb_limb_at(&rows->forest, index + 1).first_row <= row)
                index++;
            const nb_limb limb = nb_limb_at(&rows->forest, index);
            NB_ASSERT(rows->labels[prediction] == label && label >= 0 && label < VOCAB_SIZE);
            NB_ASSERT(nb_row_at(&rows->forest, limb, position - 1) == row);
            for (int32_t k = 0; k < position; k++) {
                int32_t earlier = nb_row_at(&rows->forest, limb, k);
                NB_ASSERT(rows->positions[earlier] == k);
                NB_ASSERT(rows->tokens[earlier] == batch->tokens[start + k]);
            }
        }
    }
}

static void check_rows(const nb_micro_batch *batch)
{
    nb_batch_rows rows;
    bool has_rows = nb_batch_rows_make(&rows, batch, limits, &(nb_error){0});
    NB_ASSERT(has_rows && rows.forest.fork_count <= limits.fork_count);
    NB_ASSERT(NB_MAX(rows.row_count, rows.prediction_count) <= limits.token_count);
    check_paths(batch, &rows);
    nb_batch_rows_free(&rows);
}

/* The caches are planned from the terms, and the draws are written without a check. */
static void check_prompts(const nb_grant *grant)
{
    const nb_micro_batch *batch = &grant->micro_batch;
    const nb_call_terms *terms = &grant->terms;
    NB_ASSERT(batch->draws && batch->draws_per_example == terms->sampling.max_new_tokens);
    NB_ASSERT(terms->max_examples >= 1 && terms->max_examples <= NB_MAX_SAMPLED_TOGETHER);
    for (int32_t i = 0; i < batch->example_count; i++)
        NB_ASSERT(batch->example_lengths[i] + batch->draws_per_example <= limits.example_length);
    for (int32_t i = 0; i < batch->token_count; i++)
        NB_ASSERT(batch->tokens[i] >= 0 && batch->tokens[i] < VOCAB_SIZE);
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    Nibble__V1__LeaseReply *reply =
        nb_message_parse(&nibble__v1__lease_reply__descriptor, input.data, input.size);
    nb_grant grant;
    bool ok = reply && reply->micro_batch
                  ? nb_grant_from_message(&grant, reply, limits, VOCAB_SIZE, err)
                  : nb_fail(err, "the input grants nothing");
    nb_message_free(reply);
    if (!ok)
        return false;
    if (grant.work == NB_WORK_SAMPLE)
        check_prompts(&grant);
    else
        check_rows(&grant.micro_batch);
    nb_micro_batch_free(&grant.micro_batch);
    return true;
}

static void seed_grant(const nb_grant *grant)
{
    nb_grant_message message;
    nb_grant_message_make(&message, grant);
    uint8_t *bytes = nb_alloc(protobuf_c_message_get_packed_size(&message.reply.base), 1);
    nb_fuzz_seed(bytes, protobuf_c_message_pack(&message.reply.base, bytes));
    free(bytes);
}

/* Four examples, whose tokens are equal but for the last few. So most changes of what they share
 * are still true, and reach the checks of the forks. */
static void seed(int32_t length, int32_t shared_counts[4], bool has_pairs)
{
    nb_grant grant = {.micro_batch = nb_micro_batch_new(4 * length, 4),
                      .target_count = 1,
                      .micro_batch_count = 1,
                      .dpo = {{NB_DPO_SIGMOID, 0.1, 0}, .pair_count = 2, .chosen_target_count = 1}};
    nb_micro_batch *batch = &grant.micro_batch;
    for (int32_t i = 0; i < batch->token_count; i++) {
        batch->tokens[i] = i % length < length - 3 ? 1 : i / length;
        batch->is_target[i] = i % length > length / 2;
        batch->example_lengths[i / length] = length;
    }
    batch->shared_counts = shared_counts;
    batch->reference_losses = has_pairs ? nb_alloc(4, sizeof(float)) : NULL;
    seed_grant(&grant);
    batch->shared_counts = NULL;
    nb_micro_batch_free(batch);
}

/* Two examples of a client's call, with all that one may add. */
static void seed_call(nb_work_kind work)
{
    bool samples = work == NB_WORK_SAMPLE;
    float numbers[] = {-1, -2};
    seed_grant(&(nb_grant){
        .job = 1,
        .work = work,
        .target_count = 1,
        .micro_batch_count = 1,
        .adapter.has_bf16 = true,
        .micro_batch = {.token_count = 4,
                        .example_count = 2,
                        .tokens = (int32_t[]){1, 2, 1, 3},
                        .is_target = (uint8_t[]){0, !samples, 0, !samples},
                        .example_lengths = (int32_t[]){2, 2},
                        .example_ids = (int64_t[]){0, 1},
                        .weights = samples ? NULL : numbers,
                        .labels = samples ? NULL : (int32_t[]){7, 8},
                        .sampler_logprobs = samples ? NULL : numbers,
                        .losses = samples ? NULL : numbers},
        .terms = {.is_summed = true,
                  .policy = {NB_POLICY_PPO, 0.5F, 2},
                  .sampling = {.max_new_tokens = 9,
                               .temperature = 1,
                               .top_k = 3,
                               .top_p = 1,
                               .end_token_count = 1},
                  .max_examples = 2,
                  .max_prompt_tokens = 2},
    });
}

void nb_fuzz_set_up(void)
{
    seed_call(NB_WORK_GRADIENT);
    seed_call(NB_WORK_SAMPLE);
    seed(5, NULL, false);
    seed(20, (int32_t[]){0, 16, 0, 17}, true);
    seed(40, (int32_t[]){0, 36, 17, 33}, false);
}
