/* The tuned CPU back end, in fp32. A device is a group of threads. */
#pragma once

#include "base/cpu.h"
#include "kernels/kernels.h"

/* NULL unless nb_cpu_supports(isa). */
const nb_kernels *nb_cpu_kernels(nb_isa isa);
