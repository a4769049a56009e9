/* An input is a safetensors file's header and its data, or else the whole file. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/formats/safetensors.h"
#include "support/fuzz.h"

/* Every tensor of an accepted file can be read, and together they are the file's end. */
static void check_tensors(const nb_safetensors *file, nb_fuzz_bytes input)
{
    for (size_t i = file->tensor_count; i-- > 0;) {
        const nb_stored_tensor *tensor = &file->tensors[i];
        NB_ASSERT(tensor->size_bytes <= input.size);
        input.size -= tensor->size_bytes;
        nb_error err;
        void *bytes = nb_alloc(tensor->size_bytes, 1);
        bool was_read = nb_stored_tensor_read(bytes, tensor, 0, tensor->size_bytes, &err);
        NB_ASSERT(was_read && memcmp(bytes, input.data + input.size, tensor->size_bytes) == 0);
        NB_ASSERT(strchr(nb_shape_format(&tensor->shape).text, ']'));
        free(bytes);
    }
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    nb_fuzz_bytes data = input, header = nb_fuzz_take_part(&data);
    const char *path = header.size < input.size ? nb_fuzz_write_safetensors("file", header, data)
                                                : nb_fuzz_write("file", input);
    nb_safetensors *file = nb_safetensors_open(path, err);
    if (!file)
        return false;
    check_tensors(file, input);
    nb_safetensors_free(file);
    return true;
}

void nb_fuzz_set_up(void)
{
    static const char whole_file[] = "\2\0\0\0\0\0\0\0{}";
    nb_fuzz_seed(whole_file, sizeof whole_file - 1);
    nb_fuzz_seed_text(
        "{'__metadata__': {'format': 'pt'},"
        " 'matrix': {'dtype': 'BF16', 'shape': [2, 2], 'data_offsets': [4, 12]},"
        " 'empty': {'dtype': 'I64', 'shape': [0, 3], 'data_offsets': [4, 4]},"
        " 'scalar': {'dtype': 'F32', 'shape': [], 'data_offsets': [0, 4]}}" NB_FUZZ_SEPARATOR
        "0123456789ab");
}
