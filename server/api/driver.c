#include "server/api/driver.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/transport/listener.h"
#include "server/api/calls.h"

enum { CHECK_MS = 100 };

/* Whoever has the turn samples for all who wait with like terms, so that many workers have work. */
typedef struct sampler {
    struct sampler *next;
    nb_sample_batch samples;
    const Nibble__V1__Weights *weights;
    enum { WAITING, TAKEN, DONE } state;
    nb_rpc_code code;
    nb_error error;
} sampler;

struct nb_driver {
    const nb_live_job *live;
    const char *root, *own;
    nb_codec *codec;
    nb_calls *calls;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool has_codec, is_ready, is_busy;
    int64_t used_ms;   /* or 0 */
    sampler *samplers; /* that are waiting */
};

nb_driver *nb_driver_new(const nb_live_job *live, const char *root, const char *own)
{
    nb_driver *driver = nb_alloc(1, sizeof *driver);
    *driver = (nb_driver){.live = live,
                          .root = root,
                          .own = own,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER};
    return driver;
}

void nb_driver_free(nb_driver *driver)
{
    if (!driver)
        return;
    nb_calls_free(driver->calls);
    nb_codec_free(driver->codec);
    free(driver);
}

static void raise_flag(nb_driver *d, bool *flag)
{
    pthread_mutex_lock(&d->lock);
    *flag = true;
    pthread_cond_broadcast(&d->changed);
    pthread_mutex_unlock(&d->lock);
}

bool nb_driver_start(nb_driver *driver, nb_error *err)
{
    driver->codec = nb_codec_open(driver->live->job, err);
    if (!driver->codec)
        return false;
    raise_flag(driver, &driver->has_codec);
    driver->calls = nb_calls_open(driver->live, driver->root, driver->own, err);
    if (!driver->calls || !nb_calls_replay(driver->calls, err))
        return false;
    raise_flag(driver, &driver->is_ready);
    return true;
}

void nb_driver_await_rest(nb_driver *driver)
{
    pthread_mutex_lock(&driver->lock);
    while (driver->is_busy)
        pthread_cond_wait(&driver->changed, &driver->lock);
    driver->is_ready = false;
    pthread_mutex_unlock(&driver->lock);
}

int64_t nb_driver_idle_ms(nb_driver *driver)
{
    pthread_mutex_lock(&driver->lock);
    int64_t idle_ms = driver->used_ms ? nb_now_ms() - driver->used_ms : INT64_MAX;
    idle_ms = driver->is_busy ? 0 : idle_ms;
    pthread_mutex_unlock(&driver->lock);
    return idle_ms;
}

/* -- Turns -- */

/* With the lock held. */
static nb_rpc_code wait_a_little(nb_driver *d, nb_call *call, nb_error *err)
{
    nb_wait_ms(&d->changed, &d->lock, CHECK_MS);
    if (!nb_call_is_over(call) && nb_exchange_ending(d->live->exchange) == NB_RUNNING)
        return NB_RPC_OK;
    nb_fail(err, "the job has been ended");
    return NB_RPC_UNAVAILABLE;
}

static nb_rpc_code take_turn(nb_driver *d, nb_call *call, nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    pthread_mutex_lock(&d->lock);
    while (code == NB_RPC_OK && (!d->is_ready || d->is_busy))
        code = wait_a_little(d, call, err);
    d->is_busy |= code == NB_RPC_OK;
    pthread_mutex_unlock(&d->lock);
    return code;
}

static void end_turn(nb_driver *d)
{
    pthread_mutex_lock(&d->lock);
    d->is_busy = false;
    d->used_ms = nb_now_ms();
    pthread_cond_broadcast(&d->changed);
    pthread_mutex_unlock(&d->lock);
}

nb_rpc_code nb_driver_codec(nb_driver *driver, nb_call *call, const nb_codec **codec, nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    pthread_mutex_lock(&driver->lock);
    while (code == NB_RPC_OK && !driver->has_codec)
        code = wait_a_little(driver, call, err);
    *codec = code == NB_RPC_OK ? driver->codec : NULL;
    pthread_mutex_unlock(&driver->lock);
    return code;
}

nb_rpc_code nb_driver_count_calls(nb_driver *driver, nb_call *call, uint64_t *count, nb_error *err)
{
    nb_rpc_code code = take_turn(driver, call, err);
    if (code == NB_RPC_OK) {
        *count = nb_calls_count(driver->calls);
        end_turn(driver);
    }
    return code;
}

/* -- Sampling -- */

static bool are_alike(const sampler *a, const sampler *b)
{
    const Nibble__V1__Weights own = NIBBLE__V1__WEIGHTS__INIT;
    const Nibble__V1__Weights *x = a->weights ? a->weights : &own,
                              *y = b->weights ? b->weights : &own;
    return x->frozen == y->frozen && strcmp(x->state, y->state) == 0 &&
           nb_sample_batches_agree(&a->samples, &b->samples);
}

/* Takes out of the waiting ones `leader`, and unless it is alone all that are like it. */
static sampler *take_samplers(nb_driver *d, const sampler *leader, bool is_alone)
{
    sampler *taken = NULL;
    for (sampler **link = &d->samplers; *link;) {
        sampler *s = *link;
        if (s != leader && (is_alone || !are_alike(s, leader))) {
            link = &s->next;
            continue;
        }
        *link = s->next;
        s->next = taken;
        s->state = TAKEN;
        taken = s;
    }
    return taken;
}

/* With the turn, and without the lock. */
static void sample_together(nb_driver *d, sampler *taken)
{
    nb_sample_batch all = {.terms = taken->samples.terms, .batch.target_count = 1};
    nb_buffer micro_batches = {0}; /* which borrow their arrays */
    for (const sampler *s = taken; s; s = s->next) {
        const nb_batch *own = &s->samples.batch;
        nb_buffer_append(&micro_batches, own->micro_batches,
                         (size_t)own->micro_batch_count * sizeof(nb_micro_batch));
        all.batch.micro_batch_count += own->micro_batch_count;
        all.terms.max_prompt_tokens =
            NB_MAX(all.terms.max_prompt_tokens, s->samples.terms.max_prompt_tokens);
    }
    all.batch.micro_batches = (nb_micro_batch *)micro_batches.data;
    nb_error error = {0};
    nb_rpc_code code = nb_calls_sample(d->calls, &all, taken->weights, &error);
    nb_buffer_free(&micro_batches);

    pthread_mutex_lock(&d->lock);
    for (sampler *s = taken; s; s = s->next) {
        s->code = code;
        s->error = error;
        s->state = DONE;
    }
    pthread_mutex_unlock(&d->lock);
}

static void await_samples(nb_driver *d, nb_call *call, sampler *own)
{
    sampler *taken = NULL;
    pthread_mutex_lock(&d->lock);
    own->next = d->samplers;
    d->samplers = own;
    while (own->state == WAITING && own->code == NB_RPC_OK && (!d->is_ready || d->is_busy)) {
        nb_error error;
        nb_rpc_code code = wait_a_little(d, call, &error);
        if (own->state == WAITING && code != NB_RPC_OK) {
            own->code = code;
            own->error = error;
        }
    }
    if (own->state == WAITING) {
        bool has_turn = own->code == NB_RPC_OK;
        taken = take_samplers(d, own, !has_turn);
        d->is_busy |= has_turn;
    }
    while (!taken && own->state != DONE)
        pthread_cond_wait(&d->changed, &d->lock);
    pthread_mutex_unlock(&d->lock);
    if (taken && own->code == NB_RPC_OK) {
        sample_together(d, taken);
        end_turn(d);
    }
}

static nb_rpc_code sample(nb_driver *d, nb_call *call, const nb_learn_call *request,
                          nb_buffer *answer, nb_error *err)
{
    nb_job *job = d->live->job;
    const nb_codec *codec;
    nb_rpc_code code = nb_driver_codec(d, call, &codec, err);
    if (code != NB_RPC_OK)
        return code;
    sampler own = {.weights = request->header->sample->weights};
    if (!nb_sample_batch_make(&own.samples, request, job, nb_codec_end_tokens(codec), err))
        return NB_RPC_INVALID_ARGUMENT;
    await_samples(d, call, &own);
    *err = own.error;
    if (own.code == NB_RPC_OK && !nb_sample_batch_answer(&own.samples, job, answer, err))
        own.code = NB_RPC_DATA_LOSS;
    nb_answer_add_result(answer, nb_job_steps_done(job), 0, 0);
    nb_batch_free(&own.samples.batch);
    return own.code;
}

nb_rpc_code nb_driver_answer(nb_driver *driver, nb_call *call, const nb_learn_call *request,
                             nb_buffer *answer, nb_error *err)
{
    if (request->header->call_case == NIBBLE__V1__LEARN_HEADER__CALL_SAMPLE)
        return sample(driver, call, request, answer, err);
    nb_rpc_code code = take_turn(driver, call, err);
    if (code == NB_RPC_OK) {
        code = nb_calls_answer(driver->calls, request, answer, err);
        end_turn(driver);
    }
    return code;
}
