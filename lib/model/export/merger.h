/* The steps of adding an adapter to its base, whatever files the sums go into: W + scale * B A for
 * each adapted weight, with DoRA's lengths and the trained tokens' rows. */
#pragma once

#include "model/export/exporter.h"
#include "model/export/rows.h"

typedef struct {
    nb_exporter exporter;
    const nb_merge_options *options;
    nb_adapter *adapter;
    nb_survival survival;
} nb_merger;

/* Reads the config and the adapter. Whatever the result, the merger must be closed. */
bool nb_merger_open(nb_merger *merger, const nb_export_options *options,
                    const nb_merge_options *merge, nb_error *err);
/* Claims the output, and puts the merged model's tokenizer and its like into it. */
bool nb_merger_stage(nb_merger *merger, nb_error *err);
/* As nb_exporter_open_base, and checks that the adapter is for these weights. */
bool nb_merger_open_base(nb_merger *merger, size_t output_bytes, nb_error *err);
void nb_merger_close(nb_merger *merger);

/* "the base's original weights" */
const char *nb_merger_describe_base(const nb_merger *merger);
/* Whether the adapter changes the head and the embedding differently. */
bool nb_merger_unties(const nb_merger *merger);

static inline bool nb_slot_is_table(const nb_slot *slot)
{
    return slot->role == NB_ROLE_EMBEDDING || slot->role == NB_ROLE_HEAD;
}

/* Whether this is the embedding or the head, and the adapter changes it. */
bool nb_merger_changes_table(const nb_merger *merger, const nb_slot *slot);
/* With the rows by which the adapter makes the vocabulary grow. */
nb_slot nb_merger_slot(const nb_merger *merger, const nb_slot *of_base);

/* Sets what the adapter does to the weight of such a slot: `a` and `rows` are NULL if nothing. The
 * caller frees `rows`. */
bool nb_merger_find_update(nb_weight_update *update, nb_merger *merger, const nb_slot *slot,
                           const nb_weight *weight, nb_error *err);
/* After the last weight, if too little of the updates has outlasted it. */
void nb_merger_warn_of_rounding(const nb_merger *merger, nb_rounding rounding);
