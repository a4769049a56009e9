/* The plain table's entries for DoRA. */
#pragma once

#include "kernels/kernels.h"

void nb_plain_dora_scales(nb_stream *s, const nb_linear_part *part, nb_tensor products,
                          float factor);
void nb_plain_dora(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor residual,
                   const nb_linear_part *part, bool has_rest);
void nb_plain_dora_backward(nb_stream *s, nb_tensor dz, nb_tensor d_rest, nb_tensor dy, nb_tensor z,
                            const nb_dora *dora);
