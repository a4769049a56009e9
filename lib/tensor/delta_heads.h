/* The heads of the gated delta rule. Value head j reads query and key head j / (H / K). */
#pragma once

#include <stdint.h>

enum { NB_MAX_CONVOLUTION_TAPS = 4 }; /* of the convolution before the rule */

typedef struct {
    int32_t key_head_count, key_size;     /* K and dk, of q and of k */
    int32_t value_head_count, value_size; /* H and dv */
} nb_delta_heads;

/* Of q, or of k. */
static inline int32_t nb_delta_key_width(nb_delta_heads heads)
{
    return heads.key_head_count * heads.key_size;
}

static inline int32_t nb_delta_value_width(nb_delta_heads heads)
{
    return heads.value_head_count * heads.value_size;
}

static inline int32_t nb_delta_qkv_width(nb_delta_heads heads)
{
    return 2 * nb_delta_key_width(heads) + nb_delta_value_width(heads);
}
