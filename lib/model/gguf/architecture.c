#include "model/gguf/architecture.h"

#include <math.h>
#include <string.h>

#include "base/choice.h"
#include "model/families/gemma.h"

enum { GEMMA_USUAL_PERIOD = 6, GEMMA_27B_LAYERS = 62 };

static const nb_gguf_architecture architectures[] = {
    {"llama", "llama|mistral|mistral3|mixtral", .pairs_neighbours = true,
     .takes_rope_factors = true, .takes_all_biases = true},
    {"qwen2", .families = "qwen2"},
    {"qwen3", .families = "qwen3"},
    {"qwen3moe", "qwen3_moe", .needs_experts = true},
    {"qwen35", .families = "qwen3_5|qwen3_5_text"},
    {"qwen35moe", "qwen3_5_moe|qwen3_5_moe_text", .needs_experts = true},
    {"gemma3", "gemma3|gemma3_text", .is_gemma = true},
};

/* That of the first layer with this mixer, or NULL. */
static const nb_layer_kind *find_kind(const nb_model_config *config, nb_mixer_kind mixer)
{
    for (int32_t layer = 0; layer < config->layer_count; layer++)
        if (nb_kind_of(config, layer)->mixer == mixer)
            return nb_kind_of(config, layer);
    return NULL;
}

/* The least of any layer, or 0 if none has one. */
static int32_t find_window(const nb_model_config *config)
{
    int32_t least = 0;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        int32_t window = nb_kind_of(config, layer)->attention.window;
        if (window > 0 && (least == 0 || window < least))
            least = window;
    }
    return least;
}

/* N, if every Nth layer and no other attends to all positions; or else 0. */
static int32_t find_period(const nb_model_config *config)
{
    int32_t period = 0;
    for (int32_t number = 1; number <= config->layer_count; number++) {
        const nb_layer_kind *kind = nb_kind_of(config, number - 1);
        bool is_full = kind->mixer == NB_MIXER_ATTENTION && kind->attention.window == 0;
        if (is_full && period == 0)
            period = number;
        if (period > 0 && is_full != (number % period == 0))
            return 0;
    }
    return period > 0 ? period : NB_MAX(config->layer_count + 1, GEMMA_USUAL_PERIOD);
}

/* Of the layers that attend to all positions. */
static const nb_rope_config *main_rope(const nb_gguf_architecture *architecture,
                                       const nb_model_config *config)
{
    return &config->ropes[architecture->is_gemma ? NB_GEMMA_FULL : 0];
}

/* -- What an architecture cannot compute. Each gives NULL, or the setting that is in the way. -- */

static const char *find_rope_obstacle(const nb_gguf_architecture *architecture,
                                      const nb_model_config *config)
{
    const nb_rope_config *rope = main_rope(architecture, config);
    if (architecture->is_gemma && config->ropes[NB_GEMMA_SLIDING].kind != NB_ROPE_DEFAULT)
        return "a scaled RoPE in its sliding layers";
    if (rope->kind == NB_ROPE_YARN && !architecture->is_gemma)
        return rope->beta_fast == 32 && rope->beta_slow == 1 && rope->truncate && rope->factor >= 1
                   ? NULL
                   : "YaRN's beta_fast, beta_slow or truncate changed, or a factor below 1";
    bool is_known = rope->kind == NB_ROPE_DEFAULT || rope->kind == NB_ROPE_LINEAR ||
                    (rope->kind == NB_ROPE_LLAMA3 && architecture->takes_rope_factors);
    return is_known ? NULL : "this rope_type";
}

static const char *find_obstacle(const nb_gguf_architecture *architecture,
                                 const nb_model_config *config)
{
    const nb_layer_kind *attending = find_kind(config, NB_MIXER_ATTENTION);
    const nb_layer_kind *delta = find_kind(config, NB_MIXER_GATED_DELTA);
    const nb_experts_kind *experts = nb_find_experts(config);
    if (!attending || ((delta || architecture->is_gemma) && find_period(config) == 0))
        return "layer_types in which full attention does not recur at one interval";
    if (attending->attention.has_output_gate && !delta)
        return "no linear_attention layer";
    if (nb_find_module(attending, NB_O_PROJ)->has_bias && !architecture->takes_all_biases)
        return "attention_bias";
    const nb_attention_kind *attention = &attending->attention;
    if (strcmp(architecture->name, "qwen2") == 0 &&
        attention->head_count * attention->head_size != config->hidden_size)
        return "a head_dim other than hidden_size / num_attention_heads";
    if (delta && delta->delta.key_size != delta->delta.value_size)
        return "a linear_key_head_dim other than linear_value_head_dim";
    for (int32_t layer = 0; architecture->needs_experts && layer < config->layer_count; layer++)
        if (nb_kind_of(config, layer)->feed != NB_FEED_EXPERTS)
            return "layers that have no experts";
    if (experts && experts->normalizes_over_all)
        return "norm_topk_prob false";
    return find_rope_obstacle(architecture, config);
}

const nb_gguf_architecture *nb_gguf_find_architecture(const nb_model_config *config, nb_error *err)
{
    bool is_ministral3 = config->ropes[0].query_growth != 0; /* which a mistral3 may hold */
    for (size_t i = 0; !is_ministral3 && i < NB_COUNT(architectures); i++) {
        if (nb_choice_find(architectures[i].families, config->family) < 0)
            continue;
        const char *obstacle = find_obstacle(&architectures[i], config);
        if (!obstacle)
            return &architectures[i];
        nb_fail(err,
                "llama.cpp cannot compute a %s model with %s; leave out --format gguf, and serve "
                "the model with transformers or vLLM",
                config->family, obstacle);
        return NULL;
    }
    nb_fail(err,
            "--format gguf is not offered for %s models; merge without it into a folder DIR, and "
            "run llama.cpp's converter: python convert_hf_to_gguf.py DIR --outfile model.gguf",
            is_ministral3 ? "ministral3" : config->family);
    return NULL;
}

/* Within its window, a sliding layer is a full one. */
int32_t nb_gguf_context_length(const nb_gguf_architecture *architecture,
                               const nb_model_config *config)
{
    const nb_rope_config *rope = main_rope(architecture, config);
    double length = config->max_positions;
    if (rope->kind == NB_ROPE_YARN) /* Qwen's configs leave max_position_embeddings unscaled */
        length = fmax(length, fmin(rope->original_positions * rope->factor, NB_MAX_POSITIONS));
    int32_t window = architecture->is_gemma ? 0 : find_window(config);
    return window > 0 && window < length ? window : (int32_t)length;
}

/* Ollama's own engine, which runs the families that have a norm of the queries, leaves out YaRN's
 * amplitude. It is right in both programs if that norm carries it. */
static bool folds_amplitude(const nb_model_config *config)
{
    return config->ropes[0].kind == NB_ROPE_YARN &&
           find_kind(config, NB_MIXER_ATTENTION)->norms[NB_Q_NORM].name;
}

float nb_gguf_query_scale(const nb_gguf_architecture *architecture, const nb_model_config *config)
{
    if (folds_amplitude(config)) /* once for the query, and once for the key */
        return (float)(config->ropes[0].amplitude * config->ropes[0].amplitude);
    if (!architecture->is_gemma)
        return 1;
    /* llama.cpp has no key for query_pre_attn_scalar. It tells the 27B model by its layers. */
    const nb_attention_kind *attention = &nb_kind_of(config, 0)->attention;
    int32_t assumed = config->layer_count == GEMMA_27B_LAYERS
                          ? config->hidden_size / attention->head_count
                          : attention->head_size;
    return config->softmax_scale / (float)(1 / sqrt(assumed));
}

/* -- The keys -- */

static void describe_rope(nb_gguf_header *header, const nb_rope_config *rope, bool is_folded)
{
    nb_gguf_add_unsigned(header, ".rope.dimension_count", rope->size);
    nb_gguf_add_real(header, ".rope.freq_base", rope->theta);
    if (rope->kind != NB_ROPE_LINEAR && rope->kind != NB_ROPE_YARN)
        return;
    nb_gguf_add_text(header, ".rope.scaling.type", rope->kind == NB_ROPE_YARN ? "yarn" : "linear");
    nb_gguf_add_real(header, ".rope.scaling.factor", rope->factor);
    if (rope->kind == NB_ROPE_YARN) {
        nb_gguf_add_unsigned(header, ".rope.scaling.original_context_length",
                             (int32_t)fmin(rope->original_positions, NB_MAX_POSITIONS));
        /* It multiplies YaRN's usual amplitude. */
        nb_gguf_add_real(header, ".rope.scaling.attn_factor",
                         (is_folded ? 1 : rope->amplitude) / (1 + 0.1 * log(rope->factor)));
    }
}

static void describe_gemma(nb_gguf_header *header, const nb_model_config *config)
{
    if (find_window(config) > 0) {
        nb_gguf_add_unsigned(header, ".attention.sliding_window", find_window(config));
        nb_gguf_add_real(header, ".rope.freq_base_swa", config->ropes[NB_GEMMA_SLIDING].theta);
        if (find_period(config) != GEMMA_USUAL_PERIOD)
            nb_gguf_add_unsigned(header, ".attention.sliding_window_pattern", find_period(config));
    }
    if (config->logit_cap > 0)
        nb_gguf_add_real(header, ".final_logit_softcapping", config->logit_cap);
}

static void describe_qwen3_5(nb_gguf_header *header, const nb_model_config *config)
{
    /* The pairs take the three axes in turn. Text has one position on all of them, but a pair that
     * is left to the fourth would not turn. */
    int32_t pairs = config->ropes[0].size / 2;
    const int32_t sections[] = {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0};
    nb_gguf_add_integers(header, ".rope.dimension_sections", sections, NB_COUNT(sections));
    nb_gguf_add_unsigned(header, ".full_attention_interval", find_period(config));

    const nb_layer_kind *kind = find_kind(config, NB_MIXER_GATED_DELTA);
    nb_gguf_add_unsigned(header, ".ssm.conv_kernel", kind->convolution_taps);
    nb_gguf_add_unsigned(header, ".ssm.state_size", kind->delta.key_size);
    nb_gguf_add_unsigned(header, ".ssm.group_count", kind->delta.key_head_count);
    nb_gguf_add_unsigned(header, ".ssm.time_step_rank", kind->delta.value_head_count);
    nb_gguf_add_unsigned(header, ".ssm.inner_size", nb_delta_value_width(kind->delta));
}

static void describe_feed(nb_gguf_header *header, const nb_layer_kind *kind)
{
    const nb_expert_sizes *experts = &kind->experts.sizes;
    bool has_experts = kind->feed == NB_FEED_EXPERTS;
    nb_gguf_add_unsigned(header, ".feed_forward_length",
                         has_experts ? experts->width : kind->mlp_width);
    if (!has_experts)
        return;
    nb_gguf_add_unsigned(header, ".expert_count", experts->count);
    nb_gguf_add_unsigned(header, ".expert_used_count", experts->chosen_count);
    nb_gguf_add_unsigned(header, ".expert_feed_forward_length", experts->width);
    if (kind->experts.beside == NB_GATED_MLP)
        nb_gguf_add_unsigned(header, ".expert_shared_feed_forward_length", kind->mlp_width);
}

/* There is no general.name: llama.cpp tokenizes differently if that happens to hold "phi3". */
void nb_gguf_describe_model(nb_gguf_header *header, const nb_gguf_architecture *architecture,
                            const nb_model_config *config, int32_t vocab_size)
{
    const nb_layer_kind *kind = find_kind(config, NB_MIXER_ATTENTION);
    header->architecture = architecture->name;
    nb_gguf_add_text(header, "general.architecture", architecture->name);
    nb_gguf_add_text(header, "general.type", "model");
    nb_gguf_add_unsigned(header, ".vocab_size", vocab_size);
    nb_gguf_add_unsigned(header, ".block_count", config->layer_count);
    nb_gguf_add_unsigned(header, ".context_length", nb_gguf_context_length(architecture, config));
    nb_gguf_add_unsigned(header, ".embedding_length", config->hidden_size);
    nb_gguf_add_unsigned(header, ".attention.head_count", kind->attention.head_count);
    nb_gguf_add_unsigned(header, ".attention.head_count_kv", kind->attention.kv_head_count);
    nb_gguf_add_unsigned(header, ".attention.key_length", kind->attention.head_size);
    nb_gguf_add_unsigned(header, ".attention.value_length", kind->attention.head_size);
    nb_gguf_add_real(header, ".attention.layer_norm_rms_epsilon", config->norm_eps);
    describe_feed(header, kind);
    describe_rope(header, main_rope(architecture, config), folds_amplitude(config));
    if (architecture->is_gemma)
        describe_gemma(header, config);
    if (kind->attention.has_output_gate)
        describe_qwen3_5(header, config);
}
