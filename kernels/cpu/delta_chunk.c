/* Let S be the state before a chunk, and K, Q and V have a row for each of its n tokens. Row i of U
 * is what token i writes, beta (v - unit(k) S), at the time that it does. Unrolling the rule gives
 *
 *     M = V + reads_k * (K S)        what S alone misses of each v
 *     U = inverse M                  for inverse = (diag(1 / beta) + scores_k)^-1
 *     O = reads_q * (Q S) + scores_q U
 *     S = decay S + K^T (writes * U)
 *
 * where * scales each row, and nb_chunk_weights defines the rest. Those weights take in what makes
 * q and k unit vectors, so K and Q enter the products as they are, with no second rounding in bf16.
 * K is stacked on Q, so that one product can serve both.
 *
 * No weight is a quotient of decays, so none can overflow. */
#include "kernels/cpu/delta_chunk.h"

#include "kernels/cpu/operands.h"

enum { CHUNK = NB_CHUNK_TOKENS };

/* -- Memory -- */

/* What a chunk's value heads share. */
typedef struct {
    int64_t n;    /* the tokens, padded to whole vectors by some that neither write nor decay */
    nb_tensor kq; /* [2 n, dk] */
    float *units; /* [2 n]: what makes each row a unit vector, and for Q also 1 / sqrt(dk) */
} key_part;

/* What each has for itself. All but the weights are for the gradients. */
typedef struct {
    nb_chunk_weights *weights;
    nb_tensor u;                  /* [n, dv] */
    nb_tensor dm_do;              /* [2 n, dv]: dM, which is also dV, above dO */
    nb_tensor state_t, d_state_t; /* [dv, dk]: S before the chunk and dS after it, transposed */
} value_part;

/* A thread's scratch: matrices with room for any of the chunk's. */
enum { LEFT_WORDS, RIGHT_WORDS, FIRST_SPARE, SPARE_COUNT = 3 };

typedef struct {
    const nb_routines *routines;
    float *scratch;
    int64_t matrix_floats;
} workspace;

static int64_t group_size(nb_delta_heads heads)
{
    return heads.value_head_count / heads.key_head_count;
}

static int64_t key_part_floats(nb_delta_heads heads)
{
    return (nb_scratch_stride(heads.key_size) + 1) * 2 * CHUNK;
}

static const int64_t weights_floats =
    NB_ROUND_UP(sizeof(nb_chunk_weights) / sizeof(float), NB_MAX_LANES);

static int64_t value_part_floats(nb_delta_heads heads)
{
    return weights_floats + nb_scratch_stride(heads.value_size) * 3 * CHUNK +
           nb_scratch_stride(heads.key_size) * 2 * heads.value_size;
}

int64_t nb_chunk_floats(nb_delta_heads heads)
{
    return key_part_floats(heads) + group_size(heads) * value_part_floats(heads);
}

int64_t nb_chunk_scratch_floats(nb_delta_heads heads)
{
    int64_t side = NB_MAX(NB_MAX(heads.key_size, heads.value_size), 2 * CHUNK);
    return (FIRST_SPARE + SPARE_COUNT) * side * nb_scratch_stride(side);
}

static nb_tensor take_matrix(float **memory, int64_t rows, int64_t cols)
{
    nb_tensor t = {*memory, NB_F32, rows, cols, nb_scratch_stride(cols)};
    *memory += rows * t.stride;
    return t;
}

static key_part key_part_of(const nb_chunk *chunk)
{
    float *memory = chunk->memory;
    key_part keys = {.n = NB_ROUND_UP(chunk->earlier_count + chunk->token_count, NB_MAX_LANES)};
    keys.kq = take_matrix(&memory, 2 * keys.n, chunk->call->rule->heads.key_size);
    keys.units = memory;
    return keys;
}

static value_part value_part_of(const nb_chunk *chunk, int64_t head)
{
    nb_delta_heads heads = chunk->call->rule->heads;
    int64_t n = key_part_of(chunk).n;
    float *memory = chunk->memory + key_part_floats(heads) +
                    head % group_size(heads) * value_part_floats(heads);
    value_part values = {.weights = (nb_chunk_weights *)memory};
    memory += weights_floats;
    values.u = take_matrix(&memory, n, heads.value_size);
    values.dm_do = take_matrix(&memory, 2 * n, heads.value_size);
    values.state_t = take_matrix(&memory, heads.value_size, heads.key_size);
    values.d_state_t = take_matrix(&memory, heads.value_size, heads.key_size);
    return values;
}

static workspace workspace_of(const nb_chunk *chunk, float *scratch)
{
    int64_t floats = nb_chunk_scratch_floats(chunk->call->rule->heads);
    return (workspace){chunk->call->routines, scratch, floats / (FIRST_SPARE + SPARE_COUNT)};
}

static nb_tensor scratch_matrix(const workspace *w, int64_t index, int64_t rows, int64_t cols)
{
    float *memory = w->scratch + index * w->matrix_floats;
    return take_matrix(&memory, rows, cols);
}

static nb_tensor spare(const workspace *w, int64_t index, int64_t rows, int64_t cols)
{
    return scratch_matrix(w, FIRST_SPARE + index, rows, cols);
}

/* For a matrix with a column for each token. */
static nb_tensor by_token(float *values, int64_t rows, int64_t n)
{
    return (nb_tensor){values, NB_F32, rows, n, CHUNK};
}

/* -- The chunk's places in the call's tensors -- */

/* Of token i, counting the earlier ones. */
static int64_t row_of(const nb_chunk *chunk, int64_t i)
{
    const nb_limb limb = chunk->limb;
    int64_t position = limb.first_position + chunk->first_row - limb.first_row;
    return nb_row_at(&chunk->call->rule->forest, limb,
                     (int32_t)(position - chunk->earlier_count + i));
}

/* Without the earlier tokens. */
static nb_tensor chunk_in(const nb_chunk *chunk, nb_tensor t, int64_t first_col, int64_t cols)
{
    return nb_tensor_cols(nb_tensor_rows(t, chunk->first_row, chunk->token_count), first_col, cols);
}

/* Of qkv or its gradient. */
static nb_tensor q_in(const nb_chunk *chunk, nb_tensor t)
{
    int64_t dk = chunk->call->rule->heads.key_size;
    return chunk_in(chunk, t, chunk->key_head * dk, dk);
}

static nb_tensor k_in(const nb_chunk *chunk, nb_tensor t)
{
    int64_t width = nb_delta_key_width(chunk->call->rule->heads);
    return q_in(chunk, nb_tensor_cols(t, width, width));
}

/* Of o or its gradient. */
static nb_tensor o_in(const nb_chunk *chunk, nb_tensor t, nb_state_slab slab)
{
    int64_t dv = chunk->call->rule->heads.value_size;
    return chunk_in(chunk, t, slab.head * dv + slab.first_col, slab.values.cols);
}

static nb_tensor v_in(const nb_chunk *chunk, nb_tensor t, nb_state_slab slab)
{
    int64_t width = nb_delta_value_width(chunk->call->rule->heads);
    return o_in(chunk, nb_tensor_cols(t, t.cols - width, width), slab);
}

/* One value of the gates or their gradient. */
static nb_tensor gate_in(nb_tensor t, int64_t row, int64_t col)
{
    return nb_tensor_cols(nb_tensor_rows(t, row, 1), col, 1);
}

/* -- Matrices in fp32 -- */

static void clear(nb_tensor t)
{
    for (int64_t i = 0; i < t.rows; i++)
        memset(nb_row(t, i), 0, (size_t)t.cols * sizeof(float));
}

/* y = the earlier tokens' rows, then t, which chunk_in gave, and zeros in any further rows. */
static void load_padded(const workspace *w, nb_tensor y, const nb_chunk *chunk, nb_tensor t)
{
    const int64_t count = chunk->earlier_count + t.rows;
    for (int64_t i = 0; i < count; i++)
        nb_load_row(w->routines, nb_row(y, i), t, row_of(chunk, i) - chunk->first_row);
    clear(nb_tensor_rows(y, count, y.rows - count));
}

/* t = the first rows of x. */
static void store_rows(const workspace *w, nb_tensor t, nb_tensor x)
{
    for (int64_t i = 0; i < t.rows; i++)
        nb_store_row(w->routines, t, i, nb_row(x, i));
}

static void transpose(const workspace *w, nb_tensor y, nb_tensor x)
{
    w->routines->transpose(y.data, y.stride, x.data, x.stride, x.rows, x.cols);
}

typedef enum { OVERWRITE, ADD } write_mode;

/* y = scales * x, or y += it. y may be x. */
static void scale_rows(const workspace *w, nb_tensor y, write_mode mode, const float *scales,
                       nb_tensor x)
{
    for (int64_t i = 0; i < y.rows; i++)
        w->routines->add_scaled(nb_row(y, i), mode == ADD ? nb_row(y, i) : NULL, nb_row(x, i),
                                scales[i], y.cols);
}

/* The left operand t, or t^T. Each holds until the next is made. */
static nb_left left(const workspace *w, nb_tensor t)
{
    if (w->routines->dtype == NB_F32)
        return nb_left_of(t);
    nb_tensor narrowed = scratch_matrix(w, LEFT_WORDS, t.rows, t.cols);
    narrowed.dtype = w->routines->dtype;
    store_rows(w, narrowed, t);
    return nb_left_of(narrowed);
}

static nb_left left_transposed(const workspace *w, nb_tensor t)
{
    nb_tensor room = scratch_matrix(w, LEFT_WORDS, t.rows, t.cols);
    return nb_left_transposed(nb_words_of(w->routines, room, t));
}

/* c = a b, or c += it. */
static void multiply(const workspace *w, nb_tensor c, write_mode mode, nb_left a, nb_tensor b)
{
    nb_tensor words = nb_words_of(w->routines, scratch_matrix(w, RIGHT_WORDS, b.rows, b.cols), b);
    nb_factors term = {b.rows, a, words.data, words.stride, w->routines->blocking.panel_cols};
    w->routines->multiply(&(nb_block){.c = c,
                                      .addend = mode == ADD ? c : (nb_tensor){0},
                                      .terms = &term,
                                      .term_count = 1,
                                      .is_small = true});
}

/* state = decay state + keys^T rows. A state that `is_zero` is not read. */
static void update_state(const workspace *w, nb_tensor state, bool is_zero, float decay,
                         nb_tensor keys, nb_tensor rows)
{
    bool is_forgotten = is_zero || decay == 0;
    for (int64_t i = 0; !is_forgotten && i < state.rows; i++)
        w->routines->add_scaled(nb_row(state, i), NULL, nb_row(state, i), decay, state.cols);
    multiply(w, state, is_forgotten ? OVERWRITE : ADD, left_transposed(w, keys), rows);
}

/* -- Gates and weights -- */

static float weight_from_log(float x)
{
    return x < NB_LEAST_LOG_WEIGHT ? 0 : expf(x);
}

static float unit_scale(const nb_routines *routines, const float *x, int64_t count)
{
    float squares = routines->dot(x, x, count);
    return isinf(squares) ? NAN : 1 / sqrtf(squares + 1e-6F);
}

/* A value head's constants. */
typedef struct {
    int64_t b_col, a_col;
    float rate, step_bias;
} gating;

static gating gating_of(const nb_delta_call *call, int64_t head)
{
    gating g = {.b_col = head, .a_col = call->rule->heads.value_head_count + head};
    call->routines->decode(&g.rate, &call->rule->decay_logs, head, 1);
    call->routines->decode(&g.step_bias, &call->rule->step_biases, head, 1);
    g.rate = expf(g.rate);
    return g;
}

static float gate_at(const nb_delta_call *call, int64_t row, int64_t col)
{
    const void *gate = nb_tensor_at(call->gates, row, col);
    return call->gates.dtype == NB_BF16 ? nb_bf16_to_float(*(const uint16_t *)gate)
                                        : *(const float *)gate;
}

/* (1 - beta) / beta, which is minus the slope of 1 / beta by b. Infinite if beta is negligible. */
static float odds_against_at(const nb_delta_call *call, gating g, int64_t row)
{
    float b = gate_at(call, row, g.b_col);
    return b < NB_LEAST_LOG_WEIGHT ? INFINITY : weight_from_log(-b);
}

static float log_decay_at(const nb_delta_call *call, gating g, int64_t row)
{
    float a = gate_at(call, row, g.a_col) + g.step_bias;
    return -g.rate * (NB_MAX(a, 0) + log1pf(expf(-fabsf(a))));
}

void nb_chunk_prepare(const nb_chunk *chunk, float *scratch)
{
    const nb_delta_call *call = chunk->call;
    const workspace w = workspace_of(chunk, scratch);
    const key_part keys = key_part_of(chunk);
    const int64_t n = keys.n, dk = keys.kq.cols, group = group_size(call->rule->heads);
    nb_tensor k = nb_tensor_rows(keys.kq, 0, n), k_t = spare(&w, 0, dk, n);
    nb_prefetch(k_in(chunk, call->qkv));
    nb_prefetch(q_in(chunk, call->qkv));
    load_padded(&w, k, chunk, k_in(chunk, call->qkv));
    load_padded(&w, nb_tensor_rows(keys.kq, n, n), chunk, q_in(chunk, call->qkv));
    for (int64_t i = 0; i < 2 * n; i++)
        keys.units[i] =
            unit_scale(w.routines, nb_row(keys.kq, i), dk) / (i < n ? 1 : sqrtf((float)dk));
    nb_tensor dots = by_token(spare(&w, 1, 2 * n, CHUNK).data, 2 * n, n);
    transpose(&w, k_t, k);
    multiply(&w, dots, OVERWRITE, left(&w, keys.kq), k_t);

    for (int64_t head = chunk->key_head * group; head < (chunk->key_head + 1) * group; head++) {
        nb_chunk_weights *weights = value_part_of(chunk, head).weights;
        gating g = gating_of(call, head);
        double log_decay = 0;
        for (int64_t i = 0; i < n; i++) {
            bool is_padding = i >= chunk->earlier_count + chunk->token_count;
            int64_t row = row_of(chunk, i);
            weights->betas[i] = is_padding ? 0 : 1 / (1 + odds_against_at(call, g, row));
            weights->log_decays[i] = is_padding ? 0 : log_decay_at(call, g, row);
            log_decay += weights->log_decays[i];
            weights->decay = weight_from_log((float)log_decay);
            weights->reads[i] = -weights->decay * keys.units[i];
            weights->reads[n + i] = weights->decay * keys.units[n + i];
        }
        w.routines->weigh_chunk(weights, dots.data, keys.units, n);
    }
}

/* -- Through the chunk, either way -- */

void nb_chunk_forward(const nb_chunk *chunk, nb_state_slab state, bool keeps, float *scratch)
{
    const nb_delta_call *call = chunk->call;
    const workspace w = workspace_of(chunk, scratch);
    const key_part keys = key_part_of(chunk);
    const value_part values = value_part_of(chunk, state.head);
    nb_chunk_weights *weights = values.weights;
    const int64_t n = keys.n, cols = state.values.cols;
    const int64_t earlier = chunk->earlier_count, own = chunk->token_count;
    nb_tensor m = spare(&w, 0, n, cols), read = spare(&w, 1, n + own, cols);
    nb_tensor u = keeps ? nb_tensor_cols(values.u, state.first_col, cols) : spare(&w, 2, n, cols);
    nb_tensor k_read = nb_tensor_rows(read, 0, n), o = nb_tensor_rows(read, n, own);

    nb_prefetch(v_in(chunk, call->qkv, state));
    if (chunk->is_first)
        clear(read);
    else
        multiply(&w, k_read, OVERWRITE, left(&w, nb_tensor_rows(keys.kq, 0, n)), state.values);
    load_padded(&w, m, chunk, v_in(chunk, call->qkv, state));
    scale_rows(&w, m, ADD, weights->reads, k_read);
    multiply(&w, u, OVERWRITE, left(&w, by_token(weights->inverse[0], n, n)), m);

    if (call->o.data) {
        const int64_t first = n + earlier; /* of the queries that get an output */
        w.routines->prefetch_output(o_in(chunk, call->o, state));
        if (!chunk->is_first)
            multiply(&w, o, OVERWRITE, left(&w, nb_tensor_rows(keys.kq, first, own)), state.values);
        scale_rows(&w, o, OVERWRITE, weights->reads + first, o);
        multiply(&w, o, ADD, left(&w, by_token(weights->scores[first], own, n)), u);
        store_rows(&w, o_in(chunk, call->o, state), o);
    }
    if (keeps && !chunk->is_first)
        transpose(&w, nb_tensor_rows(values.state_t, state.first_col, cols), state.values);
    if (!chunk->is_last) {
        scale_rows(&w, m, OVERWRITE, weights->writes, u);
        update_state(&w, state.values, chunk->is_first, weights->decay,
                     nb_tensor_rows(keys.kq, 0, n), m);
    }
}

/*     dU = writes * (K dS) + scores_q^T dO
 *     dM = inverse^T dU
 *     dS = decay dS + K^T (reads_k * dM) + Q^T (reads_q * dO) */
void nb_chunk_backward(const nb_chunk *chunk, nb_state_slab d_state, float *scratch)
{
    const nb_delta_call *call = chunk->call;
    const workspace w = workspace_of(chunk, scratch);
    const key_part keys = key_part_of(chunk);
    const value_part values = value_part_of(chunk, d_state.head);
    nb_chunk_weights *weights = values.weights;
    const int64_t n = keys.n, cols = d_state.values.cols;
    nb_tensor dm_do = nb_tensor_cols(values.dm_do, d_state.first_col, cols);
    nb_tensor dm = nb_tensor_rows(dm_do, 0, n), d_o = nb_tensor_rows(dm_do, n, n);
    nb_tensor du = spare(&w, 0, n, cols), d_read = spare(&w, 1, 2 * n, cols);

    nb_prefetch(o_in(chunk, call->d_o, d_state));
    if (!chunk->is_last) {
        multiply(&w, du, OVERWRITE, left(&w, nb_tensor_rows(keys.kq, 0, n)), d_state.values);
        scale_rows(&w, du, OVERWRITE, weights->writes, du);
        transpose(&w, nb_tensor_rows(values.d_state_t, d_state.first_col, cols), d_state.values);
    }
    load_padded(&w, d_o, chunk, o_in(chunk, call->d_o, d_state));
    w.routines->prefetch_output(v_in(chunk, call->dqkv, d_state));
    multiply(&w, du, chunk->is_last ? OVERWRITE : ADD,
             left_transposed(&w, by_token(weights->scores[n], n, n)), d_o);
    multiply(&w, dm, OVERWRITE, left_transposed(&w, by_token(weights->inverse[0], n, n)), du);
    store_rows(&w, v_in(chunk, call->dqkv, d_state), dm);
    if (!chunk->is_first) {
        scale_rows(&w, d_read, OVERWRITE, weights->reads, dm_do);
        update_state(&w, d_state.values, chunk->is_last, weights->decay, keys.kq, d_read);
    }
}

/* -- The gradients of q, k and the gates -- */

/* d_keys += scales * (rows state^T), for rows that met the state with those keys and scales.
 * d_logs = the gradients of the scales' logarithms. */
static void add_through_state(const workspace *w, nb_tensor d_keys, float *d_logs, nb_tensor keys,
                              const float *scales, nb_tensor rows, nb_tensor state_t)
{
    nb_tensor product = spare(w, 0, rows.rows, keys.cols);
    multiply(w, product, OVERWRITE, left(w, rows), state_t);
    scale_rows(w, nb_tensor_rows(d_keys, 0, rows.rows), ADD, scales, product);
    for (int64_t i = 0; i < rows.rows; i++)
        d_logs[i] = scales[i] * w->routines->dot(nb_row(keys, i), nb_row(product, i), keys.cols);
}

/* Writes one value head's d_gates, and adds its share to the gradients of kq and of the dots. */
static void add_value_head(const nb_chunk *chunk, const workspace *w, nb_tensor d_kq,
                           nb_tensor d_dots, int64_t head)
{
    const nb_delta_call *call = chunk->call;
    const key_part keys = key_part_of(chunk);
    const value_part values = value_part_of(chunk, head);
    const nb_chunk_weights *weights = values.weights;
    const int64_t n = keys.n;

    float d_log_reads[2 * CHUNK] = {0}, d_log_writes[CHUNK] = {0}, d_log_decays[CHUNK], later = 0;
    if (!chunk->is_first)
        add_through_state(w, d_kq, d_log_reads, keys.kq, weights->reads, values.dm_do,
                          values.state_t);
    if (!chunk->is_last)
        add_through_state(w, d_kq, d_log_writes, keys.kq, weights->writes, values.u,
                          values.d_state_t);
    if (!chunk->is_first && !chunk->is_last && weights->decay != 0)
        for (int64_t i = 0; i < values.state_t.rows; i++)
            later += weights->decay * w->routines->dot(nb_row(values.state_t, i),
                                                       nb_row(values.d_state_t, i), keys.kq.cols);
    for (int64_t i = n - 1; i >= 0; i--) {
        later += d_log_reads[i] + d_log_reads[n + i];
        d_log_decays[i] = later;
    }

    /* dM U^T is minus the gradient of diag(1 / beta) + scores_k, and dO U^T that of scores_q. */
    float d_scores[2 * CHUNK][CHUNK];
    nb_tensor u_t = spare(w, 0, values.u.cols, n);
    transpose(w, u_t, values.u);
    multiply(w, by_token(d_scores[0], 2 * n, n), OVERWRITE, left(w, values.dm_do), u_t);
    w->routines->weigh_chunk_backward(d_dots.data, d_log_decays, d_scores[0], d_log_writes, weights,
                                      n);

    gating g = gating_of(call, head);
    for (int64_t i = 0, row = chunk->first_row; i < chunk->token_count; i++, row++) {
        float a = gate_at(call, row, g.a_col) + g.step_bias;
        float d_a = -g.rate * d_log_decays[i] / (1 + expf(-a));
        float d_b = weights->betas[i] == 0 ? 0 : d_scores[i][i] * odds_against_at(call, g, row);
        nb_store_row(w->routines, gate_in(call->d_gates, row, g.a_col), 0, &d_a);
        nb_store_row(w->routines, gate_in(call->d_gates, row, g.b_col), 0, &d_b);
    }
}

void nb_chunk_gradients(const nb_chunk *chunk, float *scratch)
{
    const nb_delta_call *call = chunk->call;
    const workspace w = workspace_of(chunk, scratch);
    const key_part keys = key_part_of(chunk);
    const int64_t n = keys.n, dk = keys.kq.cols, group = group_size(call->rule->heads);
    nb_tensor d_kq = spare(&w, 1, 2 * n, dk), d_k = nb_tensor_rows(d_kq, 0, n);
    nb_tensor d_dots = by_token(spare(&w, 2, 2 * n, CHUNK).data, 2 * n, n);
    clear(d_kq);
    clear(d_dots);
    for (int64_t head = chunk->key_head * group; head < (chunk->key_head + 1) * group; head++)
        add_value_head(chunk, &w, d_kq, d_dots, head);
    w.routines->prefetch_output(k_in(chunk, call->dqkv));
    multiply(&w, d_kq, ADD, left(&w, d_dots), nb_tensor_rows(keys.kq, 0, n));
    w.routines->prefetch_output(q_in(chunk, call->dqkv));
    multiply(&w, d_k, ADD, left_transposed(&w, d_dots), keys.kq);

    /* So far the units were constants. Their own gradients take away the part along each vector. */
    float along[2 * CHUNK];
    for (int64_t i = 0; i < 2 * n; i++)
        along[i] = -w.routines->dot(nb_row(keys.kq, i), nb_row(d_kq, i), dk) * keys.units[i] *
                   keys.units[i] * (i < n ? 1 : (float)dk);
    scale_rows(&w, d_kq, ADD, along, keys.kq);
    store_rows(&w, k_in(chunk, call->dqkv), d_k);
    store_rows(&w, q_in(chunk, call->dqkv), nb_tensor_rows(d_kq, n, n));
}
