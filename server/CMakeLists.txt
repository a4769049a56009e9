nibble_library(server
  SOURCES checkpoints.c examples.c fingerprint.c job.c optimizer.c output.c report.c saver.c schedule.c
          server.c trainer.c
          coordinator/coordinator.c coordinator/pace.c coordinator/trust.c
          exchange/actions.c exchange/contribution.c exchange/exchange.c exchange/fleet.c
          exchange/members.c exchange/traffic.c exchange/work.c
          service/control.c service/membership.c service/service.c service/training.c
  USES nibble_base nibble_model nibble_text nibble_rpc)
