nibble_library(cli
  SOURCES config_file.c connection.c help.c local_model.c local_workers.c option_table.c option_value.c
          options.c serving.c signals.c
          commands/bench.c commands/commands.c commands/control.c commands/credentials.c
          commands/data.c commands/fetch.c commands/eval.c commands/generate.c
          commands/selftest.c commands/server.c commands/status.c commands/train.c commands/worker.c
  USES nibble_server nibble_worker)
target_link_libraries(nibble_cli PRIVATE PkgConfig::yaml)

add_executable(nibble main.c)
target_compile_options(nibble PRIVATE ${NIBBLE_WARNINGS})
target_compile_definitions(nibble PRIVATE NB_VERSION="${PROJECT_VERSION}")
target_link_libraries(nibble PRIVATE nibble_cli)
set_target_properties(nibble PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
