/* Keeps a server's status in a file of Prometheus's text format, from a thread of its own. */
#pragma once

#include "rpc/messages/protocol.h"

/* The file frees all of it. */
typedef struct {
    Nibble__V1__Status *server; /* which is that of its job, if it has only one */
    Nibble__V1__Status **jobs;
    size_t job_count;
} nb_figures;

typedef nb_figures nb_figure_source(void *context);

typedef struct nb_prometheus_file nb_prometheus_file;

/* Borrows the path and the context. `output` is the server's folder. Fails if the file cannot be
 * written now; later failures are warnings. */
nb_prometheus_file *nb_prometheus_file_start(const char *path, const char *output,
                                             nb_figure_source *source, void *context,
                                             nb_error *err);
/* Writes the file a last time. Accepts NULL. */
void nb_prometheus_file_free(nb_prometheus_file *textfile);
