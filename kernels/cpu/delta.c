/* Spreads the gated delta rule over the threads. delta_chunk.c has its arithmetic.
 *
 * Only the state runs from one chunk to the next, and each of its columns does so alone. So the
 * work goes in stages, over a window of chunks and a few heads at a time:
 *
 *     prepare     a task for each chunk and key head
 *     scan        a task for each value head and slab of columns, and in backward each direction
 *     gradients   a task for each chunk and key head
 *
 * A limb is cut into stretches that each fit in a window, and short ones share a window. A state
 * goes from one stretch to the next, or to a fork's children, through scratch memory.
 *
 * Where o is written, chunks count from the start of a path, so that a token's bits do not depend
 * on how its path is cut into limbs. A limb's first chunk then begins among its ancestors' rows,
 * and a fork hands on the state after its last whole chunk. The backward pass counts from each
 * limb's start.
 *
 * The windows, the heads taken together and the slabs change no sum, and so no bit. */
#include "kernels/cpu/delta.h"

#include "base/parallel.h"
#include "kernels/cpu/delta_chunk.h"
#include "kernels/cpu/limbs.h"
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

/* Up to WINDOW_TOKENS of a limb. Its tensors are [value heads dk, dv], and absent where the state
 * is zero or of no use. */
typedef struct {
    int64_t first_chunk, end_chunk; /* in the window */
    nb_tensor before, after, d_before, d_after;
    bool adds_to_d_before; /* a later sibling has been there */
} stretch;

typedef struct {
    const nb_stream *stream;
    nb_delta_call call;
    int64_t group_size; /* value heads to a key head */
    int64_t first_key_head, key_head_count;

    /* The current window. */
    scan_kind kind;
    stretch stretches[WINDOW_CHUNKS];
    nb_chunk chunks[WINDOW_CHUNKS]; /* for no head in particular */
    int64_t stretch_count, chunk_count;
    int64_t slab_cols;
} delta_job;

/* -- Scratch. The shared part holds slots for states, and then chunks. -- */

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

/* Each fork has a slot for its last state and one for that state's gradient. The next slot carries
 * a gradient from stretch to stretch. The others hold the states between the stretches of a limb,
 * whose rows are never within WINDOW_TOKENS of each other. */
static int64_t slots_floats(nb_delta_heads heads, int64_t fork_count, int64_t token_count)
{
    nb_tensor states = window_states(heads);
    return (2 * fork_count + NB_CEIL_DIV(token_count, WINDOW_TOKENS)) * states.rows * states.stride;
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
    return (nb_scratch_need){.per_thread = thread_floats(heads),
                             .shared =
                                 slots_floats(heads, limits->fork_count, limits->token_count) +
                                 chunk_count * nb_chunk_floats(heads)};
}

typedef enum { STATE, GRADIENT } slot_kind;

/* The slot for what lies just before a row of the limb, or after its last. */
static nb_tensor slot_at(const delta_job *job, slot_kind kind, nb_limb limb, int64_t row)
{
    const nb_forest *forest = &job->call.rule->forest;
    int64_t slot = 2 * (int64_t)forest->fork_count + (kind == STATE ? row / WINDOW_TOKENS : 0);
    if (row == limb.first_row || row == nb_limb_end_row(limb)) {
        bool follows_parent = row == limb.first_row;
        if (follows_parent ? limb.parent == NB_NO_LIMB : limb.fork == NB_NO_LIMB)
            return (nb_tensor){0};
        int64_t fork = follows_parent ? nb_limb_at(forest, limb.parent).fork : limb.fork;
        slot = 2 * fork + (kind == GRADIENT);
    }
    nb_tensor states = window_states(job->call.rule->heads);
    int64_t floats = states.rows * states.stride;
    states.data = nb_shared_scratch(job->stream, (slot + 1) * floats) + slot * floats;
    return states;
}

/* `key_head` counts from the job's first. */
static nb_chunk chunk_at(const delta_job *job, int64_t index, int64_t key_head)
{
    const nb_delta_rule *rule = job->call.rule;
    int64_t floats = nb_chunk_floats(rule->heads);
    int64_t offset = slots_floats(rule->heads, rule->forest.fork_count, job->call.qkv.rows) +
                     (key_head * job->chunk_count + index) * floats;
    nb_chunk chunk = job->chunks[index];
    chunk.key_head = job->first_key_head + key_head;
    chunk.memory = nb_shared_scratch(job->stream, offset + floats) + offset;
    return chunk;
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

/* Only a scan FORWARD leaves states. For one BOTH_WAYS they are all there already. */
static void scan_forward(const delta_job *job, const stretch *s, nb_state_slab state,
                         float *scratch)
{
    if (s->before.data)
        copy_state(job, state.values, slab_in(job, s->before, state));
    for (int64_t i = s->first_chunk; i < s->end_chunk; i++) {
        nb_chunk chunk = chunk_at(job, i, state.head / job->group_size - job->first_key_head);
        nb_chunk_forward(&chunk, state, job->kind == BOTH_WAYS, scratch);
    }
    if (s->after.data && job->kind == FORWARD)
        copy_state(job, slab_in(job, s->after, state), state.values);
}

static void scan_backward(const delta_job *job, const stretch *s, nb_state_slab d_state,
                          float *scratch)
{
    if (s->d_after.data)
        copy_state(job, d_state.values, slab_in(job, s->d_after, d_state));
    for (int64_t i = s->end_chunk - 1; i >= s->first_chunk; i--) {
        nb_chunk chunk = chunk_at(job, i, d_state.head / job->group_size - job->first_key_head);
        nb_chunk_backward(&chunk, d_state, scratch);
    }
    if (!s->d_before.data)
        return;
    nb_tensor sum = slab_in(job, s->d_before, d_state);
    if (!s->adds_to_d_before)
        copy_state(job, sum, d_state.values);
    for (int64_t i = 0; s->adds_to_d_before && i < sum.rows; i++)
        job->call.routines->add(nb_row(sum, i), nb_row(sum, i), nb_row(d_state.values, i),
                                sum.cols);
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
    for (int64_t i = 0; i < job->stretch_count; i++) {
        if (job->kind == BOTH_WAYS && index < slab_count(job))
            scan_backward(job, &job->stretches[i], slab, scratch);
        else
            scan_forward(job, &job->stretches[i], slab, scratch);
    }
}

/* -- Windows -- */

/* Takes the window through its stages, and empties it. */
static void run_window(delta_job *job)
{
    if (job->chunk_count == 0)
        return;
    const int threads = job->stream->device->thread_count;
    /* Wide slabs are faster, so they are halved only while the threads' shares would be uneven. */
    job->slab_cols = job->call.rule->heads.value_size;
    while (job->slab_cols > MIN_SLAB_COLS && scan_count(job) % threads != 0 &&
           scan_count(job) / threads < 4)
        job->slab_cols = NB_ROUND_UP(NB_CEIL_DIV(job->slab_cols, 2), NB_MAX_LANES);

    nb_parallel_for(threads, job->key_head_count * job->chunk_count, prepare_task, job);
    nb_parallel_for(threads, scan_count(job), scan_task, job);
    if (job->kind == BOTH_WAYS)
        nb_parallel_for(threads, job->key_head_count * job->chunk_count, gradients_task, job);
    job->stretch_count = job->chunk_count = 0;
}

/* The tokens of its ancestors with which a limb's first chunk begins. */
static int64_t earlier_count_of(const delta_job *job, nb_limb limb)
{
    return job->call.o.data ? limb.first_position % NB_CHUNK_TOKENS : 0;
}

/* Puts a stretch into the window, which runs first if it has no room. A limb's first stretch starts
 * as many rows before the limb as it has earlier tokens. */
static void add_stretch(delta_job *job, int64_t index, int64_t start)
{
    const nb_delta_rule *rule = job->call.rule;
    const nb_limb limb = nb_limb_at(&rule->forest, index);
    const int64_t first_row = NB_MAX(start, limb.first_row);
    const int64_t end_row = NB_MIN(start + WINDOW_TOKENS, nb_limb_end_row(limb));
    if (job->chunk_count + NB_CEIL_DIV(end_row - start, NB_CHUNK_TOKENS) > WINDOW_CHUNKS)
        run_window(job);

    stretch s = {.first_chunk = job->chunk_count,
                 .before = slot_at(job, STATE, limb, first_row),
                 .after = slot_at(job, STATE, limb, end_row),
                 .d_before = slot_at(job, GRADIENT, limb, first_row),
                 .d_after = slot_at(job, GRADIENT, limb, end_row),
                 .adds_to_d_before = first_row == limb.first_row && limb.parent != NB_NO_LIMB &&
                                     limb.end != nb_limb_at(&rule->forest, limb.parent).end};
    if (start + limb.first_position == limb.first_row)
        s.before = (nb_tensor){0}; /* the path starts here */
    bool stops_at_whole_chunk = job->call.o.data != NULL;
    if (rule->states.data) {
        int64_t rows = job->group_size * rule->heads.key_size;
        int64_t key_head = nb_index_at(rule->texts, index) * rule->heads.key_head_count;
        s.before = s.after = nb_tensor_rows(rule->states, (key_head + job->first_key_head) * rows,
                                            job->key_head_count * rows);
        stops_at_whole_chunk = rule->state_period == NB_CHUNK_TOKENS;
        if (stops_at_whole_chunk && end_row - start < NB_CHUNK_TOKENS)
            s.after = (nb_tensor){0};
    }
    for (int64_t row = start; row < end_row; row += NB_CHUNK_TOKENS) {
        int64_t own_row = NB_MAX(row, first_row), left = end_row - row;
        job->chunks[job->chunk_count++] =
            (nb_chunk){&job->call,
                       limb,
                       own_row,
                       NB_MIN(left, NB_CHUNK_TOKENS) - (own_row - row),
                       .earlier_count = own_row - row,
                       .is_first = row == start && !s.before.data,
                       .is_last = (left <= NB_CHUNK_TOKENS && !s.after.data) ||
                                  (left < NB_CHUNK_TOKENS && stops_at_whole_chunk)};
    }
    s.end_chunk = job->chunk_count;
    job->stretches[job->stretch_count++] = s;
}

/* Without an o to write, it leaves out the stretches that no other follows. */
static void run_forward(delta_job *job)
{
    const nb_forest *forest = &job->call.rule->forest;
    job->kind = FORWARD;
    for (int64_t index = 0; index < forest->limbs.rows; index++) {
        const nb_limb limb = nb_limb_at(forest, index);
        const int64_t end_row = nb_limb_end_row(limb);
        for (int64_t row = limb.first_row - earlier_count_of(job, limb); row < end_row;
             row += WINDOW_TOKENS)
            if (job->call.o.data || limb.fork != NB_NO_LIMB || row + WINDOW_TOKENS < end_row)
                add_stretch(job, index, row);
    }
    run_window(job);
}

/* Keeps the state only at each stretch's start, and makes the others when it needs them. Going from
 * the last row to the first, it comes to a fork once all its children have added their gradients.
 */
static void run_backward(delta_job *job)
{
    const nb_forest *forest = &job->call.rule->forest;
    run_forward(job);
    job->kind = BOTH_WAYS;
    for (int64_t index = forest->limbs.rows - 1; index >= 0; index--) {
        const nb_limb limb = nb_limb_at(forest, index);
        for (int64_t i = NB_CEIL_DIV(limb.row_count, WINDOW_TOKENS) - 1; i >= 0; i--)
            add_stretch(job, index, limb.first_row + i * WINDOW_TOKENS);
    }
    run_window(job);
}

/* Takes no more heads at a time than the threads need, so that their chunks stay in the cache. */
static void run_all(delta_job *job, void (*run)(delta_job *job))
{
    const nb_delta_rule *rule = job->call.rule;
    NB_ASSERT((size_t)thread_floats(rule->heads) * sizeof(float) <=
              job->stream->thread_scratch_bytes);
    job->group_size = rule->heads.value_head_count / rule->heads.key_head_count;
    int64_t at_once = NB_MIN(NB_CEIL_DIV(job->stream->device->thread_count, job->group_size),
                             most_key_heads(rule->heads));
    for (int64_t head = 0; head < rule->heads.key_head_count; head += at_once) {
        job->first_key_head = head;
        job->key_head_count = NB_MIN(rule->heads.key_head_count - head, at_once);
        run(job);
    }
}

void nb_cpu_delta_rule(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                       const nb_delta_rule *rule)
{
    delta_job job = {s, .call = {nb_routines_of(s), rule, qkv, gates, .o = o}};
    run_all(&job, run_forward);
}

void nb_cpu_delta_rule_backward(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                                nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule)
{
    delta_job job = {s, .call = {nb_routines_of(s), rule, qkv, gates, .dqkv = dqkv,
                                 .d_gates = d_gates, .d_o = d_o}};
    run_all(&job, run_backward);
}
