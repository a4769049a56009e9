#include "kernels/cpu/waves.h"

static int64_t most_window_rows(nb_expert_sizes sizes, int64_t token_count)
{
    return NB_MIN(token_count, NB_WINDOW_TOKENS) * sizes.chosen_count;
}

int64_t nb_wave_index_count(nb_expert_sizes sizes, int64_t token_count)
{
    return sizes.count + 2 * most_window_rows(sizes, token_count);
}

nb_wave nb_waves_begin(int32_t *room, nb_tensor choices, nb_expert_sizes sizes)
{
    nb_wave wave = {.choices = choices, .expert_count = sizes.count};
    wave.window.ends = room;
    wave.window.sources = room + sizes.count;
    wave.window.places = wave.window.sources + most_window_rows(sizes, choices.rows);
    return wave;
}

/* A counting sort. `ends` holds each expert's count, and then the place of its next row. */
static void sort_window(const nb_window *window, nb_tensor choices, int64_t expert_count)
{
    const int64_t k = choices.cols;
    int32_t *ends = window->ends;
    memset(ends, 0, (size_t)expert_count * sizeof *ends);
    for (int64_t t = 0; t < window->token_count; t++) {
        const int32_t *chosen = nb_tensor_at(choices, window->first_token + t, 0);
        for (int64_t j = 0; j < k; j++)
            ends[chosen[j]]++;
    }
    for (int32_t e = 0, start = 0; e < expert_count; e++) {
        int32_t count = ends[e];
        ends[e] = start;
        start += count;
    }
    for (int64_t t = 0; t < window->token_count; t++) {
        const int32_t *chosen = nb_tensor_at(choices, window->first_token + t, 0);
        for (int64_t j = 0; j < k; j++) {
            int64_t earlier_count = 0;
            for (int64_t other = 0; other < k; other++)
                earlier_count += chosen[other] < chosen[j];
            int32_t row = ends[chosen[j]]++;
            window->sources[row] = (int32_t)(t * k + j);
            window->places[t * k + earlier_count] = row;
        }
    }
}

/* nb_multiply wants its largest products last. */
static void add_group(nb_wave *wave, int64_t expert, int64_t rows)
{
    nb_group group = {expert, wave->rows, rows, (wave->rows + wave->group_count) / 2};
    int i = wave->group_count++;
    for (; i > 0 && wave->groups[i - 1].rows > rows; i--)
        wave->groups[i] = wave->groups[i - 1];
    wave->groups[i] = group;
    wave->rows += rows;
}

bool nb_wave_advance(nb_wave *wave)
{
    nb_window *window = &wave->window;
    wave->start += wave->rows;
    wave->rows = wave->group_count = 0;
    if (wave->start == window->token_count * wave->choices.cols) {
        wave->start = 0;
        window->first_token += window->token_count;
        window->token_count = NB_MIN(wave->choices.rows - window->first_token, NB_WINDOW_TOKENS);
        sort_window(window, wave->choices, wave->expert_count);
    }
    for (int64_t e = 0; e < wave->expert_count && wave->group_count < NB_WAVE_GROUPS; e++) {
        int64_t rows = window->ends[e] - wave->start - wave->rows, room = NB_WAVE_ROWS - wave->rows;
        /* An expert that is split is decoded twice, which is only worth it to fill a thin wave. */
        if (rows > room && room < NB_WAVE_ROWS / 2)
            break;
        if (rows > 0)
            add_group(wave, e, NB_MIN(rows, room));
    }
    return wave->rows > 0;
}
