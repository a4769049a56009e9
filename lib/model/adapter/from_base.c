#include "model/adapter/from_base.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "model/adapter/peft.h"

enum { PIECE_VALUES = 256 };

bool nb_lora_starts_from_base(const nb_lora *lora)
{
    return lora->use_dora || lora->embedding_tokens.count > 0 || lora->head_tokens.count > 0;
}

/* The caller frees them. */
static nb_model_weights *view_weights(const nb_model_config *config, const nb_shard *shards,
                                      nb_error *err)
{
    nb_model_weights *weights = nb_alloc(1, sizeof *weights);
    for (int32_t i = 0; i < nb_shard_count(config); i++) {
        if (!nb_shard_view(weights, config, i, &shards[i], shards[i].data, err)) {
            free(weights);
            return NULL;
        }
    }
    return weights;
}

static void let_go(const nb_shard *shard)
{
    nb_shard_let_go(shard, 0, shard->size_bytes);
}

/* -- Starting -- */

typedef struct {
    const nb_weight *weight;
    int64_t row_count;
    float *out;
} measuring;

static double row_length(const nb_weight *weight, int64_t row)
{
    float values[PIECE_VALUES];
    double squares = 0;
    for (int64_t first = 0; first < weight->cols; first += PIECE_VALUES) {
        int64_t count = NB_MIN(weight->cols - first, PIECE_VALUES);
        nb_weight_decode(values, weight, row * weight->cols + first, count);
        for (int64_t i = 0; i < count; i++)
            squares += (double)values[i] * values[i];
    }
    return sqrt(squares);
}

static void measure_row(void *context, int64_t row, int thread)
{
    (void)thread;
    const measuring *m = context;
    m->out[row] = (float)row_length(m->weight, row);
}

static void average_piece(void *context, int64_t piece, int thread)
{
    (void)thread;
    const measuring *m = context;
    int64_t first = piece * PIECE_VALUES, count = NB_MIN(m->weight->cols - first, PIECE_VALUES);
    float values[PIECE_VALUES];
    double sums[PIECE_VALUES] = {0};
    for (int64_t row = 0; row < m->row_count; row++) {
        nb_weight_decode(values, m->weight, row * m->weight->cols + first, count);
        for (int64_t i = 0; i < count; i++)
            sums[i] += values[i];
    }
    for (int64_t i = 0; i < count; i++)
        m->out[first + i] = (float)(sums[i] / (double)m->row_count);
}

static void start_rows(float *rows, const nb_trained_tokens *tokens, const nb_weight *table,
                       int64_t known_count, int thread_count)
{
    const float *mean = NULL;
    for (int32_t i = 0; i < tokens->count; i++) {
        float *row = rows + i * table->cols;
        if (tokens->ids[i] < known_count &&
            row_length(table, tokens->ids[i]) >= NB_ZERO_ROW_LENGTH) {
            nb_weight_decode(row, table, tokens->ids[i] * table->cols, table->cols);
        } else if (mean) {
            memcpy(row, mean, (size_t)table->cols * sizeof *row);
        } else {
            nb_parallel_for(thread_count, NB_CEIL_DIV(table->cols, PIECE_VALUES), average_piece,
                            &(measuring){table, known_count, row});
            mean = row;
        }
    }
}

static const nb_weight *weight_under(const nb_model_weights *weights, const nb_parameter *p)
{
    if (p->module == NB_EMBED_TOKENS)
        return &weights->embedding;
    return p->module == NB_LM_HEAD ? &weights->head : &weights->layers[p->layer].modules[p->module];
}

bool nb_adapter_start_from_base(nb_adapter *adapter, const nb_model_config *config,
                                const nb_shard *shards, int32_t first_new, int thread_count,
                                nb_error *err)
{
    const nb_lora *lora = &adapter->lora;
    if (!nb_lora_starts_from_base(lora))
        return true;
    nb_model_weights *weights = view_weights(config, shards, err);
    if (!weights)
        return false;
    for (int32_t i = 0; i < adapter->parameters.count; i++) {
        const nb_parameter *p = &adapter->parameters.items[i];
        const nb_weight *weight = weight_under(weights, p);
        float *values = adapter->values + p->offset;
        if (p->role == NB_DORA_MAGNITUDES)
            nb_parallel_for(thread_count, weight->rows, measure_row,
                            &(measuring){weight, weight->rows, values});
        else if (p->role == NB_TOKEN_ROWS)
            start_rows(values,
                       p->module == NB_LM_HEAD ? &lora->head_tokens : &lora->embedding_tokens,
                       weight, NB_MIN(first_new, weight->rows), thread_count);
        let_go(&shards[p->stage]);
    }
    free(weights);
    return true;
}

/* -- Checking -- */

static bool start_alike(const nb_weight *a, const nb_weight *b)
{
    enum { ROW_COUNT = 64 };
    float of_a, of_b;
    for (int64_t i = 0; i < NB_MIN(a->rows, ROW_COUNT) * a->cols; i++) {
        nb_weight_decode(&of_a, a, i, 1);
        nb_weight_decode(&of_b, b, i, 1);
        if (of_a != of_b)
            return false;
    }
    return true;
}

static bool are_tied(const nb_model_config *config, const nb_model_weights *weights)
{
    return weights->head.values == weights->embedding.values ||
           (config->stored.is_tie_disputed && start_alike(&weights->head, &weights->embedding));
}

/* PEFT shares trained rows, and transformers ties a head that grows, if the outermost config says
 * that the head is tied. Loading goes by the weights too, so the two must agree. */
bool nb_lora_check_tie(const nb_lora *lora, const nb_model_config *config, bool is_tied,
                       nb_error *err)
{
    bool is_stated_rightly = is_tied == config->tied_embeddings && !config->stored.is_tie_disputed;
    return lora->embedding_tokens.count == 0 || is_stated_rightly ||
           nb_fail(
               err,
               "this model's head is %s its embedding, which PEFT cannot tell from config.json; "
               "for trained tokens, set \"tie_word_embeddings\" to %s at the top level of that "
               "file, in a copy of the model that PEFT then gets too",
               is_tied ? "tied to" : "apart from", is_tied ? "true" : "false");
}

bool nb_lora_check_base(const nb_lora *lora, const char *folder, const nb_model_config *config,
                        const nb_shard *shards, nb_error *err)
{
    if (lora->embedding_tokens.count == 0 && !nb_lora_changes_head(lora, config))
        return true;
    nb_model_weights *weights = view_weights(config, shards, err);
    bool ok =
        weights && nb_lora_check_tie(lora, config, are_tied(config, weights), err) &&
        (!folder ||
         (nb_peft_check_copy(folder, lora, config, NB_EMBED_TOKENS, &weights->embedding, err) &&
          nb_peft_check_copy(folder, lora, config, NB_LM_HEAD, &weights->head, err)));
    let_go(&shards[NB_EMBEDDING_STAGE]);
    let_go(&shards[nb_head_stage(config)]);
    free(weights);
    return ok;
}
