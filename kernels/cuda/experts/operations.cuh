/* The table's mixture of experts. kernels.h says what each does. */
#pragma once

#include "kernels/cuda/runtime/stream.cuh"

namespace nb
{

/* A stream must not be opened for limits that fail this. Those without experts pass. */
bool check_experts(const nb_kernel_limits &limits, nb_error *err);

void route(nb_stream *s, const nb_routing *routing, const nb_router *router);
void route_backward(nb_stream *s, nb_tensor dx, nb_tensor residual, nb_tensor d_weights,
                    const nb_routing *routing, const nb_router *router);
void experts(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_routing *routing,
             const nb_experts *e);
void experts_backward(nb_stream *s, nb_tensor dx, nb_tensor d_weights, nb_tensor dy, nb_tensor x,
                      const nb_routing *routing, const nb_experts *e);
void add_gated(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor x, const nb_weight *w);
void add_gated_backward(nb_stream *s, nb_tensor dz, nb_tensor dx, nb_tensor dy, nb_tensor z,
                        nb_tensor x, const nb_weight *w);

} // namespace nb
