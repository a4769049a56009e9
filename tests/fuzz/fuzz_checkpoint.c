/* An input is a checkpoint: the adapter's config, the header and the data of each safetensors file,
 * and the manifest. No mutation would get past a checksum, so those that it lacks are supplied. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/memory.h"
#include "model/config_reader.h"
#include "server/storage/checkpoints.h"
#include "support/fuzz.h"

#define FOLDER "checkpoints/step-00000001/"

static const char *const files[] = {FOLDER "adapter_config.json",
                                    FOLDER "adapter_model.safetensors",
                                    FOLDER "optimizer.safetensors"};

static nb_model_config config;
static nb_adapter *adapter;
static float *moments;

static void describe(json_t *records, const char *path)
{
    nb_hash hash;
    size_t size_bytes;
    nb_error err;
    bool hashed = nb_hash_file(&hash, &size_bytes, path, &err);
    NB_ASSERT(hashed);
    json_object_set_new(
        records, strrchr(path, '/') + 1,
        json_pack("{s:I, s:s}", "size", (json_int_t)size_bytes, "xxh128", nb_hash_hex(hash).text));
}

/* What is not a JSON object is written as it is. */
static void write_manifest(nb_fuzz_bytes given, json_t *records)
{
    json_t *manifest = json_loadb((const char *)given.data, given.size, JSON_ALLOW_NUL, NULL);
    char *text = NULL;
    if (json_is_object(manifest)) {
        json_object_update_missing_new(manifest, json_pack("{s:O}", "files", records));
        char *plain = json_dumps(manifest, 0), *rest = plain + 1;
        nb_hash_text hash = nb_hash_hex(nb_hash_of(rest, strlen(rest)));
        text = nb_format("{ \"xxh128\": \"%s\",\n%s", hash.text, rest);
        given = (nb_fuzz_bytes){(uint8_t *)text, strlen(text)};
        free(plain);
    }
    /* A time of its own, or else the clock would decide whether the checkpoint looks new. */
    static struct timespec times[2];
    times[1].tv_sec++;
    utimensat(AT_FDCWD, nb_fuzz_write(FOLDER "checkpoint.json", given), times, 0);
    free(text);
    json_decref(manifest);
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    json_t *records = json_object();
    describe(records, nb_fuzz_write(files[0], nb_fuzz_take_part(&input)));
    for (size_t i = 1; i < NB_COUNT(files); i++) {
        nb_fuzz_bytes header = nb_fuzz_take_part(&input);
        describe(records, nb_fuzz_write_safetensors(files[i], header, nb_fuzz_take_part(&input)));
    }
    write_manifest(input, records);
    json_decref(records);

    nb_found_checkpoint found;
    nb_reference_losses references = {0};
    bool ok = nb_checkpoints_find(&found, nb_fuzz_folder(), err) &&
              (found.step > 0 || nb_fail(err, "the checkpoint is damaged")) &&
              nb_checkpoints_load(&found, &config, adapter, moments, NULL, &references, err);
    free(references.values);
    NB_ASSERT(found.step == 0 || (found.step == 1 && json_is_object(found.job)));
    nb_found_checkpoint_free(&found);
    return ok;
}

static void append_parts(nb_buffer *seed, const char *name)
{
    char *path = nb_format("%s/%s", nb_fuzz_folder(), name);
    nb_buffer file = {0};
    nb_error err;
    bool was_read = nb_read_file(&file, path, SIZE_MAX, &err);
    NB_ASSERT(was_read);
    size_t start = 0;
    if (strstr(name, ".safetensors")) {
        uint64_t length;
        memcpy(&length, file.data, sizeof length);
        nb_buffer_append(seed, file.data + sizeof length, length);
        nb_buffer_append_text(seed, NB_FUZZ_SEPARATOR);
        start = sizeof length + length;
    }
    nb_buffer_append(seed, file.data + start, file.size - start);
    nb_buffer_append_text(seed, NB_FUZZ_SEPARATOR);
    nb_buffer_free(&file);
    free(path);
}

static void write_checkpoint(void)
{
    nb_buffer text = {0};
    nb_fuzz_append_text(&text, "{'model_type': 'llama', 'vocab_size': 4, 'hidden_size': 4,"
                               " 'intermediate_size': 4, 'num_hidden_layers': 1,"
                               " 'num_attention_heads': 2}");
    nb_lora lora = {.rank = 1, .alpha = 2};
    nb_error err;
    bool ok = nb_model_config_parse(&config, text.data, text.size, "config", &err) &&
              nb_lora_set_targets(&lora, &config, NB_LIST("v_proj"), &err);
    adapter = ok ? nb_adapter_new(&lora, &config, 0, &err) : NULL;
    NB_ASSERT(adapter);
    moments = nb_alloc(2 * (size_t)adapter->value_count, sizeof *moments);
    json_t *job = json_object();
    char *path = nb_checkpoints_write(nb_fuzz_folder(),
                                      &(nb_checkpoint_content){.step = 1,
                                                               .job = job,
                                                               .config = &config,
                                                               .base_model = "base",
                                                               .adapter = adapter,
                                                               .moments = moments},
                                      &err);
    NB_ASSERT(path);
    free(path);
    json_decref(job);
    nb_buffer_free(&text);
}

void nb_fuzz_set_up(void)
{
    write_checkpoint();
    nb_buffer seed = {0};
    for (size_t i = 0; i < NB_COUNT(files); i++)
        append_parts(&seed, files[i]);
    /* The job holds keys for the mutator to move to where they matter. */
    nb_fuzz_append_text(&seed, "{'version': 1, 'step': 1, 'job': {'use_dora': true,"
                               " 'init_lora_weights': 'pissa', 'dtype': 'BF16',"
                               " 'files': {'adapter_config.json': {'size': 1, 'xxh128': '0'}}}}");
    nb_fuzz_seed(seed.data, seed.size);
    nb_buffer_free(&seed);
}
