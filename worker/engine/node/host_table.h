/* A table of embeddings that stays on the host. The device gets a stand-in with a row for each
 * token of a pass, in the stored format, so the same kernel converts the same values as it would
 * with the whole table there. */
#pragma once

#include "engine/model/pass.h"

typedef struct nb_host_table nb_host_table;

/* Turns *table, which points into host memory that it borrows, into the stand-in. It also borrows
 * the device and the pass, which needs no micro-batch. */
nb_host_table *nb_host_table_open(nb_weight *table, const nb_pass *pass, nb_device *device,
                                  nb_error *err);
void nb_host_table_free(nb_host_table *table); /* accepts NULL */

/* The stand-in's memory, before and after the pass's workload changes. Both accept NULL. */
void nb_host_table_release(nb_host_table *table);
bool nb_host_table_allocate(nb_host_table *table, nb_error *err);

/* Makes row i of the stand-in that of tokens[i]. */
void nb_host_table_show(nb_host_table *table, const int32_t *tokens, int32_t count);
