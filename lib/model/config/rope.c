#include "model/config/rope.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/config/fields.h"

/* Within these bounds every frequency and angle is finite in fp32. */
#define MIN_SETTING 1e-6
#define MAX_SETTING 1e15

static bool parse_setting(double *value, const json_t *object, const char *key, nb_error *err)
{
    return nb_field_number(value, object, key, MIN_SETTING, MAX_SETTING, err);
}

static bool require_setting(double *value, const json_t *object, const char *key, nb_error *err)
{
    return nb_field_require(object, key, err) && parse_setting(value, object, key, err);
}

static bool check_whole_heads_turn(const json_t *object, nb_error *err)
{
    double share = 1;
    if (!nb_field_number(&share, object, "partial_rotary_factor", 0, 1, err))
        return false;
    return share == 1 ||
           nb_fail(err, "partial_rotary_factor %g is not supported; use a model where it is 1",
                   share);
}

static bool check_supported(json_t *settings, nb_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach (settings, key, value) {
        if (json_is_object(value))
            return nb_fail(err,
                           "separate settings for %.64s layers are not supported; use a model "
                           "with one RoPE for all layers",
                           key);
        bool is_mscale = strcmp(key, "mscale") == 0 || strcmp(key, "mscale_all_dim") == 0;
        if (is_mscale && !json_is_null(value))
            return nb_fail(err, "%s is not supported; use a model without it", key);
    }
    return check_whole_heads_turn(settings, err);
}

static bool parse_kind(nb_rope_config *rope, const json_t *settings, nb_error *err)
{
    static const char *const names[] = {[NB_ROPE_DEFAULT] = "default",
                                        [NB_ROPE_LINEAR] = "linear",
                                        [NB_ROPE_LLAMA3] = "llama3",
                                        [NB_ROPE_YARN] = "yarn"};
    const char *name = "default";
    if (!nb_field_text(&name, settings, "type", err) ||
        !nb_field_text(&name, settings, "rope_type", err))
        return false;
    for (rope->kind = 0; rope->kind < NB_COUNT(names); rope->kind++)
        if (strcmp(name, names[rope->kind]) == 0)
            return true;
    return nb_fail(
        err, "rope_type %.64s is not supported; use a model with default, linear, llama3 or yarn",
        name);
}

static bool parse_llama3(nb_rope_config *rope, const json_t *settings, nb_error *err)
{
    if (!require_setting(&rope->low_freq_factor, settings, "low_freq_factor", err) ||
        !require_setting(&rope->high_freq_factor, settings, "high_freq_factor", err))
        return false;
    return rope->high_freq_factor > rope->low_freq_factor ||
           nb_fail(err, "high_freq_factor must be greater than low_freq_factor");
}

static bool parse_yarn(nb_rope_config *rope, const json_t *settings, nb_error *err)
{
    rope->beta_fast = 32;
    rope->beta_slow = 1;
    /* transformers tests the member's truth, so null switches truncation off too. */
    rope->truncate =
        !json_object_get(settings, "truncate") || nb_field_is_set(settings, "truncate");
    rope->amplitude = rope->factor > 1 ? 0.1 * log(rope->factor) + 1 : 1;
    return parse_setting(&rope->beta_fast, settings, "beta_fast", err) &&
           parse_setting(&rope->beta_slow, settings, "beta_slow", err) &&
           parse_setting(&rope->amplitude, settings, "attention_factor", err);
}

static bool parse_theta(nb_rope_config *rope, const json_t *object, nb_error *err)
{
    return nb_field_number(&rope->theta, object, "rope_theta", 2, MAX_SETTING, err);
}

static bool parse_settings(nb_rope_config *rope, json_t *settings, nb_error *err)
{
    if (!json_is_object(settings))
        return nb_fail(err, "this must be an object or null");
    if (!check_supported(settings, err) || !parse_kind(rope, settings, err) ||
        !parse_theta(rope, settings, err))
        return false;
    if (rope->kind == NB_ROPE_DEFAULT)
        return true;
    return require_setting(&rope->factor, settings, "factor", err) &&
           parse_setting(&rope->original_positions, settings, "original_max_position_embeddings",
                         err) &&
           (rope->kind != NB_ROPE_LLAMA3 || parse_llama3(rope, settings, err)) &&
           (rope->kind != NB_ROPE_YARN || parse_yarn(rope, settings, err));
}

bool nb_rope_parse(nb_rope_config *rope, const json_t *root, double theta, int32_t max_positions,
                   nb_error *err)
{
    *rope = (nb_rope_config){
        .theta = theta, .factor = 1, .original_positions = max_positions, .amplitude = 1};
    if (nb_field_is_set(root, "rope_interleaved"))
        return nb_fail(err, "rope_interleaved is not supported; use a model without it");
    if (!check_whole_heads_turn(root, err) || !parse_theta(rope, root, err))
        return false;

    /* The spellings of transformers 4 and 5. */
    const char *key = nb_field_is_set(root, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    json_t *settings = nb_json_get(root, key);
    if (settings && !parse_settings(rope, settings, err))
        return nb_fail_at(err, "%s", key);
    /* Unlike rope_theta, this one wins at the top level. */
    return parse_setting(&rope->original_positions, root, "original_max_position_embeddings", err);
}

/* The functions below round where torch does, operation by operation: one ulp in a frequency is
 * 1e-4 radians at position 2000. torch computes scalar / tensor as reciprocal * scalar. */

static float llama3_frequency(const nb_rope_config *rope, float frequency)
{
    float wavelength = 1 / frequency * (float)(2 * M_PI);
    if (wavelength > (float)(rope->original_positions / rope->low_freq_factor))
        return frequency / (float)rope->factor;
    if (wavelength < (float)(rope->original_positions / rope->high_freq_factor))
        return frequency;
    float turns = 1 / wavelength * (float)rope->original_positions;
    float kept = (turns - (float)rope->low_freq_factor) /
                 (float)(rope->high_freq_factor - rope->low_freq_factor);
    return (1 - kept) * frequency / (float)rope->factor + kept * frequency;
}

/* The pair, as a real number, that turns so many times over the original positions. */
static double yarn_pair(const nb_rope_config *rope, int32_t head_size, double turns)
{
    return head_size * log(rope->original_positions / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

static float yarn_frequency(const nb_rope_config *rope, int32_t head_size, int32_t pair,
                            float period)
{
    double low = yarn_pair(rope, head_size, rope->beta_fast);
    double high = yarn_pair(rope, head_size, rope->beta_slow);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, head_size - 1);
    if (low == high)
        high += 0.001;
    float kept = 1 - fminf(fmaxf(((float)pair - (float)low) / (float)(high - low), 0), 1);
    return 1 / ((float)rope->factor * period) * (1 - kept) + 1 / period * kept;
}

/* In radians per position. */
static float pair_frequency(const nb_rope_config *rope, int32_t head_size, int32_t pair)
{
    float exponent = (float)(2 * pair) / (float)head_size;
    /* Here and below, rounding from double keeps the result the same under every libm. */
    float period = (float)pow((double)(float)rope->theta, (double)exponent);
    switch (rope->kind) {
    case NB_ROPE_NONE:
        return 0;
    case NB_ROPE_LINEAR:
        return 1 / period / (float)rope->factor;
    case NB_ROPE_LLAMA3:
        return llama3_frequency(rope, 1 / period);
    case NB_ROPE_YARN:
        return yarn_frequency(rope, head_size, pair, period);
    default:
        return 1 / period;
    }
}

int64_t nb_rope_row_count(const nb_rope_config *rope, int32_t longest_example)
{
    return (int64_t)nb_rope_first_row(rope, longest_example) + longest_example;
}

int32_t nb_rope_first_row(const nb_rope_config *rope, int32_t example_length)
{
    (void)rope, (void)example_length;
    return 0;
}

float nb_query_scale(const nb_rope_config *rope, int32_t position)
{
    float growth = (float)log(1 + floor(position / rope->original_positions));
    return 1 + (float)rope->query_growth * growth;
}

void nb_rope_table(float *table, const nb_rope_config *rope, int32_t longest_example)
{
    int32_t head_size = rope->size, position_count = longest_example;
    int32_t pair_count = head_size / 2;
    float amplitude = (float)rope->amplitude;
    float *frequencies = nb_alloc((size_t)pair_count, sizeof *frequencies);
    for (int32_t pair = 0; pair < pair_count; pair++)
        frequencies[pair] = pair_frequency(rope, head_size, pair);

    for (int64_t position = 0; position < position_count; position++) {
        float *row = table + position * head_size;
        for (int32_t pair = 0; pair < pair_count; pair++) {
            float angle = (float)position * frequencies[pair];
            row[pair] = (float)cos((double)angle) * amplitude;
            row[pair_count + pair] = (float)sin((double)angle) * amplitude;
        }
    }
    free(frequencies);
}
