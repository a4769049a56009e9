#include "support/fuzz.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "support/libfuzzer.h"
#include "support/mutator.h"

/* libFuzzer leaves options with two dashes to us. */
#define SEEDS_OPTION "--seeds="

static char scratch_folder[] = "/tmp/nibble-fuzz-XXXXXX";
static const char *seed_folder; /* NULL when inputs are only replayed */

/* Overwrites in place, because ext4 flushes a file that was emptied first. */
static void write_file(const char *path, nb_fuzz_bytes content)
{
    nb_error err;
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    NB_ASSERT(file >= 0);
    bool ok = nb_write_all(file, content.data, content.size, path, &err) &&
              ftruncate(file, (off_t)content.size) == 0;
    NB_ASSERT(ok);
    close(file);
}

const char *nb_fuzz_folder(void)
{
    return scratch_folder;
}

const char *nb_fuzz_write(const char *name, nb_fuzz_bytes content)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", scratch_folder, name);
    write_file(path, content);
    return path;
}

void nb_fuzz_write_text(const char *name, const char *text)
{
    nb_buffer content = {0};
    nb_fuzz_append_text(&content, text);
    nb_fuzz_write(name, (nb_fuzz_bytes){(const uint8_t *)content.data, content.size});
    nb_buffer_free(&content);
}

const char *nb_fuzz_write_safetensors(const char *name, nb_fuzz_bytes header, nb_fuzz_bytes data)
{
    uint64_t length = header.size;
    nb_buffer file = {0};
    nb_buffer_append(&file, &length, sizeof length);
    nb_buffer_append(&file, header.data, header.size);
    nb_buffer_append(&file, data.data, data.size);
    const char *path = nb_fuzz_write(name, (nb_fuzz_bytes){(uint8_t *)file.data, file.size});
    nb_buffer_free(&file);
    return path;
}

nb_fuzz_bytes nb_fuzz_take_part(nb_fuzz_bytes *input)
{
    size_t separator_bytes = strlen(NB_FUZZ_SEPARATOR);
    const uint8_t *end = memmem(input->data, input->size, NB_FUZZ_SEPARATOR, separator_bytes);
    nb_fuzz_bytes part = {input->data, end ? (size_t)(end - input->data) : input->size};
    size_t taken = end ? part.size + separator_bytes : part.size;
    *input = (nb_fuzz_bytes){input->data + taken, input->size - taken};
    return part;
}

void nb_fuzz_seed(const void *data, size_t size_bytes)
{
    static int seed_count;
    nb_fuzz_bytes seed = {data, size_bytes};
    nb_error err;
    seed_count++;
    if (!nb_fuzz_try(seed, &err)) {
        fprintf(stderr, "seed %d is refused: %s\n", seed_count, err.message);
        abort();
    }
    nb_mutator_learn(seed);
    if (seed_folder) {
        char *path = nb_format("%s/seed-%d", seed_folder, seed_count);
        write_file(path, seed);
        free(path);
    }
}

void nb_fuzz_append_text(nb_buffer *out, const char *text)
{
    for (const char *c = text; *c; c++)
        nb_buffer_append(out, *c == '\'' ? "\"" : c, 1);
}

void nb_fuzz_seed_text(const char *text)
{
    nb_buffer seed = {0};
    nb_fuzz_append_text(&seed, text);
    nb_fuzz_seed(seed.data, seed.size);
    nb_buffer_free(&seed);
}

static void remove_scratch_folder(void)
{
    nb_error ignored;
    nb_remove_tree(scratch_folder, &ignored);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    for (int i = 1; i < *argc; i++)
        if (strncmp((*argv)[i], SEEDS_OPTION, strlen(SEEDS_OPTION)) == 0)
            seed_folder = (*argv)[i] + strlen(SEEDS_OPTION);
    bool ok = mkdtemp(scratch_folder) && atexit(remove_scratch_folder) == 0;
    NB_ASSERT(ok);
    nb_fuzz_set_up();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    nb_error err = {0};
    bool accepted = nb_fuzz_try((nb_fuzz_bytes){data, size}, &err);
    NB_ASSERT(accepted || err.message[0] != '\0');
    return 0;
}
