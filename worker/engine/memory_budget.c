#include "engine/memory_budget.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"

/* Left free on a GPU for the kernels that CUDA loads at their first use, and where there are
 * several, for NCCL, which has been seen to take from 0.5 to 1.6 GB. */
#define GPU_RESERVE_BYTES ((size_t)512 << 20)
#define NCCL_RESERVE_BYTES ((size_t)1536 << 20)

/* One pool of memory: a GPU's, or the host's, which all CPU devices and one base share. */
typedef struct {
    const nb_backend *backend;
    nb_device *device;
    const nb_workload *workload;
    size_t free_bytes, reserve_bytes;
    size_t device_count;
} pool;

const char *nb_memory_level_text(nb_memory_level level)
{
    static const char *const texts[] = {
        [NB_KEEP_ALL] = "keeping all activations",
        [NB_RECOMPUTE_GATE_UP] = "recomputing gate and up",
        [NB_KEEP_LAYER_INPUTS] = "keeping only each layer's input",
    };
    return texts[level];
}

static bool measure(pool *p, nb_error *err)
{
    const nb_backend *backend = p->backend;
    if (backend->cuda) {
        p->device_count = 1;
        p->reserve_bytes = GPU_RESERVE_BYTES + (backend->device_count > 1 ? NCCL_RESERVE_BYTES : 0);
        return backend->cuda->free_bytes(p->device, &p->free_bytes, err);
    }
    /* Linux grants memory that it does not have, and kills the process when it is first touched. */
    p->free_bytes =
        nb_available_memory_bytes() + (p->workload->base_is_loaded ? p->workload->base_bytes : 0);
    p->device_count = (size_t)backend->device_count;
    return true;
}

/* Of one device, without the base. */
static size_t working_bytes(const pool *p, nb_memory_level level)
{
    const nb_kernels *kernels = p->backend->kernels;
    nb_memory_plan *plan = nb_alloc(1, sizeof *plan);
    nb_memory_plan_make(plan, NULL, p->workload, kernels, level);
    size_t size_bytes = plan->size_bytes + kernels->scratch_bytes(p->device, &plan->kernel_limits);
    free(plan);
    return size_bytes;
}

static size_t needed_bytes(const pool *p, nb_memory_level level)
{
    return p->workload->base_bytes + p->reserve_bytes + p->device_count * working_bytes(p, level);
}

static bool fits(const pool *p, nb_memory_level level)
{
    return needed_bytes(p, level) <= p->free_bytes;
}

static const char *remedy(const pool *p)
{
    if (fits(p, NB_KEEP_LAYER_INPUTS))
        return "use --activations auto";
    nb_workload shortest = *p->workload;
    shortest.limits = (nb_micro_batch_limits){1, 1};
    pool at_best = *p;
    at_best.workload = &shortest;
    at_best.device_count = 1;
    if (!fits(&at_best, NB_KEEP_LAYER_INPUTS))
        return "free some memory, or choose a smaller --model or --lora-r, or --quant nf4";
    if (p->workload->purpose == NB_GENERATE)
        return "lower --max-new-tokens";
    return p->device_count > 1 ? "lower --micro-batch-tokens and --max-length, or --devices"
                               : "lower --micro-batch-tokens and --max-length";
}

static bool refuse(const pool *p, const char *name, nb_memory_level level, nb_error *err)
{
    nb_micro_batch_limits limits = p->workload->limits;
    char reserve[64] = "";
    if (p->reserve_bytes)
        snprintf(reserve, sizeof reserve, ", %s for CUDA's libraries",
                 nb_bytes_text((double)p->reserve_bytes).text);
    return nb_fail(err,
                   "%s would need %s of memory (%s for the base, %s to work on %d tokens%s), but "
                   "%s is free; %s",
                   name, nb_bytes_text((double)needed_bytes(p, level)).text,
                   nb_bytes_text((double)p->workload->base_bytes).text,
                   nb_bytes_text((double)(p->device_count * working_bytes(p, level))).text,
                   NB_MAX(limits.token_count, limits.example_length), reserve,
                   nb_bytes_text((double)p->free_bytes).text, remedy(p));
}

bool nb_memory_budget(nb_memory_use *use, const nb_backend *backend, nb_device *device, int index,
                      const nb_workload *workload, nb_error *err)
{
    pool p = {.backend = backend, .device = device, .workload = workload};
    if (!measure(&p, err))
        return false;
    char name[128];
    if (backend->cuda)
        snprintf(name, sizeof name, "device %d (%s)", index, backend->kernels->device_kind(device));
    else
        snprintf(name, sizeof name, "%d CPU device%s", backend->device_count,
                 nb_plural(backend->device_count));

    nb_memory_level level =
        backend->activations == NB_ACTIVATIONS_RECOMPUTE ? NB_KEEP_LAYER_INPUTS : NB_KEEP_ALL;
    for (; !fits(&p, level); level++)
        if (level == NB_KEEP_LAYER_INPUTS || backend->activations == NB_ACTIVATIONS_KEEP)
            return refuse(&p, name, level, err);
    *use = (nb_memory_use){level, workload->base_bytes + working_bytes(&p, level)};

    bool is_news = backend->cuda || (index == 0 && level != NB_KEEP_ALL);
    if (workload->purpose == NB_TRAIN && is_news)
        nb_log("%s will use %s of the %s free, %s", name,
               nb_bytes_text((double)(needed_bytes(&p, level) - p.reserve_bytes)).text,
               nb_bytes_text((double)p.free_bytes).text, nb_memory_level_text(level));
    return true;
}
