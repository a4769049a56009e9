/* A product of two tensors. In bf16, a transposed left one must first have its rows paired into
 * words. It can be as wide as a vocabulary, so that is done for a band of its columns at a time. */
#include "kernels/cpu/operations.h"
#include "kernels/cpu/product.h"

enum { BAND_COLS = 2048 };

static int64_t scratch_floats(const nb_routines *routines, int64_t depth)
{
    return routines->dtype == NB_F32 ? 0 : NB_CEIL_DIV(depth, 2) * nb_scratch_stride(BAND_COLS);
}

nb_scratch_need nb_multiply_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    return (nb_scratch_need){.shared = scratch_floats(routines, limits->loss_row_count)};
}

static void multiply(const nb_stream *s, nb_tensor y, bool adds, nb_left left, nb_operand b)
{
    const nb_product product = {
        .out = y,
        .addend = adds ? y : (nb_tensor){0},
        .terms = {{.left = left,
                   .right = {.values = b.stored, .transposed = b.is_transposed},
                   .depth = b.is_transposed ? b.stored.cols : b.stored.rows}},
        .term_count = 1};
    nb_multiply(s, &product, 1);
}

void nb_cpu_multiply(nb_stream *s, nb_tensor y, bool adds, nb_operand a, nb_operand b)
{
    const nb_routines *routines = nb_routines_of(s);
    if (!a.is_transposed) {
        multiply(s, y, adds, nb_left_of(a.stored), b);
        return;
    }
    const nb_tensor room = {.data = nb_shared_scratch(s, scratch_floats(routines, a.stored.rows)),
                            .stride = nb_scratch_stride(BAND_COLS)};
    int64_t band_cols = routines->dtype == NB_F32 ? y.rows : BAND_COLS;
    for (int64_t first = 0; first < y.rows; first += band_cols) {
        int64_t count = NB_MIN(y.rows - first, band_cols);
        nb_tensor words = nb_words_of(routines, room, nb_tensor_cols(a.stored, first, count));
        multiply(s, nb_tensor_rows(y, first, count), adds, nb_left_transposed(words), b);
    }
}
