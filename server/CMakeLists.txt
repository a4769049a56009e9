nibble_library(server
  SOURCES checkpoints.c contribution.c coordinator.c examples.c exchange.c fleet.c job.c optimizer.c output.c
          report.c schedule.c server.c service.c trainer.c
  USES nibble_base nibble_model nibble_text nibble_rpc)
