# Contraction is off so that a * b + c rounds the same on every compiler and processor; code that
# wants a fused multiply-add says so.
add_compile_options(-ffp-contract=off -fno-math-errno)
add_compile_definitions(_GNU_SOURCE)
# A newer compiler's new warning must not fail `pip install`.
if(NOT SKBUILD)
  set(NIBBLE_WERROR -Werror)
endif()
set(NIBBLE_WARNINGS -Wall -Wextra -Wshadow -Wconversion -Wmissing-prototypes ${NIBBLE_WERROR})
if(CMAKE_C_COMPILER_ID MATCHES Clang)
  # Named integers are enums here, and may take part in any arithmetic.
  list(APPEND NIBBLE_WARNINGS -Wno-enum-float-conversion)
endif()

if(NIBBLE_SANITIZE)
  add_compile_options(-fsanitize=${NIBBLE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${NIBBLE_SANITIZE})
endif()
if(NIBBLE_FUZZ)
  # It varies with the stack's address, and a seeded run must repeat.
  add_compile_options(-fno-sanitize-coverage=stack-depth)
endif()

# nibble_library(NAME SOURCES pattern... USES library...)
#
# Makes the current folder the library nibble_NAME, whose headers are included as "NAME/file.h".
# They are published through a link in a folder of their own, so a library that is not in USES
# cannot be included: the compiler enforces the layering.
function(nibble_library name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;USES")
  set(include_dir ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${include_dir})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${include_dir}/${name} SYMBOLIC)

  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  list(FILTER sources EXCLUDE REGEX "/main\\.c$")
  add_library(nibble_${name} STATIC ${sources})
  target_include_directories(nibble_${name} PUBLIC ${include_dir})
  target_compile_options(nibble_${name} PRIVATE ${NIBBLE_WARNINGS})
  target_link_libraries(nibble_${name} PUBLIC ${ARG_USES})
endfunction()
