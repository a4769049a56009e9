#include "rpc/messages/protocol.h"

#include <string.h>

#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

bool nb_check_name(const char *name, const char *what, nb_error *err)
{
    size_t length = strspn(name, LETTERS_AND_DIGITS "._-");
    return (strspn(name, LETTERS_AND_DIGITS) > 0 && !name[length] && length <= NB_MAX_NAME_BYTES) ||
           nb_fail(err,
                   "the name of %s has 1 to %d ASCII letters, digits, '.', '_' and '-', and starts "
                   "with a letter or a digit; choose such a one",
                   what, NB_MAX_NAME_BYTES);
}

ProtobufCBinaryData nb_hash_field(const nb_hash *hash)
{
    return (ProtobufCBinaryData){.len = sizeof hash->bytes, .data = (uint8_t *)hash->bytes};
}

bool nb_hash_from_field(nb_hash *hash, ProtobufCBinaryData field)
{
    if (field.len != sizeof hash->bytes)
        return false;
    memcpy(hash->bytes, field.data, field.len);
    return true;
}

bool nb_field_is_hash(ProtobufCBinaryData field, nb_hash hash)
{
    nb_hash received;
    return nb_hash_from_field(&received, field) && nb_hash_equal(received, hash);
}
