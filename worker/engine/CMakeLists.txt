nibble_library(engine
  SOURCES backend.c benchmark.c cuda_loader.c generator.c gpu_probe.c kernel_timer.c link.c
          memory_budget.c memory_plan.c node.c replica.c sampler.c transformer.c
          selftest/awkward_cases.c selftest/cases.c selftest/results.c selftest/rig.c
          selftest/selftest.c
  USES nibble_base nibble_model nibble_kernels)
target_link_libraries(nibble_engine PRIVATE ${CMAKE_DL_LIBS})
