/* A model's sizes and arithmetic, from its config.json. */
#pragma once

#include "base/error.h"
#include "model/config/layout.h"
#include "tensor/weight.h"

enum {
    NB_MAX_LAYER_KINDS = 8,
    NB_MAX_ROPES = 2,
    NB_MAX_HEAD_SIZE = 512,
    NB_MAX_END_TOKENS = 16,
    NB_MAX_POSITIONS = 1 << 30,
};

/* NB_ROPE_NONE turns by no angle, for layers that are not told positions. */
typedef enum {
    NB_ROPE_DEFAULT,
    NB_ROPE_LINEAR,
    NB_ROPE_LLAMA3,
    NB_ROPE_YARN,
    NB_ROPE_LONG,
    NB_ROPE_PROPORTIONAL,
    NB_ROPE_NONE
} nb_rope_kind;

typedef struct {
    nb_rope_kind kind;
    int32_t size; /* how many of a head's values turn: the columns of its table */
    double theta;
    double factor;
    double original_positions;                /* llama3, yarn and longrope */
    double low_freq_factor, high_freq_factor; /* llama3 */
    double beta_fast, beta_slow;              /* yarn */
    bool truncate;                            /* yarn */
    double amplitude;                         /* scales cosines and sines: yarn and longrope */
    double query_growth;                      /* see nb_query_scale */
    int32_t turning_pair_count;               /* proportional: the other pairs stand still */
    /* longrope: what divides each pair's frequency, in a short example and in a long one */
    float short_factors[NB_MAX_HEAD_SIZE / 2], long_factors[NB_MAX_HEAD_SIZE / 2];
} nb_rope_config;

/* How config.json says that the weights are stored. It foretells sizes; a loader goes by each
 * tensor's own type, and needs only the formats, `block`, and which experts are skipped. */
typedef struct {
    nb_weight_format float_format;  /* of all that is not quantized */
    nb_weight_format linear_format; /* the same, or NF4 or FP8 for a prequantized model */
    bool has_mxfp4_experts;         /* whatever linear_format is */
    bool is_double_quantized;       /* NF4 */
    nb_fp8_block block;             /* FP8; a size of 0 spans the weight */
    bool packs_head;                /* lm_head is quantized too */
    /* The text model is tied and the class around it by default is not, or the reverse. If no head
     * is stored, it is the embedding or a copy of that. */
    bool is_tie_disputed;
    nb_module_set skipped; /* not quantized */
} nb_stored_formats;

/* Plain data: copy it freely. */
typedef struct {
    const char *family;     /* static: config.json's model_type, such as "llama" */
    const char *class_name; /* static: that of transformers, such as "LlamaForCausalLM" */
    nb_checkpoint_layout layout;
    int32_t vocab_size, hidden_size, layer_count;
    int32_t max_positions;
    float norm_eps;         /* as the norms use it, which a family may have rescaled */
    float softmax_scale;    /* multiplies attention's scores */
    float embedding_scale;  /* multiplies the input embeddings */
    float head_input_scale; /* multiplies the final norm's output, and so the logits */
    float logit_cap;        /* logits are cap tanh(logits / cap); 0 for no cap */
    bool tied_embeddings;
    bool stores_norms_less_one; /* see nb_norm; the final norm goes by this */
    nb_activation activation;   /* of the MLPs, and of the gate on a layer's own input */
    /* P, or 0. Each layer then has an input of this width for each token. Together they are
     * (rms_norm(LayerInputs(x) / sqrt(D)) + sqrt(P) table[token]) / sqrt(2), for the first layer's
     * x, with a norm for each layer's part. */
    int32_t layer_input_size;

    nb_layer_kind kinds[NB_MAX_LAYER_KINDS];
    int kind_count;
    uint8_t kind_of[NB_MAX_LAYERS]; /* indices into kinds */
    nb_rope_config ropes[NB_MAX_ROPES];
    int rope_count;

    int32_t end_tokens[NB_MAX_END_TOKENS]; /* eos_token_id */
    int32_t end_token_count;
    /* pad_token_id, or -1. As an input, it gives its row of the embedding no gradient. */
    int32_t padding_token;
    nb_stored_formats stored;
} nb_model_config;

static inline const nb_layer_kind *nb_kind_of(const nb_model_config *config, int32_t layer)
{
    return &config->kinds[config->kind_of[layer]];
}

/* Those of any layer that has experts, in which they are all alike; or NULL. */
static inline const nb_experts_kind *nb_find_experts(const nb_model_config *config)
{
    for (int i = 0; i < config->kind_count; i++)
        if (config->kinds[i].feed == NB_FEED_EXPERTS)
            return &config->kinds[i].experts;
    return NULL;
}

/* -- Stages: the embedding, each layer and the head. They number shards and group an adapter. -- */

enum { NB_EMBEDDING_STAGE, NB_FIRST_LAYER_STAGE };
enum { NB_MAX_STAGES = NB_FIRST_LAYER_STAGE + NB_MAX_LAYERS + 1 };

static inline int32_t nb_layer_stage(int32_t layer)
{
    return NB_FIRST_LAYER_STAGE + layer;
}

static inline int32_t nb_stage_layer(int32_t stage)
{
    return stage - NB_FIRST_LAYER_STAGE;
}

/* With the final norm. */
static inline int32_t nb_head_stage(const nb_model_config *config)
{
    return nb_layer_stage(config->layer_count);
}
