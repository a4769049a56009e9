/* The questions of data files. They are all read and checked first, and wait in a temporary file.
 */
#pragma once

#include <stdio.h>

#include "cli/generate/answerer.h"
#include "job/examples.h"
#include "text/data/row_question.h"

/* A zeroed struct has none. */
typedef struct {
    FILE *file;
    int64_t count;
    int64_t chat_count, plain_count; /* of those with an answer */
} nb_exam;

/* Fills in the ignored keys of `asking` itself. Whatever the result, the exam must be closed. */
bool nb_exam_read(nb_exam *exam, nb_list names, const nb_data_settings *settings, nb_asking asking,
                  nb_answerer *answerer, nb_error *err);
/* Gives the next question, with the number of its row from 0 as the id. The caller frees the reply
 * even on failure. */
bool nb_exam_next(nb_exam *exam, nb_reply *reply, nb_error *err);
void nb_exam_close(nb_exam *exam);
