#include <math.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "base/random.h"
#include "rpc/messages/gradient_codec.h"
#include "rpc/messages/lease.h"
#include "rpc/messages/message.h"
#include "support/suite.h"

/* Zigzag codes 2, 3, 6 and 0 in three bits each, lowest bit first: 010 110 011 000. */
START_TEST(a_block_is_packed_as_the_proto_file_says)
{
    const int64_t values[] = {1, -2, 3, 0};
    uint8_t packed[64];
    ck_assert_uint_eq(nb_gradient_pack(packed, values, 4), 3);
    ck_assert_mem_eq(packed, "\x03\x9a\x01", 3);
}
END_TEST

START_TEST(values_of_every_width_come_back_exactly)
{
    static const size_t counts[] = {1, 127, 128, 129, 1000};
    nb_random random = nb_random_start(0, NB_RANDOM_SYNTHETIC, 0);
    for (int width = 1; width <= 64; width++) {
        for (size_t c = 0; c < NB_COUNT(counts); c++) {
            size_t count = counts[c];
            int64_t values[1000] = {0}, sum[1000] = {0};
            for (size_t i = 0; i < count; i++)
                values[i] = (i ? (int64_t)nb_random_next(&random) : INT64_MIN) >> (64 - width);
            uint8_t *packed = nb_alloc(nb_gradient_packed_limit(count), 1);
            size_t size = nb_gradient_pack(packed, values, count);
            ck_assert(nb_gradient_is_valid(packed, size, count));
            ck_assert(!nb_gradient_is_valid(packed, size - 1, count));
            ck_assert(nb_gradient_add(sum, packed, size, count));
            ck_assert_mem_eq(sum, values, count * sizeof *sum);
            free(packed);
        }
    }
}
END_TEST

START_TEST(a_sum_that_would_wrap_is_reported)
{
    int64_t value = (_i ? -1 : 1) * (int64_t)(1e8 * 0x1p36), sum = 0;
    uint8_t packed[16];
    size_t size = nb_gradient_pack(packed, &value, 1);
    ck_assert(nb_gradient_add(&sum, packed, size, 1));
    ck_assert(!nb_gradient_add(&sum, packed, size, 1));
}
END_TEST

START_TEST(a_micro_batch_that_could_index_out_of_bounds_is_refused)
{
    int32_t tokens[] = {1, 2, 3, 4, 5}, lengths[] = {3, 2}, shared[] = {0, 0};
    uint8_t is_target[] = {0, 1, 1, 0, 1};
    int64_t ids[] = {7, 8};
    float weights[] = {1, -2, 0.5F}, losses[3];
    nb_micro_batch_limits limits = {.token_count = 5, .example_length = 3};
    nb_grant grant = {.micro_batch = {5, 2, tokens, is_target, lengths, ids, weights, losses,
                                      .shared_counts = shared},
                      .target_count = 3,
                      .micro_batch_count = 1};
    nb_grant_message message;
    nb_grant_message_make(&message, &grant);
    nb_error err;
    nb_grant copy;
    ASSERT_OK(nb_grant_from_message(&copy, &message.reply, limits, 6, &err), err);
    ck_assert(copy.micro_batch.tokens[4] == 5 && copy.micro_batch.example_ids[1] == 8);
    ck_assert(copy.micro_batch.weights[2] == 0.5F && copy.micro_batch.losses);
    nb_micro_batch_free(&copy.micro_batch);

    tokens[0] = _i == 0 ? 6 : _i == 1 ? -1 : 1;
    lengths[1] = _i == 2 ? 3 : _i == 3 ? 1 : 2;
    is_target[3] = _i == 4;
    limits.token_count = _i == 5 ? 2 : 3;
    limits.example_length -= _i == 6;
    message.micro_batch.is_target.len -= _i == 7;
    message.micro_batch.n_example_ids -= _i == 8;
    message.micro_batch.n_weights -= _i == 9;
    message.micro_batch.n_shared_counts -= _i == 10;
    shared[1] = _i == 11;
    ASSERT_REFUSED(nb_grant_from_message(&copy, &message.reply, limits, 6, &err), err,
                   "micro-batch");
}
END_TEST

START_TEST(pairs_that_could_not_be_weighed_are_refused)
{
    int32_t tokens[] = {1, 2, 3, 1, 5}, lengths[] = {3, 2};
    uint8_t is_target[] = {0, 1, 1, 0, 1};
    int64_t ids[] = {6, 7};
    float references[] = {4, 2.5F}, weights[] = {1, 1, 1};
    nb_micro_batch_limits limits = {.token_count = 5, .example_length = 3};
    nb_grant grant = {
        .micro_batch = {5, 2, tokens, is_target, lengths, ids, .reference_losses = references},
        .target_count = 3,
        .micro_batch_count = 1,
        .dpo = {{NB_DPO_IPO, 0.25, 0.5}, .pair_count = 1, .chosen_target_count = 2}};
    nb_grant_message message;
    nb_grant_message_make(&message, &grant);
    nb_error err;
    nb_grant copy;
    ASSERT_OK(nb_grant_from_message(&copy, &message.reply, limits, 6, &err), err);
    ck_assert(copy.micro_batch.reference_losses[1] == 2.5F && copy.dpo.settings.beta == 0.25);
    nb_micro_batch_free(&copy.micro_batch);

    references[0] = _i == 0 ? INFINITY : 4;
    is_target[4] = _i != 1;
    message.micro_batch.n_reference_losses -= _i == 2;
    message.micro_batch.weights = weights;
    message.micro_batch.n_weights = _i == 3 ? 3 : 0;
    message.step.dpo = _i == 4 ? NULL : &message.dpo;
    message.dpo.beta = _i == 5 ? 0 : 0.25;
    message.dpo.pair_count = _i != 6;
    message.dpo.loss += _i == 7 ? 2 : 0;
    ASSERT_REFUSED(nb_grant_from_message(&copy, &message.reply, limits, 6, &err), err,
                   _i < 4 ? "not unweighted pairs" : "malformed lease");
}
END_TEST

START_TEST(the_largest_lease_fits_a_message_and_can_be_parsed)
{
    nb_micro_batch batch =
        nb_micro_batch_new(NB_MAX_MICRO_BATCH_TOKENS, NB_MAX_MICRO_BATCH_TOKENS / 2);
    for (int32_t i = 0; i < batch.token_count; i++) {
        batch.tokens[i] = _i ? INT32_MAX : 0;
        batch.is_target[i] = (uint8_t)(i % 2);
        batch.example_ids[i / 2] = _i ? INT64_C(1) << 40 : 0;
    }
    batch.weights = _i ? nb_alloc((size_t)batch.example_count, sizeof(float)) : NULL;
    batch.shared_counts = nb_alloc((size_t)batch.example_count, sizeof(int32_t));
    nb_grant grant = {.micro_batch = batch};
    nb_grant_message lease;
    nb_grant_message_make(&lease, &grant);
    Nibble__V1__LeaseReply message = lease.reply;
    size_t size = protobuf_c_message_get_packed_size(&message.base);
    ck_assert_uint_lt(size, (4 << 20) - 1024);
    uint8_t *bytes = nb_alloc(size, 1);
    protobuf_c_message_pack(&message.base, bytes);
    void *parsed = nb_message_parse(message.base.descriptor, bytes, size);
    ck_assert_ptr_nonnull(parsed);
    nb_message_free(parsed);
    free(bytes);
    nb_micro_batch_free(&batch);
}
END_TEST

START_TEST(a_few_unknown_fields_pass_but_a_flood_of_them_does_not)
{
    nb_buffer bytes = {0};
    for (int i = 0; i < (_i ? 500000 : 100); i++)
        nb_buffer_append(&bytes, "\x78\x01", 2);
    void *parsed =
        nb_message_parse(&nibble__v1__empty__descriptor, (uint8_t *)bytes.data, bytes.size);
    ck_assert((parsed == NULL) == _i);
    nb_message_free(parsed);
    nb_buffer_free(&bytes);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, a_block_is_packed_as_the_proto_file_says);
    tcase_add_test(tests, values_of_every_width_come_back_exactly);
    tcase_add_loop_test(tests, a_sum_that_would_wrap_is_reported, 0, 2);
    tcase_add_loop_test(tests, a_micro_batch_that_could_index_out_of_bounds_is_refused, 0, 12);
    tcase_add_loop_test(tests, pairs_that_could_not_be_weighed_are_refused, 0, 8);
    tcase_add_loop_test(tests, the_largest_lease_fits_a_message_and_can_be_parsed, 0, 2);
    tcase_add_loop_test(tests, a_few_unknown_fields_pass_but_a_flood_of_them_does_not, 0, 2);
}
