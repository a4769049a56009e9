#include "worker/worker.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/commands/commands.h"

static char *default_name(void)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    return nb_format("%.48s-%d", host, (int)getpid());
}

bool nb_run_worker(const nb_options *options, nb_error *err)
{
    char *name = options->name ? nb_strdup(options->name) : default_name();
    char *cache_dir =
        options->cache_dir ? nb_strdup(options->cache_dir) : nb_user_cache_path("nibble");
    nb_make_printable(name);
    nb_log_set_name(name);

    nb_backend backend;
    nb_worker_options settings = {
        .connect = options->connect, .backend = &backend, .name = name, .cache_dir = cache_dir};
    bool ok =
        (cache_dir || nb_fail(err, "there is no home folder to cache in; give --cache-dir")) &&
        nb_backend_choose(&backend, &options->device, err) && nb_worker_run(&settings, err);
    if (ok)
        nb_log("the job has finished");
    free(cache_dir);
    free(name);
    return ok;
}
