#include "engine/model/job_cases.h"

#include <limits.h>
#include <stdlib.h>

#include "model/shards/pack/records.h"

enum { OVER_A_WARP_TOKENS = 35 }; /* a warp of the CUDA linear's own kernels makes 32 rows */

nb_case *nb_add_case(nb_job_cases *cases, nb_case c)
{
    NB_ASSERT(cases->count < NB_MAX_JOB_CASES);
    cases->items[cases->count] = c;
    return &cases->items[cases->count++];
}

nb_case *nb_add_case_like(nb_job_cases *cases, const char *name,
                          void (*run)(nb_rig *, const nb_case *), nb_case like)
{
    like.name = name;
    like.run = run;
    like.tokens = NB_FEW_TOKENS;
    return nb_add_case(cases, like);
}

nb_case *nb_add_norm_case(nb_job_cases *cases, const char *name, int64_t width, int32_t size,
                          nb_weight_format format)
{
    return nb_add_case_like(
        cases, name, nb_case_rms_norm,
        (nb_case){.width = size, .run_count = (int32_t)(width / size), .format = format});
}

nb_case *nb_add_glu_case(nb_job_cases *cases, const char *name, int64_t width,
                         nb_activation activation)
{
    return nb_add_case_like(cases, name, nb_case_glu,
                            (nb_case){.width = width, .amplitude = 6, .activation = activation});
}

void nb_pack_examples(const nb_job_cases *cases, nb_case *c)
{
    static const int32_t roots[] = {1, 134, 15}, forked[] = {1, 70, 66, 2, 11};
    if (cases->workload->limits.fork_count > 0) {
        memcpy(c->lengths, forked, sizeof forked);
        c->depths[2] = c->depths[3] = 1;
    } else {
        memcpy(c->lengths, roots, sizeof roots);
    }
    c->tokens = 150;
}

nb_weight_format nb_norm_format(const nb_layer_kind *kind, nb_norm_id norm)
{
    if (!kind->norms[norm].name)
        return NB_WEIGHT_ABSENT;
    return kind->norms[norm].is_stored_less_one ? NB_WEIGHT_F32 : NB_WEIGHT_BF16;
}

/* The check runs before the shards are downloaded, so their sizes must tell how they were packed.
 */
static nb_quant quant_of(const nb_workload *workload, int32_t stage)
{
    nb_quant nearest = NB_QUANT_NF4;
    long long least_gap = LLONG_MAX, size_bytes = (long long)workload->base_bytes.of_shard[stage];
    for (nb_quant quant = NB_QUANT_NF4; quant <= NB_QUANT_FP8; quant++) {
        long long gap =
            llabs((long long)nb_expected_shard_bytes(&workload->config, quant, stage) - size_bytes);
        if (gap < least_gap) {
            nearest = quant;
            least_gap = gap;
        }
    }
    return nearest;
}

static nb_weight_record record_of(const nb_workload *workload, int32_t layer, nb_module_id module)
{
    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    nb_shard_slots(slots, &workload->config, nb_layer_stage(layer));
    const nb_slot *slot = slots;
    while (slot->role != NB_ROLE_LINEAR || slot->module != module)
        slot++;
    return nb_expected_record(slot, &workload->config, quant_of(workload, slot->stage));
}

/* A case has one format, that of its first part, but for parts that stay in 16 bits. */
static void add_part(nb_case *c, int part, const nb_workload *workload, int32_t layer,
                     const nb_module *module)
{
    nb_weight_record record = record_of(workload, layer, module->id);
    if (part == 0) {
        c->width = module->inputs;
        c->format = record.format;
        c->scales.is_single_quantized = !record.is_double_quantized;
        c->scales.block = record.block;
    } else if (nb_is_quantized(c->format) && !nb_is_quantized(record.format)) {
        c->bf16_parts |= 1U << part;
    }
    c->has_bias |= module->has_bias;
    if (!nb_is_adapted(workload, layer, module->id))
        c->unadapted_parts |= 1U << part;
}

static nb_case *add_product_case(nb_job_cases *cases, const char *name,
                                 void (*run)(nb_rig *, const nb_case *))
{
    const nb_workload *workload = cases->workload;
    return nb_add_case(cases, (nb_case){name, run, .tokens = OVER_A_WARP_TOKENS,
                                        .rank = workload->lora.rank,
                                        .skips_backward = workload->purpose != NB_TRAIN});
}

nb_case *nb_add_linear_case(nb_job_cases *cases, const char *name, int32_t layer,
                            nb_layer_linear linear)
{
    const nb_workload *workload = cases->workload;
    const nb_layer_kind *kind = nb_kind_of(&workload->config, layer);
    nb_case *c = add_product_case(cases, name, nb_case_linear);
    c->dropout = workload->purpose == NB_TRAIN ? (float)workload->lora.dropout : 0;
    c->keeps_decoded = true;
    c->is_sampling = workload->purpose == NB_GENERATE;
    c->spare_cols = cases->kernels->spare_cols;
    for (int i = 0, part = 0; i < kind->module_count; i++) {
        if (kind->modules[i].linear != linear)
            continue;
        add_part(c, part, workload, layer, &kind->modules[i]);
        c->outputs[part++] = kind->modules[i].outputs;
    }
    return c;
}

nb_case *nb_add_experts_case(nb_job_cases *cases, const char *name, int32_t layer)
{
    const nb_workload *workload = cases->workload;
    const nb_layer_kind *kind = nb_kind_of(&workload->config, layer);
    nb_case *c = add_product_case(cases, name, nb_case_experts);
    add_part(c, 0, workload, layer, nb_find_module(kind, NB_EXPERTS_GATE_UP));
    add_part(c, 1, workload, layer, nb_find_module(kind, NB_EXPERTS_DOWN));
    c->experts = kind->experts.sizes;
    c->activation = workload->config.activation;
    c->allows_three_roundings = true;
    c->clamp = kind->experts.clamp;
    /* A value near the limit could be rounded to its other side, where the gradient is wholly
     * different. So the limit lies beyond the random values, and only the case's biases pass it. */
    if (c->clamp.limit > 0)
        c->clamp.limit = 10;
    c->has_residual = kind->experts.beside != NB_NORMED_MLP;
    return c;
}
