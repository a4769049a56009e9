#include "server/transfer/contribution.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "rpc/messages/gradient_codec.h"
#include "rpc/messages/lease.h"
#include "tensor/fixed_point.h"

/* Enough for any sensible cutting of an adapter, and a bound on the bookkeeping. */
enum { MAX_CHUNKS = 1 << 18 };

typedef struct {
    uint64_t first_value;
    uint32_t value_count;
    uint8_t *packed;
    size_t packed_bytes;
} chunk;

struct nb_contribution {
    uint64_t value_count, staged_value_count, packed_bytes;
    nb_upload *upload;
    nb_hasher *hasher;
    chunk *chunks;
    size_t chunk_count;
    nb_buffer losses; /* fp32 */
    size_t max_loss_bytes;
    Nibble__V1__ContributionPart *last_part; /* the trailer, once it has been checked */
};

nb_contribution *nb_contribution_new(int64_t value_count, int64_t max_loss_count, nb_upload *upload)
{
    nb_contribution *contribution = nb_alloc(1, sizeof *contribution);
    contribution->value_count = (uint64_t)value_count;
    contribution->max_loss_bytes = (size_t)max_loss_count * sizeof(float);
    contribution->upload = upload;
    contribution->hasher = nb_hasher_new();
    return contribution;
}

void nb_contribution_free(nb_contribution *contribution)
{
    if (!contribution)
        return;
    for (size_t i = 0; i < contribution->chunk_count; i++)
        free(contribution->chunks[i].packed);
    free(contribution->chunks);
    nb_buffer_free(&contribution->losses);
    nb_hasher_free(contribution->hasher);
    nb_message_free(contribution->last_part);
    nb_upload_release(contribution->upload);
    free(contribution);
}

static nb_rpc_code stage_chunk(nb_contribution *c, Nibble__V1__GradientChunk *in, nb_error *err)
{
    if (in->value_count < 1 || in->value_count > NB_GRADIENT_CHUNK_VALUES ||
        in->value_count > c->value_count - c->staged_value_count || c->chunk_count == MAX_CHUNKS ||
        !nb_gradient_is_valid(in->packed.data, in->packed.len, in->value_count)) {
        nb_fail(err, "a gradient chunk is malformed, or one too many");
        return NB_RPC_INVALID_ARGUMENT;
    }
    nb_hasher_add(c->hasher, in->packed.data, in->packed.len);
    c->packed_bytes += in->packed.len;
    c->staged_value_count += in->value_count;
    c->chunks = nb_realloc(c->chunks, c->chunk_count + 1, sizeof *c->chunks);
    /* Only the bytes are kept, taken out of the message, which may carry any amount of ballast. */
    c->chunks[c->chunk_count++] =
        (chunk){in->first_value, in->value_count, in->packed.data, in->packed.len};
    in->packed = (ProtobufCBinaryData){0};
    return NB_RPC_OK;
}

static nb_rpc_code stage_losses(nb_contribution *c, ProtobufCBinaryData in, nb_error *err)
{
    if (in.len == 0 || in.len % sizeof(float) != 0 || in.len > NB_MAX_PART_LOSSES * sizeof(float) ||
        in.len > c->max_loss_bytes - c->losses.size) {
        nb_fail(err, "the targets' losses are malformed, or more than are wanted");
        return NB_RPC_INVALID_ARGUMENT;
    }
    nb_hasher_add(c->hasher, in.data, in.len);
    c->packed_bytes += in.len;
    nb_buffer_append(&c->losses, in.data, in.len);
    return NB_RPC_OK;
}

static int compare_chunks(const void *left, const void *right)
{
    uint64_t a = ((const chunk *)left)->first_value, b = ((const chunk *)right)->first_value;
    return (a > b) - (a < b);
}

static bool covers_each_value_once(nb_contribution *c)
{
    if (c->staged_value_count != c->value_count)
        return false;
    if (c->chunk_count > 0)
        qsort(c->chunks, c->chunk_count, sizeof *c->chunks, compare_chunks);
    uint64_t next_value = 0;
    for (size_t i = 0; i < c->chunk_count; i++) {
        if (c->chunks[i].first_value != next_value)
            return false;
        next_value += c->chunks[i].value_count;
    }
    return true;
}

static nb_rpc_code check_whole(nb_contribution *c, const Nibble__V1__ContributionTrailer *trailer,
                               nb_error *err)
{
    if (trailer->packed_bytes != c->packed_bytes ||
        !nb_field_is_hash(trailer->checksum, nb_hasher_result(c->hasher))) {
        nb_fail(err, "the contribution does not match its length and checksum");
        return NB_RPC_DATA_LOSS;
    }
    if (!covers_each_value_once(c)) {
        nb_fail(err, "the gradient chunks do not cover each of the adapter's values once");
        return NB_RPC_INVALID_ARGUMENT;
    }
    return NB_RPC_OK;
}

nb_rpc_code nb_contribution_stage(nb_contribution *contribution, Nibble__V1__ContributionPart *part,
                                  nb_error *err)
{
    NB_ASSERT(!contribution->last_part);
    nb_rpc_code code = NB_RPC_INVALID_ARGUMENT;
    if (part->part_case == NIBBLE__V1__CONTRIBUTION_PART__PART_CHUNK) {
        code = stage_chunk(contribution, part->chunk, err);
    } else if (part->part_case == NIBBLE__V1__CONTRIBUTION_PART__PART_LOSSES) {
        code = stage_losses(contribution, part->losses, err);
    } else if (part->part_case == NIBBLE__V1__CONTRIBUTION_PART__PART_TRAILER) {
        code = check_whole(contribution, part->trailer, err);
        contribution->last_part = code == NB_RPC_OK ? part : NULL;
    } else {
        nb_fail(err, "expected a gradient chunk or the trailer");
    }
    if (!contribution->last_part)
        nb_message_free(part);
    return code;
}

const Nibble__V1__ContributionTrailer *nb_contribution_trailer(const nb_contribution *contribution)
{
    return contribution->last_part ? contribution->last_part->trailer : NULL;
}

nb_hash nb_contribution_digest(const nb_contribution *contribution)
{
    nb_hasher *hasher = nb_hasher_new();
    nb_hasher_add(hasher, &contribution->last_part->trailer->loss_sum, sizeof(int64_t));
    for (size_t i = 0; i < contribution->chunk_count; i++)
        nb_hasher_add(hasher, contribution->chunks[i].packed, contribution->chunks[i].packed_bytes);
    if (contribution->losses.size > 0)
        nb_hasher_add(hasher, contribution->losses.data, contribution->losses.size);
    nb_hash digest = nb_hasher_result(hasher);
    nb_hasher_free(hasher);
    return digest;
}

typedef struct {
    const chunk *chunks;
    int64_t *sum;
    atomic_bool overflowed;
} addition;

static void add_chunk(void *context, int64_t index, int thread)
{
    (void)thread;
    addition *a = context;
    const chunk *c = &a->chunks[index];
    if (!nb_gradient_add(a->sum + c->first_value, c->packed, c->packed_bytes, c->value_count))
        atomic_store(&a->overflowed, true);
}

bool nb_contribution_add_to(const nb_contribution *contribution, int64_t *sum, int thread_count)
{
    NB_ASSERT(contribution->last_part);
    addition a = {.chunks = contribution->chunks, .sum = sum};
    nb_parallel_for(thread_count, (int64_t)contribution->chunk_count, add_chunk, &a);
    return !atomic_load(&a.overflowed);
}

/* -- The targets' losses -- */

static bool losses_fit(const nb_contribution *c, const nb_batch *batch)
{
    const Nibble__V1__ContributionTrailer *trailer = c->last_part->trailer;
    if (trailer->n_micro_batches > (size_t)batch->micro_batch_count)
        return false;
    const float *losses = (const float *)c->losses.data;
    size_t used_count = 0, loss_count = c->losses.size / sizeof(float);
    int64_t total = 0;
    bool has_all_terms = true;
    for (size_t i = 0; i < trailer->n_micro_batches; i++) {
        if (trailer->micro_batches[i] >= (uint32_t)batch->micro_batch_count)
            return false;
        const nb_micro_batch *micro_batch = &batch->micro_batches[trailer->micro_batches[i]];
        has_all_terms &= micro_batch->losses != NULL;
        if (micro_batch->draws) {
            used_count += nb_results_of(micro_batch).size_bytes / sizeof(float);
            continue;
        }
        int32_t count = micro_batch->losses ? nb_count_targets(micro_batch) : 0;
        if (count == 0)
            continue;
        int64_t sum;
        if ((size_t)count > loss_count - used_count ||
            !nb_sum_losses(&sum, losses + used_count, micro_batch->weights, count,
                           batch->target_count) ||
            !nb_add_exactly(&total, &sum, 1))
            return false;
        used_count += (size_t)count;
    }
    return used_count == loss_count && (!has_all_terms || total == trailer->loss_sum);
}

bool nb_contribution_check_losses(const nb_contribution *contribution, const nb_batch *batch,
                                  nb_error *err)
{
    return losses_fit(contribution, batch) ||
           nb_fail(err, "the losses are not one finite number for each target, or do not add up to "
                        "loss_sum");
}

void nb_contribution_deliver_losses(const nb_contribution *contribution, const nb_batch *batch)
{
    const uint32_t *indices = contribution->last_part->trailer->micro_batches;
    for (size_t i = 0, at = 0; at < contribution->losses.size; i++) {
        nb_results results = nb_results_of(&batch->micro_batches[indices[i]]);
        if (results.size_bytes > 0)
            memcpy(results.bytes, contribution->losses.data + at, results.size_bytes);
        at += results.size_bytes;
    }
}
