/* An adapter that is still arriving, first stage first. A zeroed struct means none. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const float *values; /* all of them, on the host; those that are there never change */
    /* Blocks until the first value_count values are there. False cancels the run. Each device calls
     * it from a thread of its own, so calls may overlap. */
    bool (*await)(void *context, int64_t value_count);
    void *context;
} nb_adapter_feed;
