/* The walks over a tree's chunks, which carry the state or its gradient.
 *
 * A block takes a tree's limbs in the order of their rows, or in reverse. A fork's last state waits
 * in scratch memory for its children, and their gradients of it are summed there, from the last
 * child to the first. Within a launch only one thread touches each such value, so none must wait.
 *
 * The state's columns do not affect each other. A warp keeps 16 of them in its accumulators, as
 * rows of S^T, and so computes the transposes of the formulas in chunks.cuh. That way each product
 * feeds the next within the warp's registers.
 *
 * A chunk has two halves, each with its own factors. Those of one arrive during the other. */
#include "kernels/cuda/delta/chunks.cuh"

namespace nb::delta
{
namespace
{

/* A block's columns of the state. With these, one tree of 32 heads makes 128 blocks. */
constexpr int SLICE = 32;
constexpr int SLICES = HEAD / SLICE;
constexpr int SCAN_THREADS = SLICE / BAND_ROWS * WARP_LANES;

struct scan_memory {
    shared_block<CHUNK, HEAD> k_decayed, q_net, w;
    shared_block<CHUNK, CHUNK> n;
    shared_block<CHUNK, SLICE> input, output;
    shared_block<SLICE, HEAD> state;
};

/* A block's work: one slice of one head, in those chunks of one tree that start in the segment.
 * There are blocks for each limb, and those of a tree's first in the segment do all of it. */
struct scan_job {
    int head, first_col;
    int first_limb, end_limb;

    __device__ __forceinline__ explicit scan_job(const segment &call)
    {
        const int block = static_cast<int>(blockIdx.x), index = block / SLICES / call.head_count();
        first_col = block % SLICES * SLICE;
        head = block / SLICES % call.head_count();
        first_limb = end_limb = call.first_limb() + index;
        if (first_limb >= call.limb_count())
            return;
        const nb_limb *root = &call.limb(first_limb);
        if (root->first_row >= call.end || (index > 0 && root->parent != NB_NO_LIMB))
            return;
        while (root->parent != NB_NO_LIMB)
            root = &call.limb(root->parent);
        end_limb = 1 + last_limb(first_limb, root->end,
                                 [&](int i) { return call.limb(i).first_row < call.end; });
    }

    __device__ global_rows<bf16> slice_of(global_rows<bf16> rows) const
    {
        return {rows.data + first_col, rows.stride, rows.count};
    }

    /* Calls visit(i, address) for each values[i] of the warp's state, in fp32 states[H d, d]. */
    template <class Visit>
    __device__ __forceinline__ void for_each_place(const nb_tensor &states, Visit visit) const
    {
        if (states.data)
            for_each_value(accumulator<HEAD>{}, [&](int i, int half, int row) {
                visit(i, at<float>(states, head * HEAD + row, first_col + own_row(half)));
            });
    }

    /* Zeros if `from` is absent. */
    __device__ __forceinline__ accumulator<HEAD> load_state(const nb_tensor &from) const
    {
        accumulator<HEAD> state = {};
        for_each_place(from, [&](int i, const float *value) { state.values[i] = *value; });
        return state;
    }

    __device__ __forceinline__ void store_state(const nb_tensor &to,
                                                const accumulator<HEAD> &state) const
    {
        for_each_place(to, [&](int i, float *value) { *value = state.values[i]; });
    }
};

/* One [H d, d] of `forks`, `d_forks` or the rule's states. */
__device__ __forceinline__ nb_tensor state_at(const segment &call, nb_tensor all, int index)
{
    all.data = at<float>(all, int64_t{index} * call.head_count() * HEAD, 0);
    return all;
}

/* The state that a limb's text keeps from call to call, if it has one. */
__device__ __forceinline__ nb_tensor text_state(const segment &call, const nb_limb &limb)
{
    if (!call.rule.states.data)
        return {};
    return state_at(call, call.rule.states,
                    *at<int32_t>(call.rule.texts, 0, &limb - &call.limb(0)));
}

/* The warps' rows become the slice's columns. */
__device__ __forceinline__ void store_transposed(global_rows<bf16> to, const accumulator<CHUNK> &c,
                                                 scan_memory &shared)
{
    for_each_value(c, [&](int i, int half, int token) {
        *shared.output[0].at(token, own_row(half)) = __float2bfloat16_rn(c.values[i]);
    });
    __syncthreads();
    for_each_vector<SCAN_THREADS, CHUNK, SLICE>([&](int row, int col) {
        if (row < to.count)
            store_bits(to[row] + col, load_bits(shared.output[0].at(row, col)));
    });
}

template <int Cols>
__device__ __forceinline__ void copy_factor(shared_block<CHUNK, Cols> &to, const nb_tensor &from,
                                            const segment &call, chunk c, int head)
{
    copy_dense<SCAN_THREADS>(to[0], c.scratch_rows<bf16, Cols>(call, from, head));
}

/* R = V - K~ S and S' = e S + W^T R. For the forward pass it writes O = Q~ S + N V, and for the
 * backward pass it keeps S and R. */
template <pass Purpose>
__device__ __forceinline__ void scan_limb(const segment &call, const scan_job &job,
                                          const nb_limb &limb, const borders &states,
                                          const nb_tensor &o)
{
    auto &shared = *static_cast<scan_memory *>(shared_memory());
    const nb_cuda_delta_scratch &scratch = call.scratch;
    chunk c = chunk_at(call, limb, limb.first_row)
                  .moved(NB_CEIL_DIV(max(call.first - limb.first_row, 0), CHUNK));
    if (!c.starts_in(call))
        return;

    auto copy_first_half = [&](chunk of) {
        copy_factor(shared.k_decayed, scratch.k_decayed, call, of, job.head);
        if (Purpose == pass::FORWARD)
            copy_factor(shared.q_net, scratch.q_net, call, of, job.head);
        copy_rows<SCAN_THREADS>(shared.input[0],
                                job.slice_of(of.rows_of(call.qkv, call.v_head(job.head))));
    };
    copy_first_half(c);
    nb_tensor initial = states.start;
    if (!c.has_earlier())
        initial = text_state(call, limb);
    else if (c.starts_limb())
        initial = state_at(call, scratch.forks, c.parent_fork);
    accumulator<HEAD> state = job.load_state(initial);

    for (; c.starts_in(call); c = c.moved(1)) {
        await_copies();
        copy_factor(shared.w, scratch.w, call, c, job.head);
        if (Purpose == pass::FORWARD)
            copy_factor(shared.n, scratch.n, call, c, job.head);
        const float decay = *c.decay_in(call, job.head);
        const operand<HEAD> before = to_operand(state);
        const operand<CHUNK> v = load_transposed(shared.input[0]);
        accumulator<CHUNK> r = dot_rows<1>(before, shared.k_decayed[0]), output;
        const accumulator<CHUNK> values = widened(v);
        for_each_value(r, [&](int i, int, int) { r.values[i] = values.values[i] - r.values[i]; });
        if (Purpose == pass::FORWARD)
            output = dot_rows<1>(before, shared.q_net[0]);
        else if (c.has_earlier())
            store_dense(c.state_before(call, job.head, job.first_col), state, shared.state[0]);

        await_copies();
        if (c.moved(1).starts_in(call))
            copy_first_half(c.moved(1));
        scale_own_rows(state, [&](int) { return decay; });
        add_weighted_rows(state, to_operand(r), shared.w[0]);
        if (Purpose == pass::FORWARD) {
            add_dot_rows(output, v, shared.n[0]);
            store_transposed(job.slice_of(c.rows_of(o, job.head)), output, shared);
        } else {
            store_transposed(job.slice_of(c.scratch_rows(call, scratch.r, job.head).as_global()), r,
                             shared);
        }
    }
    nb_tensor final = states.end;
    if (c.first >= c.limb_end)
        final =
            c.fork == NB_NO_LIMB ? text_state(call, limb) : state_at(call, scratch.forks, c.fork);
    job.store_state(final, state);
}

template <pass Purpose>
__global__ void __launch_bounds__(SCAN_THREADS)
    delta_scan(segment call, borders states, nb_tensor o)
{
    const scan_job job(call);
    for (int i = job.first_limb; i < job.end_limb; i++)
        scan_limb<Purpose>(call, job, call.limb(i), states, o);
}

/* With Y = W dS', it writes dV = Y + N^T dO, and steps back to dS = e dS' + Q~^T dO - K~^T Y. */
__device__ __forceinline__ void scan_limb_backward(const segment &call, const scan_job &job,
                                                   const nb_limb &limb, const borders &d_states,
                                                   const nb_tensor &dqkv, const nb_tensor &d_o)
{
    auto &shared = *static_cast<scan_memory *>(shared_memory());
    const nb_cuda_delta_scratch &scratch = call.scratch;
    const int last_row = min(call.end, end_row(limb)) - 1;
    chunk c = chunk_at(call, limb, last_row - (last_row - limb.first_row) % CHUNK);
    if (!c.starts_in(call))
        return;

    auto copy_first_half = [&](chunk of) {
        copy_factor(shared.w, scratch.w, call, of, job.head);
        copy_factor(shared.n, scratch.n, call, of, job.head);
        copy_rows<SCAN_THREADS>(shared.input[0], job.slice_of(of.rows_of(d_o, job.head)));
    };
    copy_first_half(c);
    nb_tensor d_final = d_states.end;
    if (c.ends_limb())
        d_final = c.has_later() ? state_at(call, scratch.d_forks, c.fork) : nb_tensor{};
    accumulator<HEAD> d_state = job.load_state(d_final);

    for (; c.starts_in(call); c = c.moved(-1)) {
        await_copies();
        if (c.has_earlier()) {
            copy_factor(shared.q_net, scratch.q_net, call, c, job.head);
            copy_factor(shared.k_decayed, scratch.k_decayed, call, c, job.head);
        }
        const float decay = *c.decay_in(call, job.head);
        const operand<CHUNK> d_output = load_transposed(shared.input[0]);
        accumulator<CHUNK> y = dot_rows<1>(to_operand(d_state), shared.w[0]), dv = y;
        add_weighted_rows(dv, d_output, shared.n[0]);
        store_transposed(job.slice_of(c.rows_of(dqkv, call.v_head(job.head))), dv, shared);
        if (c.has_later())
            store_dense(c.d_state_after(call, job.head, job.first_col), d_state, shared.state[0]);
        if (!c.has_earlier())
            return;

        await_copies();
        if (c.moved(-1).starts_in(call))
            copy_first_half(c.moved(-1));
        scale_own_rows(d_state, [&](int) { return decay; });
        scale_own_rows(y, [](int) { return -1.0F; });
        add_weighted_rows(d_state, d_output, shared.q_net[0]);
        add_weighted_rows(d_state, to_operand(y), shared.k_decayed[0]);
    }
    nb_tensor d_initial = d_states.start;
    if (c.first < c.limb_start) {
        d_initial = state_at(call, scratch.d_forks, c.parent_fork);
        bool is_last_child = limb.end == call.limb(limb.parent).end;
        if (!is_last_child)
            job.for_each_place(d_initial,
                               [&](int i, const float *sum) { d_state.values[i] += *sum; });
    }
    job.store_state(d_initial, d_state);
}

__global__ void __launch_bounds__(SCAN_THREADS)
    delta_scan_backward(segment call, borders d_states, nb_tensor dqkv, nb_tensor d_o)
{
    const scan_job job(call);
    for (int i = job.end_limb - 1; i >= job.first_limb; i--)
        scan_limb_backward(call, job, call.limb(i), d_states, dqkv, d_o);
}

launch_geometry scan_geometry(const segment &call)
{
    return {grid_of(int64_t{call.most_limbs()} * call.head_count() * SLICES), SCAN_THREADS,
            sizeof(scan_memory)};
}

} // namespace

void scan_outputs(nb_stream *s, const segment &call, const borders &states, nb_tensor o)
{
    enqueue(s, "delta rule", delta_scan<pass::FORWARD>, scan_geometry(call), call, states, o);
}

void scan_states(nb_stream *s, const segment &call, const borders &states)
{
    enqueue(s, "delta rule's states", delta_scan<pass::BACKWARD>, scan_geometry(call), call, states,
            nb_tensor{});
}

void scan_backward(nb_stream *s, const segment &call, const borders &d_states, nb_tensor dqkv,
                   nb_tensor d_o)
{
    enqueue(s, "delta rule's backward scan", delta_scan_backward, scan_geometry(call), call,
            d_states, dqkv, d_o);
}

} // namespace nb::delta
