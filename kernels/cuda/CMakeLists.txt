# The C code that the module shares with the program. It carries its own hidden copy, so that it needs no
# symbol from the program that loads it.
set(lib ${PROJECT_SOURCE_DIR}/lib)
add_library(nibble_cuda_base STATIC EXCLUDE_FROM_ALL ${lib}/base/clock.c ${lib}/base/error.c
  ${lib}/tensor/weight.c ../host/cuda_footprint.c ../host/cuda_delta_footprint.c
  ../host/cuda_experts_footprint.c ../host/nvidia_library.c)
set_target_properties(nibble_cuda_base PROPERTIES
  POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(nibble_cuda_base PUBLIC
  ${PROJECT_BINARY_DIR}/include/base ${PROJECT_BINARY_DIR}/include/tensor
  ${PROJECT_BINARY_DIR}/include/kernels)
target_link_libraries(nibble_cuda_base PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# For the module and for the program that loads it.
function(nibble_cuda_interface_identity target)
  set(headers kernels/device.h kernels/kernels.h kernels/cuda_module.h lib/base/error.h
      lib/tensor/activation.h lib/tensor/delta_heads.h lib/tensor/expert_sizes.h
      lib/tensor/forest.h lib/tensor/tensor.h lib/tensor/weight.h)
  list(TRANSFORM headers PREPEND ${PROJECT_SOURCE_DIR}/)
  nibble_build_identity(${target} NB_CUDA_INTERFACE SOURCES ${headers})
endfunction()

# Modules of one identity compute the same bits.
function(nibble_cuda_identities module compiler)
  set(kernels ${PROJECT_SOURCE_DIR}/kernels)
  file(GLOB sources CONFIGURE_DEPENDS ${kernels}/*.h ${kernels}/cuda/*.cu* ${kernels}/cuda/*/*.cu*
       ${kernels}/cuda/CMakeLists.txt ${kernels}/host/cuda_*footprint.c)
  nibble_build_identity(${module} NB_CUDA_BUILD TOOLCHAIN ${compiler} SOURCES ${sources})
  nibble_cuda_interface_identity(${module})
endfunction()

if(NIBBLE_SANITIZE)
  message(STATUS "No CUDA module: sanitizers reach the kernels through the emulator")
  return()
endif()
# NVIDIA's installers leave nvcc off PATH.
find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NVCC AND NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${NVCC})
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  # Look again next time, as the toolkit may have been installed by then.
  unset(CMAKE_CUDA_COMPILER CACHE)
  message(NOTICE "No CUDA module: no working nvcc was found, so nibble will train on the CPU only")
  return()
endif()
# Code for a minor version also serves the later ones, but FP8 needs sm_89's own. sm_90a is
# sm_90 with wgmma, which no later card has. Any card without code gets the PTX of sm_89.
set(CMAKE_CUDA_ARCHITECTURES 80-real 89 90a-real)
enable_language(CUDA)
find_package(CUDAToolkit QUIET)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
endif()
if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^1[23]\\." OR NOT TARGET CUDA::cublasLt)
  message(NOTICE "No CUDA module: it needs CUDA 12 or 13 with cuBLAS, and nvcc is version "
                 "${CMAKE_CUDA_COMPILER_VERSION}")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cu */*.cu)
add_library(nibble-cuda MODULE ${sources})
nibble_cuda_identities(nibble-cuda "nvcc ${CMAKE_CUDA_COMPILER_VERSION}")
# The static checks read each file's PTX from here.
set(intermediates ${CMAKE_CURRENT_BINARY_DIR}/intermediates)
file(MAKE_DIRECTORY ${intermediates})
set_target_properties(nibble-cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  # A service has no LD_LIBRARY_PATH, and NVIDIA's installers need not tell the loader of cuBLAS.
  INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR};/usr/local/cuda/lib64"
  BUILD_WITH_INSTALL_RPATH ON
  CUDA_STANDARD 17
  CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden
  NIBBLE_INTERMEDIATES ${intermediates}
  # These replace the project's options, which are the C compiler's.
  COMPILE_OPTIONS "-lineinfo;--keep;--keep-dir=${intermediates}")
target_compile_options(nibble-cuda PRIVATE -Xfatbin=-compress-all
  -Xcompiler=-Wall,-Wextra,-Wshadow,-Wconversion)
if(NIBBLE_WERROR)
  target_compile_options(nibble-cuda PRIVATE -Werror=all-warnings -Xcompiler=-Werror)
endif()
add_custom_command(TARGET nibble-cuda POST_BUILD
  COMMAND find ${intermediates} -type f ! -name *.ptx -delete VERBATIM)
# NCCL is loaded at run time, as cuBLAS is, so only its header is of use here.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NCCL_INCLUDE_DIR)
  target_include_directories(nibble-cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
else()
  message(NOTICE "nccl.h is missing, so several GPUs will sum through host memory")
endif()
target_link_libraries(nibble-cuda PRIVATE nibble_cuda_base)
# With its own C++ library it loads on any host. It is never unloaded, since a thread that hangs
# inside NCCL may outlive every use of it.
# Dropping unused sections drops the C++ library's one need of glibc 2.36, which Ubuntu 22.04 lacks.
target_link_options(nibble-cuda PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--no-undefined,-z,nodelete)
# Not the multiarch folder: the program looks in ../lib/nibble from its own.
install(TARGETS nibble-cuda LIBRARY DESTINATION lib/nibble COMPONENT cuda)
