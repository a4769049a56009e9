#include "engine/rig/results.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

/* The most that rounding to bf16 changes a value, relative to it. On average it is 0.4 of that. */
#define BF16_ROUNDING 0x1p-8

typedef struct {
    double of_value;   /* an element may be off by this share of itself, */
    double of_largest; /* plus this share of the tensor's largest; */
    double of_norm;    /* and all errors together, by this share of the tensor's norm */
} allowance;

void nb_results_add(nb_results *results, nb_result result)
{
    results->items = nb_realloc(results->items, results->count + 1, sizeof *results->items);
    results->items[results->count++] = result;
}

void nb_results_free(nb_results *results)
{
    for (size_t i = 0; i < results->count; i++)
        free(results->items[i].values.data);
    free(results->items);
    *results = (nb_results){0};
}

float nb_round_to(nb_dtype dtype, float value)
{
    if (dtype == NB_F32 || isnan(value))
        return value;
    NB_ASSERT(dtype == NB_BF16);
    uint32_t bits = nb_float_bits(value);
    return nb_float_from_bits((bits + 0x7fffU + (bits >> 16 & 1)) & 0xffff0000U);
}

static int64_t element_count(nb_tensor t)
{
    return t.rows * t.cols;
}

static bool is_integer(nb_tensor t)
{
    return t.dtype == NB_I32 || t.dtype == NB_I64;
}

/* For messages, and for comparing floats. */
static double element(nb_tensor t, int64_t i)
{
    switch (t.dtype) {
    case NB_BF16:
        return nb_bf16_to_float(((const uint16_t *)t.data)[i]);
    case NB_I32:
        return ((const int32_t *)t.data)[i];
    case NB_I64:
        return (double)((const int64_t *)t.data)[i];
    default:
        return ((const float *)t.data)[i];
    }
}

static bool differs(const nb_result *actual, int64_t i, double expected, nb_error *err)
{
    nb_tensor t = actual->values;
    return nb_fail(err, "kernel %s gave %s[%" PRId64 ", %" PRId64 "] = %.9g, not %.9g",
                   actual->kernel, actual->name, i / t.cols, i % t.cols, element(t, i), expected);
}

static bool check_bits(const nb_result *actual, nb_tensor expected, nb_error *err)
{
    size_t size = nb_dtype_size(expected.dtype);
    const char *a = actual->values.data, *e = expected.data;
    for (int64_t i = 0; i < element_count(expected); i++, a += size, e += size)
        if (memcmp(a, e, size) != 0)
            return differs(actual, i, element(expected, i), err);
    return true;
}

bool nb_results_equal(const nb_results *a, const nb_results *b, nb_error *err)
{
    NB_ASSERT(a->count == b->count);
    for (size_t i = 0; i < a->count; i++)
        if (!check_bits(&a->items[i], b->items[i].values, err))
            return false;
    return true;
}

static bool check_converted(const nb_result *actual, nb_tensor expected, nb_error *err)
{
    for (int64_t i = 0; i < element_count(expected); i++) {
        float nearest = nb_round_to(actual->values.dtype, (float)element(expected, i));
        if (element(actual->values, i) != nearest)
            return differs(actual, i, nearest, err);
    }
    return true;
}

static allowance allowance_for(const nb_result *result, nb_dtype precision)
{
    /* Some 40 roundings of fp32. */
    if (precision == NB_F32)
        return (allowance){.of_largest = 5e-6, .of_norm = INFINITY};
    /* Tensor cores truncate their sums, and a GPU's exponential is not correctly rounded. */
    allowance allowed = {.of_value = result->values.dtype == NB_BF16 ? BF16_ROUNDING : 0,
                         .of_largest = 1e-4,
                         .of_norm = INFINITY};
    if (result->accuracy == NB_ROUNDED_INSIDE || result->accuracy == NB_ROUNDED_THRICE) {
        allowed.of_largest = (result->accuracy == NB_ROUNDED_THRICE ? 6 : 2) * BF16_ROUNDING;
        allowed.of_norm = 2 * BF16_ROUNDING;
    }
    return allowed;
}

static bool check_close(const nb_result *actual, nb_tensor expected, allowance allowed,
                        double *worst, nb_error *err)
{
    double largest = 0, squares = 0, error_squares = 0;
    for (int64_t i = 0; i < element_count(expected); i++) {
        double magnitude = fabs(element(expected, i));
        largest = NB_MAX(magnitude, largest); /* with fmax, this loop crashes gcc 12 on Arm */
    }
    for (int64_t i = 0; i < element_count(expected); i++) {
        double exact = element(expected, i), error = fabs(element(actual->values, i) - exact);
        /* The final rounding is certain, and so is no part of the margin. */
        double excess = error - allowed.of_value * fabs(exact);
        if (!isfinite(error) || excess > allowed.of_largest * largest)
            return differs(actual, i, exact, err);
        if (excess > 0)
            *worst = fmax(*worst, excess / (allowed.of_largest * largest));
        squares += exact * exact;
        error_squares += error * error;
    }
    double relative = error_squares > 0 ? sqrt(error_squares / squares) : 0;
    *worst = fmax(*worst, relative / allowed.of_norm);
    return relative <= allowed.of_norm ||
           nb_fail(err, "kernel %s gave %s an error of %.3g of its norm, where %.3g is allowed",
                   actual->kernel, actual->name, relative, allowed.of_norm);
}

static bool check_result(const nb_result *actual, nb_tensor expected, nb_dtype precision,
                         double *worst, nb_error *err)
{
    if (actual->accuracy == NB_OPAQUE)
        return true;
    if (is_integer(expected))
        return check_bits(actual, expected, err);
    if (actual->accuracy == NB_EXACT)
        return check_converted(actual, expected, err);
    return check_close(actual, expected, allowance_for(actual, precision), worst, err);
}

bool nb_results_match(const nb_results *actual, const nb_results *expected, nb_dtype precision,
                      double *worst, nb_error *err)
{
    NB_ASSERT(actual->count == expected->count);
    for (size_t i = 0; i < actual->count; i++)
        if (!check_result(&actual->items[i], expected->items[i].values, precision, worst, err))
            return false;
    return true;
}
