/* The columns that a row's shape leaves unread. Most, such as "id", say nothing about training. */
#pragma once

#include "text/data/row.h"

/* Whether an unread field is broken, or has text that no field that was read repeats. */
bool nb_field_would_be_lost(const nb_data_record *record, const nb_field *field);

/* Refuses a row if one of them marks it as not to be learned, or has content that would be lost. */
bool nb_row_check_unread(nb_row *row, const nb_data_record *record, nb_error *err);
