/* Spreads the gated delta rule over the threads. delta_chunk.c has its arithmetic.
 *
 * Only the state runs from one chunk to the next, and each of its columns does so alone. So the
 * work goes in stages, over a window of chunks and a few heads at a time:
 *
 *     prepare     a task for each chunk and key head
 *     scan        a task for each value head and slab of columns, and in backward each direction
 *     gradients   a task for each chunk and key head
 *
 * The windows, the heads taken together and the slabs change no sum, and so no bit. */
#include "kernels/cpu/delta.h"

#include "base/parallel.h"
#include "kernels/cpu/delta_chunk.h"
#include "kernels/cpu/operands.h"

enum {
    WINDOW_CHUNKS = 16,
    WINDOW_TOKENS = WINDOW_CHUNKS * NB_CHUNK_TOKENS,
    WINDOW_HEADS = 8, /* value heads at most, rounded up to whole key heads */
    MIN_SLAB_COLS = 32,
};

typedef enum {
    FORWARD,  /* the state, and o if the call has one */
    BOTH_WAYS /* the state and its gradient, kept for the last stage */
} scan_kind;

typedef struct {
    const nb_stream *stream;
    nb_delta_call call;
    int64_t group_size; /* value heads to a key head */

    /* Whole examples that fit in one window, or one example that needs several. */
    int64_t first_example, end_example;
    int64_t first_key_head, key_head_count;
    nb_chunk chunks[WINDOW_CHUNKS]; /* of the current window, for no head in particular */
    int64_t chunk_count;

    scan_kind kind;
    int64_t slab_cols;
    /* [value heads dk, dv]: the states before the window, and where they go after it, if at all. */
    nb_tensor before, after;
} delta_job;

/* -- Scratch. The shared part holds the states at the start of each window, and then chunks. -- */

static int64_t most_key_heads(nb_delta_heads heads)
{
    int64_t group_size = heads.value_head_count / heads.key_head_count;
    return NB_MIN(NB_CEIL_DIV(WINDOW_HEADS, group_size), heads.key_head_count);
}

/* With no memory yet. */
static nb_tensor window_states(nb_delta_heads heads)
{
    int64_t head_count = most_key_heads(heads) * heads.value_head_count / heads.key_head_count;
    return (nb_tensor){NULL, NB_F32, head_count * heads.key_size, heads.value_size,
                       NB_ROUND_UP((int64_t)heads.value_size, NB_MAX_LANES)};
}

static int64_t states_floats(nb_delta_heads heads, int64_t longest_example)
{
    nb_tensor states = window_states(heads);
    return NB_CEIL_DIV(longest_example, WINDOW_TOKENS) * states.rows * states.stride;
}

/* A chunk's scratch, and then the slab that the thread scans. */
static int64_t thread_floats(nb_delta_heads heads)
{
    return nb_chunk_scratch_floats(heads) + heads.key_size * nb_scratch_stride(heads.value_size);
}

nb_scratch_need nb_delta_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    (void)routines;
    nb_delta_heads heads = limits->delta;
    if (!heads.key_head_count)
        return (nb_scratch_need){0};
    int64_t chunk_count = NB_MIN(limits->token_count, WINDOW_CHUNKS) * most_key_heads(heads);
    return (nb_scratch_need){
        .per_thread = thread_floats(heads),
        .shared = states_floats(heads, NB_MIN(limits->key_count, limits->token_count)) +
                  chunk_count * nb_chunk_floats(heads)};
}

/* No state is needed before the first window, so that place serves to carry one between windows. */
enum { CARRIED = 0 };

static nb_tensor states_before(const delta_job *job, int64_t window)
{
    nb_tensor states = window_states(job->call.rule->heads);
    int64_t floats = states.rows * states.stride;
    states.data = nb_shared_scratch(job->stream, (window + 1) * floats) + window * floats;
    return states;
}

/* `key_head` counts from the job's first. */
static nb_chunk chunk_at(const delta_job *job, int64_t index, int64_t key_head)
{
    const nb_delta_rule *rule = job->call.rule;
    int64_t floats = nb_chunk_floats(rule->heads);
    int64_t offset = states_floats(rule->heads, rule->forest.longest_limb) +
                     (key_head * job->chunk_count + index) * floats;
    nb_chunk chunk = job->chunks[index];
    chunk.key_head = job->first_key_head + key_head;
    chunk.memory = nb_shared_scratch(job->stream, offset + floats) + offset;
    return chunk;
}

/* -- Windows -- */

static int64_t start_of(const delta_job *job, int64_t example)
{
    const nb_forest *forest = &job->call.rule->forest;
    nb_limb limb = nb_limb_at(forest, NB_MIN(example, forest->limbs.rows - 1));
    return limb.first_row + (example == forest->limbs.rows ? limb.row_count : 0);
}

static int64_t chunks_in(const delta_job *job, int64_t example)
{
    return NB_CEIL_DIV(start_of(job, example + 1) - start_of(job, example), NB_CHUNK_TOKENS);
}

/* Moves on to the next examples, and returns how many windows they need. */
static int64_t take_examples(delta_job *job)
{
    job->first_example = job->end_example;
    int64_t count = chunks_in(job, job->end_example++);
    while (job->end_example < job->call.rule->forest.limbs.rows &&
           count + chunks_in(job, job->end_example) <= WINDOW_CHUNKS)
        count += chunks_in(job, job->end_example++);
    return NB_CEIL_DIV(count, WINDOW_CHUNKS);
}

static void list_chunks(delta_job *job, int64_t window)
{
    const nb_delta_rule *rule = job->call.rule;
    job->chunk_count = 0;
    for (int64_t example = job->first_example; example < job->end_example; example++) {
        int64_t start = start_of(job, example), end = start_of(job, example + 1);
        for (int64_t row = start + window * WINDOW_TOKENS;
             row < end && job->chunk_count < WINDOW_CHUNKS; row += NB_CHUNK_TOKENS)
            job->chunks[job->chunk_count++] =
                (nb_chunk){&job->call, row, NB_MIN(end - row, NB_CHUNK_TOKENS),
                           .is_first = row == start && !rule->resumes,
                           .is_last = end - row <= NB_CHUNK_TOKENS && !rule->state.data};
    }
}

/* -- Tasks -- */

static void prepare_task(void *context, int64_t index, int thread)
{
    const delta_job *job = context;
    nb_chunk chunk = chunk_at(job, index % job->chunk_count, index / job->chunk_count);
    nb_chunk_prepare(&chunk, nb_thread_scratch(job->stream, thread));
}

static void gradients_task(void *context, int64_t index, int thread)
{
    const delta_job *job = context;
    nb_chunk chunk = chunk_at(job, index % job->chunk_count, index / job->chunk_count);
    nb_chunk_gradients(&chunk, nb_thread_scratch(job->stream, thread));
}

static nb_tensor slab_in(const delta_job *job, nb_tensor states, nb_state_slab slab)
{
    int64_t head = slab.head - job->first_key_head * job->group_size, dk = slab.values.rows;
    return nb_tensor_cols(nb_tensor_rows(states, head * dk, dk), slab.first_col, slab.values.cols);
}

static void copy_state(const delta_job *job, nb_tensor to, nb_tensor from)
{
    for (int64_t i = 0; i < to.rows; i++)
        nb_load_row(job->call.routines, nb_row(to, i), from, i);
}

static void scan_forward(const delta_job *job, nb_state_slab state, float *scratch)
{
    if (!job->chunks[0].is_first)
        copy_state(job, state.values, slab_in(job, job->before, state));
    for (int64_t i = 0; i < job->chunk_count; i++) {
        nb_chunk chunk = chunk_at(job, i, state.head / job->group_size - job->first_key_head);
        nb_chunk_forward(&chunk, state, job->kind == BOTH_WAYS, scratch);
    }
    if (job->after.data && !job->chunks[job->chunk_count - 1].is_last)
        copy_state(job, slab_in(job, job->after, state), state.values);
}

static void scan_backward(const delta_job *job, nb_state_slab d_state, float *scratch)
{
    nb_tensor carried = slab_in(job, states_before(job, CARRIED), d_state);
    if (!job->chunks[job->chunk_count - 1].is_last)
        copy_state(job, d_state.values, carried);
    for (int64_t i = job->chunk_count - 1; i >= 0; i--) {
        nb_chunk chunk = chunk_at(job, i, d_state.head / job->group_size - job->first_key_head);
        nb_chunk_backward(&chunk, d_state, scratch);
    }
    if (!job->chunks[0].is_first)
        copy_state(job, carried, d_state.values);
}

/* In one direction. */
static int64_t slab_count(const delta_job *job)
{
    return job->key_head_count * job->group_size *
           NB_CEIL_DIV(job->call.rule->heads.value_size, job->slab_cols);
}

static int64_t scan_count(const delta_job *job)
{
    return slab_count(job) * (job->kind == BOTH_WAYS ? 2 : 1);
}

/* The scans backward are the longer ones, and go first. */
static void scan_task(void *context, int64_t index, int thread)
{
    const delta_job *job = context;
    nb_delta_heads heads = job->call.rule->heads;
    float *scratch = nb_thread_scratch(job->stream, thread);
    int64_t per_head = NB_CEIL_DIV(heads.value_size, job->slab_cols);
    int64_t first_col = index % per_head * job->slab_cols;
    int64_t cols = NB_MIN(heads.value_size - first_col, job->slab_cols);
    nb_state_slab slab = {
        job->first_key_head * job->group_size + index % slab_count(job) / per_head, first_col,
        .values = {scratch + nb_chunk_scratch_floats(heads), NB_F32, heads.key_size, cols,
                   nb_scratch_stride(cols)}};
    if (job->kind == BOTH_WAYS && index < slab_count(job))
        scan_backward(job, slab, scratch);
    else
        scan_forward(job, slab, scratch);
}

static void step_task(void *context, int64_t index, int thread)
{
    const delta_job *job = context;
    nb_delta_step(&job->call, index, nb_thread_scratch(job->stream, thread));
}

/* -- Stages -- */

static void run_window(delta_job *job, int64_t window, scan_kind kind, nb_tensor before,
                       nb_tensor after)
{
    const int threads = job->stream->device->thread_count;
    list_chunks(job, window);
    job->kind = kind, job->before = before, job->after = after;
    /* Wide slabs are faster, so they are halved only while the threads' shares would be uneven. */
    job->slab_cols = job->call.rule->heads.value_size;
    while (job->slab_cols > MIN_SLAB_COLS && scan_count(job) % threads != 0 &&
           scan_count(job) / threads < 4)
        job->slab_cols = NB_ROUND_UP(NB_CEIL_DIV(job->slab_cols, 2), NB_MAX_LANES);

    nb_parallel_for(threads, job->key_head_count * job->chunk_count, prepare_task, job);
    nb_parallel_for(threads, scan_count(job), scan_task, job);
    if (kind == BOTH_WAYS)
        nb_parallel_for(threads, job->key_head_count * job->chunk_count, gradients_task, job);
}

static void run_forward(delta_job *job, int64_t window_count)
{
    const nb_delta_rule *rule = job->call.rule;
    int64_t rows = job->group_size * rule->heads.key_size;
    nb_tensor states = rule->state.data ? nb_tensor_rows(rule->state, job->first_key_head * rows,
                                                         job->key_head_count * rows)
                                        : states_before(job, CARRIED);
    for (int64_t window = 0; window < window_count; window++)
        run_window(job, window, FORWARD, states, states);
}

/* Keeps the state only at each window's start, and makes the others when it needs them. */
static void run_backward(delta_job *job, int64_t window_count)
{
    for (int64_t window = 0; window + 1 < window_count; window++)
        run_window(job, window, FORWARD, states_before(job, window),
                   states_before(job, window + 1));
    for (int64_t window = window_count - 1; window >= 0; window--)
        run_window(job, window, BOTH_WAYS, states_before(job, window), (nb_tensor){0});
}

/* Takes no more heads at a time than the threads need, so that their chunks stay in the cache. */
static void run_all(delta_job *job, void (*run)(delta_job *job, int64_t window_count))
{
    const nb_delta_rule *rule = job->call.rule;
    NB_ASSERT((size_t)thread_floats(rule->heads) * sizeof(float) <=
              job->stream->thread_scratch_bytes);
    job->group_size = rule->heads.value_head_count / rule->heads.key_head_count;
    int64_t at_once = NB_MIN(NB_CEIL_DIV(job->stream->device->thread_count, job->group_size),
                             most_key_heads(rule->heads));
    while (job->end_example < rule->forest.limbs.rows) {
        int64_t window_count = take_examples(job);
        NB_ASSERT(window_count <= NB_CEIL_DIV(rule->forest.longest_limb, WINDOW_TOKENS));
        for (int64_t head = 0; head < rule->heads.key_head_count; head += at_once) {
            job->first_key_head = head;
            job->key_head_count = NB_MIN(rule->heads.key_head_count - head, at_once);
            run(job, window_count);
        }
    }
}

void nb_cpu_delta_rule(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                       const nb_delta_rule *rule)
{
    delta_job job = {s, .call = {nb_routines_of(s), rule, qkv, gates, .o = o}};
    if (rule->resumes && o.rows == 1)
        nb_parallel_for(s->device->thread_count, rule->heads.value_head_count, step_task, &job);
    else
        run_all(&job, run_forward);
}

void nb_cpu_delta_rule_backward(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                                nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule)
{
    delta_job job = {s, .call = {nb_routines_of(s), rule, qkv, gates, .dqkv = dqkv,
                                 .d_gates = d_gates, .d_o = d_o}};
    run_all(&job, run_backward);
}
