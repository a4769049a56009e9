/* A translator for each trainer: a table with the fate of each key, and code for the keys that
 * depend on each other. */
#pragma once

#include "cli/import/translation.h"

void nb_translate_axolotl(nb_translation *t);
void nb_translate_llamafactory(nb_translation *t);
