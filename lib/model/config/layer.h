/* What a layer is made of. It has branches, each added to the residual stream in turn: a mixer,
 * which lets tokens see one another, a feed-forward part, which takes each token alone, and in
 * some models one that brings in the layer's own embedding of the token. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/macros.h"
#include "tensor/activation.h"
#include "tensor/delta_heads.h"
#include "tensor/expert_sizes.h"

enum { NB_MAX_LAYERS = 256, NB_TENSOR_NAME_BYTES = 128 };

typedef enum { NB_MIXER_ATTENTION, NB_MIXER_GATED_DELTA } nb_mixer_kind;
typedef enum { NB_FEED_GATED_MLP, NB_FEED_EXPERTS } nb_feed_kind;

/* Every module that any family has. The numbers order an adapter's values and key its random
 * draws, so they never change: a new module goes last. */
typedef enum {
    NB_Q_PROJ,
    NB_K_PROJ,
    NB_V_PROJ,
    NB_O_PROJ,
    NB_GATE_PROJ,
    NB_UP_PROJ,
    NB_DOWN_PROJ,
    NB_QKV_PROJ,
    NB_GATE_UP_PROJ,
    NB_IN_PROJ_QKV,
    NB_IN_PROJ_Z,
    NB_IN_PROJ_B,
    NB_IN_PROJ_A,
    NB_OUT_PROJ,
    NB_PER_LAYER_INPUT_GATE,
    NB_PER_LAYER_PROJECTION,
    /* transformers has it outside the layers. It reads the first layer's input, and its gradient is
     * complete only there, so it is stored, adapted and computed with that layer. */
    NB_PER_LAYER_MODEL_PROJECTION,
    /* Each holds all of a layer's experts, one below the other, as nb_experts has them. */
    NB_EXPERTS_GATE_UP,
    NB_EXPERTS_DOWN,
    /* In no layer. Where one is asked for, as in an nb_module_set, it is layer 0. */
    NB_LM_HEAD,
    NB_EMBED_TOKENS,
    NB_MODULE_COUNT
} nb_module_id;

static inline bool nb_is_stack(nb_module_id id)
{
    return id == NB_EXPERTS_GATE_UP || id == NB_EXPERTS_DOWN;
}

/* Modules that read the same input are computed together, as one linear of the kernels. */
typedef enum {
    NB_QKV, /* or for the delta rule qkv, z, b and a */
    NB_O,
    NB_GATE_UP,
    NB_DOWN,
    NB_LAYER_INPUT_GATE,
    NB_LAYER_INPUT_OUT,
    NB_LAYER_INPUTS, /* every layer's, from the embedding */
    NB_LINEAR_COUNT,
    NB_NO_LINEAR = NB_LINEAR_COUNT /* for the experts, which have a kernel of their own */
} nb_layer_linear;

/* An nn.Linear of transformers or a stack of experts, and so what an adapter can target. */
typedef struct {
    nb_module_id id;
    nb_layer_linear linear;
    int32_t inputs, outputs; /* of one expert, in a stack */
    bool has_bias;
} nb_module;

/* Norms go by their place in the layer, since families give one name to different places. */
typedef enum {
    NB_MIXER_NORM,
    NB_FEED_NORM,
    NB_Q_NORM,
    NB_K_NORM,
    /* Of a branch's output, before it is added. */
    NB_MIXER_OUTPUT_NORM,
    NB_FEED_OUTPUT_NORM,
    NB_LAYER_INPUT_OUTPUT_NORM,
    NB_DELTA_NORM,        /* of each head of the delta rule's o */
    NB_LAYER_INPUTS_NORM, /* of each layer's part of NB_LAYER_INPUTS, and kept with it */
    /* With NB_NORMED_MLP: of x, and of each side's output. */
    NB_ROUTER_NORM,
    NB_EXPERTS_NORM,
    NB_MLP_OUTPUT_NORM,
    NB_EXPERTS_OUTPUT_NORM,
    NB_NORM_COUNT
} nb_norm_id;

typedef struct {
    const char *name; /* static; NULL if the layer lacks this norm. See nb_norm_path */
    int32_t size;
    /* A checkpoint stores each weight less one. Its shard holds 1 + w, in fp32 as transformers
     * adds them, so no kernel knows of this. */
    bool is_stored_less_one;
} nb_norm;

/* Small frozen weights that are neither a norm's nor a module's. */
typedef enum {
    NB_CONVOLUTION_TAPS, /* [the delta rule's qkv, convolution_taps] */
    NB_DECAY_LOGS,       /* [1, the delta rule's H] */
    NB_STEP_BIASES,      /* the same */
    NB_OUTPUT_SCALE,     /* [1, 1] */
    NB_SINKS,            /* [1, attention's H] */
    NB_ROUTER,           /* [E, D] */
    NB_ROUTER_BIAS,      /* [1, E] */
    NB_EXPERT_SCALES,    /* the same */
    NB_SHARED_GATE,      /* [1, D] */
    NB_CONSTANT_COUNT
} nb_constant_id;

/* Some late layers attend to the keys and values of an earlier one, and have none of their own. */
typedef enum { NB_KV_OWN, NB_KV_LENT, NB_KV_BORROWED } nb_kv_sharing;

typedef struct {
    int32_t head_count, kv_head_count, head_size;
    int32_t window;       /* how far back it sees, or 0 for all the way */
    int32_t rope;         /* an index into the config's ropes */
    bool has_output_gate; /* each head of q is followed by one whose sigmoid multiplies o */
    bool norms_values;    /* an RMSNorm of each head of v, without a weight */
    bool values_are_keys; /* there is no v_proj: v is k, before its norm and RoPE */
    bool has_sinks;       /* see NB_SINKS */
    nb_kv_sharing sharing;
    int32_t lender; /* if borrowed: the layer */
} nb_attention_kind;

/* The gated MLP that some models have beside their experts, and how the two outputs are added. It
 * has the linears NB_GATE_UP and NB_DOWN, and NB_FEED_NORM. */
typedef enum {
    NB_NO_MLP,
    NB_GATED_MLP, /* a shared expert, times the sigmoid of NB_SHARED_GATE */
    NB_NORMED_MLP /* each output has a norm */
} nb_mlp_beside;

/* What a family calls the parts of a layer with experts, and how it stores them. Names are those
 * that its class in transformers has within the layer. */
typedef struct {
    const char *block;       /* what comes before "experts", such as "mlp." */
    const char *mlp;         /* the same before "up_proj", if the family has MLPs too */
    const char *router;      /* its weight */
    const char *router_bias; /* or NULL. If the router has a bias, so has every expert */
    /* A stack of floats is [E, I, O] and not [E, O, I], and in every form the outputs of gate and
     * up alternate. */
    bool is_transposed;
    /* A checkpoint may have "experts.7.NAME.weight" for gate, up and down; or NULL. */
    const char *separate[3];
    bool loads_separate; /* transformers does too */
    /* A checkpoint may have `stored` in the place of `own`. Unused ones are NULL. */
    struct {
        const char *own, *stored;
    } renamings[3];
} nb_expert_naming;

typedef struct {
    nb_expert_sizes sizes;
    float logit_scale;        /* multiplies the router's logits */
    bool normalizes_over_all; /* its softmax is over all the experts, and else over the chosen */
    nb_clamped_glu clamp;
    nb_mlp_beside beside;
    const nb_expert_naming *naming; /* static */
} nb_experts_kind;

/* Plain data. A shard stores the norms, the constants and then the modules, in the order that they
 * have here. */
typedef struct {
    nb_mixer_kind mixer;
    nb_feed_kind feed;
    nb_attention_kind attention; /* zeros for another mixer */
    nb_delta_heads delta;        /* the same */
    int32_t convolution_taps;    /* before the delta rule */
    int32_t mlp_width;
    nb_experts_kind experts; /* zeros for another feed-forward part */
    bool has_output_scale;   /* multiplies the whole stream, after the last branch */
    nb_norm norms[NB_NORM_COUNT];
    nb_module modules[NB_MODULE_COUNT];
    int module_count;
} nb_layer_kind;

typedef struct {
    const char *name; /* static: the tensor's, within the layer; NULL if the layer lacks it */
    int32_t rows, cols;
} nb_constant;

nb_constant nb_find_constant(const nb_layer_kind *kind, nb_constant_id id);
/* NULL if the layer has no such module. */
const nb_module *nb_find_module(const nb_layer_kind *kind, nb_module_id id);
/* Of the modules' and the router's weights that one token meets, without the biases. */
int64_t nb_active_weight_count(const nb_layer_kind *kind);

/* Differs for each layer and module, and keys the module's initial A and its dropout. */
uint32_t nb_module_key(int32_t layer, nb_module_id id);

/* Modules of a whole model. A zeroed struct is the empty set. */
typedef struct {
    bool has[NB_MAX_LAYERS][NB_MODULE_COUNT];
} nb_module_set;

bool nb_module_sets_equal(const nb_module_set *a, const nb_module_set *b);

/* -- Names, as the text-only classes of transformers give them -- */

typedef struct {
    char text[NB_TENSOR_NAME_BYTES];
} nb_tensor_name;

/* For names that nibble itself spells. One that does not fit is a bug, and aborts. */
nb_tensor_name nb_spell_name(const char *format, ...) NB_PRINTF(1);

const char *nb_module_name(nb_module_id id); /* "q_proj", "experts.down_proj" */
nb_tensor_name nb_layer_path(int32_t layer); /* "model.layers.3" */
/* "model.layers.3.mlp.up_proj" */
nb_tensor_name nb_module_path(int32_t layer, const nb_layer_kind *kind, nb_module_id id);
nb_tensor_name nb_norm_path(int32_t layer, const nb_layer_kind *kind, nb_norm_id id);
