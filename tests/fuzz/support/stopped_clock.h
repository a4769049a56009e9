/* Takes the place of the clocks at link time. It is no part of the support library, which every
 * fuzzer links. Whoever includes it also defines the two ways to wait. */
#pragma once

#include "base/clock.h"

double nb_now_seconds(void)
{
    return 0;
}

double nb_unix_seconds(void)
{
    return 0;
}

int64_t nb_now_ms(void)
{
    return 0;
}
