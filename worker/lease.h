/* One lease, from asking for it to handing in its sum. */
#pragma once

#include "worker/assignment.h"

/* Waits until the server has work. */
nb_outcome nb_work_one_lease(nb_assignment *assignment, nb_error *err);
