/* The convolution and the gated delta rule, beyond the self-check's cases: the edges of runs,
 * chunks and segments, and the inputs that rounding is hardest on. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "emulated.h"
#include "kernels/cuda_delta_footprint.h"
#include "kernels/plain/plain.h"

enum { HEAD = NB_CUDA_DELTA_HEAD_SIZE, SEGMENT = NB_CUDA_DELTA_SEGMENT_TOKENS };

static const nb_case cases[] = {
    {"examples that end around a run's end", nb_case_convolve, .tokens = 70, .width = 8,
     .format = NB_WEIGHT_BF16, .tap_count = 4, .amplitude = 3,
     .lengths = {12, 1, 1, 1, 1, 1, 9, 7, 37}},
    {"three taps over several blocks", nb_case_convolve, .tokens = 18, .width = 2056,
     .format = NB_WEIGHT_F16, .tap_count = 3, .lengths = {15, 3}},
    {"one tap", nb_case_convolve, .tokens = 17, .width = 16, .format = NB_WEIGHT_F32,
     .tap_count = 1, .lengths = {17}},
    {"three taps after earlier tokens", nb_case_convolve, .tokens = 19, .width = 8,
     .format = NB_WEIGHT_F32, .tap_count = 3, .skips_backward = true, .cached_count = 7,
     .lengths = {19}},
    {"examples that end around a chunk's end", nb_case_delta_rule, .tokens = 322,
     .delta = {1, HEAD, 1, HEAD}, .lengths = {63, 129, 1, 1, 128}},
    {"groups of three heads", nb_case_delta_rule, .tokens = 66, .delta = {2, HEAD, 6, HEAD},
     .amplitude = 4, .lengths = {66}},
    {"a state that is resumed", nb_case_delta_rule, .tokens = 65, .delta = {1, HEAD, 2, HEAD},
     .keeps_state = true, .cached_count = 3, .lengths = {65}},
};

static const char *const orders[] = {"reversed", "7"};

START_TEST(matches_the_plain_twin_in_any_thread_order_on_the_smallest_card)
{
    emulate("ORDER", orders[_i]);
    emulate("CARD", "4090");
    for (size_t i = 0; i < NB_COUNT(cases); i++)
        assert_matches(&cases[i], nb_plain_kernels());
}
END_TEST

/* -- Hard inputs -- */

/* One key head, and x = q, k, v, b, a. A zeroed field leaves its part of x random. */
typedef struct {
    const char *name;
    float key_spread;   /* of each key around one direction, relative to its length */
    float query_spread; /* the same, around the same direction */
    float b, a;         /* added to the gates */
    float a_amplitude;
    bool has_zero_rows;
} hard_input;

static const hard_input hard_inputs[] = {
    {"keys that are alike", .key_spread = 0.3F, .b = 4},

    {"decays that leave nothing", .a = 1e30F},
    {"strong decays among weak ones", .a_amplitude = 3000},
    {"weak writes", .b = -15},
    {"keys and queries of zeros", .has_zero_rows = true},
};

static void make_hard(nb_rig *rig, const void *context)
{
    const hard_input *input = context;
    const nb_rig_block *block = rig->blocks;
    while (strcmp(block->name, "x") != 0)
        block++;
    const nb_tensor x = block->view;
    const int64_t head_count = x.cols / HEAD - 2, gates = (2 + head_count) * HEAD;
    uint16_t *halves = nb_alloc((size_t)x.cols, sizeof *halves);
    float *row = nb_alloc((size_t)x.cols, sizeof *row);
    for (int64_t t = 0; t < x.rows; t++) {
        if (x.dtype == NB_F32) {
            nb_rig_read(rig, row, nb_tensor_rows(x, t, 1));
        } else {
            nb_rig_read(rig, halves, nb_tensor_rows(x, t, 1));
            for (int64_t i = 0; i < x.cols; i++)
                row[i] = nb_bf16_to_float(halves[i]);
        }
        for (int i = 0; i < 2 * HEAD; i++) {
            float spread = i < HEAD ? input->query_spread : input->key_spread;
            if (spread > 0)
                row[i] = 0.8F * sinf((float)(i % HEAD)) + spread * row[i];
            if (input->has_zero_rows && t % 5 == i / HEAD)
                row[i] = 0;
        }
        for (float *b = row + gates; b < row + gates + head_count; b++) {
            b[0] += input->b;
            b[head_count] += input->a + input->a_amplitude * b[head_count];
        }
        for (int64_t i = 0; i < x.cols; i++) {
            halves[i] = nb_bf16_from_float(row[i]);
            row[i] = nb_bf16_to_float(halves[i]);
        }
        rig->kernels->upload(rig->stream, nb_tensor_at(x, t, 0),
                             x.dtype == NB_F32 ? (void *)row : halves,
                             (size_t)x.cols * nb_dtype_size(x.dtype));
        nb_error err;
        ASSERT_OK(rig->kernels->synchronize(rig->stream, &err), err);
    }
    free(row);
    free(halves);
}

static nb_case case_of(const hard_input *input)
{
    return (nb_case){
        input->name,      nb_case_delta_rule,   .tokens = 160,   .delta = {1, HEAD, 2, HEAD},
        .lengths = {160}, .prepare = make_hard, .context = input};
}

START_TEST(hard_inputs_stay_within_the_usual_tolerance)
{
    const nb_case c = case_of(&hard_inputs[_i]);
    assert_matches(&c, nb_plain_kernels());
}
END_TEST

/* Each token then erases the one before it, so the gates hardly matter. Their gradient is too close
 * to zero for a relative tolerance. */
START_TEST(nearly_parallel_keys_and_queries_give_accurate_o_dq_dk_and_dv)
{
    const hard_input parallel = {"parallel", .key_spread = 0.05F, .query_spread = 0.05F, .b = 6};
    const nb_case c = case_of(&parallel);
    nb_rig expected = nb_case_run(
        &c,
        (nb_rig_target){.kernels = nb_plain_kernels(), .thread_count = 1, .precision = NB_BF16});
    nb_rig actual = nb_case_run(&c, emulated_target());
    ck_assert(!expected.failed && !actual.failed);
    for (size_t i = 0; i < actual.results.count; i++)
        if (strcmp(actual.results.items[i].name, "d_gates") == 0)
            actual.results.items[i].accuracy = NB_OPAQUE;
    nb_error err;
    double worst = 0;
    ASSERT_OK(nb_results_match(&actual.results, &expected.results, NB_BF16, &worst, &err), err);
    nb_rig_close(&actual);
    nb_rig_close(&expected);
}
END_TEST

/* -- Packing -- */

enum { Q_TO_V = 3 * HEAD, WIDTH = Q_TO_V + 8 };

/* Both passes of one head, over examples that repeat the same tokens from their own start. Those
 * other than `clean` hold only NaN. Returns its rows of o and of the gradients, side by side. */
static uint16_t *packed_results(const int32_t *starts, int example_count, int clean)
{
    const int64_t rows = starts[example_count], first = starts[clean];
    const int64_t length = starts[clean + 1] - first, cols = HEAD + WIDTH;
    const size_t size_bytes = (size_t)(rows * cols) * sizeof(uint16_t);
    uint16_t *values = memset(nb_alloc(size_bytes, 1), 0xff, size_bytes);
    nb_random random = nb_random_start(1, NB_RANDOM_SYNTHETIC, 0);
    for (int64_t i = 0; i < length * cols; i++)
        values[first * cols + i] = nb_bf16_from_float(2 * nb_random_unit(&random) - 1);

    const nb_delta_heads heads = {1, HEAD, 1, HEAD};
    gpu g = gpu_open(0, &(nb_kernel_limits){.token_count = rows, .delta = heads});
    const float slow = -7;
    const nb_weight weight = {NB_WEIGHT_F32, 1, 1,
                              .values = gpu_matrix_of(&g, NB_F32, 1, 1, &slow).data};
    int32_t lengths[NB_CASE_MAX_EXAMPLES];
    for (int i = 0; i < example_count; i++)
        lengths[i] = starts[i + 1] - starts[i];
    const nb_delta_rule rule = {heads, weight, weight,
                                .forest = gpu_roots(&g, lengths, example_count)};
    nb_tensor in = gpu_matrix_of(&g, NB_BF16, rows, cols, values);
    nb_tensor out = gpu_matrix(&g, NB_BF16, rows, cols);
    nb_tensor qkv = nb_tensor_cols(in, HEAD, Q_TO_V), gates = nb_tensor_cols(in, HEAD + Q_TO_V, 2);
    g.op->zero(g.s, out);
    g.op->delta_rule(g.s, nb_tensor_cols(out, 0, HEAD), qkv, gates, &rule);
    g.op->delta_rule_backward(g.s, nb_tensor_cols(out, HEAD, Q_TO_V),
                              nb_tensor_cols(out, HEAD + Q_TO_V, 2), nb_tensor_cols(in, 0, HEAD),
                              qkv, gates, &rule);
    gpu_read(&g, values, nb_tensor_at(out, first, 0), (size_t)(length * cols) * sizeof *values);
    gpu_close(&g);
    return values;
}

START_TEST(neither_neighbours_nor_borders_of_segments_change_an_examples_bits)
{
    /* Alone, its chunks start in two segments, and packed in three. */
    enum { LENGTH = SEGMENT + 150, FIRST = SEGMENT - 70 };
    uint16_t *alone = packed_results((int32_t[]){0, LENGTH}, 1, 0);
    uint16_t *packed =
        packed_results((int32_t[]){0, FIRST - 1, FIRST, FIRST + LENGTH, FIRST + LENGTH + 9}, 4, 2);
    for (int i = 0; i < LENGTH * (HEAD + WIDTH); i++)
        if (packed[i] != alone[i] || !isfinite(nb_bf16_to_float(alone[i])))
            ck_abort_msg("value %d is %#x packed, and %#x alone", i, packed[i], alone[i]);
    free(packed);
    free(alone);
}
END_TEST

/* -- Limits -- */

START_TEST(scratch_memory_hardly_grows_past_a_segment)
{
    const nb_kernel_limits limits = {.token_count = 32768, .delta = {16, HEAD, 32, HEAD}};
    ck_assert_uint_lt(nb_cuda_delta_bytes(&limits), 340 << 20);
}
END_TEST

START_TEST(other_head_sizes_are_refused)
{
    const nb_delta_heads heads[] = {{1, 64, 1, HEAD}, {1, HEAD, 1, 256}};
    nb_rig rig = nb_rig_open(emulated_target(), &(nb_kernel_limits){.delta = heads[_i]});
    ck_assert(rig.failed);
    ck_assert_ptr_nonnull(strstr(rig.error.message, "both must be 128; use --device cpu"));
    nb_rig_close(&rig);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, matches_the_plain_twin_in_any_thread_order_on_the_smallest_card, 0,
                        NB_COUNT(orders));
    tcase_add_loop_test(tests, hard_inputs_stay_within_the_usual_tolerance, 0,
                        NB_COUNT(hard_inputs));
    tcase_add_test(tests, nearly_parallel_keys_and_queries_give_accurate_o_dq_dk_and_dv);
    tcase_add_test(tests, neither_neighbours_nor_borders_of_segments_change_an_examples_bits);
    tcase_add_test(tests, scratch_memory_hardly_grows_past_a_segment);
    tcase_add_loop_test(tests, other_head_sizes_are_refused, 0, 2);
}
