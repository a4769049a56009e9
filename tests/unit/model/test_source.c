/* Models by folder and by name. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "mock_hub.h"
#include "model/hub/download.h"
#include "model/hub/source.h"
#include "support/suite.h"

#define CACHE "home/hub/models--owner--model"
#define SNAPSHOT CACHE "/snapshots/" MOCK_COMMIT
#define WEIGHTS "the bytes that stand in for weights"
/* From sha256sum and git hash-object. */
#define WEIGHTS_SHA256 "1a003854f6cc0a36418dd0dd5c619108a097a032b47b8436a252bb3dd2356a2a"
#define EMPTY_OBJECT_SHA1 "9e26dfeeb6e641a33dae4961196235bdb965b21b"
#define WEIGHTS_BLOB CACHE "/blobs/" WEIGHTS_SHA256
#define NEWER "ffffffffffffffffffffffffffffffffffffffff"
#define BUSY "503 Busy\r\nRetry-After: 0\r\n"

enum { WEIGHTS_BYTES = sizeof WEIGHTS - 1 };

static mock_hub *hub;
static char *config_text;
static nb_model_source *source;
static nb_model_config config;
static nb_error err;

static void set_up(void)
{
    config_text = tiny_config_text("{}");
    hub = mock_hub_start();
    hub->files[0] = (mock_file){"config.json", config_text};
    hub->files[1] = (mock_file){"tokenizer.json", "{}"};
    hub->files[2] = (mock_file){"model.safetensors", WEIGHTS};
}

static void tear_down(void)
{
    nb_model_source_free(source);
    mock_hub_stop(hub);
    free(config_text);
}

static bool reopen(const char *model)
{
    nb_model_source_free(source);
    source = nb_model_source_open(model, &err);
    return source != NULL;
}

static bool read_config(void)
{
    return nb_model_source_config(source, &config, NULL, &err);
}

static bool fetch_weights(void)
{
    return nb_model_source_fetch_weights(source, &err);
}

static bool fetch_all(const char *model)
{
    return reopen(model) && read_config() && nb_model_source_fetch_tokenizer(source, &err) &&
           fetch_weights();
}

static void assert_file(const char *path, const char *expected)
{
    nb_buffer content = {0};
    ASSERT_OK(nb_read_file(&content, path, 1 << 20, &err), err);
    ck_assert_str_eq(content.data, expected);
    nb_buffer_free(&content);
}

static void assert_weights_arrive(void)
{
    ASSERT_OK(reopen(MOCK_MODEL) && fetch_weights(), err);
    assert_file(SNAPSHOT "/model.safetensors", WEIGHTS);
    ck_assert(!nb_path_exists(WEIGHTS_BLOB ".incomplete"));
}

static void refuse(int count, const char *refusal)
{
    hub->refusal = refusal;
    hub->refusal_count = count;
}

START_TEST(folder_wins_and_brings_the_end_tokens_of_both_configs)
{
    nb_test_write(MOCK_MODEL "/config.json", config_text);
    write_json(MOCK_MODEL "/generation_config.json", "{'eos_token_id': [9, 2]}");
    nb_buffer json = {0};
    ASSERT_OK(fetch_all(MOCK_MODEL) && nb_model_source_config(source, &config, &json, &err), err);
    ck_assert_str_eq(nb_model_source_folder(source), MOCK_MODEL);
    ck_assert_str_eq(json.data, config_text);
    ck_assert_int_eq(config.end_token_count, 2);
    ck_assert_int_eq(config.end_tokens[0], 2);
    ck_assert_int_eq(config.end_tokens[1], 9);
    ck_assert_int_eq(hub->request_count, 0);
    nb_buffer_free(&json);
}
END_TEST

static const char *const mistyped[] = {"./model", "/no/model", "../model", "model", "a/b/c",
                                       "a/b/",    "~/model",   "a/b--c",   "a/b?c", ""};

START_TEST(mistyped_folder_is_not_looked_for_on_the_hub)
{
    ASSERT_REFUSED(reopen(mistyped[_i]), err, "there is no folder");
    ck_assert_int_eq(hub->request_count, 0);
}
END_TEST

START_TEST(folder_that_holds_no_model_is_explained)
{
    nb_test_write("run/adapter_config.json", "{}");
    ASSERT_REFUSED(reopen("run/adapter_config.json"), err, "is a file");
    ASSERT_REFUSED(fetch_all("run"), err, "give its base model");
    ASSERT_REFUSED(fetch_all("."), err, "has no config.json");
}
END_TEST

#define TEMPLATES "additional_chat_templates/"

static bool fetch_companions(void)
{
    static const char *const files[] = {"LICENSE"};
    return nb_model_source_fetch_companions(source, files, NB_COUNT(files), &err);
}

START_TEST(training_gets_the_template_for_tools_and_an_export_every_template)
{
    hub->files[3] = (mock_file){"chat_template.jinja", "{{ messages }}"};
    hub->files[4] = (mock_file){TEMPLATES "tool_use.jinja", "{{ tools }}"};
    hub->files[5] = (mock_file){TEMPLATES "rag.jinja", "{{ documents }}"};
    hub->files[6] = (mock_file){TEMPLATES "../outside", "no file of that folder"};
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    assert_file(SNAPSHOT "/" TEMPLATES "tool_use.jinja", "{{ tools }}");
    ASSERT_OK(fetch_companions(), err);
    assert_file(SNAPSHOT "/" TEMPLATES "rag.jinja", "{{ documents }}");
    ck_assert(!nb_path_exists(SNAPSHOT "/outside"));
}
END_TEST

START_TEST(export_does_not_take_an_absent_hub_for_an_absent_file)
{
    hub->files[3] = (mock_file){"LICENSE", "Terms"};
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    refuse(100, BUSY);
    ASSERT_REFUSED(fetch_all(MOCK_MODEL) && fetch_companions(), err, "HF_HUB_OFFLINE=1");
    refuse(2, BUSY);
    ASSERT_OK(fetch_all(MOCK_MODEL) && fetch_companions(), err);
    assert_file(SNAPSHOT "/LICENSE", "Terms");
}
END_TEST

START_TEST(what_the_cache_lacks_is_retried_after_a_refusal)
{
    ASSERT_OK(reopen(MOCK_MODEL) && read_config(), err);
    refuse(3, _i ? BUSY : "429 Slow\r\nRetry-After: 0\r\n");
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    assert_file(SNAPSHOT "/model.safetensors", WEIGHTS);
}
END_TEST

START_TEST(absent_hub_is_a_passing_failure_whatever_the_cache_lacks)
{
    if (_i > 0)
        ASSERT_OK(reopen(MOCK_MODEL) && read_config(), err);
    if (_i > 1)
        ASSERT_OK(nb_model_source_fetch_tokenizer(source, &err), err);
    mock_hub_go_down(hub);
    ASSERT_REFUSED(fetch_all(MOCK_MODEL), err, "check the network");
    ck_assert(err.is_transient);
}
END_TEST

START_TEST(mirror_may_redirect_to_another_origin_which_gets_no_token)
{
    mock_hub_go_behind_mirror(hub);
    setenv("HF_TOKEN", "secret", 1);
    ASSERT_OK(fetch_all(MOCK_FORMER_NAME), err);
    assert_file("home/hub/models--owner--former/blobs/" WEIGHTS_SHA256, WEIGHTS);
    ck_assert_int_gt(hub->mirror_token_count, 0);
    ck_assert_int_eq(hub->hub_token_count + hub->cdn_token_count, 0);
}
END_TEST

START_TEST(file_of_unknown_size_is_resumed_and_checked)
{
    hub->hides_sizes = true;
    hub->cut_count = 2;
    hub->cut_bytes = 3;
    assert_weights_arrive();
    ck_assert_uint_eq(hub->sent_bytes, WEIGHTS_BYTES);
    hub->false_content = "{";
    ASSERT_REFUSED(fetch_all(MOCK_MODEL), err, "config.json arrived damaged");
    hub->false_content = NULL;
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
}
END_TEST

static bool forbids_links;

/* Stands in for the C library's, to be a file system like FAT. */
int symlink(const char *from, const char *to)
{
    errno = EPERM;
    return forbids_links ? -1 : symlinkat(from, AT_FDCWD, to);
}

START_TEST(without_links_a_new_blob_is_moved_and_an_old_one_copied)
{
    forbids_links = _i;
    setenv("HF_HUB_DISABLE_SYMLINKS", _i ? "0" : "1", 1);
    nb_test_write(CACHE "/blobs/" EMPTY_OBJECT_SHA1, "{}");
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    assert_file(SNAPSHOT "/model.safetensors", WEIGHTS);
    ck_assert(!nb_path_exists(WEIGHTS_BLOB));
    ck_assert(unlink(CACHE "/blobs/" EMPTY_OBJECT_SHA1) == 0);
    assert_file(SNAPSHOT "/tokenizer.json", "{}");
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    ck_assert_int_eq(hub->download_count, 2);
    forbids_links = false;
}
END_TEST

START_TEST(download_has_the_layout_of_huggingface_hub)
{
    hub->files[3] = (mock_file){"README.md", "nothing reads this"};
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    ck_assert_str_eq(nb_model_source_folder(source), SNAPSHOT);
    assert_file(CACHE "/refs/main", MOCK_COMMIT);
    assert_file(CACHE "/blobs/" EMPTY_OBJECT_SHA1, "{}");
    assert_file(CACHE "/.no_exist/" MOCK_COMMIT "/chat_template.jinja", "");
    assert_file("home/hub/.locks/models--owner--model/" WEIGHTS_SHA256 ".lock", "");
    char target[128] = {0};
    ck_assert_int_gt(readlink(SNAPSHOT "/model.safetensors", target, sizeof target - 1), 0);
    ck_assert_str_eq(target, "../../blobs/" WEIGHTS_SHA256);
    ck_assert_int_eq(hub->download_count, 3);
}
END_TEST

START_TEST(second_run_asks_only_for_the_commit)
{
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    hub->request_count = 0;
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    ck_assert_int_eq(hub->request_count, 1);
}
END_TEST

START_TEST(new_commit_downloads_only_what_changed)
{
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    hub->commit = NEWER;
    hub->files[1].content = "{ }";
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    assert_file(CACHE "/refs/main", NEWER);
    assert_file(CACHE "/snapshots/" NEWER "/tokenizer.json", "{ }");
    assert_file(CACHE "/snapshots/" NEWER "/model.safetensors", WEIGHTS);
    ck_assert_int_eq(hub->download_count, 4);
}
END_TEST

START_TEST(deleted_blob_is_downloaded_again)
{
    assert_weights_arrive();
    ck_assert(unlink(WEIGHTS_BLOB) == 0);
    assert_weights_arrive();
}
END_TEST

START_TEST(bare_404_of_a_mirror_means_absent_but_is_not_recorded)
{
    hub->sends_bare_404 = true;
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    ck_assert(!nb_path_exists(CACHE "/.no_exist"));
}
END_TEST

START_TEST(index_brings_each_listed_file_and_names_a_missing_one)
{
    hub->files[2] =
        (mock_file){"model.safetensors.index.json", "{\"weight_map\": {\"x\": \"a.safetensors\","
                                                    " \"y\": \"b.safetensors\"}}"};
    hub->files[3] = (mock_file){"a.safetensors", "first"};
    hub->sends_bare_404 = true;
    ASSERT_REFUSED(fetch_all(MOCK_MODEL), err, "has no b.safetensors");
    hub->files[4] = (mock_file){"b.safetensors", "second"};
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    assert_file(SNAPSHOT "/a.safetensors", "first");
    assert_file(SNAPSHOT "/b.safetensors", "second");
}
END_TEST

START_TEST(no_download_starts_unless_the_disk_has_room_for_every_file)
{
    hub->files[2] =
        (mock_file){"model.safetensors.index.json", "{\"weight_map\": {\"x\": \"a.safetensors\","
                                                    " \"y\": \"b.safetensors\"}}"};
    hub->files[3] = (mock_file){"a.safetensors", "first"};
    hub->files[4] = (mock_file){"b.safetensors", "second"};
    hub->false_size_bytes = (size_t)400 << 40;
    ASSERT_REFUSED(reopen(MOCK_MODEL) && fetch_weights(), err, "needs 800 TiB more in");
    ck_assert(err.is_transient);
    ck_assert_int_eq(hub->download_count, 1); /* the index */
    hub->false_size_bytes = 0;
    ASSERT_OK(fetch_weights(), err);
}
END_TEST

START_TEST(bytes_that_are_on_disk_need_no_more_room)
{
    const nb_remote_file remote = {.size_bytes = 10};
    ck_assert_int_eq(nb_download_missing_bytes(&remote, "blob"), 10);
    nb_test_write("blob.incomplete", "123");
    ck_assert_int_eq(nb_download_missing_bytes(&remote, "blob"), 7);
    nb_test_write("blob", "1234567890");
    ck_assert_int_eq(nb_download_missing_bytes(&remote, "blob"), 0);
}
END_TEST

START_TEST(model_without_safetensors_or_config_is_refused)
{
    hub->files[2].name = "pytorch_model.bin";
    ASSERT_REFUSED(fetch_all(MOCK_MODEL), err, "has no safetensors weights");
    hub->files[0].name = "params.json";
    ASSERT_REFUSED(fetch_all(MOCK_FORMER_NAME), err, "has no config.json");
}
END_TEST

START_TEST(token_follows_redirects_on_the_hub_and_no_further)
{
    setenv("HF_TOKEN", " secret\n", 1);
    ASSERT_OK(fetch_all(MOCK_FORMER_NAME), err);
    assert_file("home/hub/models--owner--former/blobs/" WEIGHTS_SHA256, WEIGHTS);
    ck_assert_str_eq(hub->last_token, "secret");
    ck_assert_int_eq(hub->cdn_token_count, 0);
}
END_TEST

static const char *const refusals[][2] = {
    {"403 No\r\nX-Error-Code: GatedRepo\r\n", "gated; accept its terms at http://127.0.0.1"},
    {"404 No\r\nX-Error-Code: RepoNotFound\r\n", "no such model"},
    {"404 No\r\nX-Error-Code: RevisionNotFound\r\n", "no revision main"},
    {"404 No\r\n", "no such model"},
    {"401 No\r\nX-Error-Message: Token expired\r\n", "Token expired"},
    {"200 Welcome\r\n", "names no commit"},
    {"200 OK\r\nX-Repo-Commit: ../../outside\r\n", "names no commit"},
    {"307 Again\r\nLocation: /again\r\n", "redirects without end"},
    {BUSY, "503; try again later"},
};

START_TEST(refusal_is_explained_and_leaves_nothing_in_the_cache)
{
    refuse(100, refusals[_i][0]);
    ASSERT_REFUSED(reopen(MOCK_MODEL), err, refusals[_i][1]);
    ck_assert(strstr(err.message, "there is no folder " MOCK_MODEL));
    ck_assert(!nb_path_exists("home"));
}
END_TEST

START_TEST(busy_hub_gets_five_retries)
{
    refuse(6, BUSY);
    ASSERT_REFUSED(reopen(MOCK_MODEL), err, "503");
    refuse(5, "429 Slow\r\nRateLimit: \"resolvers\";r=0;t=0\r\nRetry-After: 600\r\n");
    assert_weights_arrive();
}
END_TEST

START_TEST(failing_hub_is_not_taken_for_an_absent_file)
{
    ASSERT_OK(reopen(MOCK_MODEL), err);
    refuse(100, BUSY);
    ASSERT_REFUSED(nb_model_source_fetch_tokenizer(source, &err), err, "cannot download");
}
END_TEST

START_TEST(etag_that_is_no_checksum_never_becomes_a_path)
{
    hub->false_etag = "../../outside";
    ASSERT_REFUSED(fetch_all(MOCK_MODEL), err, "no checksum for config.json");
}
END_TEST

START_TEST(link_that_keeps_breaking_sends_each_byte_once)
{
    hub->cut_count = 100;
    hub->cut_bytes = 3;
    assert_weights_arrive();
    ck_assert_uint_eq(hub->sent_bytes, WEIGHTS_BYTES);
}
END_TEST

START_TEST(stalled_download_times_out_and_resumes)
{
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.5", 1);
    hub->cut_count = 1;
    hub->cut_bytes = 10;
    hub->cuts_silently = true;
    assert_weights_arrive();
    ck_assert_int_ge(hub->download_count, 2);
}
END_TEST

static const struct {
    const char *left;
    bool ignores_range;
    size_t sent_bytes;
} leftovers[] = {
    {"the ", false, WEIGHTS_BYTES - 4},
    {"the ", true, WEIGHTS_BYTES},
    {"bad ", false, WEIGHTS_BYTES - 4 + WEIGHTS_BYTES},
    {WEIGHTS, false, 0},
    {WEIGHTS " and more", false, WEIGHTS_BYTES},
};

START_TEST(what_an_earlier_run_left_is_resumed_if_it_is_sound)
{
    nb_test_write(WEIGHTS_BLOB ".incomplete", leftovers[_i].left);
    hub->ignores_range = leftovers[_i].ignores_range;
    assert_weights_arrive();
    ck_assert_uint_eq(hub->sent_bytes, leftovers[_i].sent_bytes);
}
END_TEST

START_TEST(damaged_download_never_enters_the_cache)
{
    char damaged[] = WEIGHTS;
    damaged[7] ^= 1;
    ASSERT_OK(reopen(MOCK_MODEL), err);
    hub->false_content = damaged;
    ASSERT_REFUSED(fetch_weights(), err, "model.safetensors arrived damaged");
    hub->false_content = "[]";
    ASSERT_REFUSED(nb_model_source_fetch_tokenizer(source, &err), err, "json arrived damaged");
    hub->false_content = WEIGHTS " and more";
    ASSERT_REFUSED(fetch_weights(), err, "more than the");
    ck_assert(!nb_path_exists(WEIGHTS_BLOB));
    hub->false_content = NULL;
    assert_weights_arrive();
}
END_TEST

static void *fetch_in_thread(void *ok)
{
    *(bool *)ok = fetch_weights();
    return NULL;
}

START_TEST(holder_of_the_lock_is_waited_for_and_its_download_is_used)
{
#define LOCK "home/hub/.locks/models--owner--model/" WEIGHTS_SHA256 ".lock"
    ASSERT_OK(reopen(MOCK_MODEL), err);
    nb_test_write(LOCK, "");
    int lock = open(LOCK, O_RDWR), log[2] = {0};
    ck_assert(flock(lock, LOCK_EX) == 0 && pipe(log) == 0);
    int saved_log = dup(STDERR_FILENO);
    dup2(log[1], STDERR_FILENO);

    bool ok = false;
    pthread_t thread;
    ck_assert(pthread_create(&thread, NULL, fetch_in_thread, &ok) == 0);
    char line[128] = {0};
    ck_assert_int_gt(read(log[0], line, sizeof line - 1), 0);
    dup2(saved_log, STDERR_FILENO);
    ck_assert(strstr(line, "waiting for another process"));
    nb_test_write(WEIGHTS_BLOB, WEIGHTS);
    unlink(LOCK);
    close(lock);
    pthread_join(thread, NULL);

    ASSERT_OK(ok, err);
    assert_file(SNAPSHOT "/model.safetensors", WEIGHTS);
    ck_assert_int_eq(hub->download_count, 0);
}
END_TEST

START_TEST(offline_only_the_cache_answers)
{
    setenv("HF_HUB_OFFLINE", "Yes", 1);
    ASSERT_REFUSED(reopen(MOCK_MODEL), err, "unset HF_HUB_OFFLINE");
    nb_test_write(CACHE "/refs/main", MOCK_COMMIT);
    nb_test_write(SNAPSHOT "/config.json", config_text);
    ASSERT_REFUSED(fetch_all(MOCK_MODEL), err, "cached copy of " MOCK_MODEL " has no safetensors");
    nb_test_write(SNAPSHOT "/model.safetensors", WEIGHTS);
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    ck_assert_int_eq(hub->request_count, 0);
}
END_TEST

START_TEST(cache_answers_at_once_for_a_hub_that_is_down)
{
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    refuse(100, BUSY);
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    ck_assert_int_eq(hub->refusal_count, 99);

    mock_hub_go_down(hub);
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    ck_assert_str_eq(nb_model_source_folder(source), SNAPSHOT);
    ASSERT_REFUSED(reopen("owner/other"), err, "check the network");
}
END_TEST

START_TEST(unusable_endpoint_or_cache_names_its_variable)
{
    nb_test_write("home", "a file");
    ASSERT_REFUSED(reopen(MOCK_MODEL), err, "HF_HOME");
    setenv("HF_ENDPOINT", "no url", 1);
    ASSERT_REFUSED(reopen(MOCK_MODEL), err, "HF_ENDPOINT must be");
}
END_TEST

/* -- A pinned commit -- */

static void move_main(void)
{
    hub->old_commit = hub->commit;
    memcpy(hub->old_files, hub->files, sizeof hub->files);
    hub->commit = NEWER;
    hub->files[2].content = "newer weights";
}

static bool fetch_all_at(const char *commit)
{
    nb_model_source_free(source);
    source = nb_model_source_open_at(MOCK_MODEL, commit, &err);
    return source && read_config() && nb_model_source_fetch_tokenizer(source, &err) &&
           fetch_weights();
}

static void assert_first_commit_arrives(void)
{
    ASSERT_OK(fetch_all_at(MOCK_COMMIT), err);
    ck_assert_str_eq(nb_model_source_commit(source), MOCK_COMMIT);
    ck_assert_str_eq(nb_model_source_folder(source), SNAPSHOT);
    assert_file(SNAPSHOT "/model.safetensors", WEIGHTS);
}

START_TEST(pinned_commit_comes_from_the_cache_alone_after_main_has_moved)
{
    ASSERT_OK(fetch_all_at(NULL), err);
    move_main();
    ASSERT_OK(fetch_all_at(NULL), err);
    ck_assert_str_eq(nb_model_source_commit(source), NEWER);
    hub->request_count = 0;
    assert_first_commit_arrives();
    ck_assert_int_eq(hub->request_count, 0);
    assert_file(CACHE "/refs/main", NEWER);
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_first_commit_arrives();
}
END_TEST

START_TEST(what_the_cache_lacks_of_a_pinned_commit_is_downloaded)
{
    move_main();
    assert_first_commit_arrives();
    ck_assert(!nb_path_exists(CACHE "/refs/main"));
    ck_assert(unlink(WEIGHTS_BLOB) == 0);
    assert_first_commit_arrives();
}
END_TEST

START_TEST(pinned_commit_outlives_a_mirror_whose_404s_were_not_recorded)
{
    hub->sends_bare_404 = true;
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    mock_hub_go_down(hub);
    assert_first_commit_arrives();
}
END_TEST

START_TEST(pinned_commit_that_cannot_be_had_is_never_replaced_by_another)
{
    ASSERT_OK(fetch_all(MOCK_MODEL), err);
    ASSERT_REFUSED(fetch_all_at(NEWER), err, NEWER " of owner/model: the hub no longer has it");
    ASSERT_REFUSED(fetch_all_at("../" MOCK_COMMIT), err, "is not a commit");
    setenv("HF_HUB_OFFLINE", "1", 1);
    ASSERT_REFUSED(fetch_all_at(NEWER), err, "unset HF_HUB_OFFLINE");
}
END_TEST

START_TEST(folder_has_no_commit_and_ignores_one)
{
    nb_test_write(MOCK_MODEL "/config.json", config_text);
    ASSERT_OK(fetch_all_at(NEWER), err);
    ck_assert_ptr_null(nb_model_source_commit(source));
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, folder_wins_and_brings_the_end_tokens_of_both_configs);
    tcase_add_loop_test(tests, mistyped_folder_is_not_looked_for_on_the_hub, 0, NB_COUNT(mistyped));
    tcase_add_test(tests, folder_that_holds_no_model_is_explained);
    tcase_add_test(tests, training_gets_the_template_for_tools_and_an_export_every_template);
    tcase_add_test(tests, export_does_not_take_an_absent_hub_for_an_absent_file);
    tcase_add_loop_test(tests, what_the_cache_lacks_is_retried_after_a_refusal, 0, 2);
    tcase_add_loop_test(tests, absent_hub_is_a_passing_failure_whatever_the_cache_lacks, 0, 3);
    tcase_add_test(tests, mirror_may_redirect_to_another_origin_which_gets_no_token);
    tcase_add_test(tests, file_of_unknown_size_is_resumed_and_checked);
    tcase_add_loop_test(tests, without_links_a_new_blob_is_moved_and_an_old_one_copied, 0, 2);
    tcase_add_test(tests, download_has_the_layout_of_huggingface_hub);
    tcase_add_test(tests, second_run_asks_only_for_the_commit);
    tcase_add_test(tests, new_commit_downloads_only_what_changed);
    tcase_add_test(tests, deleted_blob_is_downloaded_again);
    tcase_add_test(tests, bare_404_of_a_mirror_means_absent_but_is_not_recorded);
    tcase_add_test(tests, index_brings_each_listed_file_and_names_a_missing_one);
    tcase_add_test(tests, no_download_starts_unless_the_disk_has_room_for_every_file);
    tcase_add_test(tests, bytes_that_are_on_disk_need_no_more_room);
    tcase_add_test(tests, model_without_safetensors_or_config_is_refused);
    tcase_add_test(tests, token_follows_redirects_on_the_hub_and_no_further);
    tcase_add_loop_test(tests, refusal_is_explained_and_leaves_nothing_in_the_cache, 0,
                        NB_COUNT(refusals));
    tcase_add_test(tests, busy_hub_gets_five_retries);
    tcase_add_test(tests, failing_hub_is_not_taken_for_an_absent_file);
    tcase_add_test(tests, etag_that_is_no_checksum_never_becomes_a_path);
    tcase_add_test(tests, link_that_keeps_breaking_sends_each_byte_once);
    tcase_add_test(tests, stalled_download_times_out_and_resumes);
    tcase_add_loop_test(tests, what_an_earlier_run_left_is_resumed_if_it_is_sound, 0,
                        NB_COUNT(leftovers));
    tcase_add_test(tests, damaged_download_never_enters_the_cache);
    tcase_add_test(tests, holder_of_the_lock_is_waited_for_and_its_download_is_used);
    tcase_add_test(tests, offline_only_the_cache_answers);
    tcase_add_test(tests, cache_answers_at_once_for_a_hub_that_is_down);
    tcase_add_test(tests, unusable_endpoint_or_cache_names_its_variable);
    tcase_add_test(tests, pinned_commit_comes_from_the_cache_alone_after_main_has_moved);
    tcase_add_test(tests, what_the_cache_lacks_of_a_pinned_commit_is_downloaded);
    tcase_add_test(tests, pinned_commit_outlives_a_mirror_whose_404s_were_not_recorded);
    tcase_add_test(tests, pinned_commit_that_cannot_be_had_is_never_replaced_by_another);
    tcase_add_test(tests, folder_has_no_commit_and_ignores_one);
}
