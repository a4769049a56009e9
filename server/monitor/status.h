/* Gathers nibble.proto's Status from a job's exchange, output and activity. Thread-safe. */
#pragma once

#include "server/training/live_job.h"

/* For nb_message_free. Its text is printable, and none of its submessages is absent. */
Nibble__V1__Status *nb_status_take(const nb_live_job *live);
/* Of a server that takes jobs, but for those. */
Nibble__V1__Status *nb_status_of_fleet(nb_fleet *fleet, nb_activity *activity, const char *model);
