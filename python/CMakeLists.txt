# The client reads nibble.proto as a descriptor. With links to its sources beside that, this folder
# of the build can be put on PYTHONPATH.
set(package ${CMAKE_CURRENT_BINARY_DIR}/nibble)
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS nibble/*.py nibble/py.typed)
foreach(source ${sources})
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

set(protos ${PROJECT_SOURCE_DIR}/proto)
add_custom_command(
  OUTPUT ${package}/nibble.binpb
  COMMAND ${PROTOC} -o ${package}/nibble.binpb -I${protos} nibble/v1/nibble.proto
  DEPENDS ${protos}/nibble/v1/nibble.proto)
add_custom_target(python-client ALL DEPENDS ${package}/nibble.binpb)

if(SKBUILD)
  install(FILES ${package}/nibble.binpb DESTINATION ${SKBUILD_PLATLIB_DIR}/nibble)
endif()
