/* The dropout mask is as good as independent coin flips. Each bound is five standard deviations. */
#include <math.h>

#include "kernels/dropout.h"
#include "support/suite.h"

enum { TOKENS = 512, FEATURES = 2048, DRAWS = TOKENS * FEATURES };

/* Token keys as close together as they could be, which is the hardest case for the hash. */
static bool keeps(int64_t token, uint32_t site, uint32_t feature, float probability)
{
    return nb_dropout_keeps(nb_dropout_row_key(token, site), feature,
                            nb_dropout_threshold(probability));
}

static void assert_rate(double count, double draws, double rate)
{
    ck_assert_double_le(fabs(count - draws * rate), 5 * sqrt(draws * rate * (1 - rate)));
}

static const float probabilities[] = {0, 0.001F, 0.05F, 0.5F, 0.999F};

START_TEST(drops_at_the_rate_asked)
{
    int dropped = 0;
    for (int64_t token = 0; token < TOKENS; token++)
        for (uint32_t feature = 0; feature < FEATURES; feature++)
            dropped += !keeps(token, 0, feature, probabilities[_i]);
    assert_rate(dropped, DRAWS, probabilities[_i]);
}
END_TEST

START_TEST(favours_no_token_and_no_feature)
{
    int by_token[TOKENS] = {0}, by_feature[FEATURES] = {0};
    for (int64_t token = 0; token < TOKENS; token++) {
        for (uint32_t feature = 0; feature < FEATURES; feature++) {
            bool kept = keeps(token, 3, feature, 0.25F);
            by_token[token] += kept;
            by_feature[feature] += kept;
        }
    }
    for (int token = 0; token < TOKENS; token++)
        assert_rate(by_token[token], FEATURES, 0.75);
    for (int feature = 0; feature < FEATURES; feature++)
        assert_rate(by_feature[feature], TOKENS, 0.75);
}
END_TEST

static const struct {
    uint32_t token, site, feature;
} offsets[] = {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}, {0, 0, 2}, {0, 0, 16}, {0, 0, 1024}, {1, 1, 1}};

START_TEST(neighbours_agree_only_by_chance)
{
    int agreements = 0;
    for (int64_t token = 0; token < TOKENS; token++)
        for (uint32_t feature = 0; feature < FEATURES; feature++)
            agreements +=
                keeps(token, 0, feature, 0.5F) == keeps(token + offsets[_i].token, offsets[_i].site,
                                                        feature + offsets[_i].feature, 0.5F);
    assert_rate(agreements, DRAWS, 0.5);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, drops_at_the_rate_asked, 0, NB_COUNT(probabilities));
    tcase_add_test(tests, favours_no_token_and_no_feature);
    tcase_add_loop_test(tests, neighbours_agree_only_by_chance, 0, NB_COUNT(offsets));
}
