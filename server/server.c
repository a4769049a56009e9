#include "server/server.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "model/peft.h"
#include "rpc/access.h"
#include "server/service.h"
#include "server/trainer.h"

enum { ABSENT_WORKER_WAIT_MS = 10000 };

struct nb_server {
    nb_server_options options;
    nb_job *job;
    nb_output *output;
    nb_credentials *credentials; /* NULL if insecure */
    nb_service service;
    nb_listener *listener;
    char *join_file;
};

/* An address that others can dial: "any address" stands for this machine's name. */
static char *dialable_address(const char *listen, int port)
{
    int host_length = nb_address_host_length(listen);
    bool is_wildcard = strncmp(listen, "0.0.0.0:", 8) == 0 || strncmp(listen, "[::]:", 5) == 0;
    char name[HOST_NAME_MAX + 1] = "";
    if (is_wildcard && gethostname(name, sizeof name - 1) == 0)
        return nb_format("%s:%d", name, port);
    return nb_format("%.*s:%d", host_length, listen, port);
}

static bool write_access_file(const nb_server *server, const char *path, char *address,
                              nb_role role, nb_error *err)
{
    nb_access access = {.address = address};
    if (server->credentials) {
        access.certificate = server->credentials->certificate;
        access.token = server->credentials->tokens[role];
    }
    return nb_access_write(path, &access, err);
}

static bool announce(nb_server *server, nb_error *err)
{
    const nb_server_options *options = &server->options;
    int port = nb_listener_port(server->listener);
    char *address = options->advertise ? nb_strdup(options->advertise)
                                       : dialable_address(options->listen, port);
    char *admin_file = nb_output_path(server->output, "admin.json");
    server->join_file = nb_output_path(server->output, "join.json");
    bool ok = write_access_file(server, admin_file, address, NB_ROLE_ADMIN, err) &&
              write_access_file(server, server->join_file, address, NB_ROLE_WORKER, err);
    if (ok)
        nb_log("listening on %.*s:%d %s; add workers with: nibble worker --join %s%s",
               nb_address_host_length(options->listen), options->listen, port,
               options->insecure ? "WITHOUT TLS or tokens" : "with TLS", server->join_file,
               options->insecure ? " --insecure" : "");
    free(admin_file);
    free(address);
    return ok;
}

static bool start_listening(nb_server *server, nb_error *err)
{
    if (!server->options.insecure) {
        char *path = nb_output_path(server->output, "credentials.json");
        server->credentials = nb_credentials_open(path, err);
        free(path);
        if (!server->credentials)
            return false;
    }
    server->service = (nb_service){.job = server->job, .exchange = nb_exchange_new()};
    nb_listener_options options = nb_service_listener_options(&server->service);
    options.address = server->options.listen;
    options.credentials = server->credentials;
    server->listener = nb_listener_start(&options, err);
    return server->listener && announce(server, err);
}

nb_server *nb_server_start(const nb_server_options *options, nb_error *err)
{
    nb_server *server = nb_alloc(1, sizeof *server);
    server->options = *options;
    server->job = nb_job_open(&options->job, options->thread_count, err);
    if (server->job)
        server->output = nb_output_open(options->output, err);
    if (server->output && start_listening(server, err))
        return server;
    nb_server_free(server);
    return NULL;
}

void nb_server_free(nb_server *server)
{
    if (!server)
        return;
    nb_listener_free(server->listener);
    nb_exchange_free(server->service.exchange);
    nb_credentials_free(server->credentials);
    nb_output_free(server->output);
    nb_job_free(server->job);
    free(server->join_file);
    free(server);
}

const char *nb_server_join_file(const nb_server *server)
{
    return server->join_file;
}

bool nb_server_pack_base(nb_server *server, nb_error *err)
{
    nb_job *job = server->job;
    job->base = nb_load_base(job->source, &job->config, job->settings.quant,
                             server->options.thread_count, err);
    if (!job->base)
        nb_server_abort(server, err->message);
    return job->base != NULL;
}

bool nb_server_train(nb_server *server, nb_error *err)
{
    nb_job *job = server->job;
    nb_exchange *exchange = server->service.exchange;
    const char *folder = nb_output_folder(server->output);
    bool ok = nb_train(job, exchange, server->output, server->options.thread_count, err) &&
              nb_peft_write(folder, job->adapter, &job->config, job->settings.model, err);
    if (ok)
        nb_log("wrote the adapter to %s", folder);
    nb_exchange_end(exchange, ok ? NULL : err->message);
    return ok;
}

void nb_server_await_absent_workers(nb_server *server)
{
    nb_exchange_await_farewells(server->service.exchange, ABSENT_WORKER_WAIT_MS);
}

bool nb_server_has_ended(nb_server *server)
{
    return nb_exchange_has_ended(server->service.exchange);
}

void nb_server_expect_workers(nb_server *server, int count)
{
    nb_exchange_expect_workers(server->service.exchange, count);
}

void nb_server_abort(nb_server *server, const char *reason)
{
    nb_exchange_end(server->service.exchange, reason);
}
