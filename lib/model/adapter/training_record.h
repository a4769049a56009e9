/* nibble.json: how the adapter beside it was trained, which PEFT's files have no place for. A
 * merged model has one too. docs/guides/export.md lists its members. */
#pragma once

#include <stdint.h>

#include "base/hash.h"
#include "base/json.h"

#define NB_TRAINING_RECORD_FILE "nibble.json"

/* Whatever is unknown is NULL or zero. */
typedef struct {
    json_t *json; /* owns the rest, in a record that was read; NULL if there was none */

    const char *adapter_hash;   /* nb_adapter_hash, in hex */
    const char *reference_hash; /* likewise, of an --init-adapter that was DPO's reference */
    const char *job;
    int32_t step;

    const char *model;        /* as the job named it */
    const char *model_folder; /* absolute, unless it is from the hub */
    const char *commit;
    json_t *digest;
    const char *quant; /* the format that the base was trained in */
    bool was_prequantized;

    const char *data; /* "chat", "raw" or "tokens" */
    const char *chat_template;
    bool replaces_template; /* it is not the model's own */
    const char *variables;
    json_t *template_tokens; /* what the template needs of a tokenizer */
    json_t *added_tokens;    /* the id of each token that the base's tokenizer lacks, by its text */
    json_t *end_tokens;      /* ids */

    json_t *settings; /* by option */
    json_t *results;  /* the counts of steps and data, and the last step's losses and rewards */
    json_t *course;   /* what resumes have changed */

    const char *merged_onto; /* in a merged model: the format of the weights that were added to */
} nb_training_record;

/* Borrows the record's members, and `json` is ignored. The caller releases the result. */
json_t *nb_training_record_format(const nb_training_record *record);
/* Takes a reference to `json`. Whatever the result, the caller frees the record. */
bool nb_training_record_parse(nb_training_record *record, json_t *json, nb_error *err);

/* Reads nibble.json, or else what a card of the first release records. It looks at no weights.
 * Whatever the result, the caller frees the record. */
bool nb_training_record_read(nb_training_record *record, const char *folder, nb_error *err);
/* Whether there is a record, and it was made for these weights. */
bool nb_training_record_is_for(const nb_training_record *record, nb_hash adapter_hash);
/* The same for the adapter in a folder. Fails if that cannot be read. */
bool nb_training_record_fits(bool *fits, const nb_training_record *record, const char *folder,
                             nb_error *err);
bool nb_training_record_write(const char *folder, const json_t *json, nb_error *err);
void nb_training_record_free(
    nb_training_record *record); /* leaves a zeroed struct, and accepts one */

/* Of a model that was merged onto NF4 or FP8. Most of its weights are still nearest to their old
 * codes, so quantizing it again undoes much of the finetune. */
bool nb_training_record_is_on_quantized(const nb_training_record *record);

/* Refuses `model` if its digest is not the recorded one. */
bool nb_training_record_check_base(const nb_training_record *record, const char *model,
                                   const json_t *digest, nb_error *err);

/* For arrays such as end_tokens. Adding says whether the id was new. */
bool nb_id_list_has(const json_t *list, json_int_t id);
bool nb_id_list_add(json_t *list, json_int_t id);
