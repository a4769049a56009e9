#include "kernels/plain/dora.h"

#include "kernels/host/host.h"
#include "kernels/plain/scalars.h"

void nb_plain_dora_scales(nb_stream *s, const nb_linear_part *part, nb_tensor products,
                          float factor)
{
    (void)s;
    const nb_dora *dora = &part->dora;
    for (int64_t o = 0; o < part->weight.rows; o++) {
        double squares = 0;
        for (int64_t i = 0; i < part->weight.cols; i++)
            squares += pow(weight_at(&part->weight, o, i), 2);
        for (int64_t k = 0; k < products.rows; k++)
            squares += (double)factor * nb_row(part->b, o)[k] * nb_row(products, k)[o];
        double inverse = squares <= 0 ? 0 : 1 / sqrt(squares);
        nb_row(dora->inverse_norms, 0)[o] = (float)inverse;
        nb_row(dora->scales, 0)[o] =
            squares <= 0 ? 1 : (float)(nb_row(dora->magnitudes, 0)[o] * inverse);
    }
}

void nb_plain_dora(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor residual,
                   const nb_linear_part *part, bool has_rest)
{
    (void)s;
    const float *scales = part->dora.scales.data;
    for (int64_t t = 0; t < y.rows; t++) {
        for (int64_t o = 0; o < y.cols; o++) {
            double rest = has_rest ? nb_row(y, t)[o] : 0, scaled = nb_row(z, t)[o] - rest;
            nb_row(z, t)[o] = (float)scaled;
            nb_row(y, t)[o] = (float)((residual.data ? nb_row(residual, t)[o] : 0) +
                                      (part->bias.format ? weight_at(&part->bias, 0, o) : 0) +
                                      (scales ? scales[o] : 1) * scaled + rest);
        }
    }
}

void nb_plain_dora_backward(nb_stream *s, nb_tensor dz, nb_tensor d_rest, nb_tensor dy, nb_tensor z,
                            const nb_dora *dora)
{
    (void)s;
    for (int64_t o = 0; o < dy.cols; o++) {
        double scale = nb_row(dora->scales, 0)[o], sum = 0;
        for (int64_t t = 0; t < dy.rows; t++) {
            double d = nb_row(dy, t)[o];
            sum += d * nb_row(z, t)[o];
            nb_row(dz, t)[o] = (float)(scale * d);
            if (d_rest.data)
                nb_row(d_rest, t)[o] = (float)((1 - scale) * d);
        }
        nb_row(dora->gradient, 0)[o] += (float)(sum * nb_row(dora->inverse_norms, 0)[o]);
    }
}
