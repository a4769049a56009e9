# Each fuzz_NAME.c is a libFuzzer program of that name; see support/fuzz.h. Only the `fuzz` preset
# links them. Other builds compile them, so that they stay in step with the code and are linted.
add_library(fuzz_support OBJECT support/calls.c support/fuzz.c support/mutator.c
  support/tokenizers.c)
target_include_directories(fuzz_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(fuzz_support PUBLIC ${NIBBLE_WARNINGS})
target_compile_definitions(fuzz_support PUBLIC NB_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(fuzz_support PUBLIC nibble_server)
# The mutator's own branches would pass for coverage.
set_source_files_properties(support/mutator.c PROPERTIES COMPILE_OPTIONS
  $<$<BOOL:${NIBBLE_FUZZ}>:-fno-sanitize=fuzzer-no-link>)

add_custom_target(fuzzers)
file(GLOB sources CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  if(NIBBLE_FUZZ)
    add_executable(${name} ${source})
    # Under some kernels' address randomization, clang 14's ASan collides with a PIE at start-up.
    target_link_options(${name} PRIVATE -fsanitize=fuzzer -no-pie LINKER:--as-needed)
  else()
    add_library(${name} OBJECT ${source})
  endif()
  target_link_libraries(${name} PRIVATE fuzz_support)
  add_dependencies(fuzzers ${name})
endforeach()
