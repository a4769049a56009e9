#include "engine/backend.h"

#include <stdio.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "kernels/cpu/cpu.h"

bool nb_backend_choose(nb_backend *backend, const nb_device_options *options, nb_error *err)
{
    if (options->choice == NB_DEVICE_CUDA)
        return nb_fail(err, "this nibble has no CUDA back end; use --device cpu");
    if (options->choice == NB_DEVICE_AUTO && nb_path_exists("/dev/nvidiactl"))
        nb_warn("this machine has an NVIDIA GPU, but this nibble computes on the CPU only");

    *backend = (nb_backend){
        .kernels = nb_cpu_kernels(nb_cpu_best_isa()),
        .device_count = NB_MAX(options->device_count, 1),
        .thread_count = NB_MAX(options->thread_count, options->device_count),
    };
    nb_device *first = nb_backend_open(backend, 0, err);
    if (!first)
        return false;
    snprintf(backend->device_kind, sizeof backend->device_kind, "%s",
             backend->kernels->device_kind(first));
    backend->kernels->device_close(first);
    return true;
}

nb_device *nb_backend_open(const nb_backend *backend, int index, nb_error *err)
{
    int share = backend->thread_count / backend->device_count +
                (index < backend->thread_count % backend->device_count);
    return backend->kernels->device_open(index, share, err);
}

char *nb_backend_describe(const nb_backend *backend)
{
    return nb_format("%d device%s (%s), %d thread%s", backend->device_count,
                     nb_plural(backend->device_count), backend->device_kind, backend->thread_count,
                     nb_plural(backend->thread_count));
}
