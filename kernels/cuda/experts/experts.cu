#include "kernels/cuda/experts/operations.cuh"

namespace nb
{

bool check_experts(const nb_kernel_limits &, nb_error *)
{
    return true;
}

void route(nb_stream *s, const nb_routing *routing, const nb_router *router)
{
    (void)s, (void)routing, (void)router;
}

void route_backward(nb_stream *s, nb_tensor dx, nb_tensor residual, nb_tensor d_weights,
                    const nb_routing *routing, const nb_router *router)
{
    (void)s, (void)dx, (void)residual, (void)d_weights, (void)routing, (void)router;
}

void experts(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_routing *routing,
             const nb_experts *e)
{
    (void)s, (void)y, (void)x, (void)residual, (void)routing, (void)e;
}

void experts_backward(nb_stream *s, nb_tensor dx, nb_tensor d_weights, nb_tensor dy, nb_tensor x,
                      const nb_routing *routing, const nb_experts *e)
{
    (void)s, (void)dx, (void)d_weights, (void)dy, (void)x, (void)routing, (void)e;
}

void add_gated(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor x, const nb_weight *w)
{
    (void)s, (void)y, (void)z, (void)x, (void)w;
}

void add_gated_backward(nb_stream *s, nb_tensor dz, nb_tensor dx, nb_tensor dy, nb_tensor z,
                        nb_tensor x, const nb_weight *w)
{
    (void)s, (void)dz, (void)dx, (void)dy, (void)z, (void)x, (void)w;
}

} // namespace nb
