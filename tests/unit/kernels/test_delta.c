/* The convolution and the gated delta rule, where the twins' awkward cases do not reach: long
 * examples, packing, feeding in pieces and extreme gates. */
#include <fenv.h>

#include "kernels/plain/plain.h"
#include "probes.h"
#include "support/suite.h"
#include "tables.h"

enum { KEY_HEADS = 2, VALUE_HEADS = 4, SIZE = 32, KEY_WIDTH = KEY_HEADS * SIZE };
enum { VALUE_WIDTH = VALUE_HEADS * SIZE, B_COL = 2 * KEY_WIDTH + VALUE_WIDTH };
enum { A_COL = B_COL + VALUE_HEADS };
#define HEADS {KEY_HEADS, SIZE, VALUE_HEADS, SIZE}

static const nb_dtype dtypes[] = {NB_F32, NB_BF16};

static const nb_kernels *best_table(nb_dtype dtype)
{
    const nb_kernels *tables[MAX_TABLES];
    return tables[list_tables(tables, dtype) - 1];
}

static void assert_sound(const nb_rig *rig)
{
    ck_assert_msg(!rig->failed, "%s", rig->error.message);
}

static nb_rig run_twin(const nb_case *c, nb_dtype precision)
{
    nb_rig plain = nb_case_run(c, (nb_rig_target){nb_plain_kernels(), 1, .precision = precision});
    assert_sound(&plain);
    return plain;
}

static void assert_close(const nb_rig *actual, const nb_rig *expected, const nb_case *c)
{
    nb_error err;
    double worst = 0;
    assert_sound(actual);
    ck_assert_msg(
        nb_results_match(&actual->results, &expected->results, actual->precision, &worst, &err),
        "%s on %s: %s", c->name, actual->kernels->device_kind(actual->device), err.message);
}

static void assert_same_bits(const nb_rig *actual, const nb_rig *expected, const nb_case *c)
{
    nb_error err;
    assert_sound(actual);
    assert_sound(expected);
    ck_assert_msg(nb_results_equal(&actual->results, &expected->results, &err), "%s: %s", c->name,
                  err.message);
}

/* -- Sizes that need several windows, slabs, rounds of heads and blocks of the convolution -- */

static const nb_case large_cases[] = {
    {"long examples", nb_case_delta_rule, .tokens = 2153, .delta = {2, 12, 4, 72},
     .lengths = {3, 1100, 512, 25, 513}},
    {"many examples", nb_case_delta_rule, .tokens = 250, .delta = {5, 8, 15, 8},
     .lengths = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 31, 33, 33}},
    {"a long prompt", nb_case_delta_rule, .tokens = 600, .delta = {3, 8, 3, 40},
     .keeps_state = true, .lengths = {600}},
    {"a wide convolution", nb_case_convolve, .tokens = 390, .width = 1100, .tap_count = 4,
     .format = NB_WEIGHT_BF16, .amplitude = 2, .lengths = {127, 131, 132}},
};

START_TEST(large_sizes_match_the_twin_on_any_thread_count)
{
    const nb_case *c = &large_cases[_i / 2];
    const nb_kernels *kernels = best_table(dtypes[_i % 2]);
    nb_rig plain = run_twin(c, kernels->activation_dtype);
    nb_rig alone = nb_case_run(c, target_of(kernels, 1));
    assert_close(&alone, &plain, c);
    for (int threads = 3; threads < 30; threads *= 3) {
        nb_rig shared = nb_case_run(c, target_of(kernels, threads));
        assert_same_bits(&shared, &alone, c);
        nb_rig_close(&shared);
    }
    nb_rig_close(&alone);
    nb_rig_close(&plain);
}
END_TEST

/* -- Calls on some of the rows -- */

/* The convolution feeds the delta rule, as in a model. */
typedef struct {
    nb_convolution convolution;
    nb_delta_rule rule;
    nb_tensor x, qkv, gates, o;
    nb_tensor dx, dqkv, d_gates, d_o;
} layer;

static layer make_layer(nb_rig *rig, const nb_case *c)
{
    static const float decay_logs[VALUE_HEADS] = {-6, -3, -1, 2};
    int32_t positions[1000];
    ck_assert_int_le(c->tokens, NB_COUNT(positions));
    layer l = {.rule = {.heads = c->delta}};
    l.convolution.forest = l.rule.forest = nb_case_forest(rig, c);
    for (int64_t index = 0; index < l.rule.forest.limbs.rows; index++) {
        nb_limb limb = nb_limb_at(&l.rule.forest, index);
        for (int32_t i = 0; i < limb.row_count; i++)
            positions[limb.first_row + i] = limb.first_position + i;
    }
    l.convolution.taps = nb_rig_weight(rig, NB_WEIGHT_BF16, B_COL, 4);
    l.convolution.positions = nb_rig_upload(rig, "positions", NB_I32, 1, c->tokens, positions);
    l.rule.decay_logs = (nb_weight){NB_WEIGHT_F32, 1, VALUE_HEADS, .values = decay_logs};
    l.rule.step_biases = nb_rig_weight(rig, NB_WEIGHT_BF16, 1, VALUE_HEADS);
    l.x = nb_rig_random(rig, "x", c->tokens, B_COL);
    l.qkv = nb_rig_random(rig, "qkv", c->tokens, B_COL);
    l.gates = nb_rig_random(rig, "gates", c->tokens, 2 * (int64_t)VALUE_HEADS);
    l.o = nb_rig_random(rig, "o", c->tokens, VALUE_WIDTH);
    l.dx = nb_rig_random(rig, "dx", c->tokens, B_COL);
    l.dqkv = nb_rig_random(rig, "dqkv", c->tokens, B_COL);
    l.d_gates = nb_rig_random(rig, "d_gates", c->tokens, l.gates.cols);
    l.d_o = nb_rig_random(rig, "d_o", c->tokens, VALUE_WIDTH);
    assert_sound(rig);
    return l;
}

/* Some rows of one example, as a call of their own. */
static layer rows_of(nb_rig *rig, layer l, int32_t first, int32_t count)
{
    nb_tensor *tensors[] = {&l.x, &l.qkv, &l.gates, &l.o, &l.dx, &l.dqkv, &l.d_gates, &l.d_o};
    for (size_t i = 0; i < NB_COUNT(tensors); i++)
        *tensors[i] = nb_tensor_rows(*tensors[i], first, count);
    l.convolution.positions = nb_tensor_cols(l.convolution.positions, first, count);
    l.convolution.forest = l.rule.forest =
        nb_case_forest(rig, &(nb_case){.tokens = count, .lengths = {count}});
    return l;
}

static void run_forward(const nb_rig *rig, layer l)
{
    rig->kernels->convolve(rig->stream, l.qkv, l.x, &l.convolution);
    rig->kernels->delta_rule(rig->stream, l.o, l.qkv, l.gates, &l.rule);
}

static void run_both_ways(const nb_rig *rig, layer l)
{
    run_forward(rig, l);
    rig->kernels->delta_rule_backward(rig->stream, l.dqkv, l.d_gates, l.d_o, l.qkv, l.gates,
                                      &l.rule);
    rig->kernels->convolve_backward(rig->stream, l.dx, l.dqkv, l.x, &l.convolution);
}

static void record_layer(nb_rig *rig, layer l)
{
    nb_rig_watch(rig, "of the layer");
    nb_rig_record(rig, "o", l.o, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "dx", l.dx, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "d_gates", l.d_gates, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "states", l.rule.states, NB_ROUNDED_INSIDE);
}

static void run_packed(nb_rig *rig, const nb_case *c)
{
    layer l = make_layer(rig, c);
    run_both_ways(rig, l);
    record_layer(rig, l);
}

static void run_each_alone(nb_rig *rig, const nb_case *c)
{
    layer l = make_layer(rig, c);
    for (int32_t e = 0, first = 0; c->lengths[e]; first += c->lengths[e++])
        run_both_ways(rig, rows_of(rig, l, first, c->lengths[e]));
    record_layer(rig, l);
}

START_TEST(packed_example_has_the_bits_that_it_has_alone)
{
    nb_case c = {"packing", .tokens = 800, .delta = HEADS, .lengths = {5, 1, 70, 33, 560, 2, 129}};
    const nb_kernels *tables[MAX_TABLES];
    for (int t = 0, count = list_tables(tables, dtypes[_i]); t < count; t++) {
        c.run = run_packed;
        nb_rig packed = nb_case_run(&c, target_of(tables[t], 2));
        c.run = run_each_alone;
        nb_rig alone = nb_case_run(&c, target_of(tables[t], 1));
        assert_same_bits(&packed, &alone, &c);
        nb_rig_close(&packed);
        nb_rig_close(&alone);
    }
}
END_TEST

/* The context lists the pieces' lengths, and then 0. */
static void run_in_pieces(nb_rig *rig, const nb_case *c)
{
    layer l = make_layer(rig, c);
    l.rule.states = nb_rig_floats(rig, "states", VALUE_WIDTH, SIZE, 1);
    l.rule.texts = nb_rig_indices(rig, "texts", 1, 1);
    l.rule.state_period = 1;
    rig->kernels->convolve(rig->stream, l.qkv, l.x, &l.convolution);
    int32_t first = 0;
    for (const int32_t *length = c->context; *length; first += *length++) {
        layer piece = rows_of(rig, l, first, *length);
        rig->kernels->delta_rule(rig->stream, piece.o, piece.qkv, piece.gates, &piece.rule);
    }
    record_layer(rig, l);
}

START_TEST(feeding_in_pieces_agrees_with_the_whole)
{
    nb_case c = {"pieces", run_in_pieces, .tokens = 150, .delta = HEADS, .lengths = {150}};
    c.context = (int32_t[]){150, 0};
    nb_rig whole = run_twin(&c, dtypes[_i]);
    c.context = (int32_t[]){1, 1, 45, 1, 1, 1, 97, 2, 1, 0};
    const nb_kernels *tables[MAX_TABLES];
    for (int t = 0, count = list_tables(tables, dtypes[_i]); t < count; t++) {
        nb_rig pieces = nb_case_run(&c, target_of(tables[t], 2));
        assert_close(&pieces, &whole, &c);
        nb_rig_close(&pieces);
    }
    nb_rig_close(&whole);
}
END_TEST

/* -- Extremes. Each changes the inputs of nb_case_delta_rule, to values that bf16 holds. -- */

static void put(nb_tensor t, int64_t row, int64_t col, float value)
{
    if (t.dtype == NB_BF16)
        *(uint16_t *)nb_tensor_at(t, row, col) = nb_bf16_from_float(value);
    else
        *(float *)nb_tensor_at(t, row, col) = nb_round_to(NB_BF16, value);
}

static void fill(nb_tensor t, int64_t row, int64_t first_col, int64_t count, float value)
{
    for (int64_t col = first_col; col < first_col + count; col++)
        put(t, row, col, value);
}

typedef void row_change(nb_tensor x, nb_tensor dy, int64_t t);

/* The heads' rates differ, so their decays go from e^-0.04 to e^-800 a token. */
static void decay_strongly(nb_tensor x, nb_tensor dy, int64_t t)
{
    (void)dy;
    fill(x, t, A_COL, VALUE_HEADS, 40);
}

static void forget_now_and_then(nb_tensor x, nb_tensor dy, int64_t t)
{
    (void)dy;
    fill(x, t, A_COL, VALUE_HEADS, t % 23 == 2 ? 1e30F : -2);
}

static void shut_gates(nb_tensor x, nb_tensor dy, int64_t t)
{
    (void)dy;
    if (t % 3)
        fill(x, t, B_COL, VALUE_HEADS, t % 3 == 1 ? -21 : -200);
}

/* The state fades from the first tokens on, and its gradient from the last ones back. */
static void fall_silent(nb_tensor x, nb_tensor dy, int64_t t)
{
    fill(x, t, A_COL, VALUE_HEADS, 4);
    if (t >= 5)
        fill(x, t, B_COL - VALUE_WIDTH, VALUE_WIDTH, 0);
    if (t >= 5 && t < x.rows - 5)
        fill(dy, t, 0, VALUE_WIDTH, 0);
}

static void zero_some_keys(nb_tensor x, nb_tensor dy, int64_t t)
{
    (void)dy;
    if (t % 4 < 2)
        fill(x, t, t % 4 * KEY_WIDTH, KEY_WIDTH, 0);
}

/* Each token all but erases the one before it. */
static void align_keys(nb_tensor x, nb_tensor dy, int64_t t)
{
    (void)dy;
    for (int64_t head = 0; head < KEY_HEADS; head++)
        fill(x, t, KEY_WIDTH + head * SIZE + 1, SIZE - 1, 4);
    fill(x, t, B_COL, VALUE_HEADS, 5);
    fill(x, t, A_COL, VALUE_HEADS, -6);
}

typedef struct {
    const char *name;
    row_change *change;
} extreme;

enum { STRONG_DECAYS, SILENCE };
static const extreme extremes[] = {
    [STRONG_DECAYS] = {"strong decays", decay_strongly}, [SILENCE] = {"silence", fall_silent},
    {"total forgetting", forget_now_and_then},           {"shut gates", shut_gates},
    {"zero keys and queries", zero_some_keys},
};

static void make_extreme(nb_rig *rig, const void *context)
{
    const extreme *e = context;
    nb_tensor x = tensor_named(rig, "x"), dy = tensor_named(rig, "dy");
    for (int64_t t = 0; t < x.rows; t++)
        e->change(x, dy, t);
    feclearexcept(FE_ALL_EXCEPT);
}

static nb_case extreme_case(const extreme *e)
{
    return (nb_case){e->name,          nb_case_delta_rule,      .tokens = 300, .delta = HEADS,
                     .lengths = {300}, .prepare = make_extreme, .context = e};
}

START_TEST(extremes_match_the_twin)
{
    nb_case c = extreme_case(&extremes[_i / 2]);
    nb_rig plain = run_twin(&c, dtypes[_i % 2]);
    const nb_kernels *tables[MAX_TABLES];
    for (int t = 0, count = list_tables(tables, dtypes[_i % 2]); t < count; t++) {
        nb_rig rig = nb_case_run(&c, target_of(tables[t], 1));
        assert_close(&rig, &plain, &c);
        nb_rig_close(&rig);
    }
    nb_rig_close(&plain);
}
END_TEST

static double relative_error(nb_tensor actual, nb_tensor exact)
{
    double squares = 0, error_squares = 0;
    for (int64_t i = 0; i < exact.rows * exact.cols; i++) {
        double value = actual.dtype == NB_BF16 ? nb_bf16_to_float(((uint16_t *)actual.data)[i])
                                               : ((float *)actual.data)[i];
        double expected = ((float *)exact.data)[i];
        squares += expected * expected;
        error_squares += (value - expected) * (value - expected);
    }
    return sqrt(error_squares / squares);
}

/* A chunk's writes all but cancel here, so errors are held against a whole tensor's norm: the
 * twins' share in fp32, and in bf16 a rounding for each of a chunk's 32 tokens. */
START_TEST(parallel_keys_stay_stable)
{
    nb_case c = extreme_case(&(extreme){"parallel keys", align_keys});
    nb_rig plain = run_twin(&c, dtypes[_i]);
    nb_rig rig = nb_case_run(&c, target_of(best_table(dtypes[_i]), 1));
    assert_sound(&rig);
    double allowed = dtypes[_i] == NB_BF16 ? 32 * 0x1p-8 : 5e-6;
    for (size_t i = 0; i < plain.results.count; i++) {
        const nb_result *exact = &plain.results.items[i];
        if (exact->accuracy == NB_EXACT)
            continue;
        double error = relative_error(rig.results.items[i].values, exact->values);
        ck_assert_msg(error <= allowed, "%s is off by %.3g of its norm", exact->name, error);
    }
    nb_rig_close(&rig);
    nb_rig_close(&plain);
}
END_TEST

START_TEST(strong_decays_neither_overflow_nor_underflow)
{
    nb_case c = extreme_case(&extremes[STRONG_DECAYS]);
    nb_rig rig = nb_case_run(&c, target_of(best_table(dtypes[_i]), 1));
    ck_assert_int_eq(fetestexcept(FE_OVERFLOW | FE_UNDERFLOW), 0);
    assert_sound(&rig);
    nb_rig_close(&rig);
}
END_TEST

START_TEST(faded_state_leaves_no_subnormal_output)
{
    nb_case c = extreme_case(&extremes[SILENCE]);
    nb_rig rig = nb_case_run(&c, target_of(best_table(NB_F32), 1));
    assert_sound(&rig);
    const char *names[] = {"y", "dx"};
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        nb_tensor t = tensor_named(&rig, names[i]);
        int subnormal_count = 0;
        for (int64_t row = 0; row < t.rows; row++)
            for (int64_t col = 0; col < t.cols; col++)
                subnormal_count += fpclassify(element(&rig, t, row, col)) == FP_SUBNORMAL;
        ck_assert_int_eq(subnormal_count, 0);
    }
    nb_rig_close(&rig);
}
END_TEST

static void poison(nb_rig *rig, const void *context)
{
    put(tensor_named(rig, "x"), 40, *(const int *)context, NAN);
}

START_TEST(nan_in_any_input_reaches_the_output)
{
    static const int cols[] = {0, KEY_WIDTH, 2 * KEY_WIDTH, B_COL, A_COL};
    for (size_t i = 0; i < NB_COUNT(cols); i++) {
        nb_case c = extreme_case(&extremes[STRONG_DECAYS]);
        c.prepare = poison, c.context = &cols[i];
        nb_rig rig = nb_case_run(&c, target_of(best_table(NB_F32), 1));
        ck_assert_float_nan(element(&rig, tensor_named(&rig, "y"), 40, 0));
        nb_rig_close(&rig);
    }
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, large_sizes_match_the_twin_on_any_thread_count, 0,
                        2 * NB_COUNT(large_cases));
    tcase_add_loop_test(tests, packed_example_has_the_bits_that_it_has_alone, 0, 2);
    tcase_add_loop_test(tests, feeding_in_pieces_agrees_with_the_whole, 0, 2);
    tcase_add_loop_test(tests, extremes_match_the_twin, 0, 2 * NB_COUNT(extremes));
    tcase_add_loop_test(tests, parallel_keys_stay_stable, 0, 2);
    tcase_add_loop_test(tests, strong_decays_neither_overflow_nor_underflow, 0, 2);
    tcase_add_test(tests, faded_state_leaves_no_subnormal_output);
    tcase_add_test(tests, nan_in_any_input_reaches_the_output);
}
