#include "model/adapter/peft.h"

#include <math.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "model/adapter/peft_targets.h"
#include "model/formats/json_text.h"
#include "model/formats/safetensors.h"

/* PEFT declares alpha an integer, and servers that check types refuse 32.0. */
static json_t *format_alpha(double alpha)
{
    bool whole = alpha == floor(alpha) && fabs(alpha) < 0x1p63;
    return whole ? json_integer((json_int_t)alpha) : json_real(alpha);
}

/* A member a line, since jansson has one precision for all that it prints in a call. */
static bool write_members(const char *path, json_t *object, nb_error *err)
{
    nb_buffer text = {0};
    const char *key;
    json_t *member;
    json_object_foreach (object, key, member) {
        char *value = nb_json_shortest_text(member, 0);
        char *line = nb_format("%s\n  \"%s\": %s", text.size ? "," : "{", key, value);
        nb_buffer_append_text(&text, line);
        free(line);
        free(value);
    }
    nb_buffer_append_text(&text, "\n}\n");
    bool ok = nb_write_file(path, text.data, text.size, 0666, err);
    nb_buffer_free(&text);
    return ok;
}

static bool write_options(const char *folder, const nb_lora *lora, const nb_model_config *config,
                          const char *base_model, const char *commit, nb_error *err)
{
    json_t *root = json_pack("{s:s, s:s, s:s, s:b}", "peft_type", "LORA", "task_type", "CAUSAL_LM",
                             "bias", "none", "inference_mode", true);
    /* JSON cannot hold a path that is not UTF-8, and that is no reason to lose an adapter. */
    json_t *base = json_string(base_model);
    json_object_set_new(root, "base_model_name_or_path", base ? base : json_null());
    if (commit)
        json_object_set_new(root, "revision", json_string(commit));
    json_object_set_new(root, "r", json_integer(lora->rank));
    json_object_set_new(root, "lora_alpha", format_alpha(lora->alpha));
    json_object_set_new(root, "use_rslora", json_boolean(lora->use_rslora));
    json_object_set_new(root, "lora_dropout", json_real(lora->dropout));
    if (lora->use_dora)
        json_object_set_new(root, "use_dora", json_true());
    nb_peft_format_targets(root, lora, config);
    nb_peft_format_tokens(root, lora);

    char *path = nb_format("%s/" NB_PEFT_CONFIG_FILE, folder);
    bool ok = write_members(path, root, err);
    free(path);
    json_decref(root);
    return ok;
}

static bool write_matrices(const char *folder, const nb_adapter *adapter, nb_error *err)
{
    size_t count = (size_t)adapter->parameters.count;
    nb_tensor_to_write *tensors = nb_alloc(count, sizeof *tensors);
    const nb_parameter *items = adapter->parameters.items;
    for (size_t i = 0; i < count; i++)
        tensors[i] =
            (nb_tensor_to_write){items[i].name.text, "F32", nb_peft_shape(&items[i]), NULL};
    char *path = nb_format("%s/" NB_PEFT_WEIGHTS_FILE, folder);
    nb_atomic_file *file = nb_safetensors_begin(path, tensors, count, err);
    bool ok = file != NULL;
    for (size_t i = 0; ok && i < count; i++) {
        float *values = nb_adapter_peft_values(adapter, &items[i]);
        ok = nb_atomic_file_write(file, values, nb_size_to_write(&tensors[i]), err);
        free(values);
    }
    ok = ok && nb_atomic_file_commit(file, err);
    nb_atomic_file_free(file);
    free(path);
    free(tensors);
    return ok;
}

bool nb_peft_write(const char *folder, const nb_adapter *adapter, const nb_model_config *config,
                   const char *base_model, const char *commit, nb_error *err)
{
    return write_options(folder, &adapter->lora, config, base_model, commit, err) &&
           write_matrices(folder, adapter, err);
}
