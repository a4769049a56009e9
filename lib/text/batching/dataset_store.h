/* How a data set is held, for dataset.c and for dataset_loading.c, which fills it. */
#pragma once

#include "text/batching/dataset.h"

/* Small, because a file may hold millions of short examples. */
typedef struct {
    uint64_t end : 40; /* of its tokens, which start at the end of the one before */
    uint64_t file : 16, shape : 6, is_cut : 1, ends_pair : 1;
    int32_t row, line;
} nb_dataset_entry;

struct nb_dataset {
    nb_list files;
    nb_dataset_counts counts;
    int32_t *tokens;           /* [counts.token_count] */
    uint8_t *is_target;        /* [counts.token_count] */
    nb_dataset_entry *entries; /* [counts.example_count] */
    size_t token_capacity, entry_capacity;
    nb_tokens end_tokens;
    uint32_t used_renamings; /* as in nb_data_record */
};

/* Makes room for one more example, of `length` tokens. */
bool nb_dataset_make_room(nb_dataset *dataset, size_t length, nb_error *err);
/* There must be room. The example may lie further on in the same data set. */
void nb_dataset_append(nb_dataset *dataset, const int32_t *tokens, const uint8_t *is_target,
                       size_t length, nb_dataset_entry about);
