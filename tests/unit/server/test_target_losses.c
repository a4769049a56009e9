/* Weights go out and targets' losses come in, through the real handlers and exchange. The four
 * functions of a call take the place of gRPC at link time. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "server/service/handlers.h"
#include "support/suite.h"
#include "tensor/fixed_point.h"

struct nb_call {
    const Nibble__V1__ContributionPart *parts; /* yet to be received */
    size_t part_count;
    void *reply;
};

bool nb_call_send(nb_call *call, const ProtobufCMessage *message)
{
    call->reply = nb_message_copy(message);
    return true;
}

void *nb_call_receive(nb_call *call, const ProtobufCMessageDescriptor *type)
{
    ck_assert(type == &nibble__v1__contribution_part__descriptor && call->part_count > 0);
    call->part_count--;
    return nb_message_copy(&call->parts++->base);
}

bool nb_call_is_over(nb_call *call)
{
    return call != NULL;
}

void nb_call_cancel(nb_call *call)
{
    (void)call;
}

static const nb_hash adapter_hash = {{1}};
static nb_service service;
static nb_exchange *exchange;
static nb_micro_batch micro_batches[2];
static const nb_batch batch = {2, micro_batches, .token_count = 6, .target_count = 4};
static uint64_t worker_id;
static Nibble__V1__LeaseReply *lease;
static nb_error err;

/* One worker holds both micro-batches, each of two targets. The first has the weights 2 and -1. */
static void set_up(void)
{
    static const nb_task tasks[] = {{.token_count = 3}, {.token_count = 3}};
    for (size_t i = 0; i < NB_COUNT(micro_batches); i++) {
        micro_batches[i] = nb_micro_batch_new(3, 1);
        micro_batches[i].is_target[1] = micro_batches[i].is_target[2] = 1;
        micro_batches[i].losses = nb_alloc(2, sizeof(float));
    }
    micro_batches[0].weights = nb_alloc(2, sizeof(float));
    micro_batches[0].weights[0] = 2;
    micro_batches[0].weights[1] = -1;

    service.fleet = nb_fleet_new(NULL, false);
    service.traffic = nb_traffic_new();
    exchange = nb_exchange_new(service.fleet, NULL, 0, (nb_device_history){0});
    Nibble__V1__Job *job = nb_message_alloc(&nibble__v1__job__descriptor);
    job->id = 7;
    nb_exchange_open(exchange, (nb_job_offer){.description = job, .value_count = 1});
    nb_identity who = {.name = "w", .device_kind = "cpu", .device_count = 2};
    ck_assert_int_eq(nb_fleet_join(service.fleet, &who, &worker_id, &err), NB_RPC_OK);
    nb_open_step step = {.number = 1,
                         .batch = &batch,
                         .tasks = tasks,
                         .fp32.hash = adapter_hash,
                         .work = NB_WORK_LOSS};
    nb_exchange_start_step(exchange, &step);

    nb_call call = {0};
    Nibble__V1__LeaseRequest request = NIBBLE__V1__LEASE_REQUEST__INIT;
    request.worker_id = worker_id;
    ck_assert_int_eq(nb_handle_lease(&service, &call, &request, &err), NB_RPC_OK);
    lease = call.reply;
    nb_grant second;
    ck_assert(nb_fleet_extend_lease(service.fleet, worker_id, lease->lease_id, &second));
    ck_assert_uint_eq(second.index, 1);
    nb_micro_batch_free(&second.micro_batch);
}

static void tear_down(void)
{
    nb_message_free(lease);
    nb_fleet_leave(service.fleet, worker_id, true);
    nb_exchange_free(exchange);
    nb_fleet_free(service.fleet);
    nb_traffic_free(service.traffic);
    for (size_t i = 0; i < NB_COUNT(micro_batches); i++)
        nb_micro_batch_free(&micro_batches[i]);
}

typedef struct {
    uint32_t indices[2];
    float losses[5];
    size_t loss_bytes;
    double loss_sum;
} claim;

/* The losses go in two parts, cut within a micro-batch. */
static nb_rpc_code contribute(claim c)
{
    Nibble__V1__ContributionHeader header = NIBBLE__V1__CONTRIBUTION_HEADER__INIT;
    header.job_id = lease->step->job_id;
    header.worker_id = worker_id;
    header.lease_id = lease->lease_id;
    header.step = 1;
    header.adapter_hash = nb_hash_field(&adapter_hash);
    header.work = lease->step->work;
    nb_hash checksum = nb_hash_of(c.losses, c.loss_bytes);
    Nibble__V1__ContributionTrailer trailer = NIBBLE__V1__CONTRIBUTION_TRAILER__INIT;
    trailer.n_micro_batches = NB_COUNT(c.indices);
    trailer.micro_batches = c.indices;
    trailer.loss_sum = llrint(c.loss_sum * NB_LOSS_SCALE);
    trailer.packed_bytes = c.loss_bytes;
    trailer.checksum = nb_hash_field(&checksum);

    Nibble__V1__ContributionPart parts[4];
    for (size_t i = 0; i < NB_COUNT(parts); i++)
        nibble__v1__contribution_part__init(&parts[i]);
    parts[0].part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_HEADER;
    parts[0].header = &header;
    parts[1].part_case = parts[2].part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_LOSSES;
    parts[1].losses = (ProtobufCBinaryData){sizeof(float), (uint8_t *)c.losses};
    parts[2].losses = (ProtobufCBinaryData){c.loss_bytes - sizeof(float), (uint8_t *)&c.losses[1]};
    parts[3].part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_TRAILER;
    parts[3].trailer = &trailer;
    nb_call call = {.parts = &parts[1], .part_count = 3};
    nb_rpc_code code = nb_handle_contribute(&service, &call, &parts[0], &err);
    nb_message_free(call.reply);
    return code;
}

START_TEST(lease_carries_the_weights_and_asks_for_the_losses)
{
    const Nibble__V1__MicroBatch *sent = lease->micro_batch;
    ck_assert_int_eq(lease->step->work, NIBBLE__V1__WORK_KIND__WORK_KIND_LOSS);
    ck_assert_uint_eq(sent->n_weights, 2);
    ck_assert(sent->weights[0] == 2 && sent->weights[1] == -1 && sent->wants_losses);
}
END_TEST

START_TEST(losses_reach_their_micro_batches_in_the_trailers_order)
{
    ck_assert_int_eq(contribute((claim){{1, 0}, {1, 2, 3, 4}, 16, 1 + 2 + 2 * 3 - 4}), NB_RPC_OK);
    ck_assert(micro_batches[1].losses[0] == 1 && micro_batches[1].losses[1] == 2);
    ck_assert(micro_batches[0].losses[0] == 3 && micro_batches[0].losses[1] == 4);
}
END_TEST

static const claim false_claims[] = {
    {{0, 1}, {1, 2, 3, 4}, 12, 3},             /* too few */
    {{0, 1}, {1, 2, 3, 4, 0}, 20, 7},          /* too many */
    {{0, 1}, {1, 2, 3, 4}, 15, 7},             /* part of a float */
    {{0, 1}, {1, 2, 3, 4}, 16, 10},            /* summed without the weights */
    {{0, 1}, {1, 2, NAN, 4}, 16, 0},           /* not finite */
    {{0, 1}, {1e11F, 2 * 1e11F, 3, 4}, 16, 7}, /* too large, though they cancel */
    {{0, 2}, {1, 2, 3, 4}, 16, 7},             /* of no micro-batch */
};

START_TEST(losses_that_cannot_be_true_are_refused)
{
    ck_assert_int_eq(contribute(false_claims[_i]), NB_RPC_INVALID_ARGUMENT);
    ck_assert_ptr_nonnull(strstr(err.message, "losses"));
    ck_assert_float_eq(micro_batches[0].losses[0], 0);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, lease_carries_the_weights_and_asks_for_the_losses);
    tcase_add_test(tests, losses_reach_their_micro_batches_in_the_trailers_order);
    tcase_add_loop_test(tests, losses_that_cannot_be_true_are_refused, 0, NB_COUNT(false_claims));
}
