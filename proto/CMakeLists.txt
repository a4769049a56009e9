set(generated ${CMAKE_CURRENT_BINARY_DIR}/nibble/v1/nibble.pb-c)
add_custom_command(
  OUTPUT ${generated}.c ${generated}.h
  COMMAND ${PROTOC} --c_out=${CMAKE_CURRENT_BINARY_DIR} -I${CMAKE_CURRENT_SOURCE_DIR}
          nibble/v1/nibble.proto
  DEPENDS nibble/v1/nibble.proto)

add_library(nibble_proto STATIC ${generated}.c)
target_include_directories(nibble_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(nibble_proto PUBLIC PkgConfig::protobuf_c)
