/* Sums are made in double, so that this is the better of any two results that a test compares. */
#include "kernels/plain/plain.h"

#include <float.h>
#include <math.h>

#include "kernels/dropout.h"
#include "kernels/host/host.h"
#include "kernels/plain/delta.h"
#include "kernels/plain/dora.h"
#include "kernels/plain/experts.h"
#include "kernels/plain/gather.h"
#include "kernels/plain/sample.h"
#include "kernels/plain/scalars.h"
#include "tensor/fixed_point.h"

static double at(nb_tensor t, int64_t row, int64_t col)
{
    return nb_row(t, row)[col];
}

static double dot(const float *a, const float *b, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static void add_scaled(float *y, double scale, const float *x, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        y[i] = (float)(y[i] + scale * x[i]);
}

static void embed(nb_stream *s, nb_tensor y, const nb_weight *table, nb_tensor tokens)
{
    (void)s;
    for (int64_t t = 0; t < y.rows; t++)
        nb_weight_decode(nb_row(y, t), table, nb_index_at(tokens, t) * y.cols, y.cols);
}

static void scale_all(nb_stream *s, nb_tensor x, float factor)
{
    (void)s;
    for (int64_t t = 0; t < x.rows; t++)
        for (int64_t i = 0; i < x.cols; i++)
            nb_row(x, t)[i] *= factor;
}

static void scale_rows(nb_stream *s, nb_tensor x, nb_tensor weights)
{
    (void)s;
    for (int64_t t = 0; t < x.rows; t++)
        for (int64_t i = 0; i < x.cols; i++)
            nb_row(x, t)[i] *= nb_row(weights, 0)[t];
}

static void add(nb_stream *s, nb_tensor y, nb_tensor x)
{
    (void)s;
    for (int64_t t = 0; t < y.rows; t++)
        add_scaled(nb_row(y, t), 1, nb_row(x, t), y.cols);
}

static void add_to_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows)
{
    (void)s;
    for (int64_t i = 0; i < x.rows; i++)
        add_scaled(nb_row(y, nb_index_at(rows, i)), 1, nb_row(x, i), y.cols);
}

/* The column to which unzip_heads takes column i. */
static int64_t unzipped_col(int64_t i, int64_t width, int32_t head_size)
{
    int64_t head = i / head_size;
    return (head % 2 ? 0 : width / 2) + head / 2 * head_size + i % head_size;
}

static void unzip_heads(nb_stream *s, nb_tensor x, int32_t head_size)
{
    for (int64_t t = 0; t < x.rows; t++) {
        const float *zipped = memcpy(s->scratch, nb_row(x, t), (size_t)x.cols * sizeof(float));
        for (int64_t i = 0; i < x.cols; i++)
            nb_row(x, t)[unzipped_col(i, x.cols, head_size)] = zipped[i];
    }
}

static void zip_heads(nb_stream *s, nb_tensor x, int32_t head_size)
{
    for (int64_t t = 0; t < x.rows; t++) {
        const float *unzipped = memcpy(s->scratch, nb_row(x, t), (size_t)x.cols * sizeof(float));
        for (int64_t i = 0; i < x.cols; i++)
            nb_row(x, t)[i] = unzipped[unzipped_col(i, x.cols, head_size)];
    }
}

/* -- RMSNorm -- */

static double inverse_rms(const float *x, int64_t count, float eps)
{
    double squares = dot(x, x, count);
    return squares > FLT_MAX ? NAN : 1 / sqrt(squares / (double)count + eps);
}

static double norm_weight(const nb_weight *w, int64_t i)
{
    return w->format ? weight_at(w, 0, i) : 1;
}

/* The residual may be NULL. */
static void norm_run(float *y, const float *x, const float *residual, const nb_weight *w, float eps)
{
    double scale = inverse_rms(x, w->cols, eps);
    for (int64_t i = 0; i < w->cols; i++)
        y[i] = (float)((residual ? residual[i] : 0) + norm_weight(w, i) * x[i] * scale);
}

/* dx may be dy. */
static void norm_run_backward(float *dx, const float *dy, const float *x, const float *residual,
                              const nb_weight *w, float eps)
{
    double scale = inverse_rms(x, w->cols, eps), mean = 0;
    for (int64_t i = 0; i < w->cols; i++)
        mean += norm_weight(w, i) * dy[i] * x[i] * scale / (double)w->cols;
    for (int64_t i = 0; i < w->cols; i++)
        dx[i] = (float)((residual ? residual[i] : 0) +
                        scale * (norm_weight(w, i) * dy[i] - x[i] * scale * mean));
}

static void rms_norm(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_weight *w,
                     float eps)
{
    (void)s;
    for (int64_t t = 0; t < x.rows; t++)
        for (int64_t i = 0; i < x.cols; i += w->cols)
            norm_run(nb_row(y, t) + i, nb_row(x, t) + i,
                     residual.data ? nb_row(residual, t) + i : NULL, w, eps);
}

static void rms_norm_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                              nb_tensor residual, const nb_weight *w, float eps)
{
    (void)s;
    for (int64_t t = 0; t < x.rows; t++)
        for (int64_t i = 0; i < x.cols; i += w->cols)
            norm_run_backward(nb_row(dx, t) + i, nb_row(dy, t) + i, nb_row(x, t) + i,
                              residual.data ? nb_row(residual, t) + i : NULL, w, eps);
}

/* -- Linear -- */

/* What dropout multiplies x[t, i] by. */
static double mask(const nb_dropout *dropout, uint32_t site, int64_t t, int64_t i)
{
    if (dropout->probability == 0)
        return 1;
    const int64_t *token_keys = dropout->token_keys.data;
    bool kept = nb_dropout_keeps(nb_dropout_row_key(token_keys[t], site), (uint32_t)i,
                                 nb_dropout_threshold(dropout->probability));
    return kept / (1 - (double)dropout->probability);
}

static int64_t rank_of(const nb_linear_part *part)
{
    return part->a.data ? part->a.rows : 0;
}

/* Output o of one part, for token t. u[r] is that token's dropout(x) A^T. */
static double part_output(const nb_linear_part *part, float lora_scale, const float *x,
                          const float *u, int64_t o)
{
    double sum = part->bias.format ? weight_at(&part->bias, 0, o) : 0;
    for (int64_t i = 0; i < part->weight.cols; i++)
        sum += x[i] * weight_at(&part->weight, o, i);
    return part->a.data ? sum + lora_scale * dot(u, nb_row(part->b, o), rank_of(part)) : sum;
}

static void linear(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
                   const nb_linear *l, const nb_dropout *dropout)
{
    (void)s;
    for (int64_t t = 0; t < x.rows; t++) {
        int64_t col = 0;
        for (int p = 0; p < l->part_count; p++) {
            const nb_linear_part *part = &l->parts[p];
            float *part_u = part->a.data ? nb_row(u, t) + p * rank_of(part) : NULL;
            for (int64_t j = 0; part_u && j < rank_of(part); j++) {
                double sum = 0;
                for (int64_t i = 0; i < x.cols; i++)
                    sum +=
                        mask(dropout, part->dropout_site, t, i) * at(x, t, i) * at(part->a, j, i);
                part_u[j] = (float)sum;
            }
            for (int64_t o = 0; o < part->weight.rows; o++, col++)
                nb_row(y, t)[col] =
                    (float)((residual.data ? at(residual, t, col) : 0) +
                            part_output(part, l->lora_scale, nb_row(x, t), part_u, o));
        }
    }
}

/* du[T, r] = lora_scale * dy B */
static void lora_hidden_gradient(double *du, nb_tensor dy, const nb_linear_part *part, float scale)
{
    int64_t r = rank_of(part);
    for (int64_t t = 0; t < dy.rows; t++) {
        for (int64_t j = 0; j < r; j++) {
            du[t * r + j] = 0;
            for (int64_t o = 0; o < dy.cols; o++)
                du[t * r + j] += scale * at(dy, t, o) * at(part->b, o, j);
        }
    }
}

/* dB = lora_scale * dy^T u, and dA = du^T dropout(x). */
static void lora_gradients(const nb_linear_part *part, float scale, nb_tensor dy, nb_tensor x,
                           nb_tensor u, const double *du, const nb_dropout *dropout)
{
    int64_t r = rank_of(part);
    for (int64_t j = 0; j < r; j++) {
        for (int64_t o = 0; o < dy.cols; o++) {
            double sum = 0;
            for (int64_t t = 0; t < x.rows; t++)
                sum += scale * at(dy, t, o) * at(u, t, j);
            nb_row(part->b_gradient, o)[j] = (float)sum;
        }
        for (int64_t i = 0; i < x.cols; i++) {
            double sum = 0;
            for (int64_t t = 0; t < x.rows; t++)
                sum += du[t * r + j] * mask(dropout, part->dropout_site, t, i) * at(x, t, i);
            nb_row(part->a_gradient, j)[i] = (float)sum;
        }
    }
}

/* dx += dy W + dropout(du A) */
static void add_input_gradient(nb_tensor dx, nb_tensor dy, const double *du,
                               const nb_linear_part *part, const nb_dropout *dropout)
{
    int64_t r = rank_of(part);
    for (int64_t t = 0; t < dx.rows; t++) {
        for (int64_t i = 0; i < dx.cols; i++) {
            double sum = at(dx, t, i);
            for (int64_t o = 0; o < dy.cols; o++)
                sum += at(dy, t, o) * weight_at(&part->weight, o, i);
            for (int64_t j = 0; j < r; j++)
                sum += mask(dropout, part->dropout_site, t, i) * du[t * r + j] * at(part->a, j, i);
            nb_row(dx, t)[i] = (float)sum;
        }
    }
}

static void linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                            const nb_linear *l, const nb_dropout *dropout)
{
    double *du = s->scratch;
    if (dx.data)
        nb_host_zero(s, dx);
    int64_t col = 0;
    for (int p = 0; p < l->part_count; p++) {
        const nb_linear_part *part = &l->parts[p];
        nb_tensor part_dy = nb_tensor_cols(dy, col, part->weight.rows);
        col += part->weight.rows;
        if (part->a.data) {
            nb_tensor part_u = nb_tensor_cols(u, p * rank_of(part), rank_of(part));
            lora_hidden_gradient(du, part_dy, part, l->lora_scale);
            lora_gradients(part, l->lora_scale, part_dy, x, part_u, du, dropout);
        }
        if (dx.data)
            add_input_gradient(dx, part_dy, du, part, dropout);
    }
}

static double operand_at(nb_operand f, int64_t i, int64_t j)
{
    return f.is_transposed ? at(f.stored, j, i) : at(f.stored, i, j);
}

static void multiply(nb_stream *s, nb_tensor y, bool adds, nb_operand a, nb_operand b)
{
    (void)s;
    int64_t depth = a.is_transposed ? a.stored.rows : a.stored.cols;
    for (int64_t i = 0; i < y.rows; i++) {
        for (int64_t j = 0; j < y.cols; j++) {
            double sum = adds ? at(y, i, j) : 0;
            for (int64_t k = 0; k < depth; k++)
                sum += operand_at(a, i, k) * operand_at(b, k, j);
            nb_row(y, i)[j] = (float)sum;
        }
    }
}

static void drop(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                 const nb_dropout *dropout, uint32_t site, bool the_rest)
{
    (void)s;
    for (int64_t t = 0; t < x.rows; t++) {
        for (int64_t i = 0; i < x.cols; i++) {
            double share = the_rest ? 1 - mask(dropout, site, t, i) : mask(dropout, site, t, i);
            nb_row(y, t)[i] =
                (float)((residual.data ? at(residual, t, i) : 0) + share * at(x, t, i));
        }
    }
}

/* -- RoPE -- */

/* In place. A direction of -1 turns back, which is also the gradient. */
static void rotate(float *head, const nb_rope *r, int64_t t, double direction)
{
    const float *rotation = nb_row(r->rotations, nb_index_at(r->positions, t));
    for (int i = 0, half = (int)r->rotations.cols / 2; i < half; i++) {
        double a = head[i], b = head[half + i];
        double cosine = rotation[i], sine = direction * rotation[half + i];
        head[i] = (float)(a * cosine - b * sine);
        head[half + i] = (float)(b * cosine + a * sine);
    }
}

static void rope(nb_stream *s, nb_tensor y, nb_tensor x, const nb_rope *r)
{
    nb_host_copy(s, y, x);
    for (int64_t t = 0; t < x.rows; t++) {
        for (int64_t h = 0; h < r->head_count + r->kv_head_count; h++) {
            const nb_weight *norm = h < r->head_count ? &r->q_norm : &r->k_norm;
            float *head = nb_row(y, t) + h * r->head_size;
            if (norm->format)
                norm_run(head, head, NULL, norm, r->norm_eps);
            rotate(head, r, t, 1);
        }
    }
}

static void rope_backward(nb_stream *s, nb_tensor gradient, nb_tensor x, const nb_rope *r)
{
    (void)s;
    for (int64_t t = 0; t < gradient.rows; t++) {
        for (int64_t h = 0; h < r->head_count + r->kv_head_count; h++) {
            const nb_weight *norm = h < r->head_count ? &r->q_norm : &r->k_norm;
            float *head = nb_row(gradient, t) + h * r->head_size;
            rotate(head, r, t, -1);
            if (norm->format)
                norm_run_backward(head, head, nb_row(x, t) + h * r->head_size, NULL, norm,
                                  r->norm_eps);
        }
    }
}

/* -- Attention -- */

static double log_sum_exp(const double *x, int64_t count)
{
    double max = -INFINITY, sum = 0;
    for (int64_t i = 0; i < count; i++)
        max = fmax(max, x[i]);
    for (int64_t i = 0; i < count; i++)
        sum += exp(x[i] - max);
    return max + log(sum);
}

/* The keys that a query sees. */
typedef struct {
    const nb_forest *forest;
    nb_limb limb;
    int32_t first_position, count;
} seen_keys;

static seen_keys keys_of(const nb_attention *a, int64_t t)
{
    nb_limb limb = limb_of(&a->forest, t);
    int32_t end = a->cached_count + limb.first_position + (int32_t)t - limb.first_row + 1;
    int32_t count = a->window ? NB_MIN(a->window, end) : end;
    return (seen_keys){&a->forest, limb, end - count, count};
}

static int64_t key_row(const seen_keys *keys, int64_t n)
{
    return nb_row_at(keys->forest, keys->limb, keys->first_position + (int32_t)n);
}

static float *query_head(nb_tensor x, const nb_attention *a, int64_t t, int64_t h)
{
    return nb_row(x, t) + h * a->head_size;
}

/* The key or value head that query head h reads. */
static float *shared_head(nb_tensor x, const nb_attention *a, int64_t n, int64_t h)
{
    return nb_row(x, n) + h / (a->head_count / a->kv_head_count) * a->head_size;
}

static void attention(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                      nb_tensor v, const nb_attention *a)
{
    int64_t d = a->head_size;
    double *scores = s->scratch;
    for (int64_t t = 0; t < q.rows; t++) {
        const seen_keys keys = keys_of(a, t);
        int64_t count = keys.count;
        for (int64_t h = 0; h < a->head_count; h++) {
            for (int64_t n = 0; n < count; n++)
                scores[n] =
                    dot(query_head(q, a, t, h), shared_head(k, a, key_row(&keys, n), h), d) *
                    a->softmax_scale;
            scores[count] = a->sinks.format ? weight_at(&a->sinks, 0, h) : -INFINITY;
            double log_sum = log_sum_exp(scores, count + 1);
            if (log_sums.data)
                nb_row(log_sums, t)[h] = (float)log_sum;
            for (int64_t n = 0; n < count; n++)
                scores[n] = exp(scores[n] - log_sum);
            for (int64_t i = 0; i < d; i++) {
                double sum = 0;
                for (int64_t n = 0; n < count; n++)
                    sum += scores[n] * shared_head(v, a, key_row(&keys, n), h)[i];
                query_head(o, a, t, h)[i] = (float)sum;
            }
        }
    }
}

static void attend_to_caches(nb_stream *s, nb_tensor o, nb_tensor q, nb_tensor k, nb_tensor v,
                             const nb_key_ranges *ranges, const nb_attention *a)
{
    nb_limb limb = {.row_count = 1, .parent = NB_NO_LIMB};
    nb_attention alone = *a;
    alone.forest = nb_link_limbs(&limb, 1);
    for (int64_t t = 0; t < q.rows; t++) {
        int64_t first = nb_index_at(ranges->first_rows, t);
        int64_t count = nb_index_at(ranges->last_rows, t) + 1 - first;
        alone.cached_count = (int32_t)count - 1;
        attention(s, nb_tensor_rows(o, t, 1), (nb_tensor){0}, nb_tensor_rows(q, t, 1),
                  nb_tensor_rows(k, first, count), nb_tensor_rows(v, first, count), &alone);
    }
}

static void attention_backward(nb_stream *s, nb_tensor dq, nb_tensor dk, nb_tensor dv,
                               nb_tensor d_o, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                               nb_tensor k, nb_tensor v, const nb_attention *a)
{
    int64_t d = a->head_size;
    double scale = a->softmax_scale;
    nb_host_zero(s, dq);
    nb_host_zero(s, dk);
    nb_host_zero(s, dv);
    for (int64_t t = 0; t < q.rows; t++) {
        const seen_keys keys = keys_of(a, t);
        for (int64_t h = 0; h < a->head_count; h++) {
            const float *query = query_head(q, a, t, h), *d_out = query_head(d_o, a, t, h);
            double mean_dp = dot(d_out, query_head(o, a, t, h), d);
            for (int64_t seen = 0; seen < keys.count; seen++) {
                int64_t n = key_row(&keys, seen);
                const float *key = shared_head(k, a, n, h);
                double p = exp(scale * dot(query, key, d) - at(log_sums, t, h));
                double d_score = scale * p * (dot(d_out, shared_head(v, a, n, h), d) - mean_dp);
                add_scaled(query_head(dq, a, t, h), d_score, key, d);
                add_scaled(shared_head(dk, a, n, h), d_score, query, d);
                add_scaled(shared_head(dv, a, n, h), p, d_out, d);
            }
        }
    }
}

/* -- The GLU, the loss and the sum -- */

typedef struct {
    double value, slope;
} activated;

static activated activate(double x, nb_activation activation)
{
    if (activation == NB_GELU_TANH) {
        const double root = sqrt(2 / M_PI), cubic = 0.044715;
        double t = tanh(root * (x + cubic * x * x * x));
        return (activated){x * (1 + t) / 2,
                           (1 + t + x * (1 - t * t) * root * (1 + 3 * cubic * x * x)) / 2};
    }
    double sigmoid = 1 / (1 + exp(-x));
    if (activation == NB_SIGMOID)
        return (activated){sigmoid, sigmoid * (1 - sigmoid)};
    return (activated){x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
}

static void glu(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation activation)
{
    (void)s;
    for (int64_t t = 0; t < y.rows; t++)
        for (int64_t i = 0; i < y.cols; i++)
            nb_row(y, t)[i] = (float)(activate(at(gate, t, i), activation).value * at(up, t, i));
}

static void glu_backward(nb_stream *s, nb_tensor d_gate, nb_tensor d_up, nb_tensor dy,
                         nb_tensor gate, nb_tensor up, nb_activation activation)
{
    (void)s;
    for (int64_t t = 0; t < dy.rows; t++) {
        for (int64_t i = 0; i < dy.cols; i++) {
            activated a = activate(at(gate, t, i), activation);
            nb_row(d_gate, t)[i] = (float)(at(dy, t, i) * at(up, t, i) * a.slope);
            nb_row(d_up, t)[i] = (float)(at(dy, t, i) * a.value);
        }
    }
}

/* Returns one token's loss, and turns its logits into their gradient times `scale`. */
static double loss_of(double *logits, int64_t count, int64_t label, double scale, float cap)
{
    for (int64_t n = 0; cap > 0 && n < count; n++)
        logits[n] = cap * tanh(logits[n] / cap);
    double log_sum = log_sum_exp(logits, count), loss = log_sum - logits[label];
    for (int64_t n = 0; n < count; n++) {
        double slope = cap > 0 ? 1 - (logits[n] / cap) * (logits[n] / cap) : 1;
        logits[n] = scale * slope * (exp(logits[n] - log_sum) - (n == label));
    }
    return loss;
}

static void head_loss(nb_stream *s, nb_tensor losses, nb_tensor dx, nb_tensor x,
                      const nb_weight *head, nb_tensor labels, float scale, float cap)
{
    const nb_linear_part part = {.weight = *head};
    double *logits = s->scratch, *d_logits = logits;
    for (int64_t t = 0; t < x.rows; t++) {
        for (int64_t n = 0; n < head->rows; n++)
            logits[n] = part_output(&part, 0, nb_row(x, t), NULL, n);
        nb_row(losses, 0)[t] =
            (float)loss_of(logits, head->rows, nb_index_at(labels, t), scale, cap);
        for (int64_t i = 0; dx.data && i < x.cols; i++) {
            double sum = 0;
            for (int64_t n = 0; n < head->rows; n++)
                sum += d_logits[n] * weight_at(head, n, i);
            nb_row(dx, t)[i] = (float)sum;
        }
    }
}

static void cross_entropy(nb_stream *s, nb_tensor losses, nb_tensor d_logits, nb_tensor logits,
                          int64_t vocab_size, nb_tensor labels, nb_tensor weights, float scale,
                          float cap)
{
    double *row = s->scratch;
    for (int64_t t = 0; t < logits.rows; t++) {
        for (int64_t n = 0; n < vocab_size; n++)
            row[n] = at(logits, t, n);
        double weight = scale * (weights.data ? at(weights, 0, t) : 1);
        nb_row(losses, 0)[t] = (float)loss_of(row, vocab_size, nb_index_at(labels, t), weight, cap);
        for (int64_t n = 0; d_logits.data && n < d_logits.cols; n++)
            nb_row(d_logits, t)[n] = n < vocab_size ? (float)row[n] : 0;
    }
}

static void accumulate(nb_stream *s, nb_tensor sum, nb_tensor fault, nb_tensor gradient,
                       float limit)
{
    (void)s;
    const float *values = gradient.data;
    for (int64_t i = 0; i < gradient.cols; i++) {
        if (fabsf(values[i]) < limit)
            ((int64_t *)sum.data)[i] += llrintf(values[i] * NB_GRADIENT_SCALE);
        else
            *(int32_t *)fault.data = 1;
    }
}

/* -- The table -- */

static nb_device *device_open(int index, int thread_count, nb_error *err)
{
    (void)index, (void)thread_count, (void)err;
    return nb_host_device_new("cpu plain", 1, NULL);
}

static double burn(void)
{
    enum { COUNT = 1 << 20 };
    volatile double sum = 1;
    for (int i = 0; i < COUNT; i++)
        sum = sum * 0.5 + 1;
    return 2.0 * COUNT;
}

static double measure_peak_flops(nb_device *device)
{
    return nb_host_measure_flops(device, burn);
}

/* Room for one of: du, a row of zipped heads, a query's scores, a token's logits, the delta rule's
 * states, an expert's vectors. */
static size_t scratch_bytes(const nb_device *device, const nb_kernel_limits *limits)
{
    (void)device;
    int64_t zipped_width = 2 * (int64_t)limits->head_count * limits->head_size;
    int64_t longest_row = NB_MAX(zipped_width, NB_MAX(limits->key_count + 1, limits->vocab_size));
    size_t bytes = (size_t)NB_MAX(limits->token_count * limits->rank, longest_row) * sizeof(double);
    bytes = NB_MAX(bytes, nb_plain_experts_scratch_bytes(limits));
    return NB_MAX(bytes, nb_plain_delta_scratch_bytes(limits));
}

static nb_stream *stream_open(nb_device *device, const nb_kernel_limits *limits, nb_error *err)
{
    return nb_host_stream_new(device, limits, scratch_bytes(device, limits), err);
}

const nb_kernels *nb_plain_kernels(void)
{
    static const nb_kernels table = {
        NB_HOST_KERNELS,
        .activation_dtype = NB_F32,
        .copy = nb_host_copy,
        .loss_chunk_rows = 64,
        .delta_state_period = 1,
        .device_open = device_open,
        .measure_peak_flops = measure_peak_flops,
        .scratch_bytes = scratch_bytes,
        .stream_open = stream_open,
        .embed = embed,
        .scale = scale_all,
        .scale_rows = scale_rows,
        .add = add,
        .gather_rows_backward = nb_plain_gather_rows_backward,
        .add_to_rows = add_to_rows,
        .unzip_heads = unzip_heads,
        .zip_heads = zip_heads,
        .rms_norm = rms_norm,
        .rms_norm_backward = rms_norm_backward,
        .linear = linear,
        .linear_backward = linear_backward,
        .multiply = multiply,
        .drop = drop,
        .dora_scales = nb_plain_dora_scales,
        .dora = nb_plain_dora,
        .dora_backward = nb_plain_dora_backward,
        .rope = rope,
        .rope_backward = rope_backward,
        .attention = attention,
        .attend_to_caches = attend_to_caches,
        .attention_backward = attention_backward,
        .convolve = nb_plain_convolve,
        .convolve_backward = nb_plain_convolve_backward,
        .delta_rule = nb_plain_delta_rule,
        .delta_rule_backward = nb_plain_delta_rule_backward,
        .glu = glu,
        .glu_backward = glu_backward,
        .route = nb_plain_route,
        .route_backward = nb_plain_route_backward,
        .experts = nb_plain_experts,
        .experts_backward = nb_plain_experts_backward,
        .add_gated = nb_plain_add_gated,
        .add_gated_backward = nb_plain_add_gated_backward,
        .head_loss = head_loss,
        .cross_entropy = cross_entropy,
        .sample = nb_plain_sample,
        .accumulate = accumulate,
    };
    return &table;
}
