/* Follows a job to its end, through any number of servers. */
#pragma once

#include "rpc/access/access.h"

/* Shows a dashboard on a terminal, and elsewhere a line for each change; with `json`, each status
 * as a line of JSON. False if the job fails or the server refuses us. */
bool nb_watch(const nb_connect_options *connect, const char *job, bool json, nb_error *err);
