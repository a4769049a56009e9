/* A linear is made of two of the other table's: the base with rounded factors, and the LoRA beside
 * weights of zero. */
#include "kernels/plain/fp8_twin.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "kernels/fp8.h"
#include "kernels/host/host.h"

static const nb_kernels *inner;

float nb_round_to_e4m3(float value)
{
    /* E4M3 has three bits after the point, down to 2^-6. Adding a number whose last bit is worth
     * one such step rounds all lesser bits away. */
    float power = nb_float_from_bits(nb_float_bits(value) & 0x7f800000U);
    float large = NB_MAX(power, 0x1p-6F) * 0x1.8p20F;
    return value + large - large;
}

static float largest_of(const float *values, int64_t count)
{
    float largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = NB_MAX(fabsf(values[i]), largest);
    return largest;
}

static void round_all(float *values, int64_t count, float scale)
{
    for (int64_t i = 0; i < count; i++)
        values[i] = nb_round_to_e4m3(values[i] / scale) * scale;
}

/* -- The weights, rounded once and kept in bf16, which holds them exactly -- */

typedef struct {
    const nb_linear *linear;
    int64_t cols;
    float *rows; /* one for each thread */
    float *row_maxima;
    float scale;
} rounding;

static float *decode_row(const rounding *r, int64_t row, int thread)
{
    const nb_linear_part *part = r->linear->parts;
    for (; row >= part->weight.rows; part++)
        row -= part->weight.rows;
    float *values = r->rows + thread * r->cols;
    nb_weight_decode(values, &part->weight, row * r->cols, r->cols);
    return values;
}

static void measure_row(void *context, int64_t row, int thread)
{
    const rounding *r = context;
    r->row_maxima[row] = largest_of(decode_row(r, row, thread), r->cols);
}

static void round_row(void *context, int64_t row, int thread)
{
    const rounding *r = context;
    float *values = decode_row(r, row, thread);
    round_all(values, r->cols, r->scale);
    uint16_t *kept = (uint16_t *)r->linear->prepared + row * r->cols;
    for (int64_t i = 0; i < r->cols; i++)
        kept[i] = nb_bf16_from_float(values[i]);
}

static size_t prepared_bytes(nb_linear_sizes sizes)
{
    return (size_t)(sizes.output_count * sizes.input_count) * sizeof(uint16_t);
}

static size_t no_bytes(nb_linear_sizes sizes)
{
    (void)sizes;
    return 0;
}

static void prepare_base(nb_stream *s, const nb_linear *linear)
{
    nb_linear_sizes sizes = nb_sizes_of_linear(linear);
    int thread_count = s->device->thread_count;
    rounding r = {.linear = linear,
                  .cols = sizes.input_count,
                  .rows = nb_alloc((size_t)(thread_count * sizes.input_count), sizeof(float)),
                  .row_maxima = nb_alloc((size_t)sizes.output_count, sizeof(float))};
    nb_parallel_for(thread_count, sizes.output_count, measure_row, &r);
    r.scale = nb_fp8_scale(largest_of(r.row_maxima, sizes.output_count));
    nb_parallel_for(thread_count, sizes.output_count, round_row, &r);
    free(r.rows);
    free(r.row_maxima);
}

static void prepare_nothing(nb_stream *s, const nb_linear *linear)
{
    (void)s, (void)linear;
}

/* -- A pass -- */

static nb_linear with_weights(nb_linear linear, const uint16_t *values)
{
    for (int p = 0; p < linear.part_count; p++) {
        nb_weight *w = &linear.parts[p].weight;
        *w = (nb_weight){NB_WEIGHT_BF16, w->rows, w->cols, .values = values};
        values += w->rows * w->cols;
    }
    return linear;
}

static nb_linear base_of(const nb_linear *linear)
{
    nb_linear base = with_weights(*linear, linear->prepared);
    for (int p = 0; p < base.part_count; p++)
        base.parts[p] = (nb_linear_part){.weight = base.parts[p].weight};
    return base;
}

/* The caller frees its data, as that of the next. */
static nb_tensor new_like(nb_tensor t)
{
    return nb_matrix(nb_alloc((size_t)(t.rows * t.cols), sizeof(float)), NB_F32, t.rows, t.cols);
}

/* By way of bf16, in which a device holds them. */
static nb_tensor rounded_rows(nb_tensor x)
{
    nb_tensor y = new_like(x);
    for (int64_t t = 0; t < x.rows; t++) {
        float *row = nb_row(y, t);
        for (int64_t i = 0; i < x.cols; i++)
            row[i] = nb_bf16_to_float(nb_bf16_from_float(nb_row(x, t)[i]));
        round_all(row, x.cols, nb_fp8_scale(largest_of(row, x.cols)));
    }
    return y;
}

static void linear(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
                   const nb_linear *l, const nb_dropout *dropout)
{
    if (!l->prepared) {
        inner->linear(s, y, u, x, residual, l, dropout);
        return;
    }
    uint16_t *zeros = nb_alloc(prepared_bytes(nb_sizes_of_linear(l)), 1);
    nb_linear base = base_of(l), rest = with_weights(*l, zeros);
    nb_tensor rounded_x = rounded_rows(x), of_base = new_like(y);
    inner->linear(s, of_base, (nb_tensor){0}, rounded_x, residual, &base, &(nb_dropout){0});
    inner->linear(s, y, u, x, of_base, &rest, dropout);
    free(of_base.data);
    free(rounded_x.data);
    free(zeros);
}

static void linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                            const nb_linear *l, const nb_dropout *dropout)
{
    if (!l->prepared) {
        inner->linear_backward(s, dx, dy, x, u, l, dropout);
        return;
    }
    uint16_t *zeros = nb_alloc(prepared_bytes(nb_sizes_of_linear(l)), 1);
    nb_linear base = base_of(l), rest = with_weights(*l, zeros);
    inner->linear_backward(s, dx, dy, x, u, &rest, dropout);
    free(zeros);
    if (!dx.data)
        return;
    nb_tensor rounded_dy = rounded_rows(dy), of_base = new_like(dx);
    inner->linear_backward(s, of_base, rounded_dy, x, (nb_tensor){0}, &base, &(nb_dropout){0});
    for (int64_t t = 0; t < dx.rows; t++)
        for (int64_t i = 0; i < dx.cols; i++)
            nb_row(dx, t)[i] += nb_row(of_base, t)[i];
    free(of_base.data);
    free(rounded_dy.data);
}

const nb_kernels *nb_fp8_twin_of(const nb_kernels *exact)
{
    static const nb_preparation preparation = {prepared_bytes, no_bytes, prepare_base,
                                               prepare_nothing};
    static nb_kernels table;
    NB_ASSERT(exact->activation_dtype == NB_F32 && !exact->fusions && !exact->preparation);
    inner = exact;
    table = *exact;
    table.multiplies_in_fp8 = true;
    table.preparation = &preparation;
    table.linear = linear;
    table.linear_backward = linear_backward;
    return &table;
}
