#include "engine/node/host_table.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct nb_host_table {
    const nb_pass *pass;
    nb_device *device;
    const char *values;
    size_t row_bytes;
    char *host_rows; /* those of a pass's tokens */
    void *device_rows;
};

nb_host_table *nb_host_table_open(nb_weight *table, const nb_pass *pass, nb_device *device,
                                  nb_error *err)
{
    NB_ASSERT(!nb_is_quantized(table->format));
    nb_host_table *t = nb_alloc(1, sizeof *t);
    *t = (nb_host_table){.pass = pass, .device = device, .values = table->values};
    t->row_bytes = (size_t)(table->cols * nb_weight_bits(table->format) / 8);
    int32_t token_count = pass->workload->limits.token_count;
    size_t size_bytes = (size_t)token_count * t->row_bytes;
    t->host_rows = nb_try_alloc(size_bytes, 1, "a micro-batch's embeddings", err);
    t->device_rows = t->host_rows ? pass->kernels->allocate(device, size_bytes, err) : NULL;
    if (!t->device_rows) {
        nb_host_table_free(t);
        return NULL;
    }
    table->rows = token_count;
    table->values = t->device_rows;
    return t;
}

void nb_host_table_free(nb_host_table *table)
{
    if (!table)
        return;
    if (table->device_rows)
        table->pass->kernels->release(table->device, table->device_rows);
    free(table->host_rows);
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
