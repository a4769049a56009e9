add_executable(compare-runs EXCLUDE_FROM_ALL compare_runs.c)
target_compile_options(compare-runs PRIVATE ${NIBBLE_WARNINGS})
target_link_libraries(compare-runs PRIVATE nibble_model)
set_target_properties(compare-runs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(time-sampling EXCLUDE_FROM_ALL time_sampling.c)
target_compile_options(time-sampling PRIVATE ${NIBBLE_WARNINGS})
target_link_libraries(time-sampling PRIVATE nibble_engine nibble_job)
set_target_properties(time-sampling PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(compare-runs time-sampling) # so one target builds both of the bundle's programs
