/* Where the text model lies among a checkpoint's tensors. nibble names a weight as a text-only
 * class of transformers does, "model.norm.weight". Other classes put another prefix in the place
 * of "model.", and may have other parts beside the text model. */
#pragma once

#include "model/config/layer.h"
#include "model/formats/tensor_files.h"

typedef struct {
    bool is_multimodal;
    /* What training passes over, such as "vision_tower". Static, and ends with NULL; or NULL. */
    const char *const *other_parts;
} nb_checkpoint_layout;

enum { NB_PREFIX_COUNT = 5 };
/* Every prefix under which a text model is published or saved. */
extern const char *const nb_text_prefixes[NB_PREFIX_COUNT];

/* That of the modules of the checkpoint's class once it is loaded, which PEFT goes by. The files of
 * Gemma 3 and Mistral 3 have another. */
const char *nb_module_prefix(const nb_checkpoint_layout *layout);
/* The prefix that the text model's layers have in these files, where every name starts with
 * `outer`. If there are no layers, `fallback`. */
const char *nb_find_text_prefix(const nb_tensor_files *files, const char *outer,
                                const char *fallback);
/* One of nibble's names, under a prefix. */
nb_tensor_name nb_prefixed_name(const char *prefix, const char *name);

bool nb_is_in_other_part(const nb_checkpoint_layout *layout, const char *stored_name);
