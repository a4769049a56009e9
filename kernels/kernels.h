/* The table of a device's arithmetic. The transformer is written once against it; each back end
 * fills all of it. device.h has the memory and the streams that the operations work with.
 *
 * Memory. Tensors and weights point into device memory. Structs are host memory and are read before
 * the call returns. Every tensor may have a row stride. Outputs come first and overlap no input,
 * unless a comment says "in place". Operations allocate nothing.
 *
 * Order. A linear may read its weights before its turn on the stream, so they must be in place by
 * the stream's latest `synchronize` or `wait`.
 *
 * Bits. A result depends on the arguments and the kind of device alone, never on the thread count,
 * the limits or timing. But a stream for sampling, whose text_count is not 0, may multiply a few
 * rows in a way of its own.
 *
 * Types. A tensor with no stated type has the table's activation_dtype. Sums are made in fp32.
 *
 * Letters: T packed tokens, D hidden size, F intermediate size, V vocabulary, H query heads,
 * K key/value heads, d head size, I inputs and O outputs of a linear, r LoRA rank. */
#pragma once

#include <math.h>

#include "kernels/device.h"
#include "tensor/activation.h"
#include "tensor/delta_heads.h"
#include "tensor/expert_sizes.h"
#include "tensor/forest.h"
#include "tensor/tensor.h"
#include "tensor/weight.h"

/* Upper bounds on what a stream will be asked, from which it sizes its scratch memory. Each is a
 * maximum of its own: a layer with the most heads need not have the largest ones. */
typedef struct {
    int64_t token_count;    /* T */
    int64_t key_count;      /* keys that one query can see: the longest example, or the KV cache */
    int64_t feature_count;  /* I, and O summed over a linear's parts, leaving out the head's V */
    int64_t hidden_size;    /* D */
    int64_t vocab_size;     /* V */
    int64_t loss_row_count; /* rows in one call of head_loss, or of a transposed `multiply` */
    int32_t fork_count;     /* of an nb_forest */
    int32_t text_count;     /* rows of attend_to_caches and of `sample` */
    int32_t head_count, kv_head_count, head_size;
    nb_delta_heads delta;    /* exact, or zeros if the delta rule is never called */
    nb_expert_sizes experts; /* the same, for the router and the experts */
    int32_t rank;            /* 0 without an adapter */
} nb_kernel_limits;

enum { NB_MAX_LINEAR_PARTS = 4 };

/* DoRA gives each row of V = W + lora_scale B A a length of its own. All are fp32 [1, O]. */
typedef struct {
    nb_tensor magnitudes;    /* those lengths, which are trained */
    nb_tensor scales;        /* magnitudes / |V| */
    nb_tensor inverse_norms; /* 1 / |V|, which counts as a constant in the backward pass */
    nb_tensor gradient;      /* of the magnitudes */
} nb_dora;

/* One module of the model: x W^T + bias + lora_scale * (dropout(x) A^T) B^T. */
typedef struct {
    nb_weight weight; /* [O, I], any format */
    nb_weight bias;   /* [1, O], or absent */
    nb_tensor a, b;   /* [r, I] and [O, r]; absent if the module is not adapted */
    /* fp32, shaped as a and b: where linear_backward stores their gradients. */
    nb_tensor a_gradient, b_gradient;
    uint32_t dropout_site; /* differs for each layer and module */
    nb_dora dora;          /* or zeroed. Only dora.h reads it */
} nb_linear_part;

/* Modules that read the same input, such as q, k and v, with their outputs side by side. Their
 * weights may differ in format. */
typedef struct {
    nb_linear_part parts[NB_MAX_LINEAR_PARTS];
    int part_count;
    float lora_scale;
    /* Columns after the last of x and of dy, within their strides, that may be overwritten. */
    int64_t spare_cols;
    /* Device memory of the sizes that nb_preparation gives. The head has neither. `decoded` is NULL
     * where memory is short, which changes no bit. */
    void *prepared, *decoded;
    /* Only for dora.h, with dropout: room for [T, I] and for [T, O]. */
    nb_tensor input_room, output_room;
} nb_linear;

/* A factor of a product, as it is stored or transposed. */
typedef struct {
    nb_tensor stored;
    bool is_transposed;
} nb_operand;

typedef struct {
    int64_t input_count, output_count; /* I, and O summed over the parts */
    int32_t rank, adapted_count;
} nb_linear_sizes;

static inline nb_linear_sizes nb_sizes_of_linear(const nb_linear *linear)
{
    nb_linear_sizes sizes = {linear->parts[0].weight.cols, 0, 0, 0};
    for (int p = 0; p < linear->part_count; p++) {
        sizes.output_count += linear->parts[p].weight.rows;
        if (linear->parts[p].a.data) {
            sizes.rank = (int32_t)linear->parts[p].a.rows;
            sizes.adapted_count++;
        }
    }
    return sizes;
}

/* What a back end works out for a linear ahead of its passes, and keeps in the linear's memory. */
typedef struct {
    size_t (*prepared_bytes)(nb_linear_sizes sizes);
    size_t (*decoded_bytes)(nb_linear_sizes sizes);
    /* Once, and a `synchronize` must follow. */
    void (*prepare_base)(nb_stream *s, const nb_linear *linear);
    /* After that, and whenever an a or a b has changed. It reads no weight. */
    void (*prepare_adapter)(nb_stream *s, const nb_linear *linear);
} nb_preparation;

/* Dropout of a LoRA's input; kernels/dropout.h defines the mask. A zeroed struct means none. */
typedef struct {
    float probability;
    nb_tensor token_keys; /* int64 [1, T] */
} nb_dropout;

/* What happens to each head of q and k between its projection and attention. */
typedef struct {
    int32_t head_count, kv_head_count, head_size;
    nb_weight q_norm, k_norm; /* [1, d]: RMSNorm of each head, before the rotation; or absent */
    float norm_eps;
    nb_tensor positions; /* int32 [1, T] */
    /* fp32 [positions, R]: R/2 cosines, then R/2 sines. R <= d is how much of a head turns. */
    nb_tensor rotations;
} nb_rope;

/* A token attends to itself and to the earlier rows of its path. Query head j reads key/value head
 * j / (H / K). */
typedef struct {
    int32_t head_count, kv_head_count, head_size;
    int32_t window; /* position p sees n if 0 <= p - n < window; 0 for no window */
    nb_forest forest;
    /* Keys before the first query, from a KV cache. Only forward, and with one limb. */
    int32_t cached_count;
    float softmax_scale; /* positive */
    /* [1, H], or absent: one more score in each head's softmax, as of a key whose value is zero. */
    nb_weight sinks;
} nb_attention;

/* On the CPU, a query's bits stay the same if a multiple of this many keys that it cannot see are
 * dropped from the front of its cache. */
enum { NB_KEY_PERIOD = 96 };

/* Where the keys and values of T texts lie in their caches. Both are int32 [1, T]. */
typedef struct {
    nb_tensor first_rows, last_rows; /* the last is the query's own */
    int32_t most_keys;               /* in any of the ranges */
} nb_key_ranges;

/* A causal convolution of each of C columns alone. It runs along the paths of the forest. */
typedef struct {
    nb_weight taps;      /* [C, W], not quantized. The last weighs a token itself */
    nb_tensor positions; /* int32 [1, T]: how many tokens of its example come before each */
    nb_forest forest;
} nb_convolution;

/* The gated delta rule. Each value head has a state S[dk, dv], which is zero at the start of a
 * root. A child starts from its parent's last. With unit(x) = x / sqrt(sum(x^2) + 1e-6), each token
 * in turn does:
 *
 *     S = exp(-exp(decay_log) softplus(a + step_bias)) S
 *     S = S + unit(k)^T sigmoid(b) (v - unit(k) S)
 *     o = unit(q) S / sqrt(dk)
 */
typedef struct {
    nb_delta_heads heads;
    nb_weight decay_logs, step_biases; /* [1, H], not quantized */
    nb_forest forest;
    /* For the forward pass over a forest of roots, or else absent: fp32 [texts H dk, dv], and
     * distinct int32 [1, limbs]. A limb's S starts from that text's, which then receives S as it is
     * after the last whole run of state_period tokens: 1, or the table's delta_state_period. */
    nb_tensor states, texts;
    int32_t state_period;
} nb_delta_rule;

/* Which experts take each token, and how much of each one's output it gets. */
typedef struct {
    nb_tensor choices; /* int32 [T, k], distinct within a row */
    nb_tensor weights; /* fp32 [T, k] */
} nb_routing;

/* A token chooses the experts of its k largest logits, largest first, and of equal ones the first.
 * Their weights are softmax(logit_scale logits), each times its expert's scale. */
typedef struct {
    nb_tensor logits;         /* fp32 [T, E]: x weight^T and a bias, which `linear` makes */
    nb_weight weight;         /* [E, D], not quantized */
    float logit_scale;        /* positive */
    bool normalizes_over_all; /* the softmax is over all E logits, and else over the chosen */
    nb_weight expert_scales;  /* [1, E], or absent */
} nb_router;

/* E gated MLPs: expert(x) = Down(glu(GateUp(x))). Each part holds every expert's, one below the
 * other: the weight is [E O, I], the bias [E, O], a [E r, I] and b [E O, r]. An expert's rows of
 * gate come before its rows of up. There is no dropout. */
typedef struct {
    nb_expert_sizes sizes;
    nb_linear_part gate_up, down;
    float lora_scale;
    nb_activation activation; /* SiLU or GELU */
    nb_clamped_glu clamp;     /* with SiLU */
    /* [T k, 2 F], in an order of the back end's own. The forward pass fills it for the backward
     * pass, which leaves it undefined. */
    nb_tensor kept_gate_up;
} nb_experts;

/* How a token is drawn from a row of logits, in transformers' order: the cap as in head_loss, the
 * temperature, top_k and top_p. Equal logits are kept or dropped together. */
typedef struct {
    float cap;
    float temperature; /* 0 takes the first largest logit */
    int32_t top_k;     /* keeps a word if fewer than this many are likelier; 0 keeps all */
    float top_p;       /* then keeps it if the likelier ones have less than this share */
} nb_sampler;

/* -- Runs of operations. Each struct serves the run's forward pass and its backward pass. -- */

/* y = linear(n), for n = rms_norm(x). Either pass leaves n undefined. */
typedef struct {
    nb_tensor y, u, n, x;
    nb_weight norm;
    float eps;
    nb_linear linear;
    nb_dropout dropout;
} nb_norm_linear;

/* y = residual + linear(m), for m = the glu of the two halves of gate_up[T, 2 F]. Either pass
 * leaves m undefined. */
typedef struct {
    nb_tensor y, u, m, gate_up, residual;
    nb_linear linear;
    nb_dropout dropout;
    nb_activation activation;
} nb_glu_linear;

/* o = attention(qk, v), for qk = rope(x). Not with a KV cache. The forward pass leaves qk
 * undefined, and the backward pass needs it made again by `rope`. */
typedef struct {
    nb_tensor o, log_sums, qk, x, v;
    nb_rope rope;
    nb_attention attention;
} nb_rope_attention;

/* For a back end that does those runs in fewer passes over memory. Call them through fusions.h,
 * which also serves the back ends that do not. */
typedef struct {
    void (*norm_linear)(nb_stream *s, const nb_norm_linear *t);
    void (*glu_linear)(nb_stream *s, const nb_glu_linear *t);
    /* To the bits of those two, one after the other. down->gate_up is gate_up->y, whose linear has
     * a part for each half, or one for both. */
    void (*mlp)(nb_stream *s, const nb_norm_linear *gate_up, const nb_glu_linear *down);
    void (*rope_attention)(nb_stream *s, const nb_rope_attention *t);

    /* dx += the gradient of x, given dy. It leaves dn, the gradient of n, undefined. */
    void (*norm_linear_backward)(nb_stream *s, nb_tensor dx, nb_tensor dn, nb_tensor dy,
                                 const nb_norm_linear *t);
    /* In place: turns gate_up into its gradient, given dy. It leaves dm, that of m, undefined. */
    void (*glu_linear_backward)(nb_stream *s, nb_tensor dm, nb_tensor dy, const nb_glu_linear *t);
    /* dx and dv = the gradients of x and v, given d_o. */
    void (*rope_attention_backward)(nb_stream *s, nb_tensor dx, nb_tensor dv, nb_tensor d_o,
                                    const nb_rope_attention *t);
} nb_fusions;

typedef struct {
    NB_DEVICE_SERVICES;

    nb_dtype activation_dtype;
    /* The most rows that head_loss should get. The row count can change a product's rounding, so
     * this is a constant and never follows from the free memory. */
    int64_t loss_chunk_rows;
    /* The most spare columns that a linear has a use for. */
    int64_t spare_cols;
    /* Worth adding to a row stride that is a multiple of 1 KiB, whose rows would all compete for
     * the same few sets of a cache. */
    int64_t skew_bytes;
    /* The delta rule keeps its bits if it is resumed after a multiple of this many tokens. It is 1
     * where the back end makes no such promise. */
    int32_t delta_state_period;
    /* In a linear that has been prepared, the base's products take the factors that kernels/fp8.h
     * defines. All else stays in activation_dtype. */
    bool multiplies_in_fp8;
    const nb_fusions *fusions;         /* or NULL */
    const nb_preparation *preparation; /* or NULL */

    /* Measures the device's best rate for the base's products, in under a second. */
    double (*measure_peak_flops)(nb_device *device);
    /* The device memory that stream_open will take for these limits. */
    size_t (*scratch_bytes)(const nb_device *device, const nb_kernel_limits *limits);
    nb_stream *(*stream_open)(nb_device *device, const nb_kernel_limits *limits, nb_error *err);

    /* -- Rows -- */

    /* t = 0, of any type. */
    void (*zero)(nb_stream *s, nb_tensor t);
    /* y = x, of one shape. x may be fp32. */
    void (*copy)(nb_stream *s, nb_tensor y, nb_tensor x);
    /* y[t] = table[tokens[t]], for table [V, D] and int32 tokens [1, T]. */
    void (*embed)(nb_stream *s, nb_tensor y, const nb_weight *table, nb_tensor tokens);
    /* y[i] = x[rows[i]], for int32 rows [1, y.rows]. */
    void (*gather_rows)(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
    /* dx[t] = the sum of dy[i] for each i in turn with rows[i] = t, or zeros. Rows never fall. */
    void (*gather_rows_backward)(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor rows);
    /* y[rows[i]] = x[i], for distinct int32 rows [1, x.rows]. Other rows of y stay as they are. */
    void (*scatter_rows)(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
    /* y[y_rows[i]] = x[x_rows[i]]: both of those at once. */
    void (*move_rows)(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor y_rows, nb_tensor x_rows);
    /* fp32 y[rows[i]] += x[i] for each i in turn, for int32 rows [1, x.rows], which may repeat. */
    void (*add_to_rows)(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
    /* In place: exchanges column cols[i] of x with column i of y, for distinct int32 cols
     * [1, y.cols]. Both are fp32, or neither is. */
    void (*swap_cols)(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor cols);
    /* In place: x[T, D] *= factor. */
    void (*scale)(nb_stream *s, nb_tensor x, float factor);
    /* In place: row t of x[T, D] *= weights[t], for fp32 weights[1, T]. */
    void (*scale_rows)(nb_stream *s, nb_tensor x, nb_tensor weights);
    /* In place: y += x, of one shape. */
    void (*add)(nb_stream *s, nb_tensor y, nb_tensor x);
    /* In place: the heads q0 g0 q1 g1 ... of x[T, 2 H d] become g0 g1 ... q0 q1 ... */
    void (*unzip_heads)(nb_stream *s, nb_tensor x, int32_t head_size);
    /* In place: undoes unzip_heads. */
    void (*zip_heads)(nb_stream *s, nb_tensor x, int32_t head_size);

    /* -- The transformer -- */

    /* y = residual + w * (x / sqrt(mean(x^2) + eps)), for each run of w->cols columns on its own: a
     * whole row, or a head. The residual may be absent, or y itself. A w that is absent but has its
     * cols stands for ones. A run whose squares overflow fp32 gives NaN. Zeros would hide a
     * diverged model behind a finite loss and no gradient. */
    void (*rms_norm)(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_weight *w,
                     float eps);
    /* dx = residual + the gradient of rms_norm's x, given dy. The residual may be absent, or dx
     * itself. */
    void (*rms_norm_backward)(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                              nb_tensor residual, const nb_weight *w, float eps);

    /* y[T, sum of O] = residual + the parts' outputs for x[T, I]. The residual may be absent, and y
     * may be fp32. u[T, part_count * r] keeps dropout(x) A^T of part p in columns p * r and on, for
     * the backward pass; it may be absent if no part is adapted. */
    void (*linear)(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
                   const nb_linear *linear, const nb_dropout *dropout);
    /* dx[T, I] = the gradient of linear's x, given dy; skipped if dx is absent. Overwrites each
     * adapted part's a_gradient and b_gradient. If none is adapted, dy may have finite columns
     * after those of the outputs, which count for nothing. */
    void (*linear_backward)(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                            const nb_linear *linear, const nb_dropout *dropout);
    /* y = a b, or with `adds` y += a b, at any sizes. y may be fp32. Only one with r columns,
     * as b or as y, may have a stride that is no multiple of 16 bytes. */
    void (*multiply)(nb_stream *s, nb_tensor y, bool adds, nb_operand a, nb_operand b);
    /* y = residual + dropout(x), with the mask of one module's site; or for `the_rest`,
     * residual + x - dropout(x). The residual may be absent, or y itself. */
    void (*drop)(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                 const nb_dropout *dropout, uint32_t site, bool the_rest);

    /* -- DoRA. dora.h puts these together. -- */

    /* Fills the part's dora.scales and dora.inverse_norms, given fp32 products[r, O] such that
     * |V[o]|^2 = |W[o]|^2 + factor * the sum over k of b[o, k] products[k, o]. A row of zeros gets
     * a scale of 1 and an inverse of 0. */
    void (*dora_scales)(nb_stream *s, const nb_linear_part *part, nb_tensor products, float factor);
    /* y = residual + the part's bias + its dora.scales * z, all [T, O]. Each but z may be absent.
     * With `has_rest`, y comes with a part of z that is not to be scaled: z is left without that,
     * and y keeps it. y and z are both fp32, or neither is. */
    void (*dora)(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor residual,
                 const nb_linear_part *part, bool has_rest);
    /* dz = scales * dy and d_rest = (1 - scales) * dy: the gradients of the z and of the y that
     * `dora` was given. d_rest may be absent, or dy itself. Adds to dora->gradient, given the z
     * that `dora` left, which may be fp32, or else dz itself. */
    void (*dora_backward)(nb_stream *s, nb_tensor dz, nb_tensor d_rest, nb_tensor dy, nb_tensor z,
                          const nb_dora *dora);

    /* y[T, (H + K) d] = x, the heads of q and then k, each normed if it has a norm and then
     * rotated: the pair (a, b) at i and i + R/2 becomes (a cos - b sin, b cos + a sin), and the
     * values from R on stay as they are. K may be 0. */
    void (*rope)(nb_stream *s, nb_tensor y, nb_tensor x, const nb_rope *rope);
    /* In place: turns the gradient of rope's y into that of its x. */
    void (*rope_backward)(nb_stream *s, nb_tensor gradient, nb_tensor x, const nb_rope *rope);

    /* o[T, H d] = softmax(softmax_scale q k^T) v, for q[T, H d] and k, v[cached_count + T, K d].
     * fp32 log_sums[T, H] keeps each softmax's log-sum-exp, in a base of the back end's choice. */
    void (*attention)(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                      nb_tensor v, const nb_attention *attention);
    /* The same o, where each row of q is the newest token of a text of its own, and sees its range
     * of the rows of k and v. It reads neither the forest nor cached_count. */
    void (*attend_to_caches)(nb_stream *s, nb_tensor o, nb_tensor q, nb_tensor k, nb_tensor v,
                             const nb_key_ranges *ranges, const nb_attention *attention);
    /* dq, dk, dv = the gradients of attention's q, k and v, given d_o. */
    void (*attention_backward)(nb_stream *s, nb_tensor dq, nb_tensor dk, nb_tensor dv,
                               nb_tensor d_o, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                               nb_tensor k, nb_tensor v, const nb_attention *attention);

    /* y[t] = silu(sum over j <= positions[t] of taps[:, W - 1 - j] * x[t - j]), for y[T, C]. */
    void (*convolve)(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution);
    /* dx = the gradient of convolve's x[T, C], given dy. It leaves dy undefined. */
    void (*convolve_backward)(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                              const nb_convolution *convolution);

    /* o[T, H dv], for qkv[T, 2 K dk + H dv] and gates[T, 2 H], which holds b and then a. */
    void (*delta_rule)(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                       const nb_delta_rule *rule);
    /* dqkv, d_gates = the gradients of delta_rule's qkv and gates, given d_o. It makes the states
     * again, in the stream's scratch memory. */
    void (*delta_rule_backward)(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                                nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule);

    /* y = activation(gate) * up, all of one shape. */
    void (*glu)(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation activation);
    /* d_gate, d_up = the gradients of glu's gate and up, given dy. In place if wanted: d_gate may
     * be gate, and d_up may be up or dy. */
    void (*glu_backward)(nb_stream *s, nb_tensor d_gate, nb_tensor d_up, nb_tensor dy,
                         nb_tensor gate, nb_tensor up, nb_activation activation);

    /* Fills the routing. A token with a logit that is NaN or +inf still gets k distinct choices,
     * with weights that are NaN. */
    void (*route)(nb_stream *s, const nb_routing *routing, const nb_router *router);
    /* dx[T, D] = residual + the gradient of the x that the logits were made from, given fp32
     * d_weights[T, k]. The residual is absent, or dx itself. */
    void (*route_backward)(nb_stream *s, nb_tensor dx, nb_tensor residual, nb_tensor d_weights,
                           const nb_routing *routing, const nb_router *router);
    /* y[t] = residual[t] + the sum over j of weights[t, j] expert(choices[t, j])(x[t]), for x[T,
     * D]. The residual may be absent. Without y, it only fills kept_gate_up. A token's bits do not
     * depend on the other tokens, and an expert that has none is never read. */
    void (*experts)(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                    const nb_routing *routing, const nb_experts *experts);
    /* dx, fp32 d_weights = the gradients of that x and of the routing's weights, given dy.
     * Overwrites each adapted part's a_gradient and b_gradient, an idle expert's with zeros. */
    void (*experts_backward)(nb_stream *s, nb_tensor dx, nb_tensor d_weights, nb_tensor dy,
                             nb_tensor x, const nb_routing *routing, const nb_experts *experts);
    /* In place: y[t] += sigmoid(x[t] w^T) z[t], all [T, D], for w[1, D] that is not quantized. */
    void (*add_gated)(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor x, const nb_weight *w);
    /* dz = the gradient of add_gated's z, and dx += that of its x, given dy. */
    void (*add_gated_backward)(nb_stream *s, nb_tensor dz, nb_tensor dx, nb_tensor dy, nb_tensor z,
                               nb_tensor x, const nb_weight *w);

    /* fp32 losses[1, n] = the cross-entropy of the logits x[n, D] head[V, D]^T against int32
     * labels[1, n]. With a cap above 0, each logit is first made cap * tanh(logit / cap).
     * dx[n, D] = scale * the gradient of the losses' sum; skipped if dx is absent. The logits live
     * in the stream's scratch memory. A logit of NaN, or without a cap of +inf, gives a loss that
     * is not finite. */
    void (*head_loss)(nb_stream *s, nb_tensor losses, nb_tensor dx, nb_tensor x,
                      const nb_weight *head, nb_tensor labels, float scale, float cap);
    /* The same losses from fp32 logits[n, V], which it leaves undefined. Unless it is absent,
     * d_logits[n, V] = the gradient of the losses' sum, with row i times scale * weights[i]. The
     * fp32 weights[1, n] may be absent. Both matrices have further columns, up to a multiple of 8,
     * and in d_logits those become zero. */
    void (*cross_entropy)(nb_stream *s, nb_tensor losses, nb_tensor d_logits, nb_tensor logits,
                          int64_t vocab_size, nb_tensor labels, nb_tensor weights, float scale,
                          float cap);
    /* int32 tokens[1, n] = a draw from each row of logits that are laid out likewise: the first
     * word at which the kept words' running share exceeds that row's of the fp32 uniforms[1, n],
     * which are in [0, 1). Logits that are not finite still give a word. */
    void (*sample)(nb_stream *s, nb_tensor tokens, nb_tensor logits, int64_t vocab_size,
                   nb_tensor uniforms, const nb_sampler *sampler);

    /* int64 sum[1, N] += round(fp32 gradient[1, N] * NB_GRADIENT_SCALE), ties to even. A value for
     * which |value| < limit is false adds nothing and sets int32 fault[1, 1] to 1. */
    void (*accumulate)(nb_stream *s, nb_tensor sum, nb_tensor fault, nb_tensor gradient,
                       float limit);
} nb_kernels;
