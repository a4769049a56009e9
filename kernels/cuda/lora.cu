#include "kernels/cuda/lora.cuh"

namespace nb
{
namespace
{

/* Bounds the memory of dropout(x). Fixed, as it sets the order in which dA is summed. */
constexpr int64_t DROPOUT_CHUNK_TOKENS = 2048;

lora_scratch take_lora_scratch(arena &scratch, int64_t token_count, int64_t input_count,
                               int64_t output_count, int64_t padded_rank, int part_count)
{
    int64_t ranks = padded_rank * part_count;
    return {
        .a_transposed = scratch.take(NB_BF16, input_count, ranks),
        .b = scratch.take(NB_BF16, output_count, padded_rank),
        .u = scratch.take(NB_BF16, token_count, ranks),
        .du = scratch.take(NB_BF16, token_count, ranks),
        .a_gradient = scratch.take(NB_F32, ranks, input_count),
        .b_gradient = scratch.take(NB_F32, output_count, padded_rank),
        .dropped = scratch.take(NB_BF16, NB_MIN(token_count, DROPOUT_CHUNK_TOKENS), input_count),
    };
}

} // namespace

void lora::take_most(arena &scratch, const nb_kernel_limits &limits)
{
    if (limits.rank > 0)
        take_lora_scratch(scratch, limits.token_count, limits.feature_count, limits.feature_count,
                          NB_ROUND_UP(limits.rank, RANK_MULTIPLE), NB_MAX_LINEAR_PARTS);
}

lora::lora(nb_stream *s, arena &scratch, const nb_linear &linear, const nb_dropout &dropout,
           nb_tensor x)
    : s_(s), dropout_(dropout), x_(x), scale_(linear.lora_scale),
      kept_scale_(1 / (1 - dropout.probability))
{
    int64_t first_output = 0, b_rows = 0;
    for (int index = 0; index < linear.part_count; index++) {
        const nb_linear_part &part = linear.parts[index];
        if (part.a.data) {
            rank_ = part.a.rows;
            padded_rank_ = NB_ROUND_UP(rank_, RANK_MULTIPLE);
            adapted_[adapted_count_] = {&part, index, first_output, adapted_count_ * padded_rank_,
                                        b_rows};
            adapted_count_++;
            b_rows += part.weight.rows;
        }
        first_output += part.weight.rows;
    }
    if (is_present())
        t_ = take_lora_scratch(scratch, x.rows, x.cols, b_rows, padded_rank_, adapted_count_);
}

nb_tensor lora::ranks_of(nb_tensor packed, const adapted_part &p) const
{
    return nb_tensor_cols(packed, p.first_rank, padded_rank_);
}

nb_tensor lora::b_rows_of(nb_tensor packed, const adapted_part &p) const
{
    return nb_tensor_rows(packed, p.first_b_row, p.part->weight.rows);
}

nb_tensor lora::kept_u_of(nb_tensor u, const adapted_part &p) const
{
    return nb_tensor_cols(u, p.index * rank_, rank_);
}

rearrangements lora::packing_of_weights() const
{
    rearrangements packing;
    for (int i = 0; i < adapted_count_; i++) {
        const adapted_part &p = adapted_[i];
        packing.add({ranks_of(t_.a_transposed, p), p.part->a, true});
        packing.add({b_rows_of(t_.b, p), p.part->b});
    }
    return packing;
}

/* Calls use(input, first_token, first_rank, rank_count) with pieces that cover T and R, where
 * `input` is what those ranks see of x. Without dropout there is one piece. */
template <class Use> void lora::for_each_input(Use use) const
{
    if (dropout_.probability == 0) {
        use(x_, 0, 0, t_.u.cols);
        return;
    }
    for (int64_t first = 0; first < x_.rows; first += DROPOUT_CHUNK_TOKENS) {
        nb_tensor dropped =
            nb_tensor_rows(t_.dropped, 0, NB_MIN(x_.rows - first, DROPOUT_CHUNK_TOKENS));
        for (int i = 0; i < adapted_count_; i++) {
            apply_mask(s_, dropped, x_, first, mask_of(dropout_, *adapted_[i].part));
            use(dropped, first, adapted_[i].first_rank, padded_rank_);
        }
    }
}

void lora::forward(nb_tensor u) const
{
    if (!is_present())
        return;
    rearrange(s_, packing_of_weights());

    /* u = dropout(x) A^T */
    for_each_input([&](nb_tensor input, int64_t first_token, int64_t first_rank, int64_t ranks) {
        nb_tensor rows = nb_tensor_rows(t_.u, first_token, input.rows);
        multiply(s_, nb_tensor_cols(rows, first_rank, ranks), output::replace, {input},
                 {nb_tensor_cols(t_.a_transposed, first_rank, ranks)}, kept_scale_);
    });

    rearrangements unpacking;
    for (int i = 0; i < adapted_count_; i++)
        unpacking.add({kept_u_of(u, adapted_[i]), ranks_of(t_.u, adapted_[i])});
    rearrange(s_, unpacking);
}

/* scale * u B^T */
addends lora::output_addends(int index) const
{
    addends a = {};
    a.scale = scale_;
    for (int i = 0; i < adapted_count_; i++) {
        const adapted_part &p = adapted_[i];
        if (p.index == index)
            a.terms[a.term_count++] = {ranks_of(t_.u, p), b_rows_of(t_.b, p), {}};
    }
    return a;
}

void lora::backward(nb_tensor dy, nb_tensor u) const
{
    if (!is_present())
        return;
    rearrangements packing = packing_of_weights(), unpacking;
    for (int i = 0; i < adapted_count_; i++) {
        const adapted_part &p = adapted_[i];
        packing.add({ranks_of(t_.u, p), kept_u_of(u, p)});
        unpacking.add({p.part->a_gradient, nb_tensor_rows(t_.a_gradient, p.first_rank, rank_)});
        unpacking.add({p.part->b_gradient, b_rows_of(t_.b_gradient, p)});
    }
    rearrange(s_, packing);

    /* du = scale * dy B, and dB = scale * dy^T u */
    for (int i = 0; i < adapted_count_; i++) {
        const adapted_part &p = adapted_[i];
        nb_tensor part_dy = nb_tensor_cols(dy, p.first_output, p.part->weight.rows);
        require_vectors(s_, "linear_backward", {part_dy});
        multiply(s_, ranks_of(t_.du, p), output::replace, {part_dy}, {b_rows_of(t_.b, p)}, scale_);
        multiply(s_, b_rows_of(t_.b_gradient, p), output::replace, transposed(part_dy),
                 {ranks_of(t_.u, p)}, scale_);
    }

    /* dA = du^T dropout(x) */
    for_each_input([&](nb_tensor input, int64_t first_token, int64_t first_rank, int64_t ranks) {
        nb_tensor rows = nb_tensor_rows(t_.du, first_token, input.rows);
        multiply(s_, nb_tensor_rows(t_.a_gradient, first_rank, ranks),
                 first_token == 0 ? output::replace : output::add,
                 transposed(nb_tensor_cols(rows, first_rank, ranks)), {input}, kept_scale_);
    });
    rearrange(s_, unpacking);
}

/* dropout(du A), summed over the parts. With no masks to tell them apart, they are one term. */
addends lora::input_gradient_addends() const
{
    addends a = {};
    a.scale = kept_scale_;
    if (dropout_.probability == 0) {
        a.terms[a.term_count++] = {t_.du, t_.a_transposed, {}};
        return a;
    }
    for (int i = 0; i < adapted_count_; i++) {
        const adapted_part &p = adapted_[i];
        a.terms[a.term_count++] = {ranks_of(t_.du, p), ranks_of(t_.a_transposed, p),
                                   mask_of(dropout_, *p.part)};
    }
    return a;
}

} // namespace nb
