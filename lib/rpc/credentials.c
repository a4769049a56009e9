#include "rpc/credentials.h"

#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <openssl/x509v3.h>
#include <string.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/memory.h"

enum { FORMAT_VERSION = 1, TOKEN_BYTES = 32, VALID_DAYS = 3650 };

static const char *const token_keys[NB_ROLE_COUNT] = {"worker_token", "admin_token"};

static bool sign_certificate(X509 *certificate, EVP_PKEY *key)
{
    X509_NAME *name = X509_get_subject_name(certificate);
    X509_EXTENSION *alternative_name =
        X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, "DNS:" NB_CERTIFICATE_NAME);
    /* Valid from yesterday, for clients whose clock is behind. */
    bool ok = alternative_name && X509_set_version(certificate, X509_VERSION_3) &&
              ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) &&
              X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, NULL) &&
              X509_time_adj_ex(X509_getm_notAfter(certificate), VALID_DAYS, 0, NULL) &&
              X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                                         (const unsigned char *)NB_CERTIFICATE_NAME, -1, -1, 0) &&
              X509_set_issuer_name(certificate, name) && X509_set_pubkey(certificate, key) &&
              X509_add_ext(certificate, alternative_name, -1) &&
              X509_sign(certificate, key, EVP_sha256());
    X509_EXTENSION_free(alternative_name);
    return ok;
}

/* Moves what has been written to `pem` into a member of the file. */
static bool take_pem(json_t *file, const char *key, BIO *pem)
{
    char *text = NULL;
    long size = BIO_get_mem_data(pem, &text);
    return json_object_set_new(file, key, json_stringn(text, (size_t)size)) == 0 &&
           BIO_reset(pem) == 1;
}

static bool add_certificate(json_t *file)
{
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    BIO *pem = BIO_new(BIO_s_mem());
    bool ok = key && certificate && pem && sign_certificate(certificate, key) &&
              PEM_write_bio_X509(pem, certificate) && take_pem(file, "certificate", pem) &&
              PEM_write_bio_PrivateKey(pem, key, NULL, NULL, 0, NULL, NULL) &&
              take_pem(file, "private_key", pem);
    BIO_free(pem);
    X509_free(certificate);
    EVP_PKEY_free(key);
    return ok;
}

static bool add_token(json_t *file, nb_role role)
{
    uint8_t secret[TOKEN_BYTES];
    char token[2 * TOKEN_BYTES + 1];
    if (RAND_bytes(secret, sizeof secret) != 1)
        return false;
    nb_hex(token, secret, sizeof secret);
    return json_object_set_new(file, token_keys[role], json_string(token)) == 0;
}

static bool create_file(const char *path, nb_error *err)
{
    json_t *file = json_pack("{si}", "version", FORMAT_VERSION);
    bool ok = add_certificate(file);
    for (nb_role role = 0; ok && role < NB_ROLE_COUNT; role++)
        ok = add_token(file, role);
    ok = ok ? nb_json_write(path, file, 0600, err)
            : nb_fail(err, "OpenSSL cannot make a P-256 certificate; check its configuration");
    json_decref(file);
    return ok;
}

static bool copy_member(char **copy, const json_t *file, const char *key)
{
    const char *text = nb_json_text(file, key);
    *copy = text && *text ? nb_strdup(text) : NULL;
    return *copy != NULL;
}

nb_credentials *nb_credentials_open(const char *path, nb_error *err)
{
    if (!nb_path_exists(path) && !create_file(path, err))
        return NULL;
    json_t *file = nb_json_read(path, 0, err);
    if (!file)
        return NULL;
    nb_credentials *credentials = nb_alloc(1, sizeof *credentials);
    bool ok = json_integer_value(nb_json_get(file, "version")) == FORMAT_VERSION &&
              copy_member(&credentials->certificate, file, "certificate") &&
              copy_member(&credentials->private_key, file, "private_key");
    for (nb_role role = 0; ok && role < NB_ROLE_COUNT; role++)
        ok = copy_member(&credentials->tokens[role], file, token_keys[role]);
    json_decref(file);
    if (ok)
        return credentials;
    nb_fail(err, "%s is damaged or from a newer nibble; remove it to get new credentials", path);
    nb_credentials_free(credentials);
    return NULL;
}

void nb_credentials_free(nb_credentials *credentials)
{
    if (!credentials)
        return;
    free(credentials->certificate);
    free(credentials->private_key);
    for (nb_role role = 0; role < NB_ROLE_COUNT; role++)
        free(credentials->tokens[role]);
    free(credentials);
}

nb_role nb_credentials_role(const nb_credentials *credentials, const char *token, size_t size_bytes)
{
    /* Digests have one length, so the comparison does not even reveal the token's. */
    uint8_t offered[SHA256_DIGEST_LENGTH], expected[SHA256_DIGEST_LENGTH];
    SHA256((const uint8_t *)token, size_bytes, offered);
    for (nb_role role = 0; role < NB_ROLE_COUNT; role++) {
        const char *real = credentials->tokens[role];
        SHA256((const uint8_t *)real, strlen(real), expected);
        if (CRYPTO_memcmp(offered, expected, sizeof offered) == 0)
            return role;
    }
    return NB_ROLE_COUNT;
}
