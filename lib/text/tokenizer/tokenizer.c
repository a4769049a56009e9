/* Text becomes tokens in this order: raw added tokens are cut out, each segment between them is
 * normalized, normalized added tokens are cut out, the rest is split into words, and BPE joins the
 * characters of each word. Every stage is a file in tokenizer/. */
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/wording.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizer.h"

/* Keeps positions within 32 bits, however the stages lengthen the text. */
enum { MAX_TEXT_BYTES = 64 << 20 };

struct nb_tokenizer {
    nb_added_tokens added;
    nb_normalizer normalizer;
    nb_pre_tokenizer pre_tokenizer;
    nb_bpe bpe;
    nb_post_processor post_processor;
    nb_decoder decoder;
    int32_t end_token;
};

/* "truncation" and "padding" are left over from whoever saved the file, and are ignored. */
static bool read_components(nb_tokenizer *t, const json_t *file, const nb_token_files *files,
                            nb_error *err)
{
    return nb_bpe_read(&t->bpe, nb_json_get(file, "model"), err) &&
           nb_normalizer_read(&t->normalizer, nb_json_get(file, "normalizer"), err) &&
           nb_pre_tokenizer_read(&t->pre_tokenizer, nb_json_get(file, "pre_tokenizer"), err) &&
           nb_post_processor_read(&t->post_processor, nb_json_get(file, "post_processor"), err) &&
           nb_decoder_read(&t->decoder, nb_json_get(file, "decoder"), err) &&
           nb_added_tokens_read(&t->added, nb_json_get(file, "added_tokens"), files,
                                &t->bpe.vocabulary, &t->normalizer, err);
}

static bool read_tokenizer_json(nb_tokenizer *tokenizer, const char *folder,
                                const nb_token_files *files, nb_error *err)
{
    char *path = nb_format("%s/tokenizer.json", folder);
    bool ok = nb_path_exists(path) ||
              nb_fail(err,
                      "%s has no tokenizer.json; copy it from the model's repository, or write it "
                      "with transformers: AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)",
                      folder);
    json_t *file = ok ? nb_json_read(path, 0, err) : NULL;
    nb_token_files_restore_pattern(files, file);
    ok = file && (read_components(tokenizer, file, files, err) || nb_fail_at(err, "%s", path));
    json_decref(file);
    free(path);
    return ok;
}

/* `content` may be NULL. */
static bool set_end_token(nb_tokenizer *tokenizer, const char *content, nb_error *err)
{
    tokenizer->end_token = content ? nb_tokenizer_find(tokenizer, content) : NB_NO_TOKEN;
    return !content || tokenizer->end_token != NB_NO_TOKEN ||
           nb_fail(err, "the eos_token \"%.40s\" is not in tokenizer.json; name a token that is",
                   content);
}

nb_tokenizer *nb_tokenizer_load(const char *folder, nb_error *err)
{
    return nb_tokenizer_load_with(folder, (nb_list){0}, err);
}

nb_tokenizer *nb_tokenizer_load_with(const char *folder, nb_list more, nb_error *err)
{
    nb_tokenizer *tokenizer = nb_alloc(1, sizeof *tokenizer);
    nb_token_files files;
    bool ok = nb_token_files_read(&files, folder, err);
    for (size_t i = 0; i < more.count; i++)
        json_array_append_new(files.further,
                              json_pack("{ss sb}", "content", more.items[i], "special", true));
    ok = ok && read_tokenizer_json(tokenizer, folder, &files, err) &&
         set_end_token(tokenizer, nb_json_text(files.names, "eos_token"), err);
    nb_token_files_free(&files);
    if (ok)
        return tokenizer;
    nb_tokenizer_free(tokenizer);
    return NULL;
}

void nb_tokenizer_free(nb_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    nb_added_tokens_free(&tokenizer->added);
    nb_pre_tokenizer_free(&tokenizer->pre_tokenizer);
    nb_bpe_free(&tokenizer->bpe);
    nb_post_processor_free(&tokenizer->post_processor);
    free(tokenizer);
}

int32_t nb_tokenizer_id_count(const nb_tokenizer *tokenizer)
{
    const nb_added_tokens *added = &tokenizer->added;
    int32_t after_added = added->count > 0 ? added->tokens[added->count - 1].id + 1 : 0;
    return NB_MAX(after_added, tokenizer->bpe.vocabulary.id_count);
}

int32_t nb_tokenizer_find(const nb_tokenizer *tokenizer, const char *text)
{
    const nb_added_token *added = nb_added_token_with_content(&tokenizer->added, text);
    return added ? added->id : nb_vocabulary_find(&tokenizer->bpe.vocabulary, text, strlen(text));
}

json_t *nb_tokenizer_list_added(const nb_tokenizer *tokenizer)
{
    json_t *list = json_array();
    for (size_t i = 0; i < tokenizer->added.count; i++) {
        const nb_added_token *t = &tokenizer->added.tokens[i];
        json_array_append_new(list, json_pack("{si ss sb sb sb sb sb}", "id", t->id, "content",
                                              t->content, "single_word", false, "lstrip", t->lstrip,
                                              "rstrip", t->rstrip, "normalized", t->is_normalized,
                                              "special", t->is_special));
    }
    return list;
}

int32_t nb_tokenizer_end_token(const nb_tokenizer *tokenizer)
{
    return tokenizer->end_token;
}

const char *nb_tokenizer_added_text(const nb_tokenizer *tokenizer, int32_t id)
{
    const nb_added_token *added = nb_added_token_with_id(&tokenizer->added, id);
    return added ? added->content : NULL;
}

bool nb_tokenizer_is_special(const nb_tokenizer *tokenizer, int32_t id)
{
    const nb_added_token *added = nb_added_token_with_id(&tokenizer->added, id);
    return added && added->is_special;
}

/* All that changes while one text is encoded. */
typedef struct {
    const nb_tokenizer *tokenizer;
    nb_normalizer_scratch normalizer;
    nb_pre_tokenizer_run pre_tokenizer;
    nb_bpe_run bpe;
} encoding;

typedef bool piece_encoder(encoding *e, nb_piece piece, nb_error *err);

/* Emits the trie's tokens, and gives the text between them to `encode_rest`. */
static bool cut_out_added_tokens(encoding *e, const nb_trie *trie, nb_piece piece,
                                 piece_encoder *encode_rest, nb_error *err)
{
    nb_added_token_search search = {.trie = trie, .piece = piece};
    for (;;) {
        nb_added_token_match match = nb_added_token_next(&search);
        if (match.before.size > 0 && !encode_rest(e, match.before, err))
            return false;
        if (match.id == NB_NO_TOKEN)
            return true;
        nb_bpe_run_emit(&e->bpe, match.id, match.mark);
    }
}

static bool encode_word(void *context, nb_piece word, nb_error *err)
{
    encoding *e = context;
    return nb_bpe_encode(&e->tokenizer->bpe, &e->bpe, word, err);
}

static bool encode_plain_text(encoding *e, nb_piece piece, nb_error *err)
{
    return nb_pre_tokenize(&e->tokenizer->pre_tokenizer, &e->pre_tokenizer, piece, err);
}

static bool encode_segment(encoding *e, nb_piece segment, nb_error *err)
{
    nb_piece normalized = nb_normalize(&e->tokenizer->normalizer, &e->normalizer, segment);
    return cut_out_added_tokens(e, &e->tokenizer->added.normalized, normalized, encode_plain_text,
                                err);
}

static void emit_all(encoding *e, const nb_tokens *tokens)
{
    for (size_t i = 0; i < tokens->count; i++)
        nb_bpe_run_emit(&e->bpe, tokens->ids[i], 0);
}

static bool check_text(const char *text, size_t size_bytes, nb_error *err)
{
    if (size_bytes > MAX_TEXT_BYTES)
        return nb_fail(err, "the text is longer than the limit of %s; split it",
                       nb_bytes_text(MAX_TEXT_BYTES).text);
    size_t valid_bytes = nb_utf8_valid_size(text, size_bytes);
    return valid_bytes == size_bytes ||
           nb_fail(err, "the text is not UTF-8 at byte %zu; convert it to UTF-8", valid_bytes + 1);
}

bool nb_tokenizer_encode_marked(const nb_tokenizer *tokenizer, nb_tokens *out,
                                nb_buffer *token_marks, const char *text, const uint8_t *marks,
                                size_t size_bytes, bool add_special_tokens, nb_error *err)
{
    if (!check_text(text, size_bytes, err))
        return false;
    encoding e = {.tokenizer = tokenizer,
                  .pre_tokenizer = {.sink = encode_word, .sink_context = &e},
                  .bpe = {.tokens = out, .token_marks = token_marks}};
    nb_piece whole = {text, marks, size_bytes, .is_first = true};

    if (add_special_tokens)
        emit_all(&e, &tokenizer->post_processor.before);
    bool ok = size_bytes == 0 ||
              cut_out_added_tokens(&e, &tokenizer->added.raw, whole, encode_segment, err);
    if (add_special_tokens)
        emit_all(&e, &tokenizer->post_processor.after);

    nb_normalizer_scratch_free(&e.normalizer);
    nb_pre_tokenizer_run_free(&e.pre_tokenizer);
    nb_bpe_run_free(&e.bpe);
    return ok;
}

bool nb_tokenizer_encode(const nb_tokenizer *tokenizer, nb_tokens *out, const char *text,
                         size_t size_bytes, bool add_special_tokens, nb_error *err)
{
    uint8_t *no_marks = nb_alloc(size_bytes, 1);
    nb_buffer token_marks = {0};
    bool ok = nb_tokenizer_encode_marked(tokenizer, out, &token_marks, text, no_marks, size_bytes,
                                         add_special_tokens, err);
    nb_buffer_free(&token_marks);
    free(no_marks);
    return ok;
}

static nb_spelling spelling_of(const nb_tokenizer *tokenizer, int32_t id, bool skip_special_tokens)
{
    const nb_added_token *added = nb_added_token_with_id(&tokenizer->added, id);
    if (!added)
        return nb_vocabulary_spelling(&tokenizer->bpe.vocabulary, id);
    if (added->is_special && skip_special_tokens)
        return (nb_spelling){0};
    return (nb_spelling){added->content, strlen(added->content)};
}

void nb_tokenizer_decode(const nb_tokenizer *tokenizer, nb_buffer *out, const int32_t *ids,
                         size_t count, bool skip_special_tokens)
{
    nb_spelling *spellings = nb_alloc(count, sizeof *spellings);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        spellings[kept] = spelling_of(tokenizer, ids[i], skip_special_tokens);
        kept += spellings[kept].text != NULL;
    }
    nb_decode(&tokenizer->decoder, out, spellings, kept);
    free(spellings);
}

bool nb_tokenizer_is_blank(const nb_tokenizer *tokenizer, int32_t id)
{
    nb_buffer text = {0};
    nb_buffer_append_text(&text, "");
    nb_tokenizer_decode(tokenizer, &text, &id, 1, false);
    bool is_blank = strspn(text.data, " \t\r\n") == text.size;
    nb_buffer_free(&text);
    return is_blank;
}

size_t nb_tokenizer_count_surplus_start(const nb_tokenizer *tokenizer, const nb_tokens *tokens)
{
    const nb_tokens *added = &tokenizer->post_processor.before;
    size_t surplus = 0;
    for (size_t i = 1; added->count == 1 && i < tokens->count; i++) {
        if (tokens->ids[i] == added->ids[0])
            surplus = i;
        else if (!nb_tokenizer_is_blank(tokenizer, tokens->ids[i]))
            break;
    }
    return surplus;
}

bool nb_tokenizer_encode_text(const nb_tokenizer *tokenizer, nb_tokens *out, const char *text,
                              size_t size_bytes, nb_error *err)
{
    nb_tokens all = {0};
    bool ok = nb_tokenizer_encode(tokenizer, &all, text, size_bytes, true, err);
    for (size_t i = nb_tokenizer_count_surplus_start(tokenizer, &all); i < all.count; i++)
        nb_tokens_push(out, all.ids[i]);
    nb_tokens_free(&all);
    return ok;
}
