/* An input is a run of calls to a server in mid-step. A call is a byte for its method and then its
 * messages. The real handlers, fleet and scheduler run; the functions below take the place of the
 * clock and the saver at link time. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/messages/gradient_codec.h"
#include "rpc/messages/job_description.h"
#include "server/service/service.h"
#include "support/calls.h"
#include "support/stopped_clock.h"

/* Member ids are random, so an input writes these in their place. */
static const uint64_t stand_ins[] = {0x4141414141414141, 0x4242424242424242};
static const nb_hash adapter_hash = {{1}};
enum { JOB_ID = 7, MICRO_BATCH_COUNT = 3 };

static nb_live_job live;
static nb_base *base;
static nb_service service = {.only = &live};
static nb_batch batch;
static uint64_t worker_ids[NB_COUNT(stand_ins)];

static void put_in_worker_ids(uint8_t *message, size_t size_bytes)
{
    for (size_t i = 0; i < NB_COUNT(stand_ins); i++) {
        void *place = memmem(message, size_bytes, &stand_ins[i], sizeof(uint64_t));
        if (place)
            memcpy(place, &worker_ids[i], sizeof(uint64_t));
    }
}

void nb_sleep_ms(int64_t duration_ms)
{
    (void)duration_ms;
}

bool nb_wait_ms(pthread_cond_t *condition, pthread_mutex_t *held, int64_t duration_ms)
{
    (void)condition, (void)held, (void)duration_ms;
    return false;
}

nb_checkpoint_saver *nb_checkpoint_saver_start(nb_job *job, nb_output_folder *output,
                                               nb_exchange *exchange, const json_t *fingerprint,
                                               const nb_found_checkpoint *resumed,
                                               const nb_save_options *options)
{
    (void)job, (void)output, (void)exchange, (void)fingerprint, (void)resumed, (void)options;
    return NULL;
}

void nb_checkpoint_saver_free(nb_checkpoint_saver *saver)
{
    (void)saver;
}

void nb_checkpoint_saver_step_done(nb_checkpoint_saver *saver, int32_t step)
{
    (void)saver, (void)step;
}

bool nb_checkpoint_saver_save(nb_checkpoint_saver *saver, char **path, nb_error *err)
{
    (void)saver, (void)err;
    *path = NULL;
    return true;
}

int32_t nb_checkpoint_saver_saved_step(nb_checkpoint_saver *saver)
{
    (void)saver;
    return 0;
}

uint64_t nb_checkpoint_saver_saved_call_count(nb_checkpoint_saver *saver)
{
    (void)saver;
    return 0;
}

static void open_step(void)
{
    static const nb_task tasks[MICRO_BATCH_COUNT] = {{2, false}, {2, false}, {2, true}};
    nb_error err;
    const nb_adapter *adapter = live.job->adapter;
    service.fleet = nb_fleet_new(base->shelf, false);
    service.traffic = nb_traffic_new();
    live.exchange = nb_exchange_new(service.fleet, NULL, 0, (nb_device_history){0});
    for (size_t i = 0; i < NB_COUNT(stand_ins); i++)
        nb_fleet_join(service.fleet, &(nb_identity){i, "w", "cpu", 1, false}, &worker_ids[i], &err);
    const nb_job_description job = {JOB_ID, live.job->adapter, 0, live.job->limits};
    nb_exchange_open(live.exchange,
                     (nb_job_offer){.description = nb_job_message(&job, &base->config),
                                    .value_count = adapter->value_count,
                                    .is_audited = true});
    nb_open_step step = {
        .number = 1,
        .batch = &batch,
        .tasks = tasks,
        .dataset = live.job->dataset,
        .fp32 = {adapter->values, (size_t)adapter->value_count * sizeof(float), adapter_hash},
    };
    nb_exchange_start_step(live.exchange, &step);
}

/* As the trainer would. Returns the micro-batches of the sum, as bits. */
static unsigned add_counted_sum(void)
{
    nb_error err;
    nb_contribution *contribution;
    if (!nb_exchange_take_contribution(live.exchange, &contribution, &err))
        return 0;
    int64_t *sum = nb_alloc((size_t)live.job->adapter->value_count, sizeof *sum);
    bool fits = nb_contribution_add_to(contribution, sum, 1);
    NB_ASSERT(fits && isfinite(batch.micro_batches[0].losses[0]));
    const Nibble__V1__ContributionTrailer *trailer = nb_contribution_trailer(contribution);
    unsigned bits = 0;
    for (size_t i = 0; i < trailer->n_micro_batches; i++) {
        NB_ASSERT(trailer->micro_batches[i] < MICRO_BATCH_COUNT);
        NB_ASSERT(!(bits >> trailer->micro_batches[i] & 1));
        bits |= 1U << trailer->micro_batches[i];
    }
    free(sum);
    nb_contribution_free(contribution);
    return bits;
}

/* An input is accepted if some sum of it counts. */
bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    open_step();
    nb_listener_options options = nb_service_listener_options(&service);
    unsigned counted = 0;
    while (input.size > 0) {
        const nb_method *method = &options.methods[*input.data % options.method_count];
        input = (nb_fuzz_bytes){input.data + 1, input.size - 1};
        /* A handler that would wait finds its client gone. */
        nb_call call = {.input = &input,
                        .caller.role = NB_ROLE_ADMIN,
                        .is_over = true,
                        .patch = put_in_worker_ids};
        nb_fuzz_call(method, &service, &call, err);
        unsigned bits = call.counted ? add_counted_sum() : 0;
        NB_ASSERT(!(bits & counted));
        counted |= bits;
    }
    for (size_t i = 0; i < NB_COUNT(stand_ins); i++)
        nb_fleet_leave(service.fleet, worker_ids[i], false);
    nb_exchange_free(live.exchange);
    nb_fleet_free(service.fleet);
    nb_traffic_free(service.traffic);
    return counted || nb_fail(err, "nothing was counted");
}

/* -- Seeds -- */

static void append_call(nb_buffer *out, const char *path, const void *request)
{
    nb_listener_options options = nb_service_listener_options(&service);
    uint8_t index = 0;
    while (strcmp(options.methods[index].path, path) != 0)
        index++;
    nb_buffer_append(out, &index, 1);
    nb_fuzz_append_message(out, request);
}

static void append_lease_and_sum(nb_buffer *out, uint64_t worker_id, uint64_t lease_id,
                                 uint32_t micro_batch)
{
    Nibble__V1__LeaseRequest lease = NIBBLE__V1__LEASE_REQUEST__INIT;
    lease.worker_id = worker_id;
    append_call(out, NB_METHOD("Lease"), &lease);

    Nibble__V1__ContributionHeader header = NIBBLE__V1__CONTRIBUTION_HEADER__INIT;
    header.job_id = JOB_ID;
    header.worker_id = worker_id;
    header.lease_id = lease_id;
    header.step = 1;
    header.adapter_hash = nb_hash_field(&adapter_hash);
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_HEADER;
    part.header = &header;
    append_call(out, NB_METHOD("Contribute"), &part);

    int64_t values[128] = {1, -2, 3};
    uint8_t packed[1 + sizeof values];
    Nibble__V1__GradientChunk chunk = NIBBLE__V1__GRADIENT_CHUNK__INIT;
    chunk.value_count = (uint32_t)live.job->adapter->value_count;
    NB_ASSERT(chunk.value_count <= NB_COUNT(values));
    chunk.packed =
        (ProtobufCBinaryData){nb_gradient_pack(packed, values, chunk.value_count), packed};
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_CHUNK;
    part.chunk = &chunk;
    nb_fuzz_append_message(out, &part);

    nb_buffer sent = {0};
    nb_buffer_append(&sent, packed, chunk.packed.len);
    if (batch.micro_batches[micro_batch].losses) {
        float loss = 0;
        part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_LOSSES;
        part.losses = (ProtobufCBinaryData){sizeof loss, (uint8_t *)&loss};
        nb_fuzz_append_message(out, &part);
        nb_buffer_append(&sent, &loss, sizeof loss);
    }

    nb_hash checksum = nb_hash_of(sent.data, sent.size);
    Nibble__V1__ContributionTrailer trailer = NIBBLE__V1__CONTRIBUTION_TRAILER__INIT;
    trailer.n_micro_batches = 1;
    trailer.micro_batches = &micro_batch;
    trailer.packed_bytes = sent.size;
    trailer.checksum = nb_hash_field(&checksum);
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_TRAILER;
    part.trailer = &trailer;
    nb_fuzz_append_message(out, &part);
    nb_buffer_free(&sent);
}

/* A sum that counts, a second lease, and then this call. */
static void seed(const char *path, const void *request)
{
    nb_buffer input = {0};
    append_lease_and_sum(&input, stand_ins[0], 1, 0);
    Nibble__V1__LeaseRequest lease = NIBBLE__V1__LEASE_REQUEST__INIT;
    lease.worker_id = stand_ins[1];
    append_call(&input, NB_METHOD("Lease"), &lease);
    append_call(&input, path, request);
    append_lease_and_sum(&input, stand_ins[0], 3, 2);
    nb_fuzz_seed(input.data, input.size);
    nb_buffer_free(&input);
}

static void open_job(void)
{
    nb_fuzz_write_text("config.json", "{'model_type': 'llama', 'vocab_size': 8, 'hidden_size': 8, "
                                      "'intermediate_size': 8, 'num_hidden_layers': 1, "
                                      "'num_attention_heads': 1}");
    nb_fuzz_write_text("data.jsonl",
                       "{'input_ids': [1, 2]}\n{'input_ids': [3, 4]}\n{'input_ids': [5, 6]}\n");
    static const char *data, *target = "q_proj"; /* the job borrows them */
    data = nb_format("%s/data.jsonl", nb_fuzz_folder());
    nb_job_settings settings = {
        .model = nb_fuzz_folder(),
        .data = {&data, 1},
        .rows = {.max_length = 2},
        .batches = {.batch_size = MICRO_BATCH_COUNT, .micro_batch_tokens = 2},
        .max_steps = 1,
        .lora_rank = 1,
        .lora_alpha = 1,
        .target_modules = {&target, 1},
    };
    nb_error err;
    nb_job *job = live.job = nb_job_open(&settings, NULL, NULL, 1, &err);
    live.output = nb_output_folder_open(nb_fuzz_folder(), &err);
    NB_ASSERT(job && live.output);
    bool loaded = nb_job_load_data(job, 1, &err);
    NB_ASSERT(loaded);
    base = service.base = nb_base_open(&settings, NULL, &err);
    job->base = base->packed = nb_packed_model_random(&job->config, NB_QUANT_NF4, 1, &err);
    for (int32_t i = 0; i < base->packed->shard_count; i++)
        nb_shelf_add(base->shelf, &base->packed->shards[i]);
    job->is_loaded = true;
    live.options = (nb_live_job_options){.name = "job", .activity = nb_activity_new(NULL)};
    batch = nb_batcher_step(job->batcher, 1);
    /* Each has one target. */
    batch.micro_batches[0].weights = nb_alloc(1, sizeof(float));
    batch.micro_batches[0].weights[0] = -2;
    batch.micro_batches[0].losses = nb_alloc(1, sizeof(float));
}

void nb_fuzz_set_up(void)
{
    open_job();
    Nibble__V1__JoinRequest join = NIBBLE__V1__JOIN_REQUEST__INIT;
    join.protocol_version = NB_PROTOCOL_VERSION;
    join.name = join.device_kind = "gpu";
    seed(NB_METHOD("Join"), &join);

    Nibble__V1__ShardRequest shard = NIBBLE__V1__SHARD_REQUEST__INIT;
    shard.hash = nb_hash_field(&live.job->base->shards[1].hash);
    seed(NB_METHOD("GetShard"), &shard);
    shard.hash = nb_hash_field(&adapter_hash);
    seed(NB_METHOD("GetAdapter"), &shard); /* the two requests have one layout */

    /* Its first fields are also those of the other calls that name a worker and a lease. */
    Nibble__V1__FailureReport report = NIBBLE__V1__FAILURE_REPORT__INIT;
    report.worker_id = stand_ins[1];
    report.lease_id = 2;
    report.micro_batch = 1;
    report.reason = "w";
    static const char *const paths[] = {NB_METHOD("ReportFailure"), NB_METHOD("ReportProgress"),
                                        NB_METHOD("ExtendLease"), NB_METHOD("Leave"),
                                        NB_METHOD("GetJob")};
    for (size_t i = 0; i < NB_COUNT(paths); i++)
        seed(paths[i], &report);

    Nibble__V1__ControlRequest control = NIBBLE__V1__CONTROL_REQUEST__INIT;
    static const char *const controls[] = {NB_METHOD("GetStatus"), NB_METHOD("Fetch"),
                                           NB_METHOD("Pause"), NB_METHOD("Stop")};
    for (size_t i = 0; i < NB_COUNT(controls); i++)
        seed(controls[i], &control);

    Nibble__V1__GiveUpRequest give_up = NIBBLE__V1__GIVE_UP_REQUEST__INIT;
    give_up.worker_id = stand_ins[1];
    give_up.reason = "w";
    give_up.at_planning = true;
    seed(NB_METHOD("GiveUp"), &give_up);

    Nibble__V1__DrainRequest drain = NIBBLE__V1__DRAIN_REQUEST__INIT;
    drain.name = "w";
    seed(NB_METHOD("Drain"), &drain);
}
