/* What a run of kernels wrote, copied to the host, and how two such runs are compared. */
#pragma once

#include "base/error.h"
#include "tensor/tensor.h"

/* How close a result must come to the exact one. */
typedef enum {
    NB_EXACT,          /* a value that is moved, converted or summed as an integer */
    NB_ROUNDED_ONCE,   /* computed in fp32, and rounded when it is stored */
    NB_ROUNDED_INSIDE, /* a sum whose operands may have been rounded to the activation type too */
    NB_ROUNDED_THRICE, /* three such sums in a row: each may add its error to one value */
    NB_OPAQUE,         /* its meaning is the back end's own, so only that back end can match it */
} nb_accuracy;

typedef struct {
    const char *kernel, *name; /* static */
    nb_accuracy accuracy;
    nb_tensor values; /* owned, and without gaps */
} nb_result;

/* A zeroed struct is empty. */
typedef struct {
    nb_result *items;
    size_t count;
} nb_results;

/* Takes over the result's values. */
void nb_results_add(nb_results *results, nb_result result);
void nb_results_free(nb_results *results);

/* The first difference fails, naming the kernel, the tensor and the element. */
bool nb_results_equal(const nb_results *a, const nb_results *b, nb_error *err);
/* The same for a difference from the fp32 `expected` that rounding to `precision` cannot explain.
 * Raises *worst to the largest share of its allowance that any error took. */
bool nb_results_match(const nb_results *actual, const nb_results *expected, nb_dtype precision,
                      double *worst, nb_error *err);

/* The nearest value of a floating-point type that a table may compute in, ties to even. */
float nb_round_to(nb_dtype dtype, float value);
