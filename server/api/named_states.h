/* The states that a learner has saved by name, in states/ of its output. Each is laid out as a
 * checkpoint, so PEFT loads it. None is ever replaced, but people may remove one. */
#pragma once

#include "rpc/transport/call.h"
#include "server/training/live_job.h"

enum { NB_MAX_STATES = 1024 };

typedef struct {
    char job[NB_MAX_NAME_BYTES + 1], state[NB_MAX_NAME_BYTES + 1];
} nb_state_name;

/* Reads "JOB/STATE", or "STATE" of `own_job`. */
bool nb_state_name_parse(nb_state_name *name, const char *text, const char *own_job, nb_error *err);

/* `root` is the folder of all the jobs. NB_RPC_NOT_FOUND unless the state is there. */
nb_rpc_code nb_state_find(const char *root, const nb_state_name *name, nb_error *err);

/* Of "STATE" or "JOB/STATE": a number that changes if it is removed and saved anew. 0 if absent. */
uint64_t nb_state_stamp(const char *root, const char *text, const nb_live_job *live);

/* Of the job as it is. One that the call of this number has saved already is left. */
nb_rpc_code nb_state_save(const nb_live_job *live, const char *name, uint64_t call_number,
                          nb_error *err);
/* Takes back one whose call has failed after all. */
void nb_state_remove(const nb_live_job *live, const char *name);

typedef struct {
    nb_adapter *adapter;
    float *moments; /* or NULL */
    int32_t adam_steps;
} nb_loaded_state;

/* Refuses one that is damaged, or of another shape or base. */
nb_rpc_code nb_state_load(nb_loaded_state *state, const char *root, const char *text,
                          bool with_optimizer, const nb_live_job *live, nb_error *err);
void nb_loaded_state_free(nb_loaded_state *state);
