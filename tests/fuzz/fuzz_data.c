/* An input is a JSON Lines file. */
#include "support/fuzz.h"
#include "support/tokenizers.h"
#include "text/dataset.h"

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

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    nb_dataset_options options = {.path = nb_fuzz_write("data.jsonl", input),
                                  .tokenizer = give_tokenizer,
                                  .vocab_size = VOCAB_SIZE,
                                  .fallback_end_token = 2,
                                  .max_length = MAX_LENGTH,
                                  .thread_count = 1};
    nb_dataset *dataset = nb_dataset_load(&options, err);
    if (!dataset)
        return false;
    for (int64_t i = 0; i < nb_dataset_count(dataset).example_count; i++)
        check_example(nb_dataset_example(dataset, i));
    nb_dataset_free(dataset);
    return true;
}

void nb_fuzz_set_up(void)
{
    nb_buffer file = {0};
    nb_error err;
    nb_fuzz_append_tokenizer(&file, 0);
    nb_fuzz_write("tokenizer.json", (nb_fuzz_bytes){(uint8_t *)file.data, file.size});
    nb_buffer_free(&file);
    tokenizer = nb_tokenizer_load(nb_fuzz_folder(), &err);
    NB_ASSERT(tokenizer);

    nb_fuzz_seed_text("{'text': 'ab \\u00e9 <s>'}\n\n{'text': 'b', 'messages': null, 'x': NaN}");
    nb_fuzz_seed_text("\xef\xbb\xbf{'prompt': 'a', 'completion': 'b ab</s>'}\r\n");
    nb_fuzz_seed_text("{'input_ids': [1, 5, 2], 'labels': [-100, 5, 2]}\n{'input_ids': [3, 4]}\n");
    nb_fuzz_seed_text("{'text': 'a', 'more': {'conversations': [{'role': '\\''}]}}\n");
}
