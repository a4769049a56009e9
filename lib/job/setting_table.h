/* The one list of a job's settings. Their options, a checkpoint's fingerprint, nibble.json and the
 * model card all come from it.
 *
 * Checkpoints hold the names, so a name never changes. One that a checkpoint lacks is read as its
 * default, so a new setting's default must be what jobs did before it, and must then stay. */
#pragma once

#include "job/value.h"

/* What a setting does to the result, and so whether a resume may change it. */
typedef enum {
    NB_DECIDES_ADAPTER, /* it must stay */
    NB_DECIDES_LENGTH,  /* it must stay, except with --extend */
    NB_DECIDES_CONTENT, /* it may change, if the weights and examples that it leads to do not */
    NB_MAY_CHANGE,      /* it is neither compared nor recorded */
} nb_setting_effect;

/* What else than training reads a setting. */
enum {
    NB_FOR_TRAINING_ALONE = 0,
    NB_FOR_DATA = 1 << 0,
    NB_FOR_EVAL = 1 << 1,
    NB_FOR_GENERATE = 1 << 2,
    NB_FOR_QUANTIZE = 1 << 3,
    NB_FOR_MERGE = 1 << 4,
    NB_FOR_PLAN = 1 << 5,
    NB_FOR_BENCH = 1 << 6,
    NB_FOR_SELFTEST = 1 << 7,
};

typedef struct {
    const char *name;
    const char *value; /* its placeholder in --help; for a choice, "first|second" */
    nb_value_type type;
    size_t offset; /* of its field in nb_job_settings */
    nb_setting_effect effect;
    unsigned uses;
    const char *help;
    const char *preset;      /* the default, as a user would write it; or NULL for zero */
    nb_range range;          /* of a number */
    const char *section;     /* the heading in --help, given on the first setting under it */
    bool is_required;        /* by training */
    unsigned required_for;   /* bits as in `uses` */
    bool is_unrecorded;      /* in nibble.json's settings, though it decides content */
    bool is_of_evaluation;   /* it is recorded only for a job that is evaluated */
    bool is_of_dpo;          /* it is recorded only for DPO, and refused in any other job */
    bool comes_with_adapter; /* --init-adapter takes the place of its default */
} nb_setting;

enum { NB_MAX_SETTINGS = 64 };
extern const nb_setting nb_setting_table[];
extern const size_t nb_setting_count;

const nb_setting *nb_setting_find(const char *name); /* or NULL */
