#include "model/export/exporter.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/config/fields.h"
#include "model/export/companions.h"
#include "model/export/dense.h"
#include "model/shards/pack/packer.h"
#include "model/shards/pack/prequantized.h"

/* For the headers, the index, the config and the card. */
enum { SMALL_FILE_BYTES = 1 << 20 };

bool nb_exporter_open(nb_exporter *exporter, const nb_export_options *options, nb_error *err)
{
    *exporter = (nb_exporter){.options = *options};
    nb_buffer text = {0};
    exporter->source = nb_model_source_open_at(options->model, options->commit, err);
    if (exporter->source && nb_model_source_config(exporter->source, &exporter->config, &text, err))
        exporter->config_json = nb_json_parse(text.data, text.size, 0, "config.json", err);
    nb_buffer_free(&text);
    return exporter->config_json != NULL;
}

static bool is_same_folder(const char *a, const char *b)
{
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

bool nb_exporter_stage(nb_exporter *exporter, nb_error *err)
{
    const char *output = exporter->options.output;
    if (is_same_folder(output, nb_model_source_folder(exporter->source)))
        return nb_fail(err, "%s is the model's own folder; give a new or empty one as --output",
                       output);
    exporter->staging = nb_staging_open(output, err);
    if (!exporter->staging)
        return false;
    const char *folder = nb_staging_folder(exporter->staging);
    exporter->files = nb_weight_files_new(folder, exporter->options.file_limit_bytes);
    return nb_copy_companions(exporter->source, exporter->config.layout.is_multimodal, folder, err);
}

bool nb_exporter_open_base(nb_exporter *exporter, nb_quant quant, size_t output_bytes,
                           nb_error *err)
{
    /* Before a download, not to waste it. */
    if (!nb_staging_check_space(exporter->staging, output_bytes + SMALL_FILE_BYTES, err) ||
        !nb_model_source_fetch_weights(exporter->source, err))
        return false;
    exporter->base =
        nb_model_plan_open(nb_model_source_folder(exporter->source), &exporter->config, quant, err);
    return exporter->base != NULL;
}

/* That of the embedding, which is never quantized. */
nb_weight_format nb_exporter_float_format(const nb_exporter *exporter)
{
    return exporter->base->shards[0].weights[0].source_format;
}

/* -- The weights -- */

typedef enum {
    AS_MODULE, /* as the writer has it */
    AS_FLOATS, /* in `format`, and decoded if it is quantized */
    AS_IT_IS,  /* byte for byte */
} treatment;

typedef struct {
    treatment treatment;
    nb_weight_format format;
    nb_weight_plan plan; /* whose slot has the name to write, unless that is the tensor's own */
} output;

/* The base's own, unless the class that config.json is going to name would not find it. */
static const char *output_prefix(const nb_exporter *exporter)
{
    const nb_checkpoint_layout *layout = &exporter->config.layout;
    const char *stored = exporter->base->prefix;
    bool is_known = layout->is_multimodal || (layout->other_parts && stored[0] != '\0');
    return is_known ? stored : nb_module_prefix(layout);
}

static nb_weight_format float_format_of(const nb_exporter *exporter, const nb_weight_writer *writer,
                                        const nb_weight_plan *plan)
{
    nb_weight_format usual = nb_exporter_float_format(exporter), stored = plan->source_format;
    if (nb_is_quantized(stored) || plan->decoded)
        return writer->float_format ? writer->float_format : usual;
    bool is_small = plan->slot.role == NB_ROLE_NORM || plan->slot.role == NB_ROLE_CONSTANT;
    return !writer->float_format || (is_small && stored != usual) ? stored : writer->float_format;
}

bool nb_exporter_stores_head(const nb_exporter *exporter)
{
    const nb_model_plan *base = exporter->base;
    const nb_shard_plan *last = &base->shards[base->shard_count - 1];
    const nb_weight_plan *head = &last->weights[last->weight_count - 1];
    return head->slot.role == NB_ROLE_HEAD && head->tensor != base->shards[0].weights[0].tensor;
}

static output copy_of(const nb_stored_tensor *tensor, const char *stem, const char *suffix)
{
    output copy = {.treatment = AS_IT_IS, .plan = {.tensor = tensor}};
    nb_tensor_name name = nb_spell_name("%s%s", stem, suffix);
    memcpy(copy.plan.slot.name, name.text, strlen(name.text));
    return copy;
}

static bool is_module(const nb_slot *slot, const nb_weight_writer *writer)
{
    if (slot->role == NB_ROLE_EMBEDDING)
        return writer->changes_embedding;
    return slot->role == NB_ROLE_HEAD ? writer->changes_head : slot->role == NB_ROLE_LINEAR;
}

/* The embedding's values in the head's slot. */
static output untied_head(const nb_exporter *exporter, const nb_weight_writer *writer)
{
    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    nb_weight_plan plan = exporter->base->shards[NB_EMBEDDING_STAGE].weights[0];
    plan.slot =
        slots[nb_shard_slots(slots, &exporter->config, nb_head_stage(&exporter->config)) - 1];
    nb_tensor_name name = nb_prefixed_name(output_prefix(exporter), plan.slot.name);
    memcpy(plan.slot.name, name.text, strlen(name.text) + 1);
    return (output){writer->changes_head ? AS_MODULE : AS_FLOATS,
                    float_format_of(exporter, writer, &plan), plan};
}

/* Returns how many it has listed. */
static size_t list_text_weights(output *outputs, const nb_exporter *exporter,
                                const nb_weight_writer *writer)
{
    const nb_model_plan *base = exporter->base;
    size_t count = 0;
    for (const nb_shard_plan *shard = base->shards; shard < base->shards + base->shard_count;
         shard++) {
        for (int i = 0; i < shard->weight_count; i++) {
            nb_weight_plan plan = shard->weights[i];
            if (plan.slot.role == NB_ROLE_HEAD && !nb_exporter_stores_head(exporter))
                continue;
            nb_tensor_name name = nb_prefixed_name(output_prefix(exporter), plan.slot.name);
            memcpy(plan.slot.name, name.text, strlen(name.text) + 1);
            bool is_left = writer->leaves_experts && nb_slot_is_stack(&plan.slot);
            if (is_left && plan.source_format == NB_WEIGHT_MXFP4) {
                outputs[count++] = copy_of(plan.tensor, name.text, NB_MXFP4_CODES);
                outputs[count++] = copy_of(plan.scales.blocks, name.text, NB_MXFP4_SCALES);
                continue;
            }
            outputs[count++] =
                (output){is_module(&plan.slot, writer) && !is_left ? AS_MODULE : AS_FLOATS,
                         float_format_of(exporter, writer, &plan), plan};
        }
    }
    if (writer->unties && !nb_exporter_stores_head(exporter))
        outputs[count++] = untied_head(exporter, writer);
    return count;
}

/* The result has another quantization_config or none, so no weight may stay in the base's. */
static bool list_other_weights(output *outputs, size_t *count, const nb_exporter *exporter,
                               const nb_weight_writer *writer, nb_error *err)
{
    const nb_model_plan *base = exporter->base;
    const nb_stored_tensor *codes = NULL; /* their scales come right after them */
    for (size_t i = 0; i < base->other_count; i++) {
        if (codes && nb_scales_weight(base->others[i], codes))
            continue;
        output *next = &outputs[(*count)++];
        if (!nb_plan_other_prequantized(&next->plan, base->others[i], base->checkpoint,
                                        &exporter->config, err))
            return false;
        codes = nb_is_quantized(next->plan.source_format) ? base->others[i] : NULL;
        next->treatment = codes ? AS_FLOATS : AS_IT_IS;
        next->format = float_format_of(exporter, writer, &next->plan);
    }
    return true;
}

/* Separate tensors stay so, unless transformers would not load them. The bytes are the same. */
static void declare_stack(nb_exporter *exporter, const output *out)
{
    const nb_weight_plan *stack = &out->plan;
    if (!stack->parts || !nb_find_experts(&exporter->config)->naming->loads_separate) {
        nb_dense_declare(exporter->files, &stack->slot, out->format);
        return;
    }
    for (int32_t i = 0; i < stack->part_count; i++) {
        nb_slot slot = stack->parts[i].slot;
        nb_tensor_name name = nb_prefixed_name(output_prefix(exporter), slot.name);
        memcpy(slot.name, name.text, strlen(name.text) + 1);
        nb_dense_declare(exporter->files, &slot, out->format);
    }
}

static void declare(nb_exporter *exporter, const nb_weight_writer *writer, const output *out)
{
    const nb_stored_tensor *tensor = out->plan.tensor;
    const nb_slot *slot = &out->plan.slot;
    if (nb_slot_is_stack(slot)) {
        declare_stack(exporter, out);
    } else if (out->treatment == AS_MODULE) {
        writer->declare(exporter, slot, writer->context);
    } else if (out->treatment == AS_FLOATS) {
        nb_dense_declare(exporter->files, slot, out->format);
    } else {
        const char *name = slot->name[0] ? slot->name : tensor->name;
        nb_weight_files_declare(exporter->files,
                                &(nb_tensor_to_write){name, tensor->dtype, tensor->shape, NULL}, 1);
    }
}

static bool copy_floats(nb_weight_files *files, const nb_weight_plan *plan, nb_weight_format format,
                        nb_error *err)
{
    if (!plan->parts)
        return nb_dense_copy(files, plan->tensor, format, err);
    bool ok = true;
    for (int32_t i = 0; ok && i < plan->part_count; i++)
        ok = nb_dense_copy(files, plan->parts[i].tensor, format, err);
    return ok;
}

static bool copy_bytes(nb_weight_files *files, const nb_stored_tensor *tensor, nb_error *err)
{
    enum { PIECE_BYTES = 1 << 20 };
    uint8_t *piece = nb_alloc(PIECE_BYTES, 1);
    bool ok = true;
    for (size_t first = 0; ok && first < tensor->size_bytes; first += PIECE_BYTES) {
        size_t size_bytes = NB_MIN(PIECE_BYTES, tensor->size_bytes - first);
        ok = nb_stored_tensor_read(piece, tensor, first, size_bytes, err) &&
             nb_weight_files_write(files, piece, size_bytes, err);
    }
    free(piece);
    return ok;
}

static bool write_output(nb_exporter *exporter, const nb_weight_writer *writer, const output *out,
                         nb_error *err)
{
    const nb_weight_plan *plan = &out->plan;
    if (out->treatment == AS_IT_IS)
        return copy_bytes(exporter->files, plan->tensor, err);
    if (out->treatment == AS_FLOATS && !nb_is_quantized(plan->source_format) && !plan->decoded)
        return copy_floats(exporter->files, plan, out->format, err);

    int thread_count = exporter->options.thread_count;
    nb_weight weight;
    void *memory = nb_pack_weight(&weight, plan, thread_count, err);
    if (!memory)
        return false;
    bool ok = out->treatment == AS_MODULE
                  ? writer->write(exporter, &plan->slot, &weight, writer->context, err)
                  : nb_dense_write(exporter->files, &plan->slot, out->format, &weight, NULL,
                                   thread_count, err);
    free(memory);
    return ok;
}

bool nb_exporter_write_weights(nb_exporter *exporter, const nb_weight_writer *writer, nb_error *err)
{
    const nb_model_plan *base = exporter->base;
    output *outputs = nb_alloc((size_t)base->shard_count * NB_MAX_SHARD_WEIGHTS + base->other_count,
                               sizeof *outputs);
    size_t count = list_text_weights(outputs, exporter, writer);
    bool ok = list_other_weights(outputs, &count, exporter, writer, err);
    for (size_t i = 0; ok && i < count; i++)
        declare(exporter, writer, &outputs[i]);

    /* Again, now that the size is known and the download may have gone to the same disk. */
    size_t size_bytes = nb_weight_files_size_bytes(exporter->files) + SMALL_FILE_BYTES;
    ok = ok && nb_staging_check_space(exporter->staging, size_bytes, err);
    for (size_t i = 0; ok && i < count; i++)
        ok = write_output(exporter, writer, &outputs[i], err);
    free(outputs);
    return ok;
}

/* -- config.json -- */

void nb_exporter_set_option(nb_exporter *exporter, const char *key, json_t *value)
{
    /* Some classes read the text model's member, so that must not say otherwise. */
    json_t *text = nb_json_get(exporter->config_json, "text_config");
    if (!value) {
        json_object_del(text, key);
        json_object_del(exporter->config_json, key);
        return;
    }
    if (json_object_get(text, key))
        json_object_set(text, key, value);
    json_object_set_new(exporter->config_json, key, value);
}

static void complete_config(nb_exporter *exporter, nb_weight_format float_format)
{
    json_t *config = exporter->config_json;
    /* A text model's tensors get the names of this class, whichever the base's had. */
    if (!exporter->config.layout.is_multimodal || !nb_field_is_set(config, "architectures"))
        json_object_set_new(config, "architectures", json_pack("[s]", exporter->config.class_name));
    /* transformers 5 reads the first, and everything older the second. */
    nb_exporter_set_option(exporter, "dtype", json_string(nb_torch_dtype(float_format)));
    nb_exporter_set_option(exporter, "torch_dtype", json_string(nb_torch_dtype(float_format)));
    /* A base that claims a tie but stores another head was trained with that head. */
    bool claims_tie = exporter->config.tied_embeddings || exporter->config.stored.is_tie_disputed;
    if (claims_tie && nb_exporter_stores_head(exporter))
        nb_exporter_set_option(exporter, "tie_word_embeddings", json_false());
    /* The Python files that Phi's map names are not carried along. */
    json_t *code = nb_json_get(config, "auto_map");
    json_object_del(code, "AutoConfig");
    json_object_del(code, "AutoModelForCausalLM");
}

bool nb_exporter_finish(nb_exporter *exporter, nb_weight_format float_format, nb_card card,
                        nb_error *err)
{
    NB_ASSERT(nb_weight_files_are_complete(exporter->files));
    const char *folder = nb_staging_folder(exporter->staging);
    card.base = exporter->options.model;
    card.commit = nb_model_source_commit(exporter->source);
    complete_config(exporter, float_format);
    if (!nb_card_write(folder, &card, err) ||
        !nb_write_settings_file(folder, "config.json", exporter->config_json, err) ||
        !nb_staging_commit(exporter->staging, "config.json", err))
        return false;
    nb_log("wrote the model to %s: %s, in %s%s", exporter->options.output,
           nb_bytes_text((double)nb_weight_files_size_bytes(exporter->files)).text,
           card.kind == NB_CARD_QUANTIZED ? "NF4 and " : "", nb_torch_dtype(float_format));
    return true;
}

void nb_exporter_close(nb_exporter *exporter)
{
    nb_progress_clear();
    nb_model_plan_free(exporter->base);
    nb_weight_files_free(exporter->files);
    nb_staging_free(exporter->staging);
    json_decref(exporter->config_json);
    nb_model_source_free(exporter->source);
}
