#include "tensor/weight.h"

#include "base/macros.h"

const float nb_nf4_levels[16] = {
    -1.0F,          -0.696192801F, -0.525073051F, -0.394917488F, -0.284441382F, -0.18477343F,
    -0.0910500363F, 0.0F,          0.0795802996F, 0.160930201F,  0.246112302F,  0.337915242F,
    0.440709829F,   0.562617004F,  0.722956836F,  1.0F,
};

const float nb_mxfp4_levels[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                   -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

const char *nb_weight_format_name(nb_weight_format format)
{
    static const char *const names[] = {
        [NB_WEIGHT_ABSENT] = "absent", [NB_WEIGHT_F32] = "F32", [NB_WEIGHT_BF16] = "BF16",
        [NB_WEIGHT_F16] = "F16",       [NB_WEIGHT_NF4] = "NF4", [NB_WEIGHT_FP8] = "FP8",
        [NB_WEIGHT_MXFP4] = "MXFP4"};
    return names[format];
}

static void decode_fp8(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint8_t *codes = (const uint8_t *)w->values + first;
    for (int64_t i = 0; i < count;) {
        int64_t row = (first + i) / w->cols, col = (first + i) % w->cols;
        int64_t run = NB_MIN(w->block.cols - col % w->block.cols, w->cols - col);
        float scale = nb_fp8_row_scales(w, row)[col / w->block.cols];
        for (int64_t end = NB_MIN(i + run, count); i < end; i++)
            out[i] = nb_fp8_to_float(codes[i]) * scale;
    }
}

void nb_weight_decode(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint16_t *halves = w->values;
    const uint8_t *pairs = w->values;
    switch (w->format) {
    case NB_WEIGHT_F32:
        memcpy(out, (const float *)w->values + first, (size_t)count * sizeof *out);
        break;
    case NB_WEIGHT_BF16:
        for (int64_t i = 0; i < count; i++)
            out[i] = nb_bf16_to_float(halves[first + i]);
        break;
    case NB_WEIGHT_F16:
        for (int64_t i = 0; i < count; i++)
            out[i] = nb_f16_to_float(halves[first + i]);
        break;
    case NB_WEIGHT_NF4:
        for (int64_t i = first; i < first + count; i++) {
            int code = i % 2 ? pairs[i / 2] & 15 : pairs[i / 2] >> 4;
            out[i - first] =
                nb_nf4_levels[code] * nb_nf4_block_scale(w, i / nb_nf4_block_values(w));
        }
        break;
    case NB_WEIGHT_FP8:
        decode_fp8(out, w, first, count);
        break;
    case NB_WEIGHT_MXFP4:
        for (int64_t i = first; i < first + count; i++)
            out[i - first] = nb_mxfp4_levels[pairs[i / 2] >> (i % 2 * 4) & 15] *
                             nb_mxfp4_block_scale(w, i / NB_MXFP4_BLOCK_VALUES);
        break;
    case NB_WEIGHT_ABSENT:
        NB_ASSERT(w->format != NB_WEIGHT_ABSENT);
    }
}
