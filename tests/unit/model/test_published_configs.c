/* The configs and tensor lists of published models. They are other people's files, so they live
 * outside the project. */
#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "fixtures.h"
#include "model/hub/source.h"
#include "model/shards/pack/plan.h"
#include "support/suite.h"

#define CONFIGS_DIR NB_SOURCE_DIR "/../shared/text/configs"
#define MODELS_DIR NB_SOURCE_DIR "/../shared/models"

static nb_error err;

static bool read_config(nb_model_config *config, const char *folder)
{
    nb_model_source *source = nb_model_source_open(folder, &err);
    ASSERT_OK(source, err);
    bool ok = nb_model_source_config(source, config, NULL, &err);
    nb_model_source_free(source);
    return ok;
}

/* -- Configs -- */

static int64_t count_values_but_the_head(const nb_model_config *config)
{
    int64_t total = 0;
    for (int32_t index = 0; index < nb_shard_count(config); index++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        int count = nb_shard_slots(slots, config, index);
        for (int i = 0; i < count; i++)
            if (slots[i].role != NB_ROLE_HEAD)
                total += (int64_t)slots[i].rows * slots[i].cols;
    }
    return total;
}

START_TEST(each_model_has_the_size_that_transformers_gives_it_and_others_are_refused)
{
    json_t *counts = read_expected("parameter_counts.json");
    glob_t found;
    glob(CONFIGS_DIR "/*/config.json", 0, NULL, &found);
    glob(MODELS_DIR "/*/config.json", GLOB_APPEND, NULL, &found);
    ck_assert_uint_gt(found.gl_pathc, json_object_size(counts));
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char *folder = found.gl_pathv[i];
        *strrchr(folder, '/') = '\0';
        const json_t *count = json_object_get(counts, strrchr(folder, '/') + 1);
        nb_model_config config;
        ck_assert_msg(read_config(&config, folder) == (count != NULL), "%s: %s", folder,
                      err.message);
        if (count)
            ck_assert_msg(count_values_but_the_head(&config) == json_integer_value(count), "%s",
                          folder);
        else
            ck_assert(strstr(err.message, "model_type nemotron"));
    }
    globfree(&found);
    json_decref(counts);
}
END_TEST

/* -- Tensor lists -- */

/* Puts a file of MODELS_DIR, which may be gzipped, in the working folder as "list". */
static void unpack(const char *name)
{
    char *path = nb_format(MODELS_DIR "/%s", name), *arguments[] = {"gzip", "-dcf", path, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "list", O_WRONLY | O_CREAT, 0666);
    pid_t child;
    int status;
    ck_assert_int_eq(posix_spawnp(&child, "gzip", &actions, NULL, arguments, environ), 0);
    ck_assert_msg(waitpid(child, &status, 0) == child && status == 0, "%s", path);
    posix_spawn_file_actions_destroy(&actions);
    free(path);
}

/* Appends a tensor whose bytes nobody writes. */
static void declare(json_t *header, size_t *end, const char *name, const char *dtype,
                    nb_shape shape)
{
    json_t *dims = json_array();
    for (int d = 0; d < shape.dim_count; d++)
        json_array_append_new(dims, json_integer(shape.dims[d]));
    size_t start = *end;
    *end += nb_size_to_write(&(nb_tensor_to_write){name, dtype, shape, NULL});
    json_object_set_new(header, name,
                        json_pack("{ss so s[II]}", "dtype", dtype, "shape", dims, "data_offsets",
                                  (json_int_t)start, (json_int_t)*end));
}

/* Of a sparse file. Consumes the header. */
static nb_model_plan *plan_for(const nb_model_config *config, json_t *header, size_t data_bytes)
{
    char *text = nb_json_line(header);
    uint64_t text_bytes = strlen(text);
    FILE *file = fopen(NB_WEIGHTS_FILE, "wb");
    ck_assert(file && fwrite(&text_bytes, sizeof text_bytes, 1, file) == 1 &&
              fputs(text, file) >= 0);
    ck_assert(fclose(file) == 0);
    ck_assert(truncate(NB_WEIGHTS_FILE, (off_t)(sizeof text_bytes + text_bytes + data_bytes)) == 0);
    free(text);
    nb_model_plan *plan = nb_model_plan_open(".", config, NB_QUANT_NF4, &err);
    ASSERT_OK(plan, err);
    /* What `plan` foretells is what gets packed. */
    for (int32_t i = 0; i < plan->shard_count; i++)
        ck_assert_double_eq_tol((double)plan->shards[i].size_bytes,
                                (double)nb_expected_shard_bytes(config, NB_QUANT_NF4, i), 512);
    return plan;
}

/* "8192x1x4", or "scalar". */
static nb_shape parse_shape(char *text)
{
    nb_shape shape = {0};
    for (char *size, *rest = text; strcmp(text, "scalar") != 0 && (size = strsep(&rest, "x"));)
        shape.dims[shape.dim_count++] = strtoll(size, NULL, 10);
    return shape;
}

static const struct {
    const char *list;
    const char *config; /* what the list implies, if the model's own is not at hand */
    bool is_text_alone;
} lists[] = {
    {.list = "qwen3.5-9b/tensors.tsv"},
    {.list = "gemma-4-12b-it/tensors.tsv"},
    {.list = "gemma-4-26b-a4b-it/tensors.tsv"},
    {.list = "qwen3.6-35b-a3b/tensors.tsv"},
    {.list = "gpt-oss-20b/tensors.tsv", .is_text_alone = true},
    {.list = "qwen3-30b-a3b/tensors.tsv.gz", .is_text_alone = true},
    {"qwen3.6-35b-a3b-fp8/tensors.tsv.gz",
     "{'model_type': 'qwen3_5_moe', 'text_config': {}, 'quantization_config': {'quant_method': "
     "'fp8',"
     " 'modules_to_not_convert': ['lm_head', 'in_proj_a', 'in_proj_b']}}",
     false},
    {"gemma-4-e4b-it/tensors-text-only.tsv",
     "{'model_type': 'gemma4', 'text_config': {'hidden_size': 2560, 'intermediate_size': 10240,"
     " 'num_hidden_layers': 42, 'num_key_value_heads': 2, 'num_kv_shared_layers': 18}}",
     false},
    {"ministral-3-14b-instruct-2512/tensors.tsv",
     "{'model_type': 'mistral3', 'text_config': {'model_type': 'ministral3', 'hidden_size': 5120,"
     " 'intermediate_size': 16384, 'num_hidden_layers': 40}, 'quantization_config':"
     " {'quant_method': 'fp8', 'activation_scheme': 'static', 'weight_block_size': null}}",
     false},
};

START_TEST(file_with_a_published_list_of_tensors_passes_the_loader)
{
    char *path = nb_format(MODELS_DIR "/%s", lists[_i].list), name[256], dtype[16], shape[64];
    unpack(lists[_i].list);
    FILE *list = fopen("list", "r");
    ck_assert_msg(list, "%s", path);
    json_t *header = json_object();
    size_t data_bytes = 0;
    while (fscanf(list, "%255s %15s %63s", name, dtype, shape) == 3)
        declare(header, &data_bytes, name, dtype, parse_shape(shape));
    ck_assert(fclose(list) == 0);

    nb_model_config config;
    *strrchr(path, '/') = '\0';
    if (lists[_i].config)
        config = whole_config(lists[_i].config);
    else
        ASSERT_OK(read_config(&config, path), err);
    nb_model_plan *plan = plan_for(&config, header, data_bytes);
    ck_assert_int_eq(plan->other_count == 0, lists[_i].is_text_alone);
    nb_model_plan_free(plan);
    free(path);
}
END_TEST

static const struct {
    const char *index, *prefix;
} indexed[] = {{"medgemma-27b-it/" NB_WEIGHTS_INDEX_FILE, "language_model.model."},
               {"phi-3-mini-merged/" NB_WEIGHTS_INDEX_FILE, "model."},
               {"smollm3-3b/" NB_WEIGHTS_INDEX_FILE, "model."},
               {"qwen3.5-25b-a3b-reap/" NB_WEIGHTS_INDEX_FILE ".gz", "model.language_model."}};

static nb_shape shape_of_other(const char *name, const nb_model_config *config)
{
    if (!strstr(name, ".experts."))
        return nb_vector_shape(1);
    int64_t width = nb_find_experts(config)->sizes.width;
    return strstr(name, ".down_proj.") ? nb_matrix_shape(config->hidden_size, width)
                                       : nb_matrix_shape(width, config->hidden_size);
}

/* An index has no shapes, so the config gives those of the text model. */
START_TEST(file_with_the_names_of_a_published_index_passes_the_loader)
{
    char *folder = nb_format(MODELS_DIR "/%s", indexed[_i].index);
    *strrchr(folder, '/') = '\0';
    unpack(indexed[_i].index);
    nb_model_config config;
    ASSERT_OK(read_config(&config, folder), err);
    json_t *index = nb_json_read("list", 0, &err), *header = json_object(), *file;
    ASSERT_OK(index, err);
    json_t *names = json_object_get(index, "weight_map");
    size_t data_bytes = 0;
    for (int32_t stage = 0; stage < nb_shard_count(&config); stage++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        for (int i = nb_shard_slots(slots, &config, stage); i-- > 0;) {
            nb_tensor_name name = nb_prefixed_name(indexed[_i].prefix, slots[i].name);
            if (json_object_del(names, name.text) == 0)
                declare(header, &data_bytes, name.text, "BF16", slots[i].shape);
        }
    }
    const char *other;
    json_object_foreach (names, other, file)
        declare(header, &data_bytes, other, "BF16", shape_of_other(other, &config));
    nb_model_plan_free(plan_for(&config, header, data_bytes));
    json_decref(index);
    free(folder);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    if (!nb_is_directory(CONFIGS_DIR) || !nb_is_directory(MODELS_DIR))
        nb_skip_suite(CONFIGS_DIR " or " MODELS_DIR " is absent");
    tcase_add_test(tests,
                   each_model_has_the_size_that_transformers_gives_it_and_others_are_refused);
    tcase_add_loop_test(tests, file_with_a_published_list_of_tensors_passes_the_loader, 0,
                        NB_COUNT(lists));
    tcase_add_loop_test(tests, file_with_the_names_of_a_published_index_passes_the_loader, 0,
                        NB_COUNT(indexed));
}
