/* The rows of a weight as an export stores them: decoded, with an adapter's update added in fp32,
 * put in order, and rounded once. */
#pragma once

#include "model/export/rounding.h"
#include "model/shards/slots.h"

/* How much of an update outlasts rounding: kept / wanted. A change of less than half a unit in the
 * last place is lost from a weight that was in the same type already. */
typedef struct {
    double wanted; /* the sum of change * change */
    double kept;   /* the sum of change * (the change after rounding) */
} nb_survival;

/* What an adapter does to a weight, in this order. It borrows its arrays, and each may be NULL. */
typedef struct {
    /* For each row of the slot, which may have more than the weight: the one to take its place, or
     * NULL. */
    const float *const *rows;
    /* scale * B A is added, for A [rank, cols] and B [rows, rank]. A stack has an A for each
     * expert. */
    const float *a, *b;
    int32_t rank;
    float scale;
    const float *magnitudes; /* the lengths that the rows then get */
    nb_survival *survival;   /* is added to */
} nb_weight_update;

/* Borrows everything. */
typedef struct {
    const nb_slot *slot;
    const nb_weight *weight;
    const nb_weight_update *update; /* or NULL */
    nb_rounding rounding;
    /* For each row or column of the result, which of the weight's it is. NULL keeps the order. */
    const int32_t *row_order, *col_order;
} nb_rows;

/* How many rows to compute between two writes. */
int64_t nb_rows_per_band(const nb_rows *rows);
/* The bytes do not depend on the thread count. Refuses a value that the rounding cannot hold. */
bool nb_rows_compute(void *out, const nb_rows *rows, int64_t first_row, int64_t row_count,
                     int thread_count, nb_error *err);
