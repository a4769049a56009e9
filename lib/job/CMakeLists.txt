nibble_library(job
  SOURCES *.c
  USES nibble_base nibble_tensor nibble_model nibble_text)
target_link_libraries(nibble_job PRIVATE PkgConfig::yaml)
