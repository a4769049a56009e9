nibble_library(cli
  SOURCES *.c */*.c
  USES nibble_job nibble_rpc nibble_worker $<LINK_ONLY:nibble_server>)
# Of the server's headers, only this one can be included.
set(server_interface ${PROJECT_BINARY_DIR}/include/server-interface)
file(MAKE_DIRECTORY ${server_interface}/server)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/server/server.h ${server_interface}/server/server.h SYMBOLIC)
target_include_directories(nibble_cli PUBLIC ${server_interface})
target_link_libraries(nibble_cli PRIVATE PkgConfig::pcre2 PkgConfig::systemd PkgConfig::yaml)

add_executable(nibble main.c)
add_executable(nibble-manual manual/main.c)
foreach(program nibble nibble-manual)
  target_compile_options(${program} PRIVATE ${NIBBLE_WARNINGS})
  target_compile_definitions(${program} PRIVATE NB_VERSION="${PROJECT_VERSION}")
  target_link_libraries(${program} PRIVATE nibble_cli)
endforeach()
set_target_properties(nibble PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# What is made from the options table, in build/manual.
set(manual ${PROJECT_BINARY_DIR}/manual)
file(MAKE_DIRECTORY ${manual})
set(documents options.md nibble.1 nibble.bash nibble.zsh)
foreach(document ${documents})
  add_custom_command(OUTPUT ${manual}/${document} DEPENDS nibble-manual
    COMMAND nibble-manual ${document} > ${manual}/${document} VERBATIM)
endforeach()
add_custom_command(OUTPUT ${manual}/nibble.1.gz DEPENDS ${manual}/nibble.1
  COMMAND gzip --best --no-name --keep --force ${manual}/nibble.1 VERBATIM)
list(TRANSFORM documents PREPEND ${manual}/)
add_custom_target(manual ALL DEPENDS ${documents} ${manual}/nibble.1.gz)

# The one of them that is committed, so that it can be read without a build.
add_custom_target(option-reference
  COMMAND ${CMAKE_COMMAND} -E copy ${manual}/options.md ${PROJECT_SOURCE_DIR}/docs/reference
  VERBATIM)
add_dependencies(option-reference manual)
