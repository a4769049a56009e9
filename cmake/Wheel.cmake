# What a wheel needs beyond the install rules, whose prefix is then that of the Python environment.
# Python files that the build makes go to ${SKBUILD_PLATLIB_DIR}/nibble.
if(NOT TARGET nibble-arrow)
  message(FATAL_ERROR "pyarrow was not found; let pip build in isolation, or install it first")
endif()

option(NIBBLE_PORTABLE "Put the system's libraries into the wheel, as `make wheel` does" OFF)
if(NOT NIBBLE_PORTABLE)
  return()
endif()

# The older kind of run path also serves the libraries' own needs, so none has to be patched.
target_link_options(nibble PRIVATE LINKER:--disable-new-dtags)
if(TARGET nibble-cuda)
  # Not the folder of the builder's toolkit.
  set_target_properties(nibble-cuda PROPERTIES INSTALL_RPATH /usr/local/cuda/lib64)
endif()
install(CODE "set(executable \"$<TARGET_FILE:nibble>\")")
install(SCRIPT cmake/BundleLibraries.cmake)
