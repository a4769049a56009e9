#include "model/config/rope.h"

#include <math.h>
#include <string.h>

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

static bool check_has_no_types(json_t *settings, nb_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach (settings, key, value)
        if (json_is_object(value))
            return nb_fail(err,
                           "separate settings for %.64s layers are not supported; use a model "
                           "with one RoPE for all layers",
                           key);
    return true;
}

static bool parse_kind(nb_rope_config *rope, const json_t *settings, nb_error *err)
{
    static const char *const names[] = {
        [NB_ROPE_DEFAULT] = "default", [NB_ROPE_LINEAR] = "linear",
        [NB_ROPE_LLAMA3] = "llama3",   [NB_ROPE_YARN] = "yarn",
        [NB_ROPE_LONG] = "longrope",   [NB_ROPE_PROPORTIONAL] = "proportional"};
    const char *name = "default";
    if (!nb_field_text(&name, settings, "type", err) ||
        !nb_field_text(&name, settings, "rope_type", err))
        return false;
    for (rope->kind = 0; rope->kind < NB_COUNT(names); rope->kind++)
        if (strcmp(name, names[rope->kind]) == 0)
            return true;
    return nb_fail(err,
                   "rope_type %.64s is not supported; use a model with default, linear, llama3, "
                   "yarn, longrope or proportional",
                   name);
}

static bool parse_size(nb_rope_config *rope, const json_t *root, const json_t *settings,
                       nb_rope_use use, nb_error *err)
{
    double share = 1;
    if (!nb_field_number(&share, root, "partial_rotary_factor", 0, 1, err) ||
        !nb_field_number(&share, settings, "partial_rotary_factor", 0, 1, err))
        return false;
    int32_t size = (int32_t)(use.head_size * share);
    if (rope->kind == NB_ROPE_PROPORTIONAL) {
        rope->size = use.head_size;
        rope->turning_pair_count = size / 2;
        return true;
    }
    if (share < 1 && use.reach == NB_WHOLE_HEADS)
        return nb_fail(
            err,
            "partial_rotary_factor %g is not supported in this family; use a model where it is 1",
            share);
    rope->size = size;
    return (size > 0 && size % 2 == 0) || nb_fail(err,
                                                  "partial_rotary_factor %g turns %d values of a "
                                                  "head, but they must be one pair or more",
                                                  share, size);
}

static bool parse_llama3(nb_rope_config *rope, const json_t *settings, nb_error *err)
{
    if (!require_setting(&rope->low_freq_factor, settings, "low_freq_factor", err) ||
        !require_setting(&rope->high_freq_factor, settings, "high_freq_factor", err))
        return false;
    return rope->high_freq_factor > rope->low_freq_factor ||
           nb_fail(err, "high_freq_factor must be greater than low_freq_factor");
}

static double yarn_amplitude(double factor, double mscale)
{
    return factor > 1 ? 0.1 * mscale * log(factor) + 1 : 1;
}

static bool parse_yarn(nb_rope_config *rope, const json_t *settings, nb_error *err)
{
    double mscale = 0, mscale_all_dim = 0;
    if (!nb_field_number(&mscale, settings, "mscale", 0, 100, err) ||
        !nb_field_number(&mscale_all_dim, settings, "mscale_all_dim", 0, 100, err))
        return false;
    rope->amplitude = yarn_amplitude(rope->factor, 1);
    if (mscale > 0 && mscale_all_dim > 0)
        rope->amplitude =
            yarn_amplitude(rope->factor, mscale) / yarn_amplitude(rope->factor, mscale_all_dim);
    rope->beta_fast = 32;
    rope->beta_slow = 1;
    /* transformers tests the member's truth, so null switches truncation off too. */
    rope->truncate =
        !json_object_get(settings, "truncate") || nb_field_is_set(settings, "truncate");
    return parse_setting(&rope->beta_fast, settings, "beta_fast", err) &&
           parse_setting(&rope->beta_slow, settings, "beta_slow", err) &&
           parse_setting(&rope->amplitude, settings, "attention_factor", err);
}

static bool parse_pair_factors(float *factors, int32_t pair_count, const json_t *settings,
                               const char *key, nb_error *err)
{
    const json_t *list = nb_json_get(settings, key);
    bool ok = json_array_size(list) == (size_t)pair_count;
    for (int32_t pair = 0; ok && pair < pair_count; pair++) {
        double factor = json_number_value(json_array_get(list, (size_t)pair));
        ok = factor >= MIN_SETTING && factor <= MAX_SETTING;
        factors[pair] = ok ? (float)factor : 0;
    }
    return ok || nb_fail(err, "%s must list %d numbers from %g to %g, one for each pair that turns",
                         key, pair_count, MIN_SETTING, MAX_SETTING);
}

static bool parse_longrope(nb_rope_config *rope, const json_t *settings, int32_t max_positions,
                           nb_error *err)
{
    rope->factor = max_positions / rope->original_positions;
    if (!parse_setting(&rope->factor, settings, "factor", err))
        return false;
    if (rope->original_positions < 2 || rope->original_positions > NB_MAX_POSITIONS)
        return nb_fail(err, "original_max_position_embeddings must be from 2 to %d",
                       NB_MAX_POSITIONS);
    if (rope->factor > 1)
        rope->amplitude = sqrt(1 + log(rope->factor) / log(rope->original_positions));
    return parse_setting(&rope->amplitude, settings, "attention_factor", err) &&
           parse_pair_factors(rope->short_factors, rope->size / 2, settings, "short_factor", err) &&
           parse_pair_factors(rope->long_factors, rope->size / 2, settings, "long_factor", err);
}

static bool parse_scaling(nb_rope_config *rope, const json_t *settings, int32_t max_positions,
                          nb_error *err)
{
    switch (rope->kind) {
    case NB_ROPE_LINEAR:
        return require_setting(&rope->factor, settings, "factor", err);
    case NB_ROPE_LLAMA3:
        return require_setting(&rope->factor, settings, "factor", err) &&
               parse_llama3(rope, settings, err);
    case NB_ROPE_YARN:
        return require_setting(&rope->factor, settings, "factor", err) &&
               parse_yarn(rope, settings, err);
    case NB_ROPE_LONG:
        return parse_longrope(rope, settings, max_positions, err);
    case NB_ROPE_PROPORTIONAL:
        return parse_setting(&rope->factor, settings, "factor", err);
    default:
        return true;
    }
}

/* What `settings` lack comes from `root`. The original positions are the other way round: those of
 * `overrides` win. It and `settings` may be NULL. */
static bool parse(nb_rope_config *rope, const json_t *root, json_t *settings,
                  const json_t *overrides, nb_rope_use use, nb_error *err)
{
    static const char positions_key[] = "original_max_position_embeddings";
    *rope = (nb_rope_config){
        .theta = 10000, .factor = 1, .original_positions = use.max_positions, .amplitude = 1};
    if (nb_field_is_set(root, "rope_interleaved"))
        return nb_fail(err, "rope_interleaved is not supported; use a model without it");
    if (settings && !json_is_object(settings))
        return nb_fail(err, "this must be an object or null");
    return check_has_no_types(settings, err) && parse_kind(rope, settings, err) &&
           parse_size(rope, root, settings, use, err) &&
           nb_field_number(&rope->theta, root, "rope_theta", 2, MAX_SETTING, err) &&
           nb_field_number(&rope->theta, settings, "rope_theta", 2, MAX_SETTING, err) &&
           parse_setting(&rope->original_positions, settings, positions_key, err) &&
           parse_setting(&rope->original_positions, overrides, positions_key, err) &&
           parse_scaling(rope, settings, use.max_positions, err);
}

static const char *settings_key(const json_t *root)
{
    return nb_field_is_set(root, "rope_scaling") ? "rope_scaling" : "rope_parameters";
}

json_t *nb_rope_settings(const json_t *root)
{
    return nb_json_get(root, settings_key(root));
}

bool nb_rope_parse(nb_rope_config *rope, const json_t *root, nb_rope_use use, nb_error *err)
{
    json_t *settings = nb_rope_settings(root);
    if (parse(rope, root, settings, root, use, err))
        return true;
    return settings ? nb_fail_at(err, "%s", settings_key(root)) : false;
}

bool nb_rope_parse_of_type(nb_rope_config *rope, const json_t *root, json_t *settings,
                           nb_rope_use use, nb_error *err)
{
    if (!nb_field_require(settings, "rope_theta", err) ||
        !parse(rope, root, settings, NULL, use, err))
        return false;
    rope->truncate = true; /* transformers does not look for it in a type's settings */
    return true;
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
static double yarn_pair(const nb_rope_config *rope, double turns)
{
    return rope->size * log(rope->original_positions / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

static float yarn_frequency(const nb_rope_config *rope, int32_t pair, float period)
{
    double low = yarn_pair(rope, rope->beta_fast);
    double high = yarn_pair(rope, rope->beta_slow);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, rope->size - 1);
    if (low == high)
        high += 0.001;
    float kept = 1 - fminf(fmaxf(((float)pair - (float)low) / (float)(high - low), 0), 1);
    return 1 / ((float)rope->factor * period) * (1 - kept) + 1 / period * kept;
}

/* In radians per position. */
static float pair_frequency(const nb_rope_config *rope, int32_t pair, bool is_long)
{
    float exponent = (float)(2 * pair) / (float)rope->size;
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
        return yarn_frequency(rope, pair, period);
    case NB_ROPE_LONG:
        return 1 / ((is_long ? rope->long_factors : rope->short_factors)[pair] * period);
    case NB_ROPE_PROPORTIONAL:
        return pair < rope->turning_pair_count ? 1 / period / (float)rope->factor : 0;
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
    bool is_long = rope->kind == NB_ROPE_LONG && example_length > rope->original_positions;
    return is_long ? (int32_t)rope->original_positions : 0;
}

float nb_query_scale(const nb_rope_config *rope, int32_t position)
{
    if (rope->query_growth == 0)
        return 1;
    float growth = (float)log(1 + floor(position / rope->original_positions));
    return 1 + (float)rope->query_growth * growth;
}

static void fill_rows(float *rows, const nb_rope_config *rope, int32_t position_count, bool is_long)
{
    int32_t pair_count = rope->size / 2;
    float amplitude = (float)rope->amplitude, frequencies[NB_MAX_HEAD_SIZE / 2];
    for (int32_t pair = 0; pair < pair_count; pair++)
        frequencies[pair] = pair_frequency(rope, pair, is_long);

    for (int64_t position = 0; position < position_count; position++) {
        float *row = rows + position * rope->size;
        for (int32_t pair = 0; pair < pair_count; pair++) {
            float angle = (float)position * frequencies[pair];
            row[pair] = (float)cos((double)angle) * amplitude;
            row[pair_count + pair] = (float)sin((double)angle) * amplitude;
        }
    }
}

void nb_rope_table(float *table, const nb_rope_config *rope, int32_t longest_example)
{
    int32_t first_row = nb_rope_first_row(rope, longest_example);
    fill_rows(table, rope, first_row, false);
    fill_rows(table + (int64_t)first_row * rope->size, rope, longest_example, first_row > 0);
}
