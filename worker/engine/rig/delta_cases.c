/* The cases of the delta rule and of the convolution before it. */
#include <stdlib.h>

#include "base/memory.h"
#include "engine/rig/case_tensors.h"

static nb_tensor positions(nb_rig *rig, const nb_case *c)
{
    int32_t *values = nb_alloc((size_t)c->tokens, sizeof *values), count = 0;
    nb_limb limbs[NB_CASE_MAX_EXAMPLES];
    const nb_forest forest = nb_case_limbs(limbs, c);
    for (int64_t i = 0; i < forest.limbs.rows; i++)
        for (int32_t row = 0; row < limbs[i].row_count; row++)
            values[count++] = limbs[i].first_position + row;
    nb_tensor uploaded = nb_rig_upload(rig, "positions", NB_I32, 1, c->tokens, values);
    free(values);
    return uploaded;
}

void nb_case_convolve(nb_rig *rig, const nb_case *c)
{
    nb_convolution convolution = {.taps = nb_rig_weight(rig, c->format, c->width, c->tap_count)};
    convolution.positions = positions(rig, c);
    convolution.forest = nb_case_forest(rig, c);
    nb_tensor x = nb_case_input(rig, c, c->tokens, c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, c->width);
    nb_tensor used_dy = nb_rig_random(rig, "used dy", c->tokens, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, c->width);
    nb_case_prepare(rig, c);
    NB_RIG_RUN(rig, convolve, y, x, &convolution);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);
    if (c->skips_backward)
        return;
    nb_start_as_copy(rig, used_dy, dy);
    NB_RIG_RUN(rig, convolve_backward, dx, used_dy, x, &convolution);
    nb_rig_record(rig, "dy", used_dy, NB_OPAQUE);
    nb_rig_record(rig, "dx", dx, NB_ROUNDED_INSIDE);
}

/* From heads that remember for a thousand tokens to heads that forget within one. */
static nb_weight decay_logs(nb_rig *rig, int32_t head_count)
{
    static const float logs[] = {-7, -2, 3, -4, 0};
    float *values = nb_alloc((size_t)head_count, sizeof *values);
    for (int32_t h = 0; h < head_count; h++)
        values[h] = logs[(size_t)h % NB_COUNT(logs)];
    nb_tensor uploaded = nb_rig_upload(rig, "decay_logs", NB_F32, 1, head_count, values);
    free(values);
    return (nb_weight){NB_WEIGHT_F32, 1, head_count, .values = uploaded.data};
}

/* x holds the gates after qkv. */
void nb_case_delta_rule(nb_rig *rig, const nb_case *c)
{
    int64_t head_count = c->delta.value_head_count, width = nb_delta_qkv_width(c->delta);
    nb_delta_rule rule = {c->delta, .state_period = 1};
    rule.decay_logs = decay_logs(rig, c->delta.value_head_count);
    rule.step_biases = nb_rig_weight(rig, NB_WEIGHT_BF16, 1, head_count);
    rule.forest = nb_case_forest(rig, c);
    if (c->keeps_state) {
        /* The limbs take the states in the opposite order, and the first state is nobody's. */
        const int64_t count = rule.forest.limbs.rows;
        int32_t texts[NB_CASE_MAX_EXAMPLES];
        for (int32_t i = 0; i < count; i++)
            texts[i] = (int32_t)count - i;
        rule.texts = nb_rig_upload(rig, "texts", NB_I32, 1, count, texts);
        rule.states = nb_rig_floats(rig, "states", (count + 1) * head_count * c->delta.key_size,
                                    c->delta.value_size, 1);
    }
    nb_tensor x = nb_case_input(rig, c, c->tokens, NB_ROUND_UP(width + 2 * head_count, 8));
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, nb_delta_value_width(c->delta));
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, y.cols);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, x.cols);
    nb_case_prepare(rig, c);

    nb_tensor qkv = nb_tensor_cols(x, 0, width), gates = nb_tensor_cols(x, width, 2 * head_count);
    nb_accuracy accuracy = nb_case_chain_accuracy(c);
    NB_RIG_RUN(rig, delta_rule, y, qkv, gates, &rule);
    nb_rig_record(rig, "o", y, accuracy);
    nb_rig_record(rig, "states", rule.states, accuracy);
    if (c->keeps_state)
        return;

    int64_t key_width = nb_delta_key_width(c->delta);
    nb_tensor d_gates = nb_tensor_cols(dx, width, gates.cols);
    NB_RIG_RUN(rig, zero, dx);
    nb_rig_record(rig, "t", dx, NB_EXACT);
    NB_RIG_RUN(rig, delta_rule_backward, nb_tensor_cols(dx, 0, width), d_gates, dy, qkv, gates,
               &rule);
    nb_rig_record(rig, "dq", nb_tensor_cols(dx, 0, key_width), accuracy);
    nb_rig_record(rig, "dk", nb_tensor_cols(dx, key_width, key_width), accuracy);
    nb_rig_record(rig, "dv", nb_tensor_cols(dx, 2 * key_width, y.cols), accuracy);
    nb_rig_record(rig, "d_gates", d_gates, accuracy);
}
