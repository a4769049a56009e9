#include "kernels/cpu/operands.h"
#include "kernels/cpu/operations.h"

enum { PIECE_COLS = 256 };

/* A pass calls it once or twice, so one thread will do. */
void nb_cpu_gather_rows_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor rows)
{
    const nb_routines *routines = nb_routines_of(s);
    for (int64_t t = 0, first = 0, end = 0; t < dx.rows; t++, first = end) {
        while (end < dy.rows && nb_index_at(rows, end) == t)
            end++;
        for (int64_t col = 0; col < dx.cols; col += PIECE_COLS) {
            int64_t count = NB_MIN(dx.cols - col, PIECE_COLS);
            float sums[PIECE_COLS] = {0}, values[PIECE_COLS];
            for (int64_t i = first; i < end; i++) {
                nb_load_row(routines, values, nb_tensor_cols(dy, col, count), i);
                routines->add(sums, sums, values, count);
            }
            nb_store_row(routines, nb_tensor_cols(dx, col, count), t, sums);
        }
    }
}
