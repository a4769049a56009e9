#include "model/shards/shard.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>

#include "model/shards/shard_format.h"

#define REMEDY "; restart the worker with an empty cache, using the server's version of nibble"

static bool read_header(nb_shard_header *header, const nb_shard *shard, int32_t index,
                        nb_error *err)
{
    if (shard->size_bytes < sizeof *header)
        return nb_fail(err, "shard %d is cut short" REMEDY, index);
    memcpy(header, shard->data, sizeof *header);
    if (memcmp(header->magic, NB_SHARD_MAGIC, sizeof header->magic) != 0)
        return nb_fail(err, "shard %d is not a nibble shard" REMEDY, index);
    if (header->version != NB_SHARD_VERSION)
        return nb_fail(err, "shard %d has format version %u, but this nibble reads %d" REMEDY,
                       index, header->version, NB_SHARD_VERSION);
    if (header->index != index)
        return nb_fail(err, "shard %d came where shard %d belongs" REMEDY, header->index, index);
    if (shard->size_bytes < sizeof *header + header->weight_count * sizeof(nb_weight_record))
        return nb_fail(err, "shard %d is cut short" REMEDY, index);
    return true;
}

static bool has_usable_scales(const nb_weight_record *record)
{
    nb_fp8_block block = record->block;
    if (nb_weight_record_has_short_blocks(record))
        return !block.rows && !record->is_double_quantized;
    if (record->format != NB_WEIGHT_FP8)
        return !block.rows && !block.cols &&
               record->is_double_quantized <= (record->format == NB_WEIGHT_NF4);
    return !record->is_double_quantized && block.rows > 0 && block.cols > 0 &&
           (uint32_t)block.rows <= record->rows && (uint32_t)block.cols <= record->cols;
}

static bool has_usable_format(const nb_weight_record *record, const nb_slot *slot)
{
    if (record->format == NB_WEIGHT_MXFP4)
        return nb_slot_is_stack(slot) && slot->cols % NB_MXFP4_BLOCK_VALUES == 0;
    if (nb_is_quantized(record->format))
        return nb_slot_may_be_quantized(slot);
    return record->format == NB_WEIGHT_F32 || record->format == NB_WEIGHT_BF16 ||
           record->format == NB_WEIGHT_F16;
}

static bool check_record(const nb_weight_record *record, const nb_slot *slot, nb_error *err)
{
    if (!has_usable_format(record, slot))
        return nb_fail(err, "a shard holds %s in the unusable format %u" REMEDY, slot->name,
                       record->format);
    if (record->rows != slot->rows || record->cols != slot->cols)
        return nb_fail(err, "a shard holds %s as [%u, %u], but the config needs [%u, %u]" REMEDY,
                       slot->name, record->rows, record->cols, slot->rows, slot->cols);
    return has_usable_scales(record) ||
           nb_fail(err, "a shard gives %s scales that its format cannot have" REMEDY, slot->name);
}

size_t nb_layer_input_table_bytes(const nb_model_config *config, size_t shard_bytes)
{
    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    if (nb_shard_slots(slots, config, NB_EMBEDDING_STAGE) == 1)
        return 0;
    nb_weight_record records[2];
    nb_weight_offsets offsets[2];
    for (int i = 0; i < 2; i++)
        records[i] = (nb_weight_record){
            .format = NB_WEIGHT_BF16, .rows = slots[i].rows, .cols = slots[i].cols};
    if (nb_shard_lay_out(offsets, records, 2) < shard_bytes)
        records[0].format = records[1].format = NB_WEIGHT_F32;
    size_t end = nb_shard_lay_out(offsets, records, 2);
    return NB_MIN(end - offsets[1].values, shard_bytes);
}

nb_weight *nb_weight_of_slot(nb_model_weights *weights, const nb_model_config *config,
                             const nb_slot *slot)
{
    if (slot->stage == NB_EMBEDDING_STAGE)
        return slot->role == NB_ROLE_EMBEDDING ? &weights->embedding : &weights->layer_input_table;
    if (slot->stage == nb_head_stage(config))
        return slot->role == NB_ROLE_HEAD ? &weights->head : &weights->final_norm;
    nb_layer_weights *layer = &weights->layers[nb_stage_layer(slot->stage)];
    if (slot->role == NB_ROLE_NORM)
        return &layer->norms[slot->norm];
    if (slot->role == NB_ROLE_CONSTANT)
        return &layer->constants[slot->constant];
    return slot->role == NB_ROLE_BIAS ? &layer->biases[slot->module]
                                      : &layer->modules[slot->module];
}

static bool view_weight(nb_model_weights *weights, const nb_model_config *config,
                        const nb_slot *slot, const nb_weight_record *record,
                        const nb_weight_offsets *at, const nb_shard *shard, const void *placed,
                        nb_error *err)
{
    nb_weight on_host = nb_weight_record_view(record, at, shard->data, shard->data);
    *nb_weight_of_slot(weights, config, slot) =
        slot->role == NB_ROLE_LAYER_INPUT_TABLE
            ? on_host
            : nb_weight_record_view(record, at, shard->data, placed);
    float scale = on_host.scale_offset;
    if (slot->role == NB_ROLE_CONSTANT && slot->constant == NB_OUTPUT_SCALE) {
        nb_weight_decode(&scale, &on_host, 0, 1);
        weights->layers[nb_stage_layer(slot->stage)].output_scale = scale;
    }
    return isfinite(scale) ||
           nb_fail(err, "a shard gives %s a scale that is not finite" REMEDY, slot->name);
}

bool nb_shard_view(nb_model_weights *weights, const nb_model_config *config, int32_t index,
                   const nb_shard *shard, const void *placed, nb_error *err)
{
    nb_shard_header header;
    if (!read_header(&header, shard, index, err))
        return false;
    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    int count = nb_shard_slots(slots, config, index);
    bool shares_head = config->tied_embeddings && slots[count - 1].role == NB_ROLE_HEAD &&
                       header.weight_count == count - 1;
    count -= shares_head;
    if (header.weight_count != count)
        return nb_fail(err, "shard %d holds %d weights, but the config needs %d" REMEDY, index,
                       header.weight_count, count);

    nb_weight_record records[NB_MAX_SHARD_WEIGHTS];
    memcpy(records, shard->data + sizeof header, (size_t)count * sizeof *records);
    for (int i = 0; i < count; i++)
        if (!check_record(&records[i], &slots[i], err))
            return false;
    if (slots[count - 1].role == NB_ROLE_LAYER_INPUT_TABLE &&
        records[count - 1].format != records[0].format)
        return nb_fail(err, "shard %d holds its two embeddings in different formats" REMEDY, index);
    nb_weight_offsets offsets[NB_MAX_SHARD_WEIGHTS];
    size_t size_bytes = nb_shard_lay_out(offsets, records, count);
    if (shard->size_bytes != size_bytes)
        return nb_fail(err, "shard %d has %zu bytes, but its weights take %zu" REMEDY, index,
                       shard->size_bytes, size_bytes);

    if (index != NB_EMBEDDING_STAGE && index != nb_head_stage(config))
        weights->layers[nb_stage_layer(index)] = (nb_layer_weights){.output_scale = 1};
    for (int i = 0; i < count; i++)
        if (!view_weight(weights, config, &slots[i], &records[i], &offsets[i], shard, placed, err))
            return false;
    if (shares_head)
        weights->head = weights->embedding;
    return true;
}

void nb_shard_let_go(const nb_shard *shard, size_t offset, size_t size_bytes)
{
    /* Reading one byte of a file can bring back all of the huge page that it is in. */
    enum { HUGE_PAGE_BYTES = 2 << 20 };
    size_t into_page = offset % HUGE_PAGE_BYTES;
    if (shard->file)
        (void)madvise((void *)(shard->data + offset - into_page), into_page + size_bytes,
                      MADV_DONTNEED);
}
