/* A linear is one product by its decoded weights, all parts at once, and one pass for what is added
 * to that: LoRA, bias and residual.
 *
 * That pass comes first where it can, as it then only writes, and the product adds to it behind its
 * own arithmetic. With a residual it comes last. The residual is large and lies exactly on bf16's
 * grid, so rounding it together with a small LoRA term alone would lose that term every time. */
#include "kernels/cuda/lora.cuh"
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/weights.cuh"

namespace nb
{
namespace
{

weight_stack stack_of(const nb_linear &linear)
{
    weight_stack stack;
    for (int p = 0; p < linear.part_count; p++)
        stack.add(&linear.parts[p].weight);
    return stack;
}

bool has_bias(const nb_linear &linear)
{
    for (int p = 0; p < linear.part_count; p++) {
        if (linear.parts[p].bias.format)
            return true;
    }
    return false;
}

/* y = x W^T, or y += that. */
void base_forward(nb_stream *s, arena &scratch, nb_tensor y, output mode, nb_tensor x,
                  const weight_stack &stack)
{
    void *room = take_slab_room(scratch, stack.rows, stack.cols);
    nb_tensor w;
    for (int64_t first = 0; first < stack.rows; first += w.rows) {
        w = load_slab(s, room, stack, first);
        w.rows = NB_MIN(w.rows, stack.rows - first); /* y has no room for the padding */
        multiply(s, nb_tensor_cols(y, first, w.rows), mode, {x}, transposed(w));
    }
}

/* dx = dy W, or dx += that. */
void base_backward(nb_stream *s, arena &scratch, nb_tensor dx, output mode, nb_tensor dy,
                   const weight_stack &stack)
{
    void *room = take_slab_room(scratch, stack.rows, stack.cols);
    nb_tensor w;
    for (int64_t first = 0; first < stack.rows; first += w.rows) {
        w = load_slab(s, room, stack, first);
        multiply(s, dx, first == 0 ? mode : output::add, {nb_tensor_cols(dy, first, w.rows)}, {w});
    }
}

void write_output_addends(nb_stream *s, nb_tensor y, output mode, nb_tensor residual,
                          const nb_linear &linear, const lora &adapter)
{
    int64_t first = 0;
    for (int p = 0; p < linear.part_count; p++) {
        int64_t count = linear.parts[p].weight.rows;
        addends a = adapter.output_addends(p);
        a.bias = linear.parts[p].bias;
        if (residual.data)
            a.residual = nb_tensor_cols(residual, first, count);
        write_addends(s, nb_tensor_cols(y, first, count), mode, a);
        first += count;
    }
}

} // namespace

size_t linear_scratch_bytes(const nb_kernel_limits &limits)
{
    arena layer, head;
    lora::take_most(layer, limits);
    take_slab_room(layer, limits.feature_count, limits.feature_count);
    take_slab_room(head, limits.vocab_size, limits.hidden_size);
    return NB_MAX(layer.used_bytes(), head.used_bytes());
}

void linear(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
            const nb_linear *linear, const nb_dropout *dropout)
{
    /* An fp32 y is for logits, and as wide as any vocabulary. */
    if (x.rows == 0 || !require_vectors(s, "linear", {x, y.dtype == NB_F32 ? nb_tensor{} : y}))
        return;
    arena scratch(s);
    const lora adapter(s, scratch, *linear, *dropout, x);
    adapter.forward(u);

    bool addends_first = !residual.data && (adapter.is_present() || has_bias(*linear));
    if (addends_first)
        write_output_addends(s, y, output::replace, residual, *linear, adapter);
    base_forward(s, scratch, y, addends_first ? output::add : output::replace, x,
                 stack_of(*linear));
    if (residual.data)
        write_output_addends(s, y, output::add, residual, *linear, adapter);
}

void linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                     const nb_linear *linear, const nb_dropout *dropout)
{
    if (!require_vectors(s, "linear_backward", {dx, dy, x}))
        return;
    NB_ASSERT(x.rows > 0);
    arena scratch(s);
    const lora adapter(s, scratch, *linear, *dropout, x);
    adapter.backward(dy, u);
    if (!dx.data)
        return;

    if (adapter.is_present())
        write_addends(s, dx, output::replace, adapter.input_gradient_addends());
    base_backward(s, scratch, dx, adapter.is_present() ? output::add : output::replace, dy,
                  stack_of(*linear));
}

} // namespace nb
