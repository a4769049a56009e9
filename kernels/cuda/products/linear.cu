/* A linear is one product by its decoded weights, all parts at once. Where x and dy have columns to
 * spare, the LoRA is folded into that product, which also adds to the residual:
 *
 *   y = residual + [x u] [W sB]^T          dx = [dy du] [W; A]
 *
 * Otherwise a pass of its own makes the addends: LoRA, bias and residual. In FP8 that pass also
 * applies the scales, as not every card's cuBLAS can scale a product row by row. */
#include "kernels/cuda/products/few_rows.cuh"
#include "kernels/cuda/products/fp8_weights.cuh"
#include "kernels/cuda/products/lora.cuh"
#include "kernels/cuda/products/operations.cuh"
#include "kernels/cuda/products/product.cuh"
#include "kernels/cuda/products/slabs.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

bool has_bias(const nb_linear &linear)
{
    for (int p = 0; p < linear.part_count; p++) {
        if (linear.parts[p].bias.format)
            return true;
    }
    return false;
}

nb_tensor widened(nb_tensor t, int64_t more_cols)
{
    t.cols += more_cols;
    NB_ASSERT(t.cols <= t.stride);
    return t;
}

/* [T, R], for u or du: beside t if the LoRA is to be folded in. */
nb_tensor take_ranks(arena &scratch, nb_tensor t, bool folds, const prepared_linear &l)
{
    return folds ? nb_tensor_cols(t, t.cols, l.rank_count())
                 : scratch.take(NB_BF16, t.rows, l.rank_count());
}

/* y = scale * x stack^T, or y += that. */
void multiply_by_rows(nb_stream *s, nb_tensor y, output mode, nb_tensor x,
                      const weight_stack &stack, float scale = 1)
{
    nb_tensor w;
    for (int64_t first = 0; first < stack.rows; first += w.rows) {
        w = next_slab(s, stack, first);
        w.rows = NB_MIN(w.rows, stack.rows - first); /* y has no room for the padding */
        nb_tensor part = nb_tensor_cols(y, first, w.rows);
        multiply(s, part, mode == output::add ? part : nb_tensor{}, {x}, transposed(w), scale);
    }
}

/* The same product, made before the addends, which a later pass adds to y. */
void multiply_before_addends(nb_stream *s, nb_tensor y, nb_tensor x, const weight_stack &stack)
{
    multiply_by_rows(s, y, output::replace, x, stack, y.dtype == NB_BF16 ? 1 / OFF_GRID_FACTOR : 1);
}

/* -- Forward -- */

void make_input_in_steps(nb_stream *s, arena &scratch, const linear_input &input,
                         const origin &from, const prepared_linear &l, const nb_dropout &dropout)
{
    if (from.norm)
        rms_norm(s, input.x, from.source, {}, from.norm, from.eps);
    else if (from.is_glu())
        run_glu(s, input.x, from.as_glu());
    if (l.adapted_count > 0)
        make_u(s, scratch, input, l, dropout);
    if (input.fp8_x.scales)
        encode_rows(s, input.fp8_x, input.x);
}

/* Of each part. They leave out the LoRA if `packed_u` is absent. */
struct part_addends {
    addends of[NB_MAX_LINEAR_PARTS];

    part_addends(const prepared_linear &l, nb_tensor residual, nb_tensor packed_u,
                 fp8_scales scales = {})
    {
        int64_t first = 0;
        for (int p = 0; p < l.given.part_count; first += l.given.parts[p++].weight.rows) {
            of[p] = packed_u.data ? output_addends(packed_u, p, l) : addends{};
            of[p].bias = l.given.parts[p].bias;
            of[p].scales_of_y = scales;
            if (residual.data)
                of[p].residual = nb_tensor_cols(residual, first, l.given.parts[p].weight.rows);
        }
    }

    void write(nb_stream *s, nb_tensor y, output mode, const nb_linear &linear) const
    {
        int64_t first = 0;
        for (int p = 0; p < linear.part_count; first += linear.parts[p++].weight.rows)
            write_addends(s, nb_tensor_cols(y, first, linear.parts[p].weight.rows), mode, of[p]);
    }
};

/* The addends of some of a part's outputs, which have no residual. */
addends columns_of(addends a, int64_t first, int64_t count)
{
    if (a.bias.format) {
        a.bias.values =
            static_cast<const char *>(a.bias.values) + first * nb_weight_bits(a.bias.format) / 8;
        a.bias.cols = count;
    }
    for (int i = 0; i < a.term_count; i++)
        a.terms[i].right = nb_tensor_rows(a.terms[i].right, first, count);
    return a;
}

/* The product starts from the residual or from the bias. Both at once would round a small bias
 * away. */
void forward_folded(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                    const prepared_linear &l)
{
    if (has_bias(l.given))
        part_addends(l, {}, {}).write(s, y, output::replace, l.given);
    const nb_tensor start = has_bias(l.given) ? y : residual;
    nb_tensor w;
    for (int64_t first = 0; first < l.weights.rows; first += w.rows) {
        w = next_slab(s, l.weights, first);
        if (!l.weights.kept) {
            rearrangements margin;
            l.place_b_beside(margin, w, first);
            rearrange(s, margin);
        }
        multiply(s, nb_tensor_cols(y, first, w.rows),
                 start.data ? nb_tensor_cols(start, first, w.rows) : start,
                 {widened(x, l.rank_count())}, transposed(widened(w, l.rank_count())));
    }
}

/* The addends come first where they can, as their pass then only writes, and the product adds to
 * them behind its own arithmetic. With a residual they come last. That is large and lies exactly on
 * bf16's grid, so rounding it together with a small LoRA term alone would lose the term. */
void forward_apart(nb_stream *s, nb_tensor y, const linear_input &input, nb_tensor residual,
                   const prepared_linear &l)
{
    const part_addends rest(l, residual, input.packed_u);
    if (residual.data) {
        multiply_before_addends(s, y, input.x, l.weights);
        rest.write(s, y, output::add, l.given);
    } else if (l.adapted_count > 0 || has_bias(l.given)) {
        rest.write(s, y, output::replace, l.given);
        multiply_by_rows(s, y, output::add, input.x, l.weights);
    } else {
        multiply_by_rows(s, y, output::replace, input.x, l.weights);
    }
}

void forward_few_rows(nb_stream *s, arena scratch, nb_tensor y, const linear_input &input,
                      nb_tensor residual, const prepared_linear &l)
{
    const bool has_addends = residual.data || l.adapted_count > 0 || has_bias(l.given);
    multiply_few_rows(s, scratch, y, input.x, l.weights,
                      has_addends && y.dtype == NB_BF16 ? 1 / OFF_GRID_FACTOR : 1);
    if (has_addends)
        part_addends(l, residual, input.packed_u).write(s, y, output::add, l.given);
}

linear_input take_input(nb_stream *s, arena &scratch, nb_tensor u, nb_tensor x, const origin &from,
                        bool folds, const prepared_linear &l, const nb_dropout &dropout)
{
    const linear_input input = {x, take_ranks(scratch, x, folds, l), u,
                                l.weight_scale ? nb_cuda_take_fp8_rows(&scratch, x.rows, x.cols)
                                               : fp8_rows{}};
    if (l.has_low_rank())
        make_input(s, input, from, l, dropout);
    else
        make_input_in_steps(s, scratch, input, from, l, dropout);
    return input;
}

/* y = the product of the FP8 codes. Returns the scales and addends that are yet to be applied. */
part_addends multiply_in_fp8(nb_stream *s, nb_tensor y, const linear_input &input,
                             nb_tensor residual, const prepared_linear &l)
{
    multiply_before_addends(s, y, input.fp8_x.codes, l.weights);
    return {l, residual, input.packed_u, {input.fp8_x.scales, l.weight_scale}};
}

void forward(nb_stream *s, arena scratch, nb_tensor y, nb_tensor u, nb_tensor x, const origin &from,
             nb_tensor residual, const nb_linear &linear, const nb_dropout &dropout)
{
    /* An fp32 y is for logits, and as wide as any vocabulary. */
    bool is_logits = y.dtype == NB_F32;
    if (x.rows == 0 || !require_vectors(s, "linear", {x, from.source, is_logits ? nb_tensor{} : y}))
        return;
    const prepared_linear l(s, linear);
    NB_ASSERT(!(is_logits && l.weight_scale));
    const bool has_few_rows = suits_few_rows(s, x, l.weights);
    bool folds = l.can_fold && !is_logits && !has_few_rows && !(residual.data && has_bias(linear));
    const linear_input input = take_input(s, scratch, u, x, from, folds, l, dropout);
    if (l.weight_scale)
        multiply_in_fp8(s, y, input, residual, l).write(s, y, output::add, linear);
    else if (has_few_rows)
        forward_few_rows(s, scratch, y, input, residual, l);
    else if (folds)
        forward_folded(s, y, x, residual, l);
    else
        forward_apart(s, y, input, residual, l);
}

/* -- Backward -- */

/* dx = dy W, or dx += that. If it folds, A goes below the last slab, as du lies after dy. */
void multiply_by_columns(nb_stream *s, nb_tensor dx, output mode, nb_tensor dy, bool folds,
                         const prepared_linear &l)
{
    nb_tensor w;
    for (int64_t first = 0; first < l.weights.rows; first += w.rows) {
        w = next_slab(s, l.weights, first);
        if (folds && first + w.rows == l.weights.rows) {
            if (!l.weights.kept) {
                rearrangements margin;
                l.place_a_below(margin, w);
                rearrange(s, margin);
            }
            w.rows += l.rank_count();
        }
        multiply(s, dx, mode == output::add || first > 0 ? dx : nb_tensor{},
                 {nb_tensor_cols(dy, first, w.rows)}, {w});
    }
}

glu_gradients in_place(const glu_inputs &in, nb_tensor y)
{
    return {in.gate, in.up, y};
}

/* Takes dx on through what x was made by: a norm adds to `gradient`, and a GLU works in place. Only
 * dA needs x, so that kernel makes it again on its way, unless it is absent. */
void go_back(nb_stream *s, nb_tensor gradient, nb_tensor x, nb_tensor dx, const origin &from)
{
    if (from.norm)
        rms_norm_both_ways(s, gradient, x, dx, from.source, gradient, from.norm, from.eps);
    else if (from.is_glu())
        run_glu_backward(s, in_place(from.as_glu(), x), dx, from.as_glu());
}

void backward(nb_stream *s, nb_tensor gradient, nb_tensor dx, nb_tensor dy, nb_tensor x,
              const origin &from, nb_tensor u, const nb_linear &linear, const nb_dropout &dropout)
{
    if (!require_vectors(s, "linear_backward", {gradient, dx, dy, x}))
        return;
    NB_ASSERT(x.rows > 0);
    const prepared_linear l(s, linear);
    const bool is_adapted = l.adapted_count > 0;
    /* Dropout masks du A but not dy W, so with dropout the two cannot share one product. */
    const bool folds = l.can_fold && dropout.probability == 0;
    const nb_tensor wanted_x = is_adapted ? x : nb_tensor{};
    arena scratch(s);
    const nb_tensor du = take_ranks(scratch, dy, folds, l);
    if (is_adapted)
        make_du_and_db(s, scratch, du, dy, u, l);

    addends low_rank = input_addends(du, l, dropout);
    if (dx.data && l.weight_scale) {
        const fp8_rows fp8_dy = nb_cuda_take_fp8_rows(&scratch, dy.rows, dy.cols);
        encode_rows(s, fp8_dy, dy);
        multiply_before_addends(s, dx, fp8_dy.codes, l.transposed_weights);
        low_rank.scales_of_y = {fp8_dy.scales, l.weight_scale};
        if (from.is_glu()) {
            add_through_glu(s, in_place(from.as_glu(), wanted_x), dx, from.as_glu(), low_rank);
        } else {
            write_addends(s, dx, output::add, low_rank);
            go_back(s, gradient, wanted_x, dx, from);
        }
    } else if (dx.data) {
        bool addends_first = is_adapted && !folds;
        if (addends_first)
            write_addends(s, dx, output::replace, low_rank);
        multiply_by_columns(s, dx, addends_first ? output::add : output::replace, dy, folds, l);
        go_back(s, gradient, wanted_x, dx, from);
    }
    if (is_adapted)
        make_da(s, scratch, du, x, l, dropout);
}

} // namespace

void linear(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
            const nb_linear *linear, const nb_dropout *dropout)
{
    forward(s, arena(s), y, u, x, {}, residual, *linear, *dropout);
}

void norm_linear(nb_stream *s, const nb_norm_linear *t)
{
    forward(s, arena(s), t->y, t->u, t->n, {t->x, &t->norm, t->eps}, {}, t->linear, t->dropout);
}

void glu_linear(nb_stream *s, const nb_glu_linear *t)
{
    forward(s, arena(s), t->y, t->u, t->m, {t->gate_up, nullptr, 0, t->activation}, t->residual,
            t->linear, t->dropout);
}

/* In FP8, gate and up get their addends on their way into the GLU, which saves a pass over them. */
void mlp(nb_stream *s, const nb_norm_linear *gate_up, const nb_glu_linear *down)
{
    const prepared_linear first(s, gate_up->linear), second(s, down->linear);
    if (!(first.weight_scale && first.has_low_rank() && second.has_low_rank())) {
        norm_linear(s, gate_up);
        glu_linear(s, down);
    } else if (require_vectors(s, "linear", {gate_up->x, gate_up->n, gate_up->y})) {
        const origin normed = {gate_up->x, &gate_up->norm, gate_up->eps};
        arena scratch(s);
        const linear_input input =
            take_input(s, scratch, gate_up->u, gate_up->n, normed, false, first, gate_up->dropout);
        part_addends pending = multiply_in_fp8(s, gate_up->y, input, {}, first);
        if (gate_up->linear.part_count == 1) { /* one module makes both, as in Phi */
            pending.of[1] = columns_of(pending.of[0], down->m.cols, down->m.cols);
            pending.of[0] = columns_of(pending.of[0], 0, down->m.cols);
        }
        forward(s, scratch, down->y, down->u, down->m,
                {down->gate_up, nullptr, 0, down->activation, pending.of}, down->residual,
                down->linear, down->dropout);
    }
}

void linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                     const nb_linear *linear, const nb_dropout *dropout)
{
    backward(s, {}, dx, dy, x, {}, u, *linear, *dropout);
}

void norm_linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dn, nb_tensor dy,
                          const nb_norm_linear *t)
{
    backward(s, dx, dn, dy, t->n, {t->x, &t->norm, t->eps}, t->u, t->linear, t->dropout);
}

void glu_linear_backward(nb_stream *s, nb_tensor dm, nb_tensor dy, const nb_glu_linear *t)
{
    backward(s, {}, dm, dy, t->m, {t->gate_up, nullptr, 0, t->activation}, t->u, t->linear,
             t->dropout);
}

} // namespace nb
