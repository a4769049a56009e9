cmake_minimum_required(VERSION 3.25)
project(nibble VERSION 0.1.0 LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O3 -g")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()

set(NIBBLE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(NIBBLE_TESTS "Build the unit suites" ON)

include(cmake/Dependencies.cmake)
include(cmake/Library.cmake)

add_subdirectory(lib/base)
add_subdirectory(lib/model)
add_subdirectory(lib/text)
add_subdirectory(kernels)

if(NIBBLE_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
endif()
