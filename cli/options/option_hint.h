/* What to offer for an unknown option. People follow hints, so one is given only where it keeps the
 * meaning: for a slip of the finger, or for another trainer's name of the very same setting. */
#pragma once

#include <jansson.h>

/* The name of an option among those of `commands`, or NULL. */
const char *nb_option_suggest(const char *name, unsigned commands);

typedef enum { NB_NO_TRAINER, NB_AXOLOTL, NB_LLAMAFACTORY } nb_trainer;

/* Whose job file has the keys of this object. One foreign key alone is taken for a slip. */
nb_trainer nb_trainer_of(const json_t *job);
const char *nb_trainer_name(nb_trainer trainer);
