# At install time: copies the libraries that ${executable} needs into lib/nibble, with the licences of
# their Debian packages. Those of the C and C++ runtimes stay the host's, as manylinux has it.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${executable} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|resolv|gcc_s|stdc\\+\\+)\\.so")
set(licences ${CMAKE_INSTALL_PREFIX}/share/doc/nibble/licenses)
file(MAKE_DIRECTORY ${CMAKE_INSTALL_PREFIX}/lib/nibble ${licences})
foreach(library ${libraries})
  # A wheel holds no links, so the file takes the name that is asked for.
  cmake_path(GET library FILENAME name)
  file(COPY_FILE ${library} ${CMAKE_INSTALL_PREFIX}/lib/nibble/${name})

  execute_process(COMMAND dpkg-query --search */${name} OUTPUT_VARIABLE owner
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "^[^:]+" package ${owner})
  file(COPY_FILE /usr/share/doc/${package}/copyright ${licences}/${package})
  execute_process(
    COMMAND dpkg-query --show "--showformat=\${source:Package} \${source:Version}" ${package}
    OUTPUT_VARIABLE source COMMAND_ERROR_IS_FATAL ANY)
  file(APPEND ${licences}/SOURCES "${name}: ${package}, from the source package ${source}\n")
endforeach()
# The packages' files refer to these.
file(GLOB common /usr/share/common-licenses/*-*)
file(COPY ${common} DESTINATION ${licences}/common-licenses)
