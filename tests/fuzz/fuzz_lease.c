/* An input is a LeaseReply, as a worker receives it. What it accepts, kernels use as indices. */
#include <stdlib.h>

#include "base/memory.h"
#include "rpc/messages/lease.h"
#include "rpc/messages/message.h"
#include "support/fuzz.h"
#include "tensor/batch_rows.h"

enum { VOCAB_SIZE = 100 };

static const nb_micro_batch_limits limits = {90, 60, 3};

/* Every target is predicted by a row whose path spells the target's example up to there. */
static void check_paths(const nb_micro_batch *batch, const nb_batch_rows *rows)
{
    for (int32_t i = 0, start = 0, target = 0; i < batch->example_count;
         start += batch->example_lengths[i++]) {
        for (int32_t position = 1; position < batch->example_lengths[i]; position++) {
            if (!batch->is_target[start + position])
                continue;
            int32_t prediction = rows->predictions[target++], index = 0;
            int32_t row = rows->predicting_rows[prediction];
            while (index + 1 < rows->forest.limbs.rows &&
                   nb_limb_at(&rows->forest, index + 1).first_row <= row)
                index++;
            const nb_limb limb = nb_limb_at(&rows->forest, index);
            NB_ASSERT(rows->labels[prediction] == batch->tokens[start + position]);
            NB_ASSERT(nb_row_at(&rows->forest, limb, position - 1) == row);
            for (int32_t k = 0; k < position; k++) {
                int32_t earlier = nb_row_at(&rows->forest, limb, k);
                NB_ASSERT(rows->positions[earlier] == k);
                NB_ASSERT(rows->tokens[earlier] == batch->tokens[start + k]);
            }
        }
    }
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    Nibble__V1__LeaseReply *reply =
        nb_message_parse(&nibble__v1__lease_reply__descriptor, input.data, input.size);
    nb_grant grant;
    bool ok = reply && reply->micro_batch
                  ? nb_grant_from_message(&grant, reply, limits, VOCAB_SIZE, err)
                  : nb_fail(err, "the input grants nothing");
    nb_message_free(reply);
    if (!ok)
        return false;
    nb_batch_rows rows;
    bool has_rows = nb_batch_rows_make(&rows, &grant.micro_batch, limits, err);
    NB_ASSERT(has_rows && rows.forest.fork_count <= limits.fork_count);
    NB_ASSERT(NB_MAX(rows.row_count, rows.prediction_count) <= limits.token_count);
    check_paths(&grant.micro_batch, &rows);
    nb_batch_rows_free(&rows);
    nb_micro_batch_free(&grant.micro_batch);
    return true;
}

/* Four examples, whose tokens are equal but for the last few. So most changes of what they share
 * are still true, and reach the checks of the forks. */
static void seed(int32_t length, int32_t shared_counts[4], bool has_pairs)
{
    nb_grant grant = {.micro_batch = nb_micro_batch_new(4 * length, 4),
                      .target_count = 1,
                      .micro_batch_count = 1,
                      .dpo = {{NB_DPO_SIGMOID, 0.1, 0}, .pair_count = 2, .chosen_target_count = 1}};
    nb_micro_batch *batch = &grant.micro_batch;
    for (int32_t i = 0; i < batch->token_count; i++) {
        batch->tokens[i] = i % length < length - 3 ? 1 : i / length;
        batch->is_target[i] = i % length > length / 2;
        batch->example_lengths[i / length] = length;
    }
    batch->shared_counts = shared_counts;
    batch->reference_losses = has_pairs ? nb_alloc(4, sizeof(float)) : NULL;
    nb_grant_message message;
    nb_grant_message_make(&message, &grant);
    uint8_t *bytes = nb_alloc(protobuf_c_message_get_packed_size(&message.reply.base), 1);
    nb_fuzz_seed(bytes, protobuf_c_message_pack(&message.reply.base, bytes));
    free(bytes);
    batch->shared_counts = NULL;
    nb_micro_batch_free(batch);
}

void nb_fuzz_set_up(void)
{
    seed(5, NULL, false);
    seed(20, (int32_t[]){0, 16, 0, 17}, true);
    seed(40, (int32_t[]){0, 36, 17, 33}, false);
}
