/* Recognizes what a record holds, whatever its keys and whatever file it came from. */
#pragma once

#include "text/data/row.h"

/* For a person: "ShareGPT". */
const char *nb_shape_name(nb_row_shape shape);

/* A record of several shapes takes the first of: tokens, pair, completion, messages, question,
 * text. But a shape whose columns --columns names beats one that the record happens to have too.
 * Unless `needs_rejected`, a pair may have an empty rejected answer. */
bool nb_row_recognize(nb_row *row, nb_data_record *record, bool needs_rejected, nb_error *err);
