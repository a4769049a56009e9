/* The settings that a client sends, as those of a job on this server's base. None of them can name
 * a path on the server. */
#pragma once

#include "server/job/base.h"
#include "server/job/uploads.h"
#include "server/jobs/queue_folder.h"
#include "server/storage/checkpoint_saver.h"

/* What a client may set besides the job's own settings. The server's are the defaults. */
typedef struct {
    nb_save_options saving;
    double audit_fraction;
} nb_upkeep;

typedef struct {
    nb_job_settings settings;
    nb_upkeep upkeep;
    const char *assumed_model; /* the name for which the base's folder is taken, or NULL */
    nb_list texts;             /* that the settings borrow */
} nb_job_request;

/* {NAME: [VALUE]}, which the caller releases. */
json_t *nb_settings_from_message(Nibble__V1__Setting *const *settings, size_t count, nb_error *err);

/* `inputs` is the folder of the record's files. Whatever the result, the caller frees the request.
 * It borrows the base. */
bool nb_job_request_parse(nb_job_request *request, const nb_job_record *record, const char *inputs,
                          const nb_base *base, nb_upkeep defaults, nb_error *err);
void nb_job_request_free(nb_job_request *request);
