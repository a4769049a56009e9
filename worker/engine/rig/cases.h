/* A case makes the tensors for one operation of the table on a rig, and runs it forward and then
 * backward. */
#pragma once

#include "engine/rig/rig.h"

enum { NB_CASE_MAX_EXAMPLES = 36 };

typedef struct nb_case nb_case;

/* What a linear's input is made by, where both passes are to go through that too. */
typedef enum { NB_FROM_NOWHERE, NB_FROM_NORM, NB_FROM_GLU } nb_case_source;

/* An operation reads only the fields that bear on it. */
struct nb_case {
    const char *name;
    void (*run)(nb_rig *rig, const nb_case *c);
    int64_t tokens, width, vocab_size;
    /* For linears and losses, or 0: `tokens` are NB_DISTINCT_TOKENS, repeated to this many. */
    int64_t repeated_tokens;
    bool runs_once; /* else a second run must give the same bits */
    /* For the experts and the delta rule, which are several products in a row. Now and then, right
     * kernels give one value beyond the allowance of a single product. So a case is held to that
     * only where its shape and the device's rounding are both fixed. */
    bool allows_three_roundings;
    nb_weight_format format;
    nb_rig_scales scales;
    float amplitude; /* of the main input; 0 for 1 */

    int32_t run_count;        /* of a norm: the runs of `width` in a row; 0 for 1 */
    nb_activation activation; /* of a GLU, alone or before a linear */
    float logit_cap;

    int64_t outputs[NB_MAX_LINEAR_PARTS];
    unsigned bf16_parts; /* a bit for each whose weight is in bf16, whatever the `format` */
    int32_t rank;
    unsigned unadapted_parts; /* a bit for each */
    float dropout;
    bool has_bias, has_residual;
    bool has_fp32_output; /* as for logits, which have no backward pass */
    bool skips_dx;
    bool skips_backward;
    bool keeps_decoded;
    bool is_sampling; /* the stream is one for that */
    int64_t spare_cols;
    nb_case_source source;

    bool has_sinks;
    bool goes_through_rope; /* both ways; `format` is that of the heads' norms */
    int32_t head_count, kv_head_count, head_size, window, cached_count;
    int32_t rotary_size;                   /* 0 for the head size */
    float softmax_scale;                   /* 0 for 1 / sqrt(head_size) */
    int32_t lengths[NB_CASE_MAX_EXAMPLES]; /* of the limbs, adding up to `tokens` */
    int8_t depths[NB_CASE_MAX_EXAMPLES];   /* how many ancestors each has */

    /* These also read the limbs. */
    int32_t tap_count;
    nb_delta_heads delta;
    bool keeps_state;

    nb_expert_sizes experts; /* `width` is D. Gate and up are part 0, and down is part 1 */
    nb_clamped_glu clamp;
    bool normalizes_over_all, scales_experts;

    /* If set, called between making the tensors and running the operations. */
    void (*prepare)(nb_rig *rig, const void *context);
    const void *context;
};

/* For a case's initializer. */
#define NB_HEADS(h, k, d) .head_count = (h), .kv_head_count = (k), .head_size = (d)

void nb_case_moves(nb_rig *rig, const nb_case *c);
/* Of at least 5 tokens. */
void nb_case_gather_backward(nb_rig *rig, const nb_case *c);
void nb_case_scaling(nb_rig *rig, const nb_case *c);
/* Reads head_count and head_size. */
void nb_case_zip(nb_rig *rig, const nb_case *c);
/* With each kind of residual. An absent `format` gives weights of one. */
void nb_case_rms_norm(nb_rig *rig, const nb_case *c);
void nb_case_linear(nb_rig *rig, const nb_case *c);
/* The fused MLP against its two runs on the same device. `outputs` are those of gate and up, as two
 * parts or as one. */
void nb_case_mlp(nb_rig *rig, const nb_case *c);
void nb_case_rope(nb_rig *rig, const nb_case *c);
void nb_case_attention(nb_rig *rig, const nb_case *c);
/* Each limb's length is that of a text's keys. */
void nb_case_attend_to_caches(nb_rig *rig, const nb_case *c);
void nb_case_convolve(nb_rig *rig, const nb_case *c);
void nb_case_delta_rule(nb_rig *rig, const nb_case *c);
void nb_case_glu(nb_rig *rig, const nb_case *c);
void nb_case_route(nb_rig *rig, const nb_case *c);
void nb_case_experts(nb_rig *rig, const nb_case *c);
void nb_case_add_gated(nb_rig *rig, const nb_case *c);
void nb_case_head_loss(nb_rig *rig, const nb_case *c);
void nb_case_cross_entropy(nb_rig *rig, const nb_case *c);
/* With several settings of the sampler. */
void nb_case_sample(nb_rig *rig, const nb_case *c);
void nb_case_token_rows(nb_rig *rig, const nb_case *c);
/* The products of a LoRA on a head of `vocab_size` words, forward and backward. */
void nb_case_multiply(nb_rig *rig, const nb_case *c);
/* Of one module, with outputs[0] outputs. `has_fp32_output` is for the head's. */
void nb_case_dora(nb_rig *rig, const nb_case *c);
void nb_case_accumulate(nb_rig *rig, const nb_case *c);

/* Every operation, at awkward sizes. */
extern const nb_case nb_cases[];
extern const int nb_case_count;

/* The least that the case needs. */
nb_kernel_limits nb_case_limits(const nb_case *c);
void nb_case_run_on(nb_rig *rig, const nb_case *c);
/* Opens a rig with the case's limits and runs the case on it. The caller closes the rig. */
nb_rig nb_case_run(const nb_case *c, nb_rig_target target);

/* The case's forest, in `limbs`; and the same on the rig's device. */
nb_forest nb_case_limbs(nb_limb limbs[NB_CASE_MAX_EXAMPLES], const nb_case *c);
nb_forest nb_case_forest(nb_rig *rig, const nb_case *c);
