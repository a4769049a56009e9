/* An input is a run of clients' calls to a server that takes jobs, each a byte for its method and
 * its caller, and then its messages. The server is real down to its files and threads, and is then
 * started again on what it wrote. Its one worker hands in zeros. */
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"
#include "rpc/messages/gradient_codec.h"
#include "rpc/messages/job_description.h"
#include "rpc/messages/message.h"
#include "server/coordinator/scheduler.h"
#include "server/service/service.h"
#include "support/calls.h"
#include "support/stopped_clock.h"
#include "support/tokenizers.h"

enum { SUBMIT, OPEN, LEARN, ENCODE, DECODE, STATUS, FETCH, PAUSE, RESUME, SAVE, STOP, KIND_COUNT };
enum { AS_USER = 0x80 };
static const char *const paths[KIND_COUNT] = {
    NB_METHOD("Submit"), NB_METHOD("OpenLearner"), NB_METHOD("Learn"), NB_METHOD("Encode"),
    NB_METHOD("Decode"), NB_METHOD("GetStatus"),   NB_METHOD("Fetch"), NB_METHOD("Pause"),
    NB_METHOD("Resume"), NB_METHOD("Save"),        NB_METHOD("Stop"),
};

static nb_service service;
static char *root;
static pthread_t worker_thread;

/* -- Time stands still, a wait lasts a moment, and nothing waits for the disk -- */

enum { MOMENT_NS = 1000000, SECOND_NS = 1000000000 };

void nb_sleep_ms(int64_t duration_ms)
{
    (void)duration_ms;
    nanosleep(&(struct timespec){.tv_nsec = MOMENT_NS}, NULL);
}

bool nb_wait_ms(pthread_cond_t *condition, pthread_mutex_t *held, int64_t duration_ms)
{
    (void)duration_ms;
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += (until.tv_nsec + MOMENT_NS) / SECOND_NS;
    until.tv_nsec = (until.tv_nsec + MOMENT_NS) % SECOND_NS;
    return pthread_cond_clockwait(condition, held, CLOCK_MONOTONIC, &until) == 0;
}

int fsync(int descriptor) // NOLINT(readability-inconsistent-declaration-parameter-name)
{
    (void)descriptor;
    return 0;
}

static const nb_method *find_method(const char *path)
{
    const nb_method *method = nb_service_listener_options(&service).methods;
    while (strcmp(method->path, path) != 0)
        method++;
    return method;
}

/* -- The worker -- */

static void append_zeros(nb_buffer *out, nb_buffer *sent, int64_t value_count, size_t result_bytes)
{
    enum { PIECE = 4096 };
    static int64_t zeros[PIECE];
    uint8_t packed[PIECE];
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    Nibble__V1__GradientChunk chunk = NIBBLE__V1__GRADIENT_CHUNK__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_CHUNK;
    part.chunk = &chunk;
    for (int64_t at = 0; at < value_count; at += PIECE) {
        chunk.first_value = (uint64_t)at;
        chunk.value_count = (uint32_t)NB_MIN(value_count - at, PIECE);
        chunk.packed =
            (ProtobufCBinaryData){nb_gradient_pack(packed, zeros, chunk.value_count), packed};
        nb_fuzz_append_message(out, &part);
        nb_buffer_append(sent, packed, chunk.packed.len);
    }
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_LOSSES;
    for (size_t at = 0; at < result_bytes; at += sizeof zeros) {
        part.losses =
            (ProtobufCBinaryData){NB_MIN(result_bytes - at, sizeof zeros), (uint8_t *)zeros};
        nb_fuzz_append_message(out, &part);
        nb_buffer_append(sent, zeros, part.losses.len);
    }
}

static void hand_in(uint64_t worker_id, nb_grant *grant, int64_t value_count)
{
    Nibble__V1__ContributionHeader header = NIBBLE__V1__CONTRIBUTION_HEADER__INIT;
    header.job_id = grant->job;
    header.worker_id = worker_id;
    header.lease_id = grant->lease;
    header.step = (uint64_t)grant->step;
    header.work = (Nibble__V1__WorkKind)grant->work;
    header.adapter_hash = nb_hash_field(&grant->adapter.hash);
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_HEADER;
    part.header = &header;
    nb_buffer parts = {0}, sent = {0};
    nb_fuzz_append_message(&parts, &part);
    append_zeros(&parts, &sent, grant->work == NB_WORK_GRADIENT ? value_count : 0,
                 nb_results_of(&grant->micro_batch).size_bytes);

    nb_hash checksum = nb_hash_of(sent.data, sent.size);
    Nibble__V1__ContributionTrailer trailer = NIBBLE__V1__CONTRIBUTION_TRAILER__INIT;
    trailer.n_micro_batches = 1;
    trailer.micro_batches = &grant->index;
    trailer.packed_bytes = sent.size;
    trailer.checksum = nb_hash_field(&checksum);
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_TRAILER;
    part.trailer = &trailer;
    nb_fuzz_append_message(&parts, &part);
    nb_call call = {.input = &(nb_fuzz_bytes){(uint8_t *)parts.data, parts.size}};
    nb_rpc_code code =
        nb_fuzz_call(find_method(NB_METHOD("Contribute")), &service, &call, &(nb_error){0});
    NB_ASSERT(code == NB_RPC_OK);
    nb_buffer_free(&sent);
    nb_buffer_free(&parts);
}

/* A worker leaves the fleet at a lease that it finds malformed, so no client may bring one about.
 */
static void check_and_hand_in(uint64_t worker_id, const nb_grant *granted,
                              const Nibble__V1__Job *description)
{
    nb_error err;
    nb_job_description job;
    nb_grant_message message;
    nb_grant_message_make(&message, granted);
    nb_grant grant;
    const nb_model_config *config = &service.base->config;
    bool is_sound = nb_job_from_message(&job, description, config, &err) &&
                    nb_grant_from_message(&grant, &message.reply, job.limits,
                                          nb_lora_vocab_size(&job.adapter->lora, config), &err);
    NB_ASSERT(is_sound);
    hand_in(worker_id, &grant, job.adapter->value_count);
    nb_micro_batch_free(&grant.micro_batch);
    nb_adapter_free(job.adapter);
}

static void *work(void *unused)
{
    Nibble__V1__LeaseRequest request = NIBBLE__V1__LEASE_REQUEST__INIT;
    nb_fleet_join(service.fleet, &(nb_identity){1, "w", "cpu", 1, false}, &request.worker_id,
                  &(nb_error){0});
    for (nb_grant grant; nb_fleet_lease(service.fleet, &(nb_call){0}, &request, &grant);) {
        Nibble__V1__Job *description = nb_fleet_describe_job(service.fleet, grant.job);
        if (description)
            check_and_hand_in(request.worker_id, &grant, description);
        nb_message_free(description);
        nb_micro_batch_free(&grant.micro_batch);
    }
    nb_fleet_leave(service.fleet, request.worker_id, true);
    return unused;
}

/* -- The server -- */

static bool give_up(void *context, int64_t duration_ms)
{
    (void)context, (void)duration_ms;
    return false;
}

static void start_server(void)
{
    nb_error err;
    service.fleet = nb_fleet_new(service.base->shelf, true);
    service.hosting = (nb_hosting){.queue = nb_queue_folder_open(root, &err),
                                   .base = service.base,
                                   .fleet = service.fleet,
                                   .host.rest = give_up,
                                   .thread_count = 1};
    NB_ASSERT(service.hosting.queue);
    service.jobs = nb_job_list_open(&service.hosting, NB_MAX_RUNNING_JOBS, &err);
    bool is_started = service.jobs && nb_job_list_start(service.jobs, &err) &&
                      nb_thread_start(&worker_thread, work, NULL);
    NB_ASSERT(is_started);
}

static void stop_server(void)
{
    nb_job_list_free(service.jobs);
    nb_fleet_stop(service.fleet);
    pthread_join(worker_thread, NULL);
    nb_fleet_free(service.fleet);
    nb_queue_folder_free(service.hosting.queue);
}

static nb_rpc_code make_call(nb_fuzz_bytes *input, nb_error *err)
{
    int kind = (*input->data & ~AS_USER) % KIND_COUNT;
    nb_call call = {.input = input, .caller.role = NB_ROLE_ADMIN};
    if (*input->data & AS_USER)
        call.caller = (nb_caller){NB_ROLE_USER, "ann"};
    *input = (nb_fuzz_bytes){input->data + 1, input->size - 1};
    nb_fuzz_bytes again = *input;
    nb_rpc_code code = nb_fuzz_call(find_method(paths[kind]), &service, &call, err);
    call.input = &again;
    if (kind == PAUSE) /* or a call to that learner would wait for ever */
        nb_fuzz_call(find_method(paths[RESUME]), &service, &call, &(nb_error){0});
    return code;
}

/* An input is accepted if all of its calls are. */
bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    start_server();
    bool ok = true;
    for (nb_error refusal; input.size > 0;)
        if (make_call(&input, &refusal) != NB_RPC_OK && ok)
            ok = nb_fail(err, "%s", refusal.message);
    stop_server();
    start_server();
    nb_message_free(nb_service_status(&service));
    stop_server();
    nb_remove_tree(root, &(nb_error){0});
    return ok;
}

/* -- Seeds -- */

static void append_call(nb_buffer *out, int kind, const void *request)
{
    nb_buffer_append(out, &(uint8_t){(uint8_t)kind}, 1);
    nb_fuzz_append_message(out, request);
}

static void seed(nb_buffer *input)
{
    nb_fuzz_seed(input->data, input->size);
    nb_buffer_free(input);
}

static Nibble__V1__Setting *setting(Nibble__V1__Setting *room, char *name, char **value)
{
    nibble__v1__setting__init(room);
    room->name = name;
    room->n_values = 1;
    room->values = value;
    return room;
}

static void seed_job(char *option, char *value, const char *rows, int command)
{
    Nibble__V1__Setting room[2];
    Nibble__V1__SubmitHeader header = NIBBLE__V1__SUBMIT_HEADER__INIT;
    header.name = "j";
    header.n_settings = NB_COUNT(room);
    header.settings = (Nibble__V1__Setting *[]){setting(&room[0], "max-steps", (char *[]){"999"}),
                                                setting(&room[1], option, &value)};
    Nibble__V1__SubmitPart part = NIBBLE__V1__SUBMIT_PART__INIT;
    part.part_case = NIBBLE__V1__SUBMIT_PART__PART_HEADER;
    part.header = &header;
    nb_buffer input = {0}, text = {0};
    append_call(&input, SUBMIT | AS_USER, &part);

    Nibble__V1__SubmittedFile file = NIBBLE__V1__SUBMITTED_FILE__INIT;
    file.setting = "data";
    file.name = "rows";
    part.part_case = NIBBLE__V1__SUBMIT_PART__PART_FILE;
    part.file = &file;
    nb_fuzz_append_message(&input, &part);
    nb_fuzz_append_text(&text, rows);
    part.part_case = NIBBLE__V1__SUBMIT_PART__PART_DATA;
    part.data = (ProtobufCBinaryData){text.size, (uint8_t *)text.data};
    nb_fuzz_append_message(&input, &part);
    part.part_case = NIBBLE__V1__SUBMIT_PART__PART_END;
    part.end = &(Nibble__V1__Empty)NIBBLE__V1__EMPTY__INIT;
    nb_fuzz_append_message(&input, &part);

    Nibble__V1__ControlRequest control = NIBBLE__V1__CONTROL_REQUEST__INIT;
    control.job = "j";
    append_call(&input, command, &control);
    append_call(&input, RESUME | AS_USER, &control);
    nb_buffer_free(&text);
    seed(&input);
}

static nb_buffer open_learner(void)
{
    Nibble__V1__Setting room;
    Nibble__V1__OpenLearnerRequest request = NIBBLE__V1__OPEN_LEARNER_REQUEST__INIT;
    request.name = "l";
    request.nonce = 1;
    request.n_settings = 1;
    request.settings = (Nibble__V1__Setting *[]){setting(&room, "lora-r", (char *[]){"1"})};
    nb_buffer input = {0};
    append_call(&input, OPEN, &request);
    return input;
}

/* `datum` may be NULL. */
static void append_learn(nb_buffer *out, Nibble__V1__LearnHeader *header, Nibble__V1__Datum *datum)
{
    Nibble__V1__LearnPart part = NIBBLE__V1__LEARN_PART__INIT;
    part.part_case = NIBBLE__V1__LEARN_PART__PART_HEADER;
    part.header = header;
    append_call(out, LEARN, &part);
    part.part_case = NIBBLE__V1__LEARN_PART__PART_DATUM;
    part.datum = datum;
    if (datum)
        nb_fuzz_append_message(out, &part);
    part.part_case = NIBBLE__V1__LEARN_PART__PART_END;
    part.end = &(Nibble__V1__Empty)NIBBLE__V1__EMPTY__INIT;
    nb_fuzz_append_message(out, &part);
}

#define CALL(name) NIBBLE__V1__LEARN_HEADER__CALL_##name

static void seed_training(bool has_policy)
{
    Nibble__V1__Datum datum = NIBBLE__V1__DATUM__INIT;
    datum.n_tokens = datum.n_target_tokens = datum.n_weights = 2;
    datum.tokens = datum.target_tokens = (int32_t[]){3, 4};
    datum.weights = datum.logprobs = (float[]){-1, 0};
    datum.n_logprobs = has_policy ? 2 : 0;
    Nibble__V1__PolicyLoss policy = NIBBLE__V1__POLICY_LOSS__INIT;
    policy.kind = NIBBLE__V1__POLICY_LOSS_KIND__POLICY_LOSS_KIND_PPO;
    policy.clip_high = 2;
    Nibble__V1__Loss loss = NIBBLE__V1__LOSS__INIT;
    loss.policy = has_policy ? &policy : NULL;
    Nibble__V1__AdamParams adam = NIBBLE__V1__ADAM_PARAMS__INIT;
    adam.learning_rate = adam.beta1 = adam.beta2 = adam.epsilon = 0.5;
    Nibble__V1__LoadState load = NIBBLE__V1__LOAD_STATE__INIT;
    load.state = "l/s";
    const Nibble__V1__LearnHeader calls[] = {
        {.call_case = CALL(FORWARD_BACKWARD), .forward_backward = &loss},
        {.call_case = CALL(OPTIM_STEP), .optim_step = &adam},
        {.call_case = CALL(SAVE_STATE), .save_state = "s"},
        {.call_case = CALL(LOAD_STATE), .load_state = &load},
        {.call_case = CALL(FINISH), .finish = &(Nibble__V1__Empty)NIBBLE__V1__EMPTY__INIT},
    };
    nb_buffer input = open_learner();
    for (size_t i = 0; i < (has_policy ? 1 : NB_COUNT(calls)); i++) {
        Nibble__V1__LearnHeader header = calls[i];
        header.base.descriptor = &nibble__v1__learn_header__descriptor;
        header.job = "l";
        header.number = i + 1;
        append_learn(&input, &header, i == 0 ? &datum : NULL);
    }
    Nibble__V1__FetchRequest fetch = NIBBLE__V1__FETCH_REQUEST__INIT;
    fetch.job = "l";
    append_call(&input, FETCH, &fetch);
    seed(&input);
}

static void seed_sampling(void)
{
    nb_buffer input = open_learner();
    Nibble__V1__LearnHeader header = NIBBLE__V1__LEARN_HEADER__INIT;
    header.job = "l";
    header.number = 1;
    header.call_case = CALL(FREEZE);
    header.freeze = &(Nibble__V1__Empty)NIBBLE__V1__EMPTY__INIT;
    append_learn(&input, &header, NULL);

    Nibble__V1__Weights weights = NIBBLE__V1__WEIGHTS__INIT;
    weights.frozen = 1;
    Nibble__V1__Sampling sampling = NIBBLE__V1__SAMPLING__INIT;
    sampling.max_new_tokens = sampling.top_k = 2;
    sampling.temperature = sampling.top_p = 1;
    Nibble__V1__Sample sample = NIBBLE__V1__SAMPLE__INIT;
    sample.weights = &weights;
    sample.sampling = &sampling;
    sample.samples_per_prompt = 2;
    Nibble__V1__Datum datum = NIBBLE__V1__DATUM__INIT;
    datum.n_tokens = 2;
    datum.tokens = (int32_t[]){3, 4};
    header.call_case = CALL(SAMPLE);
    header.sample = &sample;
    append_learn(&input, &header, &datum);

    Nibble__V1__Forward forward = NIBBLE__V1__FORWARD__INIT;
    forward.weights = &weights;
    datum.n_target_tokens = datum.n_weights = 2;
    datum.target_tokens = datum.tokens;
    datum.weights = (float[]){1, 1};
    header.call_case = CALL(FORWARD);
    header.forward = &forward;
    append_learn(&input, &header, &datum);
    seed(&input);
}

static void seed_text(void)
{
    nb_buffer input = open_learner();
    Nibble__V1__EncodeRequest encode = NIBBLE__V1__ENCODE_REQUEST__INIT;
    encode.job = "l";
    static char *const inputs[] = {"ab a", "{\"question\": \"a\", \"answer\": \"b\"}",
                                   "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}]}"};
    for (unsigned i = 0; i < NB_COUNT(inputs); i++) {
        encode.input_case = NIBBLE__V1__ENCODE_REQUEST__INPUT_TEXT + i;
        encode.text = inputs[i]; /* the kinds are one union of texts */
        append_call(&input, ENCODE, &encode);
    }
    Nibble__V1__Encoding sequence = NIBBLE__V1__ENCODING__INIT;
    sequence.n_tokens = 3;
    sequence.tokens = (int32_t[]){3, 11, 2};
    Nibble__V1__DecodeRequest decode = NIBBLE__V1__DECODE_REQUEST__INIT;
    decode.job = "l";
    decode.n_sequences = 1;
    decode.sequences = (Nibble__V1__Encoding *[]){&sequence};
    append_call(&input, DECODE, &decode);
    seed(&input);
}

/* Only its digest is made from the file. */
static void write_weights(int vocab_size, int width)
{
    static const char *const names[] = {"embed_tokens",
                                        "norm",
                                        "layers.0.input_layernorm",
                                        "layers.0.post_attention_layernorm",
                                        "layers.0.self_attn.q_proj",
                                        "layers.0.self_attn.k_proj",
                                        "layers.0.self_attn.v_proj",
                                        "layers.0.self_attn.o_proj",
                                        "layers.0.mlp.gate_proj",
                                        "layers.0.mlp.up_proj",
                                        "layers.0.mlp.down_proj"};
    json_t *header = json_object();
    int end = 0;
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        int rows = i == 0 ? vocab_size : width, start = end;
        bool is_norm = strstr(names[i], "norm") != NULL;
        end += (int)sizeof(float) * width * (is_norm ? 1 : rows);
        char *name = nb_format("model.%s.weight", names[i]);
        json_t *shape = is_norm ? json_pack("[i]", width) : json_pack("[ii]", rows, width);
        json_object_set_new(
            header, name,
            json_pack("{ss so s[ii]}", "dtype", "F32", "shape", shape, "data_offsets", start, end));
        free(name);
    }
    char *text = json_dumps(header, 0);
    uint8_t *zeros = nb_alloc((size_t)end, 1);
    nb_fuzz_write_safetensors("model.safetensors", (nb_fuzz_bytes){(uint8_t *)text, strlen(text)},
                              (nb_fuzz_bytes){zeros, (size_t)end});
    free(zeros);
    free(text);
    json_decref(header);
}

static void write_model(void)
{
    nb_fuzz_write_text("config.json",
                       "{'model_type': 'llama', 'vocab_size': 272, 'hidden_size': 8, "
                       "'intermediate_size': 8, 'num_hidden_layers': 1, 'eos_token_id': 1, "
                       "'num_attention_heads': 1, 'tie_word_embeddings': true}");
    write_weights(272, 8);
    nb_fuzz_write_text("chat_template.jinja",
                       "{% for m in messages %}{{ m.content }}<s>{% endfor %}");
    nb_tokenizer_free(nb_fuzz_load_tokenizer(0));
}

void nb_fuzz_set_up(void)
{
    write_model();
    nb_error err;
    root = nb_format("%s/jobs", nb_fuzz_folder());
    service.traffic = nb_traffic_new();
    service.activity = nb_activity_new(NULL);
    service.max_upload_bytes = 1000;
    nb_base *base = service.base =
        nb_base_open(&(nb_job_settings){.model = nb_fuzz_folder()}, NULL, &err);
    NB_ASSERT(base);
    base->packed = nb_packed_model_random(&base->config, NB_QUANT_NF4, 1, &err);

    seed_job("skip-lines", "rows:2", "{'input_ids': [1, 2]}\n{'input_ids': [3, 4]}\n", STOP);
    seed_job("eval-fraction", "0.5", "{'text': 'ab'}\n{'text': 'b a'}\n", PAUSE);
    seed_job("dpo-beta", "1", "{'prompt': 'a', 'chosen': ' b', 'rejected': ' ab'}\n", SAVE);
    seed_job("add-tokens", "<t>", "{'text': 'a<t>'}\n", STATUS);
    seed_training(false);
    seed_training(true);
    seed_sampling();
    seed_text();
}
