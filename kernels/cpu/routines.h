/* The single-threaded inner loops, which simd/ compiles once for each instruction set. The rest of
 * this folder cuts operations into tasks and knows nothing of vectors.
 *
 * Products take their operands as words of 32 bits. A word is one float, or in bf16 two values that
 * are neighbours along the depth, the first in the low half. Sums and all else are floats.
 *
 * Strides count floats or words. An output is written exactly, never rounded up to whole vectors.
 */
#pragma once

#include <stdbool.h>

#include "kernels/gate.h"
#include "kernels/kernels.h"
#include "tensor/tensor.h"
#include "tensor/weight.h"

enum {
    NB_MAX_LANES = 16, /* floats in the widest vector */
    NB_MAX_TILE_ROWS = 32,
    NB_MAX_BLOCK_COLS = 256,
    NB_MAX_TERMS = 8,
    NB_MAX_BLOCK_WORDS = 1024, /* of the depth, over all terms */
    NB_QUERY_COLUMNS = 64,     /* queries that attention handles at once */
    NB_CHUNK_TOKENS = 32,      /* tokens that the delta rule handles at once */
};

/* The delta rule takes a decay or a beta below e to this power, about 2^-32, as zero. It would
 * vanish in any sum, and products of several would be subnormal and slow. */
#define NB_LEAST_LOG_WEIGHT (-22.0F)

/* How a product is cut up for the registers and caches. Only slice_words and step_depth bear on its
 * bits. */
typedef struct {
    int64_t tile_rows, panel_cols; /* the micro-kernel's registers */
    /* Multiples of NB_NF4_BLOCK_VALUES. A packed slice of this size stays in the second-level
     * cache. */
    int64_t slice_words, block_cols;
    /* The values of the depth that one instruction multiplies, and may round as a group. */
    int64_t step_depth;
} nb_blocking;

/* A product's left operand, read where it is: word w of row i is at i * row_bytes + w * word_bytes.
 * One of the two is the size of a word. If the depth ends in half a word, a row ends there too,
 * while a column has zero in the other half. */
typedef struct {
    const char *data;
    int64_t row_bytes, word_bytes;
} nb_left;

/* One module's dropout of a [tokens, features] matrix. Without token_keys, nothing is dropped. */
typedef struct {
    const int64_t *token_keys;
    uint32_t site, threshold;
    float kept_scale;
} nb_mask;

/* A product's right operand, which is packed before use: a frozen weight, or else values under a
 * mask. */
typedef struct {
    const nb_weight *weight;
    int64_t first_row; /* of the weight */
    nb_tensor values;
    nb_mask mask;
    bool transposed; /* stored as [cols, depth] */
} nb_right;

/* a[rows, depth] b[depth, cols] */
typedef struct {
    int64_t depth;
    nb_left a;
    /* Word w of column j is at j / panel_cols * panel_stride + w * b_stride + j % panel_cols. It is
     * read in whole vectors. */
    const float *b;
    int64_t b_stride, panel_stride;
} nb_factors;

/* c[rows, cols] = addend + bias + the terms' products, summed in fp32 in an order that is the same
 * for every row and column. c and the addend are each fp32 or of the routines' dtype. */
typedef struct {
    nb_tensor c;
    nb_tensor addend;  /* absent, c or another matrix */
    const float *bias; /* [cols], or NULL. It is read in whole vectors. */
    const nb_factors *terms;
    int term_count;
    bool is_small; /* all of it is in the cache and should stay there, as attention's tiles are */
} nb_block;

/* Attention scores [key_count, NB_QUERY_COLUMNS]: a key to a row, and a query to a column. */
typedef struct {
    float *values;
    int64_t key_count, column_count;
    int32_t first_key;
    float scale; /* positive; the softmax is of scale * values */
    /* [NB_QUERY_COLUMNS]: column c sees the keys from oldest[c] to newest[c]. */
    const int32_t *oldest, *newest;
    bool all_seen;
} nb_scores;

/* The sum over j of weights[j] * rows[j], column by column. Weights are read in pairs of whole
 * vectors. */
typedef struct {
    const float *weights[NB_MAX_CONVOLUTION_TAPS];
    const void *rows[NB_MAX_CONVOLUTION_TAPS];
} nb_taps;

/* How the n tokens of a chunk of the delta rule weigh each other and the state, in one value head.
 * What has 2 n rows has one for each key, and then one for each query. A row's unit is what makes
 * its key or query a unit vector, and for a query also 1 / sqrt(dk). */
typedef struct {
    float betas[NB_CHUNK_TOKENS], log_decays[NB_CHUNK_TOKENS];
    /* The unit times the decay from before the chunk to the token. A key's is negated. */
    float reads[2 * NB_CHUNK_TOKENS];
    /* The key's unit times the decay from the token to the chunk's end. */
    float writes[NB_CHUNK_TOKENS];
    /* Both units times the decay from key j to the row's token. A key sees the keys before it and a
     * query its own too, and the rest is zero. */
    float factors[2 * NB_CHUNK_TOKENS][NB_CHUNK_TOKENS];
    float scores[2 * NB_CHUNK_TOKENS][NB_CHUNK_TOKENS]; /* those times the dot products */
    float inverse[NB_CHUNK_TOKENS][NB_CHUNK_TOKENS];    /* of diag(1 / betas) + the keys' scores */
    float decay;                                        /* over the whole chunk */
} nb_chunk_weights;

/* function(gate) (up + up_offset), once gate and the magnitude of up are cut to the limit, which
 * may be infinite. The function carries x. */
typedef struct {
    nb_gate function;
    float limit, up_offset;
} nb_expert_glu;

typedef struct {
    nb_dtype dtype; /* of activations, and of the operands of products */
    nb_blocking blocking;
    /* Runs the micro-kernel's multiplications for about a millisecond, and returns the FLOPs done.
     */
    double (*burn)(void);

    /* -- Products -- */

    void (*multiply)(const nb_block *block);
    /* Writes right[first_k + depth, first_col + cols] as panels [words, panel_cols], one after
     * another, with the last one's columns padded to a whole vector by zeros. first_k is a multiple
     * of NB_NF4_BLOCK_VALUES. So is first_col, or in a transposed operand of panel_cols. */
    void (*pack)(float *panels, const nb_right *right, int64_t first_k, int64_t depth,
                 int64_t first_col, int64_t cols);
    /* Only in bf16: words[*, t.cols] = t, whose rows are the depth. A last half word is filled with
     * zero. In place if t is fp32 and has that stride. */
    void (*pair_rows)(float *words, int64_t stride, nb_tensor t);
    /* out[cols, rows] = in[rows, cols]^T */
    void (*transpose)(float *out, int64_t out_stride, const float *in, int64_t in_stride,
                      int64_t rows, int64_t cols);
    /* nb_weight_decode, to the bit. */
    void (*decode)(float *out, const nb_weight *w, int64_t first, int64_t count);
    /* y[count] += x[count] under the mask of one token, from first_feature on. */
    void (*add_masked)(float *y, const float *x, int64_t count, const nb_mask *mask, int64_t token,
                       int64_t first_feature);

    /* -- Rows of `count` values. An output may be one of the inputs. -- */

    /* As nb_prefetch, but takes the lines from other cores, which the baseline cannot. */
    void (*prefetch_output)(nb_tensor t);
    void (*widen)(float *y, const uint16_t *x, int64_t count);
    /* To the nearest bf16, ties to even. NaN stays NaN. */
    void (*narrow)(uint16_t *y, const float *x, int64_t count);
    /* y = scale * x */
    void (*scale)(float *y, const float *x, float scale, int64_t count);
    float (*dot)(const float *a, const float *b, int64_t count);
    /* y = a + b */
    void (*add)(float *y, const float *a, const float *b, int64_t count);
    /* y = addend + the RMSNorm of x. The addend may be NULL. */
    void (*norm)(float *y, const float *addend, const float *x, const float *w, float eps,
                 int64_t count);
    /* dx = addend + the gradient of norm's x. The addend may be NULL. */
    void (*norm_backward)(float *dx, const float *addend, const float *dy, const float *x,
                          const float *w, float eps, int64_t count);
    /* Turns by a row of nb_rope's rotations, of that count: forward if direction is 1, back if -1.
     */
    void (*rotate)(float *y, const float *x, const float *rotation, float direction, int64_t count);
    /* These two take rows of `dtype` where they lie, so that memory arrives while they compute. */
    void (*glu)(void *y, const void *gate, const void *up, nb_gate function, int64_t count,
                nb_dtype dtype);
    void (*glu_backward)(void *d_gate, void *d_up, const void *dy, const void *gate, const void *up,
                         nb_gate function, int64_t count, nb_dtype dtype);
    /* The table's accumulate. Returns whether every value was within the limit. */
    bool (*accumulate)(int64_t *sum, const float *gradient, float limit, int64_t count);

    /* -- Softmax -- */

    /* The largest of x and `floor`. A NaN may be passed over. */
    float (*max)(const float *x, float floor, int64_t count);
    /* x = exp(x - shift). Returns their sum. */
    float (*exponentiate)(float *x, float shift, int64_t count);
    /* x = cap * tanh(x / cap). NaN stays NaN. */
    void (*soft_cap)(float *x, float cap, int64_t count);
    /* As `exponentiate`, for results of soft_cap. Once in the sum, each power is multiplied by the
     * cap's slope. */
    float (*exponentiate_capped)(float *x, float shift, float cap, int64_t count);
    /* One step of the online softmax: raises each column's maximum, turns the scores into
     * exp(score - maximum), and brings sums and outputs[head_size, columns] to the new maximum. */
    void (*softmax_step)(const nb_scores *scores, float *maxima, float *sums, float *outputs,
                         int64_t head_size);
    /* Turns scores into probabilities p, and their gradient dp into scale * p * (dp - mean_dp). */
    void (*softmax_backward)(const nb_scores *scores, float *dp, const float *log_sums,
                             const float *mean_dp);

    /* -- The convolution, for `count` columns of one token -- */

    /* y = silu(the taps' sum), for y and rows of `dtype`. */
    void (*convolve)(void *y, const nb_taps *taps, int64_t count, nb_dtype dtype);
    /* d_sum = the gradient of that sum, given dy of `dtype`. */
    void (*convolve_backward)(float *d_sum, const void *dy, const nb_taps *taps, int64_t count,
                              nb_dtype dtype);
    /* y = the taps' sum, for y of `dtype` and rows of floats. */
    void (*sum_taps)(void *y, const nb_taps *taps, int64_t count, nb_dtype dtype);

    /* -- The delta rule. NB_MAX_LANES divides n, and a [2 n, n] has the stride of `scores`. -- */

    /* y = addend + scale * x, or zero where that is below 2^-63. The addend may be NULL. */
    void (*add_scaled)(float *y, const float *addend, const float *x, float scale, int64_t count);
    /* Fills in writes, factors, scores and inverse, given the betas and log_decays, the units[2 n],
     * and dots[2 n, n] of each key and query with each key. */
    void (*weigh_chunk)(nb_chunk_weights *w, const float *dots, const float *units, int64_t n);
    /* Adds to the gradients of its dots and log_decays, given those of the logarithms of writes,
     * and d_scores[2 n, n], in which the keys' rows are negated. */
    void (*weigh_chunk_backward)(float *d_dots, float *d_log_decays, const float *d_scores,
                                 const float *d_log_writes, const nb_chunk_weights *w, int64_t n);

    /* -- The experts, for a row that holds `count` values of gate and then as many of up -- */

    /* m = their glu. Both rows are of `dtype`. */
    void (*expert_glu)(void *m, const void *gate_up, nb_expert_glu form, int64_t count,
                       nb_dtype dtype);
    /* In place: turns gate_up into its gradient for weight * dm, and the floats dm into weight * m,
     * of `dtype`. Returns the dot product of dm and m. */
    float (*expert_glu_backward)(void *gate_up, void *dm, float weight, nb_expert_glu form,
                                 int64_t count, nb_dtype dtype);
} nb_routines;

/* Each is defined only where the processor family has it. The first four are indexed by dtype, and
 * multiply in bf16 with their ordinary instructions. */
extern const nb_routines nb_portable_routines[2], nb_neon_routines[2], nb_avx2_routines[2],
    nb_avx512_routines[2];
/* With the instructions of nb_cpu_has_bf16_dot, and of nb_cpu_has_amx. */
extern const nb_routines nb_bf16_dot_routines, nb_amx_routines;

/* The values in a word. */
static inline int64_t nb_word_depth(const nb_routines *routines)
{
    return routines->dtype == NB_BF16 ? 2 : 1;
}
