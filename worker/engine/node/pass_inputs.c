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
    if (pass->workload->purpose == NB_GENERATE)
        upload(pass, pass->memory->inputs.predicting_rows, numbers, count);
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
    int32_t latest = 0;
    for (int32_t t = 0; t < pass->token_count; t++)
        latest = NB_MAX(latest, positions[t]);
    pass->scales_queries = nb_query_scale(rope, latest) != 1;
    if (!pass->scales_queries)
        return;
    float *scales = nb_alloc((size_t)pass->token_count, sizeof *scales);
    for (int32_t t = 0; t < pass->token_count; t++)
        scales[t] = nb_query_scale(rope, positions[t]);
    upload(pass, pass->memory->inputs.query_scales, scales, pass->token_count);
    free(scales);
}

/* The first RoPE gives every table's rows, as a model with LongRoPE has no other. */
static int32_t rotation_row(const nb_pass *pass, int32_t position, int32_t example_length)
{
    NB_ASSERT(position < example_length && example_length <= pass->workload->limits.example_length);
    return nb_rope_first_row(&pass->workload->config.ropes[0], example_length) + position;
}

void nb_upload_rows(nb_pass *pass, const nb_micro_batch *batch, const nb_batch_rows *rows)
{
    pass->token_count = rows->row_count;
    pass->prediction_count = rows->prediction_count;
    int32_t *rotation_rows = nb_alloc((size_t)rows->row_count, sizeof *rotation_rows);
    for (int32_t t = 0; t < rows->row_count; t++)
        rotation_rows[t] =
            rotation_row(pass, rows->positions[t], batch->example_lengths[rows->examples[t]]);
    const nb_input_tensors *inputs = &pass->memory->inputs;
    pass->forest = rows->forest;
    pass->forest.limbs.data = inputs->limbs.data;
    upload(pass, inputs->limbs, rows->forest.limbs.data,
           (int32_t)rows->forest.limbs.rows * NB_LIMB_WORDS);
    upload(pass, inputs->positions, rows->positions, rows->row_count);
    upload(pass, inputs->rotation_rows, rotation_rows, rows->row_count);
    upload_query_scales(pass, rows->positions);
    upload(pass, inputs->predicting_rows, rows->predicting_rows, rows->prediction_count);
    upload(pass, inputs->labels, rows->labels, rows->prediction_count);
    free(rotation_rows);
}

void nb_upload_texts(nb_pass *pass, nb_texts *texts, const nb_decoding_pass *next)
{
    const nb_input_tensors *inputs = &pass->memory->inputs;
    pass->texts = texts;
    pass->token_count = next->token_count;
    /* A pass that draws nothing is narrowed to one row, whose result is of no use. */
    pass->prediction_count = next->uniforms ? next->token_count : 1;

    int32_t *positions = nb_alloc((size_t)next->token_count, sizeof *positions);
    int32_t *rotation_rows = nb_alloc((size_t)next->token_count, sizeof *rotation_rows);
    for (int32_t i = 0, t = 0; i < next->piece_count; i++) {
        const nb_text_piece *piece = &next->pieces[i];
        for (int32_t position = piece->first; position < piece->first + piece->count; position++) {
            positions[t] = position;
            rotation_rows[t++] = rotation_row(pass, position, piece->length);
        }
    }
    upload(pass, inputs->rotation_rows, rotation_rows, next->token_count);
    upload_query_scales(pass, positions);
    free(positions);
    free(rotation_rows);

    int64_t count;
    int32_t *indices =
        nb_lay_out_texts(texts, &count, inputs->text_indices, pass->workload,
                         pass->kernels->delta_state_period, next->pieces, next->piece_count);
    upload(pass, inputs->text_indices, indices, (int32_t)count);
    free(indices);
    if (next->uniforms)
        upload(pass, inputs->uniforms, next->uniforms, next->piece_count);
}

void nb_upload_weights(nb_pass *pass, const nb_batch_rows *rows, const float *weights)
{
    pass->is_weighted = weights || rows->prediction_count < rows->target_count;
    if (!pass->is_weighted)
        return;
    float *sums = nb_alloc((size_t)rows->prediction_count, sizeof *sums);
    nb_weigh_predictions(sums, rows, weights);
    upload(pass, pass->memory->inputs.loss_weights, sums, rows->prediction_count);
    free(sums);
}

void nb_upload_dropout_keys(const nb_pass *pass, const nb_micro_batch *batch,
                            const nb_batch_rows *rows, int64_t step)
{
    uint64_t step_key =
        nb_random_start(pass->workload->seed, NB_RANDOM_DROPOUT, (uint64_t)step).key;
    int64_t *keys = nb_alloc((size_t)rows->row_count, sizeof *keys);
    int64_t *prediction_keys = nb_alloc((size_t)rows->prediction_count, sizeof *prediction_keys);
    for (int32_t t = 0; t < rows->row_count; t++) {
        uint64_t example_key = nb_mix(step_key, (uint64_t)batch->example_ids[rows->examples[t]]);
        keys[t] = (int64_t)nb_mix(example_key, (uint64_t)rows->positions[t]);
    }
    for (int32_t i = 0; i < rows->prediction_count; i++)
        prediction_keys[i] = keys[rows->predicting_rows[i]];
    upload(pass, pass->memory->inputs.token_keys, keys, rows->row_count);
    upload(pass, pass->memory->inputs.prediction_keys, prediction_keys, rows->prediction_count);
    free(keys);
    free(prediction_keys);
}
