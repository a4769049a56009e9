/* What the handlers share. */
#include "base/clock.h"
#include "server/service/handlers.h"

nb_rpc_code nb_reply(nb_call *call, const ProtobufCMessage *reply, nb_error *err)
{
    return nb_call_send(call, reply) ? NB_RPC_OK : nb_refuse(err, NB_RPC_CANCELLED, "cancelled");
}

nb_rpc_code nb_reply_empty(nb_call *call, nb_error *err)
{
    Nibble__V1__Empty empty = NIBBLE__V1__EMPTY__INIT;
    return nb_reply(call, &empty.base, err);
}

nb_rpc_code nb_reply_chunk(nb_call *call, const uint8_t *bytes, size_t size_bytes, nb_error *err)
{
    Nibble__V1__Chunk chunk = NIBBLE__V1__CHUNK__INIT;
    chunk.data = (ProtobufCBinaryData){size_bytes, (uint8_t *)bytes};
    return nb_reply(call, &chunk.base, err);
}

bool nb_await_next_look(nb_call *call)
{
    enum { INTERVAL_MS = 200 }; /* well within the time that a server gives calls as it exits */
    nb_sleep_ms(INTERVAL_MS);
    return !nb_call_is_over(call);
}
