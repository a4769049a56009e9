#include "engine/model/job_cases.h"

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

void nb_pack_examples(nb_case *c)
{
    static const int32_t lengths[] = {1, 134, 15};
    memcpy(c->lengths, lengths, sizeof lengths);
    c->tokens = lengths[0] + lengths[1] + lengths[2];
}

nb_weight_format nb_norm_format(const nb_layer_kind *kind, nb_norm_id norm)
{
    if (!kind->norms[norm].name)
        return NB_WEIGHT_ABSENT;
    return kind->norms[norm].is_stored_less_one ? NB_WEIGHT_F32 : NB_WEIGHT_BF16;
}

/* The check runs before the shards are downloaded. So for a model that is stored as floats, the
 * format that the server packed it in is inferred from a shard's bytes for each weight. */
static void set_format(nb_case *c, const nb_workload *workload)
{
    const nb_model_config *config = &workload->config;
    if (nb_is_quantized(config->stored.linear_format)) {
        c->format = config->stored.linear_format;
        c->scales = (nb_rig_scales){.is_single_quantized = !config->stored.is_double_quantized,
                                    .block = config->stored.block};
        return;
    }
    int64_t value_bytes = (int64_t)workload->base_bytes.of_shard[nb_layer_stage(0)] /
                          nb_layer_weight_count(nb_kind_of(config, 0));
    c->format = value_bytes == 0   ? NB_WEIGHT_NF4
                : value_bytes == 1 ? NB_WEIGHT_FP8
                                   : config->stored.linear_format;
    if (c->format == NB_WEIGHT_FP8)
        c->scales.block = (nb_fp8_block){128, 128};
}

nb_case *nb_add_linear_case(nb_job_cases *cases, const char *name, int32_t layer,
                            nb_layer_linear linear)
{
    const nb_workload *workload = cases->workload;
    nb_case c = {name,
                 nb_case_linear,
                 .tokens = OVER_A_WARP_TOKENS,
                 .rank = workload->lora.rank,
                 .dropout = workload->purpose == NB_TRAIN ? (float)workload->lora.dropout : 0,
                 .skips_backward = workload->purpose != NB_TRAIN,
                 .keeps_decoded = true,
                 .spare_cols = cases->kernels->spare_cols};
    set_format(&c, workload);
    const nb_layer_kind *kind = nb_kind_of(&workload->config, layer);
    for (int i = 0, part = 0; i < kind->module_count; i++) {
        const nb_module *module = &kind->modules[i];
        if (module->linear != linear)
            continue;
        c.width = module->inputs;
        c.has_bias |= module->has_bias;
        if (!nb_is_adapted(workload, layer, module->id))
            c.unadapted_parts |= 1U << part;
        c.outputs[part++] = module->outputs;
    }
    return nb_add_case(cases, c);
}
