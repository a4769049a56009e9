#include "engine/sampling/generator.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "engine/node/node.h"
#include "engine/sampling/sampler.h"
#include "model/config/rope.h"

/* A long prompt is fed in pieces, so that only the KV cache grows with it. */
enum { PROMPT_PIECE_TOKENS = 512 };

static int32_t piece_tokens(const nb_generation *g)
{
    int32_t length = g->prompt_length + g->max_new_tokens;
    bool may_be_read_again = nb_rope_first_row(&g->config->ropes[0], length) > 0;
    return NB_MIN(may_be_read_again ? length : g->prompt_length, PROMPT_PIECE_TOKENS);
}

static int32_t vocab_size_of(const nb_generation *g)
{
    return g->adapter ? nb_lora_vocab_size(&g->adapter->lora, g->config) : g->config->vocab_size;
}

/* Feeds the text from piece.first to its end. */
static bool feed(nb_node *node, float *logits, nb_text_piece piece, const nb_generation *g,
                 nb_error *err)
{
    for (; piece.first < piece.length; piece.first += piece.count) {
        piece.count = NB_MIN(piece.length - piece.first, piece_tokens(g));
        if (!nb_node_predict(node, logits, &piece, err))
            return false;
    }
    return true;
}

/* `text` begins with the prompt, and has room for the rest. */
static bool continue_text(nb_node *node, float *logits, int32_t *text, const nb_generation *g,
                          nb_token_sink *sink, void *context, nb_error *err)
{
    const nb_rope_config *rope = &g->config->ropes[0];
    nb_random random = nb_random_start(g->seed, NB_RANDOM_SAMPLING, 0);
    nb_text_piece unseen = {.text = text, .length = g->prompt_length};
    while (feed(node, logits, unseen, g, err)) {
        int32_t token = nb_sample(logits, vocab_size_of(g), g->temperature, &random);
        if (token < 0)
            return nb_fail(err, "the logits are not finite; check the model and the adapter");
        int32_t length = unseen.length;
        if (!sink(context, token) || length + 1 == g->prompt_length + g->max_new_tokens)
            return true;
        text[unseen.length++] = token;
        /* A text that outgrows LongRoPE's short angles is read again with the long ones. */
        unseen.first =
            nb_rope_first_row(rope, length) == nb_rope_first_row(rope, length + 1) ? length : 0;
    }
    return false;
}

bool nb_generate(const nb_backend *backend, const nb_generation *generation, nb_token_sink *sink,
                 void *context, nb_error *err)
{
    const nb_adapter *adapter = generation->adapter;
    nb_workload workload = {
        .purpose = NB_GENERATE,
        .config = *generation->config,
        .lora = adapter ? adapter->lora : (nb_lora){0},
        .parameters = adapter ? adapter->parameters : (nb_parameters){0},
        .limits = {.token_count = piece_tokens(generation),
                   .example_length = generation->prompt_length + generation->max_new_tokens},
        .base_bytes = nb_base_bytes(generation->config, generation->shards),
        .base_is_loaded = true,
    };
    /* One text cannot be shared out, so the first device gets every thread. Other GPUs are of use
     * only to hold shares of the base. */
    nb_backend used = *backend;
    if (!backend->cuda || backend->placement != NB_PLACEMENT_SHARDED)
        used.device_count = 1;

    float *logits = nb_alloc((size_t)vocab_size_of(generation), sizeof *logits);
    int32_t *text = nb_alloc((size_t)workload.limits.example_length, sizeof *text);
    memcpy(text, generation->prompt, (size_t)generation->prompt_length * sizeof *text);
    nb_node *node = nb_node_open(&used, &workload, err);
    bool ok = node && nb_node_place_base(node, generation->shards, err) &&
              (!adapter || nb_node_set_adapter(node, adapter->values, err)) &&
              continue_text(node, logits, text, generation, sink, context, err);
    nb_node_free(node);
    free(text);
    free(logits);
    return ok;
}
