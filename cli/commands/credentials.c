#include "rpc/access/credentials.h"

#include <stdlib.h>

#include "base/memory.h"
#include "cli/commands/commands.h"
#include "job/output_layout.h"

/* The address is that of the folder's other access files, unless another is given. */
static bool add_user(const nb_options *options, nb_error *err)
{
    const char *folder = options->credentials;
    if (!nb_credentials_exist(folder))
        return nb_fail(
            err, "%s holds no credentials; name the server's OUTPUT.access, or its --credentials",
            folder);
    if (options->own_certificate.chain)
        return nb_fail(
            err, "--user adds to credentials that have their certificate; leave out --tls-cert");
    char *admin_file = nb_format("%s/" NB_ADMIN_FILE, folder), *path = NULL;
    const nb_connect_options admin = {.file = admin_file, .address = options->advertise};
    nb_access access = {0};
    nb_credentials *credentials =
        nb_access_resolve(&access, &admin, err) ? nb_credentials_read(folder, err) : NULL;
    if (credentials)
        path = nb_credentials_write_user(credentials, folder, access.address, options->user, err);
    if (path)
        printf("for %s:  nibble submit --join %s ...\n", options->user, path);
    bool ok = path != NULL;
    nb_credentials_free(credentials);
    nb_access_free(&access);
    free(admin_file);
    free(path);
    return ok;
}

bool nb_run_credentials(const nb_options *options, nb_error *err)
{
    if (options->user)
        return add_user(options, err);
    const char *folder = options->credentials;
    const char *address = options->advertise ? options->advertise : NB_DEFAULT_ADDRESS;
    if (nb_credentials_exist(folder))
        return nb_fail(err,
                       "%s already holds credentials, which workers may be using; choose "
                       "another folder, or remove this one",
                       folder);
    if (nb_would_be_published(folder))
        return nb_fail(
            err,
            "%s would be published with the job's output that it is in; choose a folder outside it",
            folder);
    if (!nb_credentials_create(folder, &options->own_certificate, err))
        return false;
    nb_credentials *credentials = nb_credentials_read(folder, err);
    bool ok = credentials && nb_credentials_write_access(credentials, folder, address, err);
    nb_credentials_free(credentials);
    if (ok)
        printf("for servers at %s:  nibble server --credentials %s ...\n"
               "for workers:  nibble worker --join %s/" NB_JOIN_FILE "\n"
               "for watching:  nibble status --watch --join %s/" NB_VIEW_FILE "\n"
               "for control:  nibble pause --join %s/" NB_ADMIN_FILE "\n",
               address, folder, folder, folder, folder);
    return ok;
}
