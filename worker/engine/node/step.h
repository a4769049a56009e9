/* What a micro-batch's gradient depends on, besides its tokens and the adapter. */
#pragma once

#include "engine/model/workload.h"
#include "engine/node/adapter_feed.h"
#include "engine/node/pulse.h"
#include "tensor/dpo.h"
#include "tensor/work.h"

typedef struct {
    int64_t number;
    int64_t target_count; /* of the whole step */
    int32_t micro_batch_count;
    nb_dpo_step dpo;      /* for micro-batches that have reference losses */
    nb_sampling sampling; /* for NB_WORK_SAMPLE */
    nb_work_kind work;    /* a gradient also needs a workload that is for training */
    nb_pulse *pulse;      /* or NULL */
    nb_adapter_feed feed;
} nb_step;

static inline bool nb_has_gradient(const nb_workload *workload, const nb_step *step)
{
    return workload->purpose == NB_TRAIN && step->work == NB_WORK_GRADIENT;
}

/* For generating: some tokens of a text whose earlier ones the device has seen. */
typedef struct {
    const int32_t *text;
    int32_t length; /* of the whole text so far, which under LongRoPE decides its angles */
    int32_t first, count;
} nb_text_piece;
