/* The model card and the record of a job's adapter, which go with every copy of it. */
#pragma once

#include "model/export/card.h"
#include "server/job/job.h"
#include "server/storage/output_folder.h"

/* Once the data is loaded: sets the job's findings, for which it fetches the weights. Refuses a
 * base that the initial adapter was not trained on. */
bool nb_job_card_prepare(nb_job *job, nb_error *err);

/* Once the data is loaded: the model and the settings, as a flat object that the caller releases.
 */
json_t *nb_job_hyperparameters(const nb_job *job);

/* Of `adapter`, which is the job's after `step`. From any thread. It borrows from the job. While
 * the job is loading, the size of its data is left out, and the findings are the checkpoint's. */
nb_card nb_job_card(const nb_job *job, nb_output_folder *output, const nb_adapter *adapter,
                    int32_t step);
void nb_job_card_free(nb_card *card);
