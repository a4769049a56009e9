#include "server/access/entrance.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "rpc/access/access.h"
#include "server/access/access_folder.h"

static bool read_shared_credentials(nb_entrance *entrance, nb_error *err)
{
    const char *folder = entrance->options.credentials, *output = entrance->options.output;
    if (!nb_credentials_exist(folder))
        return nb_fail(err, "%s holds no credentials; make them with: nibble credentials %s",
                       folder, folder);
    if (nb_is_inside(folder, output))
        return nb_fail(err,
                       "the credentials in %s would be published with the output %s; move them "
                       "out of it",
                       folder, output);
    entrance->credentials = nb_credentials_read(folder, err);
    return entrance->credentials &&
           nb_access_folder_take_secrets(output, entrance->credentials, err);
}

bool nb_entrance_open(nb_entrance *entrance, const nb_entrance_options *options, nb_error *err)
{
    *entrance = (nb_entrance){.options = *options};
    if (options->credentials)
        return read_shared_credentials(entrance, err);
    const char *folder = entrance->folder = nb_access_folder_make(options->output, err);
    if (!folder || !nb_access_folder_take_secrets(options->output, NULL, err))
        return false;
    if (options->insecure)
        return true;
    if (nb_credentials_exist(folder) ||
        nb_credentials_create(folder, &(nb_certificate_files){0}, err))
        entrance->credentials = nb_credentials_read(folder, err);
    return entrance->credentials != NULL;
}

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

/* Shared credentials may have been made for another address. */
static char *client_options(const nb_entrance *entrance, const char *file)
{
    if (!entrance->folder)
        return nb_format("--join %s --server %s", file, entrance->address);
    return nb_format("--join %s%s", file, entrance->options.insecure ? " --insecure" : "");
}

static char *join_file_in(const char *folder)
{
    return nb_format("%s/" NB_JOIN_FILE, folder);
}

static bool write_access_files(const nb_entrance *entrance, nb_error *err)
{
    const nb_credentials *credentials = entrance->credentials;
    if (entrance->options.has_users) {
        char *path = nb_credentials_write_user(credentials, entrance->folder, entrance->address,
                                               NB_SHARED_USER, err);
        if (!path)
            return false;
        free(path);
    }
    return nb_credentials_write_access(credentials, entrance->folder, entrance->address, err);
}

bool nb_entrance_announce(nb_entrance *entrance, int port, nb_error *err)
{
    const nb_entrance_options *options = &entrance->options;
    const char *folder = entrance->folder;
    entrance->port = port;
    entrance->address = options->advertise ? nb_strdup(options->advertise)
                                           : dialable_address(options->listen, port);
    if (folder && !write_access_files(entrance, err))
        return false;
    entrance->join_file = join_file_in(folder ? folder : options->credentials);
    /* A service manager may show the server nothing but credentials.json. */
    char *joining = client_options(
        entrance, nb_path_exists(entrance->join_file) ? entrance->join_file : NB_JOIN_FILE);
    nb_log("listening on %.*s:%d %s; add workers with: nibble worker %s",
           nb_address_host_length(options->listen), options->listen, port,
           options->insecure ? "WITHOUT TLS or tokens" : "with TLS", joining);
    free(joining);
    return true;
}

char *nb_entrance_rescue(const nb_entrance *entrance)
{
    if (!entrance->folder)
        return client_options(entrance, NB_JOIN_FILE);
    char *apart = nb_format("%s/port-%d", entrance->folder, entrance->port);
    char *file = join_file_in(apart);
    nb_error unused;
    bool is_written =
        nb_access_folder_restore(entrance->folder, &unused) &&
        nb_make_directories(apart, &unused) &&
        nb_credentials_write_access(entrance->credentials, apart, entrance->address, &unused);
    char *joining = client_options(entrance, is_written ? file : entrance->join_file);
    free(file);
    free(apart);
    return joining;
}

void nb_entrance_free(nb_entrance *entrance)
{
    nb_credentials_free(entrance->credentials);
    free(entrance->join_file);
    free(entrance->address);
    free(entrance->folder);
}
