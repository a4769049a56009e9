# libnibble-arrow.so, which reads Parquet and Arrow files. Arrow's makers ship its C++ libraries and
# their headers in the wheel of pyarrow. They need no Python, and are installed beside the module.
file(GLOB packages ${PROJECT_SOURCE_DIR}/.venv/arrow/lib/python3*/site-packages)
find_path(NIBBLE_PYARROW include/parquet/arrow/reader.h NO_CACHE NO_DEFAULT_PATH
  PATHS ${CMAKE_PREFIX_PATH} ${packages} PATH_SUFFIXES pyarrow)
file(GLOB libraries CONFIGURE_DEPENDS
     ${NIBBLE_PYARROW}/libparquet.so.* ${NIBBLE_PYARROW}/libarrow.so.*)
if(NOT libraries)
  message(NOTICE "No Arrow module: for Parquet and Arrow files, run `make arrow`")
  return()
endif()

enable_language(CXX)
file(GLOB sources CONFIGURE_DEPENDS lib/text/arrow/*.cpp)
add_library(nibble-arrow MODULE ${sources})
set_target_properties(nibble-arrow PROPERTIES
  CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
foreach(library ${libraries})
  cmake_path(GET library FILENAME name)
  file(CREATE_LINK ${library} ${PROJECT_BINARY_DIR}/${name} SYMBOLIC)
endforeach()
target_compile_options(nibble-arrow PRIVATE -O2 -g1 -Wall -Wextra -Wshadow -Wconversion
  ${NIBBLE_WERROR})
target_compile_definitions(nibble-arrow PRIVATE NDEBUG)
target_include_directories(nibble-arrow SYSTEM PRIVATE ${NIBBLE_PYARROW}/include)
target_link_libraries(nibble-arrow PRIVATE ${libraries})
target_link_options(nibble-arrow PRIVATE LINKER:--no-undefined)
add_dependencies(nibble nibble-arrow)

install(TARGETS nibble-arrow LIBRARY DESTINATION lib/nibble)
install(FILES ${libraries} DESTINATION lib/nibble)
file(GLOB notices ${NIBBLE_PYARROW}-*.dist-info/licenses/*)
install(FILES ${notices} DESTINATION share/doc/nibble/licenses/arrow)
