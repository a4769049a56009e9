nibble_library(worker
  SOURCES assignment.c lease.c session.c shard_cache.c transfer.c worker.c
  USES nibble_base nibble_model nibble_rpc nibble_engine)
