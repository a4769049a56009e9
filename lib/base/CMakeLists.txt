nibble_library(base
  SOURCES buffer.c clock.c cpu.c error.c file.c fixed_point.c hash.c json.c log.c memory.c
          micro_batch.c parallel.c weight.c
  USES PkgConfig::jansson PkgConfig::xxhash Threads::Threads m)
target_link_libraries(nibble_base PRIVATE PkgConfig::utf8proc)
