/* An input is a data file of any format, after one byte that picks its name and the options. */
#include <string.h>
#include <zlib.h>

#include "support/fuzz.h"
#include "support/tokenizers.h"
#include "text/batching/dataset.h"

enum { VOCAB_SIZE = 300, MAX_LENGTH = 16 };

static nb_tokenizer *tokenizer;

static const nb_tokenizer *give_tokenizer(void *context, nb_error *err)
{
    (void)context, (void)err;
    return tokenizer;
}

static void check_example(nb_example example)
{
    NB_ASSERT(example.length >= 2 && example.length <= MAX_LENGTH);
    NB_ASSERT(example.target_count > 0 && !example.is_target[0]);
    for (int32_t i = 0; i < example.length; i++)
        NB_ASSERT(example.tokens[i] >= 0 && example.tokens[i] < VOCAB_SIZE);
}

static const char *const names[] = {"data.jsonl", "data.csv", "data.txt", "data"};
enum { JSONL, CSV, TXT, NAMELESS, NAME_MASK = 3, SKIPS = 4, RENAMES = 8, GZIPPED = 16 };

/* Mutations of gzipped bytes hardly get past the checksum, so the harness can do the packing. */
static void gzip_in_place(const char *path, nb_fuzz_bytes content)
{
    gzFile file = gzopen(path, "wb1");
    NB_ASSERT(file && gzfwrite(content.data, 1, content.size, file) == content.size);
    NB_ASSERT(gzclose(file) == Z_OK);
}

static void check_dataset(const nb_dataset *dataset, bool skips)
{
    nb_dataset_counts counts = nb_dataset_count(dataset);
    NB_ASSERT(counts.row_count == counts.example_count - counts.pair_count + counts.dropped_count +
                                      counts.skipped_count);
    NB_ASSERT(counts.pair_count == 0 || 2 * counts.pair_count == counts.example_count);
    NB_ASSERT(skips || counts.skipped_count == 0);
    nb_example last = {.row = -1, .line = 1};
    for (int64_t i = 0; i < counts.example_count; i++) {
        nb_example example = nb_dataset_example(dataset, i);
        check_example(example);
        if (counts.pair_count > 0 && i % 2 == NB_REJECTED)
            NB_ASSERT(
                example.row == last.row &&
                (example.length != last.length ||
                 memcmp(example.tokens, last.tokens, (size_t)last.length * sizeof(int32_t)) != 0));
        else
            NB_ASSERT(example.row > last.row && example.line >= last.line);
        last = example;
    }
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    if (input.size == 0)
        return nb_fail(err, "the input is empty");
    int choices = input.data[0];
    nb_fuzz_bytes content = {input.data + 1, input.size - 1};
    nb_dataset_options options = {
        .paths = NB_LIST(nb_fuzz_write(names[choices & NAME_MASK], content)),
        .columns = choices & RENAMES ? NB_LIST("prompt=Q", "completion=Ä") : (nb_list){0},
        .skip_bad_rows = choices & SKIPS,
        .tokenizer = give_tokenizer,
        .vocab_size = VOCAB_SIZE,
        .end_tokens = {(int32_t[]){2}, 1, 1},
        .max_length = MAX_LENGTH,
        .thread_count = 1};
    if (choices & GZIPPED)
        gzip_in_place(options.paths.items[0], content);
    nb_dataset *dataset = nb_dataset_load(&options, err);
    if (!dataset)
        return false;
    check_dataset(dataset, options.skip_bad_rows);
    nb_dataset_free(dataset);
    return true;
}

/* ' stands for ", and ` for '. */
static void seed(int choices, const char *text)
{
    nb_buffer input = {0};
    *(char *)nb_buffer_extend(&input, 1) = (char)choices;
    nb_fuzz_append_text(&input, text);
    for (size_t at = 1; at < input.size; at++)
        if (input.data[at] == '`')
            input.data[at] = '\'';
    nb_fuzz_seed(input.data, input.size);
    nb_buffer_free(&input);
}

void nb_fuzz_set_up(void)
{
    tokenizer = nb_fuzz_load_tokenizer(0);

    seed(JSONL, "{'text': 'ab \\u00e9 <s>'}\n\n{'text': 'b', 'messages': null, 'x': NaN}");
    seed(JSONL, "\xef\xbb\xbf{'prompt': 'a', 'completion': 'b ab</s>'}\r\n");
    seed(JSONL, "{'input_ids': [1, 5, 2], 'labels': [-100, 5, 2]}\n{'input_ids': [3, 4]}\n");
    seed(JSONL, "{'text': 'a', 'more': {'conversations': [{'role': '\\''}]}}\n");
    seed(JSONL | SKIPS, "// a\n[\n {\n  'Text': 'ab'\n },\n {'a': 'b'c'},\n 1, {'text': 'b',}\n]");
    seed(NAMELESS | GZIPPED | RENAMES, "[{'q': 'a', '\\u00e4': 'b'}]");
    seed(CSV, "Title;\r\n;\r\nid;Prompt;Completion\r\n1;'a;''b''\r\n';b\r\n;;\r\n");
    seed(CSV | SKIPS | RENAMES, "q, ä, x\n'a, b\na, 'b', \na\n");
    seed(CSV | SKIPS,
         "input_ids,messages\n'[1, 2]',\n,[{`role`: `\\xe9\\U0001f600`}\n {`a`: None}]");
    seed(JSONL | SKIPS,
         "{'prompt': 'a', 'chosen': ' b', 'rejected': 'b a</s>'}\n"
         "{'chosen': 'a \\u00e9', 'rejected': 'a \\u00e8'}\n"
         "{'input': {'messages': [{'role': 'user'}]}, 'chosen': {}, 'rejected': 'a'}");
    seed(JSONL, "{'chosen': {'input_ids': [1, 5], 'labels': [-100, 5]}, "
                "'rejected': {'input_ids': [1, 6], 'labels': [-100, 6]}}");
    seed(CSV | SKIPS, "prompt,chosen,rejected\na,b,ab\na,'{`value`: 1}',a\n");
    seed(TXT, "text\tx\n'a' b\t'c\n");
    seed(TXT | GZIPPED, "ab, a\r\rb \n");
    static const char utf16[] = "\x03\xff\xfet\0e\0x\0t\0\n\0a\0\x3d\xd8\x00\xde";
    nb_fuzz_seed(utf16, sizeof utf16 - 1);
}
