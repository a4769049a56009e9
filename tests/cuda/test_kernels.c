/* What the self-check's cases leave out: the edges of this back end's own blocks and chunks, and
 * its promises about rounding. */
#include <math.h>
#include <stdlib.h>

#include "emulated.h"
#include "kernels/plain/plain.h"

static const nb_tensor absent;

static const nb_case cases[] = {
    {"rows of several blocks", nb_case_moves, .tokens = 3, .width = 8200, .vocab_size = 5,
     .format = NB_WEIGHT_NF4},
    {"single-quantized rows", nb_case_moves, .tokens = 3, .width = 200, .vocab_size = 5,
     .format = NB_WEIGHT_NF4, .scales.is_single_quantized = true},
    {"fp8 rows of several blocks", nb_case_moves, .tokens = 3, .width = 8200, .vocab_size = 5,
     .format = NB_WEIGHT_FP8, .scales.block = {2, 128}},
    {"fp8 blocks that cut vectors", nb_case_linear, .tokens = 2, .width = 24,
     .format = NB_WEIGHT_FP8, .scales.block = {3, 5}, .outputs = {16, 8}},
    {"norm wider than its block", nb_case_rms_norm, .tokens = 3, .width = 4104,
     .format = NB_WEIGHT_F32},
    {"norm of heads over several blocks", nb_case_rms_norm, .tokens = 11, .width = 256,
     .run_count = 3, .format = NB_WEIGHT_F16},
    {"norm of heads that leave lanes idle", nb_case_rms_norm, .tokens = 9, .width = 96,
     .run_count = 3},
    {"zip over several blocks", nb_case_zip, .tokens = 17, .head_count = 32, .head_size = 64},
    {"rope over several blocks", nb_case_rope, .tokens = 3, .format = NB_WEIGHT_F16,
     NB_HEADS(30, 5, 128)},
    {"glu over several blocks", nb_case_glu, .tokens = 2, .width = 2056, .amplitude = 6},
    {"dropout over several chunks", nb_case_linear, .tokens = 2051, .width = 8,
     .format = NB_WEIGHT_NF4, .outputs = {8, 8}, .rank = 2, .dropout = 0.25F},
    {"few rows, over several launches and steps", nb_case_linear, .tokens = 2, .width = 192,
     .format = NB_WEIGHT_NF4, .scales = {true, true}, .outputs = {16520, 16392},
     .is_sampling = true, .skips_backward = true},
    {"few rows of bf16 parts, short of a piece", nb_case_linear, .tokens = 57, .width = 24,
     .format = NB_WEIGHT_BF16, .outputs = {136, 8}, .rank = 40, .source = NB_FROM_GLU,
     .is_sampling = true, .skips_backward = true},
    {"one row too many for that", nb_case_linear, .tokens = 65, .width = 64,
     .format = NB_WEIGHT_NF4, .outputs = {8}, .is_sampling = true, .skips_backward = true},
    {"parts that share a warp's columns", nb_case_linear, .tokens = 33, .width = 136,
     .format = NB_WEIGHT_NF4, .outputs = {136, 8, 24}, .rank = 33, .unadapted_parts = 2,
     .has_bias = true},
    {"a residual alone", nb_case_linear, .tokens = 35, .width = 16, .format = NB_WEIGHT_BF16,
     .outputs = {40}, .has_residual = true},
    {"fp32 output of odd parts", nb_case_linear, .tokens = 5, .width = 24, .format = NB_WEIGHT_NF4,
     .outputs = {13, 35}, .rank = 3, .has_bias = true, .has_fp32_output = true},
    {"logits with a bias", nb_case_linear, .tokens = 1, .width = 24, .format = NB_WEIGHT_F32,
     .outputs = {45}, .has_bias = true, .has_fp32_output = true},
    {"fp32 output with a residual", nb_case_linear, .tokens = 5, .width = 24,
     .format = NB_WEIGHT_F16, .outputs = {40}, .rank = 3, .has_residual = true,
     .has_fp32_output = true},
    {"folded with dropout", nb_case_linear, .tokens = 5, .width = 24, .format = NB_WEIGHT_BF16,
     .outputs = {16, 8}, .rank = 3, .dropout = 0.25F, .spare_cols = 32, .source = NB_FROM_NORM},
    {"folded, for one token", nb_case_linear, .tokens = 1, .width = 8, .format = NB_WEIGHT_NF4,
     .outputs = {8, 16, 8}, .rank = 2, .unadapted_parts = 1, .spare_cols = 128},
    {"folded to the last spare column", nb_case_linear, .tokens = 3, .width = 40,
     .format = NB_WEIGHT_NF4, .outputs = {40}, .rank = 128, .spare_cols = 128},
    {"more ranks than the slab has room for", nb_case_linear, .tokens = 3, .width = 40,
     .format = NB_WEIGHT_NF4, .outputs = {40}, .rank = 129, .spare_cols = 256},
    {"more ranks than spare columns", nb_case_linear, .tokens = 3, .width = 8,
     .format = NB_WEIGHT_NF4, .outputs = {8, 8}, .rank = 2, .spare_cols = 24},
    {"spare columns, but a bias and a residual", nb_case_linear, .tokens = 3, .width = 8,
     .format = NB_WEIGHT_NF4, .outputs = {8}, .rank = 2, .has_bias = true, .has_residual = true,
     .spare_cols = 16},
    {"spare columns, but no slab", nb_case_linear, .tokens = 3, .width = 8,
     .format = NB_WEIGHT_BF16, .outputs = {8}, .rank = 2, .spare_cols = 16},
    {"glu without an adapter after it", nb_case_linear, .tokens = 3, .width = 16,
     .format = NB_WEIGHT_NF4, .outputs = {8}, .source = NB_FROM_GLU},
    {"du and dB over several chunks and slabs", nb_case_linear, .tokens = 131, .width = 8,
     .format = NB_WEIGHT_NF4, .outputs = {520, 8, 264}, .rank = 32, .unadapted_parts = 2,
     .spare_cols = 64},
    {"a lone part's dA in place", nb_case_linear, .tokens = 129, .width = 16,
     .format = NB_WEIGHT_NF4, .outputs = {8}, .rank = 16},
    {"a norm before a high rank", nb_case_linear, .tokens = 3, .width = 16, .format = NB_WEIGHT_NF4,
     .outputs = {16, 8}, .rank = 40, .spare_cols = 128, .source = NB_FROM_NORM},
    {"glu over more columns than a block's warps", nb_case_linear, .tokens = 17, .width = 1048,
     .format = NB_WEIGHT_NF4, .outputs = {8}, .rank = 2, .dropout = 0.25F, .source = NB_FROM_GLU},
    {"four parts over more columns than a block's warps", nb_case_linear, .tokens = 17,
     .width = 808, .format = NB_WEIGHT_NF4, .outputs = {264, 8, 16, 16}, .rank = 32,
     .spare_cols = 128},
    {"four padded parts, folded", nb_case_linear, .tokens = 3, .width = 24, .format = NB_WEIGHT_FP8,
     .outputs = {24, 16, 8, 8}, .bf16_parts = 12, .rank = 3, .spare_cols = 128,
     .source = NB_FROM_NORM},
    {"the last of four parts adapted", nb_case_linear, .tokens = 3, .width = 24,
     .format = NB_WEIGHT_NF4, .outputs = {24, 16, 8, 8}, .bf16_parts = 1, .rank = 3,
     .unadapted_parts = 7, .spare_cols = 16},
    {"four parts of high rank", nb_case_linear, .tokens = 5, .width = 16, .format = NB_WEIGHT_NF4,
     .outputs = {16, 8, 8, 8}, .rank = 33, .dropout = 0.25F, .spare_cols = 128},
    {"one wide part", nb_case_linear, .tokens = 3, .width = 8, .format = NB_WEIGHT_NF4,
     .outputs = {33032}, .rank = 2, .spare_cols = 16, .source = NB_FROM_NORM},
    {"GELU before a high rank", nb_case_linear, .tokens = 3, .width = 16, .format = NB_WEIGHT_NF4,
     .outputs = {8}, .rank = 40, .source = NB_FROM_GLU, .activation = NB_GELU_TANH},
    {"attention and rope without norms", nb_case_attention, .tokens = 9, .goes_through_rope = true,
     NB_HEADS(2, 2, 64), .lengths = {4, 5}},
    {"scaling over several blocks", nb_case_scaling, .tokens = 3, .width = 2056},
    {"a bf16 head of less than a vector", nb_case_head_loss, .tokens = 3, .width = 8,
     .vocab_size = 7, .format = NB_WEIGHT_BF16},
    {"logits overwritten in several rounds", nb_case_head_loss, .tokens = 2, .width = 8,
     .vocab_size = 12301, .format = NB_WEIGHT_BF16, .amplitude = 5},
    {"capped logits in several rounds", nb_case_head_loss, .tokens = 2, .width = 8,
     .vocab_size = 4301, .format = NB_WEIGHT_BF16, .amplitude = 9, .logit_cap = 5},
};

static const char *const orders[] = {"forward", "reversed", "7"};

START_TEST(matches_the_plain_twin_in_any_thread_order)
{
    emulate("ORDER", orders[_i]);
    for (size_t i = 0; i < NB_COUNT(cases); i++)
        assert_matches(&cases[i], nb_plain_kernels());
}
END_TEST

static const nb_case fp8_cases[] = {
    {"a transpose of several blocks", nb_case_linear, .tokens = 3, .width = 80,
     .format = NB_WEIGHT_NF4, .outputs = {272, 16, 32}, .rank = 2, .has_bias = true},
    {"a bf16 weight", nb_case_linear, .tokens = 17, .width = 32, .format = NB_WEIGHT_BF16,
     .outputs = {16}, .rank = 16, .has_residual = true, .has_bias = true},
    {"rows of gradients wider than their block", nb_case_linear, .tokens = 2, .width = 16,
     .format = NB_WEIGHT_FP8, .scales.block = {128, 128}, .outputs = {4112}},
    {"a norm, with dropout", nb_case_linear, .tokens = 17, .width = 1040, .format = NB_WEIGHT_F16,
     .outputs = {16, 16}, .rank = 3, .dropout = 0.25F, .source = NB_FROM_NORM},
    {"glu, with dropout", nb_case_linear, .tokens = 35, .width = 48, .format = NB_WEIGHT_NF4,
     .outputs = {16}, .rank = 3, .dropout = 0.25F, .has_residual = true, .source = NB_FROM_GLU},
    {"glu without an adapter", nb_case_linear, .tokens = 3, .width = 16, .format = NB_WEIGHT_NF4,
     .outputs = {16}, .source = NB_FROM_GLU},
    {"a norm before a high rank", nb_case_linear, .tokens = 3, .width = 16, .format = NB_WEIGHT_NF4,
     .outputs = {16}, .rank = 33, .source = NB_FROM_NORM},
    {"an mlp wider than a block's warps", nb_case_mlp, .tokens = 17, .width = 16,
     .format = NB_WEIGHT_NF4, .outputs = {1040, 1040}, .rank = 20},
    {"four parts of two formats", nb_case_linear, .tokens = 17, .width = 784,
     .format = NB_WEIGHT_FP8, .scales.block = {128, 128}, .outputs = {144, 32, 16, 48},
     .bf16_parts = 12, .rank = 3, .dropout = 0.25F, .source = NB_FROM_NORM},
    {"GELU", nb_case_linear, .tokens = 5, .width = 48, .format = NB_WEIGHT_NF4, .outputs = {16},
     .rank = 3, .source = NB_FROM_GLU, .activation = NB_GELU_TANH},
    {"an mlp with GELU, whose gate and up are one part", nb_case_mlp, .tokens = 17, .width = 16,
     .format = NB_WEIGHT_NF4, .outputs = {160}, .rank = 3, .has_bias = true,
     .activation = NB_GELU_TANH},
    {"an mlp of high rank", nb_case_mlp, .tokens = 2, .width = 16, .format = NB_WEIGHT_NF4,
     .outputs = {32, 32}, .rank = 33},
};

START_TEST(matches_the_fp8_twin_in_any_thread_order)
{
    emulate("ORDER", orders[_i]);
    multiply_in_fp8();
    for (size_t i = 0; i < NB_COUNT(fp8_cases); i++)
        assert_matches(&fp8_cases[i], nb_plain_kernels());
}
END_TEST

/* It has the least shared memory, and so other kernels for attention. */
START_TEST(a_geforce_card_has_room_for_every_kernel)
{
    const nb_case largest[] = {{"attention", nb_case_attention, .tokens = 140,
                                .goes_through_rope = true, .format = NB_WEIGHT_BF16,
                                NB_HEADS(2, 1, 128), .window = 50, .lengths = {3, 137}},
                               {"du and dB", nb_case_linear, .tokens = 2, .width = 1024,
                                .format = NB_WEIGHT_NF4, .outputs = {8}, .rank = 32}};
    emulate("CARD", "4090");
    for (size_t i = 0; i < NB_COUNT(largest); i++)
        assert_matches(&largest[i], nb_plain_kernels());
}
END_TEST

START_TEST(keeping_weights_decoded_changes_no_bit)
{
    if (_i)
        multiply_in_fp8();
    for (size_t i = 0; i < (_i ? NB_COUNT(fp8_cases) : NB_COUNT(cases)); i++) {
        nb_case c = (_i ? fp8_cases : cases)[i];
        if (c.run != nb_case_linear || c.has_fp32_output || c.tokens > 200)
            continue;
        nb_rig decoding = nb_case_run(&c, emulated_target());
        c.keeps_decoded = true;
        nb_rig keeping = nb_case_run(&c, emulated_target());
        nb_error err;
        ck_assert(!decoding.failed && !keeping.failed);
        ck_assert_msg(nb_results_equal(&decoding.results, &keeping.results, &err), "%s: %s", c.name,
                      err.message);
        nb_rig_close(&decoding);
        nb_rig_close(&keeping);
    }
}
END_TEST

START_TEST(limits_and_earlier_work_change_no_bit)
{
    const nb_kernel_limits roomy = {.token_count = 2100,
                                    .key_count = 100,
                                    .text_count = _i ? 70 : 0,
                                    .feature_count = 40000,
                                    .hidden_size = 200,
                                    .vocab_size = 20000,
                                    .loss_row_count = 9,
                                    .rank = 50};
    nb_rig used = nb_rig_open(emulated_target(), &roomy);
    for (size_t i = 0; i < NB_COUNT(cases); i++) {
        if ((cases[i].run != nb_case_linear && cases[i].run != nb_case_head_loss) ||
            cases[i].is_sampling != _i)
            continue;
        nb_rig_restart(&used);
        nb_case_run_on(&used, &cases[i]);
        nb_rig fresh = nb_case_run(&cases[i], emulated_target());
        nb_error err;
        ck_assert(!used.failed && !fresh.failed);
        ASSERT_OK(nb_results_equal(&used.results, &fresh.results, &err), err);
        nb_rig_close(&fresh);
    }
    nb_rig_close(&used);
}
END_TEST

static const nb_case folded = {"folded",    nb_case_linear,          .tokens = 5,
                               .width = 24, .format = NB_WEIGHT_NF4, .outputs = {16, 8},
                               .rank = 3,   .has_residual = true,    .spare_cols = 32};

START_TEST(a_folded_linear_needs_no_pass_for_addends)
{
    emulate("WRONG_KERNEL", "addends");
    assert_matches(&folded, nb_plain_kernels());
}
END_TEST

static const nb_case attended = {"attention", nb_case_attention, .tokens = 70, NB_HEADS(1, 1, 128),
                                 .lengths = {70}};

static const struct {
    const char *variable, *value;
    const nb_case *affected;
    bool changes_bits;
} candidates[] = {{"NB_CUDA_DECODE", "in-turn", &folded, false},
                  {"NB_CUDA_LORA", "apart", &folded, true},
                  {"NB_CUDA_ATTENTION", "mma", &attended, true}};

START_TEST(a_candidate_is_a_kind_of_its_own_just_if_it_changes_bits)
{
    nb_error err;
    nb_rig usual = nb_case_run(candidates[_i].affected, emulated_target());
    ck_assert_int_eq(setenv(candidates[_i].variable, candidates[_i].value, 1), 0);
    assert_matches(candidates[_i].affected, nb_plain_kernels());
    nb_rig other = nb_case_run(candidates[_i].affected, emulated_target());
    const nb_kernels *op = usual.kernels;
    ck_assert(nb_results_equal(&usual.results, &other.results, &err) !=
              candidates[_i].changes_bits);
    ck_assert((strcmp(op->device_kind(usual.device), op->device_kind(other.device)) != 0) ==
              candidates[_i].changes_bits);
    nb_rig_close(&usual);
    nb_rig_close(&other);

    ck_assert_int_eq(setenv(candidates[_i].variable, "on", 1), 0);
    ASSERT_REFUSED(op->device_open(0, 1, &err), err, candidates[_i].value);
}
END_TEST

static nb_weight bf16_weight(nb_tensor t)
{
    return (nb_weight){.format = NB_WEIGHT_BF16, .rows = t.rows, .cols = t.cols, .values = t.data};
}

/* Near 256, bf16 steps by 2. The base product's 0.75 alone rounds down, and so does the LoRA's 0.5
 * alone; only together do they round up. Apart, and then folded. */
START_TEST(a_small_lora_term_is_not_lost_against_the_residual)
{
    enum { WIDTH = 8, SPARE_COLS = 16 };
    const uint16_t first_only[WIDTH + SPARE_COLS] = {bf16_of(1)};
    float w[WIDTH][WIDTH] = {0};
    uint16_t b[WIDTH], residual[WIDTH], y[WIDTH];
    for (int i = 0; i < WIDTH; i++) {
        w[i][0] = 0.75F;
        b[i] = bf16_of(0.5F);
        residual[i] = bf16_of(256);
    }
    gpu g = gpu_open(0, &(nb_kernel_limits){.token_count = 1, .feature_count = WIDTH, .rank = 1});
    nb_tensor x =
        nb_tensor_cols(gpu_matrix_of(&g, NB_BF16, 1, WIDTH + SPARE_COLS, first_only), 0, WIDTH);
    nb_linear linear = {.part_count = 1, .lora_scale = 1, .spare_cols = _i ? SPARE_COLS : 0};
    linear.parts[0] = (nb_linear_part){
        .weight = {NB_WEIGHT_F32, WIDTH, WIDTH,
                   .values = gpu_matrix_of(&g, NB_F32, WIDTH, WIDTH, w).data},
        .a = x,
        .b = gpu_matrix_of(&g, NB_BF16, WIDTH, 1, b),
    };
    gpu_prepare(&g, &linear);
    nb_tensor output = gpu_matrix(&g, NB_BF16, 1, WIDTH);
    g.op->linear(g.s, output, gpu_matrix(&g, NB_BF16, 1, 1), x,
                 gpu_matrix_of(&g, NB_BF16, 1, WIDTH, residual), &linear, &(nb_dropout){0});
    gpu_read(&g, y, output.data, sizeof y);
    for (int i = 0; i < WIDTH; i++)
        ck_assert_float_eq(nb_bf16_to_float(y[i]), 258);
    gpu_close(&g);
}
END_TEST

static const struct {
    bool is_fp8, has_residual;
    int64_t spare_cols;
} lora_routes[] = {{false, false, 0}, {false, true, 0}, {false, false, 16},
                   {false, true, 16}, {true, false, 0}, {true, true, 0}};

enum { MANY = 256, FEW = 16 };

/* The mean of 256 x 256 outputs of about 1, to each of which the LoRA adds `term`. */
static double mean_output(int route, float term)
{
    static float w[MANY][FEW];
    static uint16_t x[MANY][2 * FEW], residual[MANY][MANY], y[MANY][MANY], b[MANY];
    const uint16_t a[FEW] = {bf16_of(1)};
    for (int i = 0; i < MANY; i++) {
        for (int k = 0; k < FEW; k++) {
            w[i][k] = sinf((float)(i * i + 7 * i * k)) / 2;
            x[i][k] = nb_bf16_from_float(k ? cosf((float)(i * i * k)) : 1);
        }
        for (int j = 0; j < MANY; j++)
            residual[i][j] = nb_bf16_from_float(2 * sinf((float)(i * MANY + j)));
        b[i] = bf16_of(term);
    }
    gpu g = gpu_open(0, &(nb_kernel_limits){.token_count = MANY, .feature_count = MANY, .rank = 1});
    nb_linear linear = {
        .part_count = 1, .lora_scale = 1, .spare_cols = lora_routes[route].spare_cols};
    linear.parts[0] = (nb_linear_part){
        .weight = {NB_WEIGHT_F32, MANY, FEW,
                   .values = gpu_matrix_of(&g, NB_F32, MANY, FEW, w).data},
        .a = gpu_matrix_of(&g, NB_BF16, 1, FEW, a),
        .b = gpu_matrix_of(&g, NB_BF16, MANY, 1, b),
    };
    gpu_prepare(&g, &linear);
    nb_tensor output = gpu_matrix(&g, NB_BF16, MANY, MANY);
    g.op->linear(g.s, output, gpu_matrix(&g, NB_BF16, MANY, 1),
                 nb_tensor_cols(gpu_matrix_of(&g, NB_BF16, MANY, INT64_C(2) * FEW, x), 0, FEW),
                 lora_routes[route].has_residual ? gpu_matrix_of(&g, NB_BF16, MANY, MANY, residual)
                                                 : absent,
                 &linear, &(nb_dropout){0});
    gpu_read(&g, y, output.data, sizeof y);
    gpu_close(&g);
    double sum = 0;
    for (int i = 0; i < MANY * MANY; i++)
        sum += nb_bf16_to_float(y[i / MANY][i % MANY]);
    return sum / (MANY * MANY);
}

/* A young adapter's terms are far below a step of bf16. Added to values that lie on its grid, they
 * would all be rounded away. Added to a sum of two such, they would decide its many ties, and count
 * several times over. */
START_TEST(a_tiny_lora_term_counts_in_full_on_average)
{
    const float term = 0x1p-13F;
    if (lora_routes[_i].is_fp8)
        multiply_in_fp8();
    double effect = (mean_output(_i, term) - mean_output(_i, -term)) / 2;
    ck_assert_double_eq_tol(effect / term, 1, 0.25);
}
END_TEST

/* Through the identity, y is x as E4M3 holds it. The expected values are read off that format:
 * three bits after the point, ties to even, and steps of 2^-9 at the bottom. */
START_TEST(fp8_rounds_each_token_on_its_own_scale_and_hides_no_infinity)
{
    enum { TOKENS = 4, WIDTH = 16, PROBES = 5 };
    const float given[PROBES] = {-255, 17, 19, 0x1.8p-9F, 0x1p-11F};
    const float nearest[PROBES] = {-256, 16, 20, 0x1p-8F, 0};
    const float sizes[TOKENS] = {1, 0x1p-40F, 0x1p40F, 1};
    float identity[WIDTH][WIDTH] = {0};
    uint16_t x[TOKENS][WIDTH] = {[TOKENS - 1][WIDTH - 1] = bf16_of(INFINITY)}, y[TOKENS][WIDTH];
    for (int i = 0; i < WIDTH; i++)
        identity[i][i] = 0x1p-20F;
    for (int i = 0; i < TOKENS * PROBES; i++)
        x[i / PROBES][i % PROBES] = bf16_of(given[i % PROBES] * sizes[i / PROBES]);
    multiply_in_fp8();
    gpu g = gpu_open(0, &(nb_kernel_limits){.token_count = TOKENS, .feature_count = WIDTH});
    nb_linear linear = {.part_count = 1};
    linear.parts[0].weight =
        (nb_weight){NB_WEIGHT_F32, WIDTH, WIDTH,
                    .values = gpu_matrix_of(&g, NB_F32, WIDTH, WIDTH, identity).data};
    gpu_prepare(&g, &linear);
    nb_tensor output = gpu_matrix(&g, NB_BF16, TOKENS, WIDTH);
    g.op->linear(g.s, output, absent, gpu_matrix_of(&g, NB_BF16, TOKENS, WIDTH, x), absent, &linear,
                 &(nb_dropout){0});
    gpu_read(&g, y, output.data, sizeof y);
    for (int i = 0; i < (TOKENS - 1) * PROBES; i++)
        ck_assert_float_eq(nb_bf16_to_float(y[i / PROBES][i % PROBES]),
                           nearest[i % PROBES] * sizes[i / PROBES] * 0x1p-20F);
    ck_assert(isnan(nb_bf16_to_float(y[TOKENS - 1][0])));
    gpu_close(&g);
}
END_TEST

/* The loss for word 0, when word 9's logit is `odd_logit` and the other ten are 0. */
static float loss_beside(float odd_logit, float cap)
{
    enum { WIDTH = 8, WORDS = 11 };
    const uint16_t first_only[WIDTH] = {bf16_of(1)};
    uint16_t values[WORDS][WIDTH] = {[9] = {bf16_of(odd_logit)}};
    gpu g = gpu_open(
        0, &(nb_kernel_limits){.hidden_size = WIDTH, .vocab_size = WORDS, .loss_row_count = 1});
    nb_weight head = bf16_weight(gpu_matrix_of(&g, NB_BF16, WORDS, WIDTH, values));
    nb_tensor losses = gpu_matrix(&g, NB_F32, 1, 1);
    g.op->head_loss(g.s, losses, absent, gpu_matrix_of(&g, NB_BF16, 1, WIDTH, first_only), &head,
                    gpu_matrix_of(&g, NB_I32, 1, 1, &(int32_t){0}), 1, cap);
    float loss = 0;
    gpu_read(&g, &loss, losses.data, sizeof loss);
    gpu_close(&g);
    return loss;
}

START_TEST(a_logit_of_nan_or_infinity_reaches_the_loss)
{
    ck_assert(!isfinite(loss_beside(NAN, 0)));
    ck_assert(!isfinite(loss_beside(NAN, 30)));
    ck_assert_float_eq_tol(loss_beside(INFINITY, 30), 30, 1e-5F);
    ck_assert(!isfinite(loss_beside(INFINITY, 0)));
    ck_assert_float_eq_tol(loss_beside(-INFINITY, 0), logf(10), 1e-6F);
    ck_assert_float_eq(loss_beside(0x1p100F, 0), 0x1p100F);
}
END_TEST

START_TEST(copy_converts_at_any_alignment)
{
    const float values[] = {1, 2, 0x1.01p0F, 0x1.03p0F, -3};
    const float nearest_even[] = {2, 1, 0x1.04p0F};
    gpu g = gpu_open(0, &(nb_kernel_limits){0});
    nb_tensor x = gpu_matrix_of(&g, NB_F32, 1, NB_COUNT(values), values);
    uint16_t y[5] = {0};
    nb_tensor output = gpu_matrix_of(&g, NB_BF16, 1, NB_COUNT(y), y);
    g.op->copy(g.s, nb_tensor_cols(output, 1, 3), nb_tensor_cols(x, 1, 3));
    gpu_read(&g, y, output.data, sizeof y);
    ck_assert(y[0] == 0 && y[4] == 0);
    for (int i = 0; i < 3; i++)
        ck_assert_float_eq(nb_bf16_to_float(y[1 + i]), nearest_even[i]);
    gpu_close(&g);
}
END_TEST

START_TEST(each_row_is_scaled_by_its_own_weight_and_rounded_once)
{
    enum { ROWS = 4, COLS = 2064, SCALED_COLS = COLS - 8 };
    const float weights[ROWS] = {1, 0, -0.3F, 7};
    static uint16_t x[ROWS][COLS], y[ROWS][COLS];
    for (int i = 0; i < ROWS * COLS; i++)
        x[i / COLS][i % COLS] = nb_bf16_from_float(sinf((float)i));
    gpu g = gpu_open(0, &(nb_kernel_limits){0});
    nb_tensor scaled = gpu_matrix_of(&g, NB_BF16, ROWS, COLS, x);
    g.op->scale_rows(g.s, nb_tensor_cols(scaled, 0, SCALED_COLS),
                     gpu_matrix_of(&g, NB_F32, 1, ROWS, weights));
    gpu_read(&g, y, scaled.data, sizeof y);
    for (int t = 0; t < ROWS; t++)
        for (int i = 0; i < COLS; i++)
            ck_assert_uint_eq(y[t][i], nb_bf16_from_float(nb_bf16_to_float(x[t][i]) *
                                                          (i < SCALED_COLS ? weights[t] : 1)));
    gpu_close(&g);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, matches_the_plain_twin_in_any_thread_order, 0, NB_COUNT(orders));
    tcase_add_loop_test(tests, matches_the_fp8_twin_in_any_thread_order, 0, NB_COUNT(orders));
    tcase_add_test(tests, a_geforce_card_has_room_for_every_kernel);
    tcase_add_loop_test(tests, keeping_weights_decoded_changes_no_bit, 0, 2);
    tcase_add_test(tests, fp8_rounds_each_token_on_its_own_scale_and_hides_no_infinity);
    tcase_add_loop_test(tests, limits_and_earlier_work_change_no_bit, 0, 2);
    tcase_add_test(tests, a_folded_linear_needs_no_pass_for_addends);
    tcase_add_loop_test(tests, a_candidate_is_a_kind_of_its_own_just_if_it_changes_bits, 0,
                        NB_COUNT(candidates));
    tcase_add_loop_test(tests, a_small_lora_term_is_not_lost_against_the_residual, 0, 2);
    tcase_add_loop_test(tests, a_tiny_lora_term_counts_in_full_on_average, 0,
                        NB_COUNT(lora_routes));
    tcase_add_test(tests, a_logit_of_nan_or_infinity_reaches_the_loss);
    tcase_add_test(tests, copy_converts_at_any_alignment);
    tcase_add_test(tests, each_row_is_scaled_by_its_own_weight_and_rounded_once);
}
