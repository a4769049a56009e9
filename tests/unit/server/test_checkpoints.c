/* Checkpoints, on a disk that fills, damages files, and whose writer is killed. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "model/adapter/peft.h"
#include "model/config_reader.h"
#include "server/storage/checkpoints.h"
#include "support/suite.h"

#define FOLDER "out/checkpoints"
/* Step 42 of `state_at`, as format 1 was first written. It is never written again. */
#define FORMAT_1_OUTPUT NB_SOURCE_DIR "/tests/unit/server/format-1"

/* -- The disk: these take the place of the C library's functions throughout this program. -- */

typedef enum { NO_FAULT, KILL, FULL_ONCE, FULL_FOR_GOOD } fault;

static struct {
    fault fault;
    int operations_left; /* before the fault */
    bool struck;
    size_t read_bytes;
    ino_t synced[64]; /* in order, with 0 for each rename of a folder */
    size_t synced_count;
} disk;

static bool operation_fails(bool needs_space)
{
    if (disk.fault == NO_FAULT)
        return false;
    bool strikes = disk.operations_left-- == 0;
    if (strikes && disk.fault == KILL)
        raise(SIGKILL);
    disk.struck |= strikes;
    if (!strikes && !(disk.struck && disk.fault == FULL_FOR_GOOD && needs_space))
        return false;
    errno = ENOSPC;
    return true;
}

static void note_synced(ino_t inode)
{
    if (disk.synced_count < NB_COUNT(disk.synced))
        disk.synced[disk.synced_count++] = inode;
}

int disk_open(const char *path, int flags, ...) __asm__("open");
ssize_t disk_read(int descriptor, void *data, size_t size_bytes) __asm__("read");
ssize_t disk_write(int descriptor, const void *data, size_t size_bytes) __asm__("write");
int disk_fsync(int descriptor) __asm__("fsync");
int disk_mkdir(const char *path, mode_t mode) __asm__("mkdir");
int disk_rename(const char *from, const char *to) __asm__("rename");
int disk_remove(const char *path) __asm__("remove");

int disk_open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return operation_fails(flags & O_CREAT) ? -1 : openat(AT_FDCWD, path, flags, mode);
}

ssize_t disk_read(int descriptor, void *data, size_t size_bytes)
{
    ssize_t count = operation_fails(false) ? -1 : syscall(SYS_read, descriptor, data, size_bytes);
    disk.read_bytes += (size_t)NB_MAX(count, 0);
    return count;
}

/* Writes come short, so that a fault can also strike in the middle of one. */
ssize_t disk_write(int descriptor, const void *data, size_t size_bytes)
{
    size_t count = disk.fault == NO_FAULT ? size_bytes : NB_MIN(size_bytes, 400);
    return operation_fails(true) ? -1 : syscall(SYS_write, descriptor, data, count);
}

/* No power is cut here, so the order of the calls is all that matters. */
int disk_fsync(int descriptor)
{
    struct stat status;
    if (operation_fails(true) || fstat(descriptor, &status) != 0)
        return -1;
    note_synced(status.st_ino);
    return 0;
}

int disk_mkdir(const char *path, mode_t mode)
{
    return operation_fails(true) ? -1 : mkdirat(AT_FDCWD, path, mode);
}

int disk_rename(const char *from, const char *to)
{
    if (nb_is_directory(from))
        note_synced(0);
    return operation_fails(true) ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int disk_remove(const char *path)
{
    if (operation_fails(false))
        return -1;
    return unlink(path) == 0 ? 0 : rmdir(path);
}

/* -- A tiny job -- */

static nb_model_config config;
static nb_adapter *adapter;
static float *moments;
static json_t *job;
static nb_error err;

static void set_up(void)
{
    static const char text[] =
        "{\"model_type\": \"llama\", \"vocab_size\": 20, \"hidden_size\": 8, "
        "\"intermediate_size\": 12, \"num_hidden_layers\": 1, \"num_attention_heads\": 2}";
    nb_lora lora = {.rank = 2, .alpha = 4, .dropout = 0.1};
    ASSERT_OK(nb_model_config_parse(&config, text, strlen(text), "config.json", &err), err);
    ASSERT_OK(nb_lora_set_targets(&lora, &config, NB_LIST("q_proj", "down_proj"), &err), err);
    ASSERT_OK(adapter = nb_adapter_new(&lora, &config, 0, &err), err);
    moments = nb_alloc(2 * (size_t)adapter->value_count, sizeof *moments);
    job = json_pack("{s:s, s:f, s:I, s:[s,n]}", "model", "owner/model", "learning_rate", 2e-4 / 3,
                    "seed", (json_int_t)INT64_MAX, "data", "caf\xc3\xa9\n.jsonl");
    ck_assert(freopen("log", "w", stderr));
}

static void tear_down(void)
{
    json_decref(job);
    free(moments);
    nb_adapter_free(adapter);
}

/* `variant` tells apart two saves of one step. */
static float value_at(int32_t step, int variant, int64_t index)
{
    return (float)step + 0.5F * (float)variant + (float)index / 1024;
}

static nb_checkpoint_content state_at(int32_t step, int variant)
{
    for (int64_t i = 0; i < adapter->value_count; i++)
        adapter->values[i] = -value_at(step, variant, i);
    for (int64_t i = 0; i < 2 * adapter->value_count; i++)
        moments[i] = value_at(step, variant, i);
    return (nb_checkpoint_content){.step = step,
                                   .job = job,
                                   .config = &config,
                                   .base_model = "owner/model",
                                   .adapter = adapter,
                                   .moments = moments};
}

static bool try_to_save(int32_t step, int variant)
{
    nb_checkpoint_content state = state_at(step, variant);
    char *path = nb_checkpoints_write("out", &state, &err);
    bool saved = path != NULL;
    free(path);
    return saved;
}

static void save(int32_t step)
{
    ASSERT_OK(try_to_save(step, 0), err);
}

static void save_steps(int32_t first, int32_t last)
{
    for (int32_t step = first; step <= last; step++)
        save(step);
}

typedef struct {
    int32_t step;
    int variant;
} save_id;

/* Finds and loads a checkpoint, and checks every value. */
static save_id resume_from(const char *output)
{
    nb_found_checkpoint found;
    ASSERT_OK(nb_checkpoints_find(&found, output, &err), err);
    save_id id = {found.step, 0};
    if (found.step == 0)
        return id;
    state_at(-1, 0);
    ASSERT_OK(nb_checkpoints_load(&found, &config, adapter, moments, NULL,
                                  &(nb_reference_losses){0}, &err),
              err);
    id.variant = moments[0] != value_at(id.step, 0, 0);
    bool equal = json_equal(found.job, job);
    for (int64_t i = 0; i < 2 * adapter->value_count; i++)
        equal &= moments[i] == value_at(id.step, id.variant, i) &&
                 (i >= adapter->value_count || adapter->values[i] == -moments[i]);
    ck_assert(equal);
    nb_found_checkpoint_free(&found);
    return id;
}

static int32_t resumed_step(void)
{
    return resume_from("out").step;
}

static void count_name(void *count, const char *name)
{
    (void)name;
    ++*(int *)count;
}

static int entry_count(const char *folder)
{
    int count = 0;
    ASSERT_OK(nb_list_folder(folder, count_name, &count, &err), err);
    return count;
}

typedef struct {
    char text[96];
} short_path;

static short_path path_in(int32_t step, const char *file)
{
    short_path path;
    snprintf(path.text, sizeof path.text, FOLDER "/step-%08d/%s", step, file);
    return path;
}

/* The folder holds these steps and nothing else. */
#define ASSERT_STEPS(...)                                                                  \
    do {                                                                                   \
        const int32_t steps[] = {__VA_ARGS__};                                             \
        for (size_t at = 0; at < NB_COUNT(steps); at++)                                    \
            ck_assert_msg(nb_is_directory(path_in(steps[at], "").text), "step %d is gone", \
                          steps[at]);                                                      \
        ck_assert_int_eq(entry_count(FOLDER), NB_COUNT(steps));                            \
    } while (0)

static nb_buffer content_of(const char *path)
{
    nb_buffer content = {0};
    ASSERT_OK(nb_read_file(&content, path, 1 << 20, &err), err);
    return content;
}

static bool file_says(const char *path, const char *words)
{
    fflush(stderr);
    nb_buffer content = content_of(path);
    bool says = strstr(content.data, words);
    nb_buffer_free(&content);
    return says;
}

/* A negative position counts from the end. */
static void flip_bit(const char *path, off_t position, int bit)
{
    nb_buffer content = content_of(path);
    ((uint8_t *)content.data)[position + (position < 0 ? (off_t)content.size : 0)] ^=
        (uint8_t)(1U << bit);
    ASSERT_OK(nb_write_file(path, content.data, content.size, 0666, &err), err);
    nb_buffer_free(&content);
}

static const char *const files[] = {"adapter_config.json", "adapter_model.safetensors",
                                    "optimizer.safetensors", "checkpoint.json"};

/* -- Saving and resuming -- */

START_TEST(no_checkpoint_is_no_failure_and_finding_writes_nothing)
{
    ck_assert_int_eq(resumed_step(), 0);
    ck_assert(!nb_path_exists("out"));
}
END_TEST

START_TEST(checkpoint_is_a_peft_adapter_and_brings_back_everything)
{
    nb_checkpoint_content state = state_at(42, 0);
    char *path = nb_checkpoints_write("out/", &state, &err);
    ck_assert_pstr_eq(path, FOLDER "/step-00000042");
    ck_assert_int_eq(entry_count(path), NB_COUNT(files));
    nb_adapter *read = nb_peft_read(path, &config, &err);
    ASSERT_OK(read, err);
    ck_assert_mem_eq(read->values, adapter->values, (size_t)adapter->value_count * sizeof(float));
    ck_assert_int_eq(resumed_step(), 42);
    nb_adapter_free(read);
    free(path);
}
END_TEST

START_TEST(format_1_still_loads)
{
    ck_assert_int_eq(resume_from(FORMAT_1_OUTPUT).step, 42);
}
END_TEST

START_TEST(three_newest_are_kept_in_the_order_of_numbers)
{
    save_steps(99999997, 100000001);
    ASSERT_STEPS(99999999, 100000000, 100000001);
    ck_assert_int_eq(resumed_step(), 100000001);
}
END_TEST

START_TEST(second_save_of_a_step_replaces_the_first)
{
    save_steps(1, 3);
    ASSERT_OK(try_to_save(3, 1), err);
    ck_assert_int_eq(resume_from("out").variant, 1);
    ASSERT_STEPS(1, 2, 3);
}
END_TEST

START_TEST(what_is_not_a_checkpoint_is_left_alone)
{
    static const char *const others[] = {FOLDER "/best/file",
                                         FOLDER "/step-1/file",
                                         FOLDER "/step-00000001.bak/file",
                                         FOLDER "/.step-x.tmp/file",
                                         FOLDER "/notes",
                                         FOLDER "/step-99999999999999999999/file",
                                         "elsewhere/file"};
    for (size_t i = 0; i < NB_COUNT(others); i++)
        nb_test_write(others[i], "");
    save(1);
    ck_assert(symlink("../../../elsewhere", path_in(1, "link").text) == 0);
    save_steps(2, 4);
    ck_assert(!nb_path_exists(path_in(1, "").text));
    for (size_t i = 0; i < NB_COUNT(others); i++)
        ck_assert_msg(nb_path_exists(others[i]), "%s is gone", others[i]);
}
END_TEST

START_TEST(adapter_of_another_shape_is_refused)
{
    save(1);
    nb_found_checkpoint found;
    ASSERT_OK(nb_checkpoints_find(&found, "out", &err), err);
    /* Just as many values, in other modules. */
    nb_lora lora = adapter->lora;
    ASSERT_OK(nb_lora_set_targets(&lora, &config, NB_LIST("o_proj", "up_proj"), &err), err);
    nb_adapter *other = nb_adapter_zeroed(&lora, &config, &err);
    ck_assert_int_eq(other->value_count, adapter->value_count);
    ASSERT_REFUSED(
        nb_checkpoints_load(&found, &config, other, moments, NULL, &(nb_reference_losses){0}, &err),
        err, "another rank, alpha, kind");
    nb_adapter_free(other);
    nb_found_checkpoint_free(&found);
}
END_TEST

START_TEST(newer_format_is_refused_and_not_passed_over)
{
    save_steps(1, 2);
    const char *rest = "\"version\": 3}\n";
    char *text = nb_format("{ \"xxh128\": \"%s\",\n%s",
                           nb_hash_hex(nb_hash_of(rest, strlen(rest))).text, rest);
    nb_test_write(path_in(2, "checkpoint.json").text, text);
    nb_found_checkpoint found;
    ASSERT_REFUSED(nb_checkpoints_find(&found, "out", &err), err, "step-00000002 has format 3");
    free(text);
}
END_TEST

/* -- Damage -- */

enum { EMPTIED, REMOVED, FLIPPED, FROM_ANOTHER_STEP, DAMAGE_COUNT };

START_TEST(damaged_file_falls_back_and_says_so)
{
    save_steps(1, 2);
    const char *file = files[_i / DAMAGE_COUNT];
    short_path path = path_in(2, file);
    if (_i % DAMAGE_COUNT == EMPTIED) {
        ck_assert(truncate(path.text, 0) == 0);
    } else if (_i % DAMAGE_COUNT == REMOVED) {
        ck_assert(unlink(path.text) == 0);
    } else if (_i % DAMAGE_COUNT == FLIPPED) {
        flip_bit(path.text, -4, 0);
    } else {
        adapter->lora.alpha++;
        save(3);
        adapter->lora.alpha--;
        ck_assert(rename(path_in(3, file).text, path.text) == 0);
    }
    ck_assert_int_eq(resumed_step(), 1);
    ck_assert(file_says("log", "damaged checkpoint " FOLDER "/step-00000002"));
}
END_TEST

START_TEST(no_byte_of_the_manifest_can_change_unseen)
{
    save(1);
    short_path path = path_in(1, "checkpoint.json");
    nb_buffer manifest = content_of(path.text);
    for (off_t i = 0; i < (off_t)manifest.size; i++) {
        flip_bit(path.text, i, 0); /* which makes a 3 of the version */
        nb_found_checkpoint found;
        ASSERT_REFUSED(nb_checkpoints_find(&found, "out", &err), err, "every checkpoint");
        flip_bit(path.text, i, 0);
    }
    ck_assert_int_eq(resumed_step(), 1);
    nb_buffer_free(&manifest);
}
END_TEST

/* Whichever read fails, of any file. */
START_TEST(read_error_is_refused_and_not_taken_for_damage)
{
    save_steps(1, 2);
    nb_found_checkpoint found;
    int refusal_count = 0;
    for (;; refusal_count++) {
        disk.fault = FULL_ONCE;
        disk.operations_left = refusal_count;
        bool ok = nb_checkpoints_find(&found, "out", &err);
        disk.fault = NO_FAULT;
        if (ok)
            break;
        ck_assert(strstr(err.message, "step 2 may be sound"));
    }
    ck_assert_int_ge(refusal_count, 9);
    ck_assert_int_eq(found.step, 2);
    nb_found_checkpoint_free(&found);
}
END_TEST

START_TEST(damaged_checkpoints_never_push_out_a_whole_one)
{
    save(10), save(20), save(30);
    flip_bit(path_in(20, "optimizer.safetensors").text, -1, 0);
    flip_bit(path_in(30, "optimizer.safetensors").text, -1, 0);
    save(25);
    ASSERT_STEPS(10, 20, 25, 30);
    save(35);
    ASSERT_STEPS(10, 25, 35);
}
END_TEST

START_TEST(later_checkpoints_never_push_out_the_new_one)
{
    save_steps(10, 12);
    save_steps(1, 4);
    ASSERT_STEPS(2, 3, 4, 10, 11, 12);
}
END_TEST

START_TEST(pruning_does_not_read_what_this_process_wrote)
{
    disk.read_bytes = 0;
    save(1);
    size_t first_bytes = disk.read_bytes;
    ck_assert_uint_gt(first_bytes, 0);
    save_steps(2, 9);
    ck_assert_uint_eq(disk.read_bytes, 9 * first_bytes);
}
END_TEST

/* -- Faults during a write -- */

/* The position of a file's last sync, or -1. */
static int synced_at(const char *path)
{
    struct stat status;
    ck_assert(stat(path, &status) == 0);
    int at = (int)disk.synced_count - 1;
    while (at >= 0 && disk.synced[at] != status.st_ino)
        at--;
    return at;
}

START_TEST(all_is_synced_before_the_commit_and_that_before_pruning)
{
    save_steps(1, 3);
    disk.synced_count = 0;
    save(4);
    int folder = synced_at(path_in(4, "").text);
    for (size_t i = 0; i < NB_COUNT(files); i++) {
        int file = synced_at(path_in(4, files[i]).text);
        ck_assert(file >= 0 && file < folder);
    }
    ck_assert_int_ge(synced_at("out"), 0);
    ck_assert_uint_eq(disk.synced[folder + 1], 0); /* the commit */
    ck_assert_int_eq(synced_at(FOLDER), folder + 2);
    ck_assert_uint_eq(disk.synced_count, (size_t)folder + 4); /* step 1 goes */
}
END_TEST

/* Steps 1 to old_step are saved when the write of new_step meets its fault. */
static const struct {
    int32_t old_step, new_step;
} writes[] = {{0, 1}, {3, 4}, {3, 3}};

enum { SAVED, REFUSED, REFUSED_VAGUELY, UNDISTURBED, KILLED };

static int save_with_fault(int32_t step, fault kind, int operation_count)
{
    fflush(stderr);
    pid_t child = fork();
    if (child == 0) {
        disk.fault = kind;
        disk.operations_left = operation_count;
        if (try_to_save(step, 1))
            _exit(disk.struck ? SAVED : UNDISTURBED);
        _exit(strstr(err.message, " out") && strstr(err.message, strerror(ENOSPC))
                  ? REFUSED
                  : REFUSED_VAGUELY);
    }
    int status;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert(WIFEXITED(status) || (kind == KILL && WTERMSIG(status) == SIGKILL));
    return WIFEXITED(status) ? WEXITSTATUS(status) : KILLED;
}

/* Hides each checkpoint for a moment, to reach the one before it. */
static int count_whole_checkpoints(void)
{
    nb_found_checkpoint found;
    ASSERT_OK(nb_checkpoints_find(&found, "out", &err), err);
    if (found.step == 0)
        return 0;
    char *hidden = nb_format("%s-hidden", found.path);
    ck_assert(rename(found.path, hidden) == 0);
    int count = 1 + count_whole_checkpoints();
    ck_assert(rename(hidden, found.path) == 0);
    free(hidden);
    nb_found_checkpoint_free(&found);
    return count;
}

static int fault_after(int32_t old_step, int32_t new_step, fault kind, int operation_count)
{
    ASSERT_OK(nb_remove_tree("out", &err), err);
    save_steps(1, old_step);
    return save_with_fault(new_step, kind, operation_count);
}

static void fault_at_each_operation(int32_t old_step, int32_t new_step, fault kind)
{
    int old_count = 0, new_count = 0, outcome;
    for (int n = 0; (outcome = fault_after(old_step, new_step, kind, n)) != UNDISTURBED; n++) {
        ck_assert_int_ne(outcome, REFUSED_VAGUELY);
        save_id id = resume_from("out");
        ck_assert_int_eq(id.step, id.variant ? new_step : old_step);
        ck_assert(id.variant || outcome != SAVED);
        ck_assert_int_ge(count_whole_checkpoints(), old_step);
        old_count += !id.variant, new_count += id.variant;

        /* The next write keeps what was found, and clears away the rest. */
        save(8);
        ck_assert(id.step == 0 || nb_is_directory(path_in(id.step, "").text));
        save_steps(9, 10);
        ASSERT_STEPS(8, 9, 10);
    }
    ck_assert_int_gt(old_count, 30);
    ck_assert_int_gt(new_count, 1);
    /* Nothing half written or half removed ever had a checkpoint's name. */
    ck_assert(!file_says("log", "damaged"));
}

START_TEST(kill_at_each_operation_leaves_the_old_or_the_new_checkpoint)
{
    fault_at_each_operation(writes[_i].old_step, writes[_i].new_step, KILL);
}
END_TEST

START_TEST(full_disk_at_each_operation_is_named_and_loses_nothing)
{
    fault_at_each_operation(writes[_i].old_step, writes[_i].new_step, FULL_ONCE);
    fault_at_each_operation(writes[_i].old_step, writes[_i].new_step, FULL_FOR_GOOD);
}
END_TEST

START_TEST(failed_write_gives_its_space_back)
{
    ck_assert_int_eq(fault_after(3, 4, FULL_FOR_GOOD, 20), REFUSED);
    ASSERT_STEPS(1, 2, 3);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, no_checkpoint_is_no_failure_and_finding_writes_nothing);
    tcase_add_test(tests, checkpoint_is_a_peft_adapter_and_brings_back_everything);
    tcase_add_test(tests, format_1_still_loads);
    tcase_add_test(tests, three_newest_are_kept_in_the_order_of_numbers);
    tcase_add_test(tests, second_save_of_a_step_replaces_the_first);
    tcase_add_test(tests, what_is_not_a_checkpoint_is_left_alone);
    tcase_add_test(tests, adapter_of_another_shape_is_refused);
    tcase_add_test(tests, newer_format_is_refused_and_not_passed_over);
    tcase_add_loop_test(tests, damaged_file_falls_back_and_says_so, 0,
                        NB_COUNT(files) * DAMAGE_COUNT);
    tcase_add_test(tests, no_byte_of_the_manifest_can_change_unseen);
    tcase_add_test(tests, read_error_is_refused_and_not_taken_for_damage);
    tcase_add_test(tests, damaged_checkpoints_never_push_out_a_whole_one);
    tcase_add_test(tests, later_checkpoints_never_push_out_the_new_one);
    tcase_add_test(tests, pruning_does_not_read_what_this_process_wrote);
    tcase_add_test(tests, all_is_synced_before_the_commit_and_that_before_pruning);
    tcase_add_loop_test(tests, kill_at_each_operation_leaves_the_old_or_the_new_checkpoint, 0,
                        NB_COUNT(writes));
    tcase_add_loop_test(tests, full_disk_at_each_operation_is_named_and_loses_nothing, 0,
                        NB_COUNT(writes));
    tcase_add_test(tests, failed_write_gives_its_space_back);
}
