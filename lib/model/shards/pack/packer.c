#include "model/shards/pack/packer.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "base/random.h"
#include "base/wording.h"
#include "model/formats/floats.h"
#include "model/formats/fp8.h"
#include "model/formats/nf4.h"
#include "model/shards/pack/prequantized.h"
#include "model/shards/pack/stored_reader.h"
#include "tensor/tensor.h"

/* Whole NF4 blocks, and few enough to stay in a core's cache between reading and quantizing. */
enum { PIECE_VALUES = 512 * NB_NF4_BLOCK_VALUES };
/* A thread takes a long run of a transposed stack, as its reader turns many rows at a time. */
enum { TRANSPOSED_TASK_VALUES = 64 * PIECE_VALUES };

typedef struct {
    float raw[PIECE_VALUES]; /* in the source's format, which may fill only half */
    float values[PIECE_VALUES];
    nb_stored_reader reader;
} piece_scratch;

/* The packing of one weight's values, which threads share. */
typedef struct weight_job weight_job;
struct weight_job {
    const nb_weight_plan *plan;
    uint8_t *out;
    float *scales; /* one for each block, zeroed; only where floats are quantized */

    /* Packs the values from `first` to `end`. */
    bool (*pack)(const weight_job *job, piece_scratch *scratch, int64_t first, int64_t end,
                 nb_error *err);
    int64_t piece_values, task_values; /* for each call of that, and for a thread at a time */
    piece_scratch *scratch;            /* one for each thread */
    atomic_bool failed;
    nb_error *err; /* belongs to the thread that sets `failed` */
};

static nb_random start_drawing(const nb_slot *slot, int64_t first)
{
    uint64_t stream;
    nb_hash name = nb_hash_of(slot->name, strlen(slot->name));
    memcpy(&stream, name.bytes, sizeof stream);
    return nb_random_start((uint64_t)first, NB_RANDOM_SYNTHETIC, stream);
}

/* Like a model before training: norms and scales of 1, and other values with a deviation of 0.02.
 */
static void draw_piece(uint16_t *bf16, const nb_slot *slot, int64_t first, int64_t count)
{
    bool is_scale = slot->constant == NB_OUTPUT_SCALE || slot->constant == NB_EXPERT_SCALES;
    bool is_one = slot->role == NB_ROLE_NORM || (slot->role == NB_ROLE_CONSTANT && is_scale);
    float stored_one = slot->is_stored_less_one ? 0 : 1;
    nb_random random = start_drawing(slot, first);
    for (int64_t i = 0; i < count; i++) {
        float value = is_one ? stored_one : (nb_random_unit(&random) - 0.5F) * 0.07F;
        bf16[i] = (uint16_t)(nb_float_bits(value) >> 16);
    }
}

/* Gives the values both as they are stored, in `raw`, and widened, in the scratch. */
static bool read_piece(void *raw, piece_scratch *scratch, int64_t first, int64_t count,
                       nb_error *err)
{
    const nb_weight_plan *plan = scratch->reader.plan;
    if (plan->tensor)
        return nb_stored_reader_read_floats(raw, scratch->values, &scratch->reader, first, count,
                                            err);
    draw_piece(raw, &plan->slot, first, count);
    return nb_widen_finite(scratch->values, raw, plan->source_format, count);
}

/* Of a prequantized weight. */
static bool copy_codes(const weight_job *job, piece_scratch *scratch, int64_t first, int64_t end,
                       nb_error *err)
{
    size_t bits = (size_t)nb_weight_bits(job->plan->source_format);
    size_t first_byte = (size_t)first * bits / 8;
    return nb_stored_reader_read(job->out + first_byte, &scratch->reader, first_byte,
                                 NB_CEIL_DIV((size_t)(end - first) * bits, 8), err) &&
           nb_check_codes(job->out + first_byte, job->plan, first, end - first, err);
}

/* Nothing is ever quantized to MXFP4, so a random model gets random codes. */
static bool draw_mxfp4_codes(const weight_job *job, piece_scratch *scratch, int64_t first,
                             int64_t end, nb_error *err)
{
    (void)scratch;
    (void)err;
    nb_random random = start_drawing(&job->plan->slot, first);
    for (int64_t i = first / 2; i < end / 2; i += (int64_t)sizeof(uint64_t))
        memcpy(job->out + i, &(uint64_t){nb_random_next(&random)}, sizeof(uint64_t));
    return true;
}

static bool copy_piece(const weight_job *job, piece_scratch *scratch, int64_t first, int64_t end,
                       nb_error *err)
{
    void *out = job->out + (size_t)first * nb_float_size(job->plan->source_format);
    return read_piece(out, scratch, first, end - first, err);
}

static bool add_one_to_piece(const weight_job *job, piece_scratch *scratch, int64_t first,
                             int64_t end, nb_error *err)
{
    if (!read_piece(scratch->raw, scratch, first, end - first, err))
        return false;
    for (int64_t i = first; i < end; i++)
        ((float *)job->out)[i] = 1 + scratch->values[i - first];
    return true;
}

static bool pack_nf4_piece(const weight_job *job, piece_scratch *scratch, int64_t first,
                           int64_t end, nb_error *err)
{
    if (!read_piece(scratch->raw, scratch, first, end - first, err))
        return false;
    nb_nf4_quantize_values(job->out + first / 2, job->scales + first / NB_NF4_BLOCK_VALUES,
                           scratch->values, end - first);
    return true;
}

/* One reading of a band. The first leaves each block's largest magnitude in `scales`; the second
 * takes multipliers from there, and encodes. */
static bool read_fp8_band(const weight_job *job, piece_scratch *scratch, float *scales,
                          bool encodes, int64_t first, int64_t end, nb_error *err)
{
    int64_t cols = job->plan->slot.cols, block_cols = job->plan->record.block.cols;
    for (int64_t piece = first; piece < end; piece += PIECE_VALUES) {
        int64_t count = NB_MIN(PIECE_VALUES, end - piece);
        if (!read_piece(scratch->raw, scratch, piece, count, err))
            return false;
        for (int64_t i = 0, run; i < count; i += run) {
            int64_t col = (piece + i) % cols, block = col / block_cols;
            run = NB_MIN(NB_MIN((block + 1) * block_cols, cols) - col, count - i);
            if (encodes) {
                nb_fp8_encode(job->out + piece + i, scratch->values + i, run, scales[block]);
            } else {
                float largest = nb_largest_magnitude(scratch->values + i, run);
                scales[block] = NB_MAX(scales[block], largest);
            }
        }
    }
    return true;
}

/* A band is one row of blocks. Reading it twice spares each thread the megabytes to hold it. */
static bool pack_fp8_band(const weight_job *job, piece_scratch *scratch, int64_t first, int64_t end,
                          nb_error *err)
{
    const nb_weight_record *record = &job->plan->record;
    int64_t block_count = NB_CEIL_DIV((int64_t)record->cols, record->block.cols);
    float *scales = job->scales + first / job->piece_values * block_count;
    if (!read_fp8_band(job, scratch, scales, false, first, end, err))
        return false;
    for (int64_t i = 0; i < block_count; i++)
        scales[i] = nb_fp8_multiplier(scales[i]);
    if (!read_fp8_band(job, scratch, scales, true, first, end, err))
        return false;
    for (int64_t i = 0; i < block_count; i++)
        scales[i] = 1 / scales[i];
    return true;
}

static void run_task(void *context, int64_t task, int thread)
{
    weight_job *job = context;
    int64_t first = task * job->task_values;
    int64_t end = NB_MIN(first + job->task_values, nb_planned_value_count(job->plan));
    nb_error err;
    for (; first < end && !atomic_load(&job->failed); first += job->piece_values)
        if (!job->pack(job, &job->scratch[thread], first, NB_MIN(first + job->piece_values, end),
                       &err) &&
            !atomic_exchange(&job->failed, true))
            *job->err = err;
}

static void choose_packing(weight_job *job)
{
    const nb_weight_plan *plan = job->plan;
    job->piece_values = PIECE_VALUES;
    if (nb_is_quantized(plan->source_format)) {
        job->pack = copy_codes;
    } else if (plan->record.format == NB_WEIGHT_MXFP4) {
        job->pack = draw_mxfp4_codes;
    } else if (plan->record.format == NB_WEIGHT_NF4) {
        job->pack = pack_nf4_piece;
    } else if (plan->record.format == NB_WEIGHT_FP8) {
        job->pack = pack_fp8_band;
        job->piece_values = (int64_t)plan->record.block.rows * plan->record.cols;
    } else {
        job->pack = plan->slot.is_stored_less_one ? add_one_to_piece : copy_piece;
    }
    job->task_values = plan->slot.is_transposed
                           ? NB_ROUND_UP((int64_t)TRANSPOSED_TASK_VALUES, job->piece_values)
                           : job->piece_values;
}

static bool pack_values(uint8_t *out, float *scales, const nb_weight_plan *plan, int thread_count,
                        nb_error *err)
{
    weight_job job = {.plan = plan, .out = out, .scales = scales, .err = err};
    choose_packing(&job);
    int64_t task_count = NB_CEIL_DIV(nb_planned_value_count(plan), job.task_values);
    thread_count = (int)NB_MIN(thread_count, task_count);
    job.scratch = nb_try_alloc((size_t)thread_count, sizeof *job.scratch, "reading weights", err);
    if (!job.scratch)
        return false;
    for (int i = 0; i < thread_count; i++)
        job.scratch[i].reader = (nb_stored_reader){.plan = plan, .tensor = plan->tensor};
    nb_parallel_for(thread_count, task_count, run_task, &job);
    for (int i = 0; i < thread_count; i++)
        nb_stored_reader_close(&job.scratch[i].reader);
    free(job.scratch);
    return !atomic_load(&job.failed);
}

/* `bytes` is zeroed. */
static bool fill_weight(uint8_t *bytes, const nb_weight_offsets *at, const nb_weight_plan *plan,
                        int thread_count, nb_error *err)
{
    enum { RANDOM_MXFP4_EXPONENT = 127 - 7 }; /* for a deviation of about 0.02 */
    thread_count = NB_MAX(thread_count, 1);
    if (nb_is_quantized(plan->source_format))
        return pack_values(bytes + at->values, NULL, plan, thread_count, err) &&
               nb_copy_prequantized_scales(bytes, at, plan, err);
    if (plan->record.format == NB_WEIGHT_MXFP4)
        memset(bytes + at->scale_codes, RANDOM_MXFP4_EXPONENT,
               nb_weight_record_block_count(&plan->record));
    if (!plan->record.is_double_quantized)
        return pack_values(bytes + at->values, at->scales ? (float *)(bytes + at->scales) : NULL,
                           plan, thread_count, err);

    size_t block_count = nb_weight_record_block_count(&plan->record);
    float *scales = nb_try_alloc(block_count, sizeof *scales, "a weight's scales", err);
    bool ok = scales && pack_values(bytes + at->values, scales, plan, thread_count, err);
    if (ok)
        *(float *)(bytes + at->scale_offset) = nb_nf4_quantize_scales(
            bytes + at->scale_codes, (float *)(bytes + at->scale_levels),
            (float *)(bytes + at->group_scales), scales, (int64_t)block_count, thread_count);
    free(scales);
    return ok;
}

void *nb_pack_weight(nb_weight *weight, const nb_weight_plan *plan, int thread_count, nb_error *err)
{
    nb_weight_offsets at;
    uint8_t *bytes = nb_try_alloc(nb_shard_lay_out(&at, &plan->record, 1), 1, plan->slot.name, err);
    if (!bytes || !fill_weight(bytes, &at, plan, thread_count, err)) {
        free(bytes);
        return NULL;
    }
    *weight = nb_weight_record_view(&plan->record, &at, bytes, bytes);
    return bytes;
}

static void show_progress(const nb_model_plan *plan, int32_t index, size_t done_bytes)
{
    double total = (double)nb_model_plan_bytes(plan, 0);
    double done = total - (double)nb_model_plan_bytes(plan, index) + (double)done_bytes;
    nb_progress("packing the base", done / total, "%s of %s", nb_bytes_text(done).text,
                nb_bytes_text(total).text);
}

static void write_header(uint8_t *bytes, int32_t index, const nb_weight_record *records,
                         int weight_count)
{
    nb_shard_header header = {.version = NB_SHARD_VERSION,
                              .index = (uint16_t)index,
                              .weight_count = (uint16_t)weight_count};
    memcpy(header.magic, NB_SHARD_MAGIC, sizeof header.magic);
    memcpy(bytes, &header, sizeof header);
    memcpy(bytes + sizeof header, records, (size_t)weight_count * sizeof *records);
}

bool nb_pack_shard(nb_shard *shard, const nb_model_plan *plan, int32_t index, int thread_count,
                   nb_error *err)
{
    const nb_shard_plan *own = &plan->shards[index];
    nb_weight_record records[NB_MAX_SHARD_WEIGHTS] = {0};
    nb_weight_offsets offsets[NB_MAX_SHARD_WEIGHTS];
    size_t size_bytes = nb_shard_plan_lay_out(records, offsets, own);
    uint8_t *bytes = nb_try_alloc(size_bytes, 1, "the base model", err);
    bool ok = bytes != NULL;
    for (int i = 0; ok && i < own->weight_count; i++) {
        show_progress(plan, index, offsets[i].values);
        ok = fill_weight(bytes, &offsets[i], &own->weights[i], thread_count, err);
    }
    if (!ok) {
        free(bytes);
        return false;
    }
    write_header(bytes, index, records, own->weight_count);
    *shard = (nb_shard){bytes, size_bytes, .hash = nb_hash_of(bytes, size_bytes)};
    return true;
}

bool nb_stream_embedding_shard(const nb_model_plan *plan, nb_shard_sink *sink, void *context,
                               nb_error *err)
{
    static const uint8_t padding[NB_SHARD_ALIGNMENT];
    const nb_shard_plan *own = &plan->shards[NB_EMBEDDING_STAGE];
    nb_weight_record records[NB_MAX_SHARD_WEIGHTS] = {0};
    nb_weight_offsets offsets[NB_MAX_SHARD_WEIGHTS];
    nb_shard_plan_lay_out(records, offsets, own);
    uint8_t header[NB_SHARD_ALIGNMENT] = {0};
    NB_ASSERT(offsets[0].values == sizeof header);
    write_header(header, NB_EMBEDDING_STAGE, records, own->weight_count);

    piece_scratch *scratch = nb_alloc(1, sizeof *scratch);
    bool ok = sink(context, header, sizeof header, err);
    for (int i = 0; ok && i < own->weight_count; i++) {
        const nb_weight_plan *weight = &own->weights[i];
        size_t size = nb_float_size(weight->source_format);
        scratch->reader = (nb_stored_reader){.plan = weight, .tensor = weight->tensor};
        for (int64_t first = 0; ok && first < nb_planned_value_count(weight);
             first += PIECE_VALUES) {
            int64_t count = NB_MIN(PIECE_VALUES, nb_planned_value_count(weight) - first);
            show_progress(plan, NB_EMBEDDING_STAGE, offsets[i].values + (size_t)first * size);
            ok = read_piece(scratch->raw, scratch, first, count, err) &&
                 sink(context, scratch->raw, (size_t)count * size, err);
        }
        size_t size_bytes = nb_weight_record_value_bytes(&records[i]);
        ok = ok &&
             sink(context, padding, NB_ROUND_UP(size_bytes, NB_SHARD_ALIGNMENT) - size_bytes, err);
    }
    free(scratch);
    return ok;
}
