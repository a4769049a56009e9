/* The cases of the operations that only DoRA, a trained head or trained tokens need. */
#include "base/macros.h"
#include "engine/rig/case_tensors.h"

static const nb_tensor absent;

static nb_tensor make_outputs(nb_rig *rig, const nb_case *c, const char *name)
{
    return c->has_fp32_output ? nb_rig_floats(rig, name, c->tokens, c->outputs[0], 1)
                              : nb_rig_random(rig, name, c->tokens, c->outputs[0]);
}

static void check_scales(nb_rig *rig, const nb_case *c)
{
    int64_t count = c->outputs[0];
    nb_linear_part part = {.weight =
                               nb_rig_scaled_weight(rig, c->format, c->scales, count, c->width)};
    part.a = nb_rig_random(rig, "a", c->rank, c->width);
    part.b = nb_rig_random(rig, "b", count, c->rank);
    part.dora.magnitudes = nb_rig_floats(rig, "magnitudes", 1, count, 3);
    part.dora.scales = nb_rig_floats(rig, "new scales", 1, count, 1);
    part.dora.inverse_norms = nb_rig_floats(rig, "new inverse norms", 1, count, 1);
    nb_tensor products = nb_rig_floats(rig, "products", c->rank, count, 1);
    /* Too small a factor for random products to bring a sum of squares near zero. */
    NB_RIG_RUN(rig, dora_scales, &part, products, 0.02F * (float)c->width / (float)c->rank);
    nb_rig_record(rig, "scales", part.dora.scales, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "inverse_norms", part.dora.inverse_norms, NB_ROUNDED_ONCE);
}

static void check_dropout(nb_rig *rig, const nb_case *c)
{
    const nb_dropout dropout = nb_case_dropout(rig, c);
    nb_tensor x = nb_rig_random(rig, "undropped", c->tokens, c->width);
    nb_tensor y = nb_rig_random(rig, "dropped", c->tokens, c->width);
    nb_tensor sum = nb_rig_random(rig, "sum", c->tokens, c->width);
    NB_RIG_RUN(rig, drop, y, x, absent, &dropout, 5, false);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);
    NB_RIG_RUN(rig, drop, sum, x, sum, &dropout, 6, true);
    nb_rig_record(rig, "y", sum, NB_ROUNDED_ONCE);
}

void nb_case_dora(nb_rig *rig, const nb_case *c)
{
    int64_t count = c->outputs[0];
    bool has_rest = c->dropout > 0;
    nb_linear_part part = {
        .bias = nb_rig_weight(rig, c->has_bias ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT, 1, count)};
    part.dora.scales = nb_rig_floats(rig, "scales", 1, count, 2);
    part.dora.inverse_norms = nb_rig_floats(rig, "inverse norms", 1, count, 1);
    part.dora.gradient = nb_rig_floats(rig, "gradient", 1, count, 1);
    nb_tensor z = make_outputs(rig, c, "x"), y = make_outputs(rig, c, "y");
    nb_tensor residual =
        c->has_residual ? nb_rig_random(rig, "residual", c->tokens, count) : absent;
    nb_tensor kept_z = make_outputs(rig, c, "kept z"),
              dy = nb_rig_random(rig, "dy", c->tokens, count);
    nb_tensor dz = c->has_fp32_output ? nb_rig_random(rig, "dx", c->tokens, count) : kept_z;
    nb_case_prepare(rig, c);

    NB_RIG_RUN(rig, dora, y, z, residual, &part, has_rest);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "z", z, NB_ROUNDED_ONCE);
    NB_RIG_RUN(rig, dora_backward, dz, has_rest ? dy : absent, dy, kept_z, &part.dora);
    nb_rig_record(rig, "dz", dz, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "d_rest", dy, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "gradient", part.dora.gradient, NB_ROUNDED_INSIDE);
    check_scales(rig, c);
    if (has_rest)
        check_dropout(rig, c);
}

static void check_product(nb_rig *rig, nb_tensor y, bool adds, nb_operand a, nb_operand b)
{
    NB_RIG_RUN(rig, multiply, y, adds, a, b);
    nb_rig_record(rig, "y", y, NB_ROUNDED_INSIDE);
}

void nb_case_multiply(nb_rig *rig, const nb_case *c)
{
    int64_t ranks = NB_ROUND_UP((int64_t)c->rank, 8), words = NB_ROUND_UP(c->vocab_size, 8);
    nb_tensor u = nb_tensor_cols(nb_rig_random(rig, "u", c->tokens, ranks), 0, c->rank);
    nb_tensor du = nb_tensor_cols(nb_rig_random(rig, "du", c->tokens, ranks), 0, c->rank);
    nb_tensor b = nb_rig_random(rig, "b", c->vocab_size, c->rank);
    nb_tensor db = nb_rig_floats(rig, "db", c->vocab_size, c->rank, 1);
    nb_tensor y = nb_tensor_cols(nb_rig_floats(rig, "y", c->tokens, words, 1), 0, c->vocab_size);
    nb_tensor dy = nb_tensor_cols(nb_rig_random(rig, "dy", c->tokens, words), 0, c->vocab_size);
    check_product(rig, y, true, (nb_operand){u, false}, (nb_operand){b, true});
    check_product(rig, du, false, (nb_operand){dy, false}, (nb_operand){b, false});
    check_product(rig, db, true, (nb_operand){dy, true}, (nb_operand){u, false});
}

void nb_case_token_rows(nb_rig *rig, const nb_case *c)
{
    const int32_t picks[] = {(int32_t)c->width - 1, 0, 2};
    nb_tensor cols = nb_rig_upload(rig, "cols", NB_I32, 1, NB_COUNT(picks), picks);
    nb_tensor rows = nb_rig_indices(rig, "rows", c->tokens, cols.cols);
    nb_tensor x = nb_rig_random(rig, "x", c->tokens, c->width);
    nb_tensor picked = nb_rig_random(rig, "picked", c->tokens, cols.cols);
    nb_tensor floats = nb_rig_floats(rig, "floats", c->tokens, c->width, 1);
    nb_tensor picked_floats = nb_rig_floats(rig, "picked floats", c->tokens, cols.cols, 1);
    nb_tensor sums = nb_rig_floats(rig, "sums", cols.cols, c->width, 1);
    NB_RIG_RUN(rig, add_to_rows, sums, x, rows);
    nb_rig_record(rig, "y", sums, NB_EXACT);
    NB_RIG_RUN(rig, swap_cols, picked, x, cols);
    nb_rig_record(rig, "y", picked, NB_EXACT);
    nb_rig_record(rig, "x", x, NB_EXACT);
    NB_RIG_RUN(rig, swap_cols, picked_floats, floats, cols);
    nb_rig_record(rig, "y", picked_floats, NB_EXACT);
    nb_rig_record(rig, "x", floats, NB_EXACT);
}

void nb_case_cross_entropy(nb_rig *rig, const nb_case *c)
{
    int64_t cols = NB_ROUND_UP(c->vocab_size, 8);
    nb_tensor labels = nb_rig_indices(rig, "labels", c->tokens, c->vocab_size);
    nb_tensor logits = nb_rig_floats(rig, "x", c->tokens, cols, c->amplitude);
    nb_tensor losses = nb_rig_floats(rig, "y", 1, c->tokens, 1);
    nb_tensor weights = nb_rig_floats(rig, "dy", 1, c->tokens, 2);
    nb_tensor d_logits = c->skips_dx ? absent : nb_rig_random(rig, "dx", c->tokens, cols);
    nb_case_prepare(rig, c);
    NB_RIG_RUN(rig, cross_entropy, losses, d_logits, logits, c->vocab_size, labels, weights, 1,
               c->logit_cap);
    nb_rig_record(rig, "losses", losses, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "d_logits", d_logits, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "logits", logits, NB_OPAQUE);
}
