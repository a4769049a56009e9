/* The convolution and the gated delta rule, beyond the self-check's cases: the edges of runs,
 * chunks and segments, trees, and the inputs that rounding is hardest on. */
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
    {"children shorter than the taps, and forks that end around a run's end", nb_case_convolve,
     .tokens = 150, .width = 8, .format = NB_WEIGHT_BF16, .tap_count = 4, .amplitude = 3,
     .lengths = {2, 27, 1, 16, 2, 17, 1, 33, 3, 1, 14, 1, 26, 4, 2},
     .depths = {0, 0, 1, 1, 2, 2, 3, 3, 2, 1, 1, 0, 0, 1, 1}},
    {"a tree with two taps over several blocks", nb_case_convolve, .tokens = 20, .width = 2056,
     .format = NB_WEIGHT_F16, .tap_count = 2, .lengths = {16, 1, 3}, .depths = {0, 1, 1}},
    {"examples that end around a chunk's end", nb_case_delta_rule, .tokens = 322,
     .delta = {1, HEAD, 1, HEAD}, .lengths = {63, 129, 1, 1, 128}},
    {"groups of three heads", nb_case_delta_rule, .tokens = 66, .delta = {2, HEAD, 6, HEAD},
     .amplitude = 4, .lengths = {66}},
    {"forks that end around a chunk's end", nb_case_delta_rule, .tokens = 265,
     .delta = {1, HEAD, 1, HEAD}, .lengths = {3, 65, 1, 64, 66, 1, 63, 2},
     .depths = {0, 0, 1, 1, 2, 2, 1, 2}},
    {"a deep tree in a group of two heads", nb_case_delta_rule, .tokens = 59,
     .delta = {1, HEAD, 2, HEAD}, .lengths = {16, 17, 16, 1, 4, 5}, .depths = {0, 1, 2, 3, 3, 1}},
    {"a state that is resumed", nb_case_delta_rule, .tokens = 65, .delta = {1, HEAD, 2, HEAD},
     .keeps_state = true, .lengths = {65}},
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

/* The columns of the inputs: d_o, qkv, the gates, and the convolution's dy and x. The outputs have
 * o and y in the places of their gradients, and the reverse. */
enum { QKV = HEAD, GATES = QKV + 3 * HEAD, DY = GATES + 8, X = DY + 8, COLS = X + 8 };

/* Both passes of one head and of a convolution. The tree of the root `clean` always holds the same
 * tokens, and all others hold only NaN. Returns its rows of the outputs. */
static uint16_t *packed_results(const nb_case *shape, int clean)
{
    nb_limb limbs[NB_CASE_MAX_EXAMPLES];
    nb_forest forest = nb_case_limbs(limbs, shape);
    const nb_limb last = limbs[forest.limbs.rows - 1], last_clean = limbs[limbs[clean].end - 1];
    const int64_t rows = last.first_row + last.row_count, first = limbs[clean].first_row;
    const int64_t length = last_clean.first_row + last_clean.row_count - first;
    const size_t size_bytes = (size_t)rows * COLS * sizeof(uint16_t);
    uint16_t *values = memset(nb_alloc(size_bytes, 1), 0xff, size_bytes);
    nb_random random = nb_random_start(1, NB_RANDOM_SYNTHETIC, 0);
    for (int64_t i = 0; i < length * COLS; i++)
        values[first * COLS + i] = nb_bf16_from_float(2 * nb_random_unit(&random) - 1);
    int32_t *positions = nb_alloc((size_t)rows, sizeof *positions);
    for (const nb_limb *limb = limbs; limb < limbs + forest.limbs.rows; limb++)
        for (int32_t i = 0; i < limb->row_count; i++)
            positions[limb->first_row + i] = limb->first_position + i;

    const nb_delta_heads heads = {1, HEAD, 1, HEAD};
    gpu g = gpu_open(0, &(nb_kernel_limits){
                            .token_count = rows, .fork_count = forest.fork_count, .delta = heads});
    forest.limbs = gpu_matrix_of(&g, NB_I32, forest.limbs.rows, NB_LIMB_WORDS, limbs);
    const float slow = -7;
    const nb_weight weight = {NB_WEIGHT_F32, 1, 1,
                              .values = gpu_matrix_of(&g, NB_F32, 1, 1, &slow).data};
    const nb_delta_rule rule = {heads, weight, weight, .forest = forest};
    const nb_convolution convolution = {
        {NB_WEIGHT_BF16, 8, 4,
         .values = gpu_matrix_of(&g, NB_BF16, 8, 4, values + first * COLS).data},
        gpu_matrix_of(&g, NB_I32, 1, rows, positions),
        forest};
    nb_tensor in = gpu_matrix_of(&g, NB_BF16, rows, COLS, values);
    nb_tensor out = gpu_matrix(&g, NB_BF16, rows, COLS);
    nb_tensor qkv = nb_tensor_cols(in, QKV, GATES - QKV), gates = nb_tensor_cols(in, GATES, 2);
    g.op->zero(g.s, out);
    g.op->delta_rule(g.s, nb_tensor_cols(out, 0, HEAD), qkv, gates, &rule);
    g.op->delta_rule_backward(g.s, nb_tensor_cols(out, QKV, qkv.cols),
                              nb_tensor_cols(out, GATES, 2), nb_tensor_cols(in, 0, HEAD), qkv,
                              gates, &rule);
    g.op->convolve(g.s, nb_tensor_cols(out, DY, 8), nb_tensor_cols(in, X, 8), &convolution);
    g.op->convolve_backward(g.s, nb_tensor_cols(out, X, 8), nb_tensor_cols(in, DY, 8),
                            nb_tensor_cols(in, X, 8), &convolution);
    gpu_read(&g, values, nb_tensor_at(out, first, 0), (size_t)length * COLS * sizeof *values);
    gpu_close(&g);
    free(positions);
    return values;
}

/* `alone` is one tree, and `packed` has the same at the limb `clean`. */
static void assert_same_bits(const nb_case *alone, const nb_case *packed, int clean)
{
    uint16_t *expected = packed_results(alone, 0), *actual = packed_results(packed, clean);
    for (int i = 0; i < alone->tokens * COLS; i++)
        if (actual[i] != expected[i] || !isfinite(nb_bf16_to_float(expected[i])))
            ck_abort_msg("row %d, column %d is %#x packed, and %#x alone", i / COLS, i % COLS,
                         actual[i], expected[i]);
    free(actual);
    free(expected);
}

START_TEST(neither_neighbours_nor_borders_of_segments_change_a_trees_bits)
{
    /* Packed, one border lies between the chunks of the inner fork, and one in the long leaf. */
    assert_same_bits(&(nb_case){.tokens = SEGMENT + 150,
                                .lengths = {20, 1, 70, 1, 3, SEGMENT + 50, 5},
                                .depths = {0, 1, 1, 2, 2, 1, 1}},
                     &(nb_case){.lengths = {SEGMENT - 31, 1, 20, 1, 70, 1, 3, SEGMENT + 50, 5, 9},
                                .depths = {0, 0, 0, 1, 1, 2, 2, 1, 1, 0}},
                     2);
}
END_TEST

START_TEST(a_tree_goes_on_in_a_segment_whose_first_limb_starts_no_chunk_there)
{
    /* The border is in the leaf of 20 rows. The neighbours are trees too. */
    assert_same_bits(&(nb_case){.tokens = 120,
                                .lengths = {20, 1, 70, 1, 20, 3, 5},
                                .depths = {0, 1, 1, 2, 2, 2, 1}},
                     &(nb_case){.lengths = {SEGMENT - 117, 16, 1, 20, 1, 70, 1, 20, 3, 5, 16, 1, 1},
                                .depths = {0, 1, 1, 0, 1, 1, 2, 2, 2, 1, 0, 1, 1}},
                     3);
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
    tcase_add_test(tests, neither_neighbours_nor_borders_of_segments_change_a_trees_bits);
    tcase_add_test(tests, a_tree_goes_on_in_a_segment_whose_first_limb_starts_no_chunk_there);
    tcase_add_test(tests, scratch_memory_hardly_grows_past_a_segment);
    tcase_add_loop_test(tests, other_head_sizes_are_refused, 0, 2);
}
