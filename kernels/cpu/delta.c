#include "kernels/cpu/delta.h"

nb_scratch_need nb_delta_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    (void)routines, (void)limits;
    return (nb_scratch_need){0};
}

void nb_cpu_convolve(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution)
{
    (void)s, (void)y, (void)x, (void)convolution;
}

void nb_cpu_convolve_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                              const nb_convolution *convolution)
{
    (void)s, (void)dx, (void)dy, (void)x, (void)convolution;
}

void nb_cpu_delta_rule(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                       const nb_delta_rule *rule)
{
    (void)s, (void)o, (void)qkv, (void)gates, (void)rule;
}

void nb_cpu_delta_rule_backward(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                                nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule)
{
    (void)s, (void)dqkv, (void)d_gates, (void)d_o, (void)qkv, (void)gates, (void)rule;
}
