#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "fixtures.h"
#include "model/shards/shard_format.h"
#include "support/suite.h"

enum { FIRST_LAYER = 1, HEAD_SHARD = 3, Q_RECORD = 2, RECORD_COUNT = 9 };

static nb_model_config config;
static nb_packed_model *model;
static nb_model_weights weights;

/* A copy of the first layer's shard, for tests to damage. */
static nb_shard copy;
static uint8_t *bytes;
static nb_shard_header *header;
static nb_weight_record *records;

static void set_up(void)
{
    nb_error err;
    config = tiny_config("{'hidden_size': 18, 'intermediate_size': 50, 'head_dim': 6}");
    model = nb_packed_model_random(&config, NB_QUANT_NF4, 1, &err);
    ASSERT_OK(model, err);
    copy = model->shards[FIRST_LAYER];
    bytes = memcpy(nb_alloc(copy.size_bytes, 1), copy.data, copy.size_bytes);
    copy.data = bytes;
    header = (nb_shard_header *)bytes;
    records = (nb_weight_record *)(header + 1);
}

static void tear_down(void)
{
    free(bytes);
    nb_packed_model_free(model);
}

static bool view(const nb_shard *shard, int32_t index, nb_error *err)
{
    return nb_shard_view(&weights, &config, index, shard, shard->data, err);
}

/* Checks that an array is aligned and inside the copy, and zeroes it. */
static void erase(const void *array, int64_t size_bytes)
{
    size_t offset = (size_t)((const uint8_t *)array - bytes);
    ck_assert_uint_eq(offset % 256, 0);
    ck_assert_uint_le(offset + (size_t)size_bytes, copy.size_bytes);
    memset(bytes + offset, 0, (size_t)size_bytes);
}

START_TEST(arrays_are_aligned_in_the_placed_copy_and_padding_is_zero)
{
    nb_error err;
    ASSERT_OK(
        nb_shard_view(&weights, &config, FIRST_LAYER, &model->shards[FIRST_LAYER], bytes, &err),
        err);
    erase(header, sizeof *header + RECORD_COUNT * sizeof *records);
    erase(weights.layers[0].norms[NB_MIXER_NORM].values, sizeof(uint16_t[18]));
    erase(weights.layers[0].norms[NB_FEED_NORM].values, sizeof(uint16_t[18]));
    for (nb_module_id m = 0; m <= NB_DOWN_PROJ; m++) {
        const nb_weight *w = &weights.layers[0].modules[m];
        erase(w->values, w->rows * w->cols / 2);
        erase(w->scale_codes, NB_CEIL_DIV(w->rows * w->cols, 64));
        erase(w->scale_levels, sizeof(float[256]));
        erase(w->group_scales, sizeof(float));
        erase((const uint8_t *)w->group_scales + 256, sizeof w->scale_offset);
    }
    size_t stray_count = 0;
    for (size_t i = 0; i < copy.size_bytes; i++)
        stray_count += bytes[i] != 0;
    ck_assert_uint_eq(stray_count, 0);
}
END_TEST

START_TEST(sizes_add_up_and_hashes_cover_all_bytes)
{
    size_t total_bytes = 0;
    for (const nb_shard *s = model->shards; s < model->shards + model->shard_count; s++) {
        ck_assert_uint_eq(s->size_bytes % 256, 0);
        ck_assert(nb_hash_equal(s->hash, nb_hash_of(s->data, s->size_bytes)));
        total_bytes += s->size_bytes;
    }
    ck_assert_uint_eq(total_bytes, model->size_bytes);
}
END_TEST

START_TEST(other_version_is_refused_naming_both)
{
    nb_error err;
    header->version = 9;
    ASSERT_REFUSED(view(&copy, FIRST_LAYER, &err), err, "version 9, but this nibble reads 2");
}
END_TEST

START_TEST(shard_of_another_place_or_model_is_refused)
{
    nb_error err;
    ASSERT_REFUSED(view(&copy, FIRST_LAYER + 1, &err), err, "shard 1 came where shard 2 belongs");
    config = tiny_config("{'hidden_size': 18, 'intermediate_size': 51, 'head_dim': 6}");
    ASSERT_REFUSED(view(&copy, FIRST_LAYER, &err), err, "gate_proj.weight as [50, 18]");
    config = tiny_config("{'model_type': 'qwen3', 'num_key_value_heads': 1}");
    ASSERT_REFUSED(view(&copy, FIRST_LAYER, &err), err, "9 weights, but the config needs 11");
}
END_TEST

START_TEST(only_a_tied_model_may_lack_its_head)
{
    nb_error err;
    nb_model_config tied = config;
    tied.tied_embeddings = true;
    nb_packed_model *headless = nb_packed_model_random(&tied, NB_QUANT_NF4, 1, &err);
    ASSERT_OK(headless, err);
    ASSERT_REFUSED(view(&headless->shards[HEAD_SHARD], HEAD_SHARD, &err), err, "needs 2");
    nb_packed_model_free(headless);
}
END_TEST

START_TEST(record_that_kernels_could_not_use_is_refused)
{
    nb_error err;
    nb_weight_offsets offsets[RECORD_COUNT];
    nb_shard_lay_out(offsets, records, RECORD_COUNT);
    *(float *)(bytes + offsets[Q_RECORD].scale_offset) = NAN;
    ASSERT_REFUSED(view(&copy, FIRST_LAYER, &err), err, "q_proj.weight a scale that is not finite");
    records[Q_RECORD].format = NB_WEIGHT_FP8; /* with blocks of no size */
    ASSERT_REFUSED(view(&copy, FIRST_LAYER, &err), err, "q_proj.weight scales that its format");
    records[0].format = NB_WEIGHT_NF4;
    ASSERT_REFUSED(view(&copy, FIRST_LAYER, &err), err, "layernorm.weight in the unusable format");
}
END_TEST

/* Each size gets an allocation of its own, so that ASan sees a read past the end. */
START_TEST(shard_of_any_other_size_is_refused)
{
    nb_error err;
    for (size_t size = 0; size <= copy.size_bytes + 256; size += size < 256 ? 1 : 128) {
        uint8_t *resized = memcpy(nb_alloc(size, 1), bytes, NB_MIN(size, copy.size_bytes));
        bool accepted = view(&(nb_shard){.data = resized, .size_bytes = size}, FIRST_LAYER, &err);
        ck_assert_int_eq(accepted, size == copy.size_bytes);
        free(resized);
    }
}
END_TEST

START_TEST(no_flipped_bit_leads_a_view_outside_the_shard)
{
    size_t table_bytes = sizeof *header + RECORD_COUNT * sizeof *records;
    for (size_t bit = 0; bit < 8 * table_bytes; bit++) {
        nb_error err;
        bytes[bit / 8] ^= (uint8_t)(1 << bit % 8);
        bool accepted = view(&copy, FIRST_LAYER, &err);
        ck_assert(!accepted || bit >= 8 * sizeof *header);
        for (nb_module_id m = 0; accepted && m <= NB_DOWN_PROJ; m++) {
            const nb_weight *w = &weights.layers[0].modules[m];
            ck_assert_int_eq(w->format, NB_WEIGHT_NF4);
            ck_assert_int_eq(w->rows, nb_find_module(nb_kind_of(&config, 0), m)->outputs);
            ck_assert_int_eq(w->cols, nb_find_module(nb_kind_of(&config, 0), m)->inputs);
            ck_assert((const uint8_t *)(w->group_scales + 1) <= bytes + copy.size_bytes);
        }
        bytes[bit / 8] ^= (uint8_t)(1 << bit % 8);
    }
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, arrays_are_aligned_in_the_placed_copy_and_padding_is_zero);
    tcase_add_test(tests, sizes_add_up_and_hashes_cover_all_bytes);
    tcase_add_test(tests, other_version_is_refused_naming_both);
    tcase_add_test(tests, shard_of_another_place_or_model_is_refused);
    tcase_add_test(tests, only_a_tied_model_may_lack_its_head);
    tcase_add_test(tests, record_that_kernels_could_not_use_is_refused);
    tcase_add_test(tests, shard_of_any_other_size_is_refused);
    tcase_add_test(tests, no_flipped_bit_leads_a_view_outside_the_shard);
}
