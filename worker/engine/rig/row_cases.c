/* The cases of the operations that work along rows, and of the loss. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "engine/rig/case_tensors.h"

static const nb_tensor absent;

void nb_case_moves(nb_rig *rig, const nb_case *c)
{
    const int32_t picks[] = {(int32_t)c->tokens - 1, 0, 1};
    nb_weight table = nb_rig_scaled_weight(rig, c->format, c->scales, c->vocab_size, c->width);
    nb_tensor tokens = nb_rig_indices(rig, "tokens", c->tokens, c->vocab_size);
    nb_tensor rows = nb_rig_upload(rig, "rows", NB_I32, 1, NB_COUNT(picks), picks);
    nb_tensor floats = nb_rig_floats(rig, "floats", c->tokens, c->width, 1);
    nb_tensor x = nb_rig_random(rig, "x", c->tokens, c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor gathered = nb_rig_random(rig, "gathered", rows.cols, c->width);

    NB_RIG_RUN(rig, embed, x, &table, tokens);
    nb_rig_record(rig, "y", x, NB_EXACT);
    NB_RIG_RUN(rig, gather_rows, gathered, x, rows);
    nb_rig_record(rig, "y", gathered, NB_EXACT);
    NB_RIG_RUN(rig, scatter_rows, y, gathered, rows);
    nb_rig_record(rig, "y", y, NB_EXACT);
    NB_RIG_RUN(rig, move_rows, y, x, nb_tensor_cols(rows, 0, 2), nb_tensor_cols(rows, 1, 2));
    nb_rig_record(rig, "y", y, NB_EXACT);
    NB_RIG_RUN(rig, copy, y, x);
    nb_rig_record(rig, "y", y, NB_EXACT);
    NB_RIG_RUN(rig, copy, y, floats);
    nb_rig_record(rig, "y", y, NB_EXACT);
    NB_RIG_RUN(rig, zero, y);
    nb_rig_record(rig, "t", y, NB_EXACT);
    NB_RIG_RUN(rig, zero, tokens);
    nb_rig_record(rig, "t", tokens, NB_EXACT);
}

void nb_case_scaling(nb_rig *rig, const nb_case *c)
{
    nb_tensor x = nb_rig_random(rig, "x", c->tokens, c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor weights = nb_rig_floats(rig, "weights", 1, c->tokens, 3);
    nb_tensor sum = nb_rig_random(rig, "sum", c->tokens, c->width);
    nb_tensor addend = nb_rig_random(rig, "addend", c->tokens, c->width);
    NB_RIG_RUN(rig, scale, x, 12 / 0.22F);
    nb_rig_record(rig, "x", x, NB_ROUNDED_ONCE);
    NB_RIG_RUN(rig, scale_rows, y, weights);
    nb_rig_record(rig, "x", y, NB_ROUNDED_ONCE);
    NB_RIG_RUN(rig, add, sum, addend);
    nb_rig_record(rig, "y", sum, NB_EXACT);
}

void nb_case_zip(nb_rig *rig, const nb_case *c)
{
    nb_tensor zipped =
        nb_rig_random(rig, "zipped", c->tokens, 2 * (int64_t)c->head_count * c->head_size);
    nb_tensor unzipped = nb_rig_random(rig, "unzipped", c->tokens, zipped.cols);
    NB_RIG_RUN(rig, unzip_heads, zipped, c->head_size);
    nb_rig_record(rig, "x", zipped, NB_EXACT);
    NB_RIG_RUN(rig, zip_heads, unzipped, c->head_size);
    nb_rig_record(rig, "x", unzipped, NB_EXACT);
}

void nb_case_rms_norm(nb_rig *rig, const nb_case *c)
{
    const float eps = 1e-5F;
    nb_weight w = nb_rig_weight(rig, c->format, 1, c->width);
    w.cols = c->width;
    nb_tensor x = nb_case_input(rig, c, c->tokens, nb_case_row_width(c));
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, x.cols);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, x.cols);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, x.cols);
    nb_tensor residual = nb_rig_random(rig, "residual", c->tokens, x.cols);
    nb_tensor other_residual = nb_rig_random(rig, "other residual", c->tokens, x.cols);
    nb_case_prepare(rig, c);
    const struct {
        nb_tensor y, residual, dx, d_residual;
    } calls[] = {{y, residual, dx, residual},
                 {residual, residual, other_residual, other_residual},
                 {y, absent, dx, absent}};
    for (size_t i = 0; i < NB_COUNT(calls); i++) {
        NB_RIG_RUN(rig, rms_norm, calls[i].y, x, calls[i].residual, &w, eps);
        nb_rig_record(rig, "y", calls[i].y, NB_ROUNDED_ONCE);
        NB_RIG_RUN(rig, rms_norm_backward, calls[i].dx, dy, x, calls[i].d_residual, &w, eps);
        nb_rig_record(rig, "dx", calls[i].dx, NB_ROUNDED_ONCE);
    }
}

void nb_case_glu(nb_rig *rig, const nb_case *c)
{
    nb_tensor x = nb_case_input(rig, c, c->tokens, 2 * c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, 2 * c->width);
    nb_case_prepare(rig, c);
    nb_tensor gate = nb_tensor_cols(x, 0, c->width), up = nb_tensor_cols(x, c->width, c->width);
    nb_tensor d_gate = nb_tensor_cols(dx, 0, c->width);
    nb_tensor d_up = nb_tensor_cols(dx, c->width, c->width);
    NB_RIG_RUN(rig, glu, y, gate, up, c->activation);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);

    nb_start_as_copy(rig, dx, x);
    NB_RIG_RUN(rig, glu_backward, d_gate, d_up, dy, d_gate, d_up, c->activation);
    nb_rig_record(rig, "d_gate", d_gate, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "d_up", d_up, NB_ROUNDED_ONCE);
    nb_start_as_copy(rig, d_up, dy);
    NB_RIG_RUN(rig, glu_backward, d_gate, d_up, d_up, gate, up, c->activation);
    nb_rig_record(rig, "d_gate", d_gate, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "d_up", d_up, NB_ROUNDED_ONCE);
}

void nb_case_head_loss(nb_rig *rig, const nb_case *c)
{
    const float scale = 0.25F;
    nb_weight head = nb_rig_scaled_weight(rig, c->format, c->scales, c->vocab_size, c->width);
    nb_tensor labels =
        nb_case_per_token(rig, c, nb_rig_indices(rig, "labels", c->tokens, c->vocab_size));
    nb_tensor x = nb_case_per_token(rig, c, nb_case_input(rig, c, c->tokens, c->width));
    nb_tensor y = nb_case_per_token(rig, c, nb_rig_floats(rig, "y", 1, c->tokens, 1));
    nb_tensor dy = nb_rig_floats(rig, "dy", 1, c->tokens, 1); /* what the scale stands for */
    for (int64_t t = 0; t < c->tokens; t++)
        nb_rig_set(rig, dy, 0, t, scale);
    nb_tensor dx = c->skips_dx ? absent : nb_case_rows(rig, c, "dx", c->width);
    nb_case_prepare(rig, c);
    NB_RIG_RUN(rig, head_loss, y, dx, x, &head, labels, scale, c->logit_cap);
    nb_case_record_rows(rig, c, "losses", y,
                        c->format == NB_WEIGHT_BF16 ? NB_ROUNDED_ONCE : NB_ROUNDED_INSIDE);
    nb_case_record_rows(rig, c, "dx", dx, NB_ROUNDED_INSIDE);
}

/* Only about this many words of a row are likely at all. Among more, a draw would too often fall
 * within rounding of the border between two. */
enum { LIKELY_WORDS = 64 };

/* In quarters, so that some are equal. */
static float random_logit(nb_random *random, int32_t vocab_size)
{
    bool is_likely = nb_random_below(random, (uint64_t)vocab_size) < LIKELY_WORDS;
    return is_likely ? roundf(40 * nb_random_unit(random)) / 4 - 3 : -1000;
}

void nb_case_sample(nb_rig *rig, const nb_case *c)
{
    const int64_t cols = NB_ROUND_UP((int64_t)c->vocab_size, 8);
    float *values = nb_alloc((size_t)(c->tokens * cols), sizeof *values);
    for (int64_t i = 0; i < c->tokens * cols; i++)
        values[i] =
            i % cols < c->vocab_size ? random_logit(&rig->random, (int32_t)c->vocab_size) : NAN;
    nb_tensor logits = nb_rig_upload(rig, "logits", NB_F32, c->tokens, cols, values);
    for (int64_t t = 0; t < c->tokens; t++)
        values[t] = nb_random_unit(&rig->random);
    nb_tensor uniforms = nb_rig_upload(rig, "uniforms", NB_F32, 1, c->tokens, values);
    free(values);
    nb_tensor tokens = nb_rig_indices(rig, "tokens", c->tokens, c->vocab_size);
    const nb_sampler samplers[] = {{c->logit_cap, 0, 0, 1},      {c->logit_cap, 1.5F, 0, 1},
                                   {c->logit_cap, 9, 7, 1},      {c->logit_cap, 2, 0, 0.61F},
                                   {c->logit_cap, 5, 40, 0.77F}, {c->logit_cap, 1, 0, 0}};
    for (size_t i = 0; i < NB_COUNT(samplers); i++) {
        NB_RIG_RUN(rig, sample, tokens, logits, c->vocab_size, uniforms, &samplers[i]);
        nb_rig_record(rig, "tokens", tokens, NB_EXACT);
    }
}

void nb_case_accumulate(nb_rig *rig, const nb_case *c)
{
    int64_t *zeros = nb_alloc((size_t)c->width, sizeof *zeros);
    nb_tensor sum = nb_rig_upload(rig, "sum", NB_I64, 1, c->width, zeros);
    nb_tensor fault = nb_rig_upload(rig, "fault", NB_I32, 1, 1, zeros);
    free(zeros);
    for (int exponent = -38; exponent < 20; exponent += 8) {
        nb_tensor gradient = nb_rig_floats(rig, "gradient", 1, c->width, ldexpf(1, exponent));
        NB_RIG_RUN(rig, accumulate, sum, fault, gradient, c->amplitude);
        nb_rig_record(rig, "sum", sum, NB_EXACT);
        nb_rig_record(rig, "fault", fault, NB_EXACT);
    }
    NB_RIG_RUN(rig, zero, sum);
    nb_rig_record(rig, "t", sum, NB_EXACT);
}
