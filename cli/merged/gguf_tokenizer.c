#include "cli/merged/gguf_tokenizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/merged/gguf_pipeline.h"
#include "model/export/companions.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/token_files.h"
#include "text/tokenizer/utf8.h"

#define KEY "tokenizer.ggml."
#define SPACE "▁"

#define fail_to_match(err, ...)                                                                \
    (nb_error_set(err, __VA_ARGS__),                                                           \
     nb_fail(err,                                                                              \
             "llama.cpp would tokenize differently than training did: %s; leave out --format " \
             "gguf, and serve the model with transformers or vLLM",                            \
             (err)->message))

/* llama.cpp cuts control and user-defined tokens out of the text first, and prints only the latter.
 */
enum { NORMAL = 1, CONTROL = 3, USER_DEFINED = 4, UNUSED = 5, BYTE = 6 };

typedef struct {
    const nb_gguf_tokenizer *given;
    int32_t vocab_size; /* the model's, which may have rows without a token, or lack some tokens */
    const nb_gguf_pipeline *pipeline;
    bool splits_special_tokens;
    nb_bpe bpe;
    nb_post_processor post_processor;
} source;

static bool read_source(source *s, const char *folder, nb_error *err)
{
    nb_token_files files;
    char *path = nb_format("%s/" NB_TOKENIZER_FILE, folder);
    json_t *file = nb_token_files_read(&files, folder, err) ? nb_json_read(path, 0, err) : NULL;
    bool ok = file && nb_bpe_read(&s->bpe, nb_json_get(file, "model"), err) &&
              nb_post_processor_read(&s->post_processor, nb_json_get(file, "post_processor"), err);
    if (ok) {
        nb_token_files_restore_pattern(&files, file);
        s->pipeline = nb_gguf_find_pipeline(file);
        s->splits_special_tokens = files.splits_special_tokens;
    }
    json_decref(file);
    free(path);
    nb_token_files_free(&files);
    return ok && (s->pipeline ||
                  fail_to_match(err, "it has nothing like the normalizer and pre_tokenizer of this "
                                     "tokenizer.json"));
}

/* -- What llama.cpp would do differently -- */

/* Only a chat spells out special tokens. */
static bool check_added_tokens(const source *s, nb_error *err)
{
    if (s->splits_special_tokens && s->given->is_chat)
        return fail_to_match(err, "it has no split_special_tokens");
    json_t *added = nb_tokenizer_list_added(s->given->tokenizer);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(added); i++) {
        const json_t *token = json_array_get(added, i);
        if (json_is_true(json_object_get(token, "special")) && !s->given->is_chat)
            continue;
        /* Normalizing a token puts a space before it, which it then takes from the text. */
        if (json_is_true(json_object_get(token, "lstrip")) ||
            json_is_true(json_object_get(token, "rstrip")) ||
            (json_is_true(json_object_get(token, "normalized")) &&
             s->pipeline->space_prefix == NB_SPACE_AFTER_ADDED_TOKENS_TOO))
            ok = fail_to_match(err, "the token %.60s takes the whitespace beside it",
                               nb_json_text(token, "content"));
    }
    json_decref(added);
    return ok;
}

/* llama.cpp's SentencePiece has no rules. It joins any two neighbours that spell a token. */
static bool check_sentencepiece(const source *s, nb_error *err)
{
    const nb_vocabulary *vocabulary = &s->bpe.vocabulary;
    for (size_t byte = 0; byte < NB_COUNT(s->bpe.byte_ids); byte++)
        if (s->bpe.byte_ids[byte] == NB_NO_TOKEN)
            return fail_to_match(err, "it needs byte_fallback, with a token for every byte");
    for (int32_t id = 0; id < vocabulary->id_count; id++) {
        nb_spelling token = nb_vocabulary_spelling(vocabulary, id);
        if (nb_tokenizer_added_text(s->given->tokenizer, id))
            continue;
        for (size_t cut = 1; cut < token.size; cut++) {
            int32_t left = nb_vocabulary_find(vocabulary, token.text, cut);
            int32_t right = nb_vocabulary_find(vocabulary, token.text + cut, token.size - cut);
            if (left != NB_NO_TOKEN && right != NB_NO_TOKEN &&
                nb_merges_slot(&s->bpe.merges, left, right)->rank == NB_NO_RANK)
                return fail_to_match(err,
                                     "it would make the token %.*s in a way that no merge does",
                                     (int)token.size, token.text);
        }
    }
    return true;
}

/* The first token of the chat if that is an added one, or -1. */
static int32_t find_opening_token(const nb_gguf_tokenizer *given)
{
    nb_tokens tokens = {0};
    nb_error ignored;
    nb_tokenizer_encode(given->tokenizer, &tokens, given->prompt, strlen(given->prompt), false,
                        &ignored);
    int32_t id = tokens.count > 0 ? tokens.ids[0] : -1;
    nb_tokens_free(&tokens);
    return nb_tokenizer_added_text(given->tokenizer, id) ? id : -1;
}

static bool check_source(const source *s, nb_error *err)
{
    const nb_gguf_tokenizer *given = s->given;
    if (!given->is_chat && s->post_processor.before.count > 1)
        return fail_to_match(err, "it puts at most one token before a text");
    if (s->pipeline->space_prefix == NB_SPACE_AT_START && given->prompt &&
        find_opening_token(given) < 0)
        return fail_to_match(err, "it cannot put a space before a chat without putting one after "
                                  "each special token");
    return check_added_tokens(s, err) && (s->pipeline->name || check_sentencepiece(s, err));
}

/* -- The vocabulary -- */

static bool is_run_of(nb_spelling token, const char *unit)
{
    size_t unit_bytes = strlen(unit), at = 0;
    while (at + unit_bytes <= token.size && memcmp(token.text + at, unit, unit_bytes) == 0)
        at += unit_bytes;
    return at == token.size;
}

/* Gemma's runs of spaces, tabs and line ends are added tokens, which its merges make as well. They
 * must be left to those: llama.cpp would print the marks for the spaces, and Ollama would cut out
 * the shortest runs first. */
static bool is_left_to_merges(const source *s, int32_t id)
{
    nb_spelling token = nb_vocabulary_spelling(&s->bpe.vocabulary, id);
    return !s->pipeline->name && s->pipeline->space_prefix == NB_SPACE_NEVER && token.size > 0 &&
           (is_run_of(token, SPACE) || is_run_of(token, "\n") || is_run_of(token, "\t"));
}

static int32_t type_of(const source *s, int32_t id)
{
    if (nb_tokenizer_is_special(s->given->tokenizer, id))
        return CONTROL;
    if (nb_tokenizer_added_text(s->given->tokenizer, id))
        return is_left_to_merges(s, id) ? NORMAL : USER_DEFINED;
    return nb_vocabulary_spelling(&s->bpe.vocabulary, id).text ? NORMAL : UNUSED;
}

static void add_tokens(nb_gguf_header *header, const source *s)
{
    int32_t *types = nb_alloc((size_t)s->vocab_size, sizeof *types);
    nb_gguf_begin_texts(header, KEY "tokens", (size_t)s->vocab_size);
    for (int32_t id = 0; id < s->vocab_size; id++) {
        types[id] = type_of(s, id);
        const char *added = nb_tokenizer_added_text(s->given->tokenizer, id);
        nb_spelling token = nb_vocabulary_spelling(&s->bpe.vocabulary, id);
        char filler[32]; /* no two rows may be spelt alike */
        if (added)
            token = (nb_spelling){added, strlen(added)};
        else if (!token.text)
            token = (nb_spelling){filler, (size_t)snprintf(filler, sizeof filler, "[PAD%d]", id)};
        nb_gguf_next_text(header, token.text, token.size);
    }
    for (size_t byte = 0; !s->pipeline->name && byte < NB_COUNT(s->bpe.byte_ids); byte++)
        if (s->bpe.byte_ids[byte] < s->vocab_size)
            types[s->bpe.byte_ids[byte]] = BYTE;
    nb_gguf_add_integers(header, KEY "token_type", types, (size_t)s->vocab_size);
    free(types);
}

static int compare_ranks(const void *a, const void *b)
{
    return ((const nb_merge *)a)->rank - ((const nb_merge *)b)->rank;
}

/* Best first. The caller frees them. */
static nb_merge *list_merges(size_t *count, const nb_merges *merges)
{
    nb_merge *list = nb_alloc(merges->slot_mask + 1, sizeof *list);
    *count = 0;
    for (size_t slot = 0; slot <= merges->slot_mask; slot++)
        if (merges->slots[slot].rank != NB_NO_RANK)
            list[(*count)++] = merges->slots[slot];
    qsort(list, *count, sizeof *list, compare_ranks);
    return list;
}

static void add_merges(nb_gguf_header *header, const nb_bpe *bpe)
{
    size_t count;
    nb_merge *merges = list_merges(&count, &bpe->merges);
    nb_buffer rule = {0};
    nb_gguf_begin_texts(header, KEY "merges", count);
    for (size_t i = 0; i < count; i++) {
        nb_spelling left = nb_vocabulary_spelling(&bpe->vocabulary, merges[i].left);
        nb_spelling right = nb_vocabulary_spelling(&bpe->vocabulary, merges[i].right);
        nb_buffer_truncate(&rule, 0);
        nb_buffer_append(&rule, left.text, left.size);
        nb_buffer_append_text(&rule, " ");
        nb_buffer_append(&rule, right.text, right.size);
        nb_gguf_next_text(header, rule.data, rule.size);
    }
    nb_buffer_free(&rule);
    free(merges);
}

/* The token with the highest score is made first, so each gets minus the rank of its best rule. */
static void add_scores(nb_gguf_header *header, const source *s)
{
    size_t count;
    nb_merge *merges = list_merges(&count, &s->bpe.merges);
    float *scores = nb_alloc((size_t)s->vocab_size, sizeof *scores);
    while (count-- > 0) {
        int32_t result = s->bpe.merges.results[merges[count].rank];
        if (result < s->vocab_size)
            scores[result] = (float)-merges[count].rank;
    }
    nb_gguf_add_reals(header, KEY "scores", scores, (size_t)s->vocab_size);
    free(scores);
    free(merges);
}

static void add_vocabulary(nb_gguf_header *header, const source *s)
{
    const nb_gguf_pipeline *pipeline = s->pipeline;
    nb_gguf_add_text(header, KEY "model", pipeline->name ? "gpt2" : "llama");
    nb_gguf_add_text(header, KEY "pre", pipeline->name ? pipeline->name : "default");
    add_tokens(header, s);
    if (pipeline->name) {
        add_merges(header, &s->bpe);
        return;
    }
    add_scores(header, s);
    /* llama.cpp's space goes both at the start and after added tokens. A chat starts with such a
     * token, so it needs the space at neither, and plain text has none of them. */
    nb_gguf_add_flag(header, KEY "add_space_prefix",
                     pipeline->space_prefix == NB_SPACE_AFTER_ADDED_TOKENS_TOO ||
                         (pipeline->space_prefix == NB_SPACE_AT_START && !s->given->is_chat));
}

/* -- Tokens with a role -- */

static void add_role(nb_gguf_header *header, const source *s, const char *key, int32_t id)
{
    if (id >= 0 && id < s->vocab_size)
        nb_gguf_add_unsigned(header, key, id);
}

static int32_t find_named(const source *s, const char *name)
{
    const char *text = nb_json_text(s->given->names, name);
    return text ? nb_tokenizer_find(s->given->tokenizer, text) : -1;
}

/* Training gives a chat no token but the template's. Where llama.cpp adds the start token, it takes
 * the template's away. */
static int32_t find_start_token(const source *s)
{
    const nb_tokens *before = &s->post_processor.before;
    if (before->count != 1 || before->ids[0] >= s->vocab_size)
        return -1;
    return !s->given->prompt || find_opening_token(s->given) == before->ids[0] ? before->ids[0]
                                                                               : -1;
}

/* Ollama reads a list. llama.cpp has none, but stops at the token of each of these keys. */
static bool add_end_tokens(nb_gguf_header *header, const nb_tokens *ends, nb_error *err)
{
    static const char *const keys[] = {KEY "eos_token_id",     KEY "eot_token_id",
                                       KEY "eom_token_id",     KEY "fim_pad_token_id",
                                       KEY "fim_rep_token_id", KEY "fim_sep_token_id"};
    if (ends->count < 1 || ends->count > NB_COUNT(keys))
        return nb_fail(err,
                       "the model has %zu end tokens, and llama.cpp takes 1 to %zu; change "
                       "eos_token_id in its config.json and generation_config.json",
                       ends->count, NB_COUNT(keys));
    /* Both programs guess the second if it is not given. */
    for (size_t i = 0; i < NB_MAX(ends->count, 2); i++)
        nb_gguf_add_unsigned(header, keys[i], ends->ids[NB_MIN(i, ends->count - 1)]);
    nb_gguf_add_integers(header, KEY "eos_token_ids", ends->ids, ends->count);
    return true;
}

bool nb_gguf_add_tokenizer(nb_gguf_header *header, int32_t *start_token, const nb_gguf_model *model,
                           const nb_gguf_tokenizer *given, nb_error *err)
{
    source *s = nb_alloc(1, sizeof *s);
    s->given = given;
    s->vocab_size = model->vocab_size;
    bool ok = read_source(s, model->folder, err) && check_source(s, err) &&
              add_end_tokens(header, given->end_tokens, err);
    if (ok) {
        if (s->pipeline->shortfall)
            nb_warn("llama.cpp only approximates this tokenizer, and may give other tokens for %s",
                    s->pipeline->shortfall);
        add_vocabulary(header, s);
        *start_token = find_start_token(s);
        nb_gguf_add_flag(header, KEY "add_bos_token", *start_token >= 0);
        nb_gguf_add_flag(header, KEY "add_eos_token", false);
        add_role(header, s, KEY "bos_token_id",
                 *start_token >= 0 ? *start_token : find_named(s, "bos_token"));
        add_role(header, s, KEY "unknown_token_id", find_named(s, "unk_token"));
        add_role(header, s, KEY "padding_token_id", find_named(s, "pad_token"));
    }
    nb_post_processor_free(&s->post_processor);
    nb_bpe_free(&s->bpe);
    free(s);
    return ok;
}
