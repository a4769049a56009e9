/* What libnibble-arrow.so offers: the rows of a Parquet or Arrow file, with each value as JSON.
 * Arrow's own library reads the files. It is large, speaks C++ and is not in Debian, so it sits
 * behind this module, which the program loads when it meets such a file. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum { NB_PARQUET, NB_ARROW_FILE, NB_ARROW_STREAM } nb_arrow_format;

/* Not thread-safe, but any thread may use it. */
typedef struct nb_arrow_file nb_arrow_file;

/* Borrows the text for the call. */
typedef void nb_arrow_sink(void *context, const char *text, size_t size_bytes);

typedef struct {
    /* Always gives a file to close, which may have a fault. A row of more JSON is a fault too. */
    nb_arrow_file *(*open)(const char *path, nb_arrow_format format, size_t max_row_bytes);
    void (*close)(nb_arrow_file *file);
    /* Gives the sink each column's name and then its value. False at the end, or at a fault. */
    bool (*read_row)(nb_arrow_file *file, nb_arrow_sink *sink, void *context);
    /* Why reading cannot go on, or NULL. Borrowed. */
    const char *(*fault)(const nb_arrow_file *file);
    /* How much of it has been read. */
    double (*fraction)(const nb_arrow_file *file);
} nb_arrow_module;

#define NB_ARROW_MODULE_FILE "libnibble-arrow.so"
/* The name of its one export, an nb_arrow_module. */
#define NB_ARROW_MODULE_SYMBOL "nb_arrow"
