#include "model/shards/cache/packing_key.h"

#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "base/clock.h"
#include "model/formats/tensor_files.h"
#include "model/shards/shard_format.h"

static void add_number(nb_hasher *hasher, int64_t number)
{
    nb_hasher_add(hasher, &number, sizeof number);
}

static void add_text(nb_hasher *hasher, const char *text)
{
    nb_hasher_add(hasher, text, strlen(text) + 1);
}

static void add_config(nb_hasher *hasher, const nb_model_config *config)
{
    add_number(hasher, config->tied_embeddings);
    add_number(hasher,
               nb_is_quantized(config->stored.linear_format) ? config->stored.linear_format : 0);
    add_number(hasher, config->stored.block.rows);
    add_number(hasher, config->stored.block.cols);
    for (int32_t index = 0; index < nb_shard_count(config); index++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        int count = nb_shard_slots(slots, config, index);
        for (int i = 0; i < count; i++) {
            add_text(hasher, slots[i].name);
            add_number(hasher, slots[i].rows);
            add_number(hasher, slots[i].cols);
            if (slots[i].is_stored_less_one)
                add_text(hasher, "less one");
            if (nb_slot_is_stack(&slots[i]))
                add_number(hasher, nb_expected_record(&slots[i], config, NB_QUANT_NONE).format);
        }
    }
}

/* A file's times move in ticks, so a second write within the tick of the first would not show. */
static void wait_for_next_tick(struct timespec changed)
{
    enum { KERNEL_TICK_MS = 20, COARSEST_TICK_MS = 2000 };
    int64_t tick_ms = changed.tv_nsec ? KERNEL_TICK_MS : COARSEST_TICK_MS;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t age_ms =
        (now.tv_sec - changed.tv_sec) * 1000 + (now.tv_nsec - changed.tv_nsec) / 1000000;
    if (age_ms > -tick_ms && age_ms < tick_ms)
        nb_sleep_ms(tick_ms - age_ms);
}

static bool add_file(nb_hasher *hasher, const nb_safetensors *file, nb_error *err)
{
    struct stat status;
    if (fstat(file->descriptor, &status) != 0)
        return nb_fail_errno(err, "cannot read %s", file->path);
    add_text(hasher, strrchr(file->path, '/'));
    add_number(hasher, status.st_size);
    add_number(hasher, (int64_t)status.st_ino);
    add_number(hasher, status.st_mtim.tv_sec);
    add_number(hasher, status.st_mtim.tv_nsec);
    add_number(hasher, status.st_ctim.tv_sec);
    add_number(hasher, status.st_ctim.tv_nsec);
    wait_for_next_tick(status.st_ctim);
    return true;
}

bool nb_packing_key(nb_hash *key, const char *folder, const nb_model_config *config, nb_quant quant,
                    nb_error *err)
{
    nb_tensor_files *weights = nb_tensor_files_open_folder(folder, err);
    if (!weights)
        return false;
    nb_hasher *hasher = nb_hasher_new();
    add_number(hasher, NB_SHARD_VERSION);
    add_number(hasher, nb_is_quantized(config->stored.linear_format) ? NB_QUANT_NONE : quant);
    add_config(hasher, config);
    bool ok = true;
    for (size_t i = 0; ok && nb_tensor_files_at(weights, i); i++)
        ok = add_file(hasher, nb_tensor_files_at(weights, i), err);
    *key = nb_hasher_result(hasher);
    nb_hasher_free(hasher);
    nb_tensor_files_free(weights);
    return ok;
}
