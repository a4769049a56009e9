/* A regular expression of tokenizer.json, which is written for Oniguruma, run by PCRE2. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* Immutable. It never matches an empty text. */
typedef struct nb_pattern nb_pattern;
/* What one thread needs to search with any pattern. */
typedef struct nb_matcher nb_matcher;

/* Refuses what the two engines read differently. */
nb_pattern *nb_pattern_new(const char *expression, size_t size_bytes, nb_error *err);
void nb_pattern_free(nb_pattern *pattern); /* accepts NULL */

nb_matcher *nb_matcher_new(void);
void nb_matcher_free(nb_matcher *matcher); /* accepts NULL */

typedef struct {
    size_t start, end;
} nb_match;

/* Finds the first match at or after `from` in valid UTF-8. If there is none, gives an empty match
 * at the text's end. Fails if the pattern backtracks far more than the text's size explains. */
bool nb_pattern_find(const nb_pattern *pattern, nb_matcher *matcher, nb_match *match,
                     const char *text, size_t size_bytes, size_t from, nb_error *err);
