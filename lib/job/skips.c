#include "job/skips.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

/* Looks one way, past any other examples that the same row gave. */
static bool shares_line(const nb_dataset *dataset, int64_t index, int direction)
{
    nb_example example = nb_dataset_example(dataset, index);
    int64_t count = nb_dataset_count(dataset).example_count;
    for (index += direction; index >= 0 && index < count; index += direction) {
        nb_example other = nb_dataset_example(dataset, index);
        if (other.row != example.row)
            return other.line == example.line && other.path == example.path;
    }
    return false;
}

static bool needs_row(const nb_dataset *dataset, int64_t index)
{
    return shares_line(dataset, index, -1) || shares_line(dataset, index, 1);
}

char *nb_row_address(const nb_dataset *dataset, int64_t example_index)
{
    nb_example example = nb_dataset_example(dataset, example_index);
    return needs_row(dataset, example_index)
               ? nb_format("%s:%" PRId64 "#%" PRId64, example.path, example.line, example.row + 1)
               : nb_format("%s:%" PRId64, example.path, example.line);
}

typedef struct {
    const char *file;
    int64_t line;
    int64_t row; /* from 1; or 0 */
} address;

/* Cuts the text at its colon. */
static bool parse(address *parsed, char *text, nb_error *err)
{
    char *colon = strrchr(text, ':'), *end = text;
    *parsed = (address){.file = text, .line = colon ? strtoll(colon + 1, &end, 10) : 0};
    bool has_row = parsed->line > 0 && *end == '#';
    if (has_row)
        parsed->row = strtoll(end + 1, &end, 10);
    if (!colon || colon == text || *end || parsed->line < 1 || (has_row && parsed->row < 1))
        return nb_fail(err, "--skip-lines takes FILE:LINE, as in rows.jsonl:38, and not \"%s\"",
                       text);
    *colon = '\0';
    return true;
}

/* A row is recorded by its place among the examples, which stays when files are moved. */
static int64_t example_of(const json_t *skip)
{
    return json_integer_value(json_object_get(skip, "example"));
}

static int source_of(const json_t *skip)
{
    return json_is_true(json_object_get(skip, "held_out")) ? NB_SKIP_HELD_OUT : NB_SKIP_TRAINING;
}

static void add(json_t *skips, nb_example example, int64_t index, int source, int32_t from_step)
{
    for (size_t i = 0; i < json_array_size(skips); i++)
        if (example_of(json_array_get(skips, i)) == index &&
            source_of(json_array_get(skips, i)) == source)
            return;
    char *file = nb_printable_copy(example.path);
    json_array_append_new(skips,
                          json_pack("{ss sI si sI sb}", "file", file, "line",
                                    (json_int_t)example.line, "from_step", from_step, "example",
                                    (json_int_t)index, "held_out", source == NB_SKIP_HELD_OUT));
    free(file);
}

static bool is_at(nb_example example, address wanted)
{
    return example.line == wanted.line && (wanted.row == 0 || example.row + 1 == wanted.row) &&
           (strcmp(example.path, wanted.file) == 0 || nb_is_same_file(example.path, wanted.file));
}

static bool add_address(json_t *skips, address wanted, int32_t from_step,
                        const nb_skip_source *sources, nb_error *err)
{
    bool found = false;
    for (int source = 0; source < NB_SKIP_SOURCE_COUNT; source++) {
        const nb_dataset *dataset = sources[source].dataset;
        int64_t count = dataset ? nb_dataset_count(dataset).example_count : 0;
        for (int64_t i = 0; i < count; i += nb_dataset_group_size(dataset)) {
            nb_example example = nb_dataset_example(dataset, i);
            if (!is_at(example, wanted))
                continue;
            if (wanted.row == 0 && needs_row(dataset, i))
                return nb_fail(err,
                               "--skip-lines: several rows share line %" PRId64 " of %s; add the "
                               "row's number, as in %s:%" PRId64 "#%" PRId64,
                               wanted.line, wanted.file, wanted.file, wanted.line, example.row + 1);
            add(skips, example, i, source, from_step);
            found = true;
        }
    }
    return found || nb_fail(err,
                            "--skip-lines: no example of this job starts at line %" PRId64
                            " of %s; give the path that --data or --eval-data has",
                            wanted.line, wanted.file);
}

static bool leave_out(const json_t *skip, const nb_skip_source *sources, nb_error *err)
{
    const nb_skip_source *source = &sources[source_of(skip)];
    int64_t index = example_of(skip);
    if (!source->dataset || index < 0 || index >= nb_dataset_count(source->dataset).example_count)
        return nb_fail(err, "the checkpoint leaves out a row that the data does not have");
    nb_batcher_leave_out(source->batcher, index);
    char *place = nb_row_address(source->dataset, index);
    nb_log("leaving out %s, from step %lld on", place,
           json_integer_value(json_object_get(skip, "from_step")));
    free(place);
    return true;
}

bool nb_skips_apply(json_t *skips, nb_list addresses, int32_t from_step,
                    const nb_skip_source sources[NB_SKIP_SOURCE_COUNT], nb_error *err)
{
    bool ok = true;
    for (size_t i = 0; ok && i < addresses.count; i++) {
        char *text = nb_strdup(addresses.items[i]);
        address wanted;
        ok = parse(&wanted, text, err) && add_address(skips, wanted, from_step, sources, err);
        free(text);
    }
    for (size_t i = 0; ok && i < json_array_size(skips); i++)
        ok = leave_out(json_array_get(skips, i), sources, err);
    return ok && (nb_batcher_has_examples(sources[NB_SKIP_TRAINING].batcher) ||
                  nb_fail(err, "--skip-lines leaves no example to train on; name fewer lines"));
}
