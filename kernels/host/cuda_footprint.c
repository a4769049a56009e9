#include "kernels/cuda_footprint.h"

#include "kernels/cuda_delta_footprint.h"
#include "kernels/cuda_experts_footprint.h"

enum {
    /* Bounds the memory of dropout(x). Fixed, as it sets the order in which dA is summed. */
    DROPOUT_CHUNK_TOKENS = 2048,
};

static const nb_cuda_arena counter = {.size_bytes = SIZE_MAX};

static int64_t padded(int64_t rank)
{
    return NB_ROUND_UP(rank, NB_CUDA_RANK_MULTIPLE);
}

static int64_t in_whole_vectors(int64_t count)
{
    return NB_ROUND_UP(count, NB_CUDA_VECTOR_VALUES);
}

/* -- What a linear keeps -- */

nb_cuda_prepared nb_cuda_take_prepared(nb_cuda_arena *arena, nb_linear_sizes sizes)
{
    int64_t rank = padded(sizes.rank), ranks = sizes.adapted_count * rank;
    nb_cuda_prepared t = {0};
    t.weight_scale = nb_cuda_take(arena, NB_F32, 1, 1).data;
    t.a_transposed = nb_cuda_take(arena, NB_BF16, sizes.input_count, ranks);
    if (sizes.rank < rank) {
        t.a = nb_cuda_take(arena, NB_BF16, ranks, sizes.input_count);
        t.b = nb_cuda_take(arena, NB_BF16, sizes.output_count, rank);
    }
    return t;
}

size_t nb_cuda_prepared_bytes(nb_linear_sizes sizes)
{
    nb_cuda_arena arena = counter;
    nb_cuda_take_prepared(&arena, sizes);
    return arena.used_bytes;
}

int64_t nb_cuda_margin(nb_linear_sizes sizes)
{
    int64_t ranks = sizes.adapted_count * padded(sizes.rank);
    /* Whole lines of the cache, so that every row starts on one. */
    return ranks <= NB_CUDA_SPARE_COLS ? NB_ROUND_UP(ranks, 64) : 0;
}

size_t nb_cuda_decoded_bytes(nb_linear_sizes sizes)
{
    int64_t margin = nb_cuda_margin(sizes);
    nb_cuda_arena arena = counter;
    nb_cuda_take(&arena, NB_BF16, sizes.output_count + margin, sizes.input_count + margin);
    return arena.used_bytes;
}

nb_cuda_decoded_fp8 nb_cuda_take_decoded_fp8(nb_cuda_arena *arena, nb_linear_sizes sizes)
{
    nb_cuda_decoded_fp8 t;
    t.weights = nb_cuda_take(arena, NB_E4M3, sizes.output_count, sizes.input_count).data;
    t.transposed_weights = nb_cuda_take(arena, NB_E4M3, sizes.input_count, sizes.output_count).data;
    return t;
}

size_t nb_cuda_decoded_fp8_bytes(nb_linear_sizes sizes)
{
    nb_cuda_arena arena = counter;
    nb_cuda_take_decoded_fp8(&arena, sizes);
    return arena.used_bytes;
}

/* -- The pieces of scratch memory -- */

/* Room for a slab of any weights of at most this shape. */
static void *take_slab_room(nb_cuda_arena *arena, int64_t rows, int64_t cols)
{
    int64_t value_count = NB_MIN(in_whole_vectors(rows) * cols, NB_CUDA_MAX_SLAB_VALUES);
    return nb_cuda_take(arena, NB_BF16, 1, value_count).data;
}

size_t nb_cuda_slab_room_bytes(const nb_kernel_limits *limits)
{
    int64_t features = limits->feature_count;
    nb_cuda_arena layer = counter, head = counter;
    take_slab_room(&layer, features, features);
    if (limits->rank > 0) /* the margin */
        nb_cuda_take(&layer, NB_BF16, 2 * in_whole_vectors(features) + NB_CUDA_SPARE_COLS,
                     NB_CUDA_SPARE_COLS);
    take_slab_room(&head, limits->vocab_size, limits->hidden_size);
    return NB_MAX(layer.used_bytes, head.used_bytes);
}

nb_cuda_fp8_rows nb_cuda_take_fp8_rows(nb_cuda_arena *arena, int64_t rows, int64_t cols)
{
    nb_cuda_fp8_rows t;
    t.codes = nb_cuda_take(arena, NB_E4M3, rows, cols);
    t.scales = nb_cuda_take(arena, NB_F32, 1, rows).data;
    return t;
}

float *nb_cuda_take_weight_maxima(nb_cuda_arena *arena)
{
    return nb_cuda_take(arena, NB_F32, NB_MAX_LINEAR_PARTS, NB_CUDA_MAXIMA_OF_A_WEIGHT).data;
}

nb_tensor nb_cuda_take_dropped(nb_cuda_arena *arena, int64_t token_count, int64_t input_count)
{
    return nb_cuda_take(arena, NB_BF16, NB_MIN(token_count, DROPOUT_CHUNK_TOKENS), input_count);
}

nb_tensor nb_cuda_take_aligned(nb_cuda_arena *arena, nb_dtype dtype, int64_t rows, int64_t cols)
{
    nb_tensor t = nb_cuda_take(arena, dtype, rows, in_whole_vectors(cols));
    t.cols = cols;
    return t;
}

nb_cuda_loss_scratch nb_cuda_take_loss_scratch(nb_cuda_arena *arena, int64_t rows,
                                               int64_t vocab_size, int64_t hidden_size)
{
    nb_cuda_loss_scratch t;
    t.logits = nb_cuda_take(arena, NB_F32, rows, in_whole_vectors(vocab_size));
    t.dx = nb_cuda_take(arena, NB_F32, rows, hidden_size);
    t.slab_room = take_slab_room(arena, vocab_size, hidden_size);
    return t;
}

/* -- The most that an operation takes within the limits. nb_cuda_take asserts that it fits. -- */

static void take_most_for_lora(nb_cuda_arena *arena, const nb_kernel_limits *limits)
{
    int64_t tokens = limits->token_count, features = limits->feature_count;
    int64_t rank = padded(limits->rank), ranks = NB_MAX_LINEAR_PARTS * rank;
    nb_cuda_take(arena, NB_BF16, tokens, ranks);  /* u */
    nb_cuda_take(arena, NB_BF16, tokens, ranks);  /* du */
    nb_cuda_take(arena, NB_F32, ranks, features); /* dA */
    nb_cuda_take(arena, NB_F32, features, rank);  /* dB */
    nb_cuda_take_dropped(arena, tokens, features);

    /* At a low rank, the blocks' parts of du and of dB. */
    int64_t low_rank = NB_MIN(rank, NB_CUDA_LOW_RANK);
    int64_t slab_count = features / NB_CUDA_DU_AND_DB_COLS + NB_MAX_LINEAR_PARTS;
    int64_t block_count = NB_CUDA_DU_AND_DB_BLOCKS + slab_count;
    nb_cuda_take(arena, NB_F32, slab_count * tokens, low_rank);
    nb_cuda_take(arena, NB_F32, block_count * NB_CUDA_DU_AND_DB_COLS, low_rank);
}

static size_t linear_bytes(const nb_kernel_limits *limits, bool multiplies_in_fp8)
{
    nb_cuda_arena arena = counter;
    if (limits->rank > 0)
        take_most_for_lora(&arena, limits);
    if (limits->text_count > 0)
        nb_cuda_take(&arena, NB_F32, NB_MIN(limits->token_count, NB_CUDA_FEW_ROWS),
                     NB_CUDA_FEW_ROWS_OUTPUTS);
    if (multiplies_in_fp8) {
        /* An MLP holds the inputs of both its linears. */
        nb_cuda_take_fp8_rows(&arena, limits->token_count, limits->feature_count);
        nb_cuda_take_fp8_rows(&arena, limits->token_count, limits->hidden_size);
        nb_cuda_take_weight_maxima(&arena);
    }
    return arena.used_bytes;
}

/* A product has a B or its gradient, never both. */
static size_t multiply_bytes(const nb_kernel_limits *limits)
{
    nb_cuda_arena arena = counter;
    if (limits->rank % NB_CUDA_VECTOR_VALUES != 0)
        nb_cuda_take_aligned(&arena, NB_F32, NB_MAX(limits->vocab_size, limits->feature_count),
                             limits->rank);
    return arena.used_bytes;
}

static size_t attention_bytes(const nb_kernel_limits *limits)
{
    int64_t rows = limits->token_count * limits->head_count;
    nb_cuda_arena arena = counter;
    nb_cuda_take(&arena, NB_I32, limits->token_count, NB_CUDA_TILE_JOB_WORDS);
    nb_cuda_take(&arena, NB_F32, rows, NB_CUDA_ROW_SUMMARY_WORDS);
    /* Whatever the most KV heads are, some layer may have fewer, and so groups. */
    if (limits->head_count > 1) {
        /* A group of heads is split into parts only while there are fewer than
         * NB_CUDA_DK_DV_BLOCKS, which then makes less than twice that many. */
        int64_t tile_values = NB_MIN((int64_t)NB_CUDA_ATTENTION_TILE_ROWS * limits->head_size,
                                     NB_CUDA_ATTENTION_TILE_VALUES);
        int64_t part_values =
            NB_MIN(rows * limits->head_size, tile_values * 2 * NB_CUDA_DK_DV_BLOCKS);
        nb_cuda_take(&arena, NB_F32, 1, part_values); /* dK */
        nb_cuda_take(&arena, NB_F32, 1, part_values); /* dV */
    }
    return arena.used_bytes;
}

static size_t cache_attention_bytes(const nb_kernel_limits *limits)
{
    int64_t parts = NB_MIN(limits->text_count * NB_CUDA_PARTS_OF_A_CACHE, NB_CUDA_CACHE_PARTS);
    nb_cuda_arena arena = counter;
    nb_cuda_take(&arena, NB_F32, parts * limits->head_count,
                 limits->head_size + NB_CUDA_VECTOR_VALUES);
    return arena.used_bytes;
}

/* The loss takes the slabs' rooms too, so with a large vocabulary they cost nothing. */
static size_t stream_bytes(const nb_kernel_limits *limits, bool multiplies_in_fp8)
{
    size_t linear = NB_MAX(linear_bytes(limits, multiplies_in_fp8), multiply_bytes(limits));
    size_t attention = NB_MAX(attention_bytes(limits), cache_attention_bytes(limits));
    size_t delta = nb_cuda_delta_bytes(limits), experts = nb_cuda_experts_bytes(limits);
    size_t layer = NB_MAX(NB_MAX(linear, experts), NB_MAX(attention, delta)) +
                   2 * nb_cuda_slab_room_bytes(limits);
    nb_cuda_arena loss = counter;
    if (limits->loss_row_count > 0)
        nb_cuda_take_loss_scratch(&loss, limits->loss_row_count, limits->vocab_size,
                                  limits->hidden_size);
    return NB_MAX(layer, loss.used_bytes) + NB_CUDA_WORKSPACE_BYTES;
}

size_t nb_cuda_scratch_bytes(const nb_device *device, const nb_kernel_limits *limits)
{
    (void)device;
    return stream_bytes(limits, false);
}

size_t nb_cuda_fp8_scratch_bytes(const nb_device *device, const nb_kernel_limits *limits)
{
    (void)device;
    return stream_bytes(limits, true);
}

const nb_kernels *nb_cuda_footprint(nb_precision precision)
{
    static const nb_preparation sizes = {.prepared_bytes = nb_cuda_prepared_bytes,
                                         .decoded_bytes = nb_cuda_decoded_bytes};
    static const nb_preparation fp8_sizes = {.prepared_bytes = nb_cuda_prepared_bytes,
                                             .decoded_bytes = nb_cuda_decoded_fp8_bytes};
    static const nb_kernels table = {.activation_dtype = NB_BF16,
                                     .loss_chunk_rows = NB_CUDA_LOSS_CHUNK_ROWS,
                                     .delta_state_period = 1,
                                     .spare_cols = NB_CUDA_SPARE_COLS,
                                     .preparation = &sizes,
                                     .scratch_bytes = nb_cuda_scratch_bytes};
    static const nb_kernels fp8_table = {.activation_dtype = NB_BF16,
                                         .loss_chunk_rows = NB_CUDA_LOSS_CHUNK_ROWS,
                                         .delta_state_period = 1,
                                         .multiplies_in_fp8 = true,
                                         .preparation = &fp8_sizes,
                                         .scratch_bytes = nb_cuda_fp8_scratch_bytes};
    return precision == NB_PRECISION_FP8 ? &fp8_table : &table;
}
