/* Each test of a setting walks the whole table, so a new row is covered without a new test. */
#include <stdlib.h>

#include "base/choice.h"
#include "base/memory.h"
#include "job/setting_table.h"
#include "server/job/fingerprint.h"
#include "server/storage/job_card.h"
#include "server/storage/saved_job.h"
#include "support/suite.h"

#define RELEASED NB_SOURCE_DIR "/tests/cluster/released/mid-run"

static nb_job_settings usual, changed; /* the latter in the one setting of the test */
static char key[64];
static nb_error err;

static void set_up(void)
{
    static const char *held_out = "held-out.jsonl";
    nb_test_write("config.json",
                  "{\"model_type\": \"llama\", \"vocab_size\": 8, \"hidden_size\": 8, "
                  "\"intermediate_size\": 8, \"num_hidden_layers\": 1, "
                  "\"num_attention_heads\": 1}");
    nb_test_write("tokenizer.json", "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0}, "
                                    "\"merges\": []}, \"decoder\": {\"type\": \"ByteLevel\"}}");
    usual = nb_settings_defaults();
    usual.model = ".";
    usual.eval.data = (nb_list){&held_out, 1};
}

static void tear_down(void)
{
    usual.eval.data = (nb_list){0};
    nb_settings_free(&usual);
}

/* Gives `changed` another value than the default. False if a resume does not compare it. */
static bool change(const nb_setting *row)
{
    static const char *module = "v_proj", *token = "a";
    if (row->effect != NB_DECIDES_ADAPTER && row->effect != NB_DECIDES_LENGTH)
        return false;
    snprintf(key, sizeof key, "--%s", row->name);
    /* Without data, only a stated objective tells what the job is. */
    usual.rows.objective = row->is_of_dpo ? NB_OBJECTIVE_DPO : NB_OBJECTIVE_SFT;
    changed = usual;
    void *field = (char *)&changed + row->offset;
    if (nb_value_is_list(row->type)) {
        *(nb_list *)field = (nb_list){field == &changed.train_tokens ? &token : &module, 1};
        return true;
    }
    nb_short_text text = {"3"};
    if (row->type == NB_VALUE_SWITCH)
        text = (nb_short_text){"true"};
    else if (row->type == NB_VALUE_REAL)
        text = (nb_short_text){"0.25"};
    else if (field == &changed.rows.objective)
        text = (nb_short_text){"dpo"};
    else if (row->type == NB_VALUE_CHOICE)
        text = nb_choice_name(row->value,
                              !row->preset || nb_choice_find(row->value, row->preset) == 0);
    static nb_short_text kept; /* a text is borrowed */
    kept = text;
    ASSERT_OK(nb_value_parse(field, row->type, row->value, row->range, kept.text, &err), err);
    return true;
}

static nb_job *open_job(const nb_job_settings *settings)
{
    nb_job *job = nb_job_open(settings, NULL, NULL, 1, &err);
    ASSERT_OK(job, err);
    return job;
}

/* Its "job" has gone through text, as a checkpoint's has. */
static nb_found_checkpoint save(const nb_job_settings *settings)
{
    nb_job *job = open_job(settings);
    job->is_resumed = true; /* so that it has an id without data */
    json_t *fingerprint = nb_fingerprint_of_job(job);
    char *text =
        nb_json_line(nb_saved_job_format(job, fingerprint, &(nb_device_history){0}, job->drive));
    nb_found_checkpoint saved = {
        .step = 1, .path = nb_strdup("step-1"), .job = json_loads(text, 0, NULL), .version = 2};
    free(text);
    json_decref(fingerprint);
    nb_job_free(job);
    return saved;
}

static bool resumes(nb_found_checkpoint *saved, const nb_job_settings *settings)
{
    nb_job *job = open_job(settings);
    json_t *fingerprint = nb_fingerprint_of_job(job);
    nb_saved_job_resume(job, saved);
    bool ok = nb_saved_job_check(saved, fingerprint, settings->extend, &err);
    json_decref(fingerprint);
    nb_job_free(job);
    return ok;
}

START_TEST(every_setting_that_decides_the_adapter_is_refused_by_name_when_changed)
{
    for (const nb_setting *row = nb_setting_table; row < nb_setting_table + nb_setting_count;
         row++) {
        if (!change(row))
            continue;
        nb_found_checkpoint saved = save(&changed);
        ASSERT_OK(resumes(&saved, &changed), err);
        char *words = nb_format("%s was ", key);
        ASSERT_REFUSED(resumes(&saved, &usual), err, words);
        nb_job_settings extending = usual;
        extending.extend = true;
        ck_assert_msg(resumes(&saved, &extending) == (row->effect == NB_DECIDES_LENGTH),
                      "--extend and %s", key);
        free(words);
        nb_found_checkpoint_free(&saved);
    }
}
END_TEST

START_TEST(every_setting_that_a_checkpoint_lacks_is_read_as_its_default)
{
    for (const nb_setting *row = nb_setting_table; row < nb_setting_table + nb_setting_count;
         row++) {
        if (!change(row))
            continue;
        nb_found_checkpoint saved = save(&usual);
        ck_assert_int_eq(json_object_del(json_object_get(saved.job, "settings"), key), 0);
        char *words = nb_format("%s was ", key);
        ASSERT_REFUSED(resumes(&saved, &changed), err, words);
        ASSERT_OK(resumes(&saved, &usual), err);
        free(words);
        nb_found_checkpoint_free(&saved);
    }
}
END_TEST

static json_t *recorded_value(const nb_job_settings *settings)
{
    nb_job *job = open_job(settings);
    nb_output_folder *output = nb_output_folder_open("output", &err);
    ASSERT_OK(output, err);
    nb_card card = nb_job_card(job, output, job->adapter, 0);
    json_t *value = json_incref(nb_json_get(nb_json_get(card.record, "settings"), key));
    nb_job_card_free(&card);
    nb_output_folder_free(output);
    nb_job_free(job);
    return value;
}

START_TEST(every_setting_that_decides_the_adapter_is_recorded)
{
    for (const nb_setting *row = nb_setting_table; row < nb_setting_table + nb_setting_count;
         row++) {
        if (!change(row))
            continue;
        json_t *before = recorded_value(&usual), *after = recorded_value(&changed);
        ck_assert_msg(after && !json_equal(before, after), "the record misses %s", key);
        json_decref(before);
        json_decref(after);
    }
}
END_TEST

START_TEST(a_setting_of_a_later_nibble_is_refused)
{
    nb_found_checkpoint saved = save(&usual);
    json_object_set_new(json_object_get(saved.job, "settings"), "--later", json_true());
    ASSERT_REFUSED(resumes(&saved, &usual), err, "--later, which this nibble lacks");
    nb_found_checkpoint_free(&saved);
}
END_TEST

START_TEST(a_hash_that_a_checkpoint_lacks_is_not_taken_as_equal)
{
    nb_found_checkpoint saved = save(&usual);
    json_object_del(json_object_get(saved.job, "contents"), "config");
    ASSERT_REFUSED(resumes(&saved, &usual), err, "a change in the config.json of --model");
    nb_found_checkpoint_free(&saved);
}
END_TEST

START_TEST(a_checkpoint_of_the_first_release_keeps_its_hashes_and_its_id)
{
    nb_found_checkpoint saved;
    ASSERT_OK(nb_checkpoints_find(&saved, RELEASED, &err), err);
    nb_job *job = open_job(&usual);

    nb_saved_job_resume(job, &saved);

    /* As earlier versions put it into the nibble.json of what was fetched from this job. */
    ck_assert_str_eq(nb_job_id(job), "d4b0d290a099f41427cce6c349bf7ad7");
    const json_t *contents = json_object_get(saved.job, "contents");
    ck_assert_uint_eq(json_object_size(contents), 6);
    ck_assert_pstr_eq(nb_json_text(contents, "data"), "ba4d9e214c0d53a1dc6e75b0a67ddfea");
    ck_assert_pstr_eq(nb_json_text(contents, "weights"), "898770a2f917ea32b147ef1f9d2b7459");
    nb_job_free(job);
    nb_found_checkpoint_free(&saved);
}
END_TEST

START_TEST(a_setting_at_its_default_is_no_part_of_the_id_unless_the_first_release_had_it)
{
    nb_job *job = open_job(&usual);
    json_t *fingerprint = nb_fingerprint_of_job(job);
    json_t *settings = json_object_get(fingerprint, "settings");
    nb_hash_text id = nb_fingerprint_id(fingerprint, &job->config);

    json_object_set_new(settings, "--dpo-beta", json_real(0.2));
    ck_assert_str_ne(nb_fingerprint_id(fingerprint, &job->config).text, id.text);
    ck_assert_int_eq(json_object_del(settings, "--dpo-beta"), 0);
    ck_assert_int_eq(json_object_del(settings, "--objective"), 0);
    ck_assert_str_eq(nb_fingerprint_id(fingerprint, &job->config).text, id.text);
    ck_assert_int_eq(json_object_del(settings, "--seed"), 0);
    ck_assert_str_ne(nb_fingerprint_id(fingerprint, &job->config).text, id.text);
    json_decref(fingerprint);
    nb_job_free(job);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, every_setting_that_decides_the_adapter_is_refused_by_name_when_changed);
    tcase_add_test(tests, every_setting_that_a_checkpoint_lacks_is_read_as_its_default);
    tcase_add_test(tests, every_setting_that_decides_the_adapter_is_recorded);
    tcase_add_test(tests,
                   a_setting_at_its_default_is_no_part_of_the_id_unless_the_first_release_had_it);
    tcase_add_test(tests, a_setting_of_a_later_nibble_is_refused);
    tcase_add_test(tests, a_hash_that_a_checkpoint_lacks_is_not_taken_as_equal);
    tcase_add_test(tests, a_checkpoint_of_the_first_release_keeps_its_hashes_and_its_id);
}
