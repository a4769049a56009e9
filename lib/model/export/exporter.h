/* The steps that quantizing and merging share, in the order in which they are called. */
#pragma once

#include "model/export/card.h"
#include "model/export/export.h"
#include "model/export/staging.h"
#include "model/export/weight_files.h"
#include "model/hub/source.h"
#include "model/shards/pack/plan.h"

typedef struct {
    nb_export_options options;
    nb_model_source *source;
    nb_model_config config;
    json_t *config_json; /* what becomes config.json */

    nb_staging *staging;
    nb_weight_files *files;
    nb_model_plan *base;
} nb_exporter;

/* What an export makes of the text model's linear modules. */
typedef struct {
    /* Of its other weights, or NB_WEIGHT_ABSENT for as they are stored. Norms and constants that
     * the base keeps in a type of their own stay in it. */
    nb_weight_format float_format;
    /* Stacks of experts are then copied, which takes floats or MXFP4. Otherwise they go to `write`,
     * and have been declared in `float_format`. */
    bool leaves_experts;
    /* These then count as modules too. */
    bool changes_embedding, changes_head;
    bool unties; /* the head is written even if the base stores none */
    void (*declare)(nb_exporter *exporter, const nb_slot *slot,
                    void *context); /* never of a stack */
    /* `weight` is packed as training would pack it. */
    bool (*write)(nb_exporter *exporter, const nb_slot *slot, const nb_weight *weight,
                  void *context, nb_error *err);
    void *context;
} nb_weight_writer;

/* Reads the config. Whatever the result, the exporter must be closed. */
bool nb_exporter_open(nb_exporter *exporter, const nb_export_options *options, nb_error *err);
/* Claims the output, and copies the tokenizer and its like into it. */
bool nb_exporter_stage(nb_exporter *exporter, nb_error *err);
/* Fetches and checks the weights, unless the disk lacks `output_bytes` for the result. */
bool nb_exporter_open_base(nb_exporter *exporter, nb_quant quant, size_t output_bytes,
                           nb_error *err);
/* The type that the model was made in: F32, BF16 or F16. */
nb_weight_format nb_exporter_float_format(const nb_exporter *exporter);
/* Whether the base has a head apart from its embedding. */
bool nb_exporter_stores_head(const nb_exporter *exporter);
/* Declares all weights, and then reads and writes one at a time. What training passes over follows
 * byte for byte, or dequantized if it is quantized. */
bool nb_exporter_write_weights(nb_exporter *exporter, const nb_weight_writer *writer,
                               nb_error *err);
/* Sets a member of config.json for the whole model, or with NULL removes it. Consumes the value. */
void nb_exporter_set_option(nb_exporter *exporter, const char *key, json_t *value);
/* Adds config.json, with this type, and the card, whose base it fills in. Then commits. */
bool nb_exporter_finish(nb_exporter *exporter, nb_weight_format float_format, nb_card card,
                        nb_error *err);
void nb_exporter_close(nb_exporter *exporter);
