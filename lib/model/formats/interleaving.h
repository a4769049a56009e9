/* gpt-oss stores the outputs of an expert's gate and up in turn, where nibble has all of gate
 * first. */
#pragma once

#include <stddef.h>

/* The stored place of one of the `count` outputs of gate and up together. */
static inline size_t nb_interleaved_place(size_t output, size_t count)
{
    size_t half = count / 2;
    return output % half * 2 + output / half;
}
