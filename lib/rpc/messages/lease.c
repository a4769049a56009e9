#include "rpc/messages/lease.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "tensor/batch_rows.h"

static_assert((int)NB_WORK_GRADIENT == NIBBLE__V1__WORK_KIND__WORK_KIND_GRADIENT &&
                  (int)NB_WORK_LOSS == NIBBLE__V1__WORK_KIND__WORK_KIND_LOSS,
              "a kind of work travels as its number");
static_assert((int)NB_DPO_SIGMOID == NIBBLE__V1__DPO_LOSS__DPO_LOSS_SIGMOID &&
                  (int)NB_DPO_IPO == NIBBLE__V1__DPO_LOSS__DPO_LOSS_IPO &&
                  (int)NB_DPO_HINGE == NIBBLE__V1__DPO_LOSS__DPO_LOSS_HINGE,
              "a loss travels as its number");

/* -- Writing -- */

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
    message.n_weights = batch->weights ? (size_t)nb_count_targets(batch) : 0;
    message.weights = batch->weights;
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

void nb_grant_message_make(nb_grant_message *message, const nb_grant *grant)
{
    nibble__v1__lease_reply__init(&message->reply);
    if (grant->micro_batch.token_count == 0)
        return;
    Nibble__V1__Step *step = &message->step;
    nibble__v1__step__init(step);
    step->number = (uint64_t)grant->step;
    step->work = (Nibble__V1__WorkKind)grant->work;
    step->adapter_hash = nb_hash_field(&grant->adapter_hash);
    if (grant->has_bf16)
        step->bf16_adapter_hash = nb_hash_field(&grant->bf16_hash);
    step->target_count = (uint64_t)grant->target_count;
    step->micro_batch_count = (uint32_t)grant->micro_batch_count;
    message->dpo = dpo_message(&grant->dpo);
    step->dpo = grant->micro_batch.reference_losses ? &message->dpo : NULL;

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

static bool weights_are_valid(const Nibble__V1__MicroBatch *message, size_t target_count)
{
    for (size_t i = 0; i < message->n_weights; i++)
        if (!isfinite(message->weights[i]))
            return false;
    return message->n_weights == 0 || message->n_weights == target_count;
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

static bool read_micro_batch(nb_grant *grant, const Nibble__V1__MicroBatch *message,
                             nb_micro_batch_limits limits, int32_t vocab_size, nb_error *err)
{
    size_t token_count = message->n_tokens;
    if (token_count < 1 || token_count > NB_MAX_MICRO_BATCH_TOKENS ||
        message->is_target.len != token_count ||
        !examples_are_valid(message, limits.example_length))
        return nb_fail(err, "the lengths in a micro-batch disagree or exceed the job's limits");
    for (size_t i = 0; i < token_count; i++)
        if (message->tokens[i] < 0 || message->tokens[i] >= vocab_size)
            return nb_fail(err, "a micro-batch has the token %d, outside the vocabulary of %d",
                           message->tokens[i], vocab_size);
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
        .reference_losses = message->n_reference_losses > 0 ? message->reference_losses : NULL,
        .shared_counts = message->n_shared_counts > 0 ? message->shared_counts : NULL,
    };
    nb_batch_rows rows;
    if (!nb_batch_rows_make(&rows, &received, limits, err))
        return false;
    size_t target_count = (size_t)rows.target_count;
    grant->prediction_count = rows.prediction_count;
    nb_batch_rows_free(&rows);
    if (!weights_are_valid(message, target_count))
        return nb_fail(err,
                       "the weights of a micro-batch are not one finite number for each target");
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

bool nb_grant_from_message(nb_grant *grant, const Nibble__V1__LeaseReply *reply,
                           nb_micro_batch_limits limits, int32_t vocab_size, nb_error *err)
{
    const Nibble__V1__Step *step = reply->step;
    if (!step || step->number > INT32_MAX || (uint32_t)step->work >= NB_WORK_KIND_COUNT ||
        step->target_count < 1 || step->target_count > INT64_MAX ||
        step->micro_batch_count > INT32_MAX || reply->micro_batch->index >= step->micro_batch_count)
        return nb_fail_as_malformed_lease(err);
    *grant = (nb_grant){
        .lease = reply->lease_id,
        .index = reply->micro_batch->index,
        .step = (int32_t)step->number,
        .work = (nb_work_kind)step->work,
        .target_count = (int64_t)step->target_count,
        .micro_batch_count = (int32_t)step->micro_batch_count,
    };
    grant->has_bf16 = nb_hash_from_field(&grant->bf16_hash, step->bf16_adapter_hash);
    if (!nb_hash_from_field(&grant->adapter_hash, step->adapter_hash) ||
        (step->dpo != NULL) != (reply->micro_batch->n_reference_losses > 0) ||
        (step->dpo && !read_dpo(&grant->dpo, step->dpo)))
        return nb_fail_as_malformed_lease(err);
    return read_micro_batch(grant, reply->micro_batch, limits, vocab_size, err);
}
