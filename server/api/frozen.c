#include "server/api/frozen.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/list.h"
#include "base/memory.h"
#include "server/api/sealed_file.h"

static char *name_of(uint64_t number)
{
    return nb_format("%020" PRIu64, number);
}

static void add_name(void *names, const char *name)
{
    nb_list_add(names, name, strlen(name));
}

static int compare_newest_first(const void *a, const void *b)
{
    return strcmp(*(const char *const *)b, *(const char *const *)a);
}

/* A failure is passed over, since what stays only takes room. */
void nb_frozen_prune(const char *folder)
{
    nb_list names = {0};
    nb_error ignored;
    if (nb_list_folder(folder, add_name, &names, &ignored) && names.count > 1)
        qsort((void *)names.items, names.count, sizeof *names.items, compare_newest_first);
    for (size_t i = 0, kept_count = 0; i < names.count; i++) {
        bool is_whole = !names.items[i][strspn(names.items[i], "0123456789")];
        if (is_whole && kept_count++ < NB_KEPT_FROZEN_ADAPTERS)
            continue;
        char *path = nb_format("%s/%s", folder, names.items[i]);
        nb_remove_tree(path, &ignored);
        free(path);
    }
    nb_list_free(&names);
}

bool nb_frozen_write(const char *folder, uint64_t number, const nb_adapter *adapter, nb_error *err)
{
    char *name = name_of(number);
    bool ok = nb_sealed_file_write(folder, name, adapter->values,
                                   (size_t)adapter->value_count * sizeof(float), err);
    free(name);
    return ok;
}

void nb_frozen_remove(const char *folder, uint64_t number)
{
    char *name = name_of(number), *path = nb_format("%s/%s", folder, name);
    nb_remove_tree(path, &(nb_error){0});
    free(path);
    free(name);
}

nb_rpc_code nb_frozen_read(nb_adapter *adapter, const char *folder, uint64_t number, nb_error *err)
{
    char *name = name_of(number);
    nb_buffer bytes = {0};
    nb_rpc_code code = NB_RPC_DATA_LOSS;
    if (!nb_folder_holds(folder, name)) {
        nb_fail(
            err,
            "only the last %d adapters that were frozen for sampling are kept; to sample from an "
            "older one, save it as a state",
            NB_KEPT_FROZEN_ADAPTERS);
        code = NB_RPC_NOT_FOUND;
    } else if (nb_sealed_file_read(&bytes, folder, name, err) &&
               (bytes.size == (size_t)adapter->value_count * sizeof(float) ||
                nb_fail(err, "%s/%s is another learner's", folder, name))) {
        memcpy(adapter->values, bytes.data, bytes.size);
        code = NB_RPC_OK;
    }
    nb_buffer_free(&bytes);
    free(name);
    return code;
}
