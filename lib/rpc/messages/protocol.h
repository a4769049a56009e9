/* nibble.proto's constants, and the conversions that both sides of it need. */
#pragma once

#include "base/error.h"
#include "base/hash.h"
#include "nibble/v1/nibble.pb-c.h"

#define NB_METHOD(name) "/nibble.v1.ParameterServer/" name
/* In a worker's kind, between its devices and its build. */
#define NB_BUILD_MARK ", build "

enum {
    NB_PROTOCOL_VERSION = 5,
    NB_CHUNK_BYTES = 512 << 10,   /* gRPC is fastest between 256 KiB and 1 MiB */
    NB_MAX_PART_LOSSES = 1 << 16, /* in one part of a contribution */
    NB_MAX_NAME_BYTES = 64,
    NB_MAX_KIND_BYTES = 128,
    NB_MAX_WORKERS = 512,
    NB_MAX_SAMPLED_TOGETHER = 64, /* in one micro-batch */
    NB_MAX_UPLOADING_LEASES = 2,  /* that a worker keeps as it asks for another */
    NB_MAX_MODEL_CONFIG_BYTES = 1 << 20,
};

/* For the name of a job, a state or a user, which is also that of a file. `what` is "a job". */
bool nb_check_name(const char *name, const char *what, nb_error *err);

/* Borrows the hash. */
ProtobufCBinaryData nb_hash_field(const nb_hash *hash);
/* False if the field has another length. */
bool nb_hash_from_field(nb_hash *hash, ProtobufCBinaryData field);
bool nb_field_is_hash(ProtobufCBinaryData field, nb_hash hash);
