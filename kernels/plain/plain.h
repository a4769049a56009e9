/* Every operation as the shortest loop that states it: the twin that fast back ends are tested
 * against. fp32, one thread. */
#pragma once

#include "kernels/kernels.h"

const nb_kernels *nb_plain_kernels(void);
