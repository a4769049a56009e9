nibble_library(engine
  SOURCES backend.c benchmark.c generator.c memory_plan.c node.c replica.c sampler.c transformer.c
  USES nibble_base nibble_model nibble_kernels)
