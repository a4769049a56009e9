#include "model/shards/digest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "model/formats/floats.h"
#include "model/shards/pack/prequantized.h"
#include "model/shards/pack/stored_reader.h"
#include "tensor/tensor.h"

/* Records hold digests, so none of these may change. */
enum { PIECE_VALUES = 1 << 15, SAMPLED_PIECES = 8, SKETCH_SUMS = 64, SUM_DIGITS = 8 };

typedef enum { EMBEDDING, VECTORS, LINEAR, GROUP_COUNT } weight_group;

/* The relative distance that a copy may have: at least twice what bf16 and NF4 cause. */
static const struct {
    const char *key;
    double tolerance;
} groups[GROUP_COUNT] = {[EMBEDDING] = {"embedding_sketch", 0.008},
                         [VECTORS] = {"vector_sketch", 0.008},
                         [LINEAR] = {"linear_sketch", 0.22}};

/* A sketch is a few sums of values with random signs. Two lie about as far apart as the values. */
typedef struct {
    nb_hasher *hasher;
    double sketches[GROUP_COUNT][SKETCH_SUMS];
    uint64_t sampled_count;
    nb_weight_format format; /* the quantized one, if any */
    float raw[PIECE_VALUES], values[PIECE_VALUES];
} digester;

static weight_group group_of(const nb_slot *slot)
{
    if (slot->role == NB_ROLE_EMBEDDING || slot->role == NB_ROLE_LAYER_INPUT_TABLE)
        return EMBEDDING;
    return nb_slot_may_be_quantized(slot) || nb_slot_routes(slot) ? LINEAR : VECTORS;
}

static void add_to_sketch(digester *d, weight_group group, int64_t count)
{
    for (int64_t first = 0; first < count; first += SKETCH_SUMS) {
        uint64_t signs = nb_mix(0, d->sampled_count++);
        for (int64_t i = 0; i < NB_MIN(SKETCH_SUMS, count - first); i++)
            d->sketches[group][i] += (double)d->values[first + i] * (1 - 2 * (int)(signs >> i & 1));
    }
}

/* A weight in a checkpoint. Of a quantized one, `bytes` gets the scales and the codes as needed. */
typedef struct {
    nb_stored_reader stored;
    nb_weight_offsets at;
    uint8_t *bytes;
} weight_reader;

static bool read_values(digester *d, weight_reader *r, int64_t first, int64_t count, nb_error *err)
{
    const nb_weight_plan *plan = r->stored.plan;
    if (!r->bytes)
        return nb_stored_reader_read_floats(d->raw, d->values, &r->stored, first, count, err);
    size_t bits = (size_t)nb_weight_bits(plan->source_format), offset = (size_t)first * bits / 8;
    if (!nb_stored_reader_read(r->bytes + r->at.values + offset, &r->stored, offset,
                               NB_CEIL_DIV((size_t)count * bits, 8), err))
        return false;
    nb_weight weight = nb_weight_record_view(&plan->record, &r->at, r->bytes, r->bytes);
    nb_weight_decode(d->values, &weight, first, count);
    return true;
}

static bool add_weight(digester *d, const nb_weight_plan *plan, nb_error *err)
{
    weight_reader reader = {.stored = {.plan = plan, .tensor = plan->tensor}};
    bool ok = true;
    if (nb_is_quantized(plan->source_format)) {
        d->format = plan->source_format;
        size_t size_bytes = nb_shard_lay_out(&reader.at, &plan->record, 1);
        reader.bytes = nb_try_alloc(size_bytes, 1, plan->slot.name, err);
        ok = reader.bytes && nb_copy_prequantized_scales(reader.bytes, &reader.at, plan, err);
    }
    int64_t value_count = nb_planned_value_count(plan);
    int64_t piece_count = NB_CEIL_DIV(value_count, PIECE_VALUES);
    int64_t stride = NB_CEIL_DIV(piece_count, SAMPLED_PIECES);
    bool is_sampled =
        plan->slot.role == NB_ROLE_LINEAR || plan->slot.role == NB_ROLE_LAYER_INPUT_TABLE;
    for (int64_t piece = 0; ok && piece < piece_count; piece += is_sampled ? stride : 1) {
        int64_t first = piece * PIECE_VALUES, count = NB_MIN(PIECE_VALUES, value_count - first);
        ok = read_values(d, &reader, first, count, err);
        nb_hasher_add(d->hasher, d->values, (size_t)count * sizeof *d->values);
        if (piece % stride == 0)
            add_to_sketch(d, group_of(&plan->slot), count);
    }
    nb_stored_reader_close(&reader.stored);
    free(reader.bytes);
    return ok;
}

/* The bits of each sum as a float, in hex. */
static json_t *sketch_text(const double sums[SKETCH_SUMS])
{
    char text[SKETCH_SUMS * SUM_DIGITS + 1];
    for (size_t i = 0; i < SKETCH_SUMS; i++)
        snprintf(text + i * SUM_DIGITS, SUM_DIGITS + 1, "%08" PRIx32,
                 nb_float_bits((float)sums[i]));
    return json_string(text);
}

json_t *nb_model_digest(const nb_model_plan *plan, nb_error *err)
{
    digester *d = nb_alloc(1, sizeof *d);
    d->hasher = nb_hasher_new();
    bool ok = true;
    for (int32_t s = 0; s < plan->shard_count; s++)
        for (int i = 0; ok && i < plan->shards[s].weight_count; i++)
            ok = add_weight(d, &plan->shards[s].weights[i], err);
    json_t *digest =
        ok ? json_pack("{ss ss}", "format", d->format ? nb_weight_format_name(d->format) : "float",
                       "xxh128", nb_hash_hex(nb_hasher_result(d->hasher)).text)
           : NULL;
    for (weight_group group = 0; ok && group < GROUP_COUNT; group++)
        json_object_set_new(digest, groups[group].key, sketch_text(d->sketches[group]));
    nb_hasher_free(d->hasher);
    free(d);
    return digest;
}

static double sum_at(const char *sketch, size_t index)
{
    char digits[SUM_DIGITS + 1] = {0};
    memcpy(digits, sketch + index * SUM_DIGITS, SUM_DIGITS);
    return nb_float_from_bits((uint32_t)strtoul(digits, NULL, 16));
}

static bool sketches_agree(const char *a, const char *b, double tolerance)
{
    if (!a || !b || strlen(a) != (size_t)SKETCH_SUMS * SUM_DIGITS || strlen(b) != strlen(a))
        return false;
    double square_distance = 0, square_length = 0;
    for (size_t i = 0; i < SKETCH_SUMS; i++) {
        double left = sum_at(a, i), right = sum_at(b, i);
        square_distance += (left - right) * (left - right);
        square_length += left * left;
    }
    return square_distance <= tolerance * tolerance * square_length;
}

bool nb_digests_agree(const json_t *a, const json_t *b)
{
    if (json_equal(json_object_get(a, "format"), json_object_get(b, "format")))
        return json_equal(json_object_get(a, "xxh128"), json_object_get(b, "xxh128"));
    bool agree = true;
    for (weight_group group = 0; group < GROUP_COUNT; group++)
        agree &= sketches_agree(nb_json_text(a, groups[group].key),
                                nb_json_text(b, groups[group].key), groups[group].tolerance);
    return agree;
}
