/* An input is what a server that takes jobs keeps of one: its record, its last status, and a call
 * of its journal. No mutation would get past that call's checksum, so it is supplied. */
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "rpc/messages/job_summary.h"
#include "rpc/messages/message.h"
#include "server/api/call_journal.h"
#include "server/jobs/job_request.h"
#include "support/fuzz.h"

#define JOB NB_QUEUE_FOLDER "/j/"
#define INPUTS "/inputs"

static nb_queue_folder *queue;
static nb_base *base;
static char *calls_folder;

static void assert_is_upload(const char *path)
{
    NB_ASSERT(!path ||
              (strncmp(path, INPUTS "/", strlen(INPUTS "/")) == 0 && !strstr(path, "/../")));
}

static bool read_record(nb_error *err)
{
    nb_job_record record;
    if (!nb_queue_folder_read(queue, &record, "j", err))
        return false;
    nb_job_request request;
    bool ok = nb_job_request_parse(&request, &record, INPUTS, base, (nb_upkeep){0}, err);
    const nb_job_settings *settings = &request.settings;
    const nb_list lists[] = {settings->data, settings->eval.data, settings->skip_lines};
    for (size_t l = 0; l < NB_COUNT(lists); l++)
        for (size_t i = 0; i < lists[l].count; i++)
            assert_is_upload(lists[l].items[i]);
    assert_is_upload(settings->init_adapter);
    assert_is_upload(settings->rows.chat.template_file);
    NB_ASSERT(!ok || settings->model == base->model);
    nb_job_request_free(&request);
    nb_job_record_free(&record);
    return ok;
}

static bool read_status(nb_error *err)
{
    Nibble__V1__Status *status = nb_queue_folder_read_status(queue, "j");
    if (!status)
        return nb_fail(err, "the status is damaged");
    nb_status_drop_workers(status);
    nb_message_free(nb_job_summary_of(status));
    nb_message_free(nb_message_copy(&status->base));
    nb_message_free(status);
    return true;
}

static bool read_call(nb_fuzz_bytes frames, nb_error *err)
{
    nb_buffer file = {0};
    nb_hash hash = nb_hash_of(frames.data, frames.size);
    nb_buffer_append(&file, frames.data, frames.size);
    nb_buffer_append(&file, &hash, sizeof hash);
    nb_fuzz_write(JOB "calls/000000000001", (nb_fuzz_bytes){(uint8_t *)file.data, file.size});
    nb_buffer_free(&file);
    nb_learn_call call = {0};
    bool ok = nb_call_journal_read(&call, calls_folder, 1, err);
    const char *state = ok ? nb_learn_call_state(&call) : NULL;
    NB_ASSERT(!state || strlen(state) < frames.size);
    nb_learn_call_free(&call);
    return ok;
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    nb_fuzz_write(JOB "job.json", nb_fuzz_take_part(&input));
    nb_fuzz_write(JOB "status.pb", nb_fuzz_take_part(&input));
    bool has_record = read_record(err), has_status = read_status(err);
    return read_call(input, err) && has_record && has_status;
}

static void seed(const char *fields)
{
    nb_buffer input = {0};
    nb_fuzz_append_text(&input, "{'version': 1, 'user': 'ann', 'number': 1, 'submitted': 0.5, "
                                "'values': 8, 'inputs': 'inputs-0', ");
    nb_fuzz_append_text(&input, fields);
    nb_buffer_append_text(&input, "}" NB_FUZZ_SEPARATOR);

    Nibble__V1__Status status = NIBBLE__V1__STATUS__INIT;
    status.name = status.error = "j";
    status.eval = &(Nibble__V1__LossPoint)NIBBLE__V1__LOSS_POINT__INIT;
    nibble__v1__status__pack(
        &status, nb_buffer_extend(&input, nibble__v1__status__get_packed_size(&status)));
    nb_buffer_append_text(&input, NB_FUZZ_SEPARATOR);

    Nibble__V1__LoadState load = NIBBLE__V1__LOAD_STATE__INIT;
    load.state = "j/s";
    Nibble__V1__LearnHeader header = NIBBLE__V1__LEARN_HEADER__INIT;
    header.call_case = NIBBLE__V1__LEARN_HEADER__CALL_LOAD_STATE;
    header.load_state = &load;
    Nibble__V1__LearnPart part = NIBBLE__V1__LEARN_PART__INIT;
    part.part_case = NIBBLE__V1__LEARN_PART__PART_HEADER;
    part.header = &header;
    nb_frame_append(&input, &part.base);
    part.part_case = NIBBLE__V1__LEARN_PART__PART_DATUM;
    part.datum = &(Nibble__V1__Datum)NIBBLE__V1__DATUM__INIT;
    nb_frame_append(&input, &part.base);
    nb_fuzz_seed(input.data, input.size);
    nb_buffer_free(&input);
}

void nb_fuzz_set_up(void)
{
    nb_fuzz_write_text("config.json", "{'model_type': 'llama', 'vocab_size': 8, 'hidden_size': 8, "
                                      "'intermediate_size': 8, 'num_hidden_layers': 1, "
                                      "'num_attention_heads': 1}");
    nb_error err;
    base = nb_base_open(&(nb_job_settings){.model = nb_fuzz_folder()}, NULL, &err);
    queue = nb_queue_folder_open(nb_fuzz_folder(), &err);
    NB_ASSERT(base && queue);
    calls_folder = nb_queue_folder_path(queue, "j", "calls");
    nb_make_directories(calls_folder, &err);
    seed("'state': 'queued', 'learner': 'f', 'files': {}, 'settings': {'lora-r': ['2'], "
         "'target-modules': ['q_proj', 'v_proj'], 'template-vars': ['a=1'], 'audit': ['0.5']}");
    seed("'state': 'failed', 'learner': '0', 'settings': {'skip-lines': ['a:1'], 'save-steps': "
         "['1'], 'extend': ['true']}, 'files': {'data': ['a', 'b'], 'eval-data': ['c'], "
         "'chat-template': ['t'], 'init-adapter': ['adapter_config.json']}");
}
