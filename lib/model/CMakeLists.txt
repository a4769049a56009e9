nibble_library(model
  SOURCES adapter.c config.c fields.c packed_model.c packer.c peft.c rope.c shard.c source.c
          cache/fingerprint.c cache/folder.c cache/models.c cache/shards.c
          formats/checkpoint.c formats/floats.c formats/nf4.c formats/safetensors.c
          hub/cache.c hub/download.c hub/http.c hub/hub.c hub/settings.c
  USES nibble_base)
target_link_libraries(nibble_model PRIVATE PkgConfig::curl PkgConfig::crypto)
