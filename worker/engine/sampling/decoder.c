#include "engine/sampling/decoder.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "model/config/rope.h"

enum {
    NO_EXAMPLE = -1,
    /* A copy can cost a pass of its own, so it must save at least this many tokens. */
    SHORTEST_COPY = 16,
    /* New prompts also cost a pass, so they wait until one cache in this many is free. */
    REFILL_SHARE = 8,
};

/* A cache and its text. One that has ended stays, as the next prompt may begin alike. */
typedef struct {
    int32_t *tokens;
    int32_t length;
    int32_t cached_count; /* the tokens that the cache has; or will have, once it is copied */
    int32_t leader;       /* the text to copy from when it gets that far, or NB_NO_TEXT */
    int32_t example, draw_count;
} text;

struct nb_decoder {
    const nb_workload *workload;
    text texts[NB_MAX_TEXTS_AT_ONCE];
    int32_t text_count;

    const nb_micro_batch *batch; /* NULL once it is finished */
    const nb_sampling *sampling;
    nb_decoding_options options;
    int32_t started_count, active_count; /* of its examples */
    const int32_t *next_prompt;

    /* The latest pass. A text may be emptied, and emptied again for LongRoPE or copied to. */
    nb_text_copy copies[2 * NB_MAX_TEXTS_AT_ONCE];
    nb_text_piece pieces[NB_MAX_TEXTS_AT_ONCE];
    float uniforms[NB_MAX_TEXTS_AT_ONCE];
    int32_t *pass_tokens;
    int32_t copy_count, piece_count, token_count;
};

nb_decoder *nb_decoder_new(const nb_workload *workload)
{
    nb_decoder *d = nb_alloc(1, sizeof *d);
    d->workload = workload;
    d->text_count = workload->text_count;
    d->pass_tokens = nb_alloc((size_t)workload->limits.token_count, sizeof(int32_t));
    for (int32_t i = 0; i < d->text_count; i++)
        d->texts[i].tokens = nb_alloc((size_t)workload->limits.example_length, sizeof(int32_t));
    return d;
}

void nb_decoder_free(nb_decoder *d)
{
    if (!d)
        return;
    for (int32_t i = 0; i < d->text_count; i++)
        free(d->texts[i].tokens);
    free(d->pass_tokens);
    free(d);
}

void nb_decoder_begin(nb_decoder *d, const nb_micro_batch *batch, const nb_sampling *sampling,
                      nb_decoding_options options)
{
    NB_ASSERT(batch->draws && batch->draws_per_example == sampling->max_new_tokens);
    for (text *t = d->texts; t < d->texts + d->text_count; t++) {
        if (!options.reuses_caches || d->batch)
            t->cached_count = 0;
        t->leader = NB_NO_TEXT;
        t->example = NO_EXAMPLE;
    }
    for (int64_t i = 0; i < (int64_t)batch->example_count * batch->draws_per_example; i++)
        batch->draws[i] = (nb_draw){.token = -1};
    d->batch = batch;
    d->sampling = sampling;
    d->options = options;
    d->started_count = d->active_count = d->copy_count = 0;
    d->next_prompt = batch->tokens;
}

/* -- Starting examples -- */

/* LongRoPE turns a long text by other angles than a short one. */
static bool have_same_angles(const nb_decoder *d, int32_t length, int32_t other_length)
{
    const nb_rope_config *rope = &d->workload->config.ropes[0];
    return nb_rope_first_row(rope, length) == nb_rope_first_row(rope, other_length);
}

static int32_t common_count(const int32_t *a, const int32_t *b, int32_t most)
{
    int32_t count = 0;
    while (count < most && a[count] == b[count])
        count++;
    return count;
}

static void empty(nb_decoder *d, int32_t number)
{
    d->texts[number].cached_count = 0;
    d->copies[d->copy_count++] = (nb_text_copy){number, NB_NO_TEXT, 0};
}

/* Keeps what it can of the cache's last text. */
static void start_example(nb_decoder *d, int32_t number)
{
    text *t = &d->texts[number];
    const int32_t length = d->batch->example_lengths[d->started_count];
    NB_ASSERT(length > 0 &&
              length + d->sampling->max_new_tokens <= d->workload->limits.example_length);
    int32_t kept = common_count(t->tokens, d->next_prompt, NB_MIN(t->cached_count, length - 1));
    if (kept > 0 && have_same_angles(d, t->length, length) &&
        nb_can_rewind(&d->workload->config, t->cached_count, kept))
        t->cached_count = kept;
    else
        empty(d, number);
    memcpy(t->tokens, d->next_prompt, (size_t)length * sizeof *t->tokens);
    t->length = length;
    t->example = d->started_count++;
    t->draw_count = 0;
    d->next_prompt += length;
    d->active_count++;
}

/* Lets a new text wait for what it shares with the new one before it, or with that one's leader. */
static void follow(nb_decoder *d, text *t, int32_t leader)
{
    const text *l = &d->texts[leader];
    int32_t shared = common_count(t->tokens, l->tokens, NB_MIN(t->length, l->length) - 1);
    while (l->leader != NB_NO_TEXT && shared <= l->cached_count) {
        leader = l->leader;
        l = &d->texts[leader];
    }
    bool is_whole = shared == t->length - 1;
    if (l->leader != NB_NO_TEXT && !is_whole && shared < l->cached_count + SHORTEST_COPY) {
        shared = l->cached_count;
        leader = l->leader;
        l = &d->texts[leader];
    }
    if (shared >= t->cached_count + (is_whole ? 1 : SHORTEST_COPY) && shared >= l->cached_count &&
        have_same_angles(d, t->length, l->length)) {
        t->leader = leader;
        t->cached_count = shared;
    }
}

static void start_examples(nb_decoder *d)
{
    if (d->text_count - d->active_count < d->text_count / REFILL_SHARE)
        return;
    int32_t previous = NB_NO_TEXT;
    for (int32_t i = 0; i < d->text_count && d->started_count < d->batch->example_count; i++) {
        if (d->texts[i].example != NO_EXAMPLE)
            continue;
        start_example(d, i);
        if (previous != NB_NO_TEXT)
            follow(d, &d->texts[i], previous);
        previous = i;
    }
}

/* -- Passes -- */

/* A leader comes before its followers, so a whole line of them can be copied in one go. */
static void copy_from_leaders(nb_decoder *d)
{
    for (int32_t i = 0; i < d->text_count; i++) {
        text *t = &d->texts[i];
        const text *l = t->leader == NB_NO_TEXT ? NULL : &d->texts[t->leader];
        if (l && l->leader == NB_NO_TEXT && l->cached_count == t->cached_count) {
            d->copies[d->copy_count++] = (nb_text_copy){i, t->leader, t->cached_count};
            t->leader = NB_NO_TEXT;
        }
    }
}

static void add_piece(nb_decoder *d, int32_t number, int32_t count)
{
    text *t = &d->texts[number];
    d->pieces[d->piece_count++] = (nb_text_piece){number, t->cached_count, count, t->length};
    memcpy(d->pass_tokens + d->token_count, t->tokens + t->cached_count,
           (size_t)count * sizeof *t->tokens);
    d->token_count += count;
    t->cached_count += count;
}

/* A text stops where a follower waits, as a recurrent state cannot be taken back. */
static void add_unread_pieces(nb_decoder *d)
{
    for (int32_t i = 0; i < d->text_count; i++) {
        const text *t = &d->texts[i];
        if (t->example == NO_EXAMPLE || t->leader != NB_NO_TEXT)
            continue;
        int32_t room = d->workload->limits.token_count - d->token_count;
        int32_t end = NB_MIN(t->length - 1, t->cached_count + room);
        for (int32_t later = i + 1; end > t->cached_count && later < d->text_count; later++)
            if (d->texts[later].leader == i)
                end = NB_MIN(end, d->texts[later].cached_count);
        if (end > t->cached_count)
            add_piece(d, i, end - t->cached_count);
    }
}

static void add_last_tokens(nb_decoder *d)
{
    for (int32_t i = 0; i < d->text_count; i++) {
        const text *t = &d->texts[i];
        if (t->example == NO_EXAMPLE)
            continue;
        nb_random random = nb_random_start(d->sampling->seed, NB_RANDOM_SAMPLING,
                                           (uint64_t)d->batch->example_ids[t->example]);
        random.draws = (uint64_t)t->draw_count;
        d->uniforms[d->piece_count] = nb_random_unit(&random);
        add_piece(d, i, 1);
    }
}

bool nb_decoder_next(nb_decoder *d, nb_decoding_pass *pass)
{
    d->piece_count = d->token_count = 0;
    start_examples(d);
    if (d->active_count == 0) {
        d->batch = NULL;
        return false;
    }
    copy_from_leaders(d);
    add_unread_pieces(d);
    const bool draws = d->piece_count == 0;
    if (draws)
        add_last_tokens(d);
    *pass = (nb_decoding_pass){d->copies,
                               d->pieces,
                               d->pass_tokens,
                               d->copy_count,
                               d->piece_count,
                               d->token_count,
                               draws ? d->uniforms : NULL};
    d->copy_count = 0;
    return true;
}

/* -- Draws -- */

static bool goes_on(const nb_decoder *d, const text *t, int32_t token)
{
    const nb_decoding_options *o = &d->options;
    bool is_wanted = !o->on_draw || o->on_draw(o->context, d->batch, t->example, t->draw_count);
    for (int32_t i = 0; i < d->sampling->end_token_count; i++)
        is_wanted &= token != d->sampling->end_tokens[i];
    return is_wanted && t->draw_count < d->sampling->max_new_tokens;
}

bool nb_decoder_take(nb_decoder *d, const int32_t *tokens, const float *losses)
{
    for (int32_t i = 0; i < d->piece_count; i++) {
        if (!isfinite(losses[i]))
            return false;
        text *t = &d->texts[d->pieces[i].text];
        d->batch->draws[(int64_t)t->example * d->batch->draws_per_example + t->draw_count++] =
            (nb_draw){tokens[i], -losses[i]};
        if (!goes_on(d, t, tokens[i])) {
            t->example = NO_EXAMPLE;
            d->active_count--;
            continue;
        }
        t->tokens[t->length++] = tokens[i];
        if (!have_same_angles(d, t->length - 1, t->length))
            empty(d, d->pieces[i].text);
    }
    return true;
}
