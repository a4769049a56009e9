/* checkpoint.json, which describes one checkpoint and tells whether its files are whole. */
#pragma once

#include "server/storage/checkpoints.h"

#define NB_OPTIMIZER_FILE "optimizer.safetensors"

enum { NB_CHECKPOINT_VERSION = 2, NB_KEPT_CHECKPOINTS = 3, NB_ANY_STEP = -1 };

typedef enum { NB_WHOLE, NB_DAMAGED, NB_UNREADABLE } nb_soundness;

/* After the checkpoint's other files. */
bool nb_checkpoint_manifest_write(const char *folder, const nb_checkpoint_content *state,
                                  nb_error *err);
/* Reads all of a checkpoint. Sets err unless it is whole. The caller always releases *manifest. */
nb_soundness nb_checkpoint_manifest_verify(json_t **manifest, const char *folder, int32_t step,
                                           nb_error *err);
/* Likewise, but it trusts one that has not changed since this process verified or noted it. */
bool nb_checkpoint_manifest_is_whole(const char *folder, int32_t step);
void nb_checkpoint_manifest_note_whole(const char *folder);

json_int_t nb_checkpoint_manifest_version(const json_t *manifest); /* accepts NULL */
nb_best nb_checkpoint_manifest_best(const json_t *manifest);
