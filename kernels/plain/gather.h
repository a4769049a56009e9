#pragma once

#include "kernels/kernels.h"

void nb_plain_gather_rows_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor rows);
