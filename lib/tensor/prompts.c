#include "tensor/prompts.h"

#include <math.h>

#include "base/macros.h"

enum { SHORTEST_TEXT_LIMIT = 64 };

/* To a power of two, or to one and a half times one. */
static int32_t round_coarsely(int64_t value, int32_t least, int32_t most)
{
    int32_t power = least;
    while (power < NB_MIN(value, most))
        power *= 2;
    const int32_t below = power / 4 * 3;
    return power > least && value <= below ? below : power;
}

nb_sampling_limits nb_sampling_limits_for(int32_t example_count, int32_t longest_prompt,
                                          int32_t max_new_tokens)
{
    return (nb_sampling_limits){round_coarsely(example_count, 1, NB_MAX_TEXTS_AT_ONCE),
                                round_coarsely((int64_t)longest_prompt + max_new_tokens,
                                               SHORTEST_TEXT_LIMIT, NB_MAX_MICRO_BATCH_TOKENS)};
}

static bool check_tokens(const int32_t *tokens, int32_t count, int32_t vocab_size, nb_error *err)
{
    for (int32_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocab_size)
            return nb_fail(err, "the token %d is not among the model's %d", tokens[i], vocab_size);
    return true;
}

bool nb_check_sampling(const nb_sampling *sampling, int32_t vocab_size, nb_error *err)
{
    const nb_sampling *s = sampling;
    if (s->max_new_tokens < 1 || s->max_new_tokens >= NB_MAX_MICRO_BATCH_TOKENS)
        return nb_fail(err, "the most new tokens are %d, but must be from 1 to %d",
                       s->max_new_tokens, NB_MAX_MICRO_BATCH_TOKENS - 1);
    if (s->temperature < 0 || !isfinite((float)s->temperature))
        return nb_fail(err, "the temperature is %g, but must be finite and not negative",
                       s->temperature);
    if (s->top_k < 0)
        return nb_fail(err, "top_k is %d, but must be positive, or 0 for all tokens", s->top_k);
    if (!(s->top_p >= 0 && s->top_p <= 1))
        return nb_fail(err, "top_p is %g, but must be from 0 to 1", s->top_p);
    if (s->end_token_count < 0 || s->end_token_count > NB_MAX_END_TOKENS_OF_SAMPLING)
        return nb_fail(err, "there are %d end tokens, but the most is %d", s->end_token_count,
                       NB_MAX_END_TOKENS_OF_SAMPLING);
    return check_tokens(s->end_tokens, s->end_token_count, vocab_size, err) ||
           nb_fail_at(err, "the end tokens");
}

bool nb_check_prompts(const nb_micro_batch *batch, const nb_sampling *sampling,
                      nb_sampling_limits limits, int32_t vocab_size, nb_error *err)
{
    if (batch->example_count < 1 || batch->example_count > limits.text_count)
        return nb_fail(err, "a micro-batch has %d prompts, but must have from 1 to %d",
                       batch->example_count, limits.text_count);
    if ((int64_t)batch->example_count * sampling->max_new_tokens > NB_MAX_MICRO_BATCH_TOKENS)
        return nb_fail(err,
                       "a micro-batch asks for %d new tokens after each of %d prompts, but may ask "
                       "for %d in all",
                       sampling->max_new_tokens, batch->example_count, NB_MAX_MICRO_BATCH_TOKENS);
    const int32_t longest_prompt = limits.text_length - sampling->max_new_tokens;
    int64_t token_count = 0;
    for (int32_t i = 0; i < batch->example_count; i++) {
        if (batch->example_lengths[i] < 1 || batch->example_lengths[i] > longest_prompt)
            return nb_fail(err, "a prompt has %d tokens, but must have from 1 to %d",
                           batch->example_lengths[i], longest_prompt);
        token_count += batch->example_lengths[i];
    }
    if (token_count != batch->token_count)
        return nb_fail(err, "the lengths of a micro-batch's prompts do not add up to its tokens");
    if (nb_count_targets(batch) > 0)
        return nb_fail(err, "a micro-batch of prompts has targets");
    return check_tokens(batch->tokens, batch->token_count, vocab_size, err) ||
           nb_fail_at(err, "a prompt");
}
