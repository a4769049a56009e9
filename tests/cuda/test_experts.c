/* The router and the experts: each format, the edges of tiles and segments, the promises about
 * bits, and what is refused. */
#include "emulated.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda_experts_footprint.h"
#include "kernels/plain/plain.h"

static const nb_tensor absent;

/* In these, the first expert takes every token, and the last one none. */
static const nb_case cases[] = {
    {"a full tile and one row, and half a tile of outputs", nb_case_experts, .tokens = 129,
     .width = 192, .format = NB_WEIGHT_NF4, .experts = {4, 2, 64}, .has_residual = true},
    {"every number of bands", nb_case_experts, .tokens = 97, .width = 64, .format = NB_WEIGHT_BF16,
     .experts = {6, 3, 64}, .rank = 8, .activation = NB_GELU_TANH},
    {"biases, and a GLU of two tiles", nb_case_experts, .tokens = 17, .width = 128,
     .format = NB_WEIGHT_MXFP4, .experts = {4, 2, 192}, .has_bias = true, .rank = 3,
     .unadapted_parts = 2},
    {"a rank of three steps and two tiles", nb_case_experts, .tokens = 34, .width = 64,
     .format = NB_WEIGHT_F16, .experts = {3, 2, 64}, .rank = 130},
    {"one token", nb_case_experts, .tokens = 1, .width = 64, .format = NB_WEIGHT_F32,
     .experts = {180, 4, 64}},

    {"the most experts and choices", nb_case_route, .tokens = 6, .width = 16,
     .format = NB_WEIGHT_BF16, .experts = {512, 16, 64}, .scales_experts = true},
    {"a softmax over 180", nb_case_route, .tokens = 9, .width = 24, .format = NB_WEIGHT_F16,
     .experts = {180, 4, 64}, .normalizes_over_all = true, .has_residual = true},
    {"a gate wider than its block", nb_case_add_gated, .tokens = 3, .width = 2056,
     .format = NB_WEIGHT_F32, .has_residual = true},
};

static const char *const orders[] = {"forward", "reversed", "7"};

/* On the card with the least shared memory. */
START_TEST(matches_the_plain_twin_in_any_thread_order)
{
    emulate("ORDER", orders[_i]);
    emulate("CARD", "4090");
    for (size_t i = 0; i < NB_COUNT(cases); i++)
        assert_matches(&cases[i], nb_plain_kernels());
}
END_TEST

static const nb_case long_cases[] = {
    {"two segments", nb_case_experts, .tokens = NB_CUDA_EXPERTS_SEGMENT_TOKENS + 40, .width = 64,
     .format = NB_WEIGHT_NF4, .experts = {2, 1, 64}, .rank = 1, .unadapted_parts = 1,
     .has_residual = true},
    {"the most experts and choices", nb_case_experts, .tokens = 5, .width = 64,
     .format = NB_WEIGHT_BF16, .experts = {512, 16, 64}},
    {"two rounds of the sort", nb_case_experts, .tokens = 345, .width = 64,
     .format = NB_WEIGHT_BF16, .experts = {7, 3, 64}, .skips_backward = true},
};

START_TEST(many_rows_and_experts_match_the_plain_twin)
{
    assert_matches(&long_cases[_i], nb_plain_kernels());
}
END_TEST

/* A worker refuses a job whose case fails, so none may fail by the luck of its random values. */
START_TEST(a_jobs_adapted_experts_pass_at_any_width_and_rank)
{
    nb_case c = {"the job's",
                 nb_case_experts,
                 .tokens = 35,
                 .runs_once = true,
                 .width = 64 + 64 * (_i % 4),
                 .format = _i % 3 ? NB_WEIGHT_NF4 : NB_WEIGHT_MXFP4,
                 .rank = 8 + 8 * (_i / 4),
                 .has_residual = true,
                 .experts = {2, 2, 128},
                 .allows_three_roundings = true};
    if (c.format == NB_WEIGHT_MXFP4)
        c.clamp = (nb_clamped_glu){7, 1.702F};
    assert_matches(&c, nb_cpu_kernels(nb_cpu_best_isa()));
}
END_TEST

static nb_tensor tensor_named(const nb_rig *rig, const char *name)
{
    size_t i = 0;
    while (strcmp(rig->blocks[i].name, name) != 0)
        ck_assert_uint_lt(++i, rig->block_count);
    return rig->blocks[i].view;
}

/* Token t is 8 in column t, so that gate and up are exactly 8 times a weight. */
static void make_x_diagonal(nb_rig *rig, const void *context)
{
    (void)context;
    const nb_tensor x = tensor_named(rig, "x");
    const uint16_t half = bf16_of(8);
    const float full = 8;
    rig->kernels->zero(rig->stream, x);
    for (int64_t t = 0; t < x.rows; t++)
        rig->kernels->upload(rig->stream, nb_tensor_at(x, t, t),
                             x.dtype == NB_F32 ? (const void *)&full : &half,
                             nb_dtype_size(x.dtype));
    ASSERT_OK(rig->kernels->synchronize(rig->stream, &rig->error), rig->error);
}

/* With exact inputs, as a rounding could carry a value across the limit. A third are beyond it. */
START_TEST(the_clamp_cuts_values_and_gradients)
{
    const nb_case c = {"clamped",
                       nb_case_experts,
                       .tokens = 40,
                       .width = 64,
                       .format = NB_WEIGHT_BF16,
                       .experts = {4, 2, 64},
                       .clamp = {2, 1.702F},
                       .prepare = make_x_diagonal};
    assert_matches(&c, nb_plain_kernels());
}
END_TEST

static const nb_case formats[] = {
    {.format = NB_WEIGHT_NF4},
    {.format = NB_WEIGHT_NF4, .scales.is_single_quantized = true},
    {.format = NB_WEIGHT_NF4, .scales = {.is_single_quantized = true, .has_short_blocks = true}},
    {.format = NB_WEIGHT_MXFP4},
    {.format = NB_WEIGHT_FP8, .scales.block = {48, 96}},
    {.format = NB_WEIGHT_FP8, .scales.block = {1, 0}},
    {.format = NB_WEIGHT_FP8, .scales.block = {5, 20}},
    {.format = NB_WEIGHT_F16},
    {.format = NB_WEIGHT_F32},
};

/* With one choice, the kept rows are in the twin's order. */
START_TEST(weights_are_decoded_to_the_nearest_bf16)
{
    const nb_case c = {"decoded",
                       nb_case_experts,
                       .tokens = 128,
                       .width = 128,
                       .format = formats[_i].format,
                       .scales = formats[_i].scales,
                       .experts = {2, 1, 128},
                       .prepare = make_x_diagonal};
    nb_rig actual = nb_case_run(&c, emulated_target());
    nb_rig expected = nb_case_run(&c, (nb_rig_target){nb_plain_kernels(), 1, 0, NB_BF16});
    ASSERT_OK(!actual.failed, actual.error);
    ck_assert_str_eq(actual.results.items[1].name, "kept_gate_up");
    actual.results.items[1].accuracy = NB_EXACT;
    nb_error err;
    double worst = 0;
    ASSERT_OK(nb_results_match(&actual.results, &expected.results, NB_BF16, &worst, &err), err);
    nb_rig_close(&actual);
    nb_rig_close(&expected);
}
END_TEST

/* -- The same bits -- */

typedef struct {
    nb_rig rig;
    nb_experts experts;
    nb_routing routing;
    nb_tensor x, dy, y, dx, d_weights;
} mixture;

/* Its weights are those of `stored_count` experts. */
static mixture open_mixture(int64_t tokens, int64_t width, nb_expert_sizes sizes,
                            int64_t stored_count, const int32_t *choices)
{
    const nb_kernel_limits limits = {tokens, .hidden_size = width, .experts = sizes};
    mixture m = {nb_rig_open(emulated_target(), &limits), .experts.sizes = sizes};
    nb_rig *rig = &m.rig;
    int64_t k = sizes.chosen_count, gate_up = 2 * (int64_t)sizes.width;
    m.experts.gate_up.weight = nb_rig_weight(rig, NB_WEIGHT_NF4, stored_count * gate_up, width);
    m.experts.down.weight = nb_rig_weight(rig, NB_WEIGHT_NF4, stored_count * width, sizes.width);
    m.experts.kept_gate_up = nb_rig_random(rig, "kept", tokens * k, gate_up);
    m.routing.choices = nb_rig_upload(rig, "choices", NB_I32, tokens, k, choices);
    m.routing.weights = nb_rig_floats(rig, "weights", tokens, k, 1);
    m.d_weights = nb_rig_floats(rig, "d_weights", tokens, k, 1);
    m.x = nb_rig_scaled(rig, "x", tokens, width, 0.25F);
    m.dy = nb_rig_random(rig, "dy", tokens, width);
    m.y = nb_rig_random(rig, "y", tokens, width);
    m.dx = nb_rig_random(rig, "dx", tokens, width);
    return m;
}

/* Runs both passes over the tokens from `first` on, and returns what the last one got. */
static nb_results run_from(mixture *m, int64_t first)
{
    nb_rig *rig = &m->rig;
    const int64_t count = m->x.rows - first, last = m->x.rows - 1;
    const nb_routing routing = {nb_tensor_rows(m->routing.choices, first, count),
                                nb_tensor_rows(m->routing.weights, first, count)};
    const nb_tensor x = nb_tensor_rows(m->x, first, count);
    ASSERT_OK(nb_rig_watch(rig, NULL), rig->error);
    rig->kernels->experts(rig->stream, nb_tensor_rows(m->y, first, count), x, absent, &routing,
                          &m->experts);
    rig->kernels->experts_backward(rig->stream, nb_tensor_rows(m->dx, first, count),
                                   nb_tensor_rows(m->d_weights, first, count),
                                   nb_tensor_rows(m->dy, first, count), x, &routing, &m->experts);
    ASSERT_OK(nb_rig_watch(rig, "experts"), rig->error);
    nb_rig_record(rig, "y", nb_tensor_rows(m->y, last, 1), NB_EXACT);
    nb_rig_record(rig, "dx", nb_tensor_rows(m->dx, last, 1), NB_EXACT);
    nb_rig_record(rig, "d_weights", nb_tensor_rows(m->d_weights, last, 1), NB_EXACT);
    const nb_results results = rig->results;
    rig->results = (nb_results){0};
    rig->kernel = NULL;
    return results;
}

static void assert_same_bits(nb_results a, nb_results b)
{
    nb_error err;
    ASSERT_OK(nb_results_equal(&a, &b, &err), err);
    nb_results_free(&a);
    nb_results_free(&b);
}

START_TEST(a_tokens_bits_do_not_depend_on_the_others)
{
    enum { TOKENS = 200, CHOSEN = 3, EXPERTS = 4 };
    int32_t choices[TOKENS * CHOSEN];
    for (int i = 0; i < TOKENS * CHOSEN; i++)
        choices[i] = i % EXPERTS;
    mixture m = open_mixture(TOKENS, 128, (nb_expert_sizes){EXPERTS, CHOSEN, 64}, EXPERTS, choices);
    const nb_results alone = run_from(&m, TOKENS - 1);
    assert_same_bits(alone, run_from(&m, 0));
    nb_rig_close(&m.rig);
}
END_TEST

/* Makes it the last of a stack, whose other experts have no memory. */
static void put_last(nb_weight *w, int64_t expert_count)
{
    const int64_t before = (expert_count - 1) * w->rows * w->cols;
    w->rows *= expert_count;
    w->values = (const uint8_t *)w->values - before / 2;
    w->scale_codes -= before / NB_NF4_BLOCK_VALUES;
    w->group_scales -= before / NB_NF4_BLOCK_VALUES / NB_NF4_GROUP_BLOCKS;
}

/* It also shows that an idle expert is never read. */
START_TEST(an_expert_beyond_2_to_the_32_values_gives_the_same_bits)
{
    enum { EXPERTS = 512 };
    mixture m = open_mixture(1, 2048, (nb_expert_sizes){EXPERTS, 1, 2112}, 1, &(int32_t){0});
    m.experts.sizes.count = 1;
    const nb_results first = run_from(&m, 0);

    m.experts.sizes.count = EXPERTS;
    put_last(&m.experts.gate_up.weight, EXPERTS);
    put_last(&m.experts.down.weight, EXPERTS);
    m.routing.choices = nb_rig_upload(&m.rig, "choices", NB_I32, 1, 1, &(int32_t){EXPERTS - 1});
    assert_same_bits(first, run_from(&m, 0));
    nb_rig_close(&m.rig);
}
END_TEST

/* -- The router -- */

START_TEST(ties_go_to_the_first_and_a_nan_spoils_only_the_weights)
{
    enum { TOKENS = 4, EXPERTS = 40, CHOSEN = 3 };
    float logits[TOKENS][EXPERTS] = {
        {[35] = 1, [3] = 1, [20] = 2}, {0}, {[33] = NAN}, {[7] = INFINITY}};
    for (int e = 0; e < EXPERTS; e++)
        logits[1][e] = e == 9 ? 0 : -INFINITY;
    gpu g = gpu_open(0, &(nb_kernel_limits){TOKENS, .experts = {EXPERTS, CHOSEN, 64}});
    const nb_routing routing = {gpu_matrix(&g, NB_I32, TOKENS, CHOSEN),
                                gpu_matrix(&g, NB_F32, TOKENS, CHOSEN)};
    g.op->route(g.s, &routing,
                &(nb_router){gpu_matrix_of(&g, NB_F32, TOKENS, EXPERTS, logits), .logit_scale = 1});
    int32_t choices[TOKENS][CHOSEN];
    float weights[TOKENS][CHOSEN];
    gpu_read(&g, choices, routing.choices.data, sizeof choices);
    gpu_read(&g, weights, routing.weights.data, sizeof weights);
    const int32_t expected[TOKENS][CHOSEN] = {{20, 3, 35}, {9, 0, 1}, {33, 0, 1}, {7, 0, 1}};
    ck_assert_mem_eq(choices, expected, sizeof choices);
    for (int j = 0; j < CHOSEN; j++)
        ck_assert(weights[1][j] == (j == 0) && isnan(weights[2][j]) && isnan(weights[3][j]));
    gpu_close(&g);
}
END_TEST

/* As the engine makes them: by a linear that is not prepared. */
static void make_logits(nb_rig *rig, const nb_case *c)
{
    const int64_t count = c->outputs[0], stride = NB_ROUND_UP(count, 8);
    nb_linear linear = {.part_count = 1};
    linear.parts[0].weight = nb_rig_weight(rig, c->format, count, c->width);
    linear.parts[0].bias = nb_rig_weight(rig, c->format, 1, count);
    const nb_tensor x = nb_rig_random(rig, "x", c->tokens, c->width);
    const nb_tensor all = nb_rig_floats(rig, "logits", 1, c->tokens * stride, 1);
    const nb_tensor logits = {all.data, NB_F32, c->tokens, count, stride};
    NB_RIG_RUN(rig, linear, logits, absent, x, absent, &linear, &(nb_dropout){0});
    nb_rig_record(rig, "logits", logits, NB_ROUNDED_ONCE);
}

START_TEST(a_linear_makes_the_logits_of_180_experts_in_either_precision)
{
    if (_i == 1)
        multiply_in_fp8();
    const nb_case c = {
        "logits",        make_logits, .tokens = 19, .width = 64, .format = NB_WEIGHT_BF16,
        .outputs = {180}};
    assert_matches(&c, nb_plain_kernels());
}
END_TEST

/* -- Sinks, which come with gpt-oss's experts -- */

static const nb_case sink_cases[] = {
    {"a window that hides a whole step", nb_case_attention, .tokens = 131, .has_sinks = true,
     NB_HEADS(2, 1, 128), .window = 3, .lengths = {130, 1}},
    {"a head in strips", nb_case_attention, .tokens = 7, .has_sinks = true, NB_HEADS(2, 2, 256),
     .lengths = {7}},
};

START_TEST(a_sink_takes_its_share_of_the_softmax)
{
    assert_matches(&sink_cases[_i], nb_plain_kernels());
}
END_TEST

/* -- Refusals -- */

START_TEST(sizes_that_do_not_fit_are_named)
{
    const struct {
        int64_t width;
        nb_expert_sizes sizes;
        const char *cause;
    } refused[] = {
        {64, {513, 2, 64}, "2 of 513 experts"},
        {64, {20, 17, 64}, "17 of 20 experts"},
        {64, {4, 2, 96}, "an intermediate size of 96"},
        {72, {4, 2, 64}, "a hidden size of 72"},
    };
    for (size_t i = 0; i < NB_COUNT(refused); i++) {
        const nb_case c = {"refused",
                           nb_case_experts,
                           .tokens = 1,
                           .width = refused[i].width,
                           .format = NB_WEIGHT_BF16,
                           .experts = refused[i].sizes};
        nb_rig rig = nb_case_run(&c, emulated_target());
        ASSERT_REFUSED(!rig.failed, rig.error, refused[i].cause);
        nb_rig_close(&rig);
    }
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, matches_the_plain_twin_in_any_thread_order, 0, NB_COUNT(orders));
    tcase_add_loop_test(tests, many_rows_and_experts_match_the_plain_twin, 0, NB_COUNT(long_cases));
    tcase_add_loop_test(tests, a_jobs_adapted_experts_pass_at_any_width_and_rank, 0, 20);
    tcase_add_test(tests, the_clamp_cuts_values_and_gradients);
    tcase_add_loop_test(tests, weights_are_decoded_to_the_nearest_bf16, 0, NB_COUNT(formats));
    tcase_add_test(tests, a_tokens_bits_do_not_depend_on_the_others);
    tcase_add_test(tests, an_expert_beyond_2_to_the_32_values_gives_the_same_bits);
    tcase_add_test(tests, ties_go_to_the_first_and_a_nan_spoils_only_the_weights);
    tcase_add_loop_test(tests, a_linear_makes_the_logits_of_180_experts_in_either_precision, 0, 2);
    tcase_add_loop_test(tests, a_sink_takes_its_share_of_the_softmax, 0, NB_COUNT(sink_cases));
    tcase_add_test(tests, sizes_that_do_not_fit_are_named);
}
