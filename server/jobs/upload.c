#include "server/jobs/upload.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/wording.h"
#include "server/job/uploads.h"

enum { MAX_FILE_NAME_BYTES = 200 };

struct nb_job_upload {
    nb_job_record *record;
    char *own_folder, *inputs;
    size_t limit_bytes, size_bytes;
    int file_count;
    nb_atomic_file *file; /* or NULL */
};

nb_job_upload *nb_job_upload_start(const nb_queue_folder *queue, nb_job_record *record,
                                   size_t limit_bytes)
{
    snprintf(record->inputs, sizeof record->inputs, "inputs-%016" PRIx64, nb_system_random());
    nb_job_upload *upload = nb_alloc(1, sizeof *upload);
    *upload = (nb_job_upload){.record = record,
                              .own_folder = nb_queue_folder_path(queue, record->name, NULL),
                              .inputs = nb_queue_folder_path(queue, record->name, record->inputs),
                              .limit_bytes = limit_bytes};
    return upload;
}

void nb_job_upload_free(nb_job_upload *upload)
{
    nb_atomic_file_free(upload->file);
    free(upload->inputs);
    free(upload->own_folder);
    free(upload);
}

static bool end_file(nb_job_upload *u, nb_error *err)
{
    bool ok = !u->file || nb_atomic_file_commit(u->file, err);
    nb_atomic_file_free(u->file);
    u->file = NULL;
    return ok;
}

static bool is_file_name(const char *name)
{
    char *printable = nb_printable_copy(name);
    bool is_valid = *name && strlen(name) <= MAX_FILE_NAME_BYTES && !strchr(name, '/') &&
                    strcmp(name, ".") != 0 && strcmp(name, "..") != 0 &&
                    strcmp(name, printable) == 0;
    free(printable);
    return is_valid;
}

static bool begin_file(nb_job_upload *u, const Nibble__V1__SubmittedFile *file, nb_error *err)
{
    const char *inner = nb_upload_folder_of(file->setting);
    if (!inner)
        return nb_fail(err, "--%.64s takes no files", file->setting);
    if (!is_file_name(file->name))
        return nb_fail(
            err,
            "a file's name must be up to %d bytes of printable UTF-8, without a folder; rename it",
            MAX_FILE_NAME_BYTES);
    if (++u->file_count > NB_MAX_UPLOADED_FILES)
        return nb_fail(err, "a job has at most %d files; join some of them", NB_MAX_UPLOADED_FILES);

    char *folder = nb_format("%s/%s", u->inputs, inner),
         *path = nb_format("%s/%s", folder, file->name);
    if (nb_path_exists(path))
        nb_fail(err, "two files are named %s; rename one", file->name);
    else if (nb_make_directories(folder, err))
        u->file = nb_atomic_file_open(path, 0600, err);
    free(path);
    free(folder);
    if (!json_object_get(u->record->files, file->setting))
        json_object_set_new(u->record->files, file->setting, json_array());
    json_array_append_new(json_object_get(u->record->files, file->setting),
                          file->end_row ? json_sprintf("%s[%" PRId64 ":%" PRId64 "]", file->name,
                                                       file->first_row, file->end_row)
                                        : json_string(file->name));
    return u->file != NULL;
}

static bool take_bytes(nb_job_upload *u, ProtobufCBinaryData bytes, nb_error *err)
{
    u->size_bytes += bytes.len;
    if (u->size_bytes > u->limit_bytes)
        return nb_fail(
            err, "the job's files have over %s; compress them, or raise the server's --max-upload",
            nb_bytes_text((double)u->limit_bytes).text);
    return nb_atomic_file_write(u->file, bytes.data, bytes.len, err);
}

bool nb_job_upload_take(nb_job_upload *upload, const Nibble__V1__SubmitPart *part, nb_error *err)
{
    if (part->part_case == NIBBLE__V1__SUBMIT_PART__PART_FILE)
        return end_file(upload, err) && begin_file(upload, part->file, err);
    if (part->part_case == NIBBLE__V1__SUBMIT_PART__PART_DATA && upload->file)
        return take_bytes(upload, part->data, err);
    if (part->part_case != NIBBLE__V1__SUBMIT_PART__PART_END)
        return nb_fail(err, "a job is a header, each file's name and bytes, and then its end");
    if (!json_object_get(upload->record->files, "data"))
        return nb_fail(err, "the job has no --data; give it some");
    return end_file(upload, err) && nb_sync_folder(upload->inputs, err) &&
           nb_sync_folder(upload->own_folder, err);
}
