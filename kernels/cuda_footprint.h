/* The sizes and layouts of the CUDA back end's memory. The module cuts its tensors with these, and
 * a machine that cannot load the module plans with them. */
#pragma once

#include "kernels/cuda_arena.h"
#include "kernels/kernels.h"

enum {
    /* Enough rows for the head's products to run at full rate: 0.6 GB of logits for 152k words. */
    NB_CUDA_LOSS_CHUNK_ROWS = 1024,
    /* cuBLAS's, as NVIDIA advises for Hopper. Fixed, as cuBLAS picks its kernel by it. */
    NB_CUDA_WORKSPACE_BYTES = 32 << 20,
    /* The most ranks that are folded into a base product. Each lengthens all its sums, and by about
     * 250 that costs more than a pass over its output. */
    NB_CUDA_SPARE_COLS = 128,
    /* A rank is padded with zeros to whole steps of the tensor cores. */
    NB_CUDA_RANK_MULTIPLE = 16,
    /* Up to this rank, reading x or dy sets the pace of the LoRA's products, and kernels of our own
     * make them on the way. Above it they are cuBLAS's. */
    NB_CUDA_LOW_RANK = 32,
    /* 256 MiB: each linear of an 8B model is one slab, and larger ones still fill any card. */
    NB_CUDA_MAX_SLAB_VALUES = 1 << 27,
    /* The blocks that search one weight for its largest value, in FP8. */
    NB_CUDA_MAXIMA_OF_A_WEIGHT = 256,

    /* When sampling, up to this many rows are multiplied by the weights as they are packed. */
    NB_CUDA_FEW_ROWS = 64,
    /* The outputs of one launch of that kernel, each counted once for each part of its sum. They
     * make two blocks for each multiprocessor of an H100. */
    NB_CUDA_FEW_ROWS_OUTPUTS = 32768,

    /* The columns of dy that one block of the kernel for du and dB reads. */
    NB_CUDA_DU_AND_DB_COLS = 256,
    /* Enough of those blocks to keep a card's memory busy. More would only make more parts of dB.
     */
    NB_CUDA_DU_AND_DB_BLOCKS = 128,

    /* An attention block owns at most this many rows of one head. */
    NB_CUDA_ATTENTION_TILE_ROWS = 128,
    NB_CUDA_ATTENTION_TILE_VALUES = 128 * 256,
    /* The most columns of dK and of dV that a warp has registers for. */
    NB_CUDA_ATTENTION_STRIP_COLS = 128,
    /* An H100 runs 132 blocks of attention_dk_dv at once, and the longest takes twice the average
     * time. With about twice that many blocks, the short ones fill in beside the long. */
    NB_CUDA_DK_DV_BLOCKS = 256,
    /* The most parts into which attend_to_caches cuts all its texts' keys: enough to fill a card.
     */
    NB_CUDA_CACHE_PARTS = 1024,
    NB_CUDA_PARTS_OF_A_CACHE = 64,
    /* The 32-bit words of attention's tile_job and row_summary. */
    NB_CUDA_TILE_JOB_WORDS = 4,
    NB_CUDA_ROW_SUMMARY_WORDS = 4,
};

/* -- What a linear keeps. R is the padded rank times the number of adapted parts. -- */

typedef struct {
    float *weight_scale;    /* used only in FP8 */
    nb_tensor a_transposed; /* [I, R] */
    nb_tensor a, b;         /* [R, I] and [O, padded rank]; absent if the rank needs no padding */
} nb_cuda_prepared;

nb_cuda_prepared nb_cuda_take_prepared(nb_cuda_arena *arena, nb_linear_sizes sizes);

/* The E4M3 codes of W and of its transpose. */
typedef struct {
    void *weights, *transposed_weights;
} nb_cuda_decoded_fp8;

nb_cuda_decoded_fp8 nb_cuda_take_decoded_fp8(nb_cuda_arena *arena, nb_linear_sizes sizes);

/* The rows below a decoded weight and the columns beside it, where its LoRA is folded in. */
int64_t nb_cuda_margin(nb_linear_sizes sizes);

/* The entries of nb_preparation. */
size_t nb_cuda_prepared_bytes(nb_linear_sizes sizes);
size_t nb_cuda_decoded_bytes(nb_linear_sizes sizes);
size_t nb_cuda_decoded_fp8_bytes(nb_linear_sizes sizes);

/* -- A stream's scratch memory -- */

/* A matrix, as its E4M3 codes times a scale for each row. A zeroed one is absent. */
typedef struct {
    nb_tensor codes;
    float *scales;
} nb_cuda_fp8_rows;

nb_cuda_fp8_rows nb_cuda_take_fp8_rows(nb_cuda_arena *arena, int64_t rows, int64_t cols);
float *nb_cuda_take_weight_maxima(nb_cuda_arena *arena);
/* Room for a chunk of dropout(x). */
nb_tensor nb_cuda_take_dropped(nb_cuda_arena *arena, int64_t token_count, int64_t input_count);

/* Room for a copy of a matrix, in which each row starts on a whole vector. */
nb_tensor nb_cuda_take_aligned(nb_cuda_arena *arena, nb_dtype dtype, int64_t rows, int64_t cols);

typedef struct {
    nb_tensor logits; /* fp32 [n, V rounded up to whole vectors] */
    nb_tensor dx;     /* fp32 [n, D]: the sum over the head's slabs */
    void *slab_room;
} nb_cuda_loss_scratch;

nb_cuda_loss_scratch nb_cuda_take_loss_scratch(nb_cuda_arena *arena, int64_t rows,
                                               int64_t vocab_size, int64_t hidden_size);

/* Of each of the two rooms for a slab of decoded weights, with which the scratch memory ends. */
size_t nb_cuda_slab_room_bytes(const nb_kernel_limits *limits);

/* The tables' scratch_bytes, which take NULL for the device. They include cuBLAS's workspace. */
size_t nb_cuda_scratch_bytes(const nb_device *device, const nb_kernel_limits *limits);
size_t nb_cuda_fp8_scratch_bytes(const nb_device *device, const nb_kernel_limits *limits);

/* A table with only what a memory plan reads: its constants, the sizes of its preparation, and
 * scratch_bytes. */
const nb_kernels *nb_cuda_footprint(nb_precision precision);
