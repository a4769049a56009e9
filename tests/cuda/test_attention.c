/* Attention and RoPE at each head size: the edges of their tiles and steps, heads in strips, heads
 * that turn in part, and what is refused. */
#include "emulated.h"
#include "kernels/fusions.h"
#include "kernels/plain/plain.h"

static const int32_t head_sizes[] = {64, 96, 128, 256, 512};

/* Tiles have 128 rows, but 64 backward for heads of 256, and 64 and 32 for heads of 512. */
static const nb_case cases[] = {
    {"96, groups and a window", nb_case_attention, .tokens = 162, NB_HEADS(2, 1, 96), .window = 34,
     .lengths = {33, 129}},
    {"96, normed and turned in part", nb_case_attention, .tokens = 35, .goes_through_rope = true,
     .format = NB_WEIGHT_F32, NB_HEADS(2, 2, 96), .rotary_size = 32, .lengths = {2, 33}},
    {"96, cached", nb_case_attention, .tokens = 3, .skips_backward = true, NB_HEADS(2, 2, 96),
     .cached_count = 63, .lengths = {3}},

    {"64, at the edges of tiles and steps", nb_case_attention, .tokens = 322, NB_HEADS(2, 1, 64),
     .lengths = {257, 65}},

    {"128, a window over several steps", nb_case_attention, .tokens = 267, NB_HEADS(2, 1, 128),
     .window = 130, .lengths = {7, 260}},
    {"128, turned in part", nb_case_attention, .tokens = 20, .goes_through_rope = true,
     NB_HEADS(3, 1, 128), .rotary_size = 96, .lengths = {20}},

    {"256, at the edges of tiles", nb_case_attention, .tokens = 257, NB_HEADS(1, 1, 256),
     .lengths = {64, 129, 1, 63}},
    {"256, a window that reaches one row into a tile", nb_case_attention, .tokens = 130,
     NB_HEADS(2, 1, 256), .window = 2, .lengths = {130}},
    {"256, normed, with pairs across strips", nb_case_attention, .tokens = 70,
     .goes_through_rope = true, .format = NB_WEIGHT_BF16, NB_HEADS(2, 1, 256), .window = 37,
     .lengths = {3, 67}},
    {"256, normed and a quarter turned", nb_case_attention, .tokens = 18, .goes_through_rope = true,
     .format = NB_WEIGHT_F32, NB_HEADS(4, 2, 256), .rotary_size = 64, .lengths = {18}},
    {"256, cached, with a window", nb_case_attention, .tokens = 35, .skips_backward = true,
     NB_HEADS(2, 1, 256), .window = 50, .cached_count = 90, .lengths = {35}},

    {"512, at the edges of tiles", nb_case_attention, .tokens = 129, NB_HEADS(1, 1, 512),
     .lengths = {32, 65, 1, 31}},
    {"512, a softmax scale of 1", nb_case_attention, .tokens = 40, .amplitude = 0.5F,
     NB_HEADS(3, 1, 512), .softmax_scale = 1, .lengths = {40}},
    {"512, through rope, with a window", nb_case_attention, .tokens = 70, .goes_through_rope = true,
     .format = NB_WEIGHT_F32, NB_HEADS(2, 1, 512), .window = 18, .lengths = {67, 3}},
    {"512, one cached step", nb_case_attention, .tokens = 1, .skips_backward = true,
     NB_HEADS(2, 1, 512), .cached_count = 80, .lengths = {1}},

    {"64, a tree between two roots", nb_case_attention, .tokens = 250, NB_HEADS(2, 1, 64),
     .lengths = {5, 131, 17, 1, 66, 27, 3}, .depths = {0, 0, 1, 2, 2, 1, 0}},
    {"96, a tree with sinks", nb_case_attention, .tokens = 70, .has_sinks = true,
     NB_HEADS(1, 1, 96), .lengths = {32, 35, 3}, .depths = {0, 1, 1}},
    {"128, a window that ends within a grandparent", nb_case_attention, .tokens = 250,
     .goes_through_rope = true, NB_HEADS(2, 1, 128), .window = 30, .lengths = {70, 16, 130, 20, 14},
     .depths = {0, 1, 2, 2, 1}},
    {"256, a tree", nb_case_attention, .tokens = 100, NB_HEADS(2, 1, 256), .lengths = {65, 33, 2},
     .depths = {0, 1, 1}},
    {"512, a tree and a window", nb_case_attention, .tokens = 75, NB_HEADS(1, 1, 512), .window = 20,
     .lengths = {37, 3, 35}, .depths = {0, 1, 1}},

    {"rope with spare lanes, over several blocks", nb_case_rope, .tokens = 2,
     .format = NB_WEIGHT_F16, NB_HEADS(32, 3, 96)},
    {"rope of one lane's pairs", nb_case_rope, .tokens = 3, NB_HEADS(9, 0, 256), .rotary_size = 16},
    {"rope of all but one lane's", nb_case_rope, .tokens = 3, .format = NB_WEIGHT_F32,
     NB_HEADS(8, 1, 512), .rotary_size = 496},
};

static const char *const orders[] = {"forward", "reversed", "7"};

/* The one has the least shared memory, and the other has wgmma. */
static const char *const cards[] = {"4090", "h100"};

START_TEST(matches_the_plain_twin_in_any_thread_order)
{
    emulate("ORDER", orders[_i / 2]);
    emulate("CARD", cards[_i % 2]);
    for (size_t i = 0; i < NB_COUNT(cases); i++)
        assert_matches(&cases[i], nb_plain_kernels());
}
END_TEST

/* Enough KV heads that a block works through two heads of a group, each of two steps. */
START_TEST(a_block_adds_up_several_heads_of_a_group)
{
    const nb_case c = {"a group in two uneven parts", nb_case_attention, .tokens = 18,
                       NB_HEADS(384, 128, 256), .lengths = {18}};
    assert_matches(&c, nb_plain_kernels());
}
END_TEST

/* The emulator stops at a grid that is too large. */
START_TEST(more_tiles_than_a_grid_is_deep_can_be_launched)
{
    enum { TOKENS = 70000 };
    emulate("DRY_RUN", "checks");
    const nb_kernel_limits limits = {.token_count = TOKENS, NB_HEADS(1, 1, 64)};
    gpu g = gpu_open(0, &limits);
    const nb_attention attention = {
        NB_HEADS(1, 1, 64), .softmax_scale = 1,
        .forest = {gpu_matrix(&g, NB_I32, TOKENS, NB_LIMB_WORDS), 1, 1, 0}};
    nb_tensor x = gpu_matrix(&g, NB_BF16, TOKENS, 64);
    g.op->attention(g.s, x, gpu_matrix(&g, NB_F32, TOKENS, 1), x, x, x, &attention);
    gpu_wait(&g);
    gpu_close(&g);
}
END_TEST

/* A query that sees one key gives it a weight of 1, so dv = d_o. With scores of many millions, that
 * holds only if the backward pass rounds each score to the forward pass's very bits. */
START_TEST(both_passes_round_a_score_alike)
{
    enum { TOKENS = 20, MOST_COLS = 512 };
    emulate("CARD", cards[_i % 2]);
    const int32_t d = head_sizes[_i / 2];
    const nb_kernel_limits limits = {.token_count = TOKENS, NB_HEADS(1, 1, d)};
    nb_rig rig = nb_rig_open(emulated_target(), &limits);
    const nb_attention attention = {
        NB_HEADS(1, 1, d), .window = 1, .softmax_scale = 1,
        .forest = nb_case_forest(&rig, &(nb_case){.tokens = TOKENS, .lengths = {TOKENS}})};
    nb_tensor q = nb_rig_scaled(&rig, "q", TOKENS, d, 3000);
    nb_tensor k = nb_rig_scaled(&rig, "k", TOKENS, d, 3000);
    nb_tensor v = nb_rig_random(&rig, "v", TOKENS, d), o = nb_rig_random(&rig, "o", TOKENS, d);
    nb_tensor dq = nb_rig_random(&rig, "dq", TOKENS, d), dk = nb_rig_random(&rig, "dk", TOKENS, d);
    nb_tensor dv = nb_rig_random(&rig, "dv", TOKENS, d),
              d_o = nb_rig_random(&rig, "d_o", TOKENS, d);
    nb_tensor log_sums = nb_rig_floats(&rig, "log_sums", TOKENS, 1, 1);

    rig.kernels->attention(rig.stream, o, log_sums, q, k, v, &attention);
    rig.kernels->attention_backward(rig.stream, dq, dk, dv, d_o, o, log_sums, q, k, v, &attention);
    uint16_t actual[TOKENS * MOST_COLS] = {0}, expected[TOKENS * MOST_COLS] = {0};
    nb_rig_read(&rig, actual, dv);
    nb_rig_read(&rig, expected, d_o);
    ASSERT_OK(!rig.failed, rig.error);
    ck_assert(memcmp(actual, expected, sizeof actual) == 0);
    nb_rig_close(&rig);
}
END_TEST

/* The maxima are those of a layer without groups. dK and dV have the most parts just below a count
 * of blocks at which they need one part fewer. */
START_TEST(scratch_memory_suffices_for_any_layer_within_the_limits)
{
    enum { HEADS = 16 };
    emulate("DRY_RUN", "checks");
    const int32_t d = head_sizes[_i];
    for (int32_t tokens = 127; tokens < 1 << 16; tokens = 2 * tokens + 1) {
        const int32_t length = tokens - tokens / 128;
        const nb_kernel_limits limits = {.token_count = length, NB_HEADS(HEADS, HEADS, d)};
        gpu g = gpu_open(0, &limits);
        nb_tensor q = gpu_matrix(&g, NB_BF16, length, (int64_t)HEADS * d);
        nb_tensor log_sums = gpu_matrix(&g, NB_F32, length, HEADS);
        for (int32_t kv_heads = 1; kv_heads <= HEADS; kv_heads *= 2) {
            const nb_attention attention = {NB_HEADS(HEADS, kv_heads, d),
                                            .forest = gpu_roots(&g, &length, 1),
                                            .softmax_scale = 1};
            nb_tensor k = nb_tensor_cols(q, 0, (int64_t)kv_heads * d);
            g.op->attention_backward(g.s, q, k, k, q, q, log_sums, q, k, k, &attention);
        }
        gpu_wait(&g);
        gpu_close(&g);
    }
}
END_TEST

/* A layer that shares another's keys has no norm for them. */
START_TEST(queries_alone_need_no_norm_for_keys)
{
    const nb_kernel_limits limits = {.token_count = 1, NB_HEADS(1, 1, 64)};
    float weights[64], rotations[16] = {1, 1, 1, 1, 1, 1, 1, 1};
    uint16_t x[64], y[64];
    for (int i = 0; i < 64; i++) {
        weights[i] = (float)i;
        x[i] = bf16_of(4);
    }
    gpu g = gpu_open(0, &limits);
    const nb_rope rope = {
        NB_HEADS(1, 0, 64),
        .q_norm = {NB_WEIGHT_F32, 1, 64, .values = gpu_matrix_of(&g, NB_F32, 1, 64, weights).data},
        .positions = gpu_matrix_of(&g, NB_I32, 1, 1, &(int32_t){0}),
        .rotations = gpu_matrix_of(&g, NB_F32, 1, 16, rotations)};
    nb_tensor out = gpu_matrix(&g, NB_BF16, 1, 64);
    g.op->rope(g.s, out, gpu_matrix_of(&g, NB_BF16, 1, 64, x), &rope);
    gpu_read(&g, y, out.data, sizeof y);
    for (int i = 0; i < 64; i++)
        ck_assert_uint_eq(y[i], bf16_of(weights[i]));
    gpu_close(&g);
}
END_TEST

typedef enum { ROPE, ROPE_BACKWARD, ATTENTION, ATTENTION_BACKWARD, FUSED, FUSED_BACKWARD } entry;

static const struct {
    entry entry;
    int32_t head_size, rotary_size;
    const char *words;
} refusals[] = {
    {ATTENTION, 80, 80, "head size is 80"},
    {ATTENTION_BACKWARD, 384, 384, "head size is 384"},
    {FUSED, 192, 64, "head size is 192"},
    {FUSED_BACKWARD, 32, 32, "head size is 32"},
    {ROPE, 96, 24, "turns 24 of a head's 96"},
    {ROPE, 1024, 64, "turns 64 of a head's 1024"},
    {ROPE_BACKWARD, 72, 64, "turns 64 of a head's 72"},
    {FUSED, 128, 40, "turns 40 of a head's 128"},
    {FUSED_BACKWARD, 256, 8, "turns 8 of a head's 256"},
};

/* The limits name only the largest head, so a stream opens for a model with such a layer. */
START_TEST(a_layer_without_a_kernel_fails_the_stream)
{
    const nb_kernel_limits limits = {.token_count = 1, NB_HEADS(1, 1, 512)};
    const int32_t d = refusals[_i].head_size;
    gpu g = gpu_open(0, &limits);
    const nb_rope_attention t = {
        .o = gpu_matrix(&g, NB_BF16, 1, d),
        .log_sums = gpu_matrix(&g, NB_F32, 1, 1),
        .qk = gpu_matrix(&g, NB_BF16, 1, INT64_C(2) * d),
        .x = gpu_matrix(&g, NB_BF16, 1, INT64_C(2) * d),
        .v = gpu_matrix(&g, NB_BF16, 1, d),
        .rope = {NB_HEADS(1, 1, d), .positions = gpu_matrix_of(&g, NB_I32, 1, 1, &(int32_t){0}),
                 .rotations = gpu_matrix(&g, NB_F32, 1, refusals[_i].rotary_size)},
        .attention = {NB_HEADS(1, 1, d), .forest = gpu_roots(&g, &(int32_t){1}, 1),
                      .softmax_scale = 1}};
    switch (refusals[_i].entry) {
    case ROPE:
        g.op->rope(g.s, t.qk, t.x, &t.rope);
        break;
    case ROPE_BACKWARD:
        g.op->rope_backward(g.s, t.qk, t.x, &t.rope);
        break;
    case ATTENTION:
        g.op->attention(g.s, t.o, t.log_sums, t.v, t.v, t.v, &t.attention);
        break;
    case ATTENTION_BACKWARD:
        g.op->attention_backward(g.s, t.o, t.o, t.o, t.v, t.v, t.log_sums, t.v, t.v, t.v,
                                 &t.attention);
        break;
    case FUSED:
        nb_rope_attention_forward(g.op, g.s, &t);
        break;
    case FUSED_BACKWARD:
        nb_rope_attention_backward(g.op, g.s, t.qk, t.v, t.o, &t);
        break;
    }
    nb_error err;
    ASSERT_REFUSED(g.op->synchronize(g.s, &err), err, refusals[_i].words);
    ck_assert_ptr_nonnull(strstr(err.message, "use --device cpu"));
    gpu_close(&g);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, matches_the_plain_twin_in_any_thread_order, 0, 2 * NB_COUNT(orders));
    tcase_add_test(tests, a_block_adds_up_several_heads_of_a_group);
    tcase_add_test(tests, more_tiles_than_a_grid_is_deep_can_be_launched);
    tcase_add_loop_test(tests, both_passes_round_a_score_alike, 0, 2 * NB_COUNT(head_sizes));
    tcase_add_loop_test(tests, scratch_memory_suffices_for_any_layer_within_the_limits, 0,
                        NB_COUNT(head_sizes));
    tcase_add_test(tests, queries_alone_need_no_norm_for_keys);
    tcase_add_loop_test(tests, a_layer_without_a_kernel_fails_the_stream, 0, NB_COUNT(refusals));
}
