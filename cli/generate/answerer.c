#include "cli/generate/answerer.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/model/pass_memory.h"

/* On each device. Beyond about this, a pass takes as much longer as it has more rows. */
enum { MOST_TEXTS_AT_ONCE = 64 };

bool nb_answerer_check(nb_answerer *a, const nb_tokens *prompt, nb_error *err)
{
    const int32_t vocab_size =
        a->adapter ? nb_lora_vocab_size(&a->adapter->lora, a->config) : a->config->vocab_size;
    if (prompt->count < 1 || prompt->count > NB_MAX_MICRO_BATCH_TOKENS)
        return nb_fail(err, "the prompt gives %zu tokens; it needs 1 to %d", prompt->count,
                       NB_MAX_MICRO_BATCH_TOKENS);
    for (size_t i = 0; i < prompt->count; i++)
        if (prompt->ids[i] >= vocab_size)
            return nb_fail(err,
                           "the prompt has the token %d, but the model has only %d; use the "
                           "model's own tokenizer",
                           prompt->ids[i], vocab_size);
    if (prompt->count > (size_t)a->config->max_positions && !a->has_warned_of_length) {
        nb_warn("a prompt has %zu tokens, but the model was made for %d", prompt->count,
                a->config->max_positions);
        a->has_warned_of_length = true;
    }
    return true;
}

/* -- The node -- */

static nb_workload workload_of(const nb_answerer *a, nb_sampling_limits limits)
{
    nb_workload workload = {
        .config = *a->config,
        .lora = a->adapter ? a->adapter->lora : (nb_lora){0},
        .parameters = a->adapter ? a->adapter->parameters : (nb_parameters){0},
        .base_bytes = nb_base_bytes(a->config, a->base->shards),
        .base_is_loaded = true,
    };
    nb_workload_for_sampling(&workload, limits);
    return workload;
}

/* On a GPU the number of texts can change a draw, so it follows from the model and never from the
 * free memory: a pass may take half as much memory as the base, or a gibibyte. */
static bool is_too_much_for_a_gpu(const nb_answerer *a, const nb_workload *workload)
{
    nb_memory_plan *plan = nb_alloc(1, sizeof *plan);
    nb_memory_plan_make(plan, NULL, workload, a->backend.kernels, NB_KEEP_ALL);
    size_t size_bytes = plan->size_bytes;
    free(plan);
    return size_bytes > NB_MAX(nb_whole_base_bytes(workload) / 2, (size_t)1 << 30);
}

static bool open_or_bind(nb_answerer *a, const nb_workload *workload, bool *lacks_room,
                         nb_error *err)
{
    if (a->node)
        return nb_node_bind(a->node, workload, lacks_room, err);
    a->node = nb_node_try_open(&a->backend, workload, lacks_room, err);
    return a->node && nb_node_place_base(a->node, a->base->shards, err);
}

/* On the CPU, fewer texts at once change no bit, so it takes as many as fit. */
static bool make_room(nb_answerer *a, nb_sampling_limits limits, nb_error *err)
{
    if (a->node && limits.text_count == a->limits.text_count &&
        limits.text_length == a->limits.text_length)
        return true;
    a->limits = limits;
    for (;; limits.text_count = limits.text_count * 3 / 4) {
        const nb_workload workload = workload_of(a, limits);
        if (a->backend.cuda && limits.text_count > 1 && is_too_much_for_a_gpu(a, &workload))
            continue;
        bool lacks_room;
        if (open_or_bind(a, &workload, &lacks_room, err))
            return !a->adapter || nb_node_set_adapter(a->node, a->adapter->values, err);
        if (!lacks_room || a->backend.cuda || limits.text_count == 1)
            return false;
    }
}

void nb_answerer_close(nb_answerer *a)
{
    nb_node_free(a->node);
    nb_tokens_free(&a->rules.end_tokens);
}

/* -- A run -- */

/* Each device gets a stretch of the replies as one micro-batch. */
typedef struct {
    nb_answerer *answerer;
    nb_micro_batch batches[NB_MAX_DEVICES];
    nb_reply *stretches[NB_MAX_DEVICES];
    int32_t batch_count, given_count;
    bool is_single;
    nb_reply_listener *listener;
    void *context;
    pthread_mutex_t lock; /* guards the replies */
} run;

static nb_micro_batch batch_of(const nb_reply *replies, int32_t count, int32_t max_new_tokens)
{
    size_t token_count = 0;
    for (int32_t i = 0; i < count; i++)
        token_count += replies[i].question.prompt.count;
    nb_micro_batch batch = nb_micro_batch_new((int32_t)token_count, count);
    for (int32_t i = 0, start = 0; i < count; start += batch.example_lengths[i++]) {
        const nb_tokens *prompt = &replies[i].question.prompt;
        memcpy(batch.tokens + start, prompt->ids, prompt->count * sizeof *prompt->ids);
        batch.example_lengths[i] = (int32_t)prompt->count;
        batch.example_ids[i] = replies[i].id;
    }
    nb_ask_for_draws(&batch, max_new_tokens);
    return batch;
}

static const nb_micro_batch *give_batch(void *context, int32_t *index)
{
    run *r = context;
    *index = r->given_count;
    return r->given_count < r->batch_count ? &r->batches[r->given_count++] : NULL;
}

static bool take_draw(void *context, const nb_micro_batch *batch, int32_t example, int32_t count)
{
    run *r = context;
    nb_answerer *a = r->answerer;
    nb_reply *reply = &r->stretches[batch - r->batches][example];
    a->has_drawn = true;
    pthread_mutex_lock(&r->lock);
    nb_reply_add(reply, &a->rules,
                 batch->draws[(int64_t)example * batch->draws_per_example + count - 1].token);
    const bool is_growing = reply->state == NB_REPLY_GROWING;
    if (!is_growing || r->is_single) {
        /* Nothing may be shown that came from a base which has changed. The run then fails. */
        const bool is_sound = nb_packed_model_check(a->base, &(nb_error){0});
        if (is_sound)
            r->listener(r->context, reply);
        if (!is_sound || ferror(stdout))
            a->pulse.cancelled = true;
    }
    pthread_mutex_unlock(&r->lock);
    return is_growing && !a->is_interrupted;
}

/* One text cannot be shared out, so a device without any would only take threads from the others.
 * But GPUs may be there to hold shares of the base. */
static void choose_devices(nb_backend *backend, int32_t text_count)
{
    if (!backend->cuda || backend->placement != NB_PLACEMENT_SHARDED)
        backend->device_count = NB_MIN(backend->device_count, text_count);
}

static bool grow_replies(nb_answerer *a, nb_reply *replies, int32_t count,
                         nb_reply_listener *listener, void *context, nb_error *err)
{
    a->is_interrupted = a->has_drawn = a->pulse.cancelled = false;
    if (!a->node)
        choose_devices(&a->backend, count);
    const int32_t share = NB_CEIL_DIV(count, a->backend.device_count);
    const int32_t max_new_tokens = a->sampling.max_new_tokens;
    int32_t longest = a->least_text_length - max_new_tokens;
    for (int32_t i = 0; i < count; i++)
        longest = NB_MAX(longest, (int32_t)replies[i].question.prompt.count);
    nb_sampling_limits limits =
        nb_sampling_limits_for(NB_MIN(share, MOST_TEXTS_AT_ONCE), longest, max_new_tokens);
    limits.text_length = NB_MAX(limits.text_length, longest + max_new_tokens);
    if (!make_room(a, limits, err))
        return false;

    run r = {a, .is_single = count == 1, .listener = listener, .context = context,
             .lock = PTHREAD_MUTEX_INITIALIZER};
    for (int32_t first = 0; first < count; first += share, r.batch_count++) {
        r.stretches[r.batch_count] = replies + first;
        r.batches[r.batch_count] =
            batch_of(replies + first, NB_MIN(share, count - first), max_new_tokens);
    }
    const nb_step step = {.work = NB_WORK_SAMPLE,
                          .sampling = a->sampling,
                          .pulse = &a->pulse,
                          .decoding = {take_draw, &r, .reuses_caches = r.is_single}};
    nb_run_result result;
    bool ok = nb_node_run(a->node, &result, &step, give_batch, &r, err) &&
              (!result.fault || nb_fail(err, "%s; check the model and the adapter", result.fault));
    for (int32_t i = 0; i < r.batch_count; i++)
        nb_micro_batch_free(&r.batches[i]);
    return ok;
}

/* A changed base or a failed write is the likely cause of any other failure. */
bool nb_answerer_run(nb_answerer *a, nb_reply *replies, int32_t count, nb_reply_listener *listener,
                     void *context, nb_error *err)
{
    bool ok = grow_replies(a, replies, count, listener, context, err);
    return nb_packed_model_check(a->base, err) &&
           (!ferror(stdout) || nb_fail(err, "cannot write to standard output; if it is a file, "
                                            "make room on its disk")) &&
           ok;
}

/* Cancelling loses the cache, so it is only for a prompt that is still being read. */
void nb_answerer_interrupt(nb_answerer *a)
{
    a->is_interrupted = true;
    if (!a->has_drawn)
        a->pulse.cancelled = true;
}

static void print_growth(void *rules, nb_reply *reply)
{
    nb_reply_print(reply, rules);
}

bool nb_answerer_print(nb_answerer *a, nb_reply *reply, nb_error *err)
{
    bool ok = nb_answerer_run(a, reply, 1, print_growth, &a->rules, err);
    if (ok || reply->printed_bytes > 0)
        putchar('\n');
    fflush(stdout);
    if (ok && reply->state == NB_REPLY_CUT)
        nb_log("the text is cut short: it reached --max-new-tokens %d before an end token",
               a->rules.max_new_tokens);
    return ok;
}
