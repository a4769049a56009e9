/* Takes the place of gRPC at link time. In an input, a message follows its 16-bit length. */
#pragma once

#include "rpc/transport/listener.h"
#include "support/fuzz.h"

struct nb_call {
    nb_fuzz_bytes *input; /* what the handler receives */
    nb_caller caller;
    bool is_over;
    void (*patch)(uint8_t *message, size_t size_bytes); /* before it is parsed; or NULL */
    bool counted;                                       /* a reply has said that a sum counts */
};

void nb_fuzz_append_message(nb_buffer *out, const void *message);
/* Receives a request, and has the method handle it. */
nb_rpc_code nb_fuzz_call(const nb_method *method, void *context, nb_call *call, nb_error *err);
