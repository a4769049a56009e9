nibble_library(rpc
  SOURCES access.c call.c certificate.c client.c connection_guard.c credentials.c gradient_codec.c
          listener.c message.c protocol.c runtime.c
  USES nibble_base nibble_proto)
target_link_libraries(nibble_rpc PRIVATE ${GRPC_LIBRARY} ${GPR_LIBRARY} PkgConfig::crypto)
