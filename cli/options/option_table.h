/* The one list of options: a job's settings, and those that only the command line has. Flags,
 * NIBBLE_* variables, --config keys and --help all come from it. */
#pragma once

#include "job/setting_table.h"

typedef enum {
    NB_COMMAND_TRAIN,
    NB_COMMAND_SERVER,
    NB_COMMAND_WORKER,
    NB_COMMAND_SUBMIT,
    NB_COMMAND_JOBS,
    NB_COMMAND_STATUS,
    NB_COMMAND_PAUSE,
    NB_COMMAND_RESUME,
    NB_COMMAND_SAVE,
    NB_COMMAND_STOP,
    NB_COMMAND_DRAIN,
    NB_COMMAND_FETCH,
    NB_COMMAND_CREDENTIALS,
    NB_COMMAND_IMPORT,
    NB_COMMAND_DATA,
    NB_COMMAND_EVAL,
    NB_COMMAND_GENERATE,
    NB_COMMAND_QUANTIZE,
    NB_COMMAND_MERGE,
    NB_COMMAND_PLAN,
    NB_COMMAND_BENCH,
    NB_COMMAND_SELFTEST,
    NB_COMMAND_COUNT
} nb_command_id;

typedef struct {
    const char *name;
    const char *value; /* its placeholder in --help; for a choice, "first|second" */
    nb_value_type type;
    size_t offset;     /* of its field in nb_options */
    unsigned commands; /* bit c is set if command c takes it */
    const char *help;
    const char *preset;        /* the default, as a user would write it; or NULL */
    unsigned required_by;      /* bits as in `commands` */
    unsigned operand_of;       /* the commands that also take it as a bare word */
    nb_range range;            /* of a number */
    const char *section;       /* the heading in --help, given on the first option under it */
    bool is_address;           /* a text that must be HOST:PORT */
    const nb_setting *setting; /* that it was made from, or NULL */
} nb_option;

enum { NB_MAX_OPTIONS = 128 };
/* Filled in before main. */
extern nb_option nb_option_table[NB_MAX_OPTIONS];
extern size_t nb_option_count;

/* Takes '_' for '-'. NULL if there is none. */
const nb_option *nb_option_find(const char *name);
