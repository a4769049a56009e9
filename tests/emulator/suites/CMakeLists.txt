# Each test_NAME.cu is a Check suite and a program, emulator_NAME.
pkg_check_modules(check REQUIRED IMPORTED_TARGET check)
add_library(emulator_rig STATIC rig.cpp)
target_include_directories(emulator_rig PUBLIC ${PROJECT_SOURCE_DIR}/tests/unit)
# test_support supplies main(), but its compiler options are C's.
target_link_libraries(emulator_rig
  PUBLIC cuda_emulator nibble_kernels PkgConfig::check
  INTERFACE $<LINK_ONLY:test_support>)

file(GLOB suites CONFIGURE_DEPENDS test_*.cu)
emulate(${suites})
foreach(suite ${suites})
  string(REGEX REPLACE ".*/test_([^/]*)\\.cu$" "emulator_\\1" name ${suite})
  add_executable(${name} ${suite})
  target_link_libraries(${name} PRIVATE emulator_rig)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

# ../cute/check.sh supplies the headers.
if(CUTE_HEADERS)
  emulate(../cute/layouts.cu)
  add_executable(emulator_cute EXCLUDE_FROM_ALL ../cute/layouts.cu)
  target_include_directories(emulator_cute SYSTEM PRIVATE
    ${CUTE_HEADERS} ${EMULATOR_CUDA_HEADERS}/cccl)
  # CuTe needs the type "half", which is also a name in our kernels.
  target_compile_options(emulator_cute PRIVATE -UCUDA_NO_HALF -Wno-shadow)
  target_link_libraries(emulator_cute PRIVATE emulator_rig)
endif()
