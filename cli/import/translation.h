/* Another trainer's job on its way to becoming one of ours. The first refusal is kept and the work
 * goes on, so that a translator reads as a list of rules, with one check at its end. */
#pragma once

#include "base/json.h"
#include "base/list.h"

/* What becomes of a key. */
typedef enum {
    NB_CARRIED,  /* its value is that of one of our options */
    NB_BY_CODE,  /* the translator reads it, and accounts for it */
    NB_HARMLESS, /* it is left out, and the adapter is the same but for rounding */
    NB_CHANGES,  /* it is left out, and the adapter differs */
    NB_REFUSED,  /* without it, the job would be another altogether */
} nb_fate;

typedef struct {
    const char *keys; /* patterns as a shell has them, with '|' between */
    nb_fate fate;
    const char *text; /* if carried, our option; if left out or refused, the reason */
    /* If carried, the trainer's default. If it changes or refuses, the values that ask for what
     * nibble does anyway, with '|' between; NULL stands for false and 0. */
    const char *usual;
} nb_key_rule;

/* Reasons that hold for any trainer. */
#define NB_ONLY_SPEED "only speed or memory, which nibble plans itself"
#define NB_ONLY_ROUNDING "only rounding; see --precision"
#define NB_ONLY_REPORTS "nibble reports in metrics.jsonl, for TensorBoard and on the model card"
#define NB_ONLY_SAVING "nibble keeps its own checkpoints, and the same command resumes"
#define NB_ONLY_LOADING "nibble reads the model's files itself, with HF_TOKEN, and runs no code"
#define NB_ONLY_UPLOADS "nibble uploads nothing; the output folder is ready for the hub"
#define NB_ONLY_ADAMW "nibble's AdamW has fp32 state, betas 0.9 and 0.999, and epsilon 1e-8"
#define NB_PLAIN_ADAMW "adamw_torch|adamw_torch_fused|adamw_apex_fused|paged_adamw_32bit"

/* For the keys that both trainers take from transformers. */
/* clang-format off */
#define NB_COMMON_RULES \
    {"adam_beta1", NB_CHANGES, NB_ONLY_ADAMW, "0.9"}, \
    {"adam_beta2", NB_CHANGES, NB_ONLY_ADAMW, "0.999"}, \
    {"adam_epsilon", NB_CHANGES, NB_ONLY_ADAMW, "1e-8"}, \
    {"fp8", NB_CHANGES, "nibble has an FP8 of its own; set precision: fp8", NULL}, \
    {"resume_from_checkpoint", NB_CHANGES, \
     "nibble cannot resume another trainer's checkpoint; init-adapter starts from its adapter", NULL}, \
    {"load_best_model_at_end", NB_CHANGES, \
     "the output has the last step's adapter; take the one in its best/", NULL}
/* clang-format on */

typedef struct {
    const char *trainer;
    const json_t *job;  /* theirs, as nb_config_file_tree gives it */
    json_t *options;    /* ours, by name: a string, a boolean, a list or a mapping */
    json_t *remarks;    /* on options, by name */
    json_t *origins;    /* for each option, the key that it came from */
    json_t *changes;    /* for each reason, the keys whose loss changes the adapter */
    json_t *harmless;   /* and those whose loss does not */
    json_t *column_use; /* for each OURS=THEIRS, the number of data sets that ask for it */
    int data_set_count;
    bool is_refused;
    nb_error refusal;
} nb_translation;

/* Borrows both. */
nb_translation nb_translation_start(const char *trainer, const json_t *job);
void nb_translation_free(nb_translation *t);

/* Gives each key of the mapping that has a value the fate of the first rule that names it. The
 * rules end with a zeroed one. `prefix` goes before a key in messages, as in "datasets[0].". */
void nb_apply_rules(nb_translation *t, const json_t *mapping, const char *prefix,
                    const nb_key_rule *rules);
/* Refuses what nibble's own options would not take. */
void nb_check_options(nb_translation *t);

/* -- Reading theirs. A value of the wrong kind is refused. -- */

/* NULL if the key is absent, null or empty. */
const char *nb_their_text(nb_translation *t, const json_t *mapping, const char *key);
double nb_their_number(nb_translation *t, const char *key, double otherwise);
bool nb_their_switch(nb_translation *t, const char *key);
/* A sequence, or else one text that is cut at any of the separators. The caller frees it. */
nb_list nb_their_list(nb_translation *t, const json_t *mapping, const char *key,
                      const char *separators);

/* -- Writing ours. `key` is the one of theirs that is the cause. -- */

void nb_set_option(nb_translation *t, const char *option, const char *key, const char *format, ...)
    NB_PRINTF(4);
void nb_add_to_option(nb_translation *t, const char *option, const char *item);
void nb_explain_option(nb_translation *t, const char *option, const char *format, ...) NB_PRINTF(3);
/* The fate is one of the last three. */
void nb_leave_out(nb_translation *t, nb_fate fate, const char *key, const char *format, ...)
    NB_PRINTF(4);
