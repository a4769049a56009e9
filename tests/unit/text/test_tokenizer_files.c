/* Loading a tokenizer: its end token, and files that are unsupported or damaged. */
#include <stdio.h>

#include "fixture.h"

#define SPLIT(regex)                                                                           \
    "{'pre_tokenizer': {'type': 'Split', 'behavior': 'Isolated', 'pattern': {'Regex': '" regex \
    "'}}}"

static const struct {
    const char *changes, *words;
} refusals[] = {
    {"{'model': {'type': 'Unigram'}}", "the model type Unigram is not supported"},
    {"{'model': {'dropout': 0.1}}", "dropout"},
    {"{'model': {'continuing_subword_prefix': '##'}}", "continuing_subword_prefix"},
    {"{'model': {'end_of_word_suffix': '</w>'}}", "end_of_word_suffix"},
    {"{'model': null}", "the BPE model is missing"},
    {"{'model': {'vocab': []}}", "the vocab"},
    {"{'model': {'vocab': {'zz': 4000000000}}}", "the id of the token \"zz\""},
    {"{'model': {'vocab': {'zz': 5}}}", "a second token with the id 5"},
    {"{'model': {'merges': ['o o', 'z z']}}", "merge 2"},
    {"{'normalizer': {'type': 'Lowercase'}}", "the normalizer Lowercase"},
    {"{'normalizer': {'type': 'Replace', 'pattern': {'Regex': ' +'}}}", "Replace with a Regex"},
    {"{'normalizer': {'type': 'Prepend', 'prepend': 'ab'}}", "not one character"},
    {"{'pre_tokenizer': {'type': 'Whitespace'}}", "the pre-tokenizer Whitespace"},
    {"{'pre_tokenizer': {'type': 'Split', 'behavior': 'Doubled'}}", "behavior Doubled"},
    {"{'pre_tokenizer': {'type': 'Split', 'behavior': 'Removed'}}", "the pattern of Split"},
    {"{'pre_tokenizer': {'type': 'Metaspace', 'replacement': '_', 'prepend_scheme': 'last'}}",
     "prepend_scheme last"},
    {SPLIT("(a"), "missing closing parenthesis"},
    {SPLIT("a*"), "matches an empty text"},
    {SPLIT("\\\\w+"), "\\w"},
    {SPLIT("\\\\p{Han}"), "\\p{Han}"},
    {SPLIT("a\\\\"), "the escape"},
    {SPLIT("[a-z&&[^b]]"), "a class within a class"},
    {"{'post_processor': {'type': 'RobertaProcessing'}}", "the post-processor RobertaProcessing"},
    {"{'post_processor': {'single': []}}", "holds the text 0 times"},
    {"{'decoder': {'type': 'WordPiece'}}", "the decoder WordPiece"},
    {"{'decoder': {'decoders': [{'type': 'Fuse'}, {'type': 'ByteFallback'}]}}",
     "ByteFallback after Fuse"},
    {"{'added_tokens': [{'id': 2, 'content': '</s>', 'single_word': true}]}", "single_word"},
    {"{'added_tokens': [{'id': 7, 'content': '</s>'}]}", "would have the id 2"},
};

START_TEST(what_is_unsupported_is_refused_by_name)
{
    write_tokenizer(BYTE_FALLBACK, refusals[_i].changes);
    nb_error err;
    ASSERT_REFUSED(nb_tokenizer_load(".", &err), err, refusals[_i].words);
    ck_assert_ptr_nonnull(strstr(err.message, "tokenizer.json"));
}
END_TEST

START_TEST(a_folder_without_tokenizer_json_gets_the_remedy)
{
    nb_test_write("model/tokenizer.model", "sentencepiece");
    nb_error err;
    ASSERT_REFUSED(nb_tokenizer_load("model", &err), err, "model has no tokenizer.json");
    ck_assert_ptr_nonnull(strstr(err.message, "save_pretrained"));
}
END_TEST

static int32_t end_token_now(void)
{
    nb_error err;
    nb_tokenizer *tokenizer = nb_tokenizer_load(".", &err);
    ASSERT_OK(tokenizer, err);
    int32_t end_token = nb_tokenizer_end_token(tokenizer);
    nb_tokenizer_free(tokenizer);
    return end_token;
}

START_TEST(the_end_token_comes_from_the_files_beside_it)
{
    write_tokenizer(BYTE_LEVEL, "{}");
    ck_assert_int_eq(remove("tokenizer_config.json"), 0);
    ck_assert_int_eq(end_token_now(), -1);

    write_json_text("tokenizer_config.json",
                    "{'eos_token': null, 'model_max_length': 1000000000000000019884624838656}");
    write_json_text("special_tokens_map.json", "{'eos_token': {'content': '</s>'}}");
    ck_assert_int_eq(end_token_now(), END_TOKEN);

    /* As in transformers, the map wins unless the config is of the kind that replaced it. */
    write_json_text("tokenizer_config.json", "{'eos_token': '<unk>'}");
    ck_assert_int_eq(end_token_now(), END_TOKEN);
    write_json_text("tokenizer_config.json", "{'eos_token': '<unk>', 'added_tokens_decoder': {}}");
    ck_assert_int_eq(end_token_now(), UNKNOWN_TOKEN);

    nb_error err;
    write_json_text("tokenizer_config.json", "{'added_tokens_decoder': {}}");
    write_json_text("special_tokens_map.json", "{'eos_token': '<end>'}");
    ASSERT_REFUSED(nb_tokenizer_load(".", &err), err, "\"<end>\" is not in tokenizer.json");
    write_json_text("tokenizer_config.json", "{'eos_token': ");
    ASSERT_REFUSED(nb_tokenizer_load(".", &err), err, "tokenizer_config.json is not valid JSON");
}
END_TEST

typedef struct {
    json_t *file;
    json_t *wrong_values;
    int loaded_count, refused_count;
} damage_trial;

static void try_file(damage_trial *trial)
{
    ck_assert_int_eq(json_dump_file(trial->file, "tokenizer.json", 0), 0);
    nb_error err = {0};
    nb_tokenizer *tokenizer = nb_tokenizer_load(".", &err);
    if (!tokenizer) {
        ck_assert_ptr_nonnull(strstr(err.message, "tokenizer.json"));
        trial->refused_count++;
        return;
    }
    const char *text = "<s> football é\n</s>";
    nb_tokens tokens = {0};
    nb_buffer back = {0};
    nb_tokenizer_encode(tokenizer, &tokens, text, strlen(text), true, &err);
    nb_tokenizer_decode(tokenizer, &back, tokens.ids, tokens.count, false);
    nb_buffer_free(&back);
    nb_tokens_free(&tokens);
    nb_tokenizer_free(tokenizer);
    trial->loaded_count++;
}

static void set_member(json_t *parent, const char *key, size_t index, json_t *value)
{
    ck_assert_int_eq(
        key ? json_object_set(parent, key, value) : json_array_set(parent, index, value), 0);
}

/* Tries the file with each wrong value in the place of each of the first values below `parent`. */
static void damage_below(damage_trial *trial, json_t *parent)
{
    size_t count = NB_MIN(json_object_size(parent) + json_array_size(parent), 8);
    void *member = json_object_iter(parent);
    for (size_t i = 0; i < count; i++, member = json_object_iter_next(parent, member)) {
        const char *key = json_object_iter_key(member);
        json_t *value = json_incref(key ? json_object_get(parent, key) : json_array_get(parent, i));
        for (size_t k = 0; k < json_array_size(trial->wrong_values); k++) {
            set_member(parent, key, i, json_array_get(trial->wrong_values, k));
            try_file(trial);
        }
        set_member(parent, key, i, value);
        damage_below(trial, value);
        json_decref(value);
    }
}

START_TEST(a_damaged_file_never_crashes)
{
    damage_trial trial = {
        .file = tokenizer_json((tokenizer_family)_i, "{}"),
        .wrong_values = json_loads("[null, true, -1, 99999, \"\", \"x\", [], [[]], {}]", 0, NULL)};
    damage_below(&trial, trial.file);
    ck_assert_int_gt(trial.loaded_count, 50);
    ck_assert_int_gt(trial.refused_count, 50);
    json_decref(trial.wrong_values);
    json_decref(trial.file);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, what_is_unsupported_is_refused_by_name, 0, NB_COUNT(refusals));
    tcase_add_test(tests, a_folder_without_tokenizer_json_gets_the_remedy);
    tcase_add_test(tests, the_end_token_comes_from_the_files_beside_it);
    tcase_add_loop_test(tests, a_damaged_file_never_crashes, BYTE_LEVEL, BYTE_FALLBACK + 1);
}
