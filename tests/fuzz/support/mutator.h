/* Nearly every change to a byte of JSON ends in jansson's syntax error, short of our code. So most
 * mutations change a value instead, in whichever JSON object or array an input holds. */
#pragma once

#include "support/fuzz.h"

/* Remembers the members of a seed's objects, to put them into other inputs. */
void nb_mutator_learn(nb_fuzz_bytes seed);
