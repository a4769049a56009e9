#include "kernels/cuda/delta/operations.cuh"

namespace nb
{

bool check_delta_heads(nb_delta_heads, nb_error *)
{
    return true;
}

void convolve(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution)
{
    (void)s, (void)y, (void)x, (void)convolution;
}

void convolve_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                       const nb_convolution *convolution)
{
    (void)s, (void)dx, (void)dy, (void)x, (void)convolution;
}

void delta_rule(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                const nb_delta_rule *rule)
{
    (void)s, (void)o, (void)qkv, (void)gates, (void)rule;
}

void delta_rule_backward(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                         nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule)
{
    (void)s, (void)dqkv, (void)d_gates, (void)d_o, (void)qkv, (void)gates, (void)rule;
}

} // namespace nb
