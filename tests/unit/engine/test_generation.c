/* The KV cache, the sampler, and the loop that joins them. */
#include <math.h>
#include <stdlib.h>

#include "engine/sampling/generator.h"
#include "engine/sampling/sampler.h"
#include "fixture.h"
#include "tensor/fixed_point.h"

static nb_node *open_for_generating(tiny_model model, int32_t length)
{
    nb_backend backend = cpu_backend(1);
    model.workload.purpose = NB_GENERATE;
    model.workload.limits = (nb_micro_batch_limits){length, length, 0};
    return open_node(&backend, &model);
}

static double cross_entropy(const float *logits, int32_t label)
{
    double sum = 0;
    for (int i = 0; i < TINY_VOCAB_SIZE; i++)
        sum += exp((double)logits[i] - logits[label]);
    return log(sum);
}

static const char *const models[] = {"{}", "{\"model_type\": \"mistral\", \"sliding_window\": 5}"};

START_TEST(tokens_fed_through_the_cache_have_the_losses_of_a_whole_pass)
{
    enum { LENGTH = 40 };
    tiny_model model = tiny_model_new(models[_i]);
    nb_backend backend = cpu_backend(1);
    nb_node *whole = open_node(&backend, &model), *cached = open_for_generating(model, LENGTH);
    nb_micro_batch batch = BATCH(0, LENGTH);

    const int32_t piece_ends[] = {1, 2, 19, 20, 21, 39};
    for (size_t i = 0; i < NB_COUNT(piece_ends); i++) {
        nb_error err;
        float logits[TINY_VOCAB_SIZE];
        int32_t first = i ? piece_ends[i - 1] : 0, end = piece_ends[i];
        nb_text_piece piece = {batch.tokens, end, first, end - first};
        ASSERT_OK(nb_node_predict(cached, logits, &piece, &err), err);
        memset(batch.is_target, 0, LENGTH);
        batch.is_target[end] = 1;
        sums s = sum_on(whole, &model, &batch, 1);
        ck_assert_double_eq_tol(cross_entropy(logits, batch.tokens[end]),
                                (double)s.loss / NB_LOSS_SCALE, 3e-6);
        free(s.gradient);
    }
    nb_micro_batch_free(&batch);
    nb_node_free(whole);
    nb_node_free(cached);
    tiny_model_free(&model);
}
END_TEST

/* Lengthens the text that the context points to the end of. */
static bool append(void *context, int32_t token)
{
    int32_t **end = context;
    *(*end)++ = token;
    return true;
}

START_TEST(long_prompt_is_continued_as_by_whole_passes)
{
    enum { PROMPT_LENGTH = 515, NEW_COUNT = 4, LENGTH = PROMPT_LENGTH + NEW_COUNT };
    nb_error err;
    tiny_model model = tiny_model_new("{}");
    nb_backend backend = cpu_backend(2);
    nb_micro_batch text = BATCH(0, LENGTH);
    int32_t *end = text.tokens + PROMPT_LENGTH;
    nb_generation generation = {.config = &model.workload.config,
                                .shards = model.base->shards,
                                .adapter = model.adapter,
                                .prompt = text.tokens,
                                .prompt_length = PROMPT_LENGTH,
                                .max_new_tokens = NEW_COUNT};
    ASSERT_OK(nb_generate(&backend, &generation, append, &end, &err), err);
    ck_assert_ptr_eq(end, text.tokens + LENGTH);

    nb_node *node = open_for_generating(model, LENGTH);
    for (int32_t length = PROMPT_LENGTH; length < LENGTH; length++) {
        float logits[TINY_VOCAB_SIZE];
        nb_text_piece whole = {text.tokens, length, 0, length};
        ASSERT_OK(nb_node_predict(node, logits, &whole, &err), err);
        ck_assert_int_eq(text.tokens[length], nb_sample(logits, TINY_VOCAB_SIZE, 0, NULL));
    }
    nb_node_free(node);
    nb_micro_batch_free(&text);
    tiny_model_free(&model);
}
END_TEST

START_TEST(temperature_zero_takes_the_first_largest_logit)
{
    ck_assert_int_eq(nb_sample((float[]){-INFINITY, 2, 3, 3, 1}, 5, 0, NULL), 2);
}
END_TEST

START_TEST(draws_follow_the_softmax_at_the_temperature)
{
    enum { DRAWS = 100000 };
    /* At temperature 2 the odds are 1 : 2 : 0 : 5, and the logits would overflow exp. */
    const float logits[] = {2000, 2000 + 2 * logf(2), -INFINITY, 2000 + 2 * logf(5)};
    const double shares[] = {1 / 8.0, 2 / 8.0, 0, 5 / 8.0};
    int counts[NB_COUNT(logits)] = {0};
    nb_random random = nb_random_start(0, NB_RANDOM_SAMPLING, 0);
    for (int i = 0; i < DRAWS; i++)
        counts[nb_sample(logits, NB_COUNT(logits), 2, &random)]++;
    for (size_t i = 0; i < NB_COUNT(logits); i++)
        ck_assert_double_le(fabs(counts[i] - DRAWS * shares[i]),
                            5 * sqrt(DRAWS * shares[i] * (1 - shares[i])));
}
END_TEST

START_TEST(logits_that_are_not_finite_give_no_token)
{
    nb_random random = nb_random_start(0, NB_RANDOM_SAMPLING, 0);
    ck_assert_int_eq(nb_sample((float[]){1, NAN}, 2, _i, &random), -1);
    ck_assert_int_eq(nb_sample((float[]){1, INFINITY}, 2, _i, &random), -1);
    ck_assert_int_eq(nb_sample((float[]){-INFINITY, -INFINITY}, 2, _i, &random), -1);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, tokens_fed_through_the_cache_have_the_losses_of_a_whole_pass, 0,
                        NB_COUNT(models));
    tcase_add_test(tests, long_prompt_is_continued_as_by_whole_passes);
    tcase_add_test(tests, temperature_zero_takes_the_first_largest_logit);
    tcase_add_test(tests, draws_follow_the_softmax_at_the_temperature);
    tcase_add_loop_test(tests, logits_that_are_not_finite_give_no_token, 0, 2);
}
