/* What every unit suite shares. A suite defines nb_add_tests, and main() is supplied. */
#pragma once

#include <check.h>
#include <string.h>

#include "base/error.h"

/* Adds the suite's tests. Each runs in a process of its own, in an empty working folder. */
void nb_add_tests(TCase *tests);

/* For nb_add_tests: ends the suite and reports it as skipped. */
void nb_skip_suite(const char *reason) __attribute__((noreturn));

/* Writes a file, and the folders above it. */
void nb_test_write(const char *path, const char *text);

/* `call` returns true or a pointer on success, and reports to `err`. */
#define ASSERT_OK(call, err) ck_assert_msg(call, "%s failed: %s", #call, (err).message)
#define ASSERT_REFUSED(call, err, words)                                                         \
    do {                                                                                         \
        ck_assert_msg(!(call), "%s succeeded", #call);                                           \
        ck_assert_msg(strstr((err).message, words), "\"%s\" does not say \"%s\"", (err).message, \
                      words);                                                                    \
    } while (0)
