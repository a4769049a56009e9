#include "engine/model/workload.h"

nb_linear_sizes nb_linear_sizes_of(const nb_workload *workload, int32_t layer,
                                   nb_layer_linear linear)
{
    const nb_layer_kind *kind = nb_kind_of(&workload->config, layer);
    nb_linear_sizes sizes = {0};
    for (int i = 0; i < kind->module_count; i++) {
        const nb_module *module = &kind->modules[i];
        if (module->linear != linear)
            continue;
        sizes.input_count = module->inputs;
        sizes.output_count += module->outputs;
        sizes.adapted_count += nb_is_adapted(workload, layer, module->id);
    }
    sizes.rank = sizes.adapted_count > 0 ? workload->lora.rank : 0;
    return sizes;
}

/* A trained head has all of a chunk's logits and their gradient in memory, so it takes fewer. */
int64_t nb_loss_chunk_rows(const nb_workload *workload, const nb_kernels *kernels)
{
    int64_t most_rows = kernels->activation_dtype == NB_F32 ? 256 : 512;
    return nb_trains_head(workload) ? NB_MIN(kernels->loss_chunk_rows, most_rows)
                                    : kernels->loss_chunk_rows;
}
