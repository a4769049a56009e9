/* A learner's numbered calls since its checkpoints, a file each. A call is written before it is
 * answered, and a restarted server applies the later ones again. As the fleet gives the same bits
 * for the same call, that brings back the very state, and no call costs a checkpoint. */
#pragma once

#include "server/api/learn_call.h"

bool nb_call_journal_write(const char *folder, uint64_t number, const nb_learn_call *call,
                           nb_error *err);
/* Fills an empty call. */
bool nb_call_journal_read(nb_learn_call *call, const char *folder, uint64_t number, nb_error *err);
/* What a call read from outside the learner, which may be gone by the time of a replay. It is
 * written before the call, and removed with it. */
bool nb_call_journal_write_input(const char *folder, uint64_t number, const nb_buffer *input,
                                 nb_error *err);
bool nb_call_journal_read_input(nb_buffer *input, const char *folder, uint64_t number,
                                nb_error *err);
/* The highest number, or 0. */
bool nb_call_journal_find_last(uint64_t *number, const char *folder, nb_error *err);
void nb_call_journal_remove(const char *folder, uint64_t number);
void nb_call_journal_remove_before(const char *folder, uint64_t number);
