add_executable(compare-runs EXCLUDE_FROM_ALL compare_runs.c)
target_compile_options(compare-runs PRIVATE ${NIBBLE_WARNINGS})
target_link_libraries(compare-runs PRIVATE nibble_model)
set_target_properties(compare-runs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
