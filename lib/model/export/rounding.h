/* The one rounding that an exported value goes through. */
#pragma once

#include <stddef.h>

#include "base/error.h"
#include "tensor/weight.h"

/* Q8_0 is GGML's: each block has a scale in fp16, and then a signed byte for each value. */
typedef enum { NB_AS_F32, NB_AS_BF16, NB_AS_F16, NB_AS_Q8_0 } nb_rounding;

enum { NB_Q8_0_BLOCK_VALUES = 32 };

/* Of F32, BF16 or F16. */
nb_rounding nb_rounding_to(nb_weight_format format);
const char *nb_rounding_name(nb_rounding rounding); /* as in torch: "bfloat16" */

/* Here and below, a count for Q8_0 is of whole blocks. */
size_t nb_rounded_bytes(nb_rounding rounding, int64_t value_count);
/* Floats go to nearest even. False if a value would not be finite. */
bool nb_round(void *out, nb_rounding rounding, const float *values, int64_t count);
/* Says that of a weight. */
bool nb_fail_out_of_range(const char *name, nb_rounding rounding, bool is_adapted, nb_error *err);
