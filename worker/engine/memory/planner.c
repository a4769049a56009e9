#include "engine/memory/planner.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/memory/layer_window.h"

const char *nb_placement_name(nb_placement placement)
{
    static const char *const names[] = {
        [NB_PLACEMENT_AUTO] = "auto",
        [NB_PLACEMENT_REPLICATED] = "replicated",
        [NB_PLACEMENT_SHARDED] = "sharded",
        [NB_PLACEMENT_OFFLOAD] = "offload",
    };
    return names[placement];
}

const char *nb_memory_level_text(nb_memory_level level)
{
    static const char *const texts[] = {
        [NB_KEEP_ALL] = "keeping all activations",
        [NB_RECOMPUTE_FEED] = "recomputing gate and up",
        [NB_KEEP_LAYER_INPUTS] = "keeping only each layer's input",
    };
    return texts[level];
}

/* NCCL has been seen to take from 0.5 to 1.6 GB. */
size_t nb_gpu_reserve_bytes(int device_count)
{
    return (size_t)(device_count > 1 ? 512 + 1536 : 512) << 20;
}

/* -- The base -- */

/* It stays on the host under every layout. */
static size_t layer_input_table_bytes(const nb_workload *w)
{
    return nb_layer_input_table_bytes(&w->config, w->base_bytes.of_shard[NB_EMBEDDING_STAGE]);
}

static size_t embedding_bytes(const nb_workload *w)
{
    return w->base_bytes.of_shard[NB_EMBEDDING_STAGE] - layer_input_table_bytes(w);
}

static size_t head_bytes(const nb_workload *w)
{
    return w->base_bytes.of_shard[nb_head_stage(&w->config)];
}

/* Of the first device, whose shares are the largest. */
static size_t layer_share_bytes(const nb_workload *w, int device_count)
{
    size_t size_bytes = 0;
    for (int32_t shard = NB_FIRST_LAYER_STAGE; shard < nb_head_stage(&w->config); shard++)
        size_bytes += nb_share_of(w->base_bytes.of_shard[shard], 0, device_count).size_bytes;
    return size_bytes;
}

static size_t window_bytes(const nb_workload *w)
{
    size_t largest_bytes = 0;
    for (int32_t shard = NB_FIRST_LAYER_STAGE; shard < nb_head_stage(&w->config); shard++)
        largest_bytes = NB_MAX(largest_bytes, w->base_bytes.of_shard[shard]);
    return NB_WINDOW_LAYERS * largest_bytes;
}

/* One micro-batch's rows of a table of this size. */
static size_t looked_up_bytes(const nb_workload *w, size_t table_bytes)
{
    return (size_t)w->limits.token_count * (table_bytes / (size_t)w->config.vocab_size);
}

static size_t host_table_bytes(const nb_workload *w, nb_layout layout)
{
    return layer_input_table_bytes(w) + (layout.embeds_on_host ? embedding_bytes(w) : 0);
}

/* What a device allocates for the weights that it fetches. */
static size_t transit_bytes(const nb_workload *w, nb_layout layout)
{
    return (layout.placement == NB_PLACEMENT_REPLICATED ? 0 : window_bytes(w)) +
           looked_up_bytes(w, host_table_bytes(w, layout));
}

/* What is placed on a device for good. Every pass needs all of the head at once. */
static size_t resident_bytes(const nb_workload *w, nb_layout layout, int device_count)
{
    size_t size_bytes = head_bytes(w) + (layout.embeds_on_host ? 0 : embedding_bytes(w));
    if (layout.placement != NB_PLACEMENT_OFFLOAD)
        size_bytes +=
            layer_share_bytes(w, layout.placement == NB_PLACEMENT_SHARDED ? device_count : 1);
    return size_bytes;
}

size_t nb_whole_base_bytes(const nb_workload *workload)
{
    return workload->base_bytes.of_shard[NB_EMBEDDING_STAGE] + layer_share_bytes(workload, 1) +
           head_bytes(workload);
}

size_t nb_base_bytes_on_host(const nb_workload *workload, nb_layout layout)
{
    return host_table_bytes(workload, layout) +
           (layout.placement == NB_PLACEMENT_OFFLOAD ? layer_share_bytes(workload, 1) : 0);
}

/* -- One way to hold a workload -- */

static nb_memory_use use_of(const nb_machine *m, const nb_workload *w, nb_layout layout,
                            nb_memory_level level)
{
    nb_memory_plan *plan = nb_alloc(1, sizeof *plan);
    nb_memory_plan_make(plan, NULL, w, m->kernels, level);
    size_t working_bytes =
        plan->size_bytes + m->kernels->scratch_bytes(m->device, &plan->kernel_limits);
    free(plan);
    size_t base_bytes = resident_bytes(w, layout, m->device_count) + transit_bytes(w, layout);
    return (nb_memory_use){layout, level, base_bytes, base_bytes + working_bytes, 0};
}

size_t nb_needed_bytes(const nb_machine *machine, const nb_workload *workload,
                       const nb_memory_use *use)
{
    if (machine->is_gpu)
        return use->size_bytes + machine->reserve_bytes;
    size_t own_bytes = use->size_bytes - use->base_bytes + transit_bytes(workload, use->layout);
    return nb_whole_base_bytes(workload) + (size_t)machine->device_count * own_bytes;
}

static bool fits(const nb_machine *m, const nb_workload *w, const nb_memory_use *use)
{
    return nb_needed_bytes(m, w, use) <= m->free_bytes &&
           (!m->is_gpu || nb_base_bytes_on_host(w, use->layout) <= m->host_free_bytes);
}

/* -- The search, fastest first -- */

/* Recomputing costs more time than any of these layouts does, so every layout is tried at a level
 * before the next level is. */
static bool first_fit(nb_memory_use *use, const nb_machine *m, const nb_workload *w,
                      const nb_layout *layouts, size_t layout_count)
{
    nb_memory_level first =
        m->activations == NB_ACTIVATIONS_RECOMPUTE ? NB_KEEP_LAYER_INPUTS : NB_KEEP_ALL;
    nb_memory_level last =
        m->activations == NB_ACTIVATIONS_KEEP ? NB_KEEP_ALL : NB_KEEP_LAYER_INPUTS;
    for (nb_memory_level level = first; level <= last; level++) {
        for (size_t i = 0; i < layout_count; i++) {
            *use = use_of(m, w, layouts[i], level);
            if (fits(m, w, use))
                return true;
        }
    }
    return false;
}

bool nb_plan_level(nb_memory_use *use, const nb_machine *machine, const nb_workload *workload,
                   nb_layout layout)
{
    return first_fit(use, machine, workload, &layout, 1);
}

static bool plan_one(nb_memory_use *use, const nb_machine *m, const nb_workload *w,
                     nb_placement placement)
{
    /* A tied table is the head, which the device needs anyway. */
    bool host_saves = !w->config.tied_embeddings && w->limits.token_count < w->config.vocab_size;
    const nb_layout layouts[] = {{placement, false}, {placement, true}};
    if (placement != NB_PLACEMENT_REPLICATED)
        return nb_plan_level(use, m, w, layouts[host_saves]);
    return first_fit(use, m, w, layouts, m->is_gpu && host_saves ? 2 : 1);
}

bool nb_plan_placement(nb_memory_use *use, const nb_machine *machine, const nb_workload *workload,
                       nb_placement placement)
{
    if (placement != NB_PLACEMENT_AUTO)
        return plan_one(use, machine, workload, placement);
    /* Fetches are not timed, so the placement with fewer of them is taken to be faster. */
    for (placement = NB_PLACEMENT_REPLICATED; placement <= NB_PLACEMENT_OFFLOAD; placement++) {
        nb_memory_use tried;
        bool is_found = plan_one(&tried, machine, workload, placement);
        if (is_found || placement == NB_PLACEMENT_REPLICATED ||
            nb_needed_bytes(machine, workload, &tried) < nb_needed_bytes(machine, workload, use))
            *use = tried;
        if (is_found)
            return true;
    }
    return false;
}

void nb_plan_spare_memory(nb_memory_use *use, const nb_machine *machine,
                          const nb_workload *workload)
{
    /* The other placements are chosen to save memory. */
    if (!machine->kernels->preparation || use->layout.placement != NB_PLACEMENT_REPLICATED)
        return;
    /* Decoded weights only save time, so they leave a sixteenth free for other programs on the
     * card. */
    size_t usable_bytes = machine->free_bytes - machine->free_bytes / 16;
    size_t needed_bytes = nb_needed_bytes(machine, workload, use);
    for (int32_t count = workload->config.layer_count; count > 0; count--) {
        size_t size_bytes =
            nb_memory_plan_keep_decoded(NULL, NULL, workload, machine->kernels, count);
        if (needed_bytes + size_bytes <= usable_bytes) {
            use->decoded_layer_count = count;
            use->base_bytes += size_bytes;
            use->size_bytes += size_bytes;
            return;
        }
    }
}
