/* --help, made from the tables of commands and options. */
#pragma once

#include <stdio.h>

#include "cli/option_table.h"

void nb_print_overview(FILE *out);
void nb_print_command_help(FILE *out, nb_command_id command);
