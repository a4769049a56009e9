/* Chooses the files of one subset and split of a data set, in a folder or on the hub, as
 * `load_dataset` does, or `load_from_disk` for what `save_to_disk` wrote. */
#pragma once

#include "model/hub/hub.h"

typedef struct {
    const char *name;           /* for messages */
    const char *subset, *split; /* NULL for the default */
    bool is_held_out;           /* then "train" is no default */
} nb_data_choice;

/* `folder` is where the files are, or where `hub` will put them, unless that is NULL. Adds their
 * paths, having downloaded only those. Logs what it chose. */
bool nb_choose_data_files(nb_list *paths, const char *folder, nb_hub_repo *hub,
                          nb_data_choice choice, nb_error *err);
