/* Linear modules with LoRA, as products. In the four that have the rank for a side (u, du, dA and
 * dB), the rank is made the rows: the long side then fills the vectors, and the activations are the
 * packed operand, where dropout is applied. */
#include "kernels/cpu/operations.h"
#include "kernels/cpu/product.h"
#include "kernels/dropout.h"

/* Of r by T, for each part. In fp32, u and du serve as operands where they lie. */
static int64_t hidden_matrix_count(const nb_routines *routines)
{
    return routines->dtype == NB_F32 ? 1 : 2;
}

/* Those matrices, and then two of r by the sum of O. */
static int64_t scratch_floats(const nb_routines *routines, int64_t rank, int64_t token_count,
                              int64_t output_count)
{
    return rank *
           (NB_MAX_LINEAR_PARTS * hidden_matrix_count(routines) * nb_scratch_stride(token_count) +
            2 * nb_scratch_stride(output_count));
}

nb_scratch_need nb_linear_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    return (nb_scratch_need){.shared = scratch_floats(routines, limits->rank, limits->token_count,
                                                      limits->feature_count)};
}

/* One adapted part's share of it, all fp32. */
typedef struct {
    nb_tensor hidden_t;     /* [r, T]: u^T or du^T */
    nb_tensor hidden;       /* [T, r]: u, or its words. In fp32, in the place of the last */
    nb_tensor du_words;     /* [r, T], in the place of the last */
    nb_tensor b_gradient_t; /* [r, O] */
    nb_tensor b_words;      /* [O, r] */
} part_scratch;

/* `y` is the linear's output or its gradient. */
static part_scratch scratch_of(const nb_stream *s, const nb_linear *linear, int p, nb_tensor y)
{
    int64_t r = linear->parts[p].a.rows, width = linear->parts[p].weight.rows, col = 0;
    for (int before = 0; before < p; before++)
        col += linear->parts[before].weight.rows;
    float *all = nb_shared_scratch(s, scratch_floats(nb_routines_of(s), r, y.rows, y.cols));
    int64_t stride = nb_scratch_stride(y.rows), wide_stride = nb_scratch_stride(y.cols);
    int64_t own_floats = hidden_matrix_count(nb_routines_of(s)) * r * stride;
    float *own = all + own_floats * p, *last = own + own_floats - r * stride;
    float *wide = all + own_floats * NB_MAX_LINEAR_PARTS;
    return (part_scratch){
        .hidden_t = {own, NB_F32, r, y.rows, stride},
        .hidden = nb_matrix(last, NB_F32, y.rows, r),
        .du_words = {last, NB_F32, r, y.rows, stride},
        .b_gradient_t = {wide + col, NB_F32, r, width, wide_stride},
        .b_words = nb_matrix(wide + r * (wide_stride + col), NB_F32, width, r),
    };
}

static nb_mask mask_of(const nb_dropout *dropout, const nb_linear_part *part)
{
    if (dropout->probability == 0)
        return (nb_mask){0};
    return (nb_mask){dropout->token_keys.data, part->dropout_site,
                     nb_dropout_threshold(dropout->probability), 1 / (1 - dropout->probability)};
}

static void add_term(nb_product *product, nb_term term)
{
    product->terms[product->term_count++] = term;
}

static nb_product skinny_product(nb_tensor out, float scale, nb_left left, nb_right right)
{
    int64_t depth = right.transposed ? right.values.cols : right.values.rows;
    return (nb_product){.out = out,
                        .terms = {{.left = left, .right = right, .depth = depth}},
                        .term_count = 1,
                        .skinny = true,
                        .scale = scale};
}

static nb_tensor part_of_u(nb_tensor u, const nb_linear *linear, int p)
{
    int64_t rank = linear->parts[p].a.rows;
    return nb_tensor_cols(u, p * rank, rank);
}

/* u^T = A dropout(x)^T, and from it u, which in bf16 waits in scratch to be rounded. */
static void project_down(const nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x,
                         const nb_linear *linear, const nb_dropout *dropout)
{
    nb_product products[NB_MAX_LINEAR_PARTS];
    int count = 0;
    for (int p = 0; p < linear->part_count; p++) {
        const nb_linear_part *part = &linear->parts[p];
        if (!part->a.data)
            continue;
        nb_right input = {.values = x, .mask = mask_of(dropout, part), .transposed = true};
        part_scratch scratch = scratch_of(s, linear, p, y);
        products[count] = skinny_product(scratch.hidden_t, 1, nb_left_of(part->a), input);
        products[count++].out_transposed =
            u.dtype == NB_F32 ? part_of_u(u, linear, p) : scratch.hidden;
    }
    nb_multiply(s, products, count);
}

/* Finishes u, and leaves lora_scale u in `hidden`, in the same dtype. */
static nb_tensor keep_and_scale(nb_stream *s, nb_tensor u, nb_tensor hidden, float lora_scale)
{
    if (u.dtype == NB_F32)
        nb_cpu_copy(s, hidden, u);
    else
        nb_cpu_copy(s, u, hidden);
    nb_routines_of(s)->scale(hidden.data, hidden.data, lora_scale, hidden.rows * hidden.cols);
    return nb_narrow_in_place(nb_routines_of(s), hidden);
}

void nb_cpu_linear(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
                   const nb_linear *linear, const nb_dropout *dropout)
{
    project_down(s, y, u, x, linear, dropout);

    /* y = residual + bias + x W^T + (lora_scale u) B^T */
    nb_product products[NB_MAX_LINEAR_PARTS];
    int64_t col = 0;
    for (int p = 0; p < linear->part_count; p++) {
        const nb_linear_part *part = &linear->parts[p];
        int64_t width = part->weight.rows;
        products[p] = (nb_product){
            .out = nb_tensor_cols(y, col, width),
            .addend = residual.data ? nb_tensor_cols(residual, col, width) : residual,
            .bias = part->bias.format ? &part->bias : NULL,
        };
        add_term(&products[p], (nb_term){.left = nb_left_of(x),
                                         .right = {.weight = &part->weight, .transposed = true},
                                         .depth = x.cols});
        if (part->a.data) {
            nb_tensor scaled_u = keep_and_scale(
                s, part_of_u(u, linear, p), scratch_of(s, linear, p, y).hidden, linear->lora_scale);
            add_term(&products[p], (nb_term){.left = nb_left_of(scaled_u),
                                             .right = {.values = part->b, .transposed = true},
                                             .depth = part->a.rows});
        }
        col += width;
    }
    nb_multiply(s, products, linear->part_count);
}

/* du^T = lora_scale B^T dy^T, left in scratch, and dB^T = lora_scale u^T dy. */
static void backward_through_b(const nb_stream *s, nb_tensor dy, nb_tensor u,
                               const nb_linear *linear)
{
    const nb_routines *routines = nb_routines_of(s);
    nb_product products[2 * NB_MAX_LINEAR_PARTS];
    int count = 0;
    int64_t col = 0;
    for (int p = 0; p < linear->part_count; col += linear->parts[p++].weight.rows) {
        const nb_linear_part *part = &linear->parts[p];
        if (!part->a.data)
            continue;
        part_scratch scratch = scratch_of(s, linear, p, dy);
        nb_tensor u_words = nb_words_of(routines, scratch.hidden, part_of_u(u, linear, p));
        nb_tensor b_words = nb_words_of(routines, scratch.b_words, part->b);
        nb_right own_dy = {.values = nb_tensor_cols(dy, col, part->weight.rows)};
        products[count] = skinny_product(scratch.b_gradient_t, linear->lora_scale,
                                         nb_left_transposed(u_words), own_dy);
        products[count++].out_transposed = part->b_gradient;
        own_dy.transposed = true;
        products[count++] = skinny_product(scratch.hidden_t, linear->lora_scale,
                                           nb_left_transposed(b_words), own_dy);
    }
    nb_multiply(s, products, count);
}

void nb_cpu_linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                            const nb_linear *linear, const nb_dropout *dropout)
{
    backward_through_b(s, dy, u, linear);

    /* dA = du^T dropout(x), and dx = the sum over parts of dy W + dropout(du A) */
    const nb_routines *routines = nb_routines_of(s);
    nb_product products[NB_MAX_LINEAR_PARTS + 1], input_gradient = {.out = dx};
    int count = 0;
    int64_t col = 0;
    for (int p = 0; p < linear->part_count; col += linear->parts[p++].weight.rows) {
        const nb_linear_part *part = &linear->parts[p];
        add_term(&input_gradient,
                 (nb_term){.left = nb_left_of(nb_tensor_cols(dy, col, part->weight.rows)),
                           .right = {.weight = &part->weight},
                           .depth = part->weight.rows});
        if (!part->a.data)
            continue;
        part_scratch scratch = scratch_of(s, linear, p, dy);
        nb_mask mask = mask_of(dropout, part);
        nb_tensor du_words = nb_words_of(routines, scratch.du_words, scratch.hidden_t);
        nb_tensor du_t = nb_narrow_in_place(routines, scratch.hidden_t);
        add_term(&input_gradient, (nb_term){.left = nb_left_transposed(du_words),
                                            .right = {.values = part->a},
                                            .depth = part->a.rows,
                                            .mask = mask});
        products[count++] = skinny_product(part->a_gradient, 1, nb_left_of(du_t),
                                           (nb_right){.values = x, .mask = mask});
    }
    if (dx.data)
        products[count++] = input_gradient;
    nb_multiply(s, products, count);
}
