/* The router, the experts, and the gate of a shared expert. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "engine/rig/case_tensors.h"

static const nb_tensor absent;

/* The logits are given, so no rounding can make two devices choose differently. */
void nb_case_route(nb_rig *rig, const nb_case *c)
{
    int64_t count = c->experts.count, chosen_count = c->experts.chosen_count;
    nb_router router = {.logit_scale = 0.7F, .normalizes_over_all = c->normalizes_over_all};
    router.logits =
        nb_rig_floats(rig, "logits", c->tokens, count, c->amplitude > 0 ? c->amplitude : 4);
    router.weight = nb_rig_weight(rig, c->format, count, c->width);
    router.expert_scales =
        nb_rig_weight(rig, c->scales_experts ? c->format : NB_WEIGHT_ABSENT, 1, count);
    int32_t *zeros = nb_alloc((size_t)(c->tokens * chosen_count), sizeof *zeros);
    nb_routing routing = {
        .choices = nb_rig_upload(rig, "choices", NB_I32, c->tokens, chosen_count, zeros)};
    free(zeros);
    routing.weights = nb_rig_floats(rig, "y", c->tokens, chosen_count, 1);
    nb_tensor d_weights = nb_rig_floats(rig, "dy", c->tokens, chosen_count, 1);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, c->width);
    nb_case_prepare(rig, c);

    NB_RIG_RUN(rig, route, &routing, &router);
    nb_rig_record(rig, "choices", routing.choices, NB_EXACT);
    nb_rig_record(rig, "weights", routing.weights, NB_ROUNDED_ONCE);
    NB_RIG_RUN(rig, route_backward, dx, c->has_residual ? dx : absent, d_weights, &routing,
               &router);
    nb_rig_record(rig, "dx", dx, NB_ROUNDED_INSIDE);
}

/* The first expert takes every token, the last one none if it can be spared, and the others share
 * the rest. */
static nb_routing make_routing(nb_rig *rig, const nb_case *c)
{
    int32_t chosen_count = c->experts.chosen_count;
    int32_t other_count = c->experts.count - 1 - (c->experts.count > chosen_count);
    int32_t *choices = nb_alloc((size_t)(c->tokens * chosen_count), sizeof *choices);
    for (int64_t t = 0; t < c->tokens; t++) {
        int32_t first = (int32_t)nb_random_below(&rig->random, (uint64_t)c->experts.count);
        for (int32_t j = 1; j < chosen_count; j++)
            choices[t * chosen_count + (t + j) % chosen_count] = 1 + (first + j) % other_count;
    }
    nb_routing routing = {
        .choices = nb_rig_upload(rig, "choices", NB_I32, c->tokens, chosen_count, choices)};
    free(choices);
    routing.weights = nb_rig_floats(rig, "weights", c->tokens, chosen_count, 1);
    return routing;
}

static nb_linear_part make_stack(nb_rig *rig, const nb_case *c, int part_index, int64_t outputs,
                                 int64_t inputs)
{
    int64_t count = c->experts.count;
    nb_linear_part part = {
        .weight = nb_rig_scaled_weight(rig, c->format, c->scales, count * outputs, inputs)};
    part.bias = nb_rig_weight(rig, c->has_bias ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT, count, outputs);
    if (c->rank == 0 || c->unadapted_parts >> part_index & 1)
        return part;
    part.a = nb_rig_random(rig, "a", count * c->rank, inputs);
    /* So that gate and up stay of the order of 1 at any rank. */
    part.b = nb_rig_scaled(rig, "b", count * outputs, c->rank, 1 / sqrtf((float)c->rank));
    part.a_gradient = nb_rig_floats(rig, "da", count * c->rank, inputs, 1);
    part.b_gradient = nb_rig_floats(rig, "db", count * outputs, c->rank, 1);
    return part;
}

/* Takes two in seven of gate and up far past the clamp. One that lay near it could be rounded to
 * the other side, where its gradient is wholly different. */
static nb_weight make_clamping_bias(nb_rig *rig, const nb_case *c)
{
    int64_t rows = c->experts.count, cols = 2 * (int64_t)c->experts.width;
    uint16_t *values = nb_alloc((size_t)(rows * cols), sizeof *values);
    const float in_limits[] = {2, 0.1F, 0, -0.05F, -2, 0.03F, -0.1F};
    for (int64_t i = 0; i < rows * cols; i++)
        values[i] = nb_bf16_from_float(c->clamp.limit * in_limits[(size_t)i % NB_COUNT(in_limits)]);
    nb_tensor bias = nb_rig_upload(rig, "bias", NB_BF16, 1, rows * cols, values);
    free(values);
    return (nb_weight){NB_WEIGHT_BF16, rows, cols, .values = bias.data};
}

void nb_case_experts(nb_rig *rig, const nb_case *c)
{
    int64_t width = c->experts.width, row_count = c->tokens * c->experts.chosen_count;
    const nb_routing routing = make_routing(rig, c);
    nb_experts experts = {c->experts, .lora_scale = 0.3F, .activation = c->activation,
                          .clamp = c->clamp};
    experts.gate_up = make_stack(rig, c, 0, 2 * width, c->width);
    if (c->clamp.limit > 4) /* which random values do not reach */
        experts.gate_up.bias = make_clamping_bias(rig, c);
    experts.down = make_stack(rig, c, 1, c->width, width);
    experts.kept_gate_up = nb_rig_random(rig, "kept gate and up", row_count, 2 * width);
    /* By default, such that gate and up are of the order of 1. */
    float amplitude = c->amplitude > 0 ? c->amplitude : 4 / sqrtf((float)c->width);
    nb_tensor x = nb_rig_scaled(rig, "x", c->tokens, c->width, amplitude);
    nb_tensor residual =
        c->has_residual ? nb_rig_random(rig, "residual", c->tokens, c->width) : absent;
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, c->width);
    nb_tensor d_weights = nb_rig_floats(rig, "d_weights", c->tokens, routing.weights.cols, 1);
    nb_case_prepare(rig, c);

    nb_accuracy accuracy = nb_case_chain_accuracy(c);
    NB_RIG_RUN(rig, experts, y, x, residual, &routing, &experts);
    nb_rig_record(rig, "y", y, accuracy);
    nb_rig_record(rig, "kept_gate_up", experts.kept_gate_up, NB_OPAQUE);
    if (c->skips_backward)
        return;
    NB_RIG_RUN(rig, experts, absent, x, absent, &routing, &experts);
    nb_rig_require_unchanged(rig, "kept_gate_up", experts.kept_gate_up);

    NB_RIG_RUN(rig, experts_backward, dx, d_weights, dy, x, &routing, &experts);
    nb_rig_record(rig, "kept_gate_up", experts.kept_gate_up, NB_OPAQUE);
    nb_rig_record(rig, "dx", dx, accuracy);
    nb_rig_record(rig, "d_weights", d_weights, accuracy);
    nb_rig_record(rig, "gate and up's a_gradient", experts.gate_up.a_gradient, accuracy);
    nb_rig_record(rig, "gate and up's b_gradient", experts.gate_up.b_gradient, accuracy);
    nb_rig_record(rig, "down's a_gradient", experts.down.a_gradient, accuracy);
    nb_rig_record(rig, "down's b_gradient", experts.down.b_gradient, accuracy);
}

void nb_case_add_gated(nb_rig *rig, const nb_case *c)
{
    nb_weight w = nb_rig_weight(rig, c->format, 1, c->width);
    nb_tensor x = nb_rig_scaled(rig, "x", c->tokens, c->width, 4 / sqrtf((float)c->width));
    nb_tensor z = nb_rig_random(rig, "z", c->tokens, c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, c->width);
    nb_tensor dz = nb_rig_random(rig, "dz", c->tokens, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, c->width);
    nb_case_prepare(rig, c);
    NB_RIG_RUN(rig, add_gated, y, z, x, &w);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);
    if (!c->has_residual) {
        NB_RIG_RUN(rig, zero, dx);
        nb_rig_record(rig, "t", dx, NB_EXACT);
    }
    NB_RIG_RUN(rig, add_gated_backward, dz, dx, dy, z, x, &w);
    nb_rig_record(rig, "dz", dz, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "dx", dx, NB_ROUNDED_ONCE);
}
