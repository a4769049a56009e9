#include "server/job/optimizer.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "tensor/fixed_point.h"

/* Both fix the order in which the norm is summed, so they decide the adapter's bytes. */
enum { BLOCK_VALUES = 1 << 16, NORM_LANES = 8 };

/* Gradients are converted this many at a time, into the first-level cache. */
enum { PIECE_VALUES = 512 };

struct nb_optimizer {
    int thread_count;
    int64_t value_count, block_count;
    float *m, *v;          /* [value_count], the moments */
    double *block_squares; /* [block_count] */
};

/* One step's work, as the threads see it. */
typedef struct {
    nb_optimizer *optimizer;
    float *values;
    int64_t *sum;
    const nb_adam *adam;
    float clip, decay, step_size, v_correction;
    atomic_bool not_finite;
} update;

nb_optimizer *nb_optimizer_new(int64_t value_count, int thread_count, nb_error *err)
{
    float *moments = nb_try_alloc(2 * (size_t)value_count, sizeof(float), "the optimizer", err);
    if (!moments)
        return NULL;
    int64_t block_count = NB_CEIL_DIV(value_count, BLOCK_VALUES);
    nb_optimizer *optimizer = nb_alloc(1, sizeof *optimizer);
    *optimizer = (nb_optimizer){
        .thread_count = thread_count,
        .value_count = value_count,
        .block_count = block_count,
        .m = moments,
        .v = moments + value_count,
        .block_squares = nb_alloc((size_t)block_count, sizeof(double)),
    };
    return optimizer;
}

void nb_optimizer_free(nb_optimizer *optimizer)
{
    if (!optimizer)
        return;
    free(optimizer->m);
    free(optimizer->block_squares);
    free(optimizer);
}

float *nb_optimizer_moments(nb_optimizer *optimizer)
{
    return optimizer->m;
}

/* gradient[PIECE_VALUES] from sum[count], and zeros after. */
NB_ALSO_FOR("avx2") static void convert_piece(float *gradient, const int64_t *sum, int64_t count)
{
    /* AVX2 cannot convert an int64. But one below 2^51, added to the bits of 1.5 * 2^52, gives
     * exactly the double that is greater by so much. */
    uint64_t too_large = 0;
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = (uint64_t)sum[i] + UINT64_C(0x4338000000000000);
        double shifted;
        memcpy(&shifted, &bits, sizeof bits);
        too_large |= (bits >> 52) ^ 0x433;
        gradient[i] = (float)(shifted - 0x1.8p52) / NB_GRADIENT_SCALE;
    }
    for (int64_t i = 0; too_large && i < count; i++)
        gradient[i] = (float)sum[i] / NB_GRADIENT_SCALE;
    memset(gradient + count, 0, (size_t)(PIECE_VALUES - count) * sizeof *gradient);
}

static int64_t block_size(const nb_optimizer *optimizer, int64_t block)
{
    return NB_MIN(optimizer->value_count - block * BLOCK_VALUES, BLOCK_VALUES);
}

NB_ALSO_FOR("avx2") static void square_block(void *context, int64_t block, int thread)
{
    (void)thread;
    update *u = context;
    const int64_t *sum = u->sum + block * BLOCK_VALUES;
    int64_t count = block_size(u->optimizer, block);
    double lanes[NORM_LANES] = {0};
    for (int64_t start = 0; start < count; start += PIECE_VALUES) {
        float gradient[PIECE_VALUES];
        convert_piece(gradient, sum + start, NB_MIN(count - start, PIECE_VALUES));
        for (int i = 0; i < PIECE_VALUES; i += NORM_LANES)
            for (int lane = 0; lane < NORM_LANES; lane++)
                lanes[lane] += (double)gradient[i + lane] * gradient[i + lane];
    }
    double total = 0;
    for (int lane = 0; lane < NORM_LANES; lane++)
        total += lanes[lane];
    u->optimizer->block_squares[block] = total;
}

/* fmaf is a slow library call at x86-64's baseline, and gives the same bits as the instruction. */
NB_ALSO_FOR("fma") static void update_block(void *context, int64_t block, int thread)
{
    (void)thread;
    update *u = context;
    int64_t first = block * BLOCK_VALUES, count = block_size(u->optimizer, block);
    float *restrict p = u->values + first;
    float *restrict m = u->optimizer->m + first, *restrict v = u->optimizer->v + first;
    int64_t *restrict sum = u->sum + first;
    float clip = u->clip, decay = u->decay, step_size = u->step_size;
    float v_correction = u->v_correction, epsilon = (float)u->adam->epsilon;
    float m_rate = (float)(1 - u->adam->beta1), v_rate = (float)(1 - u->adam->beta2);
    float beta2 = (float)u->adam->beta2;

    int not_finite = 0;
    for (int64_t start = 0; start < count; start += PIECE_VALUES) {
        float gradient[PIECE_VALUES];
        int64_t end = NB_MIN(start + PIECE_VALUES, count);
        convert_piece(gradient, sum + start, end - start);
        memset(sum + start, 0, (size_t)(end - start) * sizeof *sum);
        for (int64_t i = start; i < end; i++) {
            float g = gradient[i - start] * clip;
            m[i] = fmaf(m_rate, g - m[i], m[i]);
            v[i] = fmaf(v_rate * g, g, v[i] * beta2);
            p[i] = p[i] * decay + step_size * m[i] / (sqrtf(v[i]) / v_correction + epsilon);
            not_finite |= !(fabsf(p[i]) <= FLT_MAX);
        }
    }
    if (not_finite)
        atomic_store(&u->not_finite, true);
}

bool nb_optimizer_step(nb_optimizer *optimizer, float *values, int64_t *sum, int64_t step,
                       const nb_adam *adam, double *gradient_norm)
{
    update u = {.optimizer = optimizer, .values = values, .sum = sum, .adam = adam};
    nb_parallel_for(optimizer->thread_count, optimizer->block_count, square_block, &u);
    double squares = 0;
    for (int64_t block = 0; block < optimizer->block_count; block++)
        squares += optimizer->block_squares[block];
    float norm = (float)sqrt(squares);
    *gradient_norm = norm;

    float max_norm = (float)adam->max_gradient_norm;
    double t = (double)step;
    u.clip = max_norm > 0 ? fminf(1, 1 / (norm + 1e-6F) * max_norm) : 1;
    u.decay = (float)(1 - adam->learning_rate * adam->weight_decay);
    u.step_size = (float)(-adam->learning_rate / (1 - pow(adam->beta1, t)));
    u.v_correction = (float)sqrt(1 - pow(adam->beta2, t));
    nb_parallel_for(optimizer->thread_count, optimizer->block_count, update_block, &u);
    return !atomic_load(&u.not_finite);
}
