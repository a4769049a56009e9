#include "support/suite.h"

#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"

enum { SKIPPED = 77, TIMEOUT_SECONDS = 300 };

static char scratch_root[] = "/tmp/nibble-test-XXXXXX";

void nb_skip_suite(const char *reason)
{
    printf("skipped: %s\n", reason);
    fflush(stdout);
    _exit(SKIPPED);
}

void nb_test_write(const char *path, const char *text)
{
    nb_error err;
    char *copy = nb_strdup(path);
    ASSERT_OK(nb_make_directories(dirname(copy), &err), err);
    ASSERT_OK(nb_write_file(path, text, strlen(text), 0666, &err), err);
    free(copy);
}

static void enter_empty_folder(void)
{
    char *folder = nb_format("%s/XXXXXX", scratch_root);
    ck_assert(mkdtemp(folder) && chdir(folder) == 0);
    free(folder);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int main(int argc, char **argv)
{
    (void)argc;
    TCase *tests = tcase_create("tests");
    tcase_set_timeout(tests, TIMEOUT_SECONDS);
    tcase_add_checked_fixture(tests, enter_empty_folder, NULL);
    nb_add_tests(tests);

    Suite *suite = suite_create(basename(argv[0]));
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    NB_ASSERT(mkdtemp(scratch_root));
    srunner_run_all(runner, CK_ENV);
    bool passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    nftw(scratch_root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
