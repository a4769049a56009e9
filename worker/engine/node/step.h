/* What a micro-batch's result depends on, besides its tokens and the adapter. */
#pragma once

#include "engine/model/workload.h"
#include "engine/node/adapter_feed.h"
#include "engine/node/pulse.h"
#include "engine/sampling/decoder.h"
#include "tensor/dpo.h"
#include "tensor/policy_loss.h"
#include "tensor/work.h"

typedef struct {
    int64_t number;
    int64_t target_count; /* of the whole step */
    bool is_summed;       /* the gradient is not divided by that */
    int32_t micro_batch_count;
    nb_policy_loss policy; /* for micro-batches that have the sampler's log-probabilities */
    nb_dpo_step dpo;       /* for micro-batches that have reference losses */
    nb_sampling sampling;  /* for NB_WORK_SAMPLE */
    nb_work_kind work;     /* a gradient also needs a workload that is for training */
    nb_pulse *pulse;       /* or NULL */
    nb_adapter_feed feed;
    nb_decoding_options decoding; /* for NB_WORK_SAMPLE; may be zeroed */
} nb_step;

static inline bool nb_has_gradient(const nb_workload *workload, const nb_step *step)
{
    return workload->purpose == NB_TRAIN && step->work == NB_WORK_GRADIENT;
}
