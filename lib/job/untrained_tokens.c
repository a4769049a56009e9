/* A token's row gives it away by being one that the model cannot tell from others: zero, as weight
 * decay leaves it; the mean of all rows, as resize_token_embeddings makes it; or the same as a row
 * nearby, as reserved tokens drift together. */
#include "job/untrained_tokens.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/wording.h"
#include "job/examples.h"
#include "job/new_tokens.h"
#include "model/adapter/from_base.h"

enum { MOST_SAMPLED_ROWS = 16384, NEARBY_ROWS = 16 };
/* Of a row's length. Rounding to bf16 moves it by 0.002. In the base SmolLM2-135M the unused
 * tokens are within 0.0002 of each other, and <|im_end|> is 0.014 from the nearest. */
#define TWIN_DISTANCE 0.005
/* Of the usual distance from the mean. Sampling the mean is off by under 0.01. */
#define MEAN_DISTANCE 0.03

typedef struct {
    const nb_weight *weight;
    float *mean, *row, *other; /* [cols] */
    double spread;             /* the root mean square of the rows' distances from the mean */
} matrix;

static void read_row(float *row, const nb_weight *weight, int64_t index)
{
    nb_weight_decode(row, weight, index * weight->cols, weight->cols);
}

/* `b` may be NULL for the origin. */
static double distance(const float *a, const float *b, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        double difference = (double)a[i] - (b ? (double)b[i] : 0);
        sum += difference * difference;
    }
    return sqrt(sum);
}

static matrix measure(const nb_weight *weight)
{
    size_t cols = (size_t)weight->cols;
    matrix m = {weight, nb_alloc(cols, sizeof(float)), nb_alloc(cols, sizeof(float)),
                nb_alloc(cols, sizeof(float)), 0};
    int64_t count = NB_MIN(weight->rows, MOST_SAMPLED_ROWS);
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        read_row(m.row, weight, i * weight->rows / count);
        squares += pow(distance(m.row, NULL, weight->cols), 2) / (double)count;
        for (size_t col = 0; col < cols; col++)
            m.mean[col] += m.row[col] / (float)count;
    }
    m.spread = sqrt(fmax(0, squares - pow(distance(m.mean, NULL, weight->cols), 2)));
    return m;
}

static void matrix_free(matrix *m)
{
    free(m->mean);
    free(m->row);
    free(m->other);
}

static bool is_untrained(matrix *m, int64_t id)
{
    int64_t cols = m->weight->cols;
    read_row(m->row, m->weight, id);
    double length = distance(m->row, NULL, cols), from_mean = distance(m->row, m->mean, cols);
    /* A short row that was learned is near the mean too if that is short, but points elsewhere. */
    if (length < NB_ZERO_ROW_LENGTH || from_mean < fmin(MEAN_DISTANCE * m->spread, length / 2))
        return true;
    int64_t end = NB_MIN(m->weight->rows, id + NEARBY_ROWS + 1);
    for (int64_t other = NB_MAX(0, id - NEARBY_ROWS); other < end; other++) {
        read_row(m->other, m->weight, other);
        if (other != id && distance(m->row, m->other, cols) < TWIN_DISTANCE * length)
            return true;
    }
    return false;
}

enum { IS_TARGET = 1, IS_INPUT = 2 };

/* A byte of those bits for each id, which the caller frees. An example's last token is no input to
 * any prediction. */
static uint8_t *find_uses(const nb_dataset *dataset, int32_t vocab_size)
{
    uint8_t *uses = nb_alloc((size_t)vocab_size, 1);
    for (int64_t i = 0, end = nb_dataset_count(dataset).example_count; i < end; i++) {
        nb_example example = nb_dataset_example(dataset, i);
        for (int32_t at = 0; at < example.length; at++)
            uses[example.tokens[at]] |=
                (example.is_target[at] ? IS_TARGET : 0) | (at + 1 < example.length ? IS_INPUT : 0);
    }
    return uses;
}

/* Adds the untrained ones of the added tokens that have all of `needed` among their uses, but for
 * those whose rows are `replaced`. */
static void find_untrained(nb_tokens *found, const nb_weight *weight, const uint8_t *uses,
                           uint8_t needed, const nb_trained_tokens *replaced,
                           const nb_tokenizer *tokenizer)
{
    matrix m = {0};
    for (int32_t id = 0; id < weight->rows; id++) {
        if ((uses[id] & needed) != needed || !nb_tokenizer_added_text(tokenizer, id) ||
            nb_find_trained_token(replaced, id) >= 0)
            continue;
        if (!m.weight)
            m = measure(weight);
        if (is_untrained(&m, id))
            nb_tokens_push_new(found, id);
    }
    matrix_free(&m);
}

/* An id stands for a text that a list or quotes cannot hold, or that would be read as another
 * token. `text` may be NULL. */
static void spell_token(nb_buffer *list, int32_t id, const char *text,
                        const nb_tokenizer *tokenizer)
{
    nb_error ignored;
    if (text && !strpbrk(text, ",' \t\r\n") && nb_token_of_item(text, tokenizer, &ignored) == id)
        nb_buffer_printf(list, "%s,", text);
    else
        nb_buffer_printf(list, "%d,", id);
}

/* For a shell, and with the tokens that the user has given. The caller frees it. */
static char *spell_option(const nb_tokens *tokens, const nb_job_settings *settings,
                          const nb_tokenizer *tokenizer)
{
    enum { MOST_TEXTS = 16 };
    nb_buffer list = {0};
    nb_error ignored;
    for (size_t i = 0; i < settings->train_tokens.count; i++) {
        const char *item = settings->train_tokens.items[i];
        spell_token(&list, nb_token_of_item(item, tokenizer, &ignored), item, tokenizer);
    }
    for (size_t i = 0; i < tokens->count; i++) {
        const char *text = nb_tokenizer_added_text(tokenizer, tokens->ids[i]);
        spell_token(&list, tokens->ids[i], tokens->count > MOST_TEXTS ? NULL : text, tokenizer);
    }
    char *option = nb_format("--train-tokens '%.*s'", (int)list.size - 1, list.data);
    nb_buffer_free(&list);
    return option;
}

/* `found` has the targets first, and then those that are only ever inputs. */
static bool refuse(const nb_tokens *found, size_t target_count, const nb_job_settings *settings,
                   const nb_tokenizer *tokenizer, nb_error *err)
{
    char *option = spell_option(found, settings, tokenizer);
    nb_fail(
        err,
        "the data trains %zu token%s that the base never learned, first id %d, %.60s: its "
        "embedding cannot be told apart from others, and LoRA does not change it; %s %s, or use "
        "the model's instruct version, or a --chat-template and data without it",
        target_count, nb_plural((long)target_count), found->ids[0],
        nb_tokenizer_added_text(tokenizer, found->ids[0]),
        settings->init_adapter ? "merge the --init-adapter and train on the result with"
                               : "train with",
        option);
    free(option);
    return false;
}

bool nb_check_tokens_are_learned(const nb_dataset *dataset, const nb_job_settings *settings,
                                 const nb_lora *lora, nb_model_source *source,
                                 const nb_model_config *config, const nb_shard *shards,
                                 nb_error *err)
{
    /* Rows of ids need no tokenizer, and without one no token is known to be added. */
    nb_error ignored;
    nb_tokenizer *tokenizer = nb_load_tokenizer(source, &ignored);
    if (!tokenizer)
        return true;
    int32_t last = nb_shard_count(config) - 1;
    nb_model_weights *weights = nb_alloc(1, sizeof *weights);
    uint8_t *uses = find_uses(dataset, nb_lora_vocab_size(lora, config));
    nb_tokens found = {0};
    bool ok = nb_shard_view(weights, config, 0, &shards[0], shards[0].data, err) &&
              nb_shard_view(weights, config, last, &shards[last], shards[last].data, err);
    /* A LoRA on the head has a row of B for every token. */
    bool checks_head = ok && !nb_lora_adapts_head(lora);
    if (checks_head)
        find_untrained(&found, &weights->head, uses, IS_TARGET,
                       nb_lora_tokens_in_head(lora, config), tokenizer);
    nb_shard_let_go(&shards[last], 0, shards[last].size_bytes);
    if (ok && !(checks_head && weights->embedding.values == weights->head.values))
        find_untrained(&found, &weights->embedding, uses, IS_TARGET | IS_INPUT,
                       &lora->embedding_tokens, tokenizer);
    size_t target_count = found.count;
    if (target_count > 0) {
        find_untrained(&found, &weights->embedding, uses, IS_INPUT, &lora->embedding_tokens,
                       tokenizer);
        ok = refuse(&found, target_count, settings, tokenizer, err);
    }
    nb_shard_let_go(&shards[0], 0, shards[0].size_bytes);
    nb_tokens_free(&found);
    free(uses);
    free(weights);
    nb_tokenizer_free(tokenizer);
    return ok;
}
