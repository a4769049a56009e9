# The parts of lib/base that the module uses. It carries its own hidden copy, so that it needs no
# symbol from the program that loads it.
set(base ${PROJECT_SOURCE_DIR}/lib/base)
add_library(nibble_cuda_base STATIC EXCLUDE_FROM_ALL ${base}/clock.c ${base}/error.c ${base}/weight.c)
set_target_properties(nibble_cuda_base PROPERTIES
  POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(nibble_cuda_base PUBLIC
  ${PROJECT_BINARY_DIR}/include/base ${PROJECT_BINARY_DIR}/include/kernels)
target_link_libraries(nibble_cuda_base PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
