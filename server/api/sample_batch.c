#include "server/api/sample_batch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "server/api/loss_batch.h"

/* A token's keys and values take far less memory than its activations do in training, so a
 * micro-batch may hold this many times the job's tokens. */
enum { CACHE_FACTOR = 8 };

static bool ends_sample(const nb_sampling *sampling, int32_t token)
{
    return nb_count_token(sampling->end_tokens, (size_t)sampling->end_token_count, token) > 0;
}

static bool read_sampling(nb_sampling *sampling, const Nibble__V1__Sample *sample,
                          const nb_tokens *end_tokens, nb_error *err)
{
    if (!sample->sampling || !nb_sampling_from_message(sampling, sample->sampling) ||
        sample->samples_per_prompt == 0)
        return nb_fail(err,
                       "sampling needs 1 or more samples, 1 to %d new tokens, a finite temperature "
                       "of 0 or more, a top_p above 0 and up to 1, and at most %d stop ids",
                       NB_MAX_MICRO_BATCH_TOKENS, NB_MAX_END_TOKENS_OF_SAMPLING);
    for (size_t i = 0; i < end_tokens->count; i++) {
        if (ends_sample(sampling, end_tokens->ids[i]))
            continue;
        if (sampling->end_token_count == NB_MAX_END_TOKENS_OF_SAMPLING)
            return nb_fail(err, "with the model's own, there are over %d stop ids; give fewer",
                           NB_MAX_END_TOKENS_OF_SAMPLING);
        sampling->end_tokens[sampling->end_token_count++] = end_tokens->ids[i];
    }
    return true;
}

static bool check_prompts(const nb_learn_call *call, int32_t new_tokens, const nb_job *job,
                          nb_error *err)
{
    double count = (double)call->datum_count * call->header->sample->samples_per_prompt;
    double prompt_tokens = (double)call->token_count * call->header->sample->samples_per_prompt;
    if (call->datum_count == 0)
        return nb_fail(err, "the call has no prompt; give at least one");
    if (count > NB_MAX_CALL_DATA || fmax(count * new_tokens, prompt_tokens) > NB_MAX_CALL_TOKENS)
        return nb_fail(
            err,
            "a call draws at most %d samples, whose prompts and whose new tokens are each "
            "at most %d in all; split it into several",
            NB_MAX_CALL_DATA, NB_MAX_CALL_TOKENS);
    const int32_t max_length = job->settings.rows.max_length;
    for (int32_t i = 0; i < call->datum_count; i++) {
        if (!nb_check_datum_tokens(call->data[i], job, err))
            return nb_fail_at(err, "prompt %d", i);
        int32_t room = max_length - (int32_t)call->data[i]->n_tokens;
        if (new_tokens > room)
            return nb_fail(err,
                           "prompt %d leaves room for %d new tokens, not %d; lower max_tokens, or "
                           "make a learner with a max_length above %d",
                           i, room, new_tokens, max_length);
    }
    return true;
}

static const Nibble__V1__Datum *prompt_of(const nb_learn_call *call, int32_t sample)
{
    return call->data[(uint32_t)sample / call->header->sample->samples_per_prompt];
}

static nb_micro_batch gather(const nb_learn_call *call, uint64_t seed, int32_t first, int32_t count,
                             int32_t new_tokens)
{
    const Nibble__V1__Sample *sample = call->header->sample;
    int32_t token_count = 0;
    for (int32_t i = 0; i < count; i++)
        token_count += (int32_t)prompt_of(call, first + i)->n_tokens;
    nb_micro_batch batch = nb_micro_batch_new(token_count, count);
    for (int32_t i = 0, at = 0; i < count; at += batch.example_lengths[i++]) {
        const Nibble__V1__Datum *prompt = prompt_of(call, first + i);
        uint32_t place = (uint32_t)(first + i), each = sample->samples_per_prompt;
        memcpy(batch.tokens + at, prompt->tokens, prompt->n_tokens * sizeof *batch.tokens);
        batch.example_lengths[i] = (int32_t)prompt->n_tokens;
        batch.example_ids[i] = (int64_t)(nb_mix(nb_mix(seed, place / each), place % each) >> 1);
    }
    nb_ask_for_draws(&batch, new_tokens);
    return batch;
}

bool nb_sample_batch_make(nb_sample_batch *made, const nb_learn_call *call, const nb_job *job,
                          const nb_tokens *end_tokens, nb_error *err)
{
    *made = (nb_sample_batch){.batch.target_count = 1};
    nb_call_terms *terms = &made->terms;
    if (!read_sampling(&terms->sampling, call->header->sample, end_tokens, err) ||
        !nb_check_sampling(&terms->sampling, nb_lora_vocab_size(&job->adapter->lora, &job->config),
                           err) ||
        !check_prompts(call, terms->sampling.max_new_tokens, job, err))
        return false;
    const int32_t new_tokens = terms->sampling.max_new_tokens;
    const int32_t room = NB_MIN(CACHE_FACTOR * job->limits.token_count, NB_MAX_MICRO_BATCH_TOKENS);
    const int32_t total = call->datum_count * (int32_t)call->header->sample->samples_per_prompt;
    for (int32_t i = 0; i < call->datum_count; i++)
        terms->max_prompt_tokens =
            NB_MAX(terms->max_prompt_tokens, (int32_t)call->data[i]->n_tokens);
    int32_t most = NB_MIN(room / (terms->max_prompt_tokens + new_tokens), NB_MAX_SAMPLED_TOGETHER);
    terms->max_examples = NB_CEIL_DIV(total, NB_CEIL_DIV(total, most));

    uint64_t seed = call->header->sample->seed;
    if (call->header->sample->mixes_learner_seed)
        seed = nb_mix(job->settings.batches.seed, seed);
    nb_batch *batch = &made->batch;
    batch->micro_batches =
        nb_alloc((size_t)NB_CEIL_DIV(total, terms->max_examples), sizeof(nb_micro_batch));
    for (int32_t first = 0; first < total; first += terms->max_examples)
        batch->micro_batches[batch->micro_batch_count++] =
            gather(call, seed, first, NB_MIN(terms->max_examples, total - first), new_tokens);
    return true;
}

/* The count must be equal too, or the round's bounds would take more memory than either's. */
bool nb_sample_batches_agree(const nb_sample_batch *a, const nb_sample_batch *b)
{
    const nb_sampling *x = &a->terms.sampling, *y = &b->terms.sampling;
    return a->terms.max_examples == b->terms.max_examples &&
           x->max_new_tokens == y->max_new_tokens && x->temperature == y->temperature &&
           x->top_k == y->top_k && x->top_p == y->top_p &&
           x->end_token_count == y->end_token_count &&
           memcmp(x->end_tokens, y->end_tokens, sizeof x->end_tokens) == 0;
}

static bool add_sample(nb_buffer *answer, const nb_draw *draws, const nb_sampling *sampling,
                       int32_t vocab_size)
{
    size_t room = (size_t)sampling->max_new_tokens, count = 0;
    Nibble__V1__Sequence sequence = NIBBLE__V1__SEQUENCE__INIT;
    sequence.tokens = nb_alloc(room, sizeof(int32_t));
    sequence.logprobs = nb_alloc(room, sizeof(float));
    bool is_valid = true;
    for (; is_valid && count < room && !sequence.has_ended; count++) {
        nb_draw draw = draws[count];
        is_valid = draw.token >= 0 && draw.token < vocab_size && isfinite(draw.logprob);
        sequence.tokens[count] = draw.token;
        sequence.logprobs[count] = draw.logprob;
        sequence.has_ended = ends_sample(sampling, draw.token);
    }
    sequence.n_tokens = sequence.n_logprobs = count;
    nb_answer_add_sequence(answer, &sequence);
    free(sequence.logprobs);
    free(sequence.tokens);
    return is_valid;
}

bool nb_sample_batch_answer(const nb_sample_batch *computed, const nb_job *job, nb_buffer *answer,
                            nb_error *err)
{
    int32_t vocab_size = nb_lora_vocab_size(&job->adapter->lora, &job->config);
    for (int32_t m = 0; m < computed->batch.micro_batch_count; m++) {
        const nb_micro_batch *batch = &computed->batch.micro_batches[m];
        for (int64_t i = 0; i < batch->example_count; i++)
            if (!add_sample(answer, batch->draws + i * batch->draws_per_example,
                            &computed->terms.sampling, vocab_size))
                return nb_fail(err, "a worker drew an impossible sample; check its hardware");
    }
    return true;
}
