#include "engine/node/pass_inputs.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "model/config/rope.h"

/* Fills the first `count` elements of an input. */
static void upload(const nb_pass *pass, nb_tensor input, const void *host, int32_t count)
{
    pass->kernels->upload(pass->stream, input.data, host,
                          (size_t)count * nb_dtype_size(input.dtype));
}

static bool upload_rotations(const nb_pass *pass, int rope, nb_error *err)
{
    nb_tensor rotations = pass->memory->rotations[rope];
    size_t count = (size_t)(rotations.rows * rotations.cols);
    float *table = nb_try_alloc(count, sizeof *table, "the RoPE table", err);
    if (!table)
        return false;
    nb_rope_table(table, &pass->workload->config.ropes[rope],
                  pass->workload->limits.example_length);
    pass->kernels->upload(pass->stream, rotations.data, table, count * sizeof *table);
    free(table);
    return true;
}

bool nb_upload_constants(const nb_pass *pass, nb_error *err)
{
    int32_t count = pass->workload->limits.token_count;
    int32_t *numbers = nb_alloc((size_t)count, sizeof *numbers);
    for (int32_t i = 0; i < count; i++)
        numbers[i] = i;
    upload(pass, pass->memory->inputs.row_numbers, numbers, count);
    free(numbers);

    const nb_model_config *config = &pass->workload->config;
    const nb_trained_tokens *in_head = nb_lora_tokens_in_head(&pass->workload->lora, config);
    if (in_head->count > 0)
        upload(pass, pass->memory->head.tokens, in_head->ids, in_head->count);
    /* The logits' padding is scaled too, and must stay finite. */
    const nb_tensor dora = pass->memory->stages[nb_head_stage(config)].dora;
    if (dora.data)
        pass->kernels->zero(pass->stream, dora);

    for (int rope = 0; rope < pass->workload->config.rope_count; rope++)
        if (!upload_rotations(pass, rope, err))
            return false;
    return true;
}

/* Padding tokens come last, since as inputs they give their row no gradient. */
void nb_upload_trained_tokens(nb_pass *pass, const int32_t *tokens, int32_t count)
{
    const nb_trained_tokens *trained = &pass->workload->lora.embedding_tokens;
    if (trained->count == 0)
        return;
    int32_t *places = nb_alloc((size_t)count, sizeof *places),
            *rows = nb_alloc((size_t)count, sizeof *rows);
    for (int takes_padding = 0; takes_padding <= 1; takes_padding++) {
        pass->learning_count = pass->trained_count;
        for (int32_t t = 0; t < count; t++) {
            bool is_padding = tokens[t] == pass->workload->config.padding_token;
            int32_t row =
                is_padding == takes_padding ? nb_find_trained_token(trained, tokens[t]) : -1;
            if (row >= 0) {
                places[pass->trained_count] = t;
                rows[pass->trained_count++] = row;
            }
        }
    }
    upload(pass, pass->memory->inputs.trained_places, places, pass->trained_count);
    upload(pass, pass->memory->inputs.trained_rows, rows, pass->trained_count);
    free(places);
    free(rows);
}

static void upload_query_scales(nb_pass *pass, const int32_t *positions)
{
    const nb_rope_config *rope = &pass->workload->config.ropes[0];
    pass->scales_queries =
        nb_query_scale(rope, pass->cached_count + pass->forest.longest_path - 1) != 1;
    if (!pass->scales_queries)
        return;
    float *scales = nb_alloc((size_t)pass->token_count, sizeof *scales);
    for (int32_t t = 0; t < pass->token_count; t++)
        scales[t] = nb_query_scale(rope, positions[t]);
    upload(pass, pass->memory->inputs.query_scales, scales, pass->token_count);
    free(scales);
}

/* Example i is lengths[i] tokens long, and this pass has counts[i] of them, from pass->cached_count
 * on. The first RoPE gives every table's rows, as a model with LongRoPE has no other. */
static void upload_positions(nb_pass *pass, const int32_t *counts, const int32_t *lengths,
                             int32_t example_count)
{
    const nb_micro_batch_limits *limits = &pass->workload->limits;
    int32_t *positions = nb_alloc((size_t)limits->token_count, sizeof *positions);
    int32_t *rows = nb_alloc((size_t)limits->token_count, sizeof *rows);
    nb_limb *limbs = nb_alloc((size_t)example_count, sizeof *limbs);
    int32_t t = 0;
    for (int32_t example = 0; example < example_count; example++) {
        NB_ASSERT(t + counts[example] <= limits->token_count);
        NB_ASSERT(pass->cached_count + counts[example] <= lengths[example] &&
                  lengths[example] <= limits->example_length);
        int32_t first_row = nb_rope_first_row(&pass->workload->config.ropes[0], lengths[example]);
        for (int32_t i = 0; i < counts[example]; i++, t++) {
            positions[t] = pass->cached_count + i;
            rows[t] = first_row + positions[t];
        }
        limbs[example] = (nb_limb){.row_count = counts[example], .parent = NB_NO_LIMB};
    }
    pass->token_count = t;
    pass->forest = nb_link_limbs(limbs, example_count);
    pass->forest.limbs.data = pass->memory->inputs.limbs.data;
    upload(pass, pass->memory->inputs.positions, positions, t);
    upload(pass, pass->memory->inputs.rotation_rows, rows, t);
    upload(pass, pass->memory->inputs.limbs, limbs, example_count * NB_LIMB_WORDS);
    upload_query_scales(pass, positions);
    free(positions);
    free(rows);
    free(limbs);
}

void nb_upload_positions(nb_pass *pass, const nb_micro_batch *batch)
{
    upload_positions(pass, batch->example_lengths, batch->example_lengths, batch->example_count);
}

void nb_upload_piece_positions(nb_pass *pass, const nb_text_piece *piece)
{
    pass->cached_count = piece->first;
    upload_positions(pass, &piece->count, &piece->length, 1);
}

/* A target is predicted by the row before it. */
void nb_upload_targets(nb_pass *pass, const nb_micro_batch *batch)
{
    int32_t *rows = nb_alloc((size_t)batch->token_count, sizeof *rows);
    int32_t *labels = nb_alloc((size_t)batch->token_count, sizeof *labels);
    int32_t count = 0;
    for (int32_t row = 0; row + 1 < batch->token_count; row++) {
        if (batch->is_target[row + 1]) {
            rows[count] = row;
            labels[count++] = batch->tokens[row + 1];
        }
    }
    pass->target_count = count;
    pass->is_weighted = pass->training && batch->weights;
    upload(pass, pass->memory->inputs.target_rows, rows, count);
    upload(pass, pass->memory->inputs.labels, labels, count);
    if (pass->is_weighted)
        upload(pass, pass->memory->inputs.target_weights, batch->weights, count);
    free(rows);
    free(labels);
}

/* In place: of a value for each token, keeps those of the rows that predict a target. */
static void keep_for_targets(void *values, size_t value_bytes, const nb_micro_batch *batch)
{
    char *kept = values;
    for (int32_t row = 0; row + 1 < batch->token_count; row++) {
        if (batch->is_target[row + 1]) {
            memmove(kept, (char *)values + (size_t)row * value_bytes, value_bytes);
            kept += value_bytes;
        }
    }
}

void nb_upload_pair_weights(nb_pass *pass, const nb_micro_batch *batch, const float *losses,
                            const nb_dpo_step *dpo)
{
    float *weights = nb_alloc((size_t)batch->token_count, sizeof *weights);
    nb_dpo_weigh(weights, batch, losses, dpo);
    pass->is_weighted = nb_trains_head(pass->workload);
    if (pass->is_weighted)
        keep_for_targets(weights, sizeof *weights, batch);
    upload(pass, pass->memory->inputs.target_weights, weights, batch->token_count);
    free(weights);
}

void nb_upload_dropout_keys(const nb_pass *pass, const nb_micro_batch *batch, int64_t step)
{
    uint64_t step_key =
        nb_random_start(pass->workload->seed, NB_RANDOM_DROPOUT, (uint64_t)step).key;
    int64_t *keys = nb_alloc((size_t)batch->token_count, sizeof *keys);
    int32_t count = 0;
    for (int32_t example = 0; example < batch->example_count; example++) {
        uint64_t example_key = nb_mix(step_key, (uint64_t)batch->example_ids[example]);
        for (int32_t position = 0; position < batch->example_lengths[example]; position++)
            keys[count++] = (int64_t)nb_mix(example_key, (uint64_t)position);
    }
    upload(pass, pass->memory->inputs.token_keys, keys, count);
    if (pass->memory->inputs.target_keys.data) {
        keep_for_targets(keys, sizeof *keys, batch);
        upload(pass, pass->memory->inputs.target_keys, keys, pass->target_count);
    }
    free(keys);
}
