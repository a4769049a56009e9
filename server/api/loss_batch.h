/* A call's data as micro-batches, and their losses as its answer. */
#pragma once

#include "server/api/learn_call.h"
#include "server/job/job.h"
#include "tensor/policy_loss.h"

typedef struct {
    const nb_learn_call *call; /* borrowed */
    bool has_policy;
    nb_policy_loss policy;
    const Nibble__V1__CustomLoss *custom; /* borrowed; or NULL */
    nb_batch batch;
} nb_loss_batch;

/* Refuses a datum by its index. The caller frees the batch. */
bool nb_loss_batch_make(nb_loss_batch *made, const nb_learn_call *call,
                        const Nibble__V1__Loss *loss, bool has_gradient, const nb_job *job,
                        nb_error *err);

/* Refuses tokens that are none, are more than the job's max_length, or have one that it lacks. */
bool nb_check_datum_tokens(const Nibble__V1__Datum *datum, const nb_job *job, nb_error *err);

typedef struct {
    double sum;
    int64_t term_count; /* the targets whose weight is not 0, or 1 for a custom loss */
} nb_loss_total;

/* Once it is computed: adds each datum's log-probabilities to the answer. */
nb_loss_total nb_loss_batch_answer(const nb_loss_batch *computed, nb_buffer *answer);
