#include "model/export/dense.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/formats/floats.h"
#include "model/formats/interleaving.h"

enum { COPIED_VALUES = 1 << 17 };

const char *nb_torch_dtype(nb_weight_format format)
{
    return nb_rounding_name(nb_rounding_to(format));
}

void nb_dense_declare(nb_weight_files *files, const nb_slot *slot, nb_weight_format format)
{
    const char *dtype = format == NB_WEIGHT_F32 ? "F32" : format == NB_WEIGHT_F16 ? "F16" : "BF16";
    nb_weight_files_declare(files, &(nb_tensor_to_write){slot->name, dtype, slot->shape, NULL}, 1);
}

/* Writes one expert's rows as columns, a few inputs at a time. */
static bool write_transposed(nb_weight_files *files, const nb_slot *slot, const uint8_t *rows,
                             size_t value_bytes, nb_error *err)
{
    enum { LINE_COUNT = 32 };
    size_t outputs = (size_t)nb_expert_outputs(slot), inputs = slot->cols;
    uint8_t *lines = nb_alloc(LINE_COUNT * outputs, value_bytes);
    bool ok = true;
    for (size_t first = 0; ok && first < inputs; first += LINE_COUNT) {
        size_t line_count = NB_MIN((size_t)LINE_COUNT, inputs - first);
        for (size_t o = 0; o < outputs; o++) {
            size_t place = slot->is_interleaved ? nb_interleaved_place(o, outputs) : o;
            nb_copy_strided(lines + place * value_bytes, outputs * value_bytes,
                            rows + (o * inputs + first) * value_bytes, value_bytes, line_count,
                            value_bytes);
        }
        ok = nb_weight_files_write(files, lines, line_count * outputs * value_bytes, err);
    }
    free(lines);
    return ok;
}

bool nb_dense_write(nb_weight_files *files, const nb_slot *slot, nb_weight_format format,
                    const nb_weight *weight, const nb_weight_update *update, int thread_count,
                    nb_error *err)
{
    const nb_rows rows = {slot, weight, update, .rounding = nb_rounding_to(format)};
    const int64_t all_rows = update && update->rows ? slot->rows : weight->rows;
    /* No band spans two runs, which may be tensors in different files. */
    int64_t run_rows = nb_slot_is_stack(slot) ? all_rows / nb_separate_count(slot) : all_rows;
    int64_t band_rows = NB_MIN(nb_rows_per_band(&rows), run_rows);
    if (slot->is_transposed)
        band_rows = run_rows = nb_expert_outputs(slot);
    size_t row_bytes = (size_t)weight->cols * nb_float_size(format);
    uint8_t *band = nb_try_alloc((size_t)band_rows, row_bytes, "writing a weight", err);
    bool ok = band != NULL;
    for (int64_t first = 0, count = 0; ok && first < all_rows; first += count) {
        count = NB_MIN(band_rows, run_rows - first % run_rows);
        ok = nb_rows_compute(band, &rows, first, count, thread_count, err) &&
             (slot->is_transposed
                  ? write_transposed(files, slot, band, nb_float_size(format), err)
                  : nb_weight_files_write(files, band, (size_t)count * row_bytes, err));
    }
    free(band);
    return ok;
}

bool nb_dense_copy(nb_weight_files *files, const nb_stored_tensor *tensor, nb_weight_format format,
                   nb_error *err)
{
    nb_weight_format stored;
    if (!nb_float_format_of(&stored, tensor, err))
        return false;
    int64_t value_count = (int64_t)(tensor->size_bytes / nb_float_size(stored));
    float *values = nb_alloc(COPIED_VALUES, sizeof *values),
          *out = nb_alloc(COPIED_VALUES, sizeof *out);
    bool ok = true;
    for (int64_t first = 0; ok && first < value_count; first += COPIED_VALUES) {
        int64_t count = NB_MIN(COPIED_VALUES, value_count - first);
        ok = nb_read_finite(values, tensor, stored, first, count, err) &&
             (nb_round(out, nb_rounding_to(format), values, count) ||
              nb_fail_out_of_range(tensor->name, nb_rounding_to(format), false, err)) &&
             nb_weight_files_write(files, out, (size_t)count * nb_float_size(format), err);
    }
    free(out);
    free(values);
    return ok;
}
