/* Where an operation has a backward pass, its tensors are called x, y, dy and dx. */
#include "engine/rig/cases.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "engine/rig/repetition.h"
#include "kernels/fusions.h"

static const nb_tensor absent;

static nb_tensor main_input(nb_rig *rig, const nb_case *c, int64_t rows, int64_t cols)
{
    return nb_rig_scaled(rig, "x", rows, cols, c->amplitude > 0 ? c->amplitude : 1);
}

static void prepare(nb_rig *rig, const nb_case *c)
{
    if (c->prepare)
        c->prepare(rig, c->context);
}

/* For a tensor with a row or a value for each token. */
static nb_tensor per_token(nb_rig *rig, const nb_case *c, nb_tensor t)
{
    return c->repeated_tokens && t.data ? nb_repeat_tokens(rig, t, c->repeated_tokens, false) : t;
}

static nb_tensor random_rows(nb_rig *rig, const nb_case *c, const char *name, int64_t cols)
{
    return per_token(rig, c, nb_rig_random(rig, name, c->tokens, cols));
}

static void record_rows(nb_rig *rig, const nb_case *c, const char *name, nb_tensor output,
                        nb_accuracy accuracy)
{
    (c->repeated_tokens ? nb_rig_record_repeated : nb_rig_record)(rig, name, output, accuracy);
}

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

/* A kernel that works in place is given a copy, so that the original can still be read. */
static void start_as_copy(nb_rig *rig, nb_tensor y, nb_tensor x)
{
    NB_RIG_RUN(rig, copy, y, x);
    nb_rig_record(rig, "y", y, NB_EXACT);
}

static int64_t row_width(const nb_case *c)
{
    return c->width * NB_MAX(c->run_count, 1);
}

void nb_case_rms_norm(nb_rig *rig, const nb_case *c)
{
    const float eps = 1e-5F;
    nb_weight w = nb_rig_weight(rig, c->format, 1, c->width);
    w.cols = c->width;
    nb_tensor x = main_input(rig, c, c->tokens, row_width(c));
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, x.cols);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, x.cols);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, x.cols);
    nb_tensor residual = nb_rig_random(rig, "residual", c->tokens, x.cols);
    nb_tensor other_residual = nb_rig_random(rig, "other residual", c->tokens, x.cols);
    prepare(rig, c);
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

static int64_t total_outputs(const nb_case *c)
{
    int64_t total = 0;
    for (int p = 0; p < NB_MAX_LINEAR_PARTS; p++)
        total += c->outputs[p];
    return total;
}

static nb_linear make_linear(nb_rig *rig, const nb_case *c)
{
    nb_linear linear = {.lora_scale = 0.3F, .spare_cols = c->spare_cols};
    for (int p = 0; p < NB_MAX_LINEAR_PARTS && c->outputs[p] > 0; p++) {
        nb_linear_part *part = &linear.parts[linear.part_count++];
        nb_weight_format format = c->bf16_parts >> p & 1 ? NB_WEIGHT_BF16 : c->format;
        part->weight = nb_rig_scaled_weight(rig, format, c->scales, c->outputs[p], c->width);
        part->bias =
            nb_rig_weight(rig, c->has_bias ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT, 1, c->outputs[p]);
        part->dropout_site = 7 + (uint32_t)p;
        if (c->rank == 0 || c->unadapted_parts >> p & 1)
            continue;
        part->a = nb_rig_random(rig, "a", c->rank, c->width);
        part->b = nb_rig_random(rig, "b", c->outputs[p], c->rank);
        part->a_gradient = nb_rig_floats(rig, "da", c->rank, c->width, 1);
        part->b_gradient = nb_rig_floats(rig, "db", c->outputs[p], c->rank, 1);
    }
    return linear;
}

static nb_dropout make_dropout(nb_rig *rig, const nb_case *c)
{
    if (c->dropout == 0)
        return (nb_dropout){0};
    int64_t *keys = nb_alloc((size_t)c->tokens, sizeof *keys);
    for (int64_t t = 0; t < c->tokens; t++)
        keys[t] = (int64_t)nb_mix(3, (uint64_t)t);
    nb_dropout dropout = {c->dropout, nb_rig_upload(rig, "keys", NB_I64, 1, c->tokens, keys)};
    free(keys);
    dropout.token_keys = per_token(rig, c, dropout.token_keys);
    return dropout;
}

/* The last `spare_cols` of t, which may be none. */
static nb_tensor split_off(nb_tensor *t, int64_t spare_cols)
{
    t->cols -= spare_cols;
    nb_tensor spare = {nb_tensor_at(*t, 0, t->cols), t->dtype, t->rows, spare_cols, t->stride};
    return spare_cols > 0 ? spare : absent;
}

/* A linear, and what its x is made from. */
typedef struct {
    nb_linear linear;
    nb_dropout dropout;
    nb_weight norm;
    nb_tensor source, x, u, residual, y;
    nb_tensor beside_x;
} linear_call;

static linear_call make_linear_call(nb_rig *rig, const nb_case *c)
{
    linear_call l = {.linear = make_linear(rig, c)};
    int64_t outputs = total_outputs(c), ranks = (int64_t)l.linear.part_count * c->rank;
    l.dropout = make_dropout(rig, c);
    l.x = per_token(rig, c, main_input(rig, c, c->tokens, c->width + c->spare_cols));
    l.beside_x = split_off(&l.x, c->spare_cols);
    l.u = ranks > 0 ? random_rows(rig, c, "u", ranks) : absent;
    l.residual = c->has_residual ? random_rows(rig, c, "residual", outputs) : absent;
    l.y = c->has_fp32_output ? nb_rig_floats(rig, "y", c->tokens, outputs, 1)
                             : random_rows(rig, c, "y", outputs);
    if (c->source == NB_FROM_NORM) {
        NB_ASSERT(!c->has_residual);
        l.norm = nb_rig_weight(rig, NB_WEIGHT_BF16, 1, c->width);
        l.source = random_rows(rig, c, "source", c->width);
    } else if (c->source == NB_FROM_GLU) {
        l.source = per_token(rig, c, nb_rig_scaled(rig, "source", c->tokens, 2 * c->width, 3));
    }
    return l;
}

static nb_norm_linear after_norm(const linear_call *l)
{
    return (nb_norm_linear){l->y, l->u, l->x, l->source, l->norm, 1e-5F, l->linear, l->dropout};
}

static nb_glu_linear after_glu(const linear_call *l, const nb_case *c)
{
    return (nb_glu_linear){l->y,        l->u,      l->x,       l->source,
                           l->residual, l->linear, l->dropout, c->activation};
}

static void linear_forward(nb_rig *rig, const nb_case *c, const linear_call *l)
{
    if (c->source == NB_FROM_NOWHERE) {
        NB_RIG_RUN(rig, linear, l->y, l->u, l->x, l->residual, &l->linear, &l->dropout);
    } else if (c->source == NB_FROM_NORM) {
        const nb_norm_linear run = after_norm(l);
        if (nb_rig_watch(rig, "norm_linear"))
            nb_norm_linear_forward(rig->kernels, rig->stream, &run);
    } else {
        const nb_glu_linear run = after_glu(l, c);
        if (nb_rig_watch(rig, "glu_linear"))
            nb_glu_linear_forward(rig->kernels, rig->stream, &run);
    }
    for (int p = 0; l->u.data && p < l->linear.part_count; p++)
        record_rows(rig, c, "u", nb_tensor_cols(l->u, (int64_t)p * c->rank, c->rank),
                    l->linear.parts[p].a.data ? NB_ROUNDED_INSIDE : NB_OPAQUE);
    record_rows(rig, c, "y", l->y, NB_ROUNDED_INSIDE);
    record_rows(rig, c, "the spare columns", l->beside_x, NB_OPAQUE);
    if (c->source != NB_FROM_NOWHERE)
        record_rows(rig, c, "the linear's x", l->x, NB_OPAQUE);
}

/* The backward pass of the linear and of the operation that makes its x. */
static void go_back_to_source(nb_rig *rig, const nb_case *c, const linear_call *l, nb_tensor dx,
                              nb_tensor dy)
{
    if (c->source == NB_FROM_NORM) {
        nb_tensor gradient = random_rows(rig, c, "gradient", c->width);
        const nb_norm_linear run = after_norm(l);
        if (nb_rig_watch(rig, "norm_linear_backward"))
            nb_norm_linear_backward(rig->kernels, rig->stream, gradient, dx, dy, &run);
        record_rows(rig, c, "dx", gradient, NB_ROUNDED_INSIDE);
    } else {
        const nb_glu_linear run = after_glu(l, c);
        if (nb_rig_watch(rig, "glu_linear_backward"))
            nb_glu_linear_backward(rig->kernels, rig->stream, dx, dy, &run);
        record_rows(rig, c, "gate_up", l->source, NB_ROUNDED_INSIDE);
    }
    record_rows(rig, c, "the linear's x", l->x, NB_OPAQUE);
    record_rows(rig, c, "the linear's dx", dx, NB_OPAQUE);
}

void nb_case_linear(nb_rig *rig, const nb_case *c)
{
    linear_call l = make_linear_call(rig, c);
    bool goes_back = !c->has_fp32_output && !c->skips_backward;
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, total_outputs(c) + c->spare_cols);
    if (goes_back && c->repeated_tokens)
        dy = nb_repeat_tokens(rig, dy, c->repeated_tokens, true);
    nb_tensor beside_dy = split_off(&dy, c->spare_cols);
    nb_tensor dx = goes_back && !c->skips_dx ? random_rows(rig, c, "dx", c->width) : absent;
    prepare(rig, c);
    if (!c->has_fp32_output || c->rank > 0) /* a linear for logits is never prepared */
        nb_rig_prepare(rig, &l.linear, c->keeps_decoded);

    linear_forward(rig, c, &l);
    if (!goes_back)
        return;
    if (c->source == NB_FROM_NOWHERE) {
        NB_RIG_RUN(rig, linear_backward, dx, dy, l.x, l.u, &l.linear, &l.dropout);
        record_rows(rig, c, "dx", dx, NB_ROUNDED_INSIDE);
    } else {
        go_back_to_source(rig, c, &l, dx, dy);
    }
    record_rows(rig, c, "the spare columns", beside_dy, NB_OPAQUE);
    for (int p = 0; p < l.linear.part_count; p++) {
        nb_rig_record(rig, "a_gradient", l.linear.parts[p].a_gradient, NB_ROUNDED_INSIDE);
        nb_rig_record(rig, "b_gradient", l.linear.parts[p].b_gradient, NB_ROUNDED_INSIDE);
    }
}

/* The device is compared with itself and not with a twin, because in FP8 a difference in the last
 * bit of gate or up can round down's input to another code, which no allowance would cover. */
void nb_case_mlp(nb_rig *rig, const nb_case *c)
{
    nb_case first = *c, second = *c;
    first.source = NB_FROM_NORM;
    second.width = c->outputs[0];
    second.outputs[0] = c->width;
    second.outputs[1] = 0;
    second.unadapted_parts = 0;
    linear_call gate_up = make_linear_call(rig, &first), down = make_linear_call(rig, &second);
    nb_rig_prepare(rig, &gate_up.linear, c->keeps_decoded);
    nb_rig_prepare(rig, &down.linear, c->keeps_decoded);
    down.source = gate_up.y;
    down.residual = gate_up.source;
    const nb_norm_linear first_run = after_norm(&gate_up);
    const nb_glu_linear second_run = after_glu(&down, c);
    const nb_tensor undefined[] = {gate_up.x, gate_up.beside_x, down.x, down.beside_x};
    const nb_tensor outputs[] = {gate_up.y, gate_up.u, down.u, down.y};
    const char *const names[] = {"gate_up", "u_gate_up", "u_down", "y"};

    for (int is_fused = 1; is_fused >= 0 && nb_rig_watch(rig, "mlp"); is_fused--) {
        if (is_fused) {
            nb_mlp_forward(rig->kernels, rig->stream, &first_run, &second_run);
        } else {
            nb_norm_linear_forward(rig->kernels, rig->stream, &first_run);
            nb_glu_linear_forward(rig->kernels, rig->stream, &second_run);
        }
        for (size_t i = 0; i < NB_COUNT(undefined); i++)
            nb_rig_record(rig, "an input", undefined[i], NB_OPAQUE);
        for (size_t i = 0; i < NB_COUNT(outputs); i++) {
            if (is_fused)
                nb_rig_record(rig, names[i], outputs[i], NB_OPAQUE);
            else
                nb_rig_require_unchanged(rig, names[i], outputs[i]);
        }
    }
}

static nb_rope make_rope(nb_rig *rig, const nb_case *c)
{
    enum { POSITIONS = 11 };
    nb_rope rope = {c->head_count, c->kv_head_count, c->head_size, .norm_eps = 1e-6F};
    rope.q_norm = nb_rig_weight(rig, c->format, 1, c->head_size);
    rope.k_norm = nb_rig_weight(rig, c->format, 1, c->head_size);
    rope.positions = nb_rig_indices(rig, "positions", c->tokens, POSITIONS);
    rope.rotations = nb_rig_floats(rig, "rotations", POSITIONS,
                                   c->rotary_size ? c->rotary_size : c->head_size, 1);
    return rope;
}

void nb_case_rope(nb_rig *rig, const nb_case *c)
{
    nb_rope rope = make_rope(rig, c);
    int64_t width = (int64_t)(c->head_count + c->kv_head_count) * c->head_size;
    nb_tensor x = main_input(rig, c, c->tokens, width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, width);
    prepare(rig, c);
    NB_RIG_RUN(rig, rope, y, x, &rope);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);
    start_as_copy(rig, dx, dy);
    NB_RIG_RUN(rig, rope_backward, dx, x, &rope);
    nb_rig_record(rig, "gradient", dx, NB_ROUNDED_ONCE);
}

static int32_t longest_example(const nb_case *c)
{
    int32_t longest = 0;
    for (int e = 0; e < NB_CASE_MAX_EXAMPLES; e++)
        longest = NB_MAX(longest, c->lengths[e]);
    return longest;
}

static nb_tensor example_starts(nb_rig *rig, const nb_case *c)
{
    int32_t starts[NB_CASE_MAX_EXAMPLES + 1] = {0};
    int count = 0;
    for (; count < NB_CASE_MAX_EXAMPLES && c->lengths[count] > 0; count++)
        starts[count + 1] = starts[count] + c->lengths[count];
    NB_ASSERT(starts[count] == c->tokens);
    return nb_rig_upload(rig, "starts", NB_I32, 1, count + 1, starts);
}

static nb_attention make_attention(nb_rig *rig, const nb_case *c)
{
    return (nb_attention){
        NB_HEADS(c->head_count, c->kv_head_count, c->head_size),
        .window = c->window,
        .example_starts = example_starts(rig, c),
        .longest_example = longest_example(c),
        .cached_count = c->cached_count,
        .softmax_scale = c->softmax_scale > 0 ? c->softmax_scale : 1 / sqrtf((float)c->head_size),
    };
}

/* x holds q, k and v side by side, as a linear leaves them. */
void nb_case_attention(nb_rig *rig, const nb_case *c)
{
    nb_attention attention = make_attention(rig, c);
    int64_t q_width = (int64_t)c->head_count * c->head_size;
    int64_t kv_width = (int64_t)c->kv_head_count * c->head_size;
    nb_tensor x = main_input(rig, c, c->cached_count + c->tokens, q_width + 2 * kv_width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, q_width);
    nb_tensor log_sums = nb_rig_floats(rig, "log_sums", c->tokens, c->head_count, 1);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, q_width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, x.cols);
    prepare(rig, c);

    nb_tensor q = nb_tensor_rows(nb_tensor_cols(x, 0, q_width), c->cached_count, c->tokens);
    nb_tensor k = nb_tensor_cols(x, q_width, kv_width);
    nb_tensor v = nb_tensor_cols(x, q_width + kv_width, kv_width);
    nb_tensor qk = nb_tensor_cols(x, 0, q_width + kv_width);
    nb_rope_attention run = {
        .o = y, .log_sums = log_sums, .qk = qk, .v = v, .attention = attention};
    if (c->goes_through_rope) {
        run.rope = make_rope(rig, c);
        run.x = nb_rig_random(rig, "unrotated", c->tokens, qk.cols);
        if (nb_rig_watch(rig, "rope_attention"))
            nb_rope_attention_forward(rig->kernels, rig->stream, &run);
        nb_rig_record(rig, "the rotated q and k", qk, NB_OPAQUE);
    } else {
        NB_RIG_RUN(rig, attention, y, log_sums, q, k, v, &attention);
    }
    nb_rig_record(rig, "o", y, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "log_sums", log_sums, NB_OPAQUE);
    if (c->skips_backward)
        return;

    nb_tensor dq = nb_tensor_cols(dx, 0, q_width), dk = nb_tensor_cols(dx, q_width, kv_width);
    nb_tensor dv = nb_tensor_cols(dx, q_width + kv_width, kv_width);
    if (c->goes_through_rope) {
        NB_RIG_RUN(rig, rope, qk, run.x, &run.rope);
        nb_rig_record(rig, "y", qk, NB_ROUNDED_ONCE);
        if (nb_rig_watch(rig, "rope_attention_backward"))
            nb_rope_attention_backward(rig->kernels, rig->stream, nb_tensor_cols(dx, 0, qk.cols),
                                       dv, dy, &run);
    } else {
        NB_RIG_RUN(rig, attention_backward, dq, dk, dv, dy, y, log_sums, q, k, v, &attention);
    }
    /* With a single key, dq and dk are rounding noise, and need dv beside them for a scale. */
    if (attention.longest_example == 1 || attention.window == 1) {
        nb_rig_record(rig, "dq, dk and dv", dx, NB_ROUNDED_INSIDE);
        return;
    }
    nb_rig_record(rig, "dq", dq, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "dk", dk, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "dv", dv, NB_ROUNDED_INSIDE);
}

static nb_tensor positions(nb_rig *rig, const nb_case *c)
{
    int32_t *values = nb_alloc((size_t)c->tokens, sizeof *values), count = 0;
    for (int e = 0; e < NB_CASE_MAX_EXAMPLES; e++)
        for (int32_t position = 0; position < c->lengths[e]; position++)
            values[count++] = c->cached_count + position;
    nb_tensor uploaded = nb_rig_upload(rig, "positions", NB_I32, 1, c->tokens, values);
    free(values);
    return uploaded;
}

void nb_case_convolve(nb_rig *rig, const nb_case *c)
{
    nb_convolution convolution = {.taps = nb_rig_weight(rig, c->format, c->width, c->tap_count)};
    convolution.positions = positions(rig, c);
    int64_t earlier_count = NB_MIN(c->cached_count, c->tap_count - 1);
    nb_tensor x = main_input(rig, c, earlier_count + c->tokens, c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, c->width);
    nb_tensor used_dy = nb_rig_random(rig, "used dy", c->tokens, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, c->width);
    prepare(rig, c);
    NB_RIG_RUN(rig, convolve, y, x, &convolution);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);
    if (c->skips_backward)
        return;
    start_as_copy(rig, used_dy, dy);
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
    nb_delta_rule rule = {c->delta, .longest_example = longest_example(c),
                          .resumes = c->cached_count > 0};
    rule.decay_logs = decay_logs(rig, c->delta.value_head_count);
    rule.step_biases = nb_rig_weight(rig, NB_WEIGHT_BF16, 1, head_count);
    rule.example_starts = example_starts(rig, c);
    if (c->keeps_state)
        rule.state =
            nb_rig_floats(rig, "state", head_count * c->delta.key_size, c->delta.value_size, 1);
    nb_tensor x = main_input(rig, c, c->tokens, NB_ROUND_UP(width + 2 * head_count, 8));
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, nb_delta_value_width(c->delta));
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, y.cols);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, x.cols);
    prepare(rig, c);

    nb_tensor qkv = nb_tensor_cols(x, 0, width), gates = nb_tensor_cols(x, width, 2 * head_count);
    NB_RIG_RUN(rig, delta_rule, y, qkv, gates, &rule);
    nb_rig_record(rig, "o", y, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "state", rule.state, NB_ROUNDED_INSIDE);
    if (c->keeps_state)
        return;

    int64_t key_width = nb_delta_key_width(c->delta);
    nb_tensor d_gates = nb_tensor_cols(dx, width, gates.cols);
    NB_RIG_RUN(rig, zero, dx);
    nb_rig_record(rig, "t", dx, NB_EXACT);
    NB_RIG_RUN(rig, delta_rule_backward, nb_tensor_cols(dx, 0, width), d_gates, dy, qkv, gates,
               &rule);
    nb_rig_record(rig, "dq", nb_tensor_cols(dx, 0, key_width), NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "dk", nb_tensor_cols(dx, key_width, key_width), NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "dv", nb_tensor_cols(dx, 2 * key_width, y.cols), NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "d_gates", d_gates, NB_ROUNDED_INSIDE);
}

void nb_case_glu(nb_rig *rig, const nb_case *c)
{
    nb_tensor x = main_input(rig, c, c->tokens, 2 * c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, 2 * c->width);
    prepare(rig, c);
    nb_tensor gate = nb_tensor_cols(x, 0, c->width), up = nb_tensor_cols(x, c->width, c->width);
    nb_tensor d_gate = nb_tensor_cols(dx, 0, c->width);
    nb_tensor d_up = nb_tensor_cols(dx, c->width, c->width);
    NB_RIG_RUN(rig, glu, y, gate, up, c->activation);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);

    start_as_copy(rig, dx, x);
    NB_RIG_RUN(rig, glu_backward, d_gate, d_up, dy, d_gate, d_up, c->activation);
    nb_rig_record(rig, "d_gate", d_gate, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "d_up", d_up, NB_ROUNDED_ONCE);
    start_as_copy(rig, d_up, dy);
    NB_RIG_RUN(rig, glu_backward, d_gate, d_up, d_up, gate, up, c->activation);
    nb_rig_record(rig, "d_gate", d_gate, NB_ROUNDED_ONCE);
    nb_rig_record(rig, "d_up", d_up, NB_ROUNDED_ONCE);
}

void nb_case_head_loss(nb_rig *rig, const nb_case *c)
{
    const float scale = 0.25F;
    nb_weight head = nb_rig_scaled_weight(rig, c->format, c->scales, c->vocab_size, c->width);
    nb_tensor labels = per_token(rig, c, nb_rig_indices(rig, "labels", c->tokens, c->vocab_size));
    nb_tensor x = per_token(rig, c, main_input(rig, c, c->tokens, c->width));
    nb_tensor y = per_token(rig, c, nb_rig_floats(rig, "y", 1, c->tokens, 1));
    nb_tensor dy = nb_rig_floats(rig, "dy", 1, c->tokens, 1); /* what the scale stands for */
    for (int64_t t = 0; t < c->tokens; t++)
        nb_rig_set(rig, dy, 0, t, scale);
    nb_tensor dx = c->skips_dx ? absent : random_rows(rig, c, "dx", c->width);
    prepare(rig, c);
    NB_RIG_RUN(rig, head_loss, y, dx, x, &head, labels, scale, c->logit_cap);
    record_rows(rig, c, "losses", y,
                c->format == NB_WEIGHT_BF16 ? NB_ROUNDED_ONCE : NB_ROUNDED_INSIDE);
    record_rows(rig, c, "dx", dx, NB_ROUNDED_INSIDE);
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

nb_kernel_limits nb_case_limits(const nb_case *c)
{
    if (c->run == nb_case_accumulate)
        return (nb_kernel_limits){0};
    int64_t token_count = NB_MAX(c->tokens, c->repeated_tokens);
    return (nb_kernel_limits){
        .token_count = token_count,
        .key_count = c->cached_count + longest_example(c),
        .feature_count = NB_MAX(row_width(c), total_outputs(c)),
        .hidden_size = c->width,
        .vocab_size = c->vocab_size,
        .loss_row_count = c->run == nb_case_head_loss ? token_count : 0,
        .head_count = c->head_count,
        .kv_head_count = c->kv_head_count,
        .head_size = c->head_size,
        .delta = c->delta,
        .rank = c->rank,
    };
}

void nb_case_run_on(nb_rig *rig, const nb_case *c)
{
    c->run(rig, c);
    nb_rig_watch(rig, NULL);
}

nb_rig nb_case_run(const nb_case *c, nb_rig_target target)
{
    nb_kernel_limits limits = nb_case_limits(c);
    nb_rig rig = nb_rig_open(target, &limits);
    nb_case_run_on(&rig, c);
    return rig;
}
