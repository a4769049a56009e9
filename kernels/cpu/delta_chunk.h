/* The gated delta rule within one chunk of tokens, on one thread. delta.c decides who does which
 * chunk, and when.
 *
 * Every function takes nb_chunk_scratch_floats of scratch memory that no other thread is using. */
#pragma once

#include "kernels/cpu/stream.h"

/* The arguments of delta_rule or of delta_rule_backward. The other's are absent. */
typedef struct {
    const nb_routines *routines;
    const nb_delta_rule *rule;
    nb_tensor qkv, gates, o;
    nb_tensor dqkv, d_gates, d_o;
} nb_delta_call;

/* Up to NB_CHUNK_TOKENS of one path, for one key head and the value heads that read it. */
typedef struct {
    const nb_delta_call *call;
    nb_limb limb;
    int64_t first_row, token_count;
    /* Only with an o: tokens of the limb's ancestors, which come before those and get no output. */
    int64_t earlier_count;
    bool is_first; /* the state before it is zero, and is not read */
    bool is_last;  /* the state after it is of no use, and is not made */
    int64_t key_head;
    float *memory; /* nb_chunk_floats, through which the stages below pass on their results */
} nb_chunk;

/* Some columns of a value head's state, or of its gradient. No column depends on another. */
typedef struct {
    int64_t head, first_col;
    nb_tensor values; /* fp32 [dk, columns], with rows that can be read in whole vectors */
} nb_state_slab;

int64_t nb_chunk_floats(nb_delta_heads heads);
int64_t nb_chunk_scratch_floats(nb_delta_heads heads);

/* First: all that does not depend on the state. */
void nb_chunk_prepare(const nb_chunk *chunk, float *scratch);
/* Then takes the state from before the chunk to after it, and writes o if the call has one. With
 * `keeps`, it leaves what nb_chunk_gradients needs. */
void nb_chunk_forward(const nb_chunk *chunk, nb_state_slab state, bool keeps, float *scratch);
/* Or takes the state's gradient from after the chunk to before it, and writes dv. */
void nb_chunk_backward(const nb_chunk *chunk, nb_state_slab d_state, float *scratch);
/* After both, for all columns of all its value heads: writes dq, dk and d_gates. */
void nb_chunk_gradients(const nb_chunk *chunk, float *scratch);
