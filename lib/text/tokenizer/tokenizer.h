/* A tokenizer.json BPE tokenizer, byte-level or byte-fallback. It gives the ids that the tokenizers
 * library gives, and refuses by name any component that it lacks. Immutable, so thread-safe. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/json.h"
#include "base/list.h"
#include "text/tokenizer/tokens.h"

typedef struct nb_tokenizer nb_tokenizer;

/* Reads tokenizer.json, and the end token and further added tokens from the files beside it. */
nb_tokenizer *nb_tokenizer_load(const char *folder, nb_error *err);
/* The same with more special tokens, in UTF-8, which take the ids after all of its own. */
nb_tokenizer *nb_tokenizer_load_with(const char *folder, nb_list more, nb_error *err);
void nb_tokenizer_free(nb_tokenizer *tokenizer); /* accepts NULL */

/* One above the highest id. */
int32_t nb_tokenizer_id_count(const nb_tokenizer *tokenizer);
/* The id of the added token, or else of the vocabulary's, that is spelt so; or -1. */
int32_t nb_tokenizer_find(const nb_tokenizer *tokenizer, const char *text);
/* All the added tokens, as tokenizer.json lists them. The caller releases the array. */
json_t *nb_tokenizer_list_added(const nb_tokenizer *tokenizer);
/* The id of eos_token, or -1 if the tokenizer's files name none. */
int32_t nb_tokenizer_end_token(const nb_tokenizer *tokenizer);
/* The text of an added token, or NULL for any other id. Borrowed. */
const char *nb_tokenizer_added_text(const nb_tokenizer *tokenizer, int32_t id);
bool nb_tokenizer_is_special(const nb_tokenizer *tokenizer, int32_t id);
/* Whether the token stands for nothing but spaces and line ends. */
bool nb_tokenizer_is_blank(const nb_tokenizer *tokenizer, int32_t id);

/* Appends the ids of UTF-8 text, which may hold NULs. `add_special_tokens` adds what the
 * tokenizer's post-processor puts around a text, such as a start token. */
bool nb_tokenizer_encode(const nb_tokenizer *tokenizer, nb_tokens *out, const char *text,
                         size_t size_bytes, bool add_special_tokens, nb_error *err);

/* The same, and tells which tokens came from which part of the text. marks[size_bytes] is 1 for
 * the bytes of interest and 0 for the rest. Appends a byte for each token to token_marks: 1 if the
 * token holds anything that was made from a marked byte, however the text was normalized.
 * Whitespace that an added token swallows does not count, and the post-processor's tokens get 0.
 * Refuses a marked character that the vocabulary lacks. */
bool nb_tokenizer_encode_marked(const nb_tokenizer *tokenizer, nb_tokens *out,
                                nb_buffer *token_marks, const char *text, const uint8_t *marks,
                                size_t size_bytes, bool add_special_tokens, nb_error *err);

/* A text that went through a chat template elsewhere often spells out the start token that the
 * post-processor adds. Gives how many tokens to drop from the front, so that one is left. */
size_t nb_tokenizer_count_surplus_start(const nb_tokenizer *tokenizer, const nb_tokens *tokens);
/* Appends the ids of a whole text, with the post-processor's tokens but without that surplus. */
bool nb_tokenizer_encode_text(const nb_tokenizer *tokenizer, nb_tokens *out, const char *text,
                              size_t size_bytes, nb_error *err);

/* Appends valid UTF-8, with U+FFFD for broken characters. Ids outside the vocabulary give nothing.
 */
void nb_tokenizer_decode(const nb_tokenizer *tokenizer, nb_buffer *out, const int32_t *ids,
                         size_t count, bool skip_special_tokens);
