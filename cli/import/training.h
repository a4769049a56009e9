/* What both trainers have from transformers and PEFT, though under keys of their own. */
#pragma once

#include "cli/import/translation.h"

/* A step of theirs: on each device, `accumulation` micro-batches of `micro_batch` sequences. */
typedef struct {
    double micro_batch, accumulation;
    double device_count;     /* 1 if the file does not say */
    const char *device_key;  /* that says so, or NULL */
    const char *packing_key; /* that packs several examples into a sequence, or NULL */
    const char *key;         /* of the micro-batch */
} nb_their_batch;

/* After the rules, which give the length of a sequence. */
void nb_carry_batch(nb_translation *t, nb_their_batch batch);
/* From max_steps and the key of the scheduler, whose default is `usual`. */
void nb_carry_length_and_schedule(nb_translation *t, const char *scheduler_key, const char *usual);
/* From warmup_steps or else warmup_ratio. False if the file has neither. */
bool nb_carry_warmup(nb_translation *t);
/* From a count of steps or, below 1, a share of them all. */
void nb_carry_interval(nb_translation *t, const char *option, const char *key, double interval);
/* After the held-out data: its share of the data, the steps between evaluations and the patience.
 */
void nb_carry_evaluation(nb_translation *t, const char *share_key, const char *interval_key,
                         double interval, const char *patience_key);

/* Rank-stabilized LoRA is a LoRA with another alpha. After the rank and alpha are set. */
void nb_carry_rslora(nb_translation *t, const char *key);
/* After the adapter's other options, which give way to those of the one in that folder. */
void nb_carry_initial_adapter(nb_translation *t, const char *key, const char *folder);
/* Comes last, and takes back the options that the objective has no use for. */
void nb_set_objective(nb_translation *t, const char *key, bool is_dpo);
