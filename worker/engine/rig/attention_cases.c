/* The cases of RoPE and attention. */
#include <math.h>

#include "engine/rig/case_tensors.h"
#include "kernels/fusions.h"

static nb_rope make_rope(nb_rig *rig, const nb_case *c)
{
    enum { POSITIONS = 11 };
    nb_rope rope = {c->head_count, c->kv_head_count, c->head_size, .norm_eps = 1e-6F};
    rope.q_norm = nb_rig_weight(rig, c->format, 1, c->head_size);
    rope.k_norm = nb_rig_weight(rig, c->format, 1, c->head_size);
    rope.positions = nb_rig_indices(rig, "positions", c->tokens, POSITIONS);
    rope.rotations = nb_rig_floats(rig, "rotations", POSITIONS,
                                   c->rotary_size ? c->rotary_size : c->head_size, 1);
    return rope;
}

void nb_case_rope(nb_rig *rig, const nb_case *c)
{
    nb_rope rope = make_rope(rig, c);
    int64_t width = (int64_t)(c->head_count + c->kv_head_count) * c->head_size;
    nb_tensor x = nb_case_input(rig, c, c->tokens, width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, width);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, width);
    nb_case_prepare(rig, c);
    NB_RIG_RUN(rig, rope, y, x, &rope);
    nb_rig_record(rig, "y", y, NB_ROUNDED_ONCE);
    nb_start_as_copy(rig, dx, dy);
    NB_RIG_RUN(rig, rope_backward, dx, x, &rope);
    nb_rig_record(rig, "gradient", dx, NB_ROUNDED_ONCE);
}

static nb_attention make_attention(nb_rig *rig, const nb_case *c)
{
    return (nb_attention){
        NB_HEADS(c->head_count, c->kv_head_count, c->head_size),
        .window = c->window,
        .forest = nb_case_forest(rig, c),
        .cached_count = c->cached_count,
        .softmax_scale = c->softmax_scale > 0 ? c->softmax_scale : 1 / sqrtf((float)c->head_size),
    };
}

/* x holds q, k and v side by side, as a linear leaves them. */
void nb_case_attention(nb_rig *rig, const nb_case *c)
{
    nb_attention attention = make_attention(rig, c);
    attention.sinks =
        nb_rig_weight(rig, c->has_sinks ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT, 1, c->head_count);
    int64_t q_width = (int64_t)c->head_count * c->head_size;
    int64_t kv_width = (int64_t)c->kv_head_count * c->head_size;
    nb_tensor x = nb_case_input(rig, c, c->cached_count + c->tokens, q_width + 2 * kv_width);
    nb_tensor y = nb_rig_random(rig, "y", c->tokens, q_width);
    nb_tensor log_sums = nb_rig_floats(rig, "log_sums", c->tokens, c->head_count, 1);
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, q_width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, x.cols);
    nb_case_prepare(rig, c);

    nb_tensor q = nb_tensor_rows(nb_tensor_cols(x, 0, q_width), c->cached_count, c->tokens);
    nb_tensor k = nb_tensor_cols(x, q_width, kv_width);
    nb_tensor v = nb_tensor_cols(x, q_width + kv_width, kv_width);
    nb_tensor qk = nb_tensor_cols(x, 0, q_width + kv_width);
    nb_rope_attention run = {
        .o = y, .log_sums = log_sums, .qk = qk, .v = v, .attention = attention};
    if (c->goes_through_rope) {
        run.rope = make_rope(rig, c);
        run.x = nb_rig_random(rig, "unrotated", c->tokens, qk.cols);
        if (nb_rig_watch(rig, "rope_attention"))
            nb_rope_attention_forward(rig->kernels, rig->stream, &run);
        nb_rig_record(rig, "the rotated q and k", qk, NB_OPAQUE);
    } else {
        NB_RIG_RUN(rig, attention, y, log_sums, q, k, v, &attention);
    }
    nb_rig_record(rig, "o", y, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "log_sums", log_sums, NB_OPAQUE);
    if (c->skips_backward)
        return;

    nb_tensor dq = nb_tensor_cols(dx, 0, q_width), dk = nb_tensor_cols(dx, q_width, kv_width);
    nb_tensor dv = nb_tensor_cols(dx, q_width + kv_width, kv_width);
    if (c->goes_through_rope) {
        NB_RIG_RUN(rig, rope, qk, run.x, &run.rope);
        nb_rig_record(rig, "y", qk, NB_ROUNDED_ONCE);
        if (nb_rig_watch(rig, "rope_attention_backward"))
            nb_rope_attention_backward(rig->kernels, rig->stream, nb_tensor_cols(dx, 0, qk.cols),
                                       dv, dy, &run);
    } else {
        NB_RIG_RUN(rig, attention_backward, dq, dk, dv, dy, y, log_sums, q, k, v, &attention);
    }
    /* With a single key, dq and dk are rounding noise, and need dv beside them for a scale. */
    if (attention.forest.longest_path == 1 || attention.window == 1) {
        nb_rig_record(rig, "dq, dk and dv", dx, NB_ROUNDED_INSIDE);
        return;
    }
    nb_rig_record(rig, "dq", dq, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "dk", dk, NB_ROUNDED_INSIDE);
    nb_rig_record(rig, "dv", dv, NB_ROUNDED_INSIDE);
}

/* The texts lie in the caches in the opposite order to their queries. */
void nb_case_attend_to_caches(nb_rig *rig, const nb_case *c)
{
    nb_attention attention = make_attention(rig, c);
    attention.sinks =
        nb_rig_weight(rig, c->has_sinks ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT, 1, c->head_count);
    const int64_t count = attention.forest.limbs.rows;
    int32_t first_rows[NB_CASE_MAX_EXAMPLES], last_rows[NB_CASE_MAX_EXAMPLES];
    for (int32_t i = 0, end = (int32_t)c->tokens; i < count; end = first_rows[i++]) {
        first_rows[i] = end - c->lengths[i];
        last_rows[i] = end - 1;
    }
    nb_key_ranges ranges = {.most_keys = attention.forest.longest_limb};
    ranges.first_rows = nb_rig_upload(rig, "first rows", NB_I32, 1, count, first_rows);
    ranges.last_rows = nb_rig_upload(rig, "last rows", NB_I32, 1, count, last_rows);
    nb_tensor q = nb_case_input(rig, c, count, (int64_t)c->head_count * c->head_size);
    nb_tensor k = nb_rig_random(rig, "k", c->tokens, (int64_t)c->kv_head_count * c->head_size);
    nb_tensor v = nb_rig_random(rig, "v", c->tokens, k.cols);
    nb_tensor y = nb_rig_random(rig, "y", count, q.cols);
    NB_RIG_RUN(rig, attend_to_caches, y, q, k, v, &ranges, &attention);
    nb_rig_record(rig, "o", y, NB_ROUNDED_INSIDE);
}
