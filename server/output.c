#include "server/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "model/peft.h"

struct nb_output {
    char *folder;
    char *metrics_path;
    int metrics; /* also carries the lock, which network file systems give only on a file */
    bool metrics_started;
};

static bool claim(nb_output *output, nb_error *err)
{
    if (!nb_make_directories(output->folder, err))
        return false;
    char *adapter = nb_output_path(output, NB_PEFT_WEIGHTS_FILE);
    bool finished = nb_path_exists(adapter);
    free(adapter);
    if (finished)
        return nb_fail(err,
                       "%s already holds an adapter; choose another --output, and use "
                       "--init-adapter to train this one further",
                       output->folder);

    output->metrics = open(output->metrics_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (output->metrics < 0)
        return nb_fail_errno(err, "cannot write %s", output->metrics_path);
    if (flock(output->metrics, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return nb_fail(err, "another server is using %s; stop it or choose another --output",
                       output->folder);
    return true;
}

nb_output *nb_output_open(const char *folder, nb_error *err)
{
    nb_output *output = nb_alloc(1, sizeof *output);
    output->folder = nb_strdup(folder);
    output->metrics_path = nb_output_path(output, "metrics.jsonl");
    output->metrics = -1;
    if (claim(output, err))
        return output;
    nb_output_free(output);
    return NULL;
}

void nb_output_free(nb_output *output)
{
    if (!output)
        return;
    if (output->metrics >= 0)
        close(output->metrics);
    free(output->metrics_path);
    free(output->folder);
    free(output);
}

const char *nb_output_folder(const nb_output *output)
{
    return output->folder;
}

char *nb_output_path(const nb_output *output, const char *name)
{
    bool has_slash = output->folder[strlen(output->folder) - 1] == '/';
    return nb_format("%s%s%s", output->folder, has_slash ? "" : "/", name);
}

bool nb_output_log_step(nb_output *output, const nb_step_metrics *metrics, nb_error *err)
{
    if (!output->metrics_started && ftruncate(output->metrics, 0) != 0)
        return nb_fail_errno(err, "cannot write %s", output->metrics_path);
    output->metrics_started = true;

    json_t *record = json_pack("{si sf sf sf sI sf si}", "step", metrics->step, "loss",
                               metrics->loss, "grad_norm", metrics->gradient_norm, "learning_rate",
                               metrics->learning_rate, "tokens", (json_int_t)metrics->token_count,
                               "seconds", metrics->seconds, "workers", metrics->worker_count);
    char *line = nb_json_line(record);
    bool ok = nb_write_all(output->metrics, line, strlen(line), output->metrics_path, err);
    free(line);
    return ok;
}
