#include "cli/commands/commands.h"

bool nb_run_import(const nb_options *options, nb_error *err)
{
    return nb_fail(err, "%s cannot be imported by this build", options->foreign_job);
}
