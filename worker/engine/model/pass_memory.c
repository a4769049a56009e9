#include "engine/model/pass_memory.h"

#include "engine/model/branch.h"
#include "model/config/rope.h"

static int64_t most_features(const nb_model_config *config)
{
    int64_t most = 0;
    for (const nb_layer_kind *kind = config->kinds; kind < config->kinds + config->kind_count;
         kind++) {
        int64_t outputs[NB_LINEAR_COUNT] = {0};
        most = NB_MAX(most, kind->experts.sizes.count); /* the router's */
        for (const nb_module *m = kind->modules; m < kind->modules + kind->module_count; m++) {
            if (m->linear == NB_NO_LINEAR)
                continue;
            outputs[m->linear] += m->outputs;
            most = NB_MAX(most, NB_MAX(outputs[m->linear], m->inputs));
        }
    }
    return most;
}

static nb_kernel_limits kernel_limits(const nb_workload *workload, const nb_kernels *kernels)
{
    const nb_model_config *config = &workload->config;
    int64_t token_count = workload->limits.token_count;
    nb_kernel_limits limits = {
        .token_count = workload->purpose == NB_GENERATE && nb_has_delta_rule(config)
                           ? nb_most_joined_rows(workload, kernels->delta_state_period)
                           : token_count,
        .key_count = workload->limits.example_length,
        .feature_count = most_features(config),
        .hidden_size = config->hidden_size,
        .vocab_size = nb_vocab_size(workload),
        .loss_row_count = workload->purpose == NB_GENERATE
                              ? 0
                              : NB_MIN(token_count, nb_loss_chunk_rows(workload, kernels)),
        .fork_count = workload->limits.fork_count,
        .text_count = workload->purpose == NB_GENERATE ? workload->text_count : 0,
        .rank = workload->lora.rank,
    };
    for (const nb_layer_kind *kind = config->kinds; kind < config->kinds + config->kind_count;
         kind++) {
        limits.head_count = NB_MAX(limits.head_count, kind->attention.head_count);
        limits.kv_head_count = NB_MAX(limits.kv_head_count, kind->attention.kv_head_count);
        limits.head_size = NB_MAX(limits.head_size, kind->attention.head_size);
        if (kind->mixer == NB_MIXER_GATED_DELTA)
            limits.delta = kind->delta;
        if (kind->feed == NB_FEED_EXPERTS)
            limits.experts = kind->experts.sizes;
    }
    return limits;
}

static bool drops(const nb_workload *workload)
{
    return workload->purpose == NB_TRAIN && workload->lora.dropout > 0;
}

static nb_input_tensors take_inputs(nb_arena *a, const nb_workload *workload)
{
    nb_input_tensors inputs = {0};
    inputs.tokens = nb_take_matrix(a, NB_I32, 1, a->most_tokens);
    inputs.positions = nb_take_matrix(a, NB_I32, 1, a->most_tokens);
    inputs.limbs = nb_take_matrix(a, NB_I32, 1, a->most_tokens * NB_LIMB_WORDS);
    inputs.rotation_rows = nb_take_matrix(a, NB_I32, 1, a->most_tokens);
    inputs.query_scales = nb_take_matrix(a, NB_F32, 1, a->most_tokens);
    inputs.row_numbers = nb_take_matrix(a, NB_I32, 1, a->most_tokens);
    inputs.predicting_rows = nb_take_matrix(a, NB_I32, 1, a->most_tokens);
    inputs.labels = nb_take_matrix(a, NB_I32, 1, a->most_tokens);
    if (workload->purpose == NB_TRAIN)
        inputs.loss_weights = nb_take_matrix(a, NB_F32, 1, a->most_tokens);
    if (drops(workload)) {
        inputs.token_keys = nb_take_matrix(a, NB_I64, 1, a->most_tokens);
        inputs.prediction_keys = nb_take_matrix(a, NB_I64, 1, a->most_tokens);
    }
    if (workload->lora.embedding_tokens.count > 0) {
        inputs.trained_places = nb_take_matrix(a, NB_I32, 1, a->most_tokens);
        inputs.trained_rows = nb_take_matrix(a, NB_I32, 1, a->most_tokens);
    }
    if (workload->purpose == NB_GENERATE) {
        inputs.text_indices =
            nb_take_matrix(a, NB_I32, 1, nb_most_text_indices(workload, a->delta_state_period));
        inputs.uniforms = nb_take_matrix(a, NB_F32, 1, workload->text_count);
    }
    return inputs;
}

/* -- The layers' activations -- */

static nb_lifetime own_from(const nb_workload *workload, bool is_recomputed)
{
    if (workload->purpose != NB_TRAIN)
        return NB_LENT;
    return is_recomputed ? NB_KEPT : NB_RECOMPUTABLE;
}

static bool norms_output(const nb_model_config *config, int32_t layer, nb_branch_id branch)
{
    return nb_kind_of(config, layer)->norms[nb_output_norm_of(branch)].name != NULL;
}

static void take_layer(nb_planned_branch *planned, nb_branch_memory *m, const nb_workload *workload,
                       int32_t layer, nb_memory_level level)
{
    const nb_model_config *config = &workload->config;
    const nb_branches branches = nb_branches_of(config, layer);
    for (int b = 0; b < branches.count; b++) {
        m->own_from = own_from(workload, level >= NB_KEEP_LAYER_INPUTS);
        nb_arena *recomputable = nb_arena_for(m, NB_RECOMPUTABLE);
        nb_arena *of_x = b == NB_MIXER_BRANCH ? nb_arena_for(m, NB_KEPT) : recomputable;
        /* Where layers have inputs of their own, linears read the stream with no norm between. */
        planned[b].x = config->layer_input_size > 0
                           ? nb_take_linear_operand(of_x, config->hidden_size)
                           : nb_take_activation(of_x, config->hidden_size);
        if (norms_output(config, layer, (nb_branch_id)b))
            planned[b].unnormed = nb_take_activation(recomputable, config->hidden_size);

        if (b == NB_FEED_BRANCH)
            m->own_from = own_from(workload, level >= NB_RECOMPUTE_FEED);
        planned[b].memory = *m;
        branches.items[b]->plan(m, workload, layer);
    }
}

/* Every layer starts at the beginning of `overlaid`. Returns the most that any takes of it. */
static size_t take_layers(nb_memory_plan *plan, nb_arena *own, nb_arena overlaid,
                          const nb_workload *workload, nb_memory_level level)
{
    size_t overlaid_bytes = 0;
    for (int32_t layer = 0; layer < workload->config.layer_count; layer++) {
        nb_branch_memory m = {.own = *own, .overlaid = overlaid};
        take_layer(plan->layers[layer].branches, &m, workload, layer, level);
        *own = m.own;
        overlaid_bytes = NB_MAX(overlaid_bytes, m.overlaid.used_bytes);
    }
    return overlaid_bytes;
}

static void take_activations(nb_memory_plan *plan, nb_arena *a, const nb_workload *workload,
                             nb_memory_level level)
{
    nb_arena overlaid = *a;
    overlaid.block = NULL;
    overlaid.used_bytes = 0;
    /* A gap between one kind's tensors may lie within a tensor of another kind. */
    overlaid.guards_gaps = workload->config.kind_count == 1;
    nb_arena counter = overlaid;
    overlaid.block = nb_take_bytes(a, take_layers(plan, &counter, overlaid, workload, level));
    take_layers(plan, a, overlaid, workload, level);

    int64_t width = workload->config.hidden_size;
    plan->output = nb_layer_input(plan, 0); /* without training, that is every layer's x */
    plan->n = nb_take_linear_operand(a, width);
    plan->losses = nb_take_matrix(a, NB_F32, 1, a->most_tokens);
    if (workload->purpose == NB_TRAIN) {
        plan->output = nb_take_activation(a, width);
        plan->dn = nb_take_activation(a, width);
        plan->d_stream = nb_take_linear_operand(a, width);
        if (norms_output(&workload->config, 0, NB_MIXER_BRANCH))
            plan->d_unnormed = nb_take_linear_operand(a, width);
    }
}

/* -- The head -- */

/* With rows of whole vectors, which do not all compete for the same sets of a cache. */
static nb_tensor take_floats(nb_arena *a, int64_t rows, int64_t cols)
{
    nb_tensor t = nb_take_matrix(a, NB_F32, rows,
                                 NB_ROUND_UP(cols, 8) + a->skew_bytes / (int64_t)sizeof(float));
    t.cols = cols;
    return t;
}

static void take_head(nb_memory_plan *plan, nb_arena *a, const nb_workload *workload)
{
    const nb_lora *lora = &workload->lora;
    nb_head_memory *head = &plan->head;
    int64_t rows = NB_MAX(plan->kernel_limits.loss_row_count, plan->kernel_limits.text_count);
    int64_t width = workload->config.hidden_size;
    int64_t words = NB_ROUND_UP((int64_t)nb_vocab_size(workload), 8);
    int64_t token_count = nb_lora_tokens_in_head(lora, &workload->config)->count;
    int64_t rank = nb_lora_adapts_head(lora) ? NB_ROUND_UP(lora->rank, 8) : 0;
    head->tokens = nb_take_matrix(a, NB_I32, 1, token_count);
    head->logits = take_floats(a, rows, words);
    head->token_logits = take_floats(a, rows, token_count);
    head->u = nb_take_rows(a, rows, rank);
    if (rank > 0 && lora->use_dora)
        head->unscaled = take_floats(a, rows, words);
    if (workload->purpose != NB_TRAIN)
        return;
    head->d_logits = nb_take_rows(a, rows, words);
    head->d_token_logits = nb_take_rows(a, rows, token_count);
    head->du = nb_take_rows(a, rows, rank);
    if (drops(workload) && nb_lora_adapts_head(lora)) {
        head->dropped = nb_take_rows(a, rows, width);
        head->rest = nb_take_rows(a, rows, width);
        head->through = nb_take_rows(a, rows, width);
    }
}

/* -- The adapter -- */

static void take_sum(nb_memory_plan *plan, nb_arena *a, const nb_workload *workload)
{
    int32_t stage_count = nb_shard_count(&workload->config);
    int64_t count = 0;
    int64_t firsts[NB_MAX_STAGES];
    for (int32_t stage = 0; stage < stage_count; stage++) {
        int64_t value_count = nb_span_of(workload, stage).count;
        plan->stages[stage].sum = nb_matrix(NULL, NB_I64, 1, value_count);
        firsts[stage] = count;
        count += NB_ROUND_UP(value_count, NB_ARENA_ALIGNMENT_BYTES / (int)sizeof(int64_t));
    }
    plan->sum = nb_take_matrix(a, NB_I64, 1, count);
    plan->fault = nb_take_matrix(a, NB_I32, 1, 1);
    for (int32_t stage = 0; plan->sum.data && stage < stage_count; stage++)
        plan->stages[stage].sum.data = nb_tensor_at(plan->sum, 0, firsts[stage]);
}

/* A tied head adds to the embedding's gradient long before the backward pass gets there, so that
 * has memory of its own. The head's magnitudes come last, and get gradients for the padding too. */
static void take_gradients(nb_memory_plan *plan, nb_arena *a, const nb_workload *workload)
{
    int32_t head = nb_head_stage(&workload->config);
    int64_t most_count = 0;
    for (int32_t stage = NB_FIRST_LAYER_STAGE; stage <= head; stage++)
        most_count = NB_MAX(most_count, nb_span_of(workload, stage).count);
    nb_tensor shared = nb_take_matrix(a, NB_F32, 1, most_count + (workload->lora.use_dora ? 8 : 0));
    for (int32_t stage = NB_FIRST_LAYER_STAGE; stage <= head; stage++)
        plan->stages[stage].gradient = shared;
    plan->stages[NB_EMBEDDING_STAGE].gradient =
        nb_take_matrix(a, NB_F32, 1, nb_span_of(workload, NB_EMBEDDING_STAGE).count);
}

static void take_adapter(nb_memory_plan *plan, nb_arena *a, const nb_workload *workload)
{
    for (int32_t stage = 0; stage < nb_shard_count(&workload->config); stage++)
        plan->stages[stage].adapter =
            nb_take_matrix(a, a->activation_dtype, 1, nb_span_of(workload, stage).count);
    if (workload->purpose == NB_TRAIN) {
        take_gradients(plan, a, workload);
        take_sum(plan, a, workload);
    }
}

static void take_dora(nb_memory_plan *plan, nb_arena *a, const nb_workload *workload)
{
    const nb_parameters *table = &workload->parameters;
    int64_t counts[NB_MAX_STAGES] = {0}, widest = 0, rank = workload->lora.rank;
    for (const nb_parameter *p = table->items; p < table->items + table->count; p++) {
        if (p->role == NB_DORA_MAGNITUDES) {
            counts[p->stage] += NB_ROUND_UP(p->cols, 8);
            widest = NB_MAX(widest, p->cols);
        }
    }
    for (int32_t stage = 0; stage < nb_shard_count(&workload->config); stage++)
        plan->stages[stage].dora = nb_take_matrix(a, NB_F32, 3, counts[stage]);
    plan->dora_room.products = take_floats(a, rank, widest);
    plan->dora_room.gram = nb_take_rows(a, rank, NB_ROUND_UP(rank, 8));
    if (drops(workload)) {
        plan->input_room = nb_take_activation(a, plan->kernel_limits.feature_count);
        plan->output_room = nb_take_activation(a, plan->kernel_limits.feature_count);
    }
}

static void take_prepared(nb_memory_plan *plan, nb_arena *a, const nb_workload *workload,
                          const nb_preparation *preparation)
{
    for (int32_t layer = 0; layer < workload->config.layer_count; layer++) {
        for (nb_layer_linear linear = 0; linear < NB_LINEAR_COUNT; linear++) {
            size_t size_bytes =
                preparation->prepared_bytes(nb_linear_sizes_of(workload, layer, linear));
            plan->layers[layer].prepared[linear] = nb_take_bytes(a, size_bytes);
        }
    }
}

/* -- The whole -- */

void nb_memory_plan_make(nb_memory_plan *plan, void *block, const nb_workload *workload,
                         const nb_kernels *kernels, nb_memory_level level)
{
    const nb_model_config *config = &workload->config;
    NB_ASSERT((workload->lora.rank > 0) == (workload->parameters.count > 0));
    nb_arena a = {
        .block = block,
        .guards_gaps = true,
        .activation_dtype = kernels->activation_dtype,
        .spare_cols = workload->lora.rank ? kernels->spare_cols : 0,
        .skew_bytes = kernels->skew_bytes,
        .delta_state_period = kernels->delta_state_period,
        .most_tokens = workload->limits.token_count,
        .token_count = workload->limits.token_count,
    };
    *plan = (nb_memory_plan){.spare_cols = a.spare_cols,
                             .kernel_limits = kernel_limits(workload, kernels)};

    plan->inputs = take_inputs(&a, workload);
    for (int i = 0; i < config->rope_count; i++)
        plan->rotations[i] = nb_take_matrix(
            &a, NB_F32, nb_rope_row_count(&config->ropes[i], workload->limits.example_length),
            config->ropes[i].size);
    take_activations(plan, &a, workload, level);
    if (nb_trains_head(workload) || workload->purpose == NB_GENERATE)
        take_head(plan, &a, workload);
    take_adapter(plan, &a, workload);
    if (workload->lora.use_dora)
        take_dora(plan, &a, workload);
    if (kernels->preparation)
        take_prepared(plan, &a, workload, kernels->preparation);
    plan->size_bytes = a.used_bytes;
}

size_t nb_memory_plan_keep_decoded(nb_memory_plan *plan, void *block, const nb_workload *workload,
                                   const nb_kernels *kernels, int32_t layer_count)
{
    size_t used_bytes = 0;
    for (int32_t layer = 0; layer < layer_count; layer++) {
        for (nb_layer_linear linear = 0; linear < NB_LINEAR_COUNT; linear++) {
            if (plan)
                plan->layers[layer].decoded[linear] = (char *)block + used_bytes;
            used_bytes +=
                kernels->preparation->decoded_bytes(nb_linear_sizes_of(workload, layer, linear));
        }
    }
    return used_bytes;
}
