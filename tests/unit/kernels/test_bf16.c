/* What the CPU's bf16 tables promise to the bit. Each test runs once for every one that this
 * machine has, which includes the real dot product and AMX where it has them. */
#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#include "probes.h"
#include "support/suite.h"
#include "tables.h"

static const nb_tensor absent;
static const nb_dropout no_dropout;

static const nb_kernels *tables[MAX_TABLES];

static nb_rig open_rig(int table)
{
    const nb_kernel_limits limits = {.token_count = 300,
                                     .key_count = 300,
                                     .feature_count = 3200,
                                     .hidden_size = 64,
                                     .rank = 32,
                                     NB_HEADS(4, 2, 32)};
    return nb_rig_open(target_of(tables[table], 2), &limits);
}

/* The rig's memory is the host's. */
static uint16_t *half_at(nb_tensor t, int64_t row, int64_t col)
{
    return nb_tensor_at(t, row, col);
}

static nb_tensor filled(nb_rig *rig, int64_t rows, int64_t cols, float value)
{
    nb_tensor t = nb_rig_random(rig, "filled", rows, cols);
    for (int64_t i = 0; i < rows * cols; i++)
        *half_at(t, i / cols, i % cols) = nb_bf16_from_float(value);
    return t;
}

static nb_tensor identity(nb_rig *rig, int64_t size)
{
    nb_tensor t = filled(rig, size, size, 0);
    for (int64_t i = 0; i < size; i++)
        *half_at(t, i, i) = nb_bf16_from_float(1);
    return t;
}

START_TEST(copy_rounds_to_even_and_keeps_what_is_not_finite)
{
    /* As PyTorch's Tensor.bfloat16() gives them, but that it picks another NaN. */
    const struct {
        uint32_t bits;
        uint16_t rounded;
    } roundings[] = {{0x3f807fff, 0x3f80}, {0x3f808000, 0x3f80}, {0x3f808001, 0x3f81},
                     {0xbf818000, 0xbf82}, {0x3fffffff, 0x4000}, {0x7f7fffff, 0x7f80},
                     {0xff800000, 0xff80}, {0x80000000, 0x8000}, {0x00018000, 0x0002},
                     {0x7fffffff, 0x7fc0}, {0xffffffff, 0x7fc0}, {0x7f800001, 0x7fc0}};
    enum { COUNT = 51 }; /* whole vectors and a part of one */
    nb_rig rig = open_rig(_i);
    nb_tensor x = nb_rig_floats(&rig, "x", 1, COUNT, 1), y = nb_rig_random(&rig, "y", 1, COUNT);
    for (size_t i = 0; i < NB_COUNT(roundings); i++) {
        for (int col = 0; col < COUNT; col++) {
            memset(x.data, 0, COUNT * sizeof(float));
            memcpy(nb_tensor_at(x, 0, col), &roundings[i].bits, sizeof(float));
            rig.kernels->copy(rig.stream, y, x);
            ck_assert_uint_eq(*half_at(y, 0, col), roundings[i].rounded);
        }
    }
    nb_rig_close(&rig);
}
END_TEST

/* Multiplying by the identity rounds nothing, and an fp32 output hides nothing. */
static void assert_products_see_rounded_values(nb_rig *rig, nb_weight weight)
{
    int64_t rows = weight.rows, cols = weight.cols;
    nb_linear linear = {.parts = {{.weight = weight}}, .part_count = 1};
    nb_tensor y = nb_rig_floats(rig, "y", cols, rows, 1), dx = nb_rig_random(rig, "dx", rows, cols);
    rig->kernels->linear(rig->stream, y, absent, identity(rig, cols), absent, &linear, &no_dropout);
    rig->kernels->linear_backward(rig->stream, dx, identity(rig, rows),
                                  nb_rig_random(rig, "x", rows, cols), absent, &linear,
                                  &no_dropout);
    for (int64_t i = 0; i < rows * cols; i++) {
        float value;
        nb_weight_decode(&value, &weight, i, 1);
        value = nb_round_to(NB_BF16, value);
        if (element(rig, y, i % cols, i / cols) != value ||
            nb_bf16_to_float(*half_at(dx, i / cols, i % cols)) != value)
            ck_abort_msg("value %d of format %d, %d wide, differs", (int)i, weight.format,
                         (int)cols);
    }
}

START_TEST(products_see_the_nearest_bf16_to_each_weight)
{
    const int64_t shapes[][2] = {{1, 1}, {35, 99}, {90, 192}};
    nb_rig rig = open_rig(_i);
    for (nb_weight_format format = NB_WEIGHT_F32; format <= NB_WEIGHT_FP8; format++)
        for (size_t i = 0; i < NB_COUNT(shapes); i++)
            assert_products_see_rounded_values(
                &rig, nb_rig_weight(&rig, format, shapes[i][0], shapes[i][1]));
    nb_rig_close(&rig);
}
END_TEST

/* The first and last terms cancel, and in bf16 the ones between them would be lost. */
START_TEST(sums_stay_in_fp32_from_slice_to_slice)
{
    enum { DEPTH = 3101, ONES = 101 };
    nb_rig rig = open_rig(_i);
    nb_tensor x = filled(&rig, 7, DEPTH, 1), w = filled(&rig, 1, DEPTH, 0),
              y = filled(&rig, 7, 1, 0);
    *half_at(w, 0, 0) = nb_bf16_from_float(0x1p20F);
    *half_at(w, 0, DEPTH - 1) = nb_bf16_from_float(-0x1p20F);
    for (int64_t i = 1; i <= ONES; i++)
        *half_at(w, 0, 29 * i) = nb_bf16_from_float(1);
    nb_linear linear = {.parts = {{.weight = {NB_WEIGHT_BF16, 1, DEPTH, .values = w.data}}},
                        .part_count = 1};
    rig.kernels->linear(rig.stream, y, absent, x, filled(&rig, 7, 1, 2), &linear, &no_dropout);
    for (int row = 0; row < 7; row++)
        ck_assert_float_eq(nb_bf16_to_float(*half_at(y, row, 0)), ONES + 2);
    nb_rig_close(&rig);
}
END_TEST

static nb_tensor project(nb_rig *rig, const nb_linear *linear, nb_tensor x)
{
    nb_tensor y = nb_rig_floats(rig, "y", x.rows, linear->parts[0].weight.rows, 1);
    rig->kernels->linear(rig->stream, y, nb_rig_random(rig, "u", x.rows, linear->parts[0].a.rows),
                         x, absent, linear, &no_dropout);
    return y;
}

static nb_linear adapted_linear(nb_rig *rig, int64_t outputs, int64_t width, int64_t rank)
{
    return (nb_linear){.parts = {{.weight = nb_rig_weight(rig, NB_WEIGHT_NF4, outputs, width),
                                  .a = nb_rig_random(rig, "a", rank, width),
                                  .b = nb_rig_random(rig, "b", outputs, rank)}},
                       .part_count = 1,
                       .lora_scale = 2};
}

/* AMX reads a whole strip of rows where it lies, and a lone row through a copy. */
START_TEST(a_row_of_a_linear_ignores_the_other_rows)
{
    enum { ROWS = 48, OUTPUTS = 70, WIDTH = 1664 };
    nb_rig rig = open_rig(_i);
    nb_linear linear = adapted_linear(&rig, OUTPUTS, WIDTH, 32);
    nb_tensor x = nb_rig_random(&rig, "x", ROWS, WIDTH), together = project(&rig, &linear, x);
    for (int64_t row = 0; row < ROWS; row += 11)
        ck_assert_mem_eq(project(&rig, &linear, nb_tensor_rows(x, row, 1)).data,
                         nb_tensor_at(together, row, 0), OUTPUTS * sizeof(float));
    nb_rig_close(&rig);
}
END_TEST

/* AddressSanitizer does not see AMX's loads, so x ends where a page that cannot be read begins. */
START_TEST(a_linear_reads_nothing_past_its_input)
{
    enum { OUTPUTS = 33 };
    const int64_t shapes[][2] = {{17, 64}, {16, 40}, {32, 33}, {1, 32}};
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ck_assert(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    nb_rig rig = open_rig(_i);
    for (size_t i = 0; i < NB_COUNT(shapes); i++) {
        int64_t rows = shapes[i][0], width = shapes[i][1];
        nb_linear linear = adapted_linear(&rig, OUTPUTS, width, 4);
        nb_tensor x = nb_rig_random(&rig, "x", rows, width);
        nb_tensor at_end =
            nb_matrix((uint16_t *)(pages + page) - rows * width, NB_BF16, rows, width);
        rig.kernels->copy(rig.stream, at_end, x);
        ck_assert_mem_eq(nb_tensor_at(project(&rig, &linear, at_end), rows - 1, 0),
                         nb_tensor_at(project(&rig, &linear, x), rows - 1, 0),
                         OUTPUTS * sizeof(float));
    }
    nb_rig_close(&rig);
    munmap(pages, 2 * page);
}
END_TEST

/* Of the last `count` queries, with the keys before them cached. The output is in fp32, where
 * rounding does not hide the order of a sum. */
static nb_tensor attend(nb_rig *rig, nb_tensor q, nb_tensor kv, int32_t count, int32_t window)
{
    nb_attention attention = {NB_HEADS(4, 2, 32), .window = window, .softmax_scale = 0.2F,
                              .cached_count = (int32_t)q.rows - count};
    attention.forest = nb_case_forest(rig, &(nb_case){.tokens = count, .lengths = {count}});
    nb_tensor o = nb_rig_floats(rig, "o", count, q.cols, 1);
    rig->kernels->attention(rig->stream, o, nb_rig_floats(rig, "log_sums", count, 4, 1),
                            nb_tensor_rows(q, attention.cached_count, count),
                            nb_tensor_cols(kv, 0, 64), nb_tensor_cols(kv, 64, 64), &attention);
    return o;
}

/* A query's first and last keys are in either half of a word. */
START_TEST(attention_from_a_cache_equals_attention_at_once)
{
    enum { LENGTH = 300, WINDOW = 120 };
    nb_rig rig = open_rig(_i);
    nb_tensor q = nb_rig_random(&rig, "q", LENGTH, 128),
              kv = nb_rig_random(&rig, "kv", LENGTH, 128);
    nb_tensor at_once = attend(&rig, q, kv, LENGTH, WINDOW);
    for (int32_t t = 0; t < LENGTH; t++) {
        nb_tensor step =
            attend(&rig, nb_tensor_rows(q, 0, t + 1), nb_tensor_rows(kv, 0, t + 1), 1, WINDOW);
        ck_assert_mem_eq(step.data, nb_tensor_at(at_once, t, 0), 128 * sizeof(float));
    }
    nb_rig_close(&rig);
}
END_TEST

static void poison_input(nb_rig *rig, const void *context)
{
    *half_at(tensor_named(rig, "x"), 0, 0) = *(const uint16_t *)context;
}

START_TEST(nan_and_infinity_reach_the_gradient)
{
    const nb_case cases[] = {
        {"norm", nb_case_rms_norm, .tokens = 2, .width = 40, .format = NB_WEIGHT_F32},
        {"attention", nb_case_attention, .tokens = 3, NB_HEADS(2, 1, 8), .lengths = {3}},
        {"glu", nb_case_glu, .tokens = 2, .width = 40},
        {"loss", nb_case_head_loss, .tokens = 2, .width = 8, .vocab_size = 2000,
         .format = NB_WEIGHT_BF16},
    };
    const uint16_t poisons[] = {0x7fff, 0xffff, 0x7f80, 0xff80};
    for (size_t i = 0; i < NB_COUNT(cases) * NB_COUNT(poisons); i++) {
        nb_case c = cases[i / NB_COUNT(poisons)];
        c.prepare = poison_input;
        c.context = &poisons[i % NB_COUNT(poisons)];
        nb_rig rig = nb_case_run(&c, target_of(tables[_i], 1));
        ck_assert_msg(!isfinite(nb_bf16_to_float(*half_at(tensor_named(&rig, "dx"), 0, 0))), "%s",
                      c.name);
        nb_rig_close(&rig);
    }
}
END_TEST

START_TEST(each_table_is_a_kind_of_device_with_a_peak)
{
    const nb_kernels *all[2 * MAX_TABLES];
    int count = list_tables(all, NB_F32);
    count += list_tables(all + count, NB_BF16);
    nb_rig rig = open_rig(_i);
    for (int i = 0; i < count; i++) {
        nb_rig other = nb_rig_open(target_of(all[i], 1), &(nb_kernel_limits){0});
        bool same_kind =
            strcmp(all[i]->device_kind(other.device), rig.kernels->device_kind(rig.device)) == 0;
        ck_assert(same_kind == (all[i] == rig.kernels));
        nb_rig_close(&other);
    }
    ck_assert(rig.kernels->measure_peak_flops(rig.device) > 0);
    nb_rig_close(&rig);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    int count = list_tables(tables, NB_BF16);
    tcase_add_loop_test(tests, copy_rounds_to_even_and_keeps_what_is_not_finite, 0, count);
    tcase_add_loop_test(tests, products_see_the_nearest_bf16_to_each_weight, 0, count);
    tcase_add_loop_test(tests, sums_stay_in_fp32_from_slice_to_slice, 0, count);
    tcase_add_loop_test(tests, a_row_of_a_linear_ignores_the_other_rows, 0, count);
    tcase_add_loop_test(tests, a_linear_reads_nothing_past_its_input, 0, count);
    tcase_add_loop_test(tests, attention_from_a_cache_equals_attention_at_once, 0, count);
    tcase_add_loop_test(tests, nan_and_infinity_reach_the_gradient, 0, count);
    tcase_add_loop_test(tests, each_table_is_a_kind_of_device_with_a_peak, 0, count);
}
