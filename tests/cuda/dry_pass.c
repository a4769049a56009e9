#include "dry_pass.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "engine/model/loss.h"
#include "engine/model/transformer.h"
#include "model/config_reader.h"

/* Keeps its first failure. */
typedef struct {
    const nb_kernels *kernels;
    nb_device *device;
    nb_stream *stream;
    bool ok;
    nb_error *err;
} bench;

static void *bytes_of(bench *b, size_t size_bytes)
{
    void *memory = b->ok ? b->kernels->allocate(b->device, size_bytes, b->err) : NULL;
    b->ok = memory != NULL;
    return memory;
}

/* Each array is an allocation of its own, so that a read past its end shows. */
static nb_weight weight_of(bench *b, nb_weight_format format, int64_t rows, int64_t cols)
{
    size_t count = (size_t)(rows * cols), blocks = NB_CEIL_DIV(count, NB_NF4_BLOCK_VALUES);
    nb_weight w = {.format = format, .rows = rows, .cols = cols};
    w.values = bytes_of(b, format == NB_WEIGHT_NF4 ? count / 2 : count * 2);
    if (format == NB_WEIGHT_NF4) {
        w.scale_codes = bytes_of(b, blocks);
        w.scale_levels = bytes_of(b, 256 * sizeof(float));
        w.group_scales = bytes_of(b, NB_CEIL_DIV(blocks, NB_NF4_GROUP_BLOCKS) * sizeof(float));
    }
    return w;
}

/* Layers of one kind share their weights. */
static nb_model_weights *weights_of(bench *b, const nb_model_config *config, const dry_pass *sizes)
{
    nb_model_weights *weights = nb_alloc(1, sizeof *weights);
    weights->head = weight_of(b, sizes->head_format, config->vocab_size, config->hidden_size);
    weights->embedding = weights->head;
    weights->final_norm = weight_of(b, NB_WEIGHT_BF16, 1, config->hidden_size);
    if (config->layer_input_size > 0)
        weights->layer_input_table =
            weight_of(b, NB_WEIGHT_BF16, sizes->token_count,
                      (int64_t)config->layer_count * config->layer_input_size);
    const nb_layer_weights *of_kind[NB_MAX_LAYER_KINDS] = {0};
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        const nb_layer_weights **first = &of_kind[config->kind_of[layer]];
        if (*first) {
            weights->layers[layer] = **first;
            continue;
        }
        *first = &weights->layers[layer];
        weights->layers[layer].output_scale =
            nb_kind_of(config, layer)->has_output_scale ? 0.5F : 1;
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        int count = nb_shard_slots(slots, config, nb_layer_stage(layer));
        for (const nb_slot *slot = slots; slot < slots + count; slot++)
            *nb_weight_of_slot(weights, config, slot) =
                weight_of(b, nb_slot_may_be_quantized(slot) ? NB_WEIGHT_NF4 : NB_WEIGHT_BF16,
                          slot->rows, slot->cols);
    }
    return weights;
}

static bool parse_config(nb_model_config *config, const dry_pass *sizes, nb_error *err)
{
    char *qwen3 = nb_json_line(json_pack(
        "{ss si si si si si si sb}", "model_type", "qwen3", "vocab_size", sizes->vocab_size,
        "hidden_size", sizes->hidden_size, "intermediate_size", sizes->intermediate_size,
        "num_hidden_layers", sizes->layer_count, "num_attention_heads", sizes->head_count,
        "num_key_value_heads", 8, "attention_bias", sizes->has_bias));
    const char *text = sizes->config ? sizes->config : qwen3;
    bool ok = nb_model_config_parse(config, text, strlen(text), "the config", err);
    free(qwen3);
    return ok;
}

/* t[i] = (first + step * i) % bound */
static void write_indices(bench *b, nb_tensor t, int32_t first, int32_t step, int32_t bound)
{
    int32_t *values = nb_alloc((size_t)t.cols, sizeof *values);
    for (int32_t i = 0; i < t.cols; i++)
        values[i] = (first + step * i) % bound;
    b->kernels->upload(b->stream, t.data, values, (size_t)t.cols * sizeof *values);
    b->ok = b->kernels->synchronize(b->stream, b->err);
    free(values);
}

static nb_forest write_roots(bench *b, nb_tensor input, const dry_pass *sizes)
{
    int32_t count = sizes->token_count / sizes->example_length;
    nb_limb *limbs = nb_alloc((size_t)count, sizeof *limbs);
    for (int32_t i = 0; i < count; i++)
        limbs[i] = (nb_limb){.row_count = sizes->example_length, .parent = NB_NO_LIMB};
    nb_forest forest = nb_link_limbs(limbs, count);
    forest.limbs.data = input.data;
    b->kernels->upload(b->stream, input.data, limbs, (size_t)count * sizeof *limbs);
    free(limbs);
    return forest;
}

/* Tokens and labels end with the last word. */
static void write_inputs(bench *b, const nb_input_tensors *in, const nb_pass *pass)
{
    int32_t tokens = pass->token_count, words = pass->workload->config.vocab_size;
    write_indices(b, in->tokens, words - tokens, 1, words);
    write_indices(b, in->labels, words - 1, 0, words);
    write_indices(b, in->positions, 0, 1, pass->forest.longest_path);
    write_indices(b, in->rotation_rows, 0, 1, pass->forest.longest_path);
    write_indices(b, in->row_numbers, 0, 1, tokens);
    write_indices(b, in->predicting_rows, tokens - pass->prediction_count, 1, tokens);
}

static void run(bench *b, const nb_workload *workload, nb_memory_plan *plan, const dry_pass *sizes)
{
    nb_memory_plan_make(plan, bytes_of(b, plan->size_bytes), workload, b->kernels, NB_KEEP_ALL);
    int32_t layer_count = workload->config.layer_count;
    int32_t kept_count = sizes->keeps_decoded ? layer_count : 0;
    size_t kept_bytes = nb_memory_plan_keep_decoded(NULL, NULL, workload, b->kernels, kept_count);
    nb_memory_plan_keep_decoded(plan, bytes_of(b, kept_bytes), workload, b->kernels, kept_count);
    nb_model_weights *weights = weights_of(b, &workload->config, sizes);
    nb_pass pass = {.kernels = b->kernels,
                    .stream = b->stream,
                    .workload = workload,
                    .weights = weights,
                    .memory = plan,
                    .embedding_rows = plan->inputs.tokens,
                    .training = true,
                    .token_count = sizes->token_count,
                    .prediction_count = sizes->target_count};
    if (b->ok) {
        for (int32_t layer = 0; layer < layer_count; layer++)
            nb_transformer_prepare_base(&pass, layer);
        pass.forest = write_roots(b, plan->inputs.limbs, sizes);
        write_inputs(b, &plan->inputs, &pass);
        for (int32_t layer = 0; layer < layer_count; layer++)
            nb_transformer_prepare_adapter(&pass, layer);
        nb_transformer_forward(&pass);
        nb_head_loss(&pass, 1);
        nb_transformer_backward(&pass, 1);
        b->ok = b->kernels->synchronize(b->stream, b->err);
    }
    free(weights);
}

static const nb_kernels *given_kernels;

/* Weights that were never written would send every token to the first k experts. Here choice j
 * falls among the experts j, j + k, ..., and more often on the first of them. */
static void route_unevenly(nb_stream *s, const nb_routing *routing, const nb_router *router)
{
    const nb_tensor t = routing->choices;
    const int64_t k = t.cols, count = (t.rows - 1) * t.stride + k, runs = router->logits.cols / k;
    int32_t *choices = nb_alloc((size_t)count, sizeof *choices);
    for (int64_t i = 0; i < t.rows * k; i++) {
        double share = pow(fmod((double)i * 0.6180339887, 1), 1.5);
        choices[i / k * t.stride + i % k] = (int32_t)(i % k + k * (int64_t)(share * (double)runs));
    }
    given_kernels->route(s, routing, router);
    given_kernels->upload(s, t.data, choices, (size_t)count * sizeof *choices);
    free(choices);
}

bool dry_pass_run(const nb_kernels *kernels, const dry_pass *sizes, nb_error *err)
{
    nb_kernels spreading = *kernels;
    spreading.route = route_unevenly;
    given_kernels = kernels;
    kernels = &spreading;
    nb_workload workload = {.purpose = NB_TRAIN,
                            .limits = {sizes->token_count, sizes->example_length, 0},
                            .lora = {.rank = sizes->rank, .alpha = 32, .dropout = sizes->dropout}};
    if (!parse_config(&workload.config, sizes, err) ||
        !nb_lora_set_targets(&workload.lora, &workload.config, NB_LIST("all-linear"), err))
        return false;
    bench b = {.kernels = kernels, .device = kernels->device_open(0, 1, err), .err = err};
    if (!b.device)
        return false;
    workload.parameters = nb_parameters_new(&workload.lora, &workload.config);
    nb_memory_plan *plan = nb_alloc(1, sizeof *plan);
    nb_memory_plan_make(plan, NULL, &workload, kernels, NB_KEEP_ALL);
    b.stream = kernels->stream_open(b.device, &plan->kernel_limits, err);
    b.ok = b.stream != NULL;
    if (b.ok) {
        run(&b, &workload, plan, sizes);
        kernels->stream_close(b.stream);
    }
    kernels->device_close(b.device);
    free(plan);
    nb_parameters_free(&workload.parameters);
    return b.ok;
}
