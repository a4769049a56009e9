nibble_library(rpc
  SOURCES access.c call.c client.c credentials.c gradient_codec.c listener.c protocol.c runtime.c
  USES nibble_base nibble_proto)
target_link_libraries(nibble_rpc PRIVATE ${GRPC_LIBRARY} ${GPR_LIBRARY} PkgConfig::crypto)
