#include "model/adapter/peft.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "model/adapter/peft_targets.h"
#include "model/config/fields.h"
#include "model/formats/floats.h"
#include "model/formats/tensor_files.h"
#include "model/shards/slots.h"

#define MAX_ALPHA 1e9

enum { PIECE_VALUES = 4096 };

/* Appends the remedy to the cause that err holds. The targets are those that nibble would write. */
static bool fail_with_plain_targets(const nb_model_config *config, nb_error *err)
{
    nb_error cause = *err;
    nb_lora lora = {0};
    if (!nb_lora_set_targets(&lora, config, NB_LIST("all-linear"), err))
        return false;
    json_t *options = json_object();
    nb_peft_format_targets(options, &lora, config);
    char *modules = json_dumps(json_object_get(options, "target_modules"), JSON_ENCODE_ANY);
    NB_ASSERT(modules);
    nb_error_set(err,
                 "%s; train with LoraConfig(target_modules=%s), and to adapt the experts add "
                 "target_parameters=[\"experts.gate_up_proj\", \"experts.down_proj\"]",
                 cause.message, modules);
    free(modules);
    json_decref(options);
    return false;
}

/* PEFT writes this pattern itself, when it takes the names of an MLP to mean the routed experts. */
static bool check_rank_of_experts(const json_t *root, const nb_model_config *config, nb_error *err)
{
    if (!nb_find_experts(config) ||
        !nb_json_get(nb_json_get(root, "rank_pattern"), ".*\\.gate_up_proj"))
        return true;
    nb_error_set(err,
                 "the experts' gate_up_proj has a rank of its own, which is not supported: PEFT "
                 "doubles it when target_modules is all-linear or names the experts' projections");
    return fail_with_plain_targets(config, err);
}

static bool check_variants_unused(const json_t *root, nb_error *err)
{
    static const char *const variants[] = {
        "rank_pattern",   "alpha_pattern",     "modules_to_save",         "lora_bias",
        "fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_qalora",
        "arrow_config",   "megatron_config"};
    for (size_t i = 0; i < NB_COUNT(variants); i++)
        if (nb_field_is_set(root, variants[i]))
            return nb_fail(err, "%s is not supported; use a plain LoRA adapter", variants[i]);
    return true;
}

/* The methods not listed here (PiSSA, OLoRA, CorDA, LoftQ) also change the base's weights. */
static bool check_base_is_unaltered(const json_t *root, nb_error *err)
{
    const char *method = nb_json_text(root, "init_lora_weights");
    if (!method || strcasecmp(method, "gaussian") == 0 || strcmp(method, "eva") == 0 ||
        strcmp(method, "orthogonal") == 0)
        return true;
    return nb_fail(err,
                   "init_lora_weights %.64s needs an altered base model; convert the adapter to "
                   "plain LoRA with PEFT",
                   method);
}

static bool parse_options(nb_lora *lora, const json_t *root, const nb_model_config *config,
                          nb_error *err)
{
    const char *type = "", *bias = "none";
    if (!nb_field_require(root, "peft_type", err) ||
        !nb_field_text(&type, root, "peft_type", err) || !nb_field_text(&bias, root, "bias", err))
        return false;
    if (strcmp(type, "LORA") != 0)
        return nb_fail(err, "peft_type %.64s is not supported; use a LORA adapter", type);
    if (strcmp(bias, "none") != 0)
        return nb_fail(err, "bias %.64s is not supported; use an adapter with bias none", bias);
    *lora = (nb_lora){.rank = 8, .alpha = 8};
    return check_rank_of_experts(root, config, err) && check_variants_unused(root, err) &&
           check_base_is_unaltered(root, err) &&
           nb_field_integer(&lora->rank, root, "r", 1, NB_MAX_RANK, err) &&
           nb_field_number(&lora->alpha, root, "lora_alpha", 0, MAX_ALPHA, err) &&
           nb_field_number(&lora->dropout, root, "lora_dropout", 0, 1, err) &&
           nb_field_flag(&lora->use_rslora, root, "use_rslora", err) &&
           nb_field_flag(&lora->use_dora, root, "use_dora", err) &&
           nb_peft_tokens(lora, root, config, err);
}

json_t *nb_peft_read_config(const char *folder, nb_error *err)
{
    char *path = nb_format("%s/" NB_PEFT_CONFIG_FILE, folder);
    json_t *root = NULL;
    if (!nb_is_directory(folder))
        nb_fail(err, "there is no folder %s; give the one that holds " NB_PEFT_CONFIG_FILE, folder);
    else if (nb_path_exists(path))
        root = nb_json_read(path, 0, err);
    else
        nb_fail(err,
                "%s has no " NB_PEFT_CONFIG_FILE "; give the --output of a finished job, one of "
                "its checkpoints, or an adapter that PEFT saved",
                folder);
    free(path);
    return root;
}

/* An adapter's file of tensors. */
typedef struct {
    char *path;
    nb_tensor_files *tensors;
    const char *prefix; /* of the text model, in the class that the adapter was made on */
} weights_file;

/* Whatever the result, the file must be closed. The config may be NULL. */
static bool open_file(weights_file *file, const char *folder, const nb_model_config *config,
                      nb_error *err)
{
    file->path = nb_format("%s/" NB_PEFT_WEIGHTS_FILE, folder);
    if (!nb_path_exists(file->path) && nb_folder_holds(folder, "adapter_model.bin"))
        return nb_fail(
            err,
            "%s has only adapter_model.bin; save it as safetensors with PEFT's save_pretrained",
            folder);
    file->tensors = nb_tensor_files_open_file(file->path, err);
    if (!file->tensors)
        return false;
    file->prefix =
        nb_find_text_prefix(file->tensors, NB_PEFT_PREFIX,
                            config ? nb_module_prefix(&config->layout) : nb_text_prefixes[0]);
    return true;
}

static void close_file(weights_file *file)
{
    nb_tensor_files_free(file->tensors);
    free(file->path);
}

static nb_tensor_name name_in(const weights_file *file, const nb_model_config *config,
                              const nb_lora *lora, int32_t layer, nb_module_id id,
                              nb_parameter_role role)
{
    return nb_parameter_name(file->prefix, config, &lora->targets, layer, id, role);
}

/* The copy of a frozen table that PEFT has saved from within its wrapper, or NULL. */
static const nb_stored_tensor *take_copy(const weights_file *file, const nb_model_config *config,
                                         nb_module_id id)
{
    static const char *const wrappers[] = {"base_layer", "token_adapter.base_layer",
                                           "base_layer.token_adapter.base_layer"};
    nb_tensor_name path = nb_prefixed_name(file->prefix, nb_module_path(0, config->kinds, id).text);
    const nb_stored_tensor *copy = NULL;
    for (size_t i = 0; !copy && i < NB_COUNT(wrappers); i++)
        copy = nb_tensor_files_take(
            file->tensors,
            nb_spell_name(NB_PEFT_PREFIX "%s.%s.weight", path.text, wrappers[i]).text);
    return copy;
}

static bool check_untrained(const nb_stored_tensor *b, nb_error *err)
{
    nb_weight_format format;
    if (!nb_float_format_of(&format, b, err))
        return false;
    float values[PIECE_VALUES];
    int64_t value_count = (int64_t)(b->size_bytes / nb_float_size(format));
    for (int64_t first = 0; first < value_count; first += PIECE_VALUES) {
        int64_t count = NB_MIN(PIECE_VALUES, value_count - first);
        if (!nb_read_finite(values, b, format, first, count, err))
            return false;
        if (nb_largest_magnitude(values, count) > 0)
            return nb_fail(
                err,
                "%s has trained values in %.200s, which the text model does not use; use "
                "an adapter that was trained on text alone",
                b->file->path, b->name);
    }
    return true;
}

static bool is_of_router_or_expert(const char *name)
{
    return strstr(name, ".gate.") || strstr(name, ".router.") ||
           strstr(name, ".shared_expert_gate.") || strstr(name, ".experts.");
}

/* Training on text leaves B at zero in a tower, so such a pair changes nothing. */
static bool check_leftovers(const weights_file *file, const nb_model_config *config, nb_error *err)
{
    const size_t start = strlen(NB_PEFT_PREFIX);
    const nb_stored_tensor *tensor;
    while ((tensor = nb_tensor_files_take_leftover(file->tensors))) {
        const char *name = tensor->name;
        bool is_b = strstr(name, nb_role_suffix(NB_LORA_B));
        bool is_of_lora = is_b || strstr(name, nb_role_suffix(NB_LORA_A)) ||
                          strstr(name, nb_role_suffix(NB_DORA_MAGNITUDES));
        if (nb_find_experts(config) && is_of_router_or_expert(name)) {
            nb_error_set(err,
                         "%s holds %.200s, but routers and gates of shared experts, which PEFT's "
                         "all-linear takes in, cannot be adapted, and routed experts only through "
                         "target_parameters",
                         file->path, name);
            return fail_with_plain_targets(config, err);
        }
        if (!is_of_lora || strncmp(name, NB_PEFT_PREFIX, start) != 0 ||
            !nb_is_passed_over(config, file->prefix, name + start))
            return nb_fail(
                err,
                "%s holds %.200s, which is no LoRA matrix of this model; use an adapter for "
                "its %d layers, with names like %s",
                file->path, name, config->layer_count,
                nb_parameter_name(nb_module_prefix(&config->layout), config, &(nb_module_set){0}, 0,
                                  nb_kind_of(config, 0)->modules[0].id, NB_LORA_A)
                    .text);
        if (is_b && !check_untrained(tensor, err))
            return false;
    }
    return true;
}

/* Whether the file has any of a module's tensors. */
static bool take_lora(const weights_file *file, const nb_model_config *config, const nb_lora *lora,
                      int32_t layer, nb_module_id id)
{
    bool is_stored = false;
    for (nb_parameter_role role = 0; role <= (lora->use_dora ? NB_DORA_MAGNITUDES : NB_LORA_B);
         role++)
        if (nb_tensor_files_take(file->tensors, name_in(file, config, lora, layer, id, role).text))
            is_stored = true;
    return is_stored;
}

/* What the embedding and the head have in the file besides a LoRA. */
static void take_tables(const weights_file *file, const nb_model_config *config,
                        const nb_lora *lora)
{
    if (lora->embedding_tokens.count > 0) {
        nb_tensor_files_take(file->tensors,
                             name_in(file, config, lora, 0, NB_EMBED_TOKENS, NB_TOKEN_ROWS).text);
        take_copy(file, config, NB_EMBED_TOKENS);
    }
    /* Beside such a copy of a tied head, PEFT saves the embedding's rows once more. */
    if (nb_lora_tokens_in_head(lora, config)->count > 0)
        nb_tensor_files_take(file->tensors,
                             name_in(file, config, lora, 0, NB_LM_HEAD, NB_TOKEN_ROWS).text);
    if (nb_lora_changes_head(lora, config))
        take_copy(file, config, NB_LM_HEAD);
}

/* Leaves the targets that have tensors. PEFT starts the others at zero, and ignores a tensor that
 * has no target. Only the targets tell which stack a tensor is for, so for experts the two must
 * agree. */
static bool find_targets(nb_lora *lora, const nb_model_config *config, const weights_file *file,
                         nb_error *err)
{
    int taken_count = 0, ignored_count = 0;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++) {
            bool exists =
                nb_find_module(nb_kind_of(config, layer), id) || (id == NB_LM_HEAD && layer == 0);
            bool is_target = lora->targets.has[layer][id];
            if (!exists || (nb_is_stack(id) && !is_target))
                continue;
            bool is_stored = take_lora(file, config, lora, layer, id) || nb_is_stack(id);
            lora->targets.has[layer][id] = is_stored && is_target;
            taken_count += is_stored && is_target;
            ignored_count += is_stored && !is_target;
        }
    }
    take_tables(file, config, lora);
    if (!check_leftovers(file, config, err))
        return false;
    if (taken_count == 0)
        return nb_fail(err, "%s holds no tensors%s; save the adapter again", file->path,
                       ignored_count > 0 ? " of its target_modules" : "");
    if (ignored_count > 0)
        nb_log("as in PEFT, the modules that " NB_PEFT_CONFIG_FILE
               " does not target are left out: %d in %s",
               ignored_count, file->path);
    return true;
}

static bool read_matrix(nb_adapter *adapter, const nb_parameter *matrix,
                        const nb_model_config *config, const weights_file *file, nb_error *err)
{
    const char *path = file->path;
    nb_tensor_name name =
        name_in(file, config, &adapter->lora, matrix->layer, matrix->module, matrix->role);
    const nb_stored_tensor *tensor = nb_tensor_files_take(file->tensors, name.text);
    nb_weight_format format;
    if (!tensor)
        return nb_fail(err, "%s lacks %s; save the adapter again", path, name.text);
    if (!nb_float_format_of(&format, tensor, err))
        return false;
    nb_shape shape = nb_peft_shape(matrix);
    if (!nb_shape_equal(&tensor->shape, &shape))
        return nb_fail(err,
                       "%s holds %s as %s, but this model and the adapter's r need %s; check that "
                       "the adapter was trained on this model",
                       path, name.text, nb_shape_format(&tensor->shape).text,
                       nb_shape_format(&shape).text);

    int64_t count = matrix->rows * matrix->cols;
    float *own =
        adapter->values + matrix->offset; /* also serves for the bytes as they are stored */
    float *values = nb_try_alloc((size_t)count, sizeof *values, "reading the adapter", err);
    bool ok = values && nb_stored_tensor_read(own, tensor, 0, tensor->size_bytes, err);
    if (ok && !nb_widen_finite(values, own, format, count))
        ok = nb_fail(err, "%s has an infinite or NaN value in %s; use an earlier checkpoint", path,
                     name.text);
    if (ok)
        nb_from_peft_order(own, values, matrix);
    free(values);
    return ok;
}

static nb_adapter *read_adapter(const nb_lora *lora, const nb_model_config *config,
                                const weights_file *file, nb_error *err)
{
    nb_adapter *adapter = nb_adapter_zeroed(lora, config, err);
    for (int32_t i = 0; adapter && i < adapter->parameters.count; i++) {
        if (!read_matrix(adapter, &adapter->parameters.items[i], config, file, err)) {
            nb_adapter_free(adapter);
            return NULL;
        }
    }
    return adapter;
}

static bool fail_in_options(const char *folder, nb_error *err)
{
    return nb_fail_at(err, "%s/" NB_PEFT_CONFIG_FILE, folder);
}

nb_adapter *nb_peft_read(const char *folder, const nb_model_config *config, nb_error *err)
{
    nb_lora lora;
    weights_file file = {0};
    json_t *options = nb_peft_read_config(folder, err);
    bool ok = options &&
              (parse_options(&lora, options, config, err) || fail_in_options(folder, err)) &&
              open_file(&file, folder, config, err) &&
              (nb_peft_targets(&lora.targets, options, config, file.prefix, err) ||
               fail_in_options(folder, err)) &&
              find_targets(&lora, config, &file, err);
    nb_adapter *adapter = ok ? read_adapter(&lora, config, &file, err) : NULL;
    close_file(&file);
    json_decref(options);
    return adapter;
}

/* Either may have been rounded to 16 bits. */
static bool rows_agree(const float *a, const float *b, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        if (fabsf(a[i] - b[i]) > fabsf(b[i]) / 128 + 1e-7F)
            return false;
    return true;
}

static bool check_copy(const nb_stored_tensor *copy, const nb_weight *weight, int32_t vocab_size,
                       const nb_trained_tokens *replaced, nb_error *err)
{
    nb_weight_format format;
    if (!nb_float_format_of(&format, copy, err))
        return false;
    const nb_shape shape = nb_matrix_shape(vocab_size, weight->cols);
    float *saved = nb_alloc(2 * (size_t)weight->cols, sizeof *saved), *own = saved + weight->cols;
    bool ok = true, agrees = nb_shape_equal(&copy->shape, &shape);
    for (int32_t row = 0; ok && agrees && row < weight->rows; row++) {
        nb_weight_decode(own, weight, row * weight->cols, weight->cols);
        ok = nb_read_finite(saved, copy, format, row * weight->cols, weight->cols, err);
        agrees = rows_agree(saved, own, weight->cols) || nb_find_trained_token(replaced, row) >= 0;
    }
    free(saved);
    return ok && (agrees ||
                  nb_fail(err,
                          "%s holds %.200s, which differs from this model's; give the model "
                          "that the adapter was trained on as --model, saved after any resizing",
                          copy->file->path, copy->name));
}

bool nb_peft_check_copy(const char *folder, const nb_lora *lora, const nb_model_config *config,
                        nb_module_id module, const nb_weight *weight, nb_error *err)
{
    weights_file file = {0};
    bool ok = open_file(&file, folder, config, err);
    const nb_stored_tensor *copy = ok ? take_copy(&file, config, module) : NULL;
    if (copy)
        ok = check_copy(copy, weight, nb_lora_vocab_size(lora, config),
                        module == NB_LM_HEAD ? nb_lora_tokens_in_head(lora, config)
                                             : &lora->embedding_tokens,
                        err);
    close_file(&file);
    return ok;
}

static bool add_values(nb_hasher *hasher, const nb_stored_tensor *tensor, nb_error *err)
{
    float values[PIECE_VALUES];
    nb_weight_format format;
    if (!nb_float_format_of(&format, tensor, err))
        return false;
    int64_t value_count = (int64_t)(tensor->size_bytes / nb_float_size(format));
    for (int64_t first = 0; first < value_count; first += PIECE_VALUES) {
        int64_t count = NB_MIN(PIECE_VALUES, value_count - first);
        if (!nb_read_finite(values, tensor, format, first, count, err))
            return false;
        nb_hasher_add(hasher, values, (size_t)count * sizeof *values);
    }
    return true;
}

static bool ends_with(const char *text, const char *end)
{
    size_t length = strlen(text), end_length = strlen(end);
    return length >= end_length && strcmp(text + length - end_length, end) == 0;
}

enum { STAGE_PLACES = NB_MODULE_COUNT * NB_PARAMETER_ROLE_COUNT };

/* The stage of a module's tensor, with the head after all the layers that any model could have; or
 * -1 if the name does not start as it should. */
static int find_stage(const weights_file *file, const char *name, nb_module_id id)
{
    if (id == NB_LM_HEAD || id == NB_EMBED_TOKENS)
        return id == NB_LM_HEAD ? NB_MAX_STAGES - 1 : NB_EMBEDDING_STAGE;
    nb_tensor_name start = nb_spell_name(NB_PEFT_PREFIX "%s", file->prefix);
    if (strncmp(name, start.text, strlen(start.text)) != 0)
        return -1;
    const char *rest = name + strlen(start.text);
    bool is_in_layer = strncmp(rest, "layers.", strlen("layers.")) == 0;
    long layer = is_in_layer ? strtol(rest + strlen("layers."), NULL, 10) : 0;
    bool fits =
        layer >= 0 && layer < NB_MAX_LAYERS && is_in_layer != (id == NB_PER_LAYER_MODEL_PROJECTION);
    return fits ? nb_layer_stage((int32_t)layer) : -1;
}

/* Where a tensor comes in the flat array, among all that any model could have; or -1. A stack that
 * is adapted alone counts as the second, which leaves the order as it is. */
static int find_place(const weights_file *file, const char *name)
{
    for (nb_module_id id = 0; id < NB_MODULE_COUNT; id++) {
        const char *stack = id == NB_EXPERTS_GATE_UP ? "experts.base_layer" : "experts";
        int stage = find_stage(file, name, id);
        for (nb_parameter_role role = 0; stage >= 0 && role < NB_PARAMETER_ROLE_COUNT; role++) {
            nb_tensor_name end = nb_spell_name(
                ".%s%s", nb_is_stack(id) ? stack : nb_module_name(id), nb_role_suffix(role));
            if (ends_with(name, end.text))
                return stage * STAGE_PLACES + (int)(id * NB_PARAMETER_ROLE_COUNT + role);
        }
    }
    return -1;
}

bool nb_peft_hash(nb_hash *hash, const char *folder, nb_error *err)
{
    enum { PLACE_COUNT = NB_MAX_STAGES * STAGE_PLACES };
    weights_file file = {0};
    nb_hasher *hasher = nb_hasher_new();
    bool ok = open_file(&file, folder, NULL, err);
    const nb_stored_tensor *tensor, **ordered = nb_alloc(PLACE_COUNT, sizeof(nb_stored_tensor *));
    for (size_t i = 0; ok && (tensor = nb_tensor_files_tensor_at(file.tensors, i)); i++) {
        int place = find_place(&file, tensor->name);
        if (place >= 0)
            ordered[place] = tensor;
    }
    for (int place = 0; ok && place < PLACE_COUNT; place++)
        ok = !ordered[place] || add_values(hasher, ordered[place], err);
    free(ordered);
    *hash = nb_hasher_result(hasher);
    nb_hasher_free(hasher);
    close_file(&file);
    return ok;
}
