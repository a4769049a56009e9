#include "cli/commands/help.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "cli/commands/commands.h"

enum { HELP_COLUMN = 28 };

void nb_print_overview(FILE *out)
{
    fputs("nibble finetunes a language model with QLoRA on a fleet of workers.\n\n"
          "Usage: nibble COMMAND [OPTIONS]\n\nCommands:\n",
          out);
    for (nb_command_id command = 0; command < NB_COMMAND_COUNT; command++)
        fprintf(out, "  %-12s %s\n", nb_commands[command].name, nb_commands[command].summary);
    fputs("\n`nibble COMMAND --help` lists a command's options, and `nibble --version` gives the "
          "version.\n",
          out);
}

static void print_option(FILE *out, const nb_option *option)
{
    int column = fprintf(out, "  --%s %s", option->name, option->value ? option->value : "");
    if (column >= HELP_COLUMN) {
        fputc('\n', out);
        column = 0;
    }
    fprintf(out, "%*s%s", HELP_COLUMN - column, "", option->help);
    if (option->preset)
        fprintf(out, " (default: %s)", option->preset);
    fputc('\n', out);
}

char *nb_command_usage(nb_command_id command)
{
    unsigned bit = 1U << command;
    nb_buffer usage = {0};
    nb_buffer_append_text(&usage, nb_commands[command].name);
    for (size_t i = 0; i < nb_option_count; i++) {
        const nb_option *option = &nb_option_table[i];
        bool is_operand = option->operand_of & bit;
        bool is_required = option->commands & option->required_by & bit;
        if (is_operand)
            nb_buffer_printf(&usage, is_required ? " %s" : " [%s]", option->value);
        else if (is_required)
            nb_buffer_printf(&usage, " --%s %s", option->name, option->value);
    }
    return usage.data;
}

void nb_print_command_help(FILE *out, nb_command_id command)
{
    unsigned bit = 1U << command;
    char *usage = nb_command_usage(command);
    fprintf(out, "Usage: nibble %s [OPTIONS]\n\n%s.\n", usage, nb_commands[command].summary);
    free(usage);

    const char *pending_section = NULL;
    for (size_t i = 0; i < nb_option_count; i++) {
        const nb_option *option = &nb_option_table[i];
        if (option->section)
            pending_section = option->section;
        if (!(option->commands & bit))
            continue;
        if (pending_section)
            fprintf(out, "\n%s:\n", pending_section);
        pending_section = NULL;
        print_option(out, option);
    }
    fputs("\n" NB_OPTION_SOURCES_TEXT, out);
}
