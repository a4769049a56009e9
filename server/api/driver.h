/* Where the threads that serve a learner's calls take turns. Thread-safe. Those that take `call`
 * wait until the learner is ready and free, and give up once the call is over or the job has ended.
 */
#pragma once

#include "server/api/codec.h"
#include "server/api/learn_call.h"
#include "server/training/live_job.h"

typedef struct nb_driver nb_driver;

/* Borrows its arguments, which are as for nb_calls_open. */
nb_driver *nb_driver_new(const nb_live_job *live, const char *root, const char *own);
void nb_driver_free(nb_driver *driver); /* accepts NULL */

/* For the job's thread, once it is loaded: brings the learner to where it was, and lets calls in.
 */
bool nb_driver_start(nb_driver *driver, nb_error *err);
/* For the job's thread, after the end: waits for the call in progress. */
void nb_driver_await_rest(nb_driver *driver);
/* Since the last call ended: 0 during one, and very long before the first. */
int64_t nb_driver_idle_ms(nb_driver *driver);

/* Fills an empty answer. */
nb_rpc_code nb_driver_answer(nb_driver *driver, nb_call *call, const nb_learn_call *request,
                             nb_buffer *answer, nb_error *err);
nb_rpc_code nb_driver_count_calls(nb_driver *driver, nb_call *call, uint64_t *count, nb_error *err);
/* The codec lasts as long as the driver, and needs no turn. */
nb_rpc_code nb_driver_codec(nb_driver *driver, nb_call *call, const nb_codec **codec,
                            nb_error *err);
