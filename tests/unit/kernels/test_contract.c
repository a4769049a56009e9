/* What kernels.h promises beyond closeness to the plain twin. Each test runs once for every
 * instruction set that this machine has, and once for the plain twin. */
#include <math.h>

#include "engine/rig/cases.h"
#include "kernels/cpu/cpu.h"
#include "kernels/plain/plain.h"
#include "probes.h"
#include "support/suite.h"
#include "tables.h"
#include "tensor/fixed_point.h"

static const nb_tensor absent;
static const nb_dropout no_dropout;

static const nb_kernels *back_ends[1 + NB_ISA_COUNT];

static nb_rig open_rig(int back_end)
{
    const nb_kernel_limits limits = {.token_count = 200,
                                     .key_count = 200,
                                     .feature_count = 200,
                                     .hidden_size = 64,
                                     .vocab_size = 2000,
                                     .loss_row_count = 16,
                                     NB_HEADS(4, 2, 32),
                                     .rank = 8};
    return nb_rig_open(target_of(back_ends[back_end], 2), &limits);
}

static void assert_same_bits(nb_rig *rig, nb_tensor a, nb_tensor b)
{
    for (int64_t row = 0; row < a.rows; row++)
        for (int64_t col = 0; col < a.cols; col++)
            if (element(rig, a, row, col) != element(rig, b, row, col))
                ck_abort_msg("[%d, %d] differs", (int)row, (int)col);
}

/* -- Memory and rows -- */

/* AddressSanitizer would otherwise end the process at an impossible request. */
const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return "allocator_may_return_null=1";
}

START_TEST(allocation_is_aligned_or_refused_with_its_size)
{
    nb_rig rig = open_rig(_i);
    nb_error err;
    void *memory = rig.kernels->allocate(rig.device, 3, &err);
    ASSERT_OK(memory, err);
    ck_assert_uint_eq((uintptr_t)memory % 256, 0);
    rig.kernels->release(rig.device, memory);
    ASSERT_REFUSED(rig.kernels->allocate(rig.device, (size_t)1 << 60, &err), err,
                   "cannot allocate");
    nb_rig_close(&rig);
}
END_TEST

/* The twins share this code, so comparing them would prove nothing. */
START_TEST(rows_go_where_their_indices_say)
{
    nb_rig rig = open_rig(_i);
    enum { COLS = 70001 };
    nb_tensor rows = nb_rig_upload(&rig, "rows", NB_I32, 1, 2, (int32_t[]){3, 1});
    nb_tensor x = nb_rig_random(&rig, "x", 4, COLS), y = nb_rig_random(&rig, "y", 4, COLS);
    nb_tensor picked = nb_rig_random(&rig, "picked", 2, COLS);
    rig.kernels->gather_rows(rig.stream, picked, x, rows);
    assert_same_bits(&rig, nb_tensor_rows(picked, 0, 1), nb_tensor_rows(x, 3, 1));
    assert_same_bits(&rig, nb_tensor_rows(picked, 1, 1), nb_tensor_rows(x, 1, 1));

    rig.kernels->zero(rig.stream, y);
    rig.kernels->copy(rig.stream, nb_tensor_rows(y, 2, 1), nb_tensor_rows(x, 2, 1));
    rig.kernels->scatter_rows(rig.stream, y, picked, rows);
    assert_same_bits(&rig, nb_tensor_rows(y, 1, 3), nb_tensor_rows(x, 1, 3));
    ck_assert(element(&rig, y, 0, 0) == 0 && element(&rig, y, 0, COLS - 1) == 0);
    nb_rig_close(&rig);
}
END_TEST

START_TEST(each_row_is_scaled_by_its_own_weight)
{
    enum { ROWS = 4, COLS = 61 };
    const float weights[ROWS] = {1, 0, -0.3F, 7};
    nb_rig rig = open_rig(_i);
    nb_tensor x = nb_rig_random(&rig, "x", ROWS, COLS), y = nb_rig_random(&rig, "y", ROWS, COLS);
    rig.kernels->copy(rig.stream, y, x);
    rig.kernels->scale_rows(rig.stream, nb_tensor_cols(y, 0, COLS - 1),
                            nb_rig_upload(&rig, "weights", NB_F32, 1, ROWS, weights));
    for (int t = 0; t < ROWS; t++)
        for (int i = 0; i < COLS; i++)
            ck_assert_float_eq(element(&rig, y, t, i),
                               element(&rig, x, t, i) * (i < COLS - 1 ? weights[t] : 1));
    nb_rig_close(&rig);
}
END_TEST

START_TEST(scale_multiplies_every_value)
{
    nb_rig rig = open_rig(_i);
    nb_tensor x = nb_rig_upload(&rig, "x", NB_F32, 2, 2, (float[]){1, -2, 0, 0.25F});
    rig.kernels->scale(rig.stream, x, 12);
    assert_same_bits(&rig, x, nb_rig_upload(&rig, "12 x", NB_F32, 2, 2, (float[]){12, -24, 0, 3}));
    nb_rig_close(&rig);
}
END_TEST

START_TEST(unzipping_puts_the_gates_first)
{
    const float zipped[] = {1, 2, -1, -2, 3, 4, -3, -4, 5, 6, -5, -6};
    const float unzipped[] = {-1, -2, -3, -4, -5, -6, 1, 2, 3, 4, 5, 6};
    nb_rig rig = open_rig(_i);
    nb_tensor x = nb_rig_upload(&rig, "x", NB_F32, 1, NB_COUNT(zipped), zipped);
    rig.kernels->unzip_heads(rig.stream, x, 2);
    assert_same_bits(&rig, x, nb_rig_upload(&rig, "unzipped", NB_F32, 1, x.cols, unzipped));
    rig.kernels->zip_heads(rig.stream, x, 2);
    assert_same_bits(&rig, x, nb_rig_upload(&rig, "zipped", NB_F32, 1, x.cols, zipped));
    nb_rig_close(&rig);
}
END_TEST

START_TEST(each_head_is_normed_on_its_own_and_added_to_the_residual)
{
    nb_rig rig = open_rig(_i);
    nb_tensor x = nb_rig_upload(&rig, "x", NB_F32, 1, 4, (float[]){2, -2, 8, 8});
    nb_tensor y = nb_rig_upload(&rig, "y", NB_F32, 1, 4, (float[]){10, 20, 30, 40});
    rig.kernels->rms_norm(rig.stream, y, x, y, &(nb_weight){.cols = 2}, 0);
    assert_same_bits(&rig, y, nb_rig_upload(&rig, "sum", NB_F32, 1, 4, (float[]){11, 19, 31, 41}));
    nb_rig_close(&rig);
}
END_TEST

START_TEST(activations_have_the_values_of_pytorch)
{
    enum { COUNT = 4 };
    const struct {
        nb_activation activation;
        double values[COUNT];
    } expected[] = {{NB_GELU_TANH, {-0.00363739208, -0.15428599, 0.149675351, 1.95459769}},
                    {NB_SIGMOID, {0.0474258732, 0.377540669, 0.562176501, 0.880797078}}};
    nb_rig rig = open_rig(_i);
    nb_tensor gate = nb_rig_upload(&rig, "gate", NB_F32, 1, COUNT, (float[]){-3, -0.5F, 0.25F, 2});
    nb_tensor up = nb_rig_upload(&rig, "up", NB_F32, 1, COUNT, (float[]){1, 1, 1, 1});
    nb_tensor y = nb_rig_random(&rig, "y", 1, COUNT);
    for (size_t e = 0; e < NB_COUNT(expected); e++) {
        rig.kernels->glu(rig.stream, y, gate, up, expected[e].activation);
        for (int i = 0; i < COUNT; i++)
            ck_assert_double_eq_tol(element(&rig, y, 0, i) / expected[e].values[i], 1, 2e-6);
    }
    nb_rig_close(&rig);
}
END_TEST

/* -- Weights -- */

static nb_tensor identity(nb_rig *rig, int64_t size)
{
    nb_tensor t = nb_rig_random(rig, "identity", size, size);
    rig->kernels->zero(rig->stream, t);
    for (int64_t i = 0; i < size; i++)
        nb_rig_set(rig, t, i, i, 1);
    return t;
}

/* Multiplying by the identity rounds nothing. On the host, the weight can be decoded in place. */
static void assert_products_see_decoded_values(nb_rig *rig, nb_weight weight)
{
    int64_t rows = weight.rows, cols = weight.cols;
    nb_linear linear = {.parts = {{.weight = weight}}, .part_count = 1};
    nb_tensor y = nb_rig_random(rig, "y", cols, rows), dx = nb_rig_random(rig, "dx", rows, cols);
    rig->kernels->linear(rig->stream, y, absent, identity(rig, cols), absent, &linear, &no_dropout);
    rig->kernels->linear_backward(rig->stream, dx, identity(rig, rows),
                                  nb_rig_random(rig, "x", rows, cols), absent, &linear,
                                  &no_dropout);
    for (int64_t i = 0; i < rows * cols; i++) {
        float value;
        nb_weight_decode(&value, &linear.parts[0].weight, i, 1);
        if (element(rig, y, i % cols, i / cols) != value ||
            element(rig, dx, i / cols, i % cols) != value)
            ck_abort_msg("value %d of format %d, %d wide, differs", (int)i, weight.format,
                         (int)cols);
    }
}

START_TEST(products_dequantize_to_the_bit)
{
    nb_rig rig = open_rig(_i);
    for (nb_weight_format format = NB_WEIGHT_F32; format <= NB_WEIGHT_FP8; format++)
        assert_products_see_decoded_values(&rig, nb_rig_weight(&rig, format, 3, 50));
    const struct {
        nb_weight_format format;
        nb_rig_scales scales;
        int64_t rows, cols;
    } weights[] = {
        {NB_WEIGHT_NF4, {0}, 90, 192},
        {NB_WEIGHT_NF4, {0}, 35, 99},
        {NB_WEIGHT_NF4, {.is_single_quantized = true}, 20, 128},
        {NB_WEIGHT_NF4, {.is_single_quantized = true}, 5, 99},
        {NB_WEIGHT_FP8, {.block = {16, 128}}, 20, 200},
        {NB_WEIGHT_FP8, {.block = {3, 21}}, 8, 50},
    };
    for (size_t i = 0; i < NB_COUNT(weights); i++)
        assert_products_see_decoded_values(
            &rig, nb_rig_scaled_weight(&rig, weights[i].format, weights[i].scales, weights[i].rows,
                                       weights[i].cols));
    nb_rig_close(&rig);
}
END_TEST

/* -- A token's results are its own -- */

START_TEST(linear_and_loss_of_a_row_ignore_the_other_rows)
{
    enum { ROWS = 15, ROW = 13, WIDTH = 64 };
    nb_rig rig = open_rig(_i);
    const nb_kernels *k = rig.kernels;
    nb_linear linear = {.part_count = 1, .lora_scale = 2};
    linear.parts[0].weight = nb_rig_weight(&rig, NB_WEIGHT_NF4, 70, WIDTH);
    linear.parts[0].a = nb_rig_random(&rig, "a", 8, WIDTH);
    linear.parts[0].b = nb_rig_random(&rig, "b", 70, 8);
    nb_weight head = nb_rig_weight(&rig, NB_WEIGHT_BF16, 2000, WIDTH);
    nb_tensor x = nb_rig_random(&rig, "x", ROWS, WIDTH), u = nb_rig_random(&rig, "u", ROWS, 8);
    nb_tensor labels = nb_rig_indices(&rig, "labels", ROWS, head.rows);
    nb_tensor y = nb_rig_random(&rig, "y", ROWS, 70),
              losses = nb_rig_random(&rig, "losses", 1, ROWS);
    k->linear(rig.stream, y, u, x, absent, &linear, &no_dropout);
    k->head_loss(rig.stream, losses, absent, x, &head, labels, 1, 0);

    nb_tensor x_alone = nb_tensor_rows(x, ROW, 1), y_alone = nb_rig_random(&rig, "y alone", 1, 70);
    nb_tensor loss_alone = nb_rig_random(&rig, "loss alone", 1, 1);
    k->linear(rig.stream, y_alone, nb_tensor_rows(u, 0, 1), x_alone, absent, &linear, &no_dropout);
    k->head_loss(rig.stream, loss_alone, absent, x_alone, &head, nb_tensor_cols(labels, ROW, 1), 1,
                 0);
    assert_same_bits(&rig, y_alone, nb_tensor_rows(y, ROW, 1));
    assert_same_bits(&rig, loss_alone, nb_tensor_cols(losses, ROW, 1));
    nb_rig_close(&rig);
}
END_TEST

/* Attention of q over the keys and values kv, in examples that end at first_length and q.rows. */
static nb_tensor attend(nb_rig *rig, nb_tensor q, nb_tensor kv, int32_t first_length)
{
    int32_t length = (int32_t)q.rows;
    nb_attention attention = {NB_HEADS(4, 2, 32), .softmax_scale = 0.2F,
                              .cached_count = (int32_t)kv.rows - length};
    attention.forest = nb_case_forest(
        rig, &(nb_case){.tokens = length, .lengths = {first_length, length - first_length}});
    nb_tensor o = nb_rig_random(rig, "o", q.rows, q.cols);
    rig->kernels->attention(rig->stream, o, nb_rig_random(rig, "log_sums", q.rows, 4), q,
                            nb_tensor_cols(kv, 0, 64), nb_tensor_cols(kv, 64, 64), &attention);
    return o;
}

START_TEST(attention_of_an_example_ignores_its_neighbour)
{
    nb_rig rig = open_rig(_i);
    nb_tensor q = nb_rig_random(&rig, "q", 187, 128), kv = nb_rig_random(&rig, "kv", 187, 128);
    nb_tensor alone = attend(&rig, nb_tensor_rows(q, 37, 150), nb_tensor_rows(kv, 37, 150), 150);
    nb_rig_set(&rig, kv, 36, 0, NAN);
    nb_rig_set(&rig, kv, 36, 64, NAN);
    assert_same_bits(&rig, alone, nb_tensor_rows(attend(&rig, q, kv, 37), 37, 150));
    nb_rig_close(&rig);
}
END_TEST

START_TEST(attention_from_a_cache_equals_attention_at_once)
{
    nb_rig rig = open_rig(_i);
    nb_tensor q = nb_rig_random(&rig, "q", 150, 128), kv = nb_rig_random(&rig, "kv", 150, 128);
    nb_tensor step = attend(&rig, nb_tensor_rows(q, 100, 1), nb_tensor_rows(kv, 0, 101), 1);
    assert_same_bits(&rig, step, nb_tensor_rows(attend(&rig, q, kv, 150), 100, 1));
    nb_rig_close(&rig);
}
END_TEST

/* The second query meets the keys 0 and 1 with the values 0 and 1, so o = sigmoid(scale q). */
START_TEST(attention_and_its_gradient_follow_the_softmax_scale)
{
    enum { WIDTH = 32 };
    const float scale = 0.7F, query = 2;
    nb_rig rig = open_rig(_i);
    const nb_attention attention = {
        NB_HEADS(1, 1, WIDTH),
        .forest = nb_case_forest(&rig, &(nb_case){.tokens = 2, .lengths = {2}}),
        .softmax_scale = scale};
    nb_tensor q = nb_rig_upload(&rig, "q", NB_F32, 2, WIDTH, (float[2][WIDTH]){{0}, {query}});
    nb_tensor unit = nb_rig_upload(&rig, "unit", NB_F32, 2, WIDTH, (float[2][WIDTH]){{0}, {1}});
    nb_tensor o = nb_rig_random(&rig, "o", 2, WIDTH), log_sums = nb_rig_random(&rig, "sums", 2, 1);
    nb_tensor dq = nb_rig_random(&rig, "dq", 2, WIDTH), dk = nb_rig_random(&rig, "dk", 2, WIDTH);
    rig.kernels->attention(rig.stream, o, log_sums, q, unit, unit, &attention);
    rig.kernels->attention_backward(rig.stream, dq, dk, nb_rig_random(&rig, "dv", 2, WIDTH), unit,
                                    o, log_sums, q, unit, unit, &attention);
    double p = 1 / (1 + exp(-(double)scale * query));
    ck_assert_double_eq_tol(element(&rig, o, 1, 0), p, 1e-6);
    ck_assert_double_eq_tol(element(&rig, dq, 1, 0), scale * p * (1 - p), 1e-6);
    ck_assert_double_eq_tol(element(&rig, dk, 1, 0), scale * p * (1 - p) * query, 1e-6);
    nb_rig_close(&rig);
}
END_TEST

/* -- Extreme values -- */

static void poison_input(nb_rig *rig, const void *context)
{
    nb_rig_set(rig, tensor_named(rig, "x"), 0, 0, *(const float *)context);
}

START_TEST(nan_and_infinity_reach_the_output_and_the_gradient)
{
    const nb_case cases[] = {
        {"norm", nb_case_rms_norm, .tokens = 2, .width = 40, .format = NB_WEIGHT_F32},
        {"rope", nb_case_rope, .tokens = 2, NB_HEADS(2, 1, 8), .format = NB_WEIGHT_F32},
        {"attention", nb_case_attention, .tokens = 3, NB_HEADS(2, 1, 8), .lengths = {3}},
        {"glu", nb_case_glu, .tokens = 2, .width = 40},
        {"loss", nb_case_head_loss, .tokens = 2, .width = 8, .vocab_size = 2000,
         .format = NB_WEIGHT_BF16},
    };
    const float poisons[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < NB_COUNT(cases) * NB_COUNT(poisons); i++) {
        nb_case c = cases[i / NB_COUNT(poisons)];
        c.prepare = poison_input;
        c.context = &poisons[i % NB_COUNT(poisons)];
        nb_rig rig = nb_case_run(&c, target_of(back_ends[_i], 1));
        ck_assert_msg(!isfinite(element(&rig, tensor_named(&rig, "y"), 0, 0)), "y of %s", c.name);
        ck_assert_msg(!isfinite(element(&rig, tensor_named(&rig, "dx"), 0, 0)), "dx of %s", c.name);
        nb_rig_close(&rig);
    }
}
END_TEST

/* The loss of logits[count] for the label 0. With a head of width 1 and x = 1, they are its values.
 */
static float loss_of(nb_rig *rig, float *gradient, const float *logits, int64_t count, float cap)
{
    nb_weight head = {NB_WEIGHT_F32, count, 1,
                      .values = nb_rig_upload(rig, "head", NB_F32, 1, count, logits).data};
    nb_tensor loss = nb_rig_random(rig, "loss", 1, 1), dx = nb_rig_random(rig, "dx", 1, 1);
    rig->kernels->head_loss(rig->stream, loss, dx,
                            nb_rig_upload(rig, "x", NB_F32, 1, 1, &(float){1}), &head,
                            nb_rig_indices(rig, "labels", 1, 1), 1, cap);
    *gradient = element(rig, dx, 0, 0);
    return element(rig, loss, 0, 0);
}

START_TEST(one_bad_logit_anywhere_spoils_the_loss)
{
    enum { WORDS = 1999 };
    nb_rig rig = open_rig(_i);
    const int places[] = {0, 1, 700, 1600, WORDS - 1};
    for (size_t i = 0; i < NB_COUNT(places) * 2; i++) {
        float logits[WORDS] = {0}, gradient;
        logits[places[i / 2]] = i % 2 ? NAN : INFINITY;
        ck_assert(!isfinite(loss_of(&rig, &gradient, logits, WORDS, 0)));
        if (i % 2)
            ck_assert(!isfinite(loss_of(&rig, &gradient, logits, WORDS, 30)));
    }
    nb_rig_close(&rig);
}
END_TEST

START_TEST(capped_loss_has_the_values_of_pytorch)
{
    nb_rig rig = open_rig(_i);
    float gradient, loss = loss_of(&rig, &gradient, (float[]){20, -70, 45, 25}, 4, 30);
    ck_assert_double_eq_tol(loss, 9.672269, 1e-5);
    ck_assert_double_eq_tol(gradient, -5.068645, 2e-5);
    nb_rig_close(&rig);
}
END_TEST

START_TEST(confident_token_keeps_its_small_loss_and_gradient)
{
    nb_rig rig = open_rig(_i);
    float gradient, loss = loss_of(&rig, &gradient, (float[]){1000, 984}, 2, 0);
    double other = 1 / (1 + exp(16)); /* the probability of the wrong word */
    ck_assert_double_eq_tol(loss / log1p(exp(-16)), 1, 1e-4);
    ck_assert_double_eq_tol(gradient / (other * (984 - 1000)), 1, 1e-3);
    nb_rig_close(&rig);
}
END_TEST

START_TEST(silu_is_accurate_in_its_tail_and_never_subnormal)
{
    enum { COUNT = 4001 };
    nb_rig rig = open_rig(_i);
    nb_tensor x = nb_rig_random(&rig, "x", 1, COUNT + COUNT),
              y = nb_rig_random(&rig, "y", 1, COUNT);
    for (int i = 0; i < COUNT; i++) {
        nb_rig_set(&rig, x, 0, i, (float)i * 0.04F - 120);
        nb_rig_set(&rig, x, 0, COUNT + i, 1);
    }
    rig.kernels->glu(rig.stream, y, nb_tensor_cols(x, 0, COUNT), nb_tensor_cols(x, COUNT, COUNT),
                     NB_SILU);
    for (int i = 0; i < COUNT; i++) {
        double gate = element(&rig, x, 0, i), exact = gate / (1 + exp(-gate));
        float actual = element(&rig, y, 0, i);
        ck_assert_double_le(fabs(actual - exact), 3e-7 * fabs(exact) + 1e-17);
        ck_assert(rig.kernels == nb_plain_kernels() || fpclassify(actual) != FP_SUBNORMAL);
    }
    nb_rig_close(&rig);
}
END_TEST

/* -- The integer sum -- */

/* Adds one value, among zeros, to a sum of 100. Returns what was added. */
static int64_t added_by(nb_rig *rig, bool *faulted, float value, float limit, int place)
{
    enum { COUNT = 21 };
    int64_t sums[COUNT] = {0};
    float values[COUNT] = {0};
    int32_t fault = 0;
    sums[place] = 100;
    values[place] = value;
    nb_tensor sum = nb_rig_upload(rig, "sum", NB_I64, 1, COUNT, sums);
    nb_tensor flag = nb_rig_upload(rig, "fault", NB_I32, 1, 1, &fault);
    rig->kernels->accumulate(rig->stream, sum, flag,
                             nb_rig_upload(rig, "gradient", NB_F32, 1, COUNT, values), limit);
    nb_rig_read(rig, sums, sum);
    nb_rig_read(rig, &fault, flag);
    *faulted = fault == 1;
    return sums[place] - 100;
}

START_TEST(accumulate_rounds_ties_to_even)
{
    const struct {
        float units;
        int64_t rounded;
    } roundings[] = {{0.5F, 0},
                     {0.50001F, 1},
                     {1.5F, 2},
                     {2.5F, 2},
                     {0.49999997F, 0},
                     {1e-3F, 0},
                     {8388606.5F, 8388606},
                     {8388607.5F, 8388608},
                     {8388609.0F, 8388609},
                     {0x1.ffffep62F, 0x7ffff80000000000}};
    nb_rig rig = open_rig(_i);
    for (size_t i = 0; i < NB_COUNT(roundings); i++) {
        bool faulted;
        float value = roundings[i].units / NB_GRADIENT_SCALE, limit = nb_gradient_limit(1);
        ck_assert_int_eq(added_by(&rig, &faulted, value, limit, 2), roundings[i].rounded);
        ck_assert_int_eq(added_by(&rig, &faulted, -value, limit, 20), -roundings[i].rounded);
        ck_assert(!faulted);
    }
    nb_rig_close(&rig);
}
END_TEST

START_TEST(value_that_could_wrap_the_sum_is_reported_and_left_out)
{
    const float limit = nb_gradient_limit(2);
    const float values[] = {1e8F, -1e8F, limit, -limit, 3e38F, INFINITY, -INFINITY, NAN};
    nb_rig rig = open_rig(_i);
    for (size_t i = 0; i < NB_COUNT(values) * 2; i++) {
        bool faulted;
        ck_assert_int_eq(added_by(&rig, &faulted, values[i / 2], limit, i % 2 ? 2 : 20), 0);
        ck_assert(faulted);
    }
    nb_rig_close(&rig);
}
END_TEST

START_TEST(scratch_stays_small_for_a_large_vocabulary_and_long_examples)
{
    nb_rig rig = open_rig(_i);
    const nb_kernel_limits limits = {.token_count = 32768,
                                     .key_count = 32768,
                                     .feature_count = 24576,
                                     .hidden_size = 4096,
                                     .vocab_size = 151936,
                                     .loss_row_count = rig.kernels->loss_chunk_rows,
                                     NB_HEADS(32, 8, 128),
                                     .rank = 16};
    ck_assert_uint_lt(rig.kernels->scratch_bytes(rig.device, &limits), 16 << 20);
    nb_rig_close(&rig);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    int count = 0;
    back_ends[count++] = nb_plain_kernels();
    for (nb_isa isa = 0; isa < NB_ISA_COUNT; isa++)
        if (nb_cpu_supports(isa))
            back_ends[count++] = nb_cpu_kernels(isa);

    tcase_add_loop_test(tests, allocation_is_aligned_or_refused_with_its_size, 0, count);
    tcase_add_loop_test(tests, rows_go_where_their_indices_say, 0, count);
    tcase_add_loop_test(tests, each_row_is_scaled_by_its_own_weight, 0, count);
    tcase_add_loop_test(tests, scale_multiplies_every_value, 0, count);
    tcase_add_loop_test(tests, unzipping_puts_the_gates_first, 0, count);
    tcase_add_loop_test(tests, each_head_is_normed_on_its_own_and_added_to_the_residual, 0, count);
    tcase_add_loop_test(tests, activations_have_the_values_of_pytorch, 0, count);
    tcase_add_loop_test(tests, capped_loss_has_the_values_of_pytorch, 0, count);
    tcase_add_loop_test(tests, products_dequantize_to_the_bit, 0, count);
    tcase_add_loop_test(tests, linear_and_loss_of_a_row_ignore_the_other_rows, 0, count);
    tcase_add_loop_test(tests, attention_of_an_example_ignores_its_neighbour, 0, count);
    tcase_add_loop_test(tests, attention_from_a_cache_equals_attention_at_once, 0, count);
    tcase_add_loop_test(tests, attention_and_its_gradient_follow_the_softmax_scale, 0, count);
    tcase_add_loop_test(tests, nan_and_infinity_reach_the_output_and_the_gradient, 0, count);
    tcase_add_loop_test(tests, one_bad_logit_anywhere_spoils_the_loss, 0, count);
    tcase_add_loop_test(tests, confident_token_keeps_its_small_loss_and_gradient, 0, count);
    tcase_add_loop_test(tests, silu_is_accurate_in_its_tail_and_never_subnormal, 0, count);
    tcase_add_loop_test(tests, accumulate_rounds_ties_to_even, 0, count);
    tcase_add_loop_test(tests, value_that_could_wrap_the_sum_is_reported_and_left_out, 0, count);
    tcase_add_loop_test(tests, scratch_stays_small_for_a_large_vocabulary_and_long_examples, 0,
                        count);
}
