#include "engine/memory/memory_budget.h"

#include <stdio.h>

#include "base/host_memory.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "engine/memory/card_claim.h"

typedef nb_memory_pool pool;

static nb_short_text text(size_t size_bytes)
{
    return nb_bytes_text((double)size_bytes);
}

static void cap(pool *p, size_t limit_bytes)
{
    p->is_capped = limit_bytes > 0 && limit_bytes < p->machine.free_bytes;
    if (p->is_capped)
        p->machine.free_bytes = limit_bytes;
}

static bool measure(pool *p, const nb_backend *backend, nb_device *device, int index,
                    const nb_workload *workload, nb_error *err)
{
    int count = backend->device_count;
    *p = (pool){0};
    p->machine = (nb_machine){.kernels = backend->kernels,
                              .device = device,
                              .device_count = count,
                              .is_gpu = backend->cuda != NULL,
                              .activations = backend->activations};
    /* Linux grants memory that it does not have, and kills the process when it is first touched. */
    size_t host_bytes = nb_available_memory_bytes();
    if (!backend->cuda) {
        snprintf(p->name, sizeof p->name, "%d CPU device%s", count, nb_plural(count));
        p->machine.free_bytes =
            host_bytes + (workload->base_is_loaded ? nb_whole_base_bytes(workload) : 0);
        cap(p, backend->memory_limit_bytes);
        return true;
    }
    snprintf(p->name, sizeof p->name, "device %d (%s)", index,
             backend->kernels->device_kind(device));
    p->machine.host_free_bytes = host_bytes;
    p->machine.reserve_bytes = nb_gpu_reserve_bytes(count);
    /* Counted on both sides of the measuring, so that one who allocates meanwhile is not missed. */
    int claimants_before = nb_count_claimants(backend, device);
    if (!backend->cuda->free_bytes(device, &p->machine.free_bytes, err))
        return false;
    int claimants_after = nb_count_claimants(backend, device);
    p->claimant_count = NB_MAX(claimants_before, claimants_after);
    p->machine.free_bytes /= (size_t)p->claimant_count;
    cap(p, backend->memory_limit_bytes);
    return true;
}

/* Follows the word "free". */
static nb_short_text whose_share(const pool *p)
{
    nb_short_text words = {""};
    if (p->is_capped)
        snprintf(words.text, sizeof words.text, " by --device-memory");
    else if (p->claimant_count > 1)
        snprintf(words.text, sizeof words.text, " for each of %d workers", p->claimant_count);
    return words;
}

/* -- Refusing -- */

static bool fits(const nb_machine *m, const nb_workload *w, nb_placement placement)
{
    nb_memory_use use;
    return nb_plan_placement(&use, m, w, placement);
}

static const char *remedy(const nb_machine *m, const nb_workload *w, nb_placement placement)
{
    nb_machine at_best = *m;
    at_best.activations = NB_ACTIVATIONS_AUTO;
    if (fits(&at_best, w, placement))
        return "use --activations auto";
    if (fits(m, w, NB_PLACEMENT_AUTO))
        return "use --placement auto";
    nb_workload shortest = *w;
    shortest.limits = (nb_micro_batch_limits){.token_count = 1, .example_length = 1};
    shortest.text_count = NB_MIN(w->text_count, 1);
    at_best.device_count = m->is_gpu ? m->device_count : 1;
    if (!fits(&at_best, &shortest, NB_PLACEMENT_AUTO))
        return "free some memory, or choose a smaller --model or --lora-r, or --quant nf4";
    if (w->purpose == NB_GENERATE)
        return "lower --max-new-tokens";
    return at_best.device_count < m->device_count
               ? "lower --micro-batch-tokens and --max-length, or --devices"
               : "lower --micro-batch-tokens and --max-length";
}

static bool refuse(const pool *p, const nb_workload *w, nb_placement wanted,
                   const nb_memory_use *closest, nb_error *err)
{
    const nb_machine *m = &p->machine;
    const char *placement = nb_placement_name(closest->layout.placement);
    size_t needed_bytes = nb_needed_bytes(m, w, closest);
    if (needed_bytes <= m->free_bytes)
        return nb_fail(err,
                       "with the placement %s, the host would hold %s of the base, but %s of its "
                       "memory is free; free some, or use more GPUs and --placement sharded",
                       placement, text(nb_base_bytes_on_host(w, closest->layout)).text,
                       text(m->host_free_bytes).text);

    size_t working_bytes =
        (closest->size_bytes - closest->base_bytes) * (size_t)(m->is_gpu ? 1 : m->device_count);
    char reserve[64] = "";
    if (m->reserve_bytes)
        snprintf(reserve, sizeof reserve, ", %s for CUDA's libraries", text(m->reserve_bytes).text);
    nb_error_set(err,
                 "with the placement %s, %s would need %s of memory (%s for the base, %s to work "
                 "on %d tokens%s), but %s is free%s; %s",
                 placement, p->name, text(needed_bytes).text,
                 text(needed_bytes - working_bytes - m->reserve_bytes).text,
                 text(working_bytes).text, NB_MAX(w->limits.token_count, w->limits.example_length),
                 reserve, text(m->free_bytes).text, whose_share(p).text, remedy(m, w, wanted));
    /* The others may leave more than their share. */
    err->is_transient = p->claimant_count > 1 && !p->is_capped;
    return false;
}

/* -- Saying what was chosen -- */

static void explain_choice(const pool *p, const nb_workload *w, nb_placement chosen)
{
    const nb_machine *m = &p->machine;
    if (chosen == NB_PLACEMENT_REPLICATED) {
        if (w->purpose == NB_TRAIN)
            nb_log("--placement auto chose replicated, as the whole base fits");
        return;
    }
    /* The last one that was passed over is the one that came closest. */
    bool could_shard = chosen == NB_PLACEMENT_OFFLOAD && m->device_count > 1;
    nb_placement faster = could_shard ? NB_PLACEMENT_SHARDED : NB_PLACEMENT_REPLICATED;
    nb_memory_use use;
    nb_plan_placement(&use, m, w, faster);
    nb_log("--placement auto chose %s, as %s would need %s on %s, which has %s free",
           nb_placement_name(chosen), nb_placement_name(faster),
           text(nb_needed_bytes(m, w, &use)).text, p->name, text(m->free_bytes).text);
}

static void announce(const pool *p, const nb_workload *w, const nb_memory_use *use)
{
    const nb_machine *m = &p->machine;
    bool is_plain = use->level == NB_KEEP_ALL && use->layout.placement == NB_PLACEMENT_REPLICATED;
    char decoded[64] = "";
    if (use->decoded_layer_count > 0)
        snprintf(decoded, sizeof decoded, ", %d of %d layers kept decoded",
                 use->decoded_layer_count, w->config.layer_count);
    if (w->purpose == NB_TRAIN && (m->is_gpu || !is_plain))
        nb_log("%s will use %s of the %s free%s: %s%s%s, %s", p->name,
               text(nb_needed_bytes(m, w, use) - m->reserve_bytes).text, text(m->free_bytes).text,
               whose_share(p).text, nb_placement_name(use->layout.placement),
               use->layout.embeds_on_host ? ", input embeddings on the host" : "", decoded,
               nb_memory_level_text(use->level));
}

/* The first CPU device has the most threads, and so the most scratch. */
static int count_pools(const nb_backend *backend)
{
    return backend->cuda ? backend->device_count : 1;
}

/* Returns the tightest pool, for which `least` is planned, or NULL. */
static const pool *plan_tightest(pool *pools, nb_memory_use *least, const nb_backend *backend,
                                 nb_device *const *devices, const nb_workload *workload,
                                 nb_error *err)
{
    const pool *tightest = &pools[0];
    for (int i = 0; i < count_pools(backend); i++) {
        if (!measure(&pools[i], backend, devices[i], i, workload, err))
            return NULL;
        if (pools[i].machine.free_bytes < tightest->machine.free_bytes)
            tightest = &pools[i];
    }
    bool ok = nb_plan_placement(least, &tightest->machine, workload, backend->placement) ||
              refuse(tightest, workload, backend->placement, least, err);
    return ok ? tightest : NULL;
}

bool nb_memory_suffices(const nb_backend *backend, nb_device *const *devices,
                        const nb_workload *workload, nb_error *err)
{
    pool pools[NB_MAX_DEVICES] = {0};
    nb_memory_use least;
    return plan_tightest(pools, &least, backend, devices, workload, err) != NULL;
}

bool nb_memory_rebudget(nb_budget *budget, const nb_backend *backend, const nb_workload *workload,
                        nb_error *err)
{
    nb_layout layout = budget->uses[0].layout;
    for (int i = 0; i < count_pools(backend); i++) {
        const pool *p = &budget->pools[i];
        if (!nb_plan_level(&budget->uses[i], &p->machine, workload, layout))
            return refuse(p, workload, layout.placement, &budget->uses[i], err);
        nb_plan_spare_memory(&budget->uses[i], &p->machine, workload);
    }
    for (int i = count_pools(backend); i < backend->device_count; i++)
        budget->uses[i] = budget->uses[0];
    return true;
}

bool nb_memory_budget(nb_budget *budget, const nb_backend *backend, nb_device *const *devices,
                      const nb_workload *workload, nb_error *err)
{
    const pool *tightest =
        plan_tightest(budget->pools, &budget->uses[0], backend, devices, workload, err);
    if (!tightest)
        return false;
    if (backend->placement == NB_PLACEMENT_AUTO)
        explain_choice(tightest, workload, budget->uses[0].layout.placement);
    if (!nb_memory_rebudget(budget, backend, workload, err))
        return false;
    for (int i = 0; i < count_pools(backend); i++)
        announce(&budget->pools[i], workload, &budget->uses[i]);
    return true;
}
