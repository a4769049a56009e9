/* Receives a step's adapter on its own thread, so that forward can start on the first layers. */
#pragma once

#include "worker/session.h"

typedef struct nb_adapter_download nb_adapter_download;

/* Borrows values[value_count]. The hash is of the encoding that travels, fp32 or bf16. */
nb_adapter_download *nb_adapter_download_start(nb_session *session, float *values,
                                               int64_t value_count, nb_hash hash, bool is_bf16);

/* From any thread: waits for the first `count` values. The last value counts as there only once the
 * whole has matched its hash. False if they will never come. */
bool nb_adapter_download_await(nb_adapter_download *download, int64_t count);

bool nb_adapter_download_has_failed(nb_adapter_download *download);

typedef struct {
    bool is_whole;          /* false with NB_GO_ON if it came damaged, or the step has ended */
    double stalled_seconds; /* during which somebody waited */
} nb_adapter_arrival;

/* Waits for its end, and frees it. */
nb_outcome nb_adapter_download_finish(nb_adapter_download *download, nb_adapter_arrival *arrival,
                                      nb_error *err);
/* Ends it at its next chunk, and frees it. Accepts NULL. */
void nb_adapter_download_abandon(nb_adapter_download *download);
