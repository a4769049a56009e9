# The CUDA emulator, and the CUDA module built on it. docs/internals/emulator.md describes both.

find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
cmake_path(GET NVCC PARENT_PATH nvcc_folder)
set(toolkit_hints ${nvcc_folder}/.. ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda)
find_path(EMULATOR_CUDA_HEADERS cuda_runtime.h HINTS ${toolkit_hints} PATH_SUFFIXES include)
find_path(EMULATOR_CUBLAS_HEADERS cublasLt.h HINTS ${toolkit_hints} PATH_SUFFIXES include)
find_path(EMULATOR_NCCL_HEADERS nccl.h HINTS ${toolkit_hints} PATH_SUFFIXES include)
# libbacktrace comes with gcc.
find_library(EMULATOR_BACKTRACE libbacktrace.a HINTS ${CMAKE_C_IMPLICIT_LINK_DIRECTORIES})

if(NOT (EMULATOR_CUDA_HEADERS AND EMULATOR_CUBLAS_HEADERS AND EMULATOR_NCCL_HEADERS AND
        EMULATOR_BACKTRACE))
  string(CONCAT reason "the CUDA emulator needs cuda_runtime.h, cublasLt.h, nccl.h and gcc's "
                       "libbacktrace. Install the CUDA toolkit and NCCL, or set CUDA_HOME")
  add_custom_target(nibble-cuda-emulated
    COMMAND ${CMAKE_COMMAND} -E echo ${reason} COMMAND ${CMAKE_COMMAND} -E false VERBATIM)
  add_test(NAME emulator COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(emulator PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
  if(NIBBLE_TESTS)
    message(WARNING "Its tests will be skipped: ${reason}.")
  endif()
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-g1")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(warnings ${NIBBLE_WARNINGS} -Wno-unknown-pragmas)
list(REMOVE_ITEM warnings -Wmissing-prototypes)

add_library(cuda_emulator STATIC EXCLUDE_FROM_ALL
  gpu/block.cpp gpu/counts.cpp gpu/fiber.cpp gpu/instructions.cpp gpu/memory.cpp
  gpu/shared_memory.cpp gpu/streams.cpp gpu/warpgroup.cpp
  libraries/call.cpp libraries/cublas_lt.cpp libraries/gemm.cpp libraries/nccl.cpp
  libraries/runtime_devices.cpp libraries/runtime_launch.cpp libraries/runtime_memory.cpp
  libraries/runtime_streams.cpp
  support/breach.cpp support/settings.cpp)
target_include_directories(cuda_emulator PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(cuda_emulator SYSTEM PUBLIC
  ${EMULATOR_CUDA_HEADERS} ${EMULATOR_CUBLAS_HEADERS} ${EMULATOR_NCCL_HEADERS})
cmake_path(REPLACE_FILENAME EMULATOR_BACKTRACE include OUTPUT_VARIABLE gcc_headers)
# Kernels read one type through another, as nvcc lets them. ThreadSanitizer cannot follow fibers.
# LeakSanitizer can crash on thread-local storage that dlopen allocates, so ours is static.
# gcc's check for null pointers misfires on such storage once the linker has relaxed the access.
target_compile_options(cuda_emulator
  PUBLIC ${warnings} -fno-strict-aliasing -fno-sanitize=thread
  PRIVATE -O3 -ftls-model=initial-exec -fno-sanitize=null -idirafter ${gcc_headers})
# CUDA_NO_HALF keeps the toolkit from claiming the word "half".
target_compile_definitions(cuda_emulator PUBLIC NB_EMULATED CUDA_NO_HALF)
target_link_libraries(cuda_emulator PUBLIC ${EMULATOR_BACKTRACE} Threads::Threads)

# The hooks of gpu/hooks.cpp take the place of a sanitizer's library, so it is one or the other.
set(kernel_options -O2)
if(NOT NIBBLE_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_sources(cuda_emulator PRIVATE gpu/hooks.cpp)
  target_compile_definitions(cuda_emulator PUBLIC EMULATOR_HOOKS)
  list(APPEND kernel_options -fsanitize=thread,alignment,bounds,signed-integer-overflow
       -fno-sanitize-recover=all --param=tsan-instrument-func-entry-exit=0)
endif()

# Compiles .cu files of the current folder's targets for the emulator.
function(emulate)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")
endfunction()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
emulate(${kernels})
add_library(nibble-cuda-emulated MODULE ${kernels})
nibble_cuda_identities(nibble-cuda-emulated "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_link_libraries(nibble-cuda-emulated PRIVATE cuda_emulator nibble_cuda_base)
# It must load where there is no C++ library, and stay loaded, as it handles a signal.
target_link_options(nibble-cuda-emulated PRIVATE
  -static-libstdc++ -static-libgcc LINKER:-z,nodelete
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/kernels/cuda/exports.map)
if(NOT NIBBLE_SANITIZE)
  target_link_options(nibble-cuda-emulated PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(nibble-cuda-emulated PROPERTIES
  OUTPUT_NAME nibble-cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)

if(NIBBLE_TESTS)
  add_subdirectory(suites)
else()
  set_target_properties(nibble-cuda-emulated PROPERTIES EXCLUDE_FROM_ALL TRUE)
endif()
