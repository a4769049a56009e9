# The Debian packages nibble and, where the module was built, nibble-cuda.
set(CPACK_GENERATOR DEB)
set(CPACK_DEB_COMPONENT_INSTALL ON)
# Left to itself, CPack ignores the settings of a component that is the only one.
get_cmake_property(CPACK_COMPONENTS_ALL COMPONENTS)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_PACKAGE_CONTACT "The nibble maintainers")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
# Whatever the builder's umask is.
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(CPACK_DEBIAN_PROGRAM_PACKAGE_NAME nibble)
set(CPACK_DEBIAN_PROGRAM_DESCRIPTION
"One server holds the quantized base, the data and the optimizer. Workers join
and leave at any time, and return LoRA gradients over gRPC. This package has
the program, which trains on the CPU, and its systemd units.")
set(CPACK_DEBIAN_PROGRAM_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_PROGRAM_PACKAGE_SUGGESTS nibble-cuda)
set(CPACK_DEBIAN_PROGRAM_PACKAGE_CONTROL_EXTRA postinst prerm postrm)
list(TRANSFORM CPACK_DEBIAN_PROGRAM_PACKAGE_CONTROL_EXTRA
     PREPEND ${PROJECT_SOURCE_DIR}/deploy/package/)

if(TARGET nibble-cuda)
  get_directory_property(cuda DIRECTORY kernels/cuda DEFINITION CUDAToolkit_VERSION_MAJOR)
  set(CPACK_DEBIAN_CUDA_PACKAGE_NAME nibble-cuda)
  set(CPACK_DEBIAN_CUDA_DESCRIPTION
"The CUDA back end, for NVIDIA GPUs from Ampere on. It needs NVIDIA's driver
and the cuBLAS of CUDA ${cuda}, and uses NCCL if that is installed.")
  # CUDA often comes from outside the package manager, so its libraries are only recommended.
  set(CPACK_DEBIAN_CUDA_PACKAGE_SHLIBDEPS OFF)
  set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "nibble (= ${PROJECT_VERSION})")
  set(CPACK_DEBIAN_CUDA_PACKAGE_RECOMMENDS "libcublas.so.${cuda} | libcublas${cuda}, libnccl2")
endif()

include(CPack)
