#include "rpc/messages/lease.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "tensor/batch_rows.h"

static_assert((int)NB_WORK_GRADIENT == NIBBLE__V1__WORK_KIND__WORK_KIND_GRADIENT &&
                  (int)NB_WORK_LOSS == NIBBLE__V1__WORK_KIND__WORK_KIND_LOSS &&
                  (int)NB_WORK_SAMPLE == NIBBLE__V1__WORK_KIND__WORK_KIND_SAMPLE,
              "a kind of work travels as its number");
static_assert((int)NB_DPO_SIGMOID == NIBBLE__V1__DPO_LOSS__DPO_LOSS_SIGMOID &&
                  (int)NB_DPO_IPO == NIBBLE__V1__DPO_LOSS__DPO_LOSS_IPO &&
                  (int)NB_DPO_HINGE == NIBBLE__V1__DPO_LOSS__DPO_LOSS_HINGE,
              "a loss travels as its number");

static_assert((int)NB_POLICY_PPO == NIBBLE__V1__POLICY_LOSS_KIND__POLICY_LOSS_KIND_PPO &&
                  (int)NB_POLICY_CISPO == NIBBLE__V1__POLICY_LOSS_KIND__POLICY_LOSS_KIND_CISPO,
              "a loss travels as its number");

nb_sampling_limits nb_sampling_limits_of(const nb_call_terms *terms)
{
    return nb_sampling_limits_for(terms->max_examples, terms->max_prompt_tokens,
                                  terms->sampling.max_new_tokens);
}

nb_results nb_results_of(const nb_micro_batch *batch)
{
    if (batch->draws)
        return (nb_results){batch->draws, (size_t)batch->example_count *
                                              (size_t)batch->draws_per_example * sizeof(nb_draw)};
    return (nb_results){batch->losses,
                        batch->losses ? (size_t)nb_count_targets(batch) * sizeof(float) : 0};
}

int32_t nb_work_token_count(const nb_micro_batch *batch)
{
    return batch->draws ? batch->token_count + batch->example_count * batch->draws_per_example
                        : nb_count_rows(batch);
}

/* -- Writing -- */

Nibble__V1__NextTurn nb_next_turn_message(uint64_t job, const nb_adapter_offer *adapter)
{
    Nibble__V1__NextTurn message = NIBBLE__V1__NEXT_TURN__INIT;
    message.job_id = job;
    message.adapter_hash = nb_hash_field(&adapter->hash);
    if (adapter->has_bf16)
        message.bf16_adapter_hash = nb_hash_field(&adapter->bf16_hash);
    return message;
}

static Nibble__V1__MicroBatch micro_batch_message(const nb_micro_batch *batch, uint32_t index)
{
    Nibble__V1__MicroBatch message = NIBBLE__V1__MICRO_BATCH__INIT;
    message.index = index;
    message.n_tokens = message.is_target.len = (size_t)batch->token_count;
    message.tokens = batch->tokens;
    message.is_target.data = batch->is_target;
    message.n_example_lengths = message.n_example_ids = (size_t)batch->example_count;
    message.example_lengths = batch->example_lengths;
    message.example_ids = batch->example_ids;
    size_t target_count = (size_t)nb_count_targets(batch);
    message.n_weights = batch->weights ? target_count : 0;
    message.weights = batch->weights;
    message.n_labels = batch->labels ? target_count : 0;
    message.labels = batch->labels;
    message.n_sampler_logprobs = batch->sampler_logprobs ? target_count : 0;
    message.sampler_logprobs = batch->sampler_logprobs;
    message.wants_losses = batch->losses != NULL;
    message.n_reference_losses = batch->reference_losses ? (size_t)batch->example_count : 0;
    message.reference_losses = batch->reference_losses;
    message.n_shared_counts = batch->shared_counts ? (size_t)batch->example_count : 0;
    message.shared_counts = batch->shared_counts;
    return message;
}

static Nibble__V1__Dpo dpo_message(const nb_dpo_step *dpo)
{
    Nibble__V1__Dpo message = NIBBLE__V1__DPO__INIT;
    message.loss = (Nibble__V1__DpoLoss)dpo->settings.loss;
    message.beta = dpo->settings.beta;
    message.sft_weight = dpo->settings.sft_weight;
    message.pair_count = (uint64_t)dpo->pair_count;
    message.chosen_target_count = (uint64_t)dpo->chosen_target_count;
    return message;
}

static void add_terms(nb_grant_message *message, const nb_grant *grant)
{
    const nb_call_terms *terms = &grant->terms;
    Nibble__V1__Step *step = &message->step;
    step->is_summed = terms->is_summed;
    if (grant->micro_batch.sampler_logprobs) {
        nibble__v1__policy_loss__init(step->policy_loss = &message->policy);
        message->policy.kind = (Nibble__V1__PolicyLossKind)terms->policy.kind;
        message->policy.clip_low = terms->policy.clip_low;
        message->policy.clip_high = terms->policy.clip_high;
    }
    if (grant->work != NB_WORK_SAMPLE)
        return;
    nibble__v1__sampling__init(step->sampling = &message->sampling);
    message->sampling.max_new_tokens = (uint32_t)terms->sampling.max_new_tokens;
    message->sampling.temperature = terms->sampling.temperature;
    message->sampling.top_k = (uint32_t)terms->sampling.top_k;
    message->sampling.top_p = terms->sampling.top_p;
    message->sampling.n_end_tokens = (size_t)terms->sampling.end_token_count;
    message->sampling.end_tokens = (int32_t *)terms->sampling.end_tokens;
    step->max_examples = (uint32_t)terms->max_examples;
    step->max_prompt_tokens = (uint32_t)terms->max_prompt_tokens;
}

void nb_grant_message_make(nb_grant_message *message, const nb_grant *grant)
{
    nibble__v1__lease_reply__init(&message->reply);
    if (grant->micro_batch.token_count == 0)
        return;
    Nibble__V1__Step *step = &message->step;
    nibble__v1__step__init(step);
    step->job_id = grant->job;
    step->number = (uint64_t)grant->step;
    step->work = (Nibble__V1__WorkKind)grant->work;
    step->adapter_hash = nb_hash_field(&grant->adapter.hash);
    if (grant->adapter.has_bf16)
        step->bf16_adapter_hash = nb_hash_field(&grant->adapter.bf16_hash);
    step->target_count = (uint64_t)grant->target_count;
    step->micro_batch_count = (uint32_t)grant->micro_batch_count;
    message->dpo = dpo_message(&grant->dpo);
    step->dpo = grant->micro_batch.reference_losses ? &message->dpo : NULL;
    add_terms(message, grant);

    message->micro_batch = micro_batch_message(&grant->micro_batch, grant->index);
    message->reply.micro_batch = &message->micro_batch;
    message->reply.lease_id = grant->lease;
    message->reply.step = step;
}

/* -- Reading -- */

static bool examples_are_valid(const Nibble__V1__MicroBatch *message, int32_t max_length)
{
    size_t start = 0;
    for (size_t i = 0; i < message->n_example_lengths; i++) {
        int32_t length = message->example_lengths[i];
        if (length < 1 || length > max_length || start >= message->n_tokens ||
            message->is_target.data[start])
            return false;
        start += (size_t)length;
    }
    return start == message->n_tokens && message->n_example_ids == message->n_example_lengths &&
           (message->n_shared_counts == 0 || message->n_shared_counts == message->n_example_ids);
}

static bool are_finite(const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return false;
    return true;
}

/* Each list is empty, or has a value for each target. */
static bool targets_are_valid(const Nibble__V1__MicroBatch *message)
{
    size_t count = 0;
    for (size_t i = 0; i < message->n_tokens; i++)
        count += message->is_target.data[i] != 0;
    const size_t sizes[] = {message->n_weights, message->n_labels, message->n_sampler_logprobs};
    for (size_t i = 0; i < NB_COUNT(sizes); i++)
        if (sizes[i] != 0 && sizes[i] != count)
            return false;
    return are_finite(message->weights, message->n_weights) &&
           are_finite(message->sampler_logprobs, message->n_sampler_logprobs) &&
           message->n_sampler_logprobs <= message->n_weights;
}

static bool check_vocabulary(const int32_t *tokens, size_t count, int32_t vocab_size, nb_error *err)
{
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocab_size)
            return nb_fail(err, "a micro-batch has the token %d, outside the vocabulary of %d",
                           tokens[i], vocab_size);
    return true;
}

/* For valid examples. */
static bool pairs_are_valid(const Nibble__V1__MicroBatch *message)
{
    if (message->n_reference_losses != message->n_example_lengths ||
        message->n_reference_losses % 2 != 0 || message->n_weights > 0)
        return false;
    const uint8_t *is_target = message->is_target.data;
    for (size_t i = 0; i < message->n_reference_losses; i++) {
        size_t length = (size_t)message->example_lengths[i];
        if (!isfinite(message->reference_losses[i]) || !memchr(is_target, 1, length))
            return false;
        is_target += length;
    }
    return true;
}

static bool take_prompts(nb_grant *grant, const nb_micro_batch *received, int32_t vocab_size,
                         nb_error *err)
{
    const nb_sampling *sampling = &grant->terms.sampling;
    if (!nb_check_sampling(sampling, vocab_size, err) ||
        !nb_check_prompts(received, sampling, nb_sampling_limits_of(&grant->terms), vocab_size,
                          err))
        return false;
    grant->micro_batch = nb_micro_batch_copy(received);
    nb_ask_for_draws(&grant->micro_batch, sampling->max_new_tokens);
    return true;
}

static bool read_micro_batch(nb_grant *grant, const Nibble__V1__MicroBatch *message,
                             nb_micro_batch_limits limits, int32_t vocab_size, nb_error *err)
{
    size_t token_count = message->n_tokens;
    if (token_count < 1 || token_count > NB_MAX_MICRO_BATCH_TOKENS ||
        message->is_target.len != token_count ||
        !examples_are_valid(message, limits.example_length))
        return nb_fail(err, "the lengths in a micro-batch disagree or exceed the job's limits");
    if (!check_vocabulary(message->tokens, token_count, vocab_size, err) ||
        !check_vocabulary(message->labels, message->n_labels, vocab_size, err))
        return false;
    if (!targets_are_valid(message))
        return nb_fail(err,
                       "the weights of a micro-batch are not one finite number for each target");
    if (message->n_reference_losses > 0 && !pairs_are_valid(message))
        return nb_fail(err, "a micro-batch's examples are not unweighted pairs, each with a target "
                            "and a finite reference loss");

    const nb_micro_batch received = {
        .token_count = (int32_t)token_count,
        .example_count = (int32_t)message->n_example_lengths,
        .tokens = message->tokens,
        .is_target = message->is_target.data,
        .example_lengths = message->example_lengths,
        .example_ids = message->example_ids,
        .weights = message->n_weights > 0 ? message->weights : NULL,
        .labels = message->n_labels > 0 ? message->labels : NULL,
        .sampler_logprobs = message->n_sampler_logprobs > 0 ? message->sampler_logprobs : NULL,
        .reference_losses = message->n_reference_losses > 0 ? message->reference_losses : NULL,
        .shared_counts = message->n_shared_counts > 0 ? message->shared_counts : NULL,
    };
    if (grant->work == NB_WORK_SAMPLE)
        return take_prompts(grant, &received, vocab_size, err);
    nb_batch_rows rows;
    if (!nb_batch_rows_make(&rows, &received, limits, err))
        return false;
    size_t target_count = (size_t)rows.target_count;
    grant->prediction_count = rows.prediction_count;
    nb_batch_rows_free(&rows);
    grant->micro_batch = nb_micro_batch_copy(&received);
    if (message->wants_losses)
        grant->micro_batch.losses = nb_alloc(target_count, sizeof(float));
    return true;
}

bool nb_fail_as_malformed_lease(nb_error *err)
{
    return nb_fail(err, "the server sent a malformed lease; run one version of nibble everywhere");
}

static bool read_dpo(nb_dpo_step *dpo, const Nibble__V1__Dpo *message)
{
    *dpo = (nb_dpo_step){
        .settings = {(nb_dpo_loss)message->loss, message->beta, message->sft_weight},
        .pair_count = (int64_t)message->pair_count,
        .chosen_target_count = (int64_t)message->chosen_target_count,
    };
    return (uint32_t)message->loss < NB_DPO_LOSS_COUNT && isfinite(message->beta) &&
           message->beta > 0 && isfinite(message->sft_weight) && dpo->pair_count > 0 &&
           dpo->chosen_target_count > 0;
}

bool nb_policy_loss_from_message(nb_policy_loss *policy, const Nibble__V1__PolicyLoss *message)
{
    *policy =
        (nb_policy_loss){(nb_policy_kind)message->kind, message->clip_low, message->clip_high};
    return (uint32_t)message->kind < NB_POLICY_KIND_COUNT && message->clip_low >= 0 &&
           message->clip_low <= message->clip_high;
}

bool nb_sampling_from_message(nb_sampling *sampling, const Nibble__V1__Sampling *message)
{
    if (message->max_new_tokens < 1 || message->max_new_tokens > NB_MAX_MICRO_BATCH_TOKENS ||
        !(message->temperature >= 0 && isfinite(message->temperature)) ||
        !(message->top_p > 0 && message->top_p <= 1) || message->top_k > INT32_MAX ||
        message->n_end_tokens > NB_MAX_END_TOKENS_OF_SAMPLING)
        return false;
    *sampling = (nb_sampling){.max_new_tokens = (int32_t)message->max_new_tokens,
                              .temperature = message->temperature,
                              .top_k = (int32_t)message->top_k,
                              .top_p = message->top_p};
    for (size_t i = 0; i < message->n_end_tokens; i++)
        sampling->end_tokens[sampling->end_token_count++] = message->end_tokens[i];
    return true;
}

static bool read_terms(nb_call_terms *terms, const Nibble__V1__LeaseReply *reply,
                       nb_micro_batch_limits limits)
{
    const Nibble__V1__Step *step = reply->step;
    terms->is_summed = step->is_summed;
    if ((step->policy_loss != NULL) != (reply->micro_batch->n_sampler_logprobs > 0) ||
        (step->policy_loss && !nb_policy_loss_from_message(&terms->policy, step->policy_loss)))
        return false;
    if ((nb_work_kind)step->work != NB_WORK_SAMPLE)
        return true;
    terms->max_examples = (int32_t)step->max_examples;
    terms->max_prompt_tokens = (int32_t)step->max_prompt_tokens;
    return step->sampling && nb_sampling_from_message(&terms->sampling, step->sampling) &&
           step->max_examples <= NB_MAX_SAMPLED_TOGETHER &&
           (int64_t)step->max_prompt_tokens + step->sampling->max_new_tokens <=
               limits.example_length;
}

bool nb_adapter_offer_from_fields(nb_adapter_offer *adapter, ProtobufCBinaryData hash,
                                  ProtobufCBinaryData bf16_hash)
{
    adapter->has_bf16 = nb_hash_from_field(&adapter->bf16_hash, bf16_hash);
    return nb_hash_from_field(&adapter->hash, hash);
}

bool nb_grant_from_message(nb_grant *grant, const Nibble__V1__LeaseReply *reply,
                           nb_micro_batch_limits limits, int32_t vocab_size, nb_error *err)
{
    const Nibble__V1__Step *step = reply->step;
    if (!step || step->number > INT32_MAX || (uint32_t)step->work >= NB_WORK_KIND_COUNT ||
        step->target_count < 1 || step->target_count > INT64_MAX ||
        step->micro_batch_count > INT32_MAX || reply->micro_batch->index >= step->micro_batch_count)
        return nb_fail_as_malformed_lease(err);
    *grant = (nb_grant){
        .job = step->job_id,
        .lease = reply->lease_id,
        .index = reply->micro_batch->index,
        .step = (int32_t)step->number,
        .work = (nb_work_kind)step->work,
        .target_count = (int64_t)step->target_count,
        .micro_batch_count = (int32_t)step->micro_batch_count,
    };
    if (!nb_adapter_offer_from_fields(&grant->adapter, step->adapter_hash,
                                      step->bf16_adapter_hash) ||
        !read_terms(&grant->terms, reply, limits) ||
        (step->dpo != NULL) != (reply->micro_batch->n_reference_losses > 0) ||
        (step->dpo && !read_dpo(&grant->dpo, step->dpo)))
        return nb_fail_as_malformed_lease(err);
    return read_micro_batch(grant, reply->micro_batch, limits, vocab_size, err);
}
