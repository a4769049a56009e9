/* How clients get to a server: its credentials, its address, and the files that hold them. */
#pragma once

#include "rpc/access/credentials.h"

/* As in nb_server_options, whose strings it borrows. */
typedef struct {
    const char *output;
    const char *listen, *advertise;
    const char *credentials;
    bool insecure;
    bool has_users;
} nb_entrance_options;

/* Owns all but the options. */
typedef struct {
    nb_entrance_options options;
    nb_credentials *credentials; /* NULL if insecure */
    char *folder;                /* the job's access folder; NULL with shared credentials */

    /* Unset until it is announced. */
    int port;
    char *address; /* for others to dial */
    char *join_file;
} nb_entrance;

/* Finds or makes the credentials, and leaves no secret in the output. */
bool nb_entrance_open(nb_entrance *entrance, const nb_entrance_options *options, nb_error *err);
/* Once the server listens: writes the access files, and logs how to join. */
bool nb_entrance_announce(nb_entrance *entrance, int port, nb_error *err);
/* Options with which a client reaches this very server, even if its access files were removed or
 * another job has taken them over. The caller frees them. */
char *nb_entrance_rescue(const nb_entrance *entrance);
void nb_entrance_free(nb_entrance *entrance); /* accepts a zeroed struct */
