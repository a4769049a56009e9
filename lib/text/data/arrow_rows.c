#include "text/data/arrow_rows.h"

#include <dlfcn.h>

#include "text/data/packed.h"
#include "text/files/byte_stream.h"

bool nb_arrow_rows_open(nb_arrow_rows *rows, const char *path, nb_arrow_format format,
                        nb_error *err)
{
    /* The program's run path has its own folder and ../lib/nibble. Arrow cannot be unloaded. */
    void *library = dlopen(NB_ARROW_MODULE_FILE, RTLD_NOW | RTLD_LOCAL);
    rows->module = library ? dlsym(library, NB_ARROW_MODULE_SYMBOL) : NULL;
    if (!rows->module)
        return nb_fail(err,
                       "%s is %s file, and the module that reads those cannot be loaded (%s); "
                       "install nibble with pip, which brings it, or run `make arrow` in nibble's "
                       "source folder",
                       path, format == NB_PARQUET ? "a Parquet" : "an Arrow", dlerror());
    rows->file = rows->module->open(path, format, NB_MAX_ROW_BYTES);
    const char *fault = rows->module->fault(rows->file);
    return !fault || nb_fail(err, "%s: %s", path, fault);
}

void nb_arrow_rows_close(nb_arrow_rows *rows)
{
    if (rows->file)
        rows->module->close(rows->file);
}

static void pack(void *packed, const char *text, size_t size_bytes)
{
    nb_packed_append(packed, text, size_bytes);
}

nb_cut nb_arrow_rows_next(nb_arrow_rows *rows, nb_buffer *packed, nb_error *err)
{
    if (rows->module->read_row(rows->file, pack, packed))
        return NB_CUT_ROW;
    const char *fault = rows->module->fault(rows->file);
    if (fault)
        nb_fail(err, "%s", fault);
    return fault ? NB_CUT_FAULT : NB_CUT_END;
}

double nb_arrow_rows_fraction(const nb_arrow_rows *rows)
{
    return rows->module->fraction(rows->file);
}
