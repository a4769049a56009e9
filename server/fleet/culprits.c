#include "server/fleet/culprits.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/wording.h"
#include "job/skips.h"

static void blame(nb_culprits *culprits, int64_t example_id)
{
    if ((size_t)culprits->count < NB_COUNT(culprits->first_ids))
        culprits->first_ids[culprits->count] = example_id;
    culprits->count++;
}

nb_culprits nb_culprits_of(const nb_open_step *step, uint32_t micro_batch,
                           const Nibble__V1__FailureReport *report)
{
    const nb_micro_batch *batch = &step->batch->micro_batches[micro_batch];
    nb_culprits all = {.step = step}, blamed = all;
    int32_t group_size = step->dataset ? nb_dataset_group_size(step->dataset) : 1;
    /* A pair is named once, for a fault in either answer. */
    size_t next = 0, faulty_count = report ? report->n_faulty_examples : 0;
    for (int32_t i = 0; i < batch->example_count; i += group_size) {
        bool is_faulty = false;
        for (; next < faulty_count &&
               report->faulty_examples[next] / (uint32_t)group_size == (uint32_t)(i / group_size);
             next++)
            is_faulty = true;
        blame(&all, batch->example_ids[i]);
        if (is_faulty)
            blame(&blamed, batch->example_ids[i]);
    }
    return blamed.count > 0 ? blamed : all;
}

static int32_t named_count(const nb_culprits *culprits)
{
    return NB_MIN(culprits->count, (int32_t)NB_COUNT(culprits->first_ids));
}

/* A sample's id is its seed, which tells a person nothing. */
static nb_place place_in_call(const nb_culprits *culprits)
{
    nb_place place = {"a sample"};
    if (culprits->step->work != NB_WORK_SAMPLE)
        snprintf(place.text, sizeof place.text, "datum %" PRId64 "%s", culprits->first_ids[0],
                 culprits->count > 1 ? " or one beside it" : "");
    return place;
}

nb_place nb_culprits_place(const nb_culprits *culprits)
{
    if (!culprits->step->dataset)
        return place_in_call(culprits);
    const nb_open_step *step = culprits->step;
    const nb_dataset *dataset = step->dataset;
    nb_example last = nb_dataset_example(dataset, nb_dataset_count(dataset).example_count - 1);
    bool names_files =
        step->is_evaluation || strcmp(nb_dataset_example(dataset, 0).path, last.path) != 0;
    nb_buffer text = {0};
    if (step->number == 0)
        nb_buffer_printf(&text, "the evaluation before step 1");
    else
        nb_buffer_printf(&text, "%sstep %d", step->is_evaluation ? "the evaluation of " : "",
                         step->number);
    nb_buffer_printf(&text, ", data line%s", nb_plural(culprits->count));
    for (int32_t i = 0; i < named_count(culprits); i++) {
        nb_example example = nb_dataset_example(dataset, culprits->first_ids[i]);
        nb_buffer_printf(&text, "%s %" PRId64, i ? "," : "", example.line);
        if (names_files)
            nb_buffer_printf(&text, " of %s", example.path);
    }
    if (culprits->count > named_count(culprits))
        nb_buffer_printf(&text, " and %d more", culprits->count - named_count(culprits));
    nb_place place;
    snprintf(place.text, sizeof place.text, "%s", text.data);
    nb_buffer_free(&text);
    return place;
}

void nb_culprits_offer_skipping(const nb_culprits *culprits, nb_error *err)
{
    nb_buffer text = {0};
    nb_buffer_printf(&text, "%s, or to go on without %s, run again with --skip-lines", err->message,
                     culprits->count == 1 ? "that row" : "those rows");
    for (int32_t i = 0; i < named_count(culprits); i++) {
        char *address = nb_row_address(culprits->step->dataset, culprits->first_ids[i]);
        /* One that was cut short might name another row. */
        if (text.size + 1 + strlen(address) < sizeof err->message)
            nb_buffer_printf(&text, "%c%s", i ? ',' : ' ', address);
        free(address);
    }
    nb_fail(err, "%s", text.data);
    nb_buffer_free(&text);
}

char *nb_describe_longest_row(const nb_dataset *training, const nb_dataset *held_out,
                              int32_t length)
{
    const nb_dataset *const datasets[] = {training, held_out};
    char *first = NULL;
    int64_t count = 0;
    for (size_t d = 0; d < NB_COUNT(datasets) && datasets[d]; d++) {
        for (int64_t i = 0; i < nb_dataset_count(datasets[d]).example_count; i++)
            if (nb_dataset_example(datasets[d], i).length == length && count++ == 0)
                first = nb_row_address(datasets[d], i);
    }
    char *text =
        count == 1
            ? nb_format("the longest row, %s, has %d tokens: a lower --max-length cuts it, and "
                        "--skip-lines leaves it out",
                        first, length)
            : nb_format(
                  "the longest rows, such as %s, have %d tokens: a lower --max-length cuts them",
                  first ? first : "", length);
    free(first);
    return text;
}
