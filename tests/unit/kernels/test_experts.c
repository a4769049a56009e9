/* The router and the experts, where the twins' awkward cases do not reach. */
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "kernels/cpu/waves.h"
#include "kernels/plain/plain.h"
#include "probes.h"
#include "support/suite.h"
#include "tables.h"

static const nb_tensor absent;

/* The CPU's tables in fp32 and in bf16, and then the plain twin. */
static const nb_kernels *tables[2 * MAX_TABLES + 1];
static int cpu_table_count;

static void assert_sound(const nb_rig *rig)
{
    ck_assert_msg(!rig->failed, "%s", rig->error.message);
}

static nb_rig open_rig(int table, nb_expert_sizes sizes, int64_t tokens, int64_t width)
{
    const nb_kernel_limits limits = {.token_count = tokens,
                                     .feature_count = width,
                                     .hidden_size = width,
                                     .experts = sizes,
                                     .rank = 8};
    nb_rig rig = nb_rig_open(target_of(tables[table], 3), &limits);
    assert_sound(&rig);
    return rig;
}

/* -- Sizes that need several windows, waves and slices -- */

static const nb_case large_cases[] = {
    {"two windows, and an expert in several waves", nb_case_experts,
     .tokens = NB_WINDOW_TOKENS + 77, .width = 9, .format = NB_WEIGHT_BF16, .experts = {6, 3, 5},
     .rank = 3, .has_bias = true, .has_residual = true},
    {"more experts than a wave has groups", nb_case_experts, .tokens = 90, .width = 20,
     .format = NB_WEIGHT_F16, .experts = {2 * NB_WAVE_GROUPS + 9, 8, 7}, .rank = 2},
    {"wide tokens", nb_case_experts, .tokens = 7, .width = 1664, .format = NB_WEIGHT_MXFP4,
     .experts = {3, 2, 32}, .rank = 4, .has_bias = true},
    {"wide experts", nb_case_experts, .tokens = 7, .width = 32, .format = NB_WEIGHT_NF4,
     .experts = {3, 2, 1600}, .rank = 4, .unadapted_parts = 2},
    {"a router of many tokens", nb_case_route, .tokens = 2100, .width = 5, .format = NB_WEIGHT_BF16,
     .experts = {19, 4, 1}, .normalizes_over_all = true, .scales_experts = true,
     .has_residual = true},
};

START_TEST(large_sizes_match_the_twin_on_any_thread_count)
{
    const nb_case *c = &large_cases[_i / 2];
    const nb_dtype dtype = _i % 2 ? NB_BF16 : NB_F32;
    const nb_kernels *of_dtype[MAX_TABLES];
    const nb_kernels *best = of_dtype[list_tables(of_dtype, dtype) - 1];
    nb_rig plain = nb_case_run(c, (nb_rig_target){nb_plain_kernels(), 1, .precision = dtype});
    nb_rig alone = nb_case_run(c, target_of(best, 1));
    assert_sound(&plain);
    assert_sound(&alone);
    nb_error err;
    double worst = 0;
    ck_assert_msg(nb_results_match(&alone.results, &plain.results, dtype, &worst, &err), "%s: %s",
                  c->name, err.message);
    for (int threads = 3; threads < 30; threads *= 3) {
        nb_rig shared = nb_case_run(c, target_of(best, threads));
        assert_sound(&shared);
        ck_assert_msg(nb_results_equal(&shared.results, &alone.results, &err), "%s: %s", c->name,
                      err.message);
        nb_rig_close(&shared);
    }
    nb_rig_close(&alone);
    nb_rig_close(&plain);
}
END_TEST

START_TEST(scratch_memory_stops_growing_with_the_tokens)
{
    nb_rig rig = open_rig(_i, (nb_expert_sizes){0}, 1, 1);
    nb_kernel_limits limits = {
        .token_count = NB_WINDOW_TOKENS, .hidden_size = 2048, .experts = {128, 8, 768}, .rank = 16};
    size_t of_a_window = rig.kernels->scratch_bytes(rig.device, &limits);
    limits.token_count = 32768;
    ck_assert_uint_eq(rig.kernels->scratch_bytes(rig.device, &limits), of_a_window);
    ck_assert_uint_lt(of_a_window, 80 << 20);
    nb_rig_close(&rig);
}
END_TEST

/* -- Runs that must give the same bits -- */

typedef struct {
    nb_experts experts;
    nb_routing routing;
    nb_tensor x, dy;
} layer;

typedef struct {
    nb_tensor y, dx, d_weights;
} outputs;

static nb_routing make_routing(nb_rig *rig, int64_t tokens, int64_t chosen_count)
{
    int32_t *zeros = nb_alloc((size_t)(tokens * chosen_count), sizeof *zeros);
    nb_tensor choices = nb_rig_upload(rig, "choices", NB_I32, tokens, chosen_count, zeros);
    free(zeros);
    return (nb_routing){choices, nb_rig_floats(rig, "weights", tokens, chosen_count, 1)};
}

static layer make_layer(nb_rig *rig, nb_weight_format format, int64_t tokens)
{
    const nb_expert_sizes sizes = rig->stream->limits.experts;
    const int64_t d = rig->stream->limits.hidden_size, f = sizes.width;
    const nb_rig_scales scales = {.is_single_quantized = true, .block = {32, 32}};
    layer l = {{sizes, .lora_scale = 2}, .routing = make_routing(rig, tokens, sizes.chosen_count)};
    l.experts.gate_up.weight = nb_rig_scaled_weight(rig, format, scales, 2 * f * sizes.count, d);
    l.experts.down.weight = nb_rig_scaled_weight(rig, format, scales, d * sizes.count, f);
    l.experts.kept_gate_up = nb_rig_random(rig, "kept", tokens * sizes.chosen_count, 2 * f);
    l.x = nb_rig_random(rig, "x", tokens, d);
    l.dy = nb_rig_random(rig, "dy", tokens, d);
    nb_router router = {nb_rig_floats(rig, "logits", tokens, sizes.count, 1), .logit_scale = 1};
    rig->kernels->route(rig->stream, &l.routing, &router);
    return l;
}

static void adapt(nb_rig *rig, nb_linear_part *part, int64_t expert_count, int64_t rank)
{
    part->a = nb_rig_random(rig, "a", expert_count * rank, part->weight.cols);
    part->b = nb_rig_random(rig, "b", part->weight.rows, rank);
    part->a_gradient = nb_rig_floats(rig, "da", part->a.rows, part->a.cols, 1);
    part->b_gradient = nb_rig_floats(rig, "db", part->b.rows, part->b.cols, 1);
}

static outputs run_tokens(nb_rig *rig, layer l, int64_t first, int64_t count)
{
    const int64_t k = l.experts.sizes.chosen_count;
    nb_tensor x = nb_tensor_rows(l.x, first, count), dy = nb_tensor_rows(l.dy, first, count);
    nb_routing routing = {nb_tensor_rows(l.routing.choices, first, count),
                          nb_tensor_rows(l.routing.weights, first, count)};
    l.experts.kept_gate_up.rows = count * k;
    outputs out = {.y = nb_rig_random(rig, "y", count, x.cols)};
    out.dx = nb_rig_random(rig, "dx", count, x.cols);
    out.d_weights = nb_rig_floats(rig, "d_weights", count, k, 1);
    rig->kernels->experts(rig->stream, out.y, x, x, &routing, &l.experts);
    rig->kernels->experts_backward(rig->stream, out.dx, out.d_weights, dy, x, &routing, &l.experts);
    return out;
}

static void assert_same_rows(nb_tensor part, nb_tensor whole, int64_t first)
{
    for (int64_t row = 0; row < part.rows; row++)
        ck_assert_mem_eq(nb_tensor_at(part, row, 0), nb_tensor_at(whole, first + row, 0),
                         (size_t)part.cols * nb_dtype_size(part.dtype));
}

static void assert_same_outputs(outputs part, outputs whole, int64_t first)
{
    assert_same_rows(part.y, whole.y, first);
    assert_same_rows(part.dx, whole.dx, first);
    assert_same_rows(part.d_weights, whole.d_weights, first);
}

START_TEST(a_token_alone_has_the_bits_that_it_has_among_many)
{
    enum { TOKENS = NB_WINDOW_TOKENS + 9, EXPERTS = 7 };
    nb_rig rig = open_rig(_i, (nb_expert_sizes){EXPERTS, 3, 6}, TOKENS, 19);
    layer l = make_layer(&rig, NB_WEIGHT_NF4, TOKENS);
    adapt(&rig, &l.experts.gate_up, EXPERTS, 3);
    adapt(&rig, &l.experts.down, EXPERTS, 3);
    outputs all = run_tokens(&rig, l, 0, TOKENS);
    for (int64_t t = TOKENS - 1; t >= 0; t -= 500)
        assert_same_outputs(run_tokens(&rig, l, t, 1), all, t);
    nb_rig_close(&rig);
}
END_TEST

static nb_weight decoded(nb_rig *rig, nb_weight w)
{
    float *values = nb_rig_reserve(rig, (size_t)(w.rows * w.cols) * sizeof *values);
    nb_weight_decode(values, &w, 0, w.rows * w.cols);
    return (nb_weight){NB_WEIGHT_F32, w.rows, w.cols, .values = values};
}

static const nb_weight_format formats[] = {NB_WEIGHT_MXFP4, NB_WEIGHT_NF4, NB_WEIGHT_FP8,
                                           NB_WEIGHT_BF16};

START_TEST(packed_experts_give_the_bits_of_their_decoded_values)
{
    enum { TOKENS = 5 };
    /* Rows of whole blocks of 64 for gate and up, and not for down. */
    nb_rig rig = open_rig(_i, (nb_expert_sizes){3, 2, 96}, TOKENS, 192);
    for (size_t i = 0; i < NB_COUNT(formats); i++) {
        layer l = make_layer(&rig, formats[i], TOKENS);
        outputs packed = run_tokens(&rig, l, 0, TOKENS);
        l.experts.gate_up.weight = decoded(&rig, l.experts.gate_up.weight);
        l.experts.down.weight = decoded(&rig, l.experts.down.weight);
        assert_same_outputs(packed, run_tokens(&rig, l, 0, TOKENS), 0);
    }
    nb_rig_close(&rig);
}
END_TEST

/* Room for `count` times the bytes, of which only the last, a copy, can be read. The test's process
 * ends before the addresses are missed. */
static const void *last_of(const void *bytes, int64_t size, int64_t count)
{
    char *all = mmap(NULL, (size_t)(size * count), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ck_assert(all != MAP_FAILED);
    int64_t start = size * (count - 1), in_page = start % sysconf(_SC_PAGESIZE);
    ck_assert(!mprotect(all + start - in_page, (size_t)(in_page + size), PROT_READ | PROT_WRITE));
    memcpy(all + start, bytes, (size_t)size);
    return all;
}

static nb_weight as_last_expert(nb_weight w, int64_t count)
{
    const int64_t value_count = w.rows * w.cols;
    w.values = last_of(w.values, value_count * nb_weight_bits(w.format) / 8, count);
    if (w.format == NB_WEIGHT_MXFP4)
        w.scale_codes = last_of(w.scale_codes, value_count / NB_MXFP4_BLOCK_VALUES, count);
    int64_t block_values =
        w.format == NB_WEIGHT_FP8 ? w.block.rows * w.block.cols : NB_NF4_BLOCK_VALUES;
    if (w.scales)
        w.scales = last_of(w.scales, value_count / block_values * (int64_t)sizeof(float), count);
    w.rows *= count;
    return w;
}

START_TEST(idle_experts_are_not_read_in_a_stack_past_32_bits)
{
    enum { TOKENS = 2, SIDE = 128, EXPERTS = (1 << 18) + 1 };
    nb_rig small = open_rig(_i, (nb_expert_sizes){1, 1, SIDE}, TOKENS, SIDE);
    nb_rig large = open_rig(_i, (nb_expert_sizes){EXPERTS, 1, SIDE}, TOKENS, SIDE);
    for (size_t i = 0; i < NB_COUNT(formats); i++) {
        layer l = make_layer(&small, formats[i], TOKENS);
        outputs alone = run_tokens(&small, l, 0, TOKENS);
        l.experts.sizes.count = EXPERTS;
        l.experts.gate_up.weight = as_last_expert(l.experts.gate_up.weight, EXPERTS);
        l.experts.down.weight = as_last_expert(l.experts.down.weight, EXPERTS);
        l.routing.choices =
            nb_rig_upload(&large, "last", NB_I32, TOKENS, 1, (int32_t[]){EXPERTS - 1, EXPERTS - 1});
        assert_same_outputs(run_tokens(&large, l, 0, TOKENS), alone, 0);
    }
    nb_rig_close(&large);
    nb_rig_close(&small);
}
END_TEST

/* -- The router -- */

static nb_routing route_one(nb_rig *rig, const float logits[5], bool normalizes_over_all)
{
    nb_routing routing = make_routing(rig, 1, 3);
    nb_router router = {nb_rig_upload(rig, "logits", NB_F32, 1, 5, logits), .logit_scale = 1,
                        .normalizes_over_all = normalizes_over_all};
    rig->kernels->route(rig->stream, &routing, &router);
    return routing;
}

START_TEST(the_first_of_equal_logits_is_chosen)
{
    nb_rig rig = open_rig(_i, (nb_expert_sizes){5, 3, 1}, 1, 1);
    nb_routing routing = route_one(&rig, (float[]){1, -INFINITY, 1, 2, 1}, false);
    ck_assert_mem_eq(routing.choices.data, ((int32_t[]){3, 0, 2}), 3 * sizeof(int32_t));
    ck_assert_float_eq_tol(element(&rig, routing.weights, 0, 2), 1 / (2 + expf(1)), 1e-6F);
    nb_rig_close(&rig);
}
END_TEST

START_TEST(a_logit_that_is_not_finite_gives_distinct_choices_and_nan)
{
    nb_rig rig = open_rig(_i, (nb_expert_sizes){5, 3, 1}, 1, 1);
    for (int i = 0; i < 20; i++) {
        float logits[5] = {3, 1, 4, 2, 0};
        logits[i % 5] = i < 10 ? NAN : INFINITY;
        nb_routing routing = route_one(&rig, logits, i % 2);
        const int32_t *choices = routing.choices.data;
        for (int j = 0; j < 3; j++) {
            ck_assert(choices[j] >= 0 && choices[j] < 5 && choices[j] != choices[(j + 1) % 3]);
            ck_assert_float_nan(element(&rig, routing.weights, 0, j));
        }
    }
    nb_rig_close(&rig);
}
END_TEST

/* Routes the token x, and returns the sum of weights * d_weights. */
static double routed_objective(nb_rig *rig, const nb_routing *routing, const nb_router *router,
                               nb_tensor x, nb_tensor d_weights)
{
    nb_linear linear = {.parts = {{.weight = router->weight}}, .part_count = 1};
    rig->kernels->linear(rig->stream, router->logits, absent, x, absent, &linear, &(nb_dropout){0});
    rig->kernels->route(rig->stream, routing, router);
    double sum = 0;
    for (int64_t j = 0; j < d_weights.cols; j++)
        sum += (double)element(rig, routing->weights, 0, j) * element(rig, d_weights, 0, j);
    return sum;
}

START_TEST(plain_route_backward_is_the_derivative_of_route)
{
    enum { WIDTH = 9, EXPERTS = 6, CHOSEN = 3 };
    const float step = 0x1p-8F;
    nb_rig rig = open_rig(cpu_table_count, (nb_expert_sizes){EXPERTS, CHOSEN, 1}, 1, WIDTH);
    nb_router router = {nb_rig_floats(&rig, "logits", 1, EXPERTS, 1), .logit_scale = 0.7F,
                        .normalizes_over_all = _i % 2};
    router.weight = nb_rig_weight(&rig, NB_WEIGHT_BF16, EXPERTS, WIDTH);
    router.expert_scales =
        nb_rig_weight(&rig, _i / 2 ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT, 1, EXPERTS);
    nb_routing routing = make_routing(&rig, 1, CHOSEN);
    nb_tensor x = nb_rig_random(&rig, "x", 1, WIDTH), dx = nb_rig_random(&rig, "dx", 1, WIDTH);
    nb_tensor d_weights = nb_rig_floats(&rig, "d_weights", 1, CHOSEN, 1);
    routed_objective(&rig, &routing, &router, x, d_weights);
    rig.kernels->route_backward(rig.stream, dx, absent, d_weights, &routing, &router);
    for (int64_t i = 0; i < WIDTH; i++) {
        float value = element(&rig, x, 0, i);
        nb_rig_set(&rig, x, 0, i, value + step);
        double rise = routed_objective(&rig, &routing, &router, x, d_weights);
        nb_rig_set(&rig, x, 0, i, value - step);
        rise -= routed_objective(&rig, &routing, &router, x, d_weights);
        nb_rig_set(&rig, x, 0, i, value);
        ck_assert_double_eq_tol(element(&rig, dx, 0, i), rise / (2 * step), 3e-5);
    }
    nb_rig_close(&rig);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    int count = list_tables(tables, NB_F32);
    count += list_tables(tables + count, NB_BF16);
    cpu_table_count = count;
    tables[count] = nb_plain_kernels();
    tcase_add_loop_test(tests, large_sizes_match_the_twin_on_any_thread_count, 0,
                        2 * NB_COUNT(large_cases));
    tcase_add_loop_test(tests, scratch_memory_stops_growing_with_the_tokens, 0, count);
    tcase_add_loop_test(tests, a_token_alone_has_the_bits_that_it_has_among_many, 0, count);
    tcase_add_loop_test(tests, packed_experts_give_the_bits_of_their_decoded_values, 0, count);
    tcase_add_loop_test(tests, idle_experts_are_not_read_in_a_stack_past_32_bits, 0, count + 1);
    tcase_add_loop_test(tests, the_first_of_equal_logits_is_chosen, 0, count + 1);
    tcase_add_loop_test(tests, a_logit_that_is_not_finite_gives_distinct_choices_and_nan, 0,
                        count + 1);
    tcase_add_loop_test(tests, plain_route_backward_is_the_derivative_of_route, 0, 4);
}
