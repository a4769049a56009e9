#include "kernels/plain/gather.h"

#include "kernels/host/host.h"

void nb_plain_gather_rows_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor rows)
{
    (void)s;
    for (int64_t t = 0; t < dx.rows; t++)
        memset(nb_row(dx, t), 0, (size_t)dx.cols * sizeof(float));
    for (int64_t i = 0; i < dy.rows; i++)
        for (int64_t col = 0; col < dy.cols; col++)
            nb_row(dx, nb_index_at(rows, i))[col] += nb_row(dy, i)[col];
}
