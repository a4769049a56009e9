#include "model/shards/pack/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "model/formats/floats.h"
#include "model/shards/pack/prequantized.h"
#include "model/shards/pack/records.h"
#include "model/shards/pack/tensor_names.h"

#define MISMATCH_REMEDY "; check that config.json and the weights belong to the same model"

/* Has every slot, the head included. */
static nb_model_plan *plan_slots(const nb_model_config *config)
{
    nb_model_plan *plan = nb_alloc(1, sizeof *plan);
    plan->shard_count = nb_shard_count(config);
    plan->shards = nb_alloc((size_t)plan->shard_count, sizeof *plan->shards);
    for (int32_t index = 0; index < plan->shard_count; index++) {
        nb_shard_plan *shard = &plan->shards[index];
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        shard->weight_count = nb_shard_slots(slots, config, index);
        for (int i = 0; i < shard->weight_count; i++)
            shard->weights[i].slot = slots[i];
    }
    return plan;
}

size_t nb_shard_plan_lay_out(nb_weight_record *records, nb_weight_offsets *offsets,
                             const nb_shard_plan *plan)
{
    for (int i = 0; i < plan->weight_count; i++)
        records[i] = plan->weights[i].record;
    return nb_shard_lay_out(offsets, records, plan->weight_count);
}

static void measure(nb_model_plan *plan)
{
    nb_weight_record records[NB_MAX_SHARD_WEIGHTS] = {0};
    nb_weight_offsets offsets[NB_MAX_SHARD_WEIGHTS];
    for (int32_t s = 0; s < plan->shard_count; s++)
        plan->shards[s].size_bytes = nb_shard_plan_lay_out(records, offsets, &plan->shards[s]);
}

static bool plan_floats(nb_weight_plan *weight, const nb_model_config *config, nb_quant quant,
                        nb_error *err)
{
    const nb_stored_tensor *tensor = weight->tensor;
    if (!nb_float_format_of(&weight->source_format, tensor, err))
        return false;
    nb_shape shape = weight->slot.shape;
    if (!nb_shape_equal(&tensor->shape, &shape))
        return nb_fail(err, "%s holds %s as %s, but config.json needs %s" MISMATCH_REMEDY,
                       tensor->file->path, tensor->name, nb_shape_format(&tensor->shape).text,
                       nb_shape_format(&shape).text);
    weight->record = nb_floats_record(&weight->slot, weight->source_format, config, quant);
    return true;
}

static bool plan_tensor(nb_weight_plan *weight, const nb_model_plan *plan, const char *folder,
                        const nb_model_config *config, nb_quant quant, nb_error *err)
{
    if (!weight->tensor)
        return nb_fail(err, "the weights in %s lack %s" MISMATCH_REMEDY, folder,
                       nb_prefixed_name(plan->prefix, weight->slot.name).text);
    if (!nb_plan_prequantized(weight, plan->checkpoint, config, err))
        return false;
    if (!nb_is_quantized(weight->source_format))
        return plan_floats(weight, config, quant, err);
    if (!nb_slot_routes(&weight->slot))
        return true;
    weight->decoded = nb_decode_prequantized(weight, err);
    weight->source_format = NB_WEIGHT_F32;
    weight->record = nb_floats_record(&weight->slot, NB_WEIGHT_F32, config, quant);
    return weight->decoded != NULL;
}

static bool plan_weight(nb_weight_plan *weight, const nb_model_plan *plan, const char *folder,
                        const nb_model_config *config, nb_quant quant, nb_error *err)
{
    if (!weight->parts)
        return plan_tensor(weight, plan, folder, config, quant, err);
    const nb_weight_plan *first = weight->parts;
    for (nb_weight_plan *part = weight->parts; part < first + weight->part_count; part++) {
        if (!plan_tensor(part, plan, folder, config, NB_QUANT_NONE, err))
            return false;
        if (part->source_format != first->source_format ||
            memcmp(&part->record.block, &first->record.block, sizeof first->record.block) != 0)
            return nb_fail(err,
                           "%s is stored in another type or with other blocks than %s; use a model "
                           "that has all of a layer's experts in one format",
                           part->tensor->name, first->tensor->name);
    }
    weight->source_format = first->source_format;
    if (nb_is_quantized(weight->source_format))
        return nb_plan_prequantized_stack(weight, err);
    weight->record = nb_floats_record(&weight->slot, weight->source_format, config, quant);
    return true;
}

/* The shard's size must tell where the table starts. */
static bool check_embeddings_alike(const nb_shard_plan *shard, nb_error *err)
{
    const nb_weight_plan *first = shard->weights, *last = first + shard->weight_count - 1;
    return first->source_format == last->source_format ||
           nb_fail(err, "%s is %s, but %s is %s; save the model in one type", first->tensor->name,
                   first->tensor->dtype, last->tensor->name, last->tensor->dtype);
}

static bool take_leftovers(nb_model_plan *plan, const nb_model_config *config, nb_error *err)
{
    const nb_stored_tensor *tensor;
    while ((tensor = nb_tensor_files_take_leftover(plan->checkpoint))) {
        if (config->stored.linear_format == NB_WEIGHT_FP8 && nb_scales_activations(tensor->name))
            continue;
        if (nb_is_passed_over(config, plan->prefix, tensor->name)) {
            plan->others =
                nb_realloc(plan->others, plan->other_count + 1, sizeof(nb_stored_tensor *));
            plan->others[plan->other_count++] = tensor;
            continue;
        }
        /* Old checkpoints store this buffer, which transformers computes afresh too. */
        if (!strstr(tensor->name, ".rotary_emb.inv_freq"))
            return nb_fail(err, "%s holds %.200s, which has no place in this model" MISMATCH_REMEDY,
                           tensor->file->path, tensor->name);
    }
    return true;
}

/* Dequantized models often keep their quantization_config, which would keep --quant from them. */
static bool check_quantized_as_stated(const nb_model_plan *plan, const char *folder,
                                      const nb_model_config *config, nb_error *err)
{
    for (int32_t s = 0; s < plan->shard_count; s++)
        for (int i = 0; i < plan->shards[s].weight_count; i++)
            if (nb_is_quantized(plan->shards[s].weights[i].source_format))
                return true;
    return !(nb_is_quantized(config->stored.linear_format) || config->stored.has_mxfp4_experts) ||
           nb_fail(err,
                   "config.json says that the model is quantized, but no weight in %s is; remove "
                   "its quantization_config",
                   folder);
}

/* For two checked tensors of one shape. */
static bool compare_values(bool *equal, const nb_weight_plan *a, const nb_weight_plan *b,
                           nb_error *err)
{
    enum { PIECE_VALUES = 4096 };
    float left[PIECE_VALUES], right[PIECE_VALUES];
    int64_t value_count = nb_planned_value_count(a);
    *equal = true;
    for (int64_t first = 0; *equal && first < value_count; first += PIECE_VALUES) {
        int64_t count = NB_MIN(PIECE_VALUES, value_count - first);
        if (!nb_read_finite(left, a->tensor, a->source_format, first, count, err) ||
            !nb_read_finite(right, b->tensor, b->source_format, first, count, err))
            return false;
        for (int64_t i = 0; i < count; i++)
            *equal &= left[i] == right[i];
    }
    return true;
}

/* As in transformers, a tied model stays tied unless it stores a head that differs. */
static bool tie_head(nb_shard_plan *last, const nb_weight_plan *embedding, nb_error *err)
{
    const nb_weight_plan *head = &last->weights[last->weight_count - 1];
    bool equal = !nb_is_quantized(head->source_format);
    if (equal && head->tensor != embedding->tensor && !compare_values(&equal, embedding, head, err))
        return false;
    if (equal)
        last->weight_count--;
    else
        nb_warn("config.json ties the embeddings, but the stored lm_head.weight differs from them; "
                "using both as they are stored");
    return true;
}

static bool assign_tensors(nb_model_plan *plan, const char *folder, const nb_model_config *config,
                           nb_quant quant, nb_error *err)
{
    nb_shard_plan *first = plan->shards, *last = first + plan->shard_count - 1;
    plan->prefix = nb_find_text_prefix(plan->checkpoint, "", nb_module_prefix(&config->layout));
    for (nb_shard_plan *shard = first; shard <= last; shard++)
        for (int i = 0; i < shard->weight_count; i++)
            nb_take_tensors(&shard->weights[i], plan, nb_find_experts(config));

    nb_weight_plan *embedding = &first->weights[0], *head = &last->weights[last->weight_count - 1];
    /* A shared tensor may be stored under either name. */
    if (config->tied_embeddings || config->stored.is_tie_disputed) {
        embedding->tensor = embedding->tensor ? embedding->tensor : head->tensor;
        head->tensor = head->tensor ? head->tensor : embedding->tensor;
    }

    for (nb_shard_plan *shard = first; shard <= last; shard++)
        for (int i = 0; i < shard->weight_count; i++)
            if (!plan_weight(&shard->weights[i], plan, folder, config, quant, err))
                return false;
    return check_embeddings_alike(first, err) && take_leftovers(plan, config, err) &&
           check_quantized_as_stated(plan, folder, config, err) &&
           (!config->tied_embeddings || tie_head(last, embedding, err));
}

nb_model_plan *nb_model_plan_open(const char *folder, const nb_model_config *config, nb_quant quant,
                                  nb_error *err)
{
    nb_model_plan *plan = plan_slots(config);
    plan->checkpoint = nb_tensor_files_open_folder(folder, err);
    if (!plan->checkpoint || !assign_tensors(plan, folder, config, quant, err)) {
        nb_model_plan_free(plan);
        return NULL;
    }
    measure(plan);
    return plan;
}

nb_model_plan *nb_model_plan_random(const nb_model_config *config, nb_quant quant)
{
    nb_model_plan *plan = plan_slots(config);
    plan->shards[plan->shard_count - 1].weight_count -= config->tied_embeddings;
    for (int32_t s = 0; s < plan->shard_count; s++) {
        for (int i = 0; i < plan->shards[s].weight_count; i++) {
            nb_weight_plan *weight = &plan->shards[s].weights[i];
            weight->source_format = NB_WEIGHT_BF16;
            weight->record = nb_expected_record(&weight->slot, config, quant);
            if (!nb_is_quantized(weight->record.format))
                weight->record =
                    nb_floats_record(&weight->slot, NB_WEIGHT_BF16, config, NB_QUANT_NONE);
        }
    }
    measure(plan);
    return plan;
}

void nb_model_plan_free(nb_model_plan *plan)
{
    if (!plan)
        return;
    for (int32_t s = 0; s < plan->shard_count; s++) {
        for (int i = 0; i < plan->shards[s].weight_count; i++) {
            free(plan->shards[s].weights[i].parts);
            free(plan->shards[s].weights[i].decoded);
        }
    }
    nb_tensor_files_free(plan->checkpoint);
    free(plan->others);
    free(plan->shards);
    free(plan);
}

size_t nb_model_plan_bytes(const nb_model_plan *plan, int32_t first)
{
    size_t size_bytes = 0;
    for (int32_t s = first; s < plan->shard_count; s++)
        size_bytes += plan->shards[s].size_bytes;
    return size_bytes;
}
