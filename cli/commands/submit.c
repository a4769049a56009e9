#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "cli/commands/commands.h"
#include "cli/commands/connection.h"
#include "cli/commands/job_files.h"
#include "rpc/messages/states.h"

/* -- The settings -- */

static bool travels_as_text(const nb_option *option)
{
    return option->setting
               ? nb_choice_find("data|eval-data|chat-template|init-adapter", option->name) < 0
               : nb_choice_find("save-steps|save-seconds|audit", option->name) >= 0;
}

static bool send_header(nb_call *call, const nb_options *options, const nb_job_files *files)
{
    Nibble__V1__Setting settings[NB_MAX_OPTIONS], *list[NB_MAX_OPTIONS];
    Nibble__V1__SubmitHeader header = NIBBLE__V1__SUBMIT_HEADER__INIT;
    header.name = (char *)options->name;
    header.settings = list;
    /* The server compares a model's folder with its own, and works in another folder than we do. */
    char *folder = options->job.model ? realpath(options->job.model, NULL) : NULL;
    for (size_t i = 0; i < nb_option_count; i++) {
        const nb_option *option = &nb_option_table[i];
        if (!options->stated[i] || !travels_as_text(option))
            continue;
        const nb_list *field = (const void *)((const char *)options + option->offset);
        nb_list values = {(const char **)&options->stated[i], 1};
        if (folder && strcmp(option->name, "model") == 0)
            values.items = (const char **)&folder;
        if (nb_value_is_list(option->type))
            values = field == &options->job.skip_lines ? files->skip_lines : *field;
        Nibble__V1__Setting *setting = list[header.n_settings++] = &settings[i];
        nibble__v1__setting__init(setting);
        setting->name = (char *)option->name;
        setting->n_values = values.count;
        setting->values = (char **)values.items;
    }
    Nibble__V1__SubmitPart part = NIBBLE__V1__SUBMIT_PART__INIT;
    part.part_case = NIBBLE__V1__SUBMIT_PART__PART_HEADER;
    part.header = &header;
    bool is_open = nb_call_send(call, &part.base);
    free(folder);
    return is_open;
}

/* -- The files. A call that the server has ended takes no more, and its status says why. -- */

static bool send_file(nb_call *call, const nb_job_file *file, bool *is_open, nb_error *err)
{
    FILE *in = fopen(file->path, "rbe");
    if (!in)
        return nb_fail_errno(err, "cannot read %s", file->path);
    Nibble__V1__SubmittedFile name = NIBBLE__V1__SUBMITTED_FILE__INIT;
    name.setting = (char *)file->setting;
    name.name = file->name;
    name.first_row = file->slice.first;
    name.end_row = file->slice.end;
    Nibble__V1__SubmitPart part = NIBBLE__V1__SUBMIT_PART__INIT;
    part.part_case = NIBBLE__V1__SUBMIT_PART__PART_FILE;
    part.file = &name;
    *is_open = nb_call_send(call, &part.base);

    uint8_t *chunk = nb_alloc(NB_CHUNK_BYTES, 1);
    part.part_case = NIBBLE__V1__SUBMIT_PART__PART_DATA;
    double sent_bytes = 0;
    for (size_t size_bytes = NB_CHUNK_BYTES; *is_open && size_bytes == NB_CHUNK_BYTES;) {
        size_bytes = fread(chunk, 1, NB_CHUNK_BYTES, in);
        part.data = (ProtobufCBinaryData){size_bytes, chunk};
        *is_open = size_bytes == 0 || nb_call_send(call, &part.base);
        sent_bytes += (double)size_bytes;
        if (sent_bytes < (double)file->size_bytes)
            nb_progress("uploading", sent_bytes / (double)file->size_bytes, "%s", file->name);
    }
    bool ok = !ferror(in) || nb_fail_errno(err, "cannot read %s", file->path);
    nb_progress_clear();
    free(chunk);
    fclose(in);
    return ok;
}

static bool upload(nb_call *call, const nb_options *options, const nb_job_files *files,
                   nb_error *err)
{
    bool is_open = send_header(call, options, files);
    for (size_t i = 0; is_open && i < files->count; i++)
        if (!send_file(call, &files->items[i], &is_open, err))
            return false;
    Nibble__V1__SubmitPart end = NIBBLE__V1__SUBMIT_PART__INIT;
    end.part_case = NIBBLE__V1__SUBMIT_PART__PART_END;
    end.end = &(Nibble__V1__Empty)NIBBLE__V1__EMPTY__INIT;
    nb_call_send(call, &end.base);
    return true;
}

static bool submit(const nb_connection *connection, const nb_options *options,
                   const nb_job_files *files, nb_error *err)
{
    nb_job_state state = nb_job_state_of(connection->status->state);
    if (connection->status->takes_jobs && (state == NB_JOB_LOADING || state == NB_JOB_QUANTIZING))
        nb_log("waiting for the server to load its base");
    nb_call *call = nb_client_start(connection->client, NB_METHOD("Submit"), NULL, NB_NO_TIMEOUT);
    if (!upload(call, options, files, err)) {
        nb_call_discard(call);
        return false;
    }
    for (Nibble__V1__Event *event;
         (event = nb_call_receive(call, &nibble__v1__event__descriptor));) {
        nb_log("%s", event->text);
        nb_message_free(event);
    }
    nb_rpc_code code = nb_call_finish(call, err);
    if (code == NB_RPC_UNAVAILABLE)
        nb_fail(err, "%s; nibble jobs will tell whether the job has arrived", err->message);
    return code == NB_RPC_OK || nb_connection_fail(connection, err);
}

bool nb_run_submit(const nb_options *options, nb_error *err)
{
    nb_job_files files = {0};
    nb_connection connection = {0};
    bool ok = (nb_check_name(options->name, "a job", err) || nb_fail_at(err, "--name")) &&
              nb_connection_open(&connection, options, err) &&
              nb_job_files_find(&files, &options->job, err) &&
              submit(&connection, options, &files, err);
    if (ok)
        printf("submitted %s; follow it with: nibble status --watch --job %s\n", options->name,
               options->name);
    nb_connection_close(&connection);
    nb_job_files_free(&files);
    return ok;
}
