#include "engine/model/text_cache.h"

#include "base/memory.h"

/* -- Keys and values -- */

/* Sliding moves a whole window, so it waits until a quarter of one has gone by. */
static int32_t slide_length(int32_t window)
{
    return NB_ROUND_UP(NB_CEIL_DIV(window, 4), NB_KEY_PERIOD);
}

int32_t nb_first_cached_position(int32_t window, int32_t length)
{
    if (window == 0 || length < window)
        return 0;
    int32_t oldest_seen = length - window + 1;
    return oldest_seen - oldest_seen % slide_length(window);
}

int32_t nb_key_capacity(const nb_workload *workload, int32_t window)
{
    const nb_micro_batch_limits limits = workload->limits;
    if (window == 0 || window >= limits.example_length)
        return limits.example_length;
    return NB_MIN(limits.example_length, window + slide_length(window) + limits.token_count);
}

bool nb_has_delta_rule(const nb_model_config *config)
{
    for (int i = 0; i < config->kind_count; i++)
        if (config->kinds[i].mixer == NB_MIXER_GATED_DELTA)
            return true;
    return false;
}

bool nb_can_rewind(const nb_model_config *config, int32_t from_length, int32_t to_length)
{
    bool can = from_length == to_length || !nb_has_delta_rule(config);
    for (int i = 0; i < config->kind_count; i++) {
        int32_t window = config->kinds[i].attention.window;
        can &= nb_first_cached_position(window, from_length) ==
               nb_first_cached_position(window, to_length);
    }
    return can;
}

/* -- A pass's indices -- */

int64_t nb_most_joined_rows(const nb_workload *workload, int32_t state_period)
{
    int64_t ring_rows = NB_MAX(nb_ring_rows(nb_convolution_history), state_period);
    return workload->limits.token_count + workload->text_count * (ring_rows - 1);
}

int64_t nb_most_text_indices(const nb_workload *workload, int32_t state_period)
{
    int64_t tokens = workload->limits.token_count,
            limbs = workload->text_count * (int64_t)NB_LIMB_WORDS;
    int64_t of_history = limbs + 3 * nb_most_joined_rows(workload, state_period) + tokens;
    return workload->text_count + limbs + 2 * tokens * workload->config.kind_count + 2 * of_history;
}

/* Cuts tensors from the room, whose values are written to its copy on the host. */
typedef struct {
    nb_tensor room;
    int32_t *indices;
    int64_t count;
    const nb_text_piece *pieces;
    int32_t piece_count, row_count;
} layout;

static int32_t *take(layout *l, nb_tensor *tensor, int64_t rows, int64_t cols)
{
    *tensor = nb_matrix(nb_tensor_at(l->room, 0, l->count), NB_I32, rows, cols);
    l->count += rows * cols;
    NB_ASSERT(l->count <= l->room.cols);
    return l->indices + l->count - rows * cols;
}

static nb_key_ranges lay_out_keys(layout *l, const nb_workload *workload, int32_t window)
{
    nb_key_ranges ranges = {0};
    int32_t *first_rows = take(l, &ranges.first_rows, 1, l->row_count);
    int32_t *last_rows = take(l, &ranges.last_rows, 1, l->row_count);
    for (const nb_text_piece *piece = l->pieces; piece < l->pieces + l->piece_count; piece++) {
        int32_t start = piece->text * nb_key_capacity(workload, window);
        int32_t cached_count = piece->first - nb_first_cached_position(window, piece->first);
        for (int32_t i = 0; i < piece->count; i++) {
            *first_rows++ = start;
            *last_rows++ = start + cached_count + i;
        }
        ranges.most_keys = NB_MAX(ranges.most_keys, cached_count + piece->count);
    }
    return ranges;
}

static int32_t repeated_count(nb_history_shape shape, const nb_text_piece *piece)
{
    int32_t reached = NB_MAX(piece->first - shape.reach, 0);
    return piece->first - reached + reached % shape.period;
}

static nb_history lay_out_history(layout *l, nb_history_shape shape)
{
    const int32_t ring_rows = nb_ring_rows(shape);
    nb_history h = {0};
    nb_tensor placed_limbs;
    nb_limb *limbs = (nb_limb *)take(l, &placed_limbs, l->piece_count, NB_LIMB_WORDS);
    int32_t loaded_count = 0, stored_count = 0;
    for (int32_t i = 0; i < l->piece_count; i++) {
        const nb_text_piece *piece = &l->pieces[i];
        limbs[i] = (nb_limb){.row_count = repeated_count(shape, piece) + piece->count,
                             .parent = NB_NO_LIMB};
        loaded_count += repeated_count(shape, piece);
        stored_count += NB_MIN(piece->count, ring_rows);
    }
    h.forest = nb_link_limbs(limbs, l->piece_count);
    h.forest.limbs = placed_limbs;

    int32_t *positions = take(l, &h.positions, 1, loaded_count + l->row_count);
    int32_t *own_rows = take(l, &h.own_rows, 1, l->row_count);
    int32_t *loaded_rows = take(l, &h.loaded_rows, 1, loaded_count);
    int32_t *loaded_from = take(l, &h.loaded_from, 1, loaded_count);
    int32_t *stored_rows = take(l, &h.stored_rows, 1, stored_count);
    int32_t *stored_from = take(l, &h.stored_from, 1, stored_count);
    int32_t joined = 0, own = 0;
    for (const nb_text_piece *piece = l->pieces; piece < l->pieces + l->piece_count; piece++) {
        const int32_t start = piece->first - repeated_count(shape, piece);
        const int32_t end = piece->first + piece->count;
        for (int32_t position = start; position < end; position++, joined++) {
            int32_t ring_row = piece->text * ring_rows + position % ring_rows;
            positions[joined] = position - start;
            if (position < piece->first) {
                *loaded_rows++ = joined;
                *loaded_from++ = ring_row;
                continue;
            }
            if (position >= end - ring_rows) {
                *stored_rows++ = ring_row;
                *stored_from++ = own;
            }
            own_rows[own++] = joined;
        }
    }
    return h;
}

int32_t *nb_lay_out_texts(nb_texts *texts, int64_t *count, nb_tensor room,
                          const nb_workload *workload, int32_t state_period,
                          const nb_text_piece *pieces, int32_t piece_count)
{
    const nb_model_config *config = &workload->config;
    layout l = {room, nb_alloc((size_t)room.cols, sizeof(int32_t)), 0, pieces, piece_count, 0};
    *texts = (nb_texts){.pieces = pieces, .piece_count = piece_count};
    int32_t *numbers = take(&l, &texts->numbers, 1, piece_count);
    nb_limb *limbs = (nb_limb *)take(&l, &texts->limbs, piece_count, NB_LIMB_WORDS);
    for (int32_t i = 0; i < piece_count; i++) {
        numbers[i] = pieces[i].text;
        limbs[i] = (nb_limb){.row_count = pieces[i].count, .parent = NB_NO_LIMB};
        nb_link_limbs(&limbs[i], 1);
        l.row_count += pieces[i].count;
    }
    for (int i = 0; i < config->kind_count; i++)
        if (config->kinds[i].mixer != NB_MIXER_GATED_DELTA)
            texts->ranges[i] = lay_out_keys(&l, workload, config->kinds[i].attention.window);
    if (nb_has_delta_rule(config)) {
        texts->convolution = lay_out_history(&l, nb_convolution_history);
        texts->delta = lay_out_history(&l, nb_delta_history(state_period));
    }
    *count = l.count;
    return l.indices;
}
