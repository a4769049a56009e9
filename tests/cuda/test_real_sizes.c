/* Sizes that the emulator could never compute in full. Its memory is sparse, so they can still be
 * allocated, checked against every limit, and touched at their ends. */
#include "dry_pass.h"
#include "emulated.h"

static const nb_tensor absent;

/* -- A dry run of the transformer -- */

enum { TOKENS = 32768, WORDS = 152064 };

/* 8B and 70B. Two layers, as the lowest one has no gradient to pass on. */
static const dry_pass shapes[] = {
    {2, 4096, 12288, 32, WORDS, NB_WEIGHT_BF16, .rank = 16},
    {2, 8192, 28672, 64, WORDS, NB_WEIGHT_F16, .has_bias = true, .rank = 250, .dropout = 0.1},
    {2, 8192, 28672, 64, WORDS, NB_WEIGHT_BF16, .rank = 32, .keeps_decoded = true},
};

static void train_once(dry_pass shape, int32_t example_length, int32_t target_count)
{
    shape.token_count = TOKENS;
    shape.example_length = example_length;
    shape.target_count = target_count;
    nb_error err;
    ASSERT_OK(dry_pass_run(emulated_kernels(), &shape, &err), err);
}

START_TEST(one_example_of_32k_tokens_breaks_no_limit)
{
    emulate("DRY_RUN", "checks");
    if (_i % 2)
        multiply_in_fp8();
    train_once(shapes[_i / 2], TOKENS, TOKENS - 1);
}
END_TEST

/* Short examples, or one block of attention would take minutes. */
START_TEST(the_first_and_last_blocks_at_32k_tokens_stay_in_bounds)
{
    emulate("DRY_RUN", "ends");
    if (_i == NB_COUNT(shapes))
        multiply_in_fp8();
    train_once(shapes[(size_t)_i % NB_COUNT(shapes)], 64, 1024);
}
END_TEST

/* -- Rows more than 2^32 values apart --
 *
 * An index that wraps may well stay in bounds, so here results are compared. */

enum { ROWS = 4, WIDTH = 128, RANK = 2, TENSORS = 8, ALL_COLS = TENSORS * WIDTH };

/* Of -1, 0 and 1, so that a product's sums are exact in any order. */
static void write_small_integers(const gpu *g, nb_tensor t)
{
    uint16_t row[ALL_COLS];
    for (int64_t r = 0; r < t.rows; r++) {
        for (int64_t c = 0; c < t.cols; c++)
            row[c] = bf16_of((float)(nb_mix((uint64_t)r, (uint64_t)c) % 3) - 1);
        gpu_write(g, nb_tensor_at(t, r, 0), row, (size_t)t.cols * sizeof *row);
    }
}

static nb_tensor small_integers(const gpu *g, int64_t rows, int64_t cols)
{
    nb_tensor t = gpu_matrix(g, NB_BF16, rows, cols);
    write_small_integers(g, t);
    return t;
}

static nb_weight small_weight(const gpu *g, int64_t rows, int64_t cols)
{
    return (nb_weight){NB_WEIGHT_BF16, rows, cols, .values = small_integers(g, rows, cols).data};
}

static void run_linear(const gpu *g, const nb_tensor *t)
{
    const int64_t keys[ROWS] = {1, 2, 3, 4};
    nb_dropout dropout = {0.5F, gpu_matrix_of(g, NB_I64, 1, ROWS, keys)};
    nb_linear linear = {.part_count = 1, .lora_scale = 1};
    linear.parts[0] = (nb_linear_part){.weight = small_weight(g, WIDTH, WIDTH),
                                       .a = small_integers(g, RANK, WIDTH),
                                       .b = small_integers(g, WIDTH, RANK),
                                       .a_gradient = gpu_matrix(g, NB_F32, RANK, WIDTH),
                                       .b_gradient = gpu_matrix(g, NB_F32, WIDTH, RANK)};
    gpu_prepare(g, &linear);
    nb_tensor u = nb_tensor_cols(t[7], 0, RANK);
    g->op->linear(g->s, t[0], u, t[1], t[2], &linear, &dropout);
    g->op->linear_backward(g->s, t[3], t[2], t[1], u, &linear, &dropout);
    g->op->linear(g->s, t[4], u, t[2], absent, &linear, &(nb_dropout){0});
}

/* Each result feeds a later one or is left standing. */
static void run_row_kernels(const gpu *g, const nb_tensor *t)
{
    const int32_t backwards[ROWS] = {3, 2, 1, 0};
    const float rotations[ROWS][64] = {{1, 1}, {0, 1}, {-1, 0}, {1, -1}};
    nb_tensor rows = gpu_matrix_of(g, NB_I32, 1, ROWS, backwards);
    nb_weight norm = small_weight(g, 1, WIDTH), table = small_weight(g, ROWS, WIDTH);
    nb_rope rope = {NB_HEADS(1, 1, 64), .q_norm = small_weight(g, 1, 64), .norm_eps = 1,
                    .positions = rows, .rotations = gpu_matrix_of(g, NB_F32, ROWS, 64, rotations)};
    rope.k_norm = rope.q_norm;

    g->op->embed(g->s, t[1], &table, rows);
    g->op->gather_rows(g->s, t[2], t[0], rows);
    g->op->rms_norm(g->s, t[5], t[2], t[1], &norm, 1);
    g->op->rms_norm_backward(g->s, t[3], t[1], t[5], t[3], &norm, 1);
    g->op->rope(g->s, t[6], t[4], &rope);
    g->op->rope_backward(g->s, t[0], t[6], &rope);
    g->op->glu(g->s, t[5], t[3], t[0], NB_GELU_TANH);
    g->op->glu_backward(g->s, t[4], t[1], t[6], t[4], t[1], NB_SILU);
    g->op->add(g->s, t[3], t[1]);
    g->op->unzip_heads(g->s, t[4], 16);
    g->op->zip_heads(g->s, t[0], 16);
    g->op->scatter_rows(g->s, t[2], t[4], rows);
}

static void run_with_stride(uint16_t results[ROWS][ALL_COLS], int64_t stride)
{
    gpu g = gpu_open(0, &(nb_kernel_limits){ROWS, .feature_count = WIDTH, .rank = RANK});
    nb_tensor all = nb_tensor_cols(gpu_matrix(&g, NB_BF16, ROWS, stride), 0, ALL_COLS), t[TENSORS];
    for (int64_t i = 0; i < TENSORS; i++)
        t[i] = nb_tensor_cols(all, i * WIDTH, WIDTH);
    write_small_integers(&g, all);
    run_linear(&g, t);
    run_row_kernels(&g, t);
    for (int r = 0; r < ROWS; r++)
        gpu_read(&g, results[r], nb_tensor_at(all, r, 0), sizeof results[r]);
    gpu_close(&g);
}

START_TEST(rows_beyond_2_to_the_32_values_give_the_same_bits)
{
    uint16_t close[ROWS][ALL_COLS], far[ROWS][ALL_COLS];
    run_with_stride(close, ALL_COLS);
    run_with_stride(far, INT32_MAX - 7); /* the most that cuBLAS takes */
    ck_assert(memcmp(close, far, sizeof close) == 0);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, one_example_of_32k_tokens_breaks_no_limit, 0, 2 * NB_COUNT(shapes));
    tcase_add_loop_test(tests, the_first_and_last_blocks_at_32k_tokens_stay_in_bounds, 0,
                        NB_COUNT(shapes) + 1);
    tcase_add_test(tests, rows_beyond_2_to_the_32_values_give_the_same_bits);
}
