/* A server's secrets: its certificate, and a token for each role. */
#pragma once

#include <stddef.h>

#include "rpc/access/certificate.h"
#include "rpc/messages/protocol.h"

/* A stranger has no token, or a wrong one. */
typedef enum {
    NB_ROLE_VIEWER,
    NB_ROLE_WORKER,
    NB_ROLE_ADMIN,
    NB_STORED_ROLE_COUNT,
    NB_ROLE_USER = NB_STORED_ROLE_COUNT, /* each user's token is derived from the admin's */
    NB_ROLE_STRANGER,
} nb_role;

typedef struct {
    nb_role role;
    char user[NB_MAX_NAME_BYTES + 1]; /* empty for the other roles */
} nb_caller;

#define NB_CREDENTIALS_FILE "credentials.json"
#define NB_VIEW_FILE "view.json"
#define NB_JOIN_FILE "join.json"
#define NB_ADMIN_FILE "admin.json"
#define NB_SHARED_USER "user" /* whose user.json is written unasked */

/* Owns its strings. */
typedef struct {
    nb_certificate certificate;
    char *tokens[NB_STORED_ROLE_COUNT];
} nb_credentials;

/* Writes new credentials into a folder, readable by their owner only. Keeping them is what lets
 * old access files work after a restart. */
bool nb_credentials_create(const char *folder, const nb_certificate_files *own, nb_error *err);
bool nb_credentials_exist(const char *folder);
nb_credentials *nb_credentials_read(const char *folder, nb_error *err);
/* Writes an access file for each role, join.json last. Without credentials, they are for plain
 * text. */
bool nb_credentials_write_access(const nb_credentials *credentials, const char *folder,
                                 const char *address, nb_error *err);
/* Writes user-NAME.json, or user.json for the shared one. The caller frees its path. */
char *nb_credentials_write_user(const nb_credentials *credentials, const char *folder,
                                const char *address, const char *user, nb_error *err);
void nb_credentials_free(nb_credentials *credentials); /* accepts NULL */

/* Whose a token is. Its timing says nothing of the real tokens. */
nb_caller nb_credentials_identify(const nb_credentials *credentials, const char *token,
                                  size_t size_bytes);
