/* The two passes of the gated delta rule. They take the tokens a segment at a time, which bounds
 * the scratch memory. States cross a segment's border in fp32, so borders change no bit. */
#include "kernels/cuda/delta/chunks.cuh"
#include "kernels/cuda/delta/operations.cuh"
#include "kernels/cuda/runtime/scratch.cuh"

namespace nb
{
namespace
{

using namespace delta;

constexpr int SEGMENT = NB_CUDA_DELTA_SEGMENT_TOKENS;

int segment_count(nb_tensor qkv)
{
    return static_cast<int>(NB_CEIL_DIV(qkv.rows, SEGMENT));
}

segment segment_at(const nb_stream *s, int index, nb_tensor qkv, nb_tensor gates,
                   const nb_delta_rule *rule)
{
    assert_unquantized(rule->decay_logs);
    assert_unquantized(rule->step_biases);
    arena memory(s);
    nb_cuda_delta_scratch scratch = nb_cuda_take_delta_scratch(
        &memory, qkv.rows, rule->heads.value_head_count, rule->forest.fork_count);
    int first = index * SEGMENT;
    return {*rule, qkv, gates, scratch, first, NB_MIN(first + SEGMENT, static_cast<int>(qkv.rows))};
}

/* Where `carried` has room for fewer states than there are borders, they take turns. */
borders borders_of(const segment &call, nb_tensor carried)
{
    const int64_t rows = int64_t{call.head_count()} * HEAD, index = call.first / SEGMENT;
    auto after = [&](int64_t i) { return nb_tensor_rows(carried, i * rows % carried.rows, rows); };
    return {call.first > 0 ? after(index - 1) : nb_tensor{},
            call.end < call.qkv.rows ? after(index) : nb_tensor{}};
}

} // namespace

bool check_delta_heads(nb_delta_heads heads, nb_error *err)
{
    return heads.value_head_count == 0 || (heads.key_size == HEAD && heads.value_size == HEAD) ||
           nb_fail(err,
                   "the model's linear attention has key heads of %d and value heads of %d, but on "
                   "a GPU both must be %d; use --device cpu",
                   heads.key_size, heads.value_size, HEAD);
}

void delta_rule(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                const nb_delta_rule *rule)
{
    if (!require_vectors(s, "delta_rule", {o, qkv}))
        return;
    for (int i = 0; i < segment_count(qkv); i++) {
        const segment call = segment_at(s, i, qkv, gates, rule);
        make_factors(s, call, pass::FORWARD);
        scan_outputs(s, call, borders_of(call, call.scratch.carried), o);
    }
}

void delta_rule_backward(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                         nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule)
{
    if (!require_vectors(s, "delta_rule_backward", {dqkv, d_o, qkv}))
        return;
    auto make_states = [&](int index) {
        const segment call = segment_at(s, index, qkv, gates, rule);
        make_factors(s, call, pass::BACKWARD);
        scan_states(s, call, borders_of(call, call.scratch.carried));
        return call;
    };
    /* The last segment comes first, and needs the states at all borders and forks before it. */
    for (int i = 0; i + 1 < segment_count(qkv); i++)
        make_states(i);
    for (int i = segment_count(qkv) - 1; i >= 0; i--) {
        const segment call = make_states(i);
        scan_backward(s, call, borders_of(call, call.scratch.d_carried), dqkv, d_o);
        make_gradients(s, call, dqkv, d_gates, d_o);
    }
}

} // namespace nb
