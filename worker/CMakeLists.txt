nibble_library(worker
  SOURCES assignment.c lease.c session.c transfer.c worker.c
  USES nibble_base nibble_model nibble_rpc nibble_engine)
