/* From the ways in which PEFT names what to adapt, to our target-modules. `key` is for messages. */
#pragma once

#include "cli/import/translation.h"

/* Adds those of the names, or ends of paths, that nibble can adapt, and accounts for the others. */
void nb_carry_target_names(nb_translation *t, const char *key, nb_list names);
/* The same for a regular expression that a module's whole path must match. */
void nb_carry_target_pattern(nb_translation *t, const char *key, const char *pattern);
