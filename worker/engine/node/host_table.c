#include "engine/node/host_table.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct nb_host_table {
    const nb_pass *pass;
    nb_device *device;
    nb_weight *stand_in;
    const char *values;
    size_t row_bytes;
    char *host_rows; /* those of a pass's tokens */
    void *device_rows;
};

void nb_host_table_release(nb_host_table *table)
{
    if (!table)
        return;
    if (table->device_rows)
        table->pass->kernels->release(table->device, table->device_rows);
    free(table->host_rows);
    table->device_rows = table->host_rows = NULL;
}

bool nb_host_table_allocate(nb_host_table *table, nb_error *err)
{
    if (!table)
        return true;
    int32_t token_count = table->pass->workload->limits.token_count;
    size_t size_bytes = (size_t)token_count * table->row_bytes;
    table->host_rows = nb_try_alloc(size_bytes, 1, "a micro-batch's embeddings", err);
    if (table->host_rows)
        table->device_rows = table->pass->kernels->allocate(table->device, size_bytes, err);
    table->stand_in->rows = token_count;
    table->stand_in->values = table->device_rows;
    return table->device_rows != NULL;
}

nb_host_table *nb_host_table_open(nb_weight *table, const nb_pass *pass, nb_device *device,
                                  nb_error *err)
{
    NB_ASSERT(!nb_is_quantized(table->format));
    nb_host_table *t = nb_alloc(1, sizeof *t);
    *t =
        (nb_host_table){.pass = pass, .device = device, .stand_in = table, .values = table->values};
    t->row_bytes = (size_t)(table->cols * nb_weight_bits(table->format) / 8);
    if (nb_host_table_allocate(t, err))
        return t;
    nb_host_table_free(t);
    return NULL;
}

void nb_host_table_free(nb_host_table *table)
{
    nb_host_table_release(table);
    free(table);
}

void nb_host_table_show(nb_host_table *table, const int32_t *tokens, int32_t count)
{
    size_t row_bytes = table->row_bytes;
    for (size_t i = 0; i < (size_t)count; i++)
        memcpy(table->host_rows + i * row_bytes, table->values + (size_t)tokens[i] * row_bytes,
               row_bytes);
    table->pass->kernels->upload(table->pass->stream, table->device_rows, table->host_rows,
                                 (size_t)count * row_bytes);
}
