/* Attention, the convolution and the delta rule on examples that share their first rows. */
#include "kernels/host/host.h"
#include "kernels/plain/plain.h"
#include "probes.h"
#include "support/suite.h"
#include "tables.h"

enum { ATTENTION, CONVOLUTION, DELTA_RULE, OPERATION_COUNT, SEED_COUNT = 24 };

static nb_rig run_soundly(const nb_case *c, nb_rig_target target)
{
    nb_rig rig = nb_case_run(c, target);
    ck_assert_msg(!rig.failed, "%s: %s", c->name, rig.error.message);
    return rig;
}

/* -- Random forests -- */

static int32_t between(nb_random *random, int32_t least, int32_t most)
{
    return least + (int32_t)nb_random_below(random, (uint64_t)most - (uint64_t)least + 1);
}

/* Most limbs are shorter than a block of queries. Some have several tiles, and a few have more than
 * one window of the delta rule. */
static void draw_forest(nb_case *c, nb_random *random)
{
    static const int32_t longest[] = {2, 2, 5, 5, 5, 40, 40, 40, 40, 130, 130, 700};
    const int32_t count = between(random, 2, NB_CASE_MAX_EXAMPLES);
    for (int32_t i = 1; i < count; i++) {
        int32_t shallowest = between(random, 0, 5) ? NB_MAX(c->depths[i - 1] - 1, 1) : 0;
        c->depths[i] = (int8_t)between(random, shallowest, c->depths[i - 1] + 1);
    }
    for (int32_t i = 0; i < count; i++) {
        bool is_fork = i + 1 < count && c->depths[i + 1] > c->depths[i];
        int32_t most = longest[nb_random_below(random, NB_COUNT(longest))];
        c->lengths[i] = between(random, 1, c->tokens < 700 ? most : 5);
        c->lengths[i] += is_fork ? NB_SHORTEST_FORK - 1 : 0;
        c->tokens += c->lengths[i];
    }
}

static nb_case draw_case(int operation, uint64_t seed)
{
    nb_random random = nb_random_start(seed, NB_RANDOM_SYNTHETIC, (uint64_t)operation);
    nb_case c = {.name = "a random forest", .runs_once = true};
    draw_forest(&c, &random);
    if (operation == ATTENTION) {
        c.run = nb_case_attention;
        c.kv_head_count = between(&random, 1, 2);
        c.head_count = c.kv_head_count * between(&random, 1, 3);
        c.head_size = 8 * between(&random, 1, 3);
        c.window = between(&random, 0, 1) ? between(&random, 2, 200) : 0;
        c.has_sinks = between(&random, 0, 1);
    } else if (operation == CONVOLUTION) {
        c.run = nb_case_convolve;
        c.format = NB_WEIGHT_BF16;
        c.width = between(&random, 1, 50);
        c.tap_count = between(&random, 2, NB_MAX_CONVOLUTION_TAPS);
    } else {
        c.run = nb_case_delta_rule;
        c.delta =
            between(&random, 0, 1) ? (nb_delta_heads){1, 8, 2, 40} : (nb_delta_heads){2, 8, 2, 8};
        c.allows_three_roundings = true;
    }
    return c;
}

START_TEST(random_forest_matches_the_twin_on_any_thread_count)
{
    const int seed = _i / OPERATION_COUNT;
    const nb_dtype dtype = seed % 3 == 2 ? NB_BF16 : NB_F32;
    const nb_case c = draw_case(_i % OPERATION_COUNT, (uint64_t)seed);
    const nb_kernels *tables[MAX_TABLES];
    const nb_kernels *kernels = tables[list_tables(tables, dtype) - 1];
    nb_error err;
    double worst = 0;
    nb_rig plain = run_soundly(&c, (nb_rig_target){nb_plain_kernels(), 1, .precision = dtype});
    nb_rig alone = run_soundly(&c, target_of(kernels, 1));
    ck_assert_msg(nb_results_match(&alone.results, &plain.results, dtype, &worst, &err),
                  "seed %d: %s", seed, err.message);
    for (int threads = 2; threads < 10; threads += 7) {
        nb_rig shared = run_soundly(&c, target_of(kernels, threads));
        ck_assert_msg(nb_results_equal(&shared.results, &alone.results, &err),
                      "seed %d on %d threads: %s", seed, threads, err.message);
        nb_rig_close(&shared);
    }
    nb_rig_close(&alone);
    nb_rig_close(&plain);
}
END_TEST

/* -- A tree against its examples -- */

/* Two trees and a lone example. The first tree's root has two stretches of the delta rule. */
#define TREES                                                              \
    .tokens = 930, .lengths = {530, 17, 1, 100, 2, 3, 150, 7, 16, 4, 100}, \
    .depths = {0, 1, 2, 2, 2, 1, 1, 0, 0, 1, 1}

static const nb_case tree_cases[] = {
    {"attention", nb_case_attention, TREES, NB_HEADS(3, 1, 16), .has_sinks = true},
    {"a window", nb_case_attention, TREES, NB_HEADS(2, 2, 16), .window = 40},
    {"convolution", nb_case_convolve, TREES, .width = 24, .tap_count = 4, .format = NB_WEIGHT_BF16},
    {"delta rule", nb_case_delta_rule, TREES, .delta = {1, 16, 2, 16}},
};

/* The examples of a forest, one after another. */
typedef struct {
    const nb_rig *tree;
    int32_t sources[4000]; /* for each of their rows, the forest's */
    int32_t copy_counts[1000];
} layout;

/* Reads the lengths and depths alone, and so shares no code with any kernel's walk. */
static nb_case lay_out(layout *l, const nb_case *tree)
{
    nb_case flat = *tree;
    flat.tokens = 0;
    memset(flat.lengths, 0, sizeof flat.lengths);
    memset(flat.depths, 0, sizeof flat.depths);
    int32_t path[NB_COUNT(l->copy_counts)] = {0}, length_at_depth[NB_CASE_MAX_EXAMPLES] = {0};
    for (int32_t i = 0, row = 0, example = 0; tree->lengths[i]; i++) {
        int32_t length = length_at_depth[tree->depths[i]];
        for (int32_t n = 0; n < tree->lengths[i]; n++)
            path[length++] = row++;
        length_at_depth[tree->depths[i] + 1] = length;
        if (tree->depths[i + 1] > tree->depths[i])
            continue;
        flat.lengths[example++] = length;
        for (int32_t n = 0; n < length; n++) {
            l->sources[flat.tokens++] = path[n];
            l->copy_counts[path[n]]++;
        }
    }
    return flat;
}

/* The copies of a row have its x, and equal shares of its dy. */
static void copy_inputs(nb_rig *rig, const void *context)
{
    const layout *l = context;
    nb_tensor x = tensor_named(rig, "x"), tree_x = tensor_named(l->tree, "x");
    nb_tensor dy = tensor_named(rig, "dy"), tree_dy = tensor_named(l->tree, "dy");
    for (int64_t row = 0; row < x.rows; row++) {
        int32_t source = l->sources[row];
        memcpy(nb_row(x, row), nb_row(tree_x, source), (size_t)x.cols * sizeof(float));
        for (int64_t col = 0; col < dy.cols; col++)
            nb_row(dy, row)[col] = nb_row(tree_dy, source)[col] / (float)l->copy_counts[source];
    }
}

static float tolerance_for(nb_tensor t)
{
    float largest = 0;
    for (int64_t row = 0; row < t.rows; row++)
        for (int64_t col = 0; col < t.cols; col++)
            largest = fmaxf(largest, fabsf(nb_row(t, row)[col]));
    return 5e-6F * largest;
}

START_TEST(tree_gives_the_results_of_its_examples_laid_out)
{
    const nb_kernels *tables[MAX_TABLES];
    const nb_rig_target target = target_of(tables[list_tables(tables, NB_F32) - 1], 2);
    nb_rig tree = run_soundly(&tree_cases[_i], target);
    layout l = {.tree = &tree};
    nb_case flat_case = lay_out(&l, &tree_cases[_i]);
    flat_case.prepare = copy_inputs, flat_case.context = &l;
    nb_rig flat = run_soundly(&flat_case, target);

    nb_tensor y = tensor_named(&tree, "y"), flat_y = tensor_named(&flat, "y");
    nb_tensor dx = tensor_named(&tree, "dx"), flat_dx = tensor_named(&flat, "dx");
    const float y_tolerance = tolerance_for(y), dx_tolerance = tolerance_for(dx);
    for (int64_t row = 0; row < flat_case.tokens; row++) {
        for (int64_t col = 0; col < y.cols; col++)
            if (!(fabsf(nb_row(y, l.sources[row])[col] - nb_row(flat_y, row)[col]) <= y_tolerance))
                ck_abort_msg("%s: y differs in row %d", flat_case.name, l.sources[row]);
        for (int64_t col = 0; col < dx.cols; col++)
            nb_row(dx, l.sources[row])[col] -= nb_row(flat_dx, row)[col];
    }
    for (int64_t row = 0; row < dx.rows; row++)
        for (int64_t col = 0; col < dx.cols; col++)
            if (!(fabsf(nb_row(dx, row)[col]) <= dx_tolerance))
                ck_abort_msg("%s: dx is not the sum in row %d", flat_case.name, (int)row);
    nb_rig_close(&flat);
    nb_rig_close(&tree);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, random_forest_matches_the_twin_on_any_thread_count, 0,
                        OPERATION_COUNT * SEED_COUNT);
    tcase_add_loop_test(tests, tree_gives_the_results_of_its_examples_laid_out, 0,
                        NB_COUNT(tree_cases));
}
