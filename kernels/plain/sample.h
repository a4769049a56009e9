#pragma once

#include "kernels/kernels.h"

void nb_plain_sample(nb_stream *s, nb_tensor tokens, nb_tensor logits, int64_t vocab_size,
                     nb_tensor uniforms, const nb_sampler *sampler);
