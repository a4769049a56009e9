nibble_library(kernels
  SOURCES host/device.c host/move.c plain/plain.c
  USES nibble_base)
