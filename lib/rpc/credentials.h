/* A server's secrets: its self-signed certificate, and a token for each role. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* Clients pin the certificate and expect this name, so any address of the server works. */
#define NB_CERTIFICATE_NAME "nibble"

typedef enum { NB_ROLE_WORKER, NB_ROLE_ADMIN, NB_ROLE_COUNT } nb_role;

/* Owns its strings. */
typedef struct {
    char *certificate; /* PEM */
    char *private_key; /* PEM */
    char *tokens[NB_ROLE_COUNT];
} nb_credentials;

/* Reads the file, or first creates it, readable by its owner only. Keeping it is what lets old
 * access files work after a restart. */
nb_credentials *nb_credentials_open(const char *path, nb_error *err);
void nb_credentials_free(nb_credentials *credentials); /* accepts NULL */

/* The role that a token grants, or NB_ROLE_COUNT. Its timing says nothing of the real tokens. */
nb_role nb_credentials_role(const nb_credentials *credentials, const char *token,
                            size_t size_bytes);
