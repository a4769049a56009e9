/* A job's row in a table of jobs. */
#pragma once

#include "rpc/messages/protocol.h"

/* With all that a status tells. For nb_message_free. */
Nibble__V1__JobSummary *nb_job_summary_of(const Nibble__V1__Status *status);
/* Leaves out all that holds only while the job is running. */
void nb_status_drop_workers(Nibble__V1__Status *status);
