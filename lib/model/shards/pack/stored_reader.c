#include "model/shards/pack/stored_reader.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/formats/floats.h"
#include "model/formats/interleaving.h"

enum { BAND_ROWS = 256 };

/* MXFP4 has a row for each output, even where floats are transposed. */
static bool is_transposed(const nb_weight_plan *plan)
{
    return plan->slot.is_transposed && !nb_is_quantized(plan->source_format);
}

/* Fills the band from the row that holds this byte on, within one expert's gate, up or down. An
 * expert is stored as lines with an item for each output: one line of whole rows, or if it is
 * transposed, a line of single values for each input. */
static bool load_band(nb_stored_reader *r, size_t byte, nb_error *err)
{
    const nb_slot *slot = &r->plan->slot;
    size_t outputs = (size_t)nb_expert_outputs(slot);
    size_t expert_bytes = r->tensor->size_bytes / (size_t)slot->expert_count;
    size_t row_bytes = expert_bytes / outputs;
    size_t item_bytes = is_transposed(r->plan) ? nb_float_size(r->plan->source_format) : row_bytes;
    size_t step = slot->is_interleaved ? 2 : 1, run_rows = outputs / step;

    size_t row = byte % expert_bytes / row_bytes;
    size_t first_item = slot->is_interleaved ? nb_interleaved_place(row, outputs) : row;
    size_t row_count = NB_MIN((size_t)BAND_ROWS, run_rows - row % run_rows);
    if (!r->band) /* with room for a line after it */
        r->band = nb_try_alloc(BAND_ROWS, row_bytes + step * item_bytes, "reading experts", err);
    if (!r->band)
        return false;
    uint8_t *items = r->band + BAND_ROWS * row_bytes;
    size_t start = byte - byte % expert_bytes + first_item * item_bytes;
    r->band_first_byte = r->band_end_byte = byte - byte % row_bytes;
    for (size_t line = 0; line < row_bytes / item_bytes; line++) {
        if (!nb_stored_tensor_read(items, r->tensor, start + line * outputs * item_bytes,
                                   ((row_count - 1) * step + 1) * item_bytes, err))
            return false;
        nb_copy_strided(r->band + line * item_bytes, row_bytes, items, step * item_bytes, row_count,
                        item_bytes);
    }
    r->band_end_byte += row_count * row_bytes;
    return true;
}

static bool read_rearranged(uint8_t *out, nb_stored_reader *r, size_t first_byte, size_t end_byte,
                            nb_error *err)
{
    for (size_t at = first_byte, run; at < end_byte; at += run) {
        if ((at < r->band_first_byte || at >= r->band_end_byte) && !load_band(r, at, err))
            return false;
        run = NB_MIN(end_byte, r->band_end_byte) - at;
        memcpy(out + (at - first_byte), r->band + (at - r->band_first_byte), run);
    }
    return true;
}

static bool read_parts(uint8_t *out, const nb_weight_plan *plan, size_t first_byte, size_t end_byte,
                       nb_error *err)
{
    size_t part_bytes = plan->tensor->size_bytes;
    for (size_t at = first_byte, run; at < end_byte; at += run) {
        run = NB_MIN(end_byte - at, part_bytes - at % part_bytes);
        if (!nb_stored_tensor_read(out + (at - first_byte), plan->parts[at / part_bytes].tensor,
                                   at % part_bytes, run, err))
            return false;
    }
    return true;
}

bool nb_stored_reader_read(void *out, nb_stored_reader *reader, size_t first_byte,
                           size_t size_bytes, nb_error *err)
{
    const nb_weight_plan *plan = reader->plan;
    if (plan->decoded) {
        memcpy(out, (const uint8_t *)plan->decoded + first_byte, size_bytes);
        return true;
    }
    if (plan->parts)
        return read_parts(out, plan, first_byte, first_byte + size_bytes, err);
    if (is_transposed(plan) || plan->slot.is_interleaved)
        return read_rearranged(out, reader, first_byte, first_byte + size_bytes, err);
    return nb_stored_tensor_read(out, reader->tensor, first_byte, size_bytes, err);
}

bool nb_stored_reader_read_floats(void *raw, float *values, nb_stored_reader *reader, int64_t first,
                                  int64_t count, nb_error *err)
{
    nb_weight_format format = reader->plan->source_format;
    size_t size = nb_float_size(format);
    if (!nb_stored_reader_read(raw, reader, (size_t)first * size, (size_t)count * size, err))
        return false;
    if (nb_widen_finite(values, raw, format, count))
        return true;
    int64_t i = 0;
    while (isfinite(values[i]))
        i++;
    return nb_fail_not_finite(nb_tensor_of_value(reader->plan, first + i), err);
}

void nb_stored_reader_close(nb_stored_reader *reader)
{
    free(reader->band);
}

const nb_stored_tensor *nb_tensor_of_value(const nb_weight_plan *plan, int64_t index)
{
    if (!plan->parts)
        return plan->tensor;
    return plan->parts[index / plan->slot.cols / plan->parts[0].slot.rows].tensor;
}
