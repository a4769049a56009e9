#include "rpc/access/credentials.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <string.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/memory.h"
#include "rpc/access/access.h"

enum { FORMAT_VERSION = 1, TOKEN_BYTES = 32 };

static const char *const token_keys[NB_STORED_ROLE_COUNT] = {"view_token", "worker_token",
                                                             "admin_token"};
static const char *const access_files[NB_STORED_ROLE_COUNT] = {NB_VIEW_FILE, NB_JOIN_FILE,
                                                               NB_ADMIN_FILE};

static char *credentials_path(const char *folder)
{
    return nb_format("%s/" NB_CREDENTIALS_FILE, folder);
}

static bool add_token(json_t *file, nb_role role, nb_error *err)
{
    uint8_t secret[TOKEN_BYTES];
    char token[2 * TOKEN_BYTES + 1];
    if (RAND_bytes(secret, sizeof secret) != 1)
        return nb_fail(err, "OpenSSL has no random numbers; check its configuration");
    nb_hex(token, secret, sizeof secret);
    json_object_set_new(file, token_keys[role], json_string(token));
    return true;
}

bool nb_credentials_create(const char *folder, const nb_certificate_files *own, nb_error *err)
{
    nb_certificate made;
    if (!nb_certificate_obtain(&made, own, err))
        return false;
    json_t *file = json_pack("{si ss ss ss ss*}", "version", FORMAT_VERSION, "certificate",
                             made.chain, "private_key", made.private_key, "trusted", made.trusted,
                             "server_name", made.server_name);
    NB_ASSERT(file);
    bool ok = true;
    for (nb_role role = 0; ok && role < NB_STORED_ROLE_COUNT; role++)
        ok = add_token(file, role, err);
    char *path = credentials_path(folder);
    ok = ok && nb_make_directories(folder, err) && nb_json_write(path, file, 0600, err);
    free(path);
    json_decref(file);
    nb_certificate_free(&made);
    return ok;
}

bool nb_credentials_exist(const char *folder)
{
    char *path = credentials_path(folder);
    bool exists = nb_path_exists(path);
    free(path);
    return exists;
}

static bool copy_member(char **copy, const json_t *file, const char *key)
{
    const char *text = nb_json_text(file, key);
    *copy = text && *text ? nb_strdup(text) : NULL;
    return *copy != NULL;
}

static bool copy_members(nb_credentials *credentials, const json_t *file)
{
    nb_certificate *certificate = &credentials->certificate;
    copy_member(&certificate->server_name, file, "server_name");
    bool ok = json_integer_value(nb_json_get(file, "version")) == FORMAT_VERSION &&
              copy_member(&certificate->chain, file, "certificate") &&
              copy_member(&certificate->private_key, file, "private_key") &&
              copy_member(&certificate->trusted, file, "trusted");
    for (nb_role role = 0; ok && role < NB_STORED_ROLE_COUNT; role++)
        ok = copy_member(&credentials->tokens[role], file, token_keys[role]);
    return ok;
}

nb_credentials *nb_credentials_read(const char *folder, nb_error *err)
{
    char *path = credentials_path(folder);
    nb_credentials *credentials = nb_alloc(1, sizeof *credentials);
    json_t *file = nb_secret_json_read(path, err);
    bool ok = file && (copy_members(credentials, file) ||
                       nb_fail(err,
                               "%s is damaged or from a newer nibble; remove it and make new "
                               "credentials",
                               path));
    json_decref(file);
    free(path);
    if (ok)
        return credentials;
    nb_credentials_free(credentials);
    return NULL;
}

static bool write_access(const nb_credentials *credentials, const char *path, const char *address,
                         char *token, nb_error *err)
{
    nb_access access = {.address = (char *)address};
    if (credentials) {
        access.certificate = credentials->certificate.trusted;
        access.server_name = credentials->certificate.server_name;
        access.token = token;
    }
    return nb_access_write(path, &access, err);
}

bool nb_credentials_write_access(const nb_credentials *credentials, const char *folder,
                                 const char *address, nb_error *err)
{
    static const nb_role order[] = {NB_ROLE_VIEWER, NB_ROLE_ADMIN, NB_ROLE_WORKER};
    bool ok = true;
    for (size_t i = 0; ok && i < NB_COUNT(order); i++) {
        char *path = nb_format("%s/%s", folder, access_files[order[i]]);
        ok = write_access(credentials, path, address,
                          credentials ? credentials->tokens[order[i]] : NULL, err);
        free(path);
    }
    return ok;
}

/* "NAME~SIGNATURE", which the caller frees. So a server needs no list of its users. */
static char *user_token(const nb_credentials *credentials, const char *user)
{
    const char *key = credentials->tokens[NB_ROLE_ADMIN];
    uint8_t signature[SHA256_DIGEST_LENGTH];
    char text[2 * sizeof signature + 1];
    bool is_signed = HMAC(EVP_sha256(), key, (int)strlen(key), (const uint8_t *)user, strlen(user),
                          signature, NULL) != NULL;
    NB_ASSERT(is_signed);
    nb_hex(text, signature, sizeof signature);
    return nb_format("%s~%s", user, text);
}

char *nb_credentials_write_user(const nb_credentials *credentials, const char *folder,
                                const char *address, const char *user, nb_error *err)
{
    if (!nb_check_name(user, "a user", err))
        return NULL;
    char *path = strcmp(user, NB_SHARED_USER) == 0 ? nb_format("%s/user.json", folder)
                                                   : nb_format("%s/user-%s.json", folder, user);
    char *token = credentials ? user_token(credentials, user) : NULL;
    if (!write_access(credentials, path, address, token, err)) {
        free(path);
        path = NULL;
    }
    free(token);
    return path;
}

void nb_credentials_free(nb_credentials *credentials)
{
    if (!credentials)
        return;
    nb_certificate_free(&credentials->certificate);
    for (nb_role role = 0; role < NB_STORED_ROLE_COUNT; role++)
        free(credentials->tokens[role]);
    free(credentials);
}

/* Digests have one length, so the comparison does not even reveal the token's. */
static bool is_token(const char *real, const char *token, size_t size_bytes)
{
    uint8_t offered[SHA256_DIGEST_LENGTH], expected[SHA256_DIGEST_LENGTH];
    SHA256((const uint8_t *)token, size_bytes, offered);
    SHA256((const uint8_t *)real, strlen(real), expected);
    return CRYPTO_memcmp(offered, expected, sizeof offered) == 0;
}

nb_caller nb_credentials_identify(const nb_credentials *credentials, const char *token,
                                  size_t size_bytes)
{
    const nb_caller stranger = {.role = NB_ROLE_STRANGER};
    for (nb_role role = 0; role < NB_STORED_ROLE_COUNT; role++)
        if (is_token(credentials->tokens[role], token, size_bytes))
            return (nb_caller){.role = role};

    nb_caller caller = {.role = NB_ROLE_USER};
    const char *mark = memchr(token, '~', NB_MIN(size_bytes, sizeof caller.user));
    if (!mark || mark == token)
        return stranger;
    memcpy(caller.user, token, (size_t)(mark - token));
    char *real = user_token(credentials, caller.user);
    bool is_user = is_token(real, token, size_bytes);
    free(real);
    return is_user ? caller : stranger;
}
