#include "server/api/loss_batch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "rpc/messages/lease.h"

/* -- Checking -- */

static bool check_vocabulary(const int32_t *tokens, size_t count, const char *name,
                             const char *remedy, const nb_job *job, nb_error *err)
{
    int32_t vocab_size = nb_lora_vocab_size(&job->adapter->lora, &job->config);
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocab_size)
            return nb_fail(err, "%s[%zu] is %d, outside the vocabulary of %d; %s", name, i,
                           tokens[i], vocab_size, remedy);
    return true;
}

bool nb_check_datum_tokens(const Nibble__V1__Datum *datum, const nb_job *job, nb_error *err)
{
    int32_t longest = job->settings.rows.max_length;
    if (datum->n_tokens == 0)
        return nb_fail(err, "it has no tokens; give at least one");
    if (datum->n_tokens > (size_t)longest)
        return nb_fail(err,
                       "it has %zu tokens, where there is room for %d; cut it, or make a learner "
                       "with a greater max_length",
                       datum->n_tokens, longest);
    return check_vocabulary(datum->tokens, datum->n_tokens, "tokens",
                            "use the learner's own tokenizer", job, err);
}

static bool check_numbers(const float *values, size_t count, const char *name, size_t token_count,
                          nb_error *err)
{
    if (count != token_count)
        return nb_fail(err, "it has %zu tokens and %zu %s; give one for each token", token_count,
                       count, name);
    for (size_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return nb_fail(err, "%s[%zu] is not finite", name, i);
    return true;
}

static bool check_datum(const Nibble__V1__Datum *d, bool has_policy, const nb_job *job,
                        nb_error *err)
{
    if (!nb_check_datum_tokens(d, job, err))
        return false;
    if (d->n_target_tokens != d->n_tokens)
        return nb_fail(err, "it has %zu tokens and %zu target_tokens; give one for each token",
                       d->n_tokens, d->n_target_tokens);
    if (!has_policy && d->n_logprobs > 0)
        return nb_fail(err, "cross-entropy has no use for its logprobs; leave them out, or choose "
                            "another loss");
    return check_vocabulary(d->target_tokens, d->n_tokens, "target_tokens",
                            "to leave a target out, give it any token and the weight 0", job,
                            err) &&
           check_numbers(d->weights, d->n_weights, has_policy ? "advantages" : "weights",
                         d->n_tokens, err) &&
           (!has_policy || check_numbers(d->logprobs, d->n_logprobs, "logprobs", d->n_tokens, err));
}

static bool check_custom(const Nibble__V1__Loss *loss, const nb_job *job, nb_error *err)
{
    if (loss->policy)
        return nb_fail(err, "give a policy loss or a custom one, not both");
    if (!isfinite(loss->custom->value))
        return nb_fail(err, "the custom loss is not finite; check its function");
    return job->adapter->lora.dropout == 0 ||
           nb_fail(err, "a custom loss is differentiated without dropout, so with dropout its "
                        "gradient would be wrong; make a learner with a lora_dropout of 0");
}

/* -- Packing -- */

static bool has_own_labels(const Nibble__V1__Datum *d)
{
    return memcmp(d->tokens + 1, d->target_tokens, (d->n_tokens - 1) * sizeof *d->tokens) != 0;
}

/* An example is a datum's tokens and its last target. One whose other targets are not its next
 * tokens shares no rows, as each shared row would then make several predictions. */
static nb_batch pack(const nb_learn_call *call, const nb_job *job)
{
    size_t count = (size_t)call->datum_count;
    nb_example *examples = nb_alloc(count, sizeof *examples);
    bool *is_alone = nb_alloc(count, sizeof *is_alone);
    int32_t *tokens = nb_alloc((size_t)call->token_count + count, sizeof *tokens), *next = tokens;
    uint8_t *is_target = nb_alloc((size_t)job->limits.example_length, 1);
    memset(is_target + 1, 1, (size_t)job->limits.example_length - 1);
    for (size_t i = 0; i < count; i++) {
        const Nibble__V1__Datum *d = call->data[i];
        memcpy(next, d->tokens, d->n_tokens * sizeof *next);
        next[d->n_tokens] = d->target_tokens[d->n_tokens - 1];
        examples[i] = (nb_example){.length = (int32_t)d->n_tokens + 1,
                                   .target_count = (int32_t)d->n_tokens,
                                   .tokens = next,
                                   .is_target = is_target};
        is_alone[i] = has_own_labels(d);
        next += examples[i].length;
    }
    nb_batch batch = nb_batch_of_examples(examples, is_alone, call->datum_count,
                                          job->settings.batches.micro_batch_tokens,
                                          nb_sharing_of(&job->config, job->adapter->lora.dropout));
    free(is_target);
    free(tokens);
    free(is_alone);
    free(examples);
    return batch;
}

static void attach_targets(nb_micro_batch *batch, const nb_loss_batch *made, bool has_gradient)
{
    Nibble__V1__Datum *const *data = made->call->data;
    size_t count = (size_t)nb_count_targets(batch);
    bool needs_labels = false;
    for (int32_t i = 0; i < batch->example_count; i++)
        needs_labels |= has_own_labels(data[batch->example_ids[i]]);
    batch->losses = nb_alloc(count, sizeof(float));
    batch->labels = needs_labels ? nb_alloc(count, sizeof(int32_t)) : NULL;
    batch->weights = has_gradient ? nb_alloc(count, sizeof(float)) : NULL;
    batch->sampler_logprobs =
        has_gradient && made->has_policy ? nb_alloc(count, sizeof(float)) : NULL;
    for (size_t i = 0, at = 0; at < count; i++) {
        const Nibble__V1__Datum *d = data[batch->example_ids[i]];
        if (batch->labels)
            memcpy(batch->labels + at, d->target_tokens, d->n_tokens * sizeof(int32_t));
        if (batch->weights)
            memcpy(batch->weights + at, d->weights, d->n_tokens * sizeof(float));
        if (batch->sampler_logprobs)
            memcpy(batch->sampler_logprobs + at, d->logprobs, d->n_tokens * sizeof(float));
        at += d->n_tokens;
    }
}

bool nb_loss_batch_make(nb_loss_batch *made, const nb_learn_call *call,
                        const Nibble__V1__Loss *loss, bool has_gradient, const nb_job *job,
                        nb_error *err)
{
    *made = (nb_loss_batch){
        .call = call, .has_policy = loss && loss->policy, .custom = loss ? loss->custom : NULL};
    if (made->custom && !check_custom(loss, job, err))
        return false;
    if (made->has_policy && !nb_policy_loss_from_message(&made->policy, loss->policy))
        return nb_fail(err,
                       "the loss is unknown, or its clipping thresholds are not 0 <= low <= high");
    if (call->datum_count == 0)
        return nb_fail(err, "the call has no data; give at least one datum");
    for (int32_t i = 0; i < call->datum_count; i++)
        if (!check_datum(call->data[i], made->has_policy, job, err))
            return nb_fail_at(err, "datum %d", i);
    made->batch = pack(call, job);
    for (int32_t i = 0; i < made->batch.micro_batch_count; i++)
        attach_targets(&made->batch.micro_batches[i], made, has_gradient);
    return true;
}

/* -- Answering -- */

/* Each datum's, within the micro-batches. The caller frees the list. */
static const float **find_losses(const nb_loss_batch *computed)
{
    const float **losses = nb_alloc((size_t)computed->call->datum_count, sizeof *losses);
    for (int32_t m = 0; m < computed->batch.micro_batch_count; m++) {
        const nb_micro_batch *batch = &computed->batch.micro_batches[m];
        for (int32_t i = 0, at = 0; i < batch->example_count; at += batch->example_lengths[i++] - 1)
            losses[batch->example_ids[i]] = batch->losses + at;
    }
    return losses;
}

nb_loss_total nb_loss_batch_answer(const nb_loss_batch *computed, nb_buffer *answer)
{
    const float **losses = find_losses(computed);
    nb_loss_total total = {0};
    for (int32_t i = 0; i < computed->call->datum_count; i++) {
        const Nibble__V1__Datum *d = computed->call->data[i];
        Nibble__V1__Sequence sequence = NIBBLE__V1__SEQUENCE__INIT;
        sequence.n_logprobs = d->n_tokens;
        sequence.logprobs = nb_alloc(d->n_tokens, sizeof(float));
        for (size_t t = 0; t < d->n_tokens; t++) {
            float p = sequence.logprobs[t] = -losses[i][t];
            total.sum +=
                computed->has_policy
                    ? nb_policy_term_of(&computed->policy, p, d->logprobs[t], d->weights[t]).loss
                    : -(double)p * d->weights[t];
            total.term_count += d->weights[t] != 0;
        }
        nb_answer_add_sequence(answer, &sequence);
        free(sequence.logprobs);
    }
    free(losses);
    return computed->custom ? (nb_loss_total){computed->custom->value, 1} : total;
}
