/* Takes the files of a submitted job onto the server's disk, within its limits. */
#pragma once

#include "server/jobs/queue_folder.h"

enum { NB_MAX_UPLOADED_FILES = 4096 };

typedef struct nb_job_upload nb_job_upload;

/* Names the record's inputs, and adds to its files as they come. Borrows both. */
nb_job_upload *nb_job_upload_start(const nb_queue_folder *queue, nb_job_record *record,
                                   size_t limit_bytes);
/* What it has written is left for nb_queue_folder_tidy. */
void nb_job_upload_free(nb_job_upload *upload);

/* A file's name or some of its bytes. After the end, all is on disk. */
bool nb_job_upload_take(nb_job_upload *upload, const Nibble__V1__SubmitPart *part, nb_error *err);
