/* Small tokenizer.json files that between them use every component that nibble reads. */
#pragma once

#include "base/buffer.h"

enum { NB_FUZZ_TOKENIZER_COUNT = 3 };

/* Each knows the token "</s>". */
void nb_fuzz_append_tokenizer(nb_buffer *out, int index);
