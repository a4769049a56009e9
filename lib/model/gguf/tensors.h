/* What llama.cpp calls each weight, and how it wants its values arranged. */
#pragma once

#include "model/export/rows.h"
#include "model/gguf/architecture.h"

typedef struct {
    nb_tensor_name name;
    nb_shape shape;
    int64_t row_count; /* of the slot's, which it takes */
    nb_rounding rounding;
    /* Of a vector: its first values are multiplied, or each x becomes -exp(x). */
    float scale;
    int32_t scaled_count;
    bool is_decay;
    int32_t *row_order, *col_order; /* as in nb_rows; owned */
} nb_gguf_tensor;

/* One, but for the experts' gate and up, which are two. */
int nb_gguf_tensor_count(const nb_slot *slot);
/* One of those that a weight becomes. A matrix gets `rounding`, or F16 where its rows are not whole
 * blocks of Q8_0, and all else stays in fp32. */
nb_gguf_tensor nb_gguf_tensor_of(const nb_gguf_architecture *architecture,
                                 const nb_model_config *config, const nb_slot *slot, int part,
                                 nb_rounding rounding);
void nb_gguf_tensor_free(nb_gguf_tensor *tensor);

#define NB_GGUF_ROPE_FACTORS "rope_freqs.weight"

/* Sets what divides each pair's frequency, and returns the count: 0 unless the RoPE is Llama 3's.
 */
int32_t nb_gguf_rope_factors(float factors[NB_MAX_HEAD_SIZE / 2], const nb_model_config *config);
