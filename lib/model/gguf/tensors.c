#include "model/gguf/tensors.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/config/rope.h"

/* -- Names -- */

static const char *const module_names[NB_MODULE_COUNT] = {
    [NB_Q_PROJ] = "attn_q",
    [NB_K_PROJ] = "attn_k",
    [NB_V_PROJ] = "attn_v",
    [NB_O_PROJ] = "attn_output",
    [NB_GATE_PROJ] = "ffn_gate",
    [NB_UP_PROJ] = "ffn_up",
    [NB_DOWN_PROJ] = "ffn_down",
    [NB_IN_PROJ_QKV] = "attn_qkv",
    [NB_IN_PROJ_Z] = "attn_gate",
    [NB_IN_PROJ_B] = "ssm_beta",
    [NB_IN_PROJ_A] = "ssm_alpha",
    [NB_OUT_PROJ] = "ssm_out",
    [NB_EXPERTS_GATE_UP] = "ffn_gate_exps",
    [NB_EXPERTS_DOWN] = "ffn_down_exps",
};

static const char *const norm_names[NB_NORM_COUNT] = {
    [NB_MIXER_NORM] = "attn_norm",
    [NB_FEED_NORM] = "ffn_norm",
    [NB_Q_NORM] = "attn_q_norm",
    [NB_K_NORM] = "attn_k_norm",
    [NB_MIXER_OUTPUT_NORM] = "post_attention_norm",
    [NB_FEED_OUTPUT_NORM] = "post_ffw_norm",
    [NB_DELTA_NORM] = "ssm_norm",
};

static const char *const constant_names[NB_CONSTANT_COUNT] = {
    [NB_CONVOLUTION_TAPS] = "ssm_conv1d.weight",
    [NB_DECAY_LOGS] = "ssm_a",
    [NB_STEP_BIASES] = "ssm_dt.bias",
    [NB_ROUTER] = "ffn_gate_inp.weight",
    [NB_SHARED_GATE] = "ffn_gate_inp_shexp.weight",
};

static nb_tensor_name name_in_layer(const nb_layer_kind *kind, const nb_slot *slot, int part)
{
    const int32_t layer = nb_stage_layer(slot->stage);
    if (slot->role == NB_ROLE_CONSTANT)
        return nb_spell_name("blk.%d.%s", layer, constant_names[slot->constant]);
    if (slot->role == NB_ROLE_NORM) {
        /* Qwen3.5 has only one norm between its branches, under the name of Gemma's first. */
        bool is_qwen3_5 = kind->mixer == NB_MIXER_GATED_DELTA || kind->attention.has_output_gate;
        nb_norm_id norm =
            is_qwen3_5 && slot->norm == NB_FEED_NORM ? NB_MIXER_OUTPUT_NORM : slot->norm;
        return nb_spell_name("blk.%d.%s.weight", layer, norm_names[norm]);
    }
    nb_layer_linear linear = nb_find_module(kind, slot->module)->linear;
    bool is_shared = kind->feed == NB_FEED_EXPERTS && (linear == NB_GATE_UP || linear == NB_DOWN);
    return nb_spell_name("blk.%d.%s%s.%s", layer,
                         part == 0 ? module_names[slot->module] : "ffn_up_exps",
                         is_shared ? "_shexp" : "", slot->role == NB_ROLE_BIAS ? "bias" : "weight");
}

/* -- Orders. Each gives, for every place in the file, the place in the checkpoint. -- */

/* Within each head, value i is followed by value i + head_size / 2. */
static int32_t *pair_neighbours(int32_t count, int32_t head_size)
{
    int32_t *order = nb_alloc((size_t)count, sizeof *order);
    for (int32_t place = 0; place < count; place++) {
        int32_t in_head = place % head_size;
        order[place] = place - in_head + in_head % 2 * (head_size / 2) + in_head / 2;
    }
    return order;
}

/* In transformers, the value heads of one key head are neighbours. In llama.cpp, value head j has
 * key head j % K. They are the last of the `count` places, with `size` for each. */
static int32_t *deal_value_heads(int32_t count, nb_delta_heads heads, int32_t size)
{
    const int32_t first = count - heads.value_head_count * size;
    const int32_t group = heads.value_head_count / heads.key_head_count;
    int32_t *order = nb_alloc((size_t)count, sizeof *order);
    for (int32_t place = 0; place < first; place++)
        order[place] = place;
    for (int32_t place = first; place < count; place++) {
        int32_t head = (place - first) / size;
        int32_t source = head % heads.key_head_count * group + head / heads.key_head_count;
        order[place] = place + (source - head) * size;
    }
    return order;
}

/* The gate, or with part 1 the up, of each expert in turn. */
static int32_t *take_half_of_experts(nb_expert_sizes experts, int part)
{
    const int32_t count = experts.count * experts.width;
    int32_t *order = nb_alloc((size_t)count, sizeof *order);
    for (int32_t place = 0; place < count; place++)
        order[place] = place + (place / experts.width + part) * experts.width;
    return order;
}

static void arrange_constant(nb_gguf_tensor *tensor, const nb_layer_kind *kind, const nb_slot *slot)
{
    const int32_t rows = (int32_t)slot->rows, cols = (int32_t)slot->cols;
    if (slot->constant == NB_CONVOLUTION_TAPS) {
        tensor->shape = nb_matrix_shape(rows, cols);
        tensor->row_order = deal_value_heads(rows, kind->delta, kind->delta.value_size);
    } else if (slot->constant == NB_DECAY_LOGS || slot->constant == NB_STEP_BIASES) {
        tensor->col_order = deal_value_heads(cols, kind->delta, 1);
        tensor->is_decay = slot->constant == NB_DECAY_LOGS;
    }
}

static void arrange_module(nb_gguf_tensor *tensor, const nb_gguf_architecture *architecture,
                           const nb_layer_kind *kind, const nb_slot *slot, int part)
{
    const int32_t rows = (int32_t)slot->rows, cols = (int32_t)slot->cols;
    switch (slot->module) {
    case NB_Q_PROJ:
    case NB_K_PROJ:
        if (architecture->pairs_neighbours && slot->role == NB_ROLE_BIAS)
            tensor->col_order = pair_neighbours(cols, kind->attention.head_size);
        else if (architecture->pairs_neighbours)
            tensor->row_order = pair_neighbours(rows, kind->attention.head_size);
        break;
    case NB_IN_PROJ_QKV:
    case NB_IN_PROJ_Z:
        tensor->row_order = deal_value_heads(rows, kind->delta, kind->delta.value_size);
        break;
    case NB_IN_PROJ_A:
    case NB_IN_PROJ_B:
        tensor->row_order = deal_value_heads(rows, kind->delta, 1);
        break;
    case NB_OUT_PROJ:
        tensor->col_order = deal_value_heads(cols, kind->delta, kind->delta.value_size);
        break;
    case NB_EXPERTS_GATE_UP:
        tensor->row_order = take_half_of_experts(kind->experts.sizes, part);
        tensor->row_count /= 2;
        tensor->shape.dims[1] /= 2;
        break;
    default:
        break;
    }
}

int nb_gguf_tensor_count(const nb_slot *slot)
{
    return nb_slot_is_stack(slot) && slot->module == NB_EXPERTS_GATE_UP ? 2 : 1;
}

nb_gguf_tensor nb_gguf_tensor_of(const nb_gguf_architecture *architecture,
                                 const nb_model_config *config, const nb_slot *slot, int part,
                                 nb_rounding rounding)
{
    nb_gguf_tensor tensor = {.shape = slot->shape, .row_count = slot->rows, .rounding = NB_AS_F32};
    if (slot->role == NB_ROLE_EMBEDDING || nb_slot_may_be_quantized(slot)) {
        bool fits = rounding != NB_AS_Q8_0 || slot->cols % NB_Q8_0_BLOCK_VALUES == 0;
        tensor.rounding = fits ? rounding : NB_AS_F16;
    }
    if (slot->stage == NB_EMBEDDING_STAGE || slot->stage == nb_head_stage(config)) {
        tensor.name = nb_spell_name("%s.weight", slot->role == NB_ROLE_EMBEDDING ? "token_embd"
                                                 : slot->role == NB_ROLE_HEAD    ? "output"
                                                                                 : "output_norm");
        return tensor;
    }
    const nb_layer_kind *kind = nb_kind_of(config, nb_stage_layer(slot->stage));
    tensor.name = name_in_layer(kind, slot, part);
    if (slot->role == NB_ROLE_CONSTANT) {
        arrange_constant(&tensor, kind, slot);
    } else if (slot->role != NB_ROLE_NORM) {
        arrange_module(&tensor, architecture, kind, slot, part);
    } else if (slot->norm == NB_Q_NORM) {
        tensor.scale = nb_gguf_query_scale(architecture, config);
        tensor.scaled_count = config->ropes[kind->attention.rope].size;
    }
    return tensor;
}

void nb_gguf_tensor_free(nb_gguf_tensor *tensor)
{
    free(tensor->row_order);
    free(tensor->col_order);
}

/* A pair's frequency is its angle at position 1. */
int32_t nb_gguf_rope_factors(float factors[NB_MAX_HEAD_SIZE / 2], const nb_model_config *config)
{
    nb_rope_config rope = config->ropes[0];
    if (rope.kind != NB_ROPE_LLAMA3)
        return 0;
    float scaled[2 * NB_MAX_HEAD_SIZE], plain[2 * NB_MAX_HEAD_SIZE];
    nb_rope_table(scaled, &rope, 2);
    rope.kind = NB_ROPE_DEFAULT;
    nb_rope_table(plain, &rope, 2);
    const int32_t pair_count = rope.size / 2;
    for (int32_t pair = 0; pair < pair_count; pair++) {
        int32_t cosine = rope.size + pair, sine = cosine + pair_count;
        factors[pair] = (float)(atan2((double)plain[sine], (double)plain[cosine]) /
                                atan2((double)scaled[sine], (double)scaled[cosine]));
    }
    return pair_count;
}
