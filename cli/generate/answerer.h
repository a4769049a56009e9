/* A model on this process's devices, which answers questions together. */
#pragma once

#include "cli/generate/reply.h"
#include "engine/node/node.h"
#include "model/shards/packed_model.h"

/* The caller fills in the first part and zeroes the rest, and lends what it points to. */
typedef struct {
    nb_backend backend;
    const nb_model_config *config;
    const nb_packed_model *base;
    const nb_adapter *adapter; /* or NULL */
    nb_reply_rules rules;
    nb_sampling sampling;      /* without end tokens, which the rules have */
    int32_t least_text_length; /* to plan for, as a new plan loses the caches; may be 0 */

    nb_node *node;
    nb_sampling_limits limits; /* that were last asked of it */
    nb_pulse pulse;
    _Atomic bool is_interrupted, has_drawn;
    bool has_warned_of_length;
} nb_answerer;

/* Hears of each reply as it finishes, and of a lone one at each token. One thread calls it at a
 * time. It may write to standard output, and the run ends once that has failed. */
typedef void nb_reply_listener(void *context, nb_reply *reply);

/* Refuses a prompt that the model cannot take. It needs no base yet. */
bool nb_answerer_check(nb_answerer *answerer, const nb_tokens *prompt, nb_error *err);

/* Grows the replies until none is growing, unless it is interrupted. A call for one reply reuses
 * the cache of the last. */
bool nb_answerer_run(nb_answerer *answerer, nb_reply *replies, int32_t count,
                     nb_reply_listener *listener, void *context, nb_error *err);
/* The same for one, whose text it prints as it grows, and then ends the line. */
bool nb_answerer_print(nb_answerer *answerer, nb_reply *reply, nb_error *err);
/* From another thread: ends the run that is under way. */
void nb_answerer_interrupt(nb_answerer *answerer);

void nb_answerer_close(nb_answerer *answerer);
