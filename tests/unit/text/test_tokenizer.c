/* Encoding and decoding, on tokenizers small enough to follow by eye. */
#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/random.h"
#include "fixture.h"
#include "text/tokenizer/nfc.h"

#define METASPACE(options)                                                                         \
    "{'normalizer': null, 'pre_tokenizer': {'type': 'Metaspace', 'replacement': '▁', " options "}" \
    "}"
#define BEFORE_BYTES(stage)                                               \
    "{'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [" stage "," \
    " {'type': 'ByteLevel', 'add_prefix_space': false, 'use_regex': false}]}}"
#define SPLIT(regex) \
    BEFORE_BYTES("{'type': 'Split', 'behavior': 'Isolated', 'pattern': {'Regex': '" regex "'}}")
#define SPLIT_AT(string, behavior, invert)                                         \
    BEFORE_BYTES("{'type': 'Split', 'behavior': '" behavior "', 'invert': " invert \
                 ", 'pattern': {'String': '" string "'}}")
#define END_TOKEN_WITH(options) "{'added_tokens': [{'id': 2, 'content': '</s>', " options "}]}"
#define FFFD NB_REPLACEMENT_CHARACTER

static nb_tokens encode(const nb_tokenizer *tokenizer, const char *text, size_t size_bytes)
{
    nb_error err;
    nb_tokens tokens = {0};
    ASSERT_OK(nb_tokenizer_encode(tokenizer, &tokens, text, size_bytes, false, &err), err);
    return tokens;
}

static const struct {
    tokenizer_family family;
    const char *changes, *text, *tokens;
} encodings[] = {
    /* BPE: the best rule first, and its leftmost pair */
    {BYTE_LEVEL, "{}", "", ""},
    {BYTE_LEVEL, "{}", "football", "foo|tball"},
    {BYTE_LEVEL, "{}", "abc", "a|bc"},
    {BYTE_LEVEL, "{}", "ooo", "oo|o"},
    {BYTE_LEVEL, "{'model': {'vocab': {'cab': 269}}}", "cab", "c|ab"},
    {BYTE_LEVEL, "{'model': {'vocab': {'cab': 269}, 'ignore_merges': true}}", "cab", "cab"},
    /* characters without a token */
    {BYTE_FALLBACK, "{}", "aé", "▁a|<0xC3>|<0xA9>"},
    {BYTE_FALLBACK, "{'model': {'byte_fallback': false}}", "oéèo", "▁|o|<unk>|o"},
    {BYTE_FALLBACK, "{'model': {'byte_fallback': false, 'fuse_unk': false}}", "éè",
     "▁|<unk>|<unk>"},
    {BYTE_FALLBACK, "{'model': {'byte_fallback': false, 'unk_token': null}}", "oéo", "▁|oo"},
    /* pre-tokenizers */
    {BYTE_LEVEL, "{}", "a   a\né", "a|ĠĠ|Ġa|Ċ|Ã|©"},
    {BYTE_LEVEL, "{'pre_tokenizer': {'add_prefix_space': true}}", "a a", "Ġa|Ġa"},
    {BYTE_LEVEL, SPLIT("o"), "fooball", "f|o|o|ball"},
    {BYTE_LEVEL, SPLIT("\\\\sa"), "  a", "Ġ|Ġa"},
    {BYTE_LEVEL, SPLIT("\\\\so"), "\u180eoo", "á|ł|İ|oo"}, /* which is no space */
    {BYTE_FALLBACK, METASPACE("'prepend_scheme': 'first', 'split': false"), "a</s>a  b",
     "▁a|</s>|a|▁▁|b"},
    {BYTE_FALLBACK, METASPACE("'prepend_scheme': 'first', 'split': false"), "<s>a", "<s>|a"},
    {BYTE_FALLBACK, METASPACE("'prepend_scheme': 'always'"), " a</s>a  b", "▁a|</s>|▁a|▁|▁|b"},
    {BYTE_FALLBACK, METASPACE("'add_prefix_space': false"), "a a", "a|▁a"},
    /* normalizers */
    {BYTE_FALLBACK, "{}", "a</s>a b", "▁a|</s>|▁a|▁|b"},
    {BYTE_LEVEL, "{'normalizer': {'type': 'NFC'}}", "e\u0301", "Ã|©"},
    /* what a split does with its delimiters */
    {BYTE_LEVEL, SPLIT_AT("l", "Removed", "false"), "oolool", "oo|oo"},
    {BYTE_LEVEL, SPLIT_AT("l", "Removed", "true"), "ball", "l|l"},
    {BYTE_LEVEL, SPLIT_AT("l", "Contiguous", "false"), "ball", "b|a|ll"},
    {BYTE_LEVEL, SPLIT_AT("a", "MergedWithPrevious", "false"), "o ab", "o|Ġa|b"},
    {BYTE_LEVEL, SPLIT_AT("a", "MergedWithNext", "false"), "o ab", "o|Ġ|ab"},
    {BYTE_LEVEL, SPLIT_AT(".", "Isolated", "false"), "oo.oo", "oo|.|oo"},
    /* added tokens */
    {BYTE_LEVEL, "{}", "o</s>o<s", "o|</s>|o|<|s"},
    {BYTE_LEVEL, END_TOKEN_WITH("'rstrip': true"), "a </s> \u3000\na", "a|Ġ|</s>|a"},
    {BYTE_LEVEL, END_TOKEN_WITH("'lstrip': true"), "a\u3000 </s> a", "a|</s>|Ġa"},
    {BYTE_FALLBACK, END_TOKEN_WITH("'normalized': true"), "a </s>", "▁a|</s>"},
    {BYTE_FALLBACK, END_TOKEN_WITH("'normalized': true"), "a</s>", "▁a|<0x3C>|<0x2F>|s|<0x3E>"},
    {BYTE_LEVEL,
     "{'added_tokens': [{'id': 269, 'content': 'xy'}, {'id': 270, 'content': 'xyz'},"
     " {'id': 271, 'content': 'yzzz'}]}",
     "xyzzzxy", "xyz|z|z|xy"},
};

START_TEST(text_gives_the_expected_tokens)
{
    nb_tokenizer *tokenizer = load_tokenizer(encodings[_i].family, encodings[_i].changes);
    nb_tokens tokens = encode(tokenizer, encodings[_i].text, strlen(encodings[_i].text));
    ck_assert_str_eq(spell(tokens.ids, NULL, tokens.count), encodings[_i].tokens);
    nb_tokens_free(&tokens);
    nb_tokenizer_free(tokenizer);
}
END_TEST

START_TEST(the_configs_pattern_beats_the_files)
{
    write_tokenizer(BYTE_LEVEL, SPLIT("o"));
    write_json_text("tokenizer_config.json", "{'pretokenize_regex': 'l'}");
    nb_error err;
    nb_tokenizer *tokenizer = nb_tokenizer_load(".", &err);
    ASSERT_OK(tokenizer, err);
    nb_tokens tokens = encode(tokenizer, "ooll", 4);
    ck_assert_str_eq(spell(tokens.ids, NULL, tokens.count), "oo|l|l");
    nb_tokens_free(&tokens);
    nb_tokenizer_free(tokenizer);
}
END_TEST

START_TEST(special_tokens_are_added_only_on_request)
{
    nb_tokenizer *tokenizer = load_tokenizer(BYTE_FALLBACK, "{}");
    nb_tokens tokens = encode(tokenizer, "a", 1);
    nb_error err;
    ASSERT_OK(nb_tokenizer_encode(tokenizer, &tokens, "a", 1, true, &err), err);
    ck_assert_str_eq(spell(tokens.ids, NULL, tokens.count), "▁a|<s>|▁a");
    nb_tokens_free(&tokens);
    nb_tokenizer_free(tokenizer);
}
END_TEST

/* Few characters, so that they meet: combining ones of several classes, Hangul, and vowel signs
 * that fuse although they are starters. */
static void append_random_text(nb_buffer *text, nb_random *random)
{
    static const int32_t alphabet[] = {0,      ' ',    '\n',   'a',    'e',    'l',    'o',
                                       '7',    0xe9,   0x301,  0x323,  0x327,  0x344,  0x9c7,
                                       0x9be,  0x958,  0x1100, 0x1161, 0x11a8, 0xac00, 0x1e69,
                                       0x212b, 0x4f60, 0xf73,  0x1f82, 0x1f600};
    for (uint64_t left = 1 + nb_random_below(random, 12); left > 0; left--) {
        nb_character next =
            nb_utf8_character(alphabet[nb_random_below(random, NB_COUNT(alphabet))]);
        nb_buffer_append(text, next.bytes, next.size);
    }
}

START_TEST(decoding_undoes_encoding)
{
    nb_tokenizer *tokenizer = load_tokenizer((tokenizer_family)_i, "{}");
    nb_random random = nb_random_start(1, NB_RANDOM_SYNTHETIC, 0);
    for (int round = 0; round < 1000; round++) {
        nb_buffer text = {0}, back = {0};
        append_random_text(&text, &random);
        nb_tokens tokens = encode(tokenizer, text.data, text.size);
        nb_tokenizer_decode(tokenizer, &back, tokens.ids, tokens.count, false);
        ck_assert_uint_eq(back.size, text.size);
        ck_assert_mem_eq(back.data, text.data, text.size);
        nb_tokens_free(&tokens);
        nb_buffer_free(&back);
        nb_buffer_free(&text);
    }
    nb_tokenizer_free(tokenizer);
}
END_TEST

static nb_rewrite nfc_of(const char *text, size_t size_bytes)
{
    uint8_t *marks = nb_alloc(size_bytes, 1);
    nb_rewrite out = {0};
    nb_rewrite_nfc(&out, (nb_piece){.text = text, .marks = marks, .size = size_bytes});
    free(marks);
    return out;
}

START_TEST(nfc_equals_utf8procs_whole_string_call)
{
    nb_random random = nb_random_start(2, NB_RANDOM_SYNTHETIC, 0);
    for (int round = 0; round < 10000; round++) {
        nb_buffer text = {0};
        append_random_text(&text, &random);
        uint8_t *expected;
        utf8proc_ssize_t size = utf8proc_map((uint8_t *)text.data, (utf8proc_ssize_t)text.size,
                                             &expected, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
        nb_rewrite out = nfc_of(text.data, text.size);
        ck_assert_msg(out.text.size == (size_t)size && out.marks.size == out.text.size &&
                          memcmp(out.text.data, expected, out.text.size) == 0,
                      "round %d differs", round);
        nb_rewrite_free(&out);
        free(expected);
        nb_buffer_free(&text);
    }
}
END_TEST

START_TEST(nfc_keeps_the_vowel_below_the_trailing_consonants)
{
    const char *text = "\uac00\u11a7";
    nb_rewrite out = nfc_of(text, strlen(text));
    ck_assert_str_eq(out.text.data, text);
    nb_rewrite_free(&out);
}
END_TEST

/* Decodes the tokens of single bytes, after text that must stay as it is. */
static void check_bytes_decode_as(tokenizer_family family, const char *bytes, const char *expected)
{
    nb_tokenizer *tokenizer = load_tokenizer(family, "{}");
    nb_tokens tokens = {0};
    /* The byte-fallback family has a-z among its bytes. */
    for (const char *at = bytes; *at; at++)
        nb_tokens_push(&tokens, 3 + (uint8_t)*at + (family == BYTE_FALLBACK ? 26 : 0));
    nb_buffer text = {0};
    nb_buffer_append_text(&text, " ");
    nb_tokenizer_decode(tokenizer, &text, tokens.ids, tokens.count, false);
    ck_assert_int_eq(text.data[0], ' ');
    ck_assert_str_eq(text.data + 1, expected);
    nb_buffer_free(&text);
    nb_tokens_free(&tokens);
    nb_tokenizer_free(tokenizer);
}

START_TEST(broken_characters_decode_as_replacements)
{
    /* The example of table 3-8 in the Unicode Standard. */
    check_bytes_decode_as(BYTE_LEVEL, "\x61\xf1\x80\x80\xe1\x80\xc2\x62\x80\x63\x80\xbf\x64",
                          "a" FFFD FFFD FFFD "b" FFFD "c" FFFD FFFD "d");
    check_bytes_decode_as(BYTE_LEVEL, "\xed\xa0\x80", FFFD FFFD FFFD);
    check_bytes_decode_as(BYTE_FALLBACK, "\xc3\xa9", "é");
    check_bytes_decode_as(BYTE_FALLBACK, "\xc3\xa9\xc3", FFFD FFFD FFFD);
}
END_TEST

START_TEST(ids_past_the_tokenizer_decode_as_nothing)
{
    nb_tokenizer *tokenizer = load_tokenizer(BYTE_LEVEL, "{}");
    const int32_t ids[] = {START_TOKEN, -1, 3 + 'x', 269, INT32_MAX, END_TOKEN};
    nb_buffer text = {0};
    nb_tokenizer_decode(tokenizer, &text, ids, NB_COUNT(ids), false);
    ck_assert_str_eq(text.data, "<s>x</s>");
    nb_buffer_free(&text);
    nb_tokenizer_decode(tokenizer, &text, ids, NB_COUNT(ids), true);
    ck_assert_str_eq(text.data, "x");
    nb_buffer_free(&text);
    nb_tokenizer_free(tokenizer);
}
END_TEST

static const struct {
    tokenizer_family family;
    const char *changes, *text, *words;
} bad_texts[] = {
    {BYTE_LEVEL, "{}", "caf\xe9", "not UTF-8 at byte 4"},
    {BYTE_LEVEL, "{}", "\xed\xa0\x80", "not UTF-8 at byte 1"},
    {BYTE_FALLBACK, "{'model': {'byte_fallback': false, 'unk_token': '<?>'}}", "é", "U+00E9"},
    {BYTE_LEVEL, SPLIT("(a|aa)+(?=[bc])"), "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!",
     "gave up"},
};

START_TEST(text_that_cannot_be_encoded_is_refused)
{
    nb_tokenizer *tokenizer = load_tokenizer(bad_texts[_i].family, bad_texts[_i].changes);
    const char *text = bad_texts[_i].text;
    nb_error err;
    nb_tokens tokens = {0};
    ASSERT_REFUSED(nb_tokenizer_encode(tokenizer, &tokens, text, strlen(text), true, &err), err,
                   bad_texts[_i].words);
    nb_tokens_free(&tokens);
    nb_tokenizer_free(tokenizer);
}
END_TEST

enum { RULE_COUNT = 12, MAX_RULE_BYTES = 8, WORD_LETTERS = 60 };
typedef char rule_text[MAX_RULE_BYTES]; /* "xy x" */

/* Rules over x and y in any order, so that a join may call for an earlier rule. */
static nb_tokenizer *load_random_rules(rule_text rules[RULE_COUNT], nb_random *random)
{
    static const char *const sides[] = {"x", "y", "xx", "xy", "yx", "yy"};
    json_t *file = tokenizer_json(BYTE_LEVEL, "{}"), *model = json_object_get(file, "model");
    json_t *vocabulary = json_object_get(model, "vocab"), *merges = json_array();
    for (size_t i = 0; i < NB_COUNT(sides) * NB_COUNT(sides); i++) {
        char *token = nb_format("%s%s", sides[i / NB_COUNT(sides)], sides[i % NB_COUNT(sides)]);
        if (!json_object_get(vocabulary, token))
            json_object_set_new(vocabulary, token, json_integer(1000 + (json_int_t)i));
        free(token);
    }
    for (size_t count = 0; count < RULE_COUNT;) {
        const char *left = sides[nb_random_below(random, NB_COUNT(sides))];
        const char *right = sides[nb_random_below(random, NB_COUNT(sides))];
        snprintf(rules[count], MAX_RULE_BYTES, "%s %s", left, right);
        size_t first = 0;
        while (strcmp(rules[first], rules[count]) != 0)
            first++;
        if (first == count)
            json_array_append_new(merges, json_string(rules[count++]));
    }
    json_object_set_new(model, "merges", merges);
    ck_assert_int_eq(json_dump_file(file, "tokenizer.json", 0), 0);
    json_decref(file);
    nb_error err;
    nb_tokenizer *tokenizer = nb_tokenizer_load(".", &err);
    ASSERT_OK(tokenizer, err);
    return tokenizer;
}

/* BPE by its definition, on tokens with a space before and after each. False if no rule fits. */
static bool join_best_pair(char *spaced, rule_text rules[RULE_COUNT])
{
    for (size_t rank = 0; rank < RULE_COUNT; rank++) {
        char *pair = nb_format(" %s ", rules[rank]), *found = strstr(spaced, pair);
        free(pair);
        if (found) {
            char *seam = strchr(found + 1, ' ');
            memmove(seam, seam + 1, strlen(seam));
            return true;
        }
    }
    return false;
}

START_TEST(the_best_rules_leftmost_pair_joins_first)
{
    nb_random random = nb_random_start((uint64_t)_i, NB_RANDOM_SHUFFLE, 0);
    rule_text rules[RULE_COUNT];
    nb_tokenizer *tokenizer = load_random_rules(rules, &random);
    for (int round = 0; round < 50; round++) {
        char word[WORD_LETTERS], expected[2 * WORD_LETTERS + 2] = " ";
        for (size_t i = 0; i < WORD_LETTERS; i++) {
            word[i] = expected[2 * i + 1] = "xy"[nb_random_below(&random, 2)];
            expected[2 * i + 2] = ' ';
        }
        while (join_best_pair(expected, rules))
            continue;
        nb_tokens tokens = encode(tokenizer, word, WORD_LETTERS);
        nb_buffer found = {0};
        for (size_t i = 0; i < tokens.count; i++) {
            nb_buffer_append_text(&found, " ");
            nb_tokenizer_decode(tokenizer, &found, &tokens.ids[i], 1, false);
        }
        nb_buffer_append_text(&found, " ");
        ck_assert_str_eq(found.data, expected);
        nb_buffer_free(&found);
        nb_tokens_free(&tokens);
    }
    nb_tokenizer_free(tokenizer);
}
END_TEST

/* In quadratic time, none of these would end. */
enum { REPEATS = 500000 };
static const struct {
    tokenizer_family family;
    const char *changes, *unit;
    size_t token_count;
} long_words[] = {
    {BYTE_LEVEL, "{}", "oo", REPEATS},
    {BYTE_LEVEL, "{}", "  ", REPEATS},
    {BYTE_LEVEL, SPLIT("(?:ll)+"), "ll", REPEATS}, /* too deep for the JIT's stack */
    {BYTE_LEVEL, "{'normalizer': {'type': 'NFC'}}", "\u0301\u0323", (size_t)4 * REPEATS},
    {BYTE_FALLBACK, "{}", "oo", 1 + REPEATS},
};

START_TEST(a_huge_word_is_encoded)
{
    nb_tokenizer *tokenizer = load_tokenizer(long_words[_i].family, long_words[_i].changes);
    nb_buffer text = {0};
    for (int i = 0; i < REPEATS; i++)
        nb_buffer_append_text(&text, long_words[_i].unit);
    nb_tokens tokens = encode(tokenizer, text.data, text.size);
    ck_assert_uint_eq(tokens.count, long_words[_i].token_count);
    nb_tokens_free(&tokens);
    nb_buffer_free(&text);
    nb_tokenizer_free(tokenizer);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, text_gives_the_expected_tokens, 0, NB_COUNT(encodings));
    tcase_add_test(tests, the_configs_pattern_beats_the_files);
    tcase_add_test(tests, special_tokens_are_added_only_on_request);
    tcase_add_loop_test(tests, decoding_undoes_encoding, BYTE_LEVEL, BYTE_FALLBACK + 1);
    tcase_add_test(tests, nfc_equals_utf8procs_whole_string_call);
    tcase_add_test(tests, nfc_keeps_the_vowel_below_the_trailing_consonants);
    tcase_add_test(tests, broken_characters_decode_as_replacements);
    tcase_add_test(tests, ids_past_the_tokenizer_decode_as_nothing);
    tcase_add_loop_test(tests, text_that_cannot_be_encoded_is_refused, 0, NB_COUNT(bad_texts));
    tcase_add_loop_test(tests, the_best_rules_leftmost_pair_joins_first, 0, 20);
    tcase_add_loop_test(tests, a_huge_word_is_encoded, 0, NB_COUNT(long_words));
}
