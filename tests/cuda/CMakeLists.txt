# The CUDA back end: its machine code where there is nvcc, and its behaviour on the emulator.

function(add_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

if(TARGET nibble-cuda)
  find_package(Python3 REQUIRED)
  add_test(NAME cuda_machine_code
    COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.py ${CMAKE_CUDA_COMPILER}
            $<TARGET_PROPERTY:nibble-cuda,NIBBLE_INTERMEDIATES>
            "$<TARGET_PROPERTY:nibble-cuda,CUDA_ARCHITECTURES>" COMMAND_EXPAND_LISTS)
else()
  add_skipped_test(cuda_machine_code "the CUDA module is not part of this build")
endif()

get_target_property(emulated_type nibble-cuda-emulated TYPE)
if(NOT emulated_type STREQUAL MODULE_LIBRARY)
  add_skipped_test(cuda_suites "the CUDA emulator cannot be built")
  return()
endif()

add_library(cuda_helpers STATIC dry_pass.c emulated.c)
target_link_libraries(cuda_helpers PUBLIC test_support nibble_engine)
target_compile_definitions(cuda_helpers PUBLIC
  NB_EMULATED_MODULE="$<TARGET_FILE:nibble-cuda-emulated>")
add_dependencies(cuda_helpers nibble-cuda-emulated)

# For tests/bench/gpu_estimate.py.
add_executable(dry-step dry_step.c)
target_link_libraries(dry-step PRIVATE cuda_helpers)

file(GLOB suites CONFIGURE_DEPENDS test_*.c)
foreach(source ${suites})
  string(REGEX REPLACE ".*/test_(.*)\\.c" "cuda_\\1" name ${source})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE cuda_helpers)
  if(name MATCHES "cuda_(slabs|sampling)")
    add_test(NAME ${name} COMMAND ${name} CONFIGURATIONS long)
  else()
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()
