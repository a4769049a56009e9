/* The CPU table's mixture of experts. */
#pragma once

#include "kernels/cpu/stream.h"

/* router.c */
nb_scratch_need nb_router_need(const nb_kernel_limits *limits);
void nb_cpu_route(nb_stream *s, const nb_routing *routing, const nb_router *router);
void nb_cpu_route_backward(nb_stream *s, nb_tensor dx, nb_tensor residual, nb_tensor d_weights,
                           const nb_routing *routing, const nb_router *router);
void nb_cpu_add_gated(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor x, const nb_weight *w);
void nb_cpu_add_gated_backward(nb_stream *s, nb_tensor dz, nb_tensor dx, nb_tensor dy, nb_tensor z,
                               nb_tensor x, const nb_weight *w);

/* experts.c */
nb_scratch_need nb_experts_need(const nb_routines *routines, const nb_kernel_limits *limits);
void nb_cpu_experts(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                    const nb_routing *routing, const nb_experts *experts);
void nb_cpu_experts_backward(nb_stream *s, nb_tensor dx, nb_tensor d_weights, nb_tensor dy,
                             nb_tensor x, const nb_routing *routing, const nb_experts *experts);
