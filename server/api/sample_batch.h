/* A call's prompts as micro-batches, and their draws as its answer. How they are cut depends on the
 * call alone, since on a GPU a sample depends on the others in its micro-batch. */
#pragma once

#include "rpc/messages/lease.h"
#include "server/api/learn_call.h"
#include "server/job/job.h"

typedef struct {
    nb_call_terms terms;
    nb_batch batch; /* in the order of the answer */
} nb_sample_batch;

/* `end_tokens` are the model's. Refuses a prompt by its index. The caller frees the batch. */
bool nb_sample_batch_make(nb_sample_batch *made, const nb_learn_call *call, const nb_job *job,
                          const nb_tokens *end_tokens, nb_error *err);
/* Whether their micro-batches can be those of one round. */
bool nb_sample_batches_agree(const nb_sample_batch *a, const nb_sample_batch *b);
/* Once it is computed: adds each sample to the answer. False for draws that cannot be. */
bool nb_sample_batch_answer(const nb_sample_batch *computed, const nb_job *job, nb_buffer *answer,
                            nb_error *err);
