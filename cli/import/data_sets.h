/* From another trainer's data sets, each with its own columns, to our data, eval-data and columns.
 */
#pragma once

#include "cli/import/translation.h"

typedef struct {
    const char *name;                      /* a path, or OWNER/NAME on the hub */
    const char *subset, *split, *revision; /* the split is never NULL */
    bool is_local;
} nb_their_data_set;

/* By what is there, or else by its extension. */
bool nb_names_data_file(const char *path);

/* `option` is data or eval-data, and `key` names the data set in messages. */
void nb_carry_data_set(nb_translation *t, const char *option, const char *key,
                       nb_their_data_set set);
/* Has the data set that was carried last read a column. `theirs` may be NULL, for none. */
void nb_read_column(nb_translation *t, const char *ours, const char *theirs);
/* Once all data sets are carried. The columns of `unread` are ignored unless one reads them. */
void nb_carry_columns(nb_translation *t, const char *key, nb_list unread);

#define NB_UNKNOWN_NAMES \
    "nibble may not know these names for a message's keys or roles; check with nibble data"

/* Whether nibble finds a message's "role" or "content" under that key. */
bool nb_reads_message_key(const char *ours, const char *theirs);
/* Whether nibble takes that name for the role "system", "user", "assistant" or "tool". */
bool nb_reads_role(const char *ours, const char *theirs);
