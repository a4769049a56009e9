/* The plain backward operations against central differences of the plain forward ones. */
#include <math.h>

#include "engine/rig/cases.h"
#include "kernels/plain/plain.h"
#include "probes.h"
#include "support/suite.h"
#include "tables.h"

typedef struct {
    const char *input, *gradient;
    nb_case of;
} derivative;

#define SMALL_LINEAR                                                                            \
    .run = nb_case_linear, .tokens = 5, .width = 7, .format = NB_WEIGHT_NF4, .outputs = {4, 3}, \
    .rank = 2, .has_bias = true, .has_residual = true

#define SMALL_EXPERTS                                                          \
    .run = nb_case_experts, .tokens = 4, .width = 5, .format = NB_WEIGHT_BF16, \
    .experts = {4, 2, 3}, .rank = 2, .has_bias = true, .amplitude = 1

static const derivative derivatives[] = {
    {"x", "dx", {"experts", SMALL_EXPERTS, .activation = NB_GELU_TANH}},
    {"x", "dx", {"clamped experts", SMALL_EXPERTS, .clamp = {0.5F, 1.702F}}},
    {"weights", "d_weights", {"experts", SMALL_EXPERTS}},
    {"a", "da", {"experts", SMALL_EXPERTS}},
    {"b", "db", {"experts", SMALL_EXPERTS}},
    {"a", "da", {"experts' down", SMALL_EXPERTS, .unadapted_parts = 1}},
    {"b", "db", {"experts' down", SMALL_EXPERTS, .unadapted_parts = 1}},
    {"x",
     "dx",
     {"shared gate", nb_case_add_gated, .tokens = 2, .width = 5, .format = NB_WEIGHT_F32}},
    {"z",
     "dz",
     {"shared gate", nb_case_add_gated, .tokens = 2, .width = 5, .format = NB_WEIGHT_F32}},
    {"x",
     "dx",
     {"attention with sinks", nb_case_attention, .tokens = 4, NB_HEADS(2, 1, 4), .has_sinks = true,
      .lengths = {4}}},
    {"x", "dx", {"norm", nb_case_rms_norm, .tokens = 3, .width = 9, .format = NB_WEIGHT_BF16}},
    {"x", "dx", {"norm of heads", nb_case_rms_norm, .tokens = 2, .width = 7, .run_count = 3}},
    {"x", "dx", {"linear", SMALL_LINEAR, .unadapted_parts = 1}},
    {"x", "dx", {"linear with dropout", SMALL_LINEAR, .dropout = 0.4F}},
    {"a", "da", {"linear with dropout", SMALL_LINEAR, .dropout = 0.4F}},
    {"b", "db", {"linear with dropout", SMALL_LINEAR, .dropout = 0.4F}},
    {"a", "da", {"linear's second part", SMALL_LINEAR, .unadapted_parts = 1}},
    {"b", "db", {"linear's second part", SMALL_LINEAR, .unadapted_parts = 1}},
    {"x", "dx", {"rope", nb_case_rope, .tokens = 3, NB_HEADS(2, 1, 6)}},
    {"x",
     "dx",
     {"rope with norms", nb_case_rope, .tokens = 3, NB_HEADS(2, 1, 6), .format = NB_WEIGHT_F32}},
    {"x",
     "dx",
     {"attention", nb_case_attention, .tokens = 8, NB_HEADS(4, 2, 4), .lengths = {5, 3}}},
    {"x",
     "dx",
     {"attention in a window", nb_case_attention, .tokens = 6, NB_HEADS(1, 1, 4), .window = 3,
      .lengths = {6}}},
    {"x",
     "dx",
     {"rope of part of a head", nb_case_rope, .tokens = 2, NB_HEADS(2, 1, 6), .rotary_size = 4,
      .format = NB_WEIGHT_F32}},
    {"x",
     "dx",
     {"convolution", nb_case_convolve, .tokens = 8, .width = 3, .tap_count = 4,
      .format = NB_WEIGHT_F32, .lengths = {2, 6}}},
    {"x",
     "dx",
     {"delta rule", nb_case_delta_rule, .tokens = 7, .delta = {2, 3, 4, 2}, .lengths = {5, 2}}},
    {"x", "dx", {"glu", nb_case_glu, .tokens = 2, .width = 9, .amplitude = 3}},
    {"x",
     "dx",
     {"GELU", nb_case_glu, .tokens = 2, .width = 9, .amplitude = 3, .activation = NB_GELU_TANH}},
    {"x",
     "dx",
     {"sigmoid", nb_case_glu, .tokens = 2, .width = 9, .amplitude = 3, .activation = NB_SIGMOID}},
    {"x",
     "dx",
     {"loss with a cap", nb_case_head_loss, .tokens = 4, .width = 6, .vocab_size = 11,
      .format = NB_WEIGHT_F16, .logit_cap = 0.7F}},
    {"x",
     "dx",
     {"loss", nb_case_head_loss, .tokens = 4, .width = 6, .vocab_size = 11,
      .format = NB_WEIGHT_F16}},
    {"x",
     "dx",
     {"loss from logits", nb_case_cross_entropy, .tokens = 3, .vocab_size = 11, .amplitude = 2,
      .logit_cap = 1.5F}},
    {"x",
     "dx",
     {"DoRA", nb_case_dora, .tokens = 3, .width = 8, .outputs = {5}, .format = NB_WEIGHT_F32,
      .rank = 2, .has_fp32_output = true}},
};

typedef struct {
    const char *input;
    int64_t row, col;
    float step;
} nudge;

static void apply_nudge(nb_rig *rig, const void *context)
{
    const nudge *n = context;
    nb_tensor input = tensor_named(rig, n->input);
    nb_rig_set(rig, input, n->row, n->col, element(rig, input, n->row, n->col) + n->step);
}

static nb_rig run_nudged(nb_case c, nudge n)
{
    c.prepare = apply_nudge;
    c.context = &n;
    return nb_case_run(&c, target_of(nb_plain_kernels(), 1));
}

/* The sum of y * dy, whose gradient the backward operation claims to give. */
static double objective(const nb_case *c, nudge n)
{
    nb_rig rig = run_nudged(*c, n);
    nb_tensor y = tensor_named(&rig, "y"), dy = tensor_named(&rig, "dy");
    double sum = 0;
    for (int64_t row = 0; row < y.rows; row++)
        for (int64_t col = 0; col < y.cols; col++)
            sum += (double)element(&rig, y, row, col) * element(&rig, dy, row, col);
    nb_rig_close(&rig);
    return sum;
}

START_TEST(backward_is_the_derivative_of_forward)
{
    const derivative *d = &derivatives[_i];
    const float step = 0x1p-7F;
    nb_rig rig = run_nudged(d->of, (nudge){.input = d->input});
    nb_tensor gradient = tensor_named(&rig, d->gradient);
    for (int64_t row = 0; row < gradient.rows; row++) {
        for (int64_t col = 0; col < gradient.cols; col++) {
            double rise = objective(&d->of, (nudge){d->input, row, col, step}) -
                          objective(&d->of, (nudge){d->input, row, col, -step});
            double slope = rise / (2 * step), claimed = element(&rig, gradient, row, col);
            ck_assert_msg(fabs(claimed - slope) < 2e-4, "%s: %s[%d, %d] is %g, not %g", d->of.name,
                          d->gradient, (int)row, (int)col, claimed, slope);
        }
    }
    nb_rig_close(&rig);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, backward_is_the_derivative_of_forward, 0, NB_COUNT(derivatives));
}
