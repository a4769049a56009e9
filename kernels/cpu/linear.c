/* Linear modules with LoRA, as products. In the four that have the rank for a side (u, du, dA and
 * dB), the rank is made the rows: the long side then fills the vectors, and the activations are the
 * packed operand, where dropout is applied. */
#include "kernels/cpu/operations.h"
#include "kernels/cpu/product.h"
#include "kernels/dropout.h"

static int64_t scratch_floats(int64_t rank, int64_t token_count, int64_t output_count)
{
    return rank *
           (NB_MAX_LINEAR_PARTS * nb_scratch_stride(token_count) + nb_scratch_stride(output_count));
}

nb_scratch_need nb_linear_need(const nb_kernel_limits *limits)
{
    return (nb_scratch_need){
        .shared = scratch_floats(limits->rank, limits->token_count, limits->feature_count)};
}

/* Room for part p's u^T or du^T, [r, T]. */
static nb_tensor hidden_scratch(const nb_stream *s, int p, int64_t rank, int64_t token_count)
{
    int64_t stride = nb_scratch_stride(token_count);
    float *data = nb_shared_scratch(s, (p + 1) * rank * stride) + p * rank * stride;
    return (nb_tensor){data, NB_F32, rank, token_count, stride};
}

/* Room, after those, for every part's dB^T side by side: [r, sum of O]. */
static nb_tensor b_gradient_scratch(const nb_stream *s, int64_t rank, nb_tensor dy)
{
    int64_t stride = nb_scratch_stride(dy.cols), end = scratch_floats(rank, dy.rows, dy.cols);
    return (nb_tensor){nb_shared_scratch(s, end) + end - rank * stride, NB_F32, rank, dy.cols,
                       stride};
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

static nb_product skinny_product(nb_tensor out, nb_left left, nb_right right)
{
    int64_t depth = right.transposed ? right.values.cols : right.values.rows;
    return (nb_product){.out = out,
                        .terms = {{.left = left, .right = right, .depth = depth}},
                        .term_count = 1,
                        .skinny = true};
}

static nb_tensor part_of_u(nb_tensor u, const nb_linear *linear, int p)
{
    int64_t rank = linear->parts[p].a.rows;
    return nb_tensor_cols(u, p * rank, rank);
}

/* u^T = A dropout(x)^T */
static void project_down(const nb_stream *s, nb_tensor u, nb_tensor x, const nb_linear *linear,
                         const nb_dropout *dropout)
{
    nb_product products[NB_MAX_LINEAR_PARTS];
    int count = 0;
    for (int p = 0; p < linear->part_count; p++) {
        const nb_linear_part *part = &linear->parts[p];
        if (!part->a.data)
            continue;
        nb_right input = {
            .values = x, .scale = 1, .mask = mask_of(dropout, part), .transposed = true};
        products[count] =
            skinny_product(hidden_scratch(s, p, part->a.rows, x.rows), nb_left_of(part->a), input);
        products[count++].out_transposed = part_of_u(u, linear, p);
    }
    nb_multiply(s, products, count);
}

void nb_cpu_linear(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
                   const nb_linear *linear, const nb_dropout *dropout)
{
    project_down(s, u, x, linear, dropout);

    /* y = residual + bias + x W^T + u (lora_scale B)^T */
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
        if (part->a.data)
            add_term(&products[p], (nb_term){.left = nb_left_of(part_of_u(u, linear, p)),
                                             .right = {.values = part->b,
                                                       .scale = linear->lora_scale,
                                                       .transposed = true},
                                             .depth = part->a.rows});
        col += width;
    }
    nb_multiply(s, products, linear->part_count);
}

/* du^T = B^T (lora_scale dy)^T, left in scratch, and dB^T = u^T (lora_scale dy). */
static void backward_through_b(const nb_stream *s, nb_tensor dy, nb_tensor u,
                               const nb_linear *linear)
{
    nb_product products[NB_MAX_PRODUCTS];
    int count = 0;
    int64_t col = 0;
    for (int p = 0; p < linear->part_count; col += linear->parts[p++].weight.rows) {
        const nb_linear_part *part = &linear->parts[p];
        if (!part->a.data)
            continue;
        int64_t rank = part->a.rows, width = part->weight.rows;
        nb_right scaled = {.values = nb_tensor_cols(dy, col, width), .scale = linear->lora_scale};
        products[count] =
            skinny_product(nb_tensor_cols(b_gradient_scratch(s, rank, dy), col, width),
                           nb_left_transposed(part_of_u(u, linear, p)), scaled);
        products[count++].out_transposed = part->b_gradient;
        scaled.transposed = true;
        products[count++] = skinny_product(hidden_scratch(s, p, rank, dy.rows),
                                           nb_left_transposed(part->b), scaled);
    }
    nb_multiply(s, products, count);
}

/* dx = the sum over parts of dy W + dropout(du A) */
static nb_product input_gradient(const nb_stream *s, nb_tensor dx, nb_tensor dy,
                                 const nb_linear *linear, const nb_dropout *dropout)
{
    nb_product product = {.out = dx};
    int64_t col = 0;
    for (int p = 0; p < linear->part_count; col += linear->parts[p++].weight.rows) {
        const nb_linear_part *part = &linear->parts[p];
        add_term(&product, (nb_term){.left = nb_left_of(nb_tensor_cols(dy, col, part->weight.rows)),
                                     .right = {.weight = &part->weight},
                                     .depth = part->weight.rows});
        if (part->a.data)
            add_term(&product, (nb_term){.left = nb_left_transposed(
                                             hidden_scratch(s, p, part->a.rows, dy.rows)),
                                         .right = {.values = part->a, .scale = 1},
                                         .depth = part->a.rows,
                                         .mask = mask_of(dropout, part)});
    }
    return product;
}

void nb_cpu_linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                            const nb_linear *linear, const nb_dropout *dropout)
{
    backward_through_b(s, dy, u, linear);

    /* dA = du^T dropout(x) */
    nb_product products[1 + NB_MAX_LINEAR_PARTS];
    int count = 0;
    for (int p = 0; p < linear->part_count; p++) {
        const nb_linear_part *part = &linear->parts[p];
        if (part->a.data)
            products[count++] = skinny_product(
                part->a_gradient, nb_left_of(hidden_scratch(s, p, part->a.rows, dy.rows)),
                (nb_right){.values = x, .scale = 1, .mask = mask_of(dropout, part)});
    }
    if (dx.data)
        products[count++] = input_gradient(s, dx, dy, linear, dropout);
    nb_multiply(s, products, count);
}
