/* The delta rule goes a token at a time, as kernels.h defines it, so that it shares no algebra with
 * the back ends that work in chunks. Each limb walks its whole path again, so it shares no state
 * with its siblings either. */
#include "kernels/plain/delta.h"

#include <math.h>

#include "kernels/host/host.h"
#include "kernels/plain/scalars.h"

/* -- The convolution -- */

static int64_t taps_used(const nb_convolution *c, int64_t t)
{
    return NB_MIN(c->taps.cols, nb_index_at(c->positions, t) + 1);
}

/* The row of x that lies `back` tokens before token t. */
static int64_t input_row(const nb_convolution *c, int64_t t, int64_t back)
{
    nb_limb limb = limb_of(&c->forest, t);
    int32_t position = limb.first_position + (int32_t)(t - back) - limb.first_row;
    return nb_row_at(&c->forest, limb, position);
}

static double tap(const nb_convolution *c, int64_t col, int64_t back)
{
    return weight_at(&c->taps, col, c->taps.cols - 1 - back);
}

static double tap_sum(nb_tensor x, const nb_convolution *c, int64_t t, int64_t col)
{
    double sum = 0;
    for (int64_t back = 0; back < taps_used(c, t); back++)
        sum += tap(c, col, back) * nb_row(x, input_row(c, t, back))[col];
    return sum;
}

void nb_plain_convolve(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution)
{
    (void)s;
    for (int64_t t = 0; t < y.rows; t++) {
        for (int64_t col = 0; col < y.cols; col++) {
            double sum = tap_sum(x, convolution, t, col);
            nb_row(y, t)[col] = (float)(sum * sigmoid(sum));
        }
    }
}

void nb_plain_convolve_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                                const nb_convolution *convolution)
{
    nb_host_zero(s, dx);
    for (int64_t t = 0; t < x.rows; t++) {
        for (int64_t col = 0; col < x.cols; col++) {
            double sum = tap_sum(x, convolution, t, col), gate = sigmoid(sum);
            double d_sum = nb_row(dy, t)[col] * gate * (1 + sum * (1 - gate));
            for (int64_t back = 0; back < taps_used(convolution, t); back++)
                nb_row(dx, input_row(convolution, t, back))[col] +=
                    (float)(d_sum * tap(convolution, col, back));
        }
    }
}

/* -- The delta rule -- */

/* One token of one value head. */
typedef struct {
    int64_t dk, dv;
    int64_t q_col, k_col, v_col;
    const float *q, *k, *v;
    double q_unit, k_unit; /* what makes each a unit vector */
    double beta, decay;
    double decay_slope; /* of the decay's logarithm, by a */
} token;

static double unit_scale(const float *x, int64_t count)
{
    double squares = 1e-6;
    for (int64_t i = 0; i < count; i++)
        squares += (double)x[i] * x[i];
    return 1 / sqrt(squares);
}

static token token_at(nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule, int64_t t,
                      int64_t h)
{
    nb_delta_heads heads = rule->heads;
    token n = {.dk = heads.key_size, .dv = heads.value_size};
    n.q_col = h / (heads.value_head_count / heads.key_head_count) * n.dk;
    n.k_col = nb_delta_key_width(heads) + n.q_col;
    n.v_col = 2 * (int64_t)nb_delta_key_width(heads) + h * n.dv;
    n.q = nb_row(qkv, t) + n.q_col;
    n.k = nb_row(qkv, t) + n.k_col;
    n.v = nb_row(qkv, t) + n.v_col;
    n.q_unit = unit_scale(n.q, n.dk);
    n.k_unit = unit_scale(n.k, n.dk);
    n.beta = sigmoid(nb_row(gates, t)[h]);
    double a = nb_row(gates, t)[heads.value_head_count + h] + weight_at(&rule->step_biases, 0, h);
    double rate = exp(weight_at(&rule->decay_logs, 0, h));
    n.decay = exp(-rate * (fmax(a, 0) + log1p(exp(-fabs(a)))));
    n.decay_slope = -rate * sigmoid(a);
    return n;
}

/* Column j of v - unit(k) S, once S has decayed. */
static double miss(const token *n, const double *before, int64_t j)
{
    double recalled = 0;
    for (int64_t i = 0; i < n->dk; i++)
        recalled += n->k[i] * n->k_unit * n->decay * before[i * n->dv + j];
    return n->v[j] - recalled;
}

/* `after` may be `before`. */
static void advance(double *after, const double *before, const token *n)
{
    for (int64_t j = 0; j < n->dv; j++) {
        double correction = n->beta * miss(n, before, j);
        for (int64_t i = 0; i < n->dk; i++)
            after[i * n->dv + j] =
                n->decay * before[i * n->dv + j] + n->k[i] * n->k_unit * correction;
    }
}

static void read_out(float *o, const double *state, const token *n)
{
    for (int64_t j = 0; j < n->dv; j++) {
        double sum = 0;
        for (int64_t i = 0; i < n->dk; i++)
            sum += n->q[i] * n->q_unit * state[i * n->dv + j];
        o[j] = (float)(sum / sqrt((double)n->dk));
    }
}

void nb_plain_delta_rule(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                         const nb_delta_rule *rule)
{
    int64_t dk = rule->heads.key_size, dv = rule->heads.value_size;
    double *state = s->scratch;
    for (int64_t index = 0; index < rule->forest.limbs.rows; index++) {
        const nb_limb limb = nb_limb_at(&rule->forest, index);
        const int32_t length = limb.first_position + limb.row_count;
        for (int64_t h = 0; h < rule->heads.value_head_count; h++) {
            float *kept = NULL;
            if (rule->states.data)
                kept = nb_row(rule->states,
                              (nb_index_at(rule->texts, index) * rule->heads.value_head_count + h) *
                                  dk);
            for (int64_t i = 0; i < dk * dv; i++)
                state[i] = kept ? kept[i / dv * rule->states.stride + i % dv] : 0;
            for (int32_t p = 0; p < length; p++) {
                int64_t t = nb_row_at(&rule->forest, limb, p);
                token n = token_at(qkv, gates, rule, t, h);
                advance(state, state, &n);
                if (p >= limb.first_position)
                    read_out(nb_row(o, t) + h * dv, state, &n);
                for (int64_t i = 0; kept && (p + 1) % rule->state_period == 0 && i < dk * dv; i++)
                    kept[i / dv * rule->states.stride + i % dv] = (float)state[i];
            }
        }
    }
}

/* dx += the gradient of x, given that of unit(x). */
static void add_through_unit(float *dx, const double *d_unit, const float *x, double scale,
                             int64_t count)
{
    double along = 0;
    for (int64_t i = 0; i < count; i++)
        along += d_unit[i] * x[i] * scale;
    for (int64_t i = 0; i < count; i++)
        dx[i] += (float)(scale * (d_unit[i] - along * x[i] * scale));
}

typedef struct {
    double *state; /* of S after a token, and then of S before it */
    double *q, *k; /* of the unit vectors */
    double beta, log_decay;
} gradients;

/* `states` holds S before the token, and then S after it. A d_o of NULL is zeros. */
static void step_back(gradients *d, float *d_row, const float *d_o, const double *states,
                      const token *n)
{
    const double *before = states, *after = states + n->dk * n->dv;
    d->beta = d->log_decay = 0;
    for (int64_t i = 0; i < n->dk; i++)
        d->q[i] = d->k[i] = 0;
    for (int64_t j = 0; j < n->dv; j++) {
        double d_out = d_o ? d_o[j] / sqrt((double)n->dk) : 0;
        double missed = miss(n, before, j), d_correction = 0;
        for (int64_t i = 0; i < n->dk; i++) {
            d->q[i] += d_out * after[i * n->dv + j];
            d->state[i * n->dv + j] += d_out * n->q[i] * n->q_unit;
            d_correction += d->state[i * n->dv + j] * n->k[i] * n->k_unit;
        }
        double d_miss = n->beta * d_correction;
        d->beta += d_correction * missed;
        d_row[n->v_col + j] += (float)d_miss;
        for (int64_t i = 0; i < n->dk; i++) {
            double *d_value = &d->state[i * n->dv + j], decayed = n->decay * before[i * n->dv + j];
            d->k[i] += *d_value * n->beta * missed - d_miss * decayed;
            *d_value -= d_miss * n->k[i] * n->k_unit;
            d->log_decay += *d_value * decayed;
            *d_value *= n->decay;
        }
    }
    add_through_unit(d_row + n->q_col, d->q, n->q, n->q_unit, n->dk);
    add_through_unit(d_row + n->k_col, d->k, n->k, n->k_unit, n->dk);
}

void nb_plain_delta_rule_backward(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                                  nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule)
{
    int64_t dk = rule->heads.key_size, dv = rule->heads.value_size, size = dk * dv;
    int64_t head_count = rule->heads.value_head_count;
    gradients d = {.state = s->scratch};
    d.q = d.state + size;
    d.k = d.q + dk;
    double *states = d.k + dk;
    nb_host_zero(s, dqkv);
    nb_host_zero(s, d_gates);
    for (int64_t index = 0; index < rule->forest.limbs.rows; index++) {
        const nb_limb limb = nb_limb_at(&rule->forest, index);
        const int32_t length = limb.first_position + limb.row_count;
        for (int64_t h = 0; h < head_count; h++) {
            for (int64_t i = 0; i < size; i++)
                states[i] = d.state[i] = 0;
            for (int32_t p = 0; p < length; p++) {
                token n = token_at(qkv, gates, rule, nb_row_at(&rule->forest, limb, p), h);
                advance(states + (p + 1) * size, states + p * size, &n);
            }
            for (int32_t p = length - 1; p >= 0; p--) {
                int64_t t = nb_row_at(&rule->forest, limb, p);
                const float *own_d_o = p >= limb.first_position ? nb_row(d_o, t) + h * dv : NULL;
                token n = token_at(qkv, gates, rule, t, h);
                step_back(&d, nb_row(dqkv, t), own_d_o, states + p * size, &n);
                nb_row(d_gates, t)[h] += (float)(d.beta * n.beta * (1 - n.beta));
                nb_row(d_gates, t)[head_count + h] += (float)(d.log_decay * n.decay_slope);
            }
        }
    }
}

/* Every state of the longest example, and the gradients. */
size_t nb_plain_delta_scratch_bytes(const nb_kernel_limits *limits)
{
    int64_t dk = limits->delta.key_size, size = dk * limits->delta.value_size;
    return (size_t)((limits->key_count + 2) * size + 2 * dk) * sizeof(double);
}
