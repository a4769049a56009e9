/* Reading data files: what is tolerated, what is refused, and where. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "fixture.h"

static nb_buffer logged;

static void keep_line(void *context, double unix_seconds, const char *text)
{
    (void)unix_seconds;
    nb_buffer_printf(context, "%s\n", text);
}

static void ignore_progress(void *context, const char *label, double fraction, const char *detail)
{
    (void)context, (void)label, (void)fraction, (void)detail;
}

static void listen_to_log(void)
{
    static const nb_log_listener listener = {keep_line, ignore_progress, &logged, NULL};
    nb_log_set_listener(&listener);
}

static bool was_logged(const char *words)
{
    return logged.data && strstr(logged.data, words);
}

static void check_example(const nb_dataset *dataset, int64_t index, int64_t line, int32_t last)
{
    nb_example example = nb_dataset_example(dataset, index);
    ck_assert_int_eq(example.row, index);
    ck_assert_int_eq(example.line, line);
    ck_assert_int_eq(example.tokens[example.length - 1], last);
}

START_TEST(marks_line_ends_and_blank_lines_change_nothing)
{
    nb_dataset_options options = data_options(NULL);
    nb_error err;
    nb_dataset *dataset = load_rows(&options,
                                    "\ufeff\r\n{'input_ids': [1, 5]}\r\n \t\r\n\n"
                                    "\ufeff { 'input_ids' : [1, 6] } \n{'input_ids':[1,7]}",
                                    &err);
    ASSERT_OK(dataset, err);
    ck_assert_int_eq(nb_dataset_count(dataset).row_count, 3);
    check_example(dataset, 0, 2, 5);
    check_example(dataset, 1, 5, 6);
    check_example(dataset, 2, 6, 7);
    nb_dataset_free(dataset);
}
END_TEST

START_TEST(unused_keys_may_hold_anything)
{
    nb_dataset_options options = data_options(NULL);
    nb_error err;
    nb_dataset *dataset =
        load_rows(&options,
                  "{'id': 1, 'input_ids': [1, 0]}\n"
                  "{'id': 'one', 'input_ids': [1, 1], '': null, '\\u0000': 0}\n"
                  "{'id': 123456789012345678901234567890, 'x': 1e999, 'input_ids': [1, 2]}\n"
                  "{'a': NaN, 'b': -Infinity, 'c': [Infinity], 'input_ids': [1, 3]}\n"
                  "{'half': '\\ud83d', 'latin': 'caf\xe9', 'slash': '\\\\', 'input_ids': [1, 4]}\n"
                  "{'input_ids': [1, 5], 'meta': {'input_ids': [9, 9], 'x': ['}]\\'', {}]}}\n"
                  "{'input_ids': [9, 9], 'input\\u005fids': [1, 6]}\n",
                  &err);
    ASSERT_OK(dataset, err);
    ck_assert_int_eq(nb_dataset_count(dataset).example_count, 7);
    for (int32_t i = 0; i < 7; i++)
        check_example(dataset, i, i + 1, i);
    nb_dataset_free(dataset);
}
END_TEST

static const struct {
    const char *row, *words;
} bad_rows[] = {
    {"{'prompt': 'a', 'completion': null}", "\"completion\" is null"},
    {"{'prompt': 'a', 'completion': 4}", "\"completion\" is a number; make it a string"},
    {"{'prompt': 'a', 'answer': 'b'}", "the row has \"prompt\", \"answer\"; give it"},
    {"{}", "the row has no keys"},
    {"{'text': NaN}", "\"text\" is NaN"},
    {"{'text': ['a']}", "\"text\" is a list"},
    {"{'text': 'caf\xe9'}", "\"text\" is not UTF-8"},
    {"{'text': '\\ud83d'}", "\"text\" is not valid JSON"},
    {"{'input_ids': '1 2'}", "\"input_ids\" is a string; make it a list"},
    {"{'input_ids': [1, -2]}", "\"input_ids\"[1] is not a token id"},
    {"{'input_ids': [1, 2.5]}", "\"input_ids\"[1] is not a token id"},
    {"{'input_ids': [1, 4294967297]}", "\"input_ids\"[1] is not a token id"},
    {"{'input_ids': [1, 2], 'labels': [1]}", "\"labels\" has 1 item and \"input_ids\" has 2"},
    {"{'input_ids': [1, 0], 'labels': [1, null]}", "\"labels\"[1] differs"},
    {"{'input_ids': [1, 2, 0], 'attention_mask': [1, 1, 0]}",
     "\"attention_mask\" leaves tokens out"},
    {"{'input_ids': [1, 2, 1], 'completion_mask': [0, 0, 1]}",
     "\"completion_mask\" leaves tokens out"},
    {"{'input_ids': [0, 1, 2], 'labels': [-100, 1, 2], 'attention_mask': [0, 1, 1]}",
     "\"attention_mask\" shows padding before the text"},
    {"['a']", "the row is not a JSON object"},
    {"{'text': 'a'}, 'b': 1}", "more follows"},
    {"{'text': 'a',,}", "the row is not valid JSON at byte 14"},
    {"{'Text': 'a', 'TEXT': 'b'}", "\"TEXT\" and \"Text\" differ"},
    {"{'data': [{'text': 'a'}]}", "the row has no known key, but \"data\" holds a list"},
    {"{'id': 1 'text': 'a'}", "the row is not valid JSON at byte 10"},
    {"{'text' 'a'}", "the row is not valid JSON at byte 9"},
    {"{'text': }", "the row is not valid JSON at byte 10"},
    {"{text: 'a'}", "the row is not valid JSON at byte 2"},
    {"{'text': 'a\nb'}", "the row is not closed"},
};

START_TEST(a_bad_row_is_refused_by_file_line_and_field)
{
    nb_tokenizer *tokenizer = load_tokenizer(BYTE_LEVEL, "{}");
    nb_dataset_options options = data_options(tokenizer);
    char *rows = nb_format("{'text': 'a'}\n\n%s\n{'text': 4}\n", bad_rows[_i].row);
    char *words = nb_format("data.jsonl, line 3: %s", bad_rows[_i].words);
    nb_error err;
    ASSERT_REFUSED(load_rows(&options, rows, &err), err, words);
    free(words);
    free(rows);
    nb_tokenizer_free(tokenizer);
}
END_TEST

START_TEST(a_row_cut_off_anywhere_is_refused)
{
    nb_dataset_options options = data_options(NULL);
    char row[] = "{'input_ids': [1, 2], 'a\\\\': {'b': ['\\'}', 1]}, 'c': true}";
    for (size_t size = strlen(row) - 1; size > 0; size--) {
        row[size] = '\0';
        nb_error err;
        ASSERT_REFUSED(load_rows(&options, row, &err), err, "line 1: the row is not closed");
    }
}
END_TEST

#define BYTES(text) text, sizeof(text) - 1
static const struct {
    const char *content;
    size_t size_bytes;
    const char *words;
} other_formats[] = {
    {BYTES(""), "has no rows"},
    {BYTES("\n \n"), "has no rows"},
    {BYTES("[ ]"), "has no rows"},
    {BYTES("\"prompt\";\"completion\"\r\n"), "has no rows"},
    {BYTES("\x1f\x8b\x08\0"), "line 1: the gzip data is cut short"},
    {BYTES("\xff\xfe\n\0\0\xd8{\0"), "line 2: the text is not valid UTF-16LE"},
    {BYTES("{\0}\0\n\0"), "no byte-order mark; save it as UTF-8"},
    {BYTES("\0a\0b\0\n"), "iconv -f UTF-16LE -t UTF-8"},
    /* No module lies beside this program. */
    {BYTES("PAR1\x15\x04"), "is a Parquet file, and the module that reads those cannot be loaded"},
    {BYTES("ARROW1\0\0"), "is an Arrow file"},
    {BYTES("\xff\xff\xff\xff\x78\0"), "run `make arrow`"},
    {BYTES("\x28\xb5\x2f\xfd"), "zstd -dc 'data.jsonl' > unpacked"},
    {BYTES("PK\x03\x04"), "spreadsheet"},
    {BYTES("version https://git-lfs"), "git lfs pull"},
};

START_TEST(another_format_is_refused_by_name)
{
    nb_dataset_options options = data_options(NULL);
    nb_error err;
    ASSERT_OK(nb_write_file(options.paths.items[0], other_formats[_i].content,
                            other_formats[_i].size_bytes, 0666, &err),
              err);
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, other_formats[_i].words);
}
END_TEST

/* Cyrillic in UTF-16 is valid UTF-8 as well, and has its first zero byte only at a space. */
START_TEST(plain_text_with_zero_bytes_is_refused)
{
    nb_dataset_options options = data_options(NULL);
    options.paths = NB_LIST("data.txt");
    nb_error err;
    ASSERT_OK(nb_write_file("data.txt", BYTES("\x14\x04\x30\x04 \0\x14\x04"), 0666, &err), err);
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, "line 1: the line has a zero byte");
}
END_TEST

START_TEST(a_path_that_is_no_data_file_is_refused)
{
    nb_dataset_options options = data_options(NULL);
    nb_error err;
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, "cannot read data.jsonl");
    options.paths = NB_LIST(".");
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, "is a folder");
}
END_TEST

START_TEST(an_endless_line_is_refused_after_earlier_faults)
{
    nb_dataset_options options = data_options(NULL);
    nb_error err;
    write_json_text(options.paths.items[0], "{'input_ids': [1, 2]}\n");
    ck_assert_int_eq(truncate(options.paths.items[0], 1 << 30), 0);
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, "line 2: the row is over the limit");

    write_json_text(options.paths.items[0], "{}\n");
    ck_assert_int_eq(truncate(options.paths.items[0], 1 << 30), 0);
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, "line 2: the row is over the limit");
    ck_assert(was_logged("line 1: the row has no keys"));
}
END_TEST

START_TEST(a_pipe_is_read)
{
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    const char *row = "{\"input_ids\": [1, 9]}\n";
    nb_error err;
    ASSERT_OK(nb_write_all(ends[1], row, strlen(row), "the pipe", &err), err);
    close(ends[1]);
    ck_assert_int_eq(dup2(ends[0], STDIN_FILENO), STDIN_FILENO);

    nb_dataset_options options = data_options(NULL);
    options.paths = NB_LIST("/dev/stdin");
    nb_dataset *dataset = nb_dataset_load(&options, &err);
    ASSERT_OK(dataset, err);
    check_example(dataset, 0, 1, 9);
    nb_dataset_free(dataset);
}
END_TEST

enum { MANY_ROWS = 20000, FIRST_TEXT_ROW = 9000 };

/* Row i ends in the id i or, for a late few, is text. Rows from `first_bad` on are broken. */
static void write_many_rows(const char *path, int first_bad)
{
    FILE *file = fopen(path, "we");
    ck_assert_ptr_nonnull(file);
    for (int i = 0; i < MANY_ROWS; i++)
        if (i >= first_bad)
            fprintf(file, "{\"text\": %d}\n", i);
        else if (i >= FIRST_TEXT_ROW && i % 10 == 0)
            fprintf(file, "{\"text\": \"football\"}\n");
        else
            fprintf(file, "{\"input_ids\": [1, %d]}\n", i);
    ck_assert_int_eq(fclose(file), 0);
}

static int provider_calls;

static const nb_tokenizer *count_and_give(void *tokenizer, nb_error *err)
{
    (void)err;
    provider_calls++;
    return tokenizer;
}

START_TEST(threads_keep_the_file_order)
{
    nb_tokenizer *tokenizer = load_tokenizer(BYTE_LEVEL, "{}");
    nb_dataset_options options = data_options(tokenizer);
    options.tokenizer = count_and_give;
    options.thread_count = _i;
    provider_calls = 0;
    nb_error err;
    write_many_rows(options.paths.items[0], MANY_ROWS);
    nb_dataset *dataset = nb_dataset_load(&options, &err);
    ASSERT_OK(dataset, err);
    ck_assert_int_eq(provider_calls, 1);
    ck_assert_int_eq(nb_dataset_count(dataset).example_count, MANY_ROWS);
    for (int i = 0; i < MANY_ROWS; i++)
        check_example(dataset, i, i + 1, i >= FIRST_TEXT_ROW && i % 10 == 0 ? END_TOKEN : i);
    nb_dataset_free(dataset);

    write_many_rows(options.paths.items[0], 16000);
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, "line 16001:");
    ck_assert(was_logged("and 3900 more bad rows: data.jsonl, lines 16101-20000"));
    nb_tokenizer_free(tokenizer);
}
END_TEST

START_TEST(a_missing_tokenizer_matters_only_from_the_first_text)
{
    nb_dataset_options options = data_options(NULL);
    nb_error err;
    ASSERT_REFUSED(load_rows(&options, "{'text': 'a'}\n{}", &err), err, "there is no tokenizer");
    ASSERT_REFUSED(load_rows(&options, "{}\n{}", &err), err, "line 1:");
}
END_TEST

/* Files with four rows, of which the second and third are bad. */
static const struct {
    const char *content, *first, *second;
} two_bad_rows[] = {
    {"{'input_ids': [1, 5]}\n{'input_ids': null}\n{'input_ids': [1, -1]}\n{'input_ids': [1, 6]}",
     "line 2: \"input_ids\" is null", "line 3: \"input_ids\"[1] is not"},
    {"{'input_ids': [1, 5]}\nwords\n{'x': [{'a': 1},\n{'input_ids': [1, 6]}\n",
     "line 2: the row is not a JSON object", "line 3: the row is not closed"},
    {"[\n {\n  'input_ids': [1, 5]\n },\n {\n  'x': 'a'b'\n },\n {\n  'input_ids': [1, 2\n },\n"
     " {\n  'input_ids': [1, 6]\n }\n]",
     "line 5: the row is not closed", "line 8: the row is not closed"},
    {"[{'input_ids':[1,5]},null,'a',{'input_ids':[1,6]}]", "line 1, row 2: the row is not a JSON",
     "line 1, row 3: the row is not a JSON"},
    {"id,input_ids\n1,'[1,\n5]'\n2,[1,2]\n3,\n4,'[1,6]'",
     "line 4: the row has 3 cells and the header has 2", "line 5: \"input_ids\" is empty"},
    {"id;Input_IDs\n1;[1,5]\n2\n3;'[1,2]\n4;'[1,6]'", "line 3: the row has 1 cell and",
     "line 4: \"Input_IDs\" (cell 2) opens a quote"},
    {"input_ids\tx\n[1,5]\t\n[1,\t\n[1,2]\xe9\t\n[1,6]\t", "line 3: \"input_ids\" is not a list",
     "line 4: \"input_ids\" is not UTF-8"},
};

START_TEST(all_bad_rows_are_told_in_one_go)
{
    nb_dataset_options options = data_options(NULL);
    nb_error err;
    ASSERT_REFUSED(load_rows(&options, two_bad_rows[_i].content, &err), err,
                   two_bad_rows[_i].first);
    ASSERT_REFUSED(false, err, "2 bad rows, listed above; --skip-bad-rows drops them");
    ck_assert(was_logged(two_bad_rows[_i].first) && was_logged(two_bad_rows[_i].second));
}
END_TEST

START_TEST(skipping_drops_the_bad_rows_and_no_others)
{
    nb_dataset_options options = data_options(NULL);
    options.skip_bad_rows = true;
    nb_error err;
    nb_dataset *dataset = load_rows(&options, two_bad_rows[_i].content, &err);
    ASSERT_OK(dataset, err);
    nb_dataset_counts counts = nb_dataset_count(dataset);
    ck_assert(counts.row_count == 4 && counts.skipped_count == 2 && counts.example_count == 2);
    ck_assert_int_eq(nb_dataset_example(dataset, 0).tokens[1], 5);
    ck_assert_int_eq(nb_dataset_example(dataset, 1).tokens[1], 6);
    ck_assert_int_eq(nb_dataset_example(dataset, 1).row, 3);
    ck_assert(was_logged("skipped 2 bad rows of 4") && was_logged(two_bad_rows[_i].second));
    nb_dataset_free(dataset);
}
END_TEST

static const char *const beyond_skipping[][2] = {
    {"{}\n{}", "has only bad rows"},
    {"[\n{'input_ids': [1, 2]},\n{'input_ids': [1,", "ends before its closing ]"},
    {"[{'input_ids':[1,2]},{'a':'b'c'},{'input_ids':[1,2]}]",
     "line 1, row 2: the row is not closed"},
};

START_TEST(skipping_never_loses_rows_that_it_cannot_count)
{
    nb_dataset_options options = data_options(NULL);
    options.skip_bad_rows = true;
    nb_error err;
    ASSERT_REFUSED(load_rows(&options, beyond_skipping[_i][0], &err), err, beyond_skipping[_i][1]);
}
END_TEST

START_TEST(nesting_is_limited_even_in_unused_keys)
{
    nb_dataset_options options = data_options(NULL);
    char open[101] = "", close[101] = "";
    int depth = 99 + _i; /* within the row's own */
    memset(open, '[', (size_t)depth);
    memset(close, ']', (size_t)depth);
    char *row = nb_format("{'input_ids': [1, 2], 'x': %s%s}", open, close);
    nb_error err;
    nb_dataset *dataset = load_rows(&options, row, &err);
    if (depth == 99)
        ASSERT_OK(dataset, err);
    else
        ASSERT_REFUSED(dataset, err, "line 1: the row is nested over the limit of 100");
    nb_dataset_free(dataset);
    free(row);
}
END_TEST

START_TEST(several_files_are_one_data_set)
{
    write_json_text("a.jsonl", "{'input_ids': [1, 5]}\n");
    write_json_text("b, final.csv", "input_ids\n[1, 6]\n[1, 7]\n");
    nb_dataset_options options = data_options(NULL);
    options.paths = NB_LIST("a.jsonl", "b, final.csv", "a.jsonl");
    nb_error err;
    nb_dataset *dataset = nb_dataset_load(&options, &err);
    ASSERT_OK(dataset, err);
    ck_assert_int_eq(nb_dataset_count(dataset).example_count, 4);
    check_example(dataset, 0, 1, 5);
    check_example(dataset, 2, 3, 7);
    check_example(dataset, 3, 1, 5);
    ck_assert_str_eq(nb_dataset_example(dataset, 2).path, "b, final.csv");
    ck_assert(was_logged("b, final.csv: 2 examples") && was_logged("in all: 4 examples"));
    nb_dataset_free(dataset);

    write_json_text("a.jsonl", "{}\n");
    write_json_text("c.jsonl", "\n{}\n");
    options.paths = NB_LIST("a.jsonl", "c.jsonl");
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, "a.jsonl, line 1:");
    ck_assert(was_logged("c.jsonl, line 2:"));
    options.paths = NB_LIST("a.jsonl", "absent.jsonl");
    ASSERT_REFUSED(nb_dataset_load(&options, &err), err, "cannot read absent.jsonl");
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, listen_to_log, NULL);
    tcase_add_test(tests, marks_line_ends_and_blank_lines_change_nothing);
    tcase_add_test(tests, unused_keys_may_hold_anything);
    tcase_add_loop_test(tests, a_bad_row_is_refused_by_file_line_and_field, 0, NB_COUNT(bad_rows));
    tcase_add_test(tests, a_row_cut_off_anywhere_is_refused);
    tcase_add_loop_test(tests, another_format_is_refused_by_name, 0, NB_COUNT(other_formats));
    tcase_add_test(tests, plain_text_with_zero_bytes_is_refused);
    tcase_add_test(tests, a_path_that_is_no_data_file_is_refused);
    tcase_add_test(tests, an_endless_line_is_refused_after_earlier_faults);
    tcase_add_test(tests, a_pipe_is_read);
    tcase_add_loop_test(tests, all_bad_rows_are_told_in_one_go, 0, NB_COUNT(two_bad_rows));
    tcase_add_loop_test(tests, skipping_drops_the_bad_rows_and_no_others, 0,
                        NB_COUNT(two_bad_rows));
    tcase_add_loop_test(tests, skipping_never_loses_rows_that_it_cannot_count, 0,
                        NB_COUNT(beyond_skipping));
    tcase_add_loop_test(tests, nesting_is_limited_even_in_unused_keys, 0, 2);
    tcase_add_test(tests, several_files_are_one_data_set);
    tcase_add_loop_test(tests, threads_keep_the_file_order, 1, 4);
    tcase_add_test(tests, a_missing_tokenizer_matters_only_from_the_first_text);
}
