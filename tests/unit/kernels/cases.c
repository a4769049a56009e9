/* Where an operation has a backward pass, its tensors are called x, y, dy and dx. */
#include "cases.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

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

void nb_case_moves(nb_rig *rig, const nb_case *c)
{
    const nb_kernels *k = rig->kernels;
    nb_weight table = nb_rig_weight(rig, c->format, c->vocab_size, c->width);
    nb_tensor tokens = nb_rig_indices(rig, "tokens", c->tokens, c->vocab_size);
    nb_tensor x = nb_rig_random(rig, "embedded", c->tokens, c->width);
    k->embed(rig->stream, x, &table, tokens);
    k->copy(rig->stream, nb_rig_random(rig, "copied", c->tokens, c->width), x);
    k->zero(rig->stream, nb_rig_random(rig, "zeroed", c->tokens, c->width));

    const int32_t picks[] = {(int32_t)c->tokens - 1, 0, 2};
    nb_tensor rows = nb_rig_upload(rig, "rows", NB_I32, 1, NB_COUNT(picks), picks);
    nb_tensor gathered = nb_rig_random(rig, "gathered", rows.cols, c->width);
    k->gather_rows(rig->stream, gathered, x, rows);
    k->scatter_rows(rig->stream, nb_rig_random(rig, "scattered", c->tokens, c->width), gathered,
                    rows);
}

void nb_case_rms_norm(nb_rig *rig, const nb_case *c)
{
    nb_weight w = nb_rig_weight(rig, c->format, 1, c->width);
    nb_tensor x = main_input(rig, c, c->tokens, c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, c->width);
    prepare(rig, c);
    rig->kernels->rms_norm(rig->stream, y, x, &w, 1e-5F);
    rig->kernels->rms_norm_backward(rig->stream, dx, dy, x, &w, 1e-5F);
}

static int64_t total_outputs(const nb_case *c)
{
    return c->outputs[0] + c->outputs[1] + c->outputs[2];
}

static nb_linear make_linear(nb_rig *rig, const nb_case *c)
{
    nb_linear linear = {.lora_scale = 0.3F};
    for (int p = 0; p < NB_MAX_LINEAR_PARTS && c->outputs[p] > 0; p++) {
        nb_linear_part *part = &linear.parts[linear.part_count++];
        part->weight = nb_rig_weight(rig, c->format, c->outputs[p], c->width);
        part->bias =
            nb_rig_weight(rig, c->has_bias ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT, 1, c->outputs[p]);
        part->dropout_site = 7 + (uint32_t)p;
        if (c->rank == 0 || c->unadapted_parts >> p & 1)
            continue;
        part->a = nb_rig_random(rig, "a", c->rank, c->width);
        part->b = nb_rig_random(rig, "b", c->outputs[p], c->rank);
        part->a_gradient = nb_rig_random(rig, "da", c->rank, c->width);
        part->b_gradient = nb_rig_random(rig, "db", c->outputs[p], c->rank);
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
    return dropout;
}

void nb_case_linear(nb_rig *rig, const nb_case *c)
{
    nb_linear linear = make_linear(rig, c);
    nb_dropout dropout = make_dropout(rig, c);
    int64_t outputs = total_outputs(c), hidden = (int64_t)linear.part_count * c->rank;
    nb_tensor x = main_input(rig, c, c->tokens, c->width);
    nb_tensor u = hidden > 0 ? nb_rig_random(rig, "u", c->tokens, hidden) : absent;
    nb_tensor residual =
        c->has_residual ? nb_rig_random(rig, "residual", c->tokens, outputs) : absent;
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, outputs);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, outputs);
    nb_tensor dx = c->skips_dx ? absent : nb_rig_random(rig, "dx", c->tokens, c->width);
    prepare(rig, c);
    rig->kernels->linear(rig->stream, y, u, x, residual, &linear, &dropout);
    rig->kernels->linear_backward(rig->stream, dx, dy, x, u, &linear, &dropout);
}

void nb_case_rope(nb_rig *rig, const nb_case *c)
{
    enum { POSITIONS = 11 };
    nb_rope rope = {c->head_count, c->kv_head_count, c->head_size, .norm_eps = 1e-6F};
    rope.q_norm = nb_rig_weight(rig, c->format, 1, c->head_size);
    rope.k_norm = nb_rig_weight(rig, c->format, 1, c->head_size);
    rope.positions = nb_rig_indices(rig, "positions", c->tokens, POSITIONS);
    rope.rotations = nb_rig_random(rig, "rotations", POSITIONS, c->head_size);
    int64_t width = (int64_t)(c->head_count + c->kv_head_count) * c->head_size;
    nb_tensor x = main_input(rig, c, c->tokens, width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, width);
    prepare(rig, c);
    rig->kernels->rope(rig->stream, y, x, &rope);
    rig->kernels->copy(rig->stream, dx, dy);
    rig->kernels->rope_backward(rig->stream, dx, x, &rope);
}

static int32_t longest_example(const nb_case *c)
{
    int32_t longest = 0;
    for (int e = 0; e < NB_CASE_MAX_EXAMPLES; e++)
        longest = NB_MAX(longest, c->lengths[e]);
    return longest;
}

static nb_attention make_attention(nb_rig *rig, const nb_case *c)
{
    int32_t starts[NB_CASE_MAX_EXAMPLES + 1] = {0};
    int count = 0;
    for (; count < NB_CASE_MAX_EXAMPLES && c->lengths[count] > 0; count++)
        starts[count + 1] = starts[count] + c->lengths[count];
    NB_ASSERT(starts[count] == c->tokens);
    return (nb_attention){c->head_count,
                          c->kv_head_count,
                          c->head_size,
                          c->window,
                          nb_rig_upload(rig, "starts", NB_I32, 1, count + 1, starts),
                          longest_example(c),
                          c->cached_count};
}

/* x holds q, k and v side by side, as a linear leaves them. */
void nb_case_attention(nb_rig *rig, const nb_case *c)
{
    nb_attention shape = make_attention(rig, c);
    int64_t q_width = (int64_t)c->head_count * c->head_size;
    int64_t kv_width = (int64_t)c->kv_head_count * c->head_size;
    nb_tensor x = main_input(rig, c, c->cached_count + c->tokens, q_width + 2 * kv_width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, q_width);
    nb_tensor log_sums = nb_rig_opaque(rig, "log_sums", c->tokens, c->head_count);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, q_width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, x.cols);
    prepare(rig, c);

    nb_tensor q = nb_tensor_rows(nb_tensor_cols(x, 0, q_width), c->cached_count, c->tokens);
    nb_tensor k = nb_tensor_cols(x, q_width, kv_width),
              v = nb_tensor_cols(x, q_width + kv_width, kv_width);
    rig->kernels->attention(rig->stream, y, log_sums, q, k, v, &shape);
    if (!c->skips_dx)
        rig->kernels->attention_backward(
            rig->stream, nb_tensor_cols(dx, 0, q_width), nb_tensor_cols(dx, q_width, kv_width),
            nb_tensor_cols(dx, q_width + kv_width, kv_width), dy, y, log_sums, q, k, v, &shape);
}

void nb_case_swiglu(nb_rig *rig, const nb_case *c)
{
    nb_tensor x = main_input(rig, c, c->tokens, 2 * c->width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, c->width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, 2 * c->width);
    prepare(rig, c);
    rig->kernels->swiglu(rig->stream, y, x);
    rig->kernels->copy(rig->stream, dx, x);
    rig->kernels->swiglu_backward(rig->stream, dx, dy);
}

void nb_case_head_loss(nb_rig *rig, const nb_case *c)
{
    const float scale = 0.25F;
    nb_weight head = nb_rig_weight(rig, c->format, c->vocab_size, c->width);
    nb_tensor labels = nb_rig_indices(rig, "labels", c->tokens, c->vocab_size);
    nb_tensor x = main_input(rig, c, c->tokens, c->width);
    nb_tensor y = nb_rig_random(rig, "y", 1, c->tokens);
    nb_tensor dy = nb_rig_random(rig, "dy", 1, c->tokens); /* what the scale stands for */
    for (int64_t t = 0; t < c->tokens; t++)
        nb_rig_set(rig, dy, 0, t, scale);
    nb_tensor dx = c->skips_dx ? absent : nb_rig_random(rig, "dx", c->tokens, c->width);
    prepare(rig, c);
    rig->kernels->head_loss(rig->stream, y, dx, x, &head, labels, scale);
}

void nb_case_accumulate(nb_rig *rig, const nb_case *c)
{
    int64_t *zeros = nb_alloc((size_t)c->width, sizeof *zeros);
    nb_tensor sum = nb_rig_upload(rig, "sum", NB_I64, 1, c->width, zeros);
    nb_tensor fault = nb_rig_upload(rig, "fault", NB_I32, 1, 1, zeros);
    free(zeros);
    for (int exponent = -38; exponent < 20; exponent += 8) {
        nb_tensor gradient = nb_rig_scaled(rig, "gradient", 1, c->width, ldexpf(1, exponent));
        rig->kernels->accumulate(rig->stream, sum, fault, gradient, c->amplitude);
    }
}

nb_kernel_limits nb_case_limits(const nb_case *c)
{
    return (nb_kernel_limits){
        .token_count = c->tokens,
        .key_count = c->cached_count + longest_example(c),
        .feature_count = NB_MAX(c->width, total_outputs(c)),
        .hidden_size = c->width,
        .vocab_size = c->vocab_size,
        .loss_row_count = c->run == nb_case_head_loss ? c->tokens : 0,
        .head_count = c->head_count,
        .kv_head_count = c->kv_head_count,
        .head_size = c->head_size,
        .rank = c->rank,
    };
}

nb_rig nb_case_run(const nb_case *c, const nb_kernels *kernels, int thread_count)
{
    nb_kernel_limits limits = nb_case_limits(c);
    nb_rig rig = nb_rig_open(kernels, thread_count, &limits);
    c->run(&rig, c);
    return rig;
}

const nb_case nb_cases[] = {
    {"moves f32", nb_case_moves, .tokens = 5, .width = 33, .vocab_size = 9,
     .format = NB_WEIGHT_F32},
    {"moves bf16", nb_case_moves, .tokens = 300, .width = 250, .vocab_size = 40,
     .format = NB_WEIGHT_BF16},
    {"moves f16", nb_case_moves, .tokens = 3, .width = 70001, .vocab_size = 2,
     .format = NB_WEIGHT_F16},
    {"moves nf4", nb_case_moves, .tokens = 40, .width = 199, .vocab_size = 101,
     .format = NB_WEIGHT_NF4},

    {"norm of one value", nb_case_rms_norm, .tokens = 2, .width = 1, .format = NB_WEIGHT_F32},
    {"norm near eps", nb_case_rms_norm, .tokens = 3, .width = 47, .format = NB_WEIGHT_F16,
     .amplitude = 3e-3F},
    {"norm of many rows", nb_case_rms_norm, .tokens = 131, .width = 576, .format = NB_WEIGHT_BF16},

    {"linear of one value", nb_case_linear, .tokens = 1, .width = 1, .format = NB_WEIGHT_NF4,
     .outputs = {1}, .rank = 1},
    {"linear for one token", nb_case_linear, .tokens = 1, .width = 640, .format = NB_WEIGHT_NF4,
     .outputs = {200, 64, 64}, .rank = 16, .has_bias = true},
    {"linear with whole tiles", nb_case_linear, .tokens = 48, .width = 128, .format = NB_WEIGHT_NF4,
     .outputs = {128, 64, 64}, .rank = 16},
    {"linear nf4 of odd width", nb_case_linear, .tokens = 23, .width = 151, .format = NB_WEIGHT_NF4,
     .outputs = {131, 17}, .rank = 5, .dropout = 0.3F, .has_bias = true, .has_residual = true},
    {"linear nf4 with blocks across rows", nb_case_linear, .tokens = 11, .width = 96,
     .format = NB_WEIGHT_NF4, .outputs = {100, 50, 3}, .rank = 8, .unadapted_parts = 2,
     .has_residual = true},
    {"linear with many inputs", nb_case_linear, .tokens = 9, .width = 1350, .format = NB_WEIGHT_NF4,
     .outputs = {45}, .rank = 3, .dropout = 0.1F, .has_bias = true, .has_residual = true},
    {"linear with many outputs", nb_case_linear, .tokens = 8, .width = 35, .format = NB_WEIGHT_BF16,
     .outputs = {1290, 601}, .rank = 17, .unadapted_parts = 1},
    {"linear with many tokens", nb_case_linear, .tokens = 1111, .width = 21,
     .format = NB_WEIGHT_F16, .outputs = {19, 7, 7}, .rank = 4, .dropout = 0.5F},
    {"linear of high rank", nb_case_linear, .tokens = 7, .width = 40, .format = NB_WEIGHT_F32,
     .outputs = {33, 33}, .rank = 700, .dropout = 0.2F},
    {"linear without an adapter", nb_case_linear, .tokens = 205, .width = 70,
     .format = NB_WEIGHT_F16, .outputs = {210}, .has_bias = true},
    {"linear without dx", nb_case_linear, .tokens = 70, .width = 65, .format = NB_WEIGHT_BF16,
     .outputs = {30, 30}, .rank = 16, .skips_dx = true},

    {"rope of one pair", nb_case_rope, .tokens = 3, HEADS(1, 1, 2)},
    {"rope", nb_case_rope, .tokens = 70, HEADS(9, 3, 64)},
    {"rope with norms", nb_case_rope, .tokens = 90, .format = NB_WEIGHT_BF16, HEADS(4, 2, 42)},

    {"attention of one token", nb_case_attention, .tokens = 1, HEADS(1, 1, 2), .lengths = {1}},
    {"attention, packed", nb_case_attention, .tokens = 330, HEADS(6, 2, 64),
     .lengths = {1, 97, 200, 32}},
    {"attention, heads of 128", nb_case_attention, .tokens = 193, HEADS(2, 1, 128),
     .lengths = {193}},
    {"attention, sharp", nb_case_attention, .tokens = 210, .amplitude = 4, HEADS(3, 3, 22),
     .lengths = {130, 2, 78}},
    {"attention, long", nb_case_attention, .tokens = 600, HEADS(7, 1, 6), .lengths = {600}},
    {"attention, wide window", nb_case_attention, .tokens = 505, HEADS(2, 1, 16), .window = 170,
     .lengths = {5, 500}},
    {"attention, narrow window", nb_case_attention, .tokens = 260, HEADS(2, 2, 10), .window = 3,
     .lengths = {260}},
    {"attention, more heads than columns", nb_case_attention, .tokens = 5, HEADS(71, 1, 8),
     .lengths = {3, 2}},
    {"attention, one cached step", nb_case_attention, .tokens = 1, .skips_dx = true,
     HEADS(4, 2, 80), .cached_count = 288, .lengths = {1}},
    {"attention, cache and window", nb_case_attention, .tokens = 70, .skips_dx = true,
     HEADS(4, 2, 32), .window = 120, .cached_count = 150, .lengths = {70}},

    {"swiglu", nb_case_swiglu, .tokens = 77, .width = 531, .amplitude = 6},
    {"swiglu far from zero", nb_case_swiglu, .tokens = 9, .width = 15, .amplitude = 200},

    {"loss over two words", nb_case_head_loss, .tokens = 3, .width = 5, .vocab_size = 2,
     .format = NB_WEIGHT_F32},
    {"loss over many words", nb_case_head_loss, .tokens = 19, .width = 48, .vocab_size = 4999,
     .format = NB_WEIGHT_BF16, .amplitude = 3},
    {"loss of many rows", nb_case_head_loss, .tokens = 64, .width = 33, .vocab_size = 301,
     .format = NB_WEIGHT_F16},
    {"loss of wide rows", nb_case_head_loss, .tokens = 2, .width = 1301, .vocab_size = 70,
     .format = NB_WEIGHT_NF4, .amplitude = 0.2F},
    {"loss without dx", nb_case_head_loss, .tokens = 7, .width = 64, .vocab_size = 2500,
     .format = NB_WEIGHT_NF4, .amplitude = 30, .skips_dx = true},

    {"accumulate", nb_case_accumulate, .width = 70003, .amplitude = 1e6F},
    {"accumulate past the limit", nb_case_accumulate, .width = 37, .amplitude = 1e5F},
};
const int nb_case_count = NB_COUNT(nb_cases);
