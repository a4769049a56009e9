/* The experts, a wave at a time (see waves.h). For a row with the routing weight w:
 *
 *     gate_up = GateUp(x)       dm = dy Down, without w
 *     m = glu(gate_up)          dw = dm . m + dy . Down's bias
 *     y += w Down(m)            dx += glu'(w dm) GateUp
 *
 * So the backward pass needs neither Down's output nor a forward product. A linear is a product for
 * each group of the wave, and those are spread over the threads together. */
#include "kernels/cpu/experts.h"

#include "base/parallel.h"
#include "kernels/cpu/waves.h"

/* -- Scratch -- */

/* Each is laid out as fp32. An operand in bf16 takes the first half of each row. */
typedef struct {
    nb_tensor outer;      /* [rows, D]: the wave's x or dy, and later its results */
    nb_tensor inner;      /* [rows, F]: m or dm */
    nb_tensor u, du;      /* [rows, r] */
    nb_tensor words;      /* in bf16 with an adapter: pairs of rows of a gradient */
    nb_tensor token_sums; /* in bf16: [a window's tokens, D] */
    nb_tensor indices;
    int64_t float_count;
} workspace;

/* Without memory, it only counts. */
static nb_tensor take(workspace *w, float *memory, int64_t rows, int64_t cols)
{
    nb_tensor t = {memory ? memory + w->float_count : NULL, NB_F32, rows, cols,
                   nb_scratch_stride(cols)};
    w->float_count += cols > 0 ? rows * t.stride : 0;
    return t;
}

static workspace lay_out(float *memory, const nb_routines *routines, const nb_kernel_limits *limits)
{
    const int64_t d = limits->hidden_size, f = limits->experts.width;
    const int64_t rows = NB_MIN(limits->token_count * limits->experts.chosen_count, NB_WAVE_ROWS);
    const bool rounds = routines->dtype != NB_F32;
    workspace w = {0};
    w.outer = take(&w, memory, rows, d);
    w.inner = take(&w, memory, rows, f);
    w.u = take(&w, memory, rows, limits->rank);
    w.du = take(&w, memory, rows, limits->rank);
    w.words = take(&w, memory, rounds && limits->rank > 0 ? (rows + NB_WAVE_GROUPS) / 2 : 0,
                   NB_MAX(NB_MAX(d, 2 * f), limits->rank));
    w.token_sums = take(&w, memory, rounds ? NB_MIN(limits->token_count, NB_WINDOW_TOKENS) : 0, d);
    w.indices = take(&w, memory, 1, nb_wave_index_count(limits->experts, limits->token_count));
    return w;
}

nb_scratch_need nb_experts_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    if (limits->experts.count == 0)
        return (nb_scratch_need){0};
    return (nb_scratch_need){.per_thread = 2 * nb_scratch_stride(limits->hidden_size),
                             .shared = lay_out(NULL, routines, limits).float_count};
}

typedef enum { FORWARD, BACKWARD } direction;

typedef struct {
    const nb_stream *stream;
    const nb_routines *routines;
    const nb_experts *experts;
    nb_expert_glu form;
    nb_tensor weights, d_weights;
    nb_tensor out, addend; /* y and the residual, or dx */
    direction pass;
    workspace w;
    nb_wave wave;
} experts_job;

static int64_t rank_of(const nb_experts *experts, const nb_linear_part *part)
{
    return part->a.data ? part->a.rows / experts->sizes.count : 0;
}

static experts_job job_of(const nb_stream *s, nb_tensor x, const nb_routing *routing,
                          const nb_experts *experts)
{
    experts_job job = {s, nb_routines_of(s), experts, .weights = routing->weights};
    job.form = (nb_expert_glu){nb_gate_of(experts->activation), INFINITY, 0};
    if (experts->clamp.limit > 0)
        job.form = (nb_expert_glu){{experts->clamp.slope, 0, true}, experts->clamp.limit, 1};

    int64_t rank = NB_MAX(rank_of(experts, &experts->gate_up), rank_of(experts, &experts->down));
    const nb_kernel_limits sizes = {.token_count = x.rows,
                                    .hidden_size = x.cols,
                                    .experts = experts->sizes,
                                    .rank = (int32_t)rank};
    float *memory = nb_shared_scratch(s, nb_experts_need(job.routines, &sizes).shared);
    job.w = lay_out(memory, job.routines, &sizes);
    job.wave = nb_waves_begin(job.w.indices.data, routing->choices, experts->sizes);
    return job;
}

/* -- Rows -- */

typedef struct {
    const nb_wave *wave;
    nb_tensor rows, tokens;
} gather_job;

static void gather_row(const void *context, int64_t row, int thread)
{
    (void)thread;
    const gather_job *job = context;
    memcpy(nb_tensor_at(job->rows, row, 0),
           nb_tensor_at(job->tokens, nb_choice_of(job->wave, row).token, 0),
           (size_t)job->rows.cols * nb_dtype_size(job->rows.dtype));
}

/* Returns each row's token of t[T, D], in `outer`. */
static nb_tensor gather(const experts_job *job, nb_tensor t)
{
    nb_tensor rows = nb_narrowed_view(job->routines, job->w.outer);
    nb_for_each_row(job->stream, job->wave.rows, t.cols, gather_row,
                    &(gather_job){&job->wave, rows, t});
    return rows;
}

static float *element_of(nb_tensor t, nb_choice choice)
{
    return nb_row(t, choice.token) + choice.column;
}

/* Adds the rows of `outer` that belong to token t of the window. A token's rows come in the order
 * of their experts, however the waves are cut, and its sum stays in fp32 until the last. */
static void add_to_token(const void *context, int64_t t, int thread)
{
    (void)thread;
    const experts_job *job = context;
    const nb_wave *wave = &job->wave;
    const int64_t k = wave->choices.cols, token = wave->window.first_token + t;
    float *sum = job->out.dtype == NB_F32 ? nb_row(job->out, token) : nb_row(job->w.token_sums, t);
    for (int64_t i = 0; i < k; i++) {
        int64_t row = wave->window.places[t * k + i] - wave->start;
        if (row < 0 || row >= wave->rows)
            continue;
        if (i == 0 && job->addend.data)
            nb_load_row(job->routines, sum, job->addend, token);
        float weight =
            job->pass == FORWARD ? *element_of(job->weights, nb_choice_of(wave, row)) : 1;
        job->routines->add_scaled(sum, i > 0 || job->addend.data ? sum : NULL,
                                  nb_row(job->w.outer, row), weight, job->out.cols);
        if (i == k - 1)
            nb_store_row(job->routines, job->out, token, sum);
    }
}

static void add_to_tokens(const experts_job *job)
{
    int64_t token_count = job->wave.window.token_count;
    nb_for_each_row(job->stream, token_count,
                    NB_CEIL_DIV(job->wave.rows * job->out.cols, token_count), add_to_token, job);
}

static nb_tensor kept_of(const experts_job *job)
{
    return nb_rows_of_wave(job->experts->kept_gate_up, &job->wave);
}

static void glu_row(const void *context, int64_t row, int thread)
{
    (void)thread;
    const experts_job *job = context;
    job->routines->expert_glu(nb_row(job->w.inner, row), nb_tensor_at(kept_of(job), row, 0),
                              job->form, job->w.inner.cols, job->routines->dtype);
}

/* With dy in `outer` and dm in `inner`, where it leaves w m. */
static void glu_row_backward(const void *context, int64_t row, int thread)
{
    const experts_job *job = context;
    const nb_routines *routines = job->routines;
    nb_choice choice = nb_choice_of(&job->wave, row);
    float d_weight = routines->expert_glu_backward(
        nb_tensor_at(kept_of(job), row, 0), nb_row(job->w.inner, row),
        *element_of(job->weights, choice), job->form, job->w.inner.cols, routines->dtype);
    const nb_weight *biases = &job->experts->down.bias;
    if (biases->format) {
        const int64_t d = biases->cols;
        float *bias = nb_thread_scratch(job->stream, thread), *dy = bias + nb_scratch_stride(d);
        routines->decode(bias, biases, nb_chosen_expert(&job->wave, choice) * d, d);
        nb_load_row(routines, dy, nb_narrowed_view(routines, job->w.outer), row);
        d_weight += routines->dot(dy, bias, d);
    }
    *element_of(job->d_weights, choice) = d_weight;
}

/* -- Linears -- */

static nb_tensor rows_of_group(nb_tensor t, const nb_group *group)
{
    return nb_tensor_rows(t, group->first_row, group->rows);
}

/* The group's expert's part of an a, a b or one of their gradients. */
static nb_tensor of_expert(const experts_job *job, nb_tensor stack, const nb_group *group)
{
    int64_t rows = stack.rows / job->experts->sizes.count;
    return nb_tensor_rows(stack, group->expert * rows, rows);
}

static nb_term term_of(nb_tensor left, const nb_group *group, nb_right right)
{
    return (nb_term){nb_left_of(rows_of_group(left, group)), right, .depth = left.cols};
}

/* Returns u = lora_scale x A^T, or backward du = lora_scale dy B, in the routines' dtype. It is
 * absent if the part is not adapted. */
static nb_tensor project_down(const experts_job *job, nb_tensor input, const nb_linear_part *part,
                              direction way)
{
    if (!part->a.data)
        return (nb_tensor){0};
    const nb_wave *wave = &job->wave;
    nb_tensor out = nb_matrix(way == FORWARD ? job->w.u.data : job->w.du.data, NB_F32, wave->rows,
                              rank_of(job->experts, part));
    nb_product products[NB_WAVE_GROUPS];
    for (int g = 0; g < wave->group_count; g++) {
        const nb_group *group = &wave->groups[g];
        nb_right factor = {.values = of_expert(job, way == FORWARD ? part->a : part->b, group),
                           .transposed = way == FORWARD};
        products[g] = (nb_product){.out = rows_of_group(out, group),
                                   .terms = {term_of(input, group, factor)},
                                   .term_count = 1};
    }
    nb_multiply(job->stream, products, wave->group_count);
    job->routines->scale(out.data, out.data, job->experts->lora_scale, out.rows * out.cols);
    return nb_narrow_in_place(job->routines, out);
}

/* out = x W^T + bias + u B^T, or backward dy W + du A. `hidden` is that u or du. */
static void multiply_groups(const experts_job *job, nb_tensor out, nb_tensor input,
                            nb_tensor hidden, const nb_linear_part *part, direction way)
{
    const nb_wave *wave = &job->wave;
    const int64_t weight_rows = part->weight.rows / job->experts->sizes.count;
    nb_product products[NB_WAVE_GROUPS];
    for (int g = 0; g < wave->group_count; g++) {
        const nb_group *group = &wave->groups[g];
        nb_right right = {&part->weight, group->expert * weight_rows, .transposed = way == FORWARD};
        products[g] = (nb_product){.out = rows_of_group(out, group),
                                   .bias = way == FORWARD && part->bias.format ? &part->bias : NULL,
                                   .bias_row = group->expert,
                                   .terms = {term_of(input, group, right)},
                                   .term_count = 1};
        if (!hidden.data)
            continue;
        right = (nb_right){.values = of_expert(job, way == FORWARD ? part->b : part->a, group),
                           .transposed = way == FORWARD};
        products[g].terms[products[g].term_count++] = term_of(hidden, group, right);
    }
    nb_multiply(job->stream, products, wave->group_count);
}

static void apply(const experts_job *job, nb_tensor y, nb_tensor x, const nb_linear_part *part)
{
    multiply_groups(job, y, x, project_down(job, x, part, FORWARD), part, FORWARD);
}

/* -- The adapter's gradients -- */

enum { PAIRING_COLS = 256 };

typedef struct {
    const experts_job *job;
    nb_tensor t;
} pairing_job;

static void pair_piece(void *context, int64_t index, int thread)
{
    (void)thread;
    const pairing_job *pairing = context;
    const experts_job *job = pairing->job;
    const nb_group *group = &job->wave.groups[index % job->wave.group_count];
    int64_t col = index / job->wave.group_count * PAIRING_COLS;
    nb_tensor piece = nb_tensor_cols(pairing->t, col, NB_MIN(pairing->t.cols - col, PAIRING_COLS));
    job->routines->pair_rows(nb_row(job->w.words, group->first_pair) + col, job->w.words.stride,
                             rows_of_group(piece, group));
}

/* Each group's expert's gradient += left^T right, over the group's rows. */
static void add_gradients(const experts_job *job, nb_tensor gradients, nb_tensor left,
                          nb_tensor right)
{
    const nb_wave *wave = &job->wave;
    if (left.dtype != NB_F32)
        nb_parallel_for(job->stream->device->thread_count,
                        wave->group_count * NB_CEIL_DIV(left.cols, PAIRING_COLS), pair_piece,
                        &(pairing_job){job, left});
    nb_product products[NB_WAVE_GROUPS];
    for (int g = 0; g < wave->group_count; g++) {
        const nb_group *group = &wave->groups[g];
        nb_tensor words = left.dtype == NB_F32 ? rows_of_group(left, group)
                                               : nb_tensor_rows(job->w.words, group->first_pair,
                                                                NB_CEIL_DIV(group->rows, 2));
        nb_tensor gradient = of_expert(job, gradients, group);
        nb_term term = {nb_left_transposed(words),
                        {.values = rows_of_group(right, group)},
                        .depth = group->rows};
        products[g] = (nb_product){gradient, gradient, .terms = {term}, .term_count = 1};
    }
    nb_multiply(job->stream, products, wave->group_count);
}

/* dA += du^T x, and dB += dy^T u */
static void add_adapter_gradients(const experts_job *job, nb_tensor dy, nb_tensor du, nb_tensor x,
                                  const nb_linear_part *part)
{
    add_gradients(job, part->a_gradient, du, x);
    add_gradients(job, part->b_gradient, dy, project_down(job, x, part, FORWARD));
}

static void clear_gradients(nb_stream *s, const nb_linear_part *part)
{
    if (!part->a.data)
        return;
    nb_host_zero(s, part->a_gradient);
    nb_host_zero(s, part->b_gradient);
}

/* -- The passes -- */

void nb_cpu_experts(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                    const nb_routing *routing, const nb_experts *experts)
{
    experts_job job = job_of(s, x, routing, experts);
    job.out = y;
    job.addend = residual;
    job.pass = FORWARD;
    const nb_tensor m = nb_narrowed_view(job.routines, job.w.inner);
    while (nb_wave_advance(&job.wave)) {
        apply(&job, kept_of(&job), gather(&job, x), &experts->gate_up);
        if (!y.data)
            continue;
        nb_for_each_row(s, job.wave.rows, 2 * m.cols, glu_row, &job);
        apply(&job, job.w.outer, m, &experts->down);
        add_to_tokens(&job);
    }
}

void nb_cpu_experts_backward(nb_stream *s, nb_tensor dx, nb_tensor d_weights, nb_tensor dy,
                             nb_tensor x, const nb_routing *routing, const nb_experts *experts)
{
    const nb_linear_part *gate_up = &experts->gate_up, *down = &experts->down;
    experts_job job = job_of(s, x, routing, experts);
    job.out = dx;
    job.pass = BACKWARD;
    job.d_weights = d_weights;
    clear_gradients(s, gate_up);
    clear_gradients(s, down);
    const nb_tensor weighted_m = nb_narrowed_view(job.routines, job.w.inner);
    while (nb_wave_advance(&job.wave)) {
        nb_tensor dz = gather(&job, dy), du = project_down(&job, dz, down, BACKWARD);
        multiply_groups(&job, job.w.inner, dz, du, down, BACKWARD);
        nb_for_each_row(s, job.wave.rows, 2 * weighted_m.cols, glu_row_backward, &job);
        if (du.data)
            add_adapter_gradients(&job, dz, du, weighted_m, down);

        nb_tensor d_gate_up = kept_of(&job);
        du = project_down(&job, d_gate_up, gate_up, BACKWARD);
        if (du.data)
            add_adapter_gradients(&job, d_gate_up, du, gather(&job, x), gate_up);
        multiply_groups(&job, job.w.outer, d_gate_up, du, gate_up, BACKWARD);
        add_to_tokens(&job);
    }
}
