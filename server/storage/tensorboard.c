#include "server/storage/tensorboard.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/memory.h"
#include "internal/tensorboard.pb-c.h"
#include "rpc/messages/message.h"

/* A record is its length, a checksum of that, an Event, and a checksum of that. */
enum {
    HEAD_BYTES = sizeof(uint64_t) + sizeof(uint32_t),
    FRAME_BYTES = HEAD_BYTES + sizeof(uint32_t)
};

/* CRC-32C, rotated and offset as TFRecord has it. Records are too short to need a table. */
static uint32_t checksum_of(const void *data, size_t size_bytes)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size_bytes; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78U : 0);
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xA282EAD8U;
}

static void append_checksum_of_last(nb_buffer *file, size_t size_bytes)
{
    uint32_t checksum = checksum_of(file->data + file->size - size_bytes, size_bytes);
    nb_buffer_append(file, &checksum, sizeof checksum);
}

static void append_event(nb_buffer *file, const Tensorboard__Event *event)
{
    uint64_t length = tensorboard__event__get_packed_size(event);
    nb_buffer_append(file, &length, sizeof length);
    append_checksum_of_last(file, sizeof length);
    tensorboard__event__pack(event, nb_buffer_extend(file, length));
    append_checksum_of_last(file, length);
}

/* Where transformers or TRL has a tag for a figure it is used, so that runs share charts. */
static void append_figures(nb_buffer *file, const nb_step_metrics *metrics, double unix_seconds)
{
    bool is_step = metrics->step > 0;
    const struct {
        char *tag;
        double value;
        bool exists;
    } figures[] = {
        {"train/loss", metrics->loss, !metrics->is_empty},
        {"train/grad_norm", metrics->gradient_norm, !metrics->is_empty},
        {"train/learning_rate", metrics->learning_rate, is_step},
        {"train/tokens_per_second", nb_metrics_tokens_per_second(metrics), is_step},
        {"train/workers", metrics->worker_count, is_step},
        {"eval/loss", metrics->eval_loss, metrics->was_evaluated},
        {"train/rewards/accuracies", metrics->rewards.accuracy, metrics->has_rewards},
        {"train/rewards/margins", metrics->rewards.margin, metrics->has_rewards},
        {"eval/rewards/accuracies", metrics->eval_rewards.accuracy, metrics->has_eval_rewards},
        {"eval/rewards/margins", metrics->eval_rewards.margin, metrics->has_eval_rewards},
    };
    Tensorboard__Entry scalars[NB_COUNT(figures)], *pointers[NB_COUNT(figures)];
    Tensorboard__Summary summary = TENSORBOARD__SUMMARY__INIT;
    for (size_t i = 0; i < NB_COUNT(figures); i++) {
        if (!figures[i].exists)
            continue;
        tensorboard__entry__init(pointers[summary.n_entries++] = &scalars[i]);
        scalars[i].tag = figures[i].tag;
        scalars[i].value_case = TENSORBOARD__ENTRY__VALUE_SIMPLE_VALUE;
        scalars[i].simple_value = (float)figures[i].value;
    }
    summary.entries = pointers;
    Tensorboard__Event event = TENSORBOARD__EVENT__INIT;
    event.wall_time = unix_seconds;
    event.step = metrics->step;
    event.summary = &summary;
    append_event(file, &event);
}

void nb_tensorboard_append(nb_buffer *file, const nb_step_metrics *metrics, double unix_seconds)
{
    const nb_step_metrics start = {.step = 0,
                                   .is_empty = true,
                                   .was_evaluated = true,
                                   .eval_loss = metrics->initial_eval_loss};
    if (metrics->initial_eval_loss > 0)
        append_figures(file, &start, unix_seconds);
    append_figures(file, metrics, unix_seconds);
}

/* The caller frees its text. */
static Tensorboard__Value value_of(const json_t *json)
{
    Tensorboard__Value value = TENSORBOARD__VALUE__INIT;
    if (json_is_number(json)) {
        value.kind_case = TENSORBOARD__VALUE__KIND_NUMBER;
        value.number = json_number_value(json);
    } else if (json_is_boolean(json)) {
        value.kind_case = TENSORBOARD__VALUE__KIND_FLAG;
        value.flag = json_is_true(json);
    } else {
        value.kind_case = TENSORBOARD__VALUE__KIND_TEXT;
        value.text = json_is_string(json) ? nb_strdup(json_string_value(json))
                                          : json_dumps(json, JSON_ENCODE_ANY);
    }
    return value;
}

/* Only the start of a session. With a description of the experiment as well, TensorBoard would
 * take one run's columns for all, instead of gathering them from every run. */
static void append_hyperparameters(nb_buffer *file, const json_t *object, double unix_seconds)
{
    size_t count = json_object_size(object);
    Tensorboard__Value *values = nb_alloc(count, sizeof *values);
    Tensorboard__Hyperparameter *pairs = nb_alloc(count, sizeof *pairs);
    Tensorboard__SessionStart start = TENSORBOARD__SESSION_START__INIT;
    start.hyperparameters = nb_alloc(count, sizeof(Tensorboard__Hyperparameter *));
    start.unix_seconds = unix_seconds;
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)object, name, value) {
        size_t i = start.n_hyperparameters++;
        values[i] = value_of(value);
        tensorboard__hyperparameter__init(&pairs[i]);
        pairs[i].name = (char *)name;
        pairs[i].value = &values[i];
        start.hyperparameters[i] = &pairs[i];
    }

    Tensorboard__HyperparameterData data = TENSORBOARD__HYPERPARAMETER_DATA__INIT;
    data.session_start = &start;
    Tensorboard__PluginData plugin = TENSORBOARD__PLUGIN_DATA__INIT;
    plugin.plugin_name = "hparams";
    plugin.content = &data;
    Tensorboard__Metadata metadata = TENSORBOARD__METADATA__INIT;
    metadata.plugin_data = &plugin;
    Tensorboard__Entry entry = TENSORBOARD__ENTRY__INIT, *entries[] = {&entry};
    entry.tag = "_hparams_/session_start_info";
    entry.metadata = &metadata;
    Tensorboard__Summary summary = TENSORBOARD__SUMMARY__INIT;
    summary.entries = entries;
    summary.n_entries = NB_COUNT(entries);
    Tensorboard__Event event = TENSORBOARD__EVENT__INIT;
    event.wall_time = unix_seconds;
    event.summary = &summary;
    append_event(file, &event);

    for (size_t i = 0; i < count; i++)
        if (values[i].kind_case == TENSORBOARD__VALUE__KIND_TEXT)
            free(values[i].text);
    free(start.hyperparameters);
    free(pairs);
    free(values);
}

/* Moves *offset past the record. NULL unless a whole one starts there. */
static Tensorboard__Event *read_event(const nb_buffer *file, size_t *offset)
{
    uint64_t length;
    uint32_t checksum;
    if (file->size < *offset + FRAME_BYTES)
        return NULL;
    memcpy(&length, file->data + *offset, sizeof length);
    if (length > file->size - *offset - FRAME_BYTES)
        return NULL;
    const uint8_t *bytes = (const uint8_t *)file->data + *offset + HEAD_BYTES;
    memcpy(&checksum, bytes + length, sizeof checksum);
    if (checksum != checksum_of(bytes, length))
        return NULL;
    *offset += FRAME_BYTES + length;
    return nb_message_parse(&tensorboard__event__descriptor, bytes, length);
}

static bool has_figures(const Tensorboard__Event *event)
{
    return event->summary && event->summary->n_entries > 0 && !event->summary->entries[0]->metadata;
}

void nb_tensorboard_make(nb_buffer *file, const json_t *hyperparameters, const nb_buffer *lines,
                         const nb_buffer *old, double unix_seconds)
{
    size_t old_offset = 0, offset = 0;
    Tensorboard__Event *earlier = read_event(old, &old_offset);
    Tensorboard__Event first = TENSORBOARD__EVENT__INIT;
    first.wall_time = earlier ? earlier->wall_time : unix_seconds;
    first.file_version = "brain.Event:2";
    append_event(file, &first);

    nb_message_free(earlier);
    earlier = read_event(old, &old_offset);
    /* A file that began without them stays so, or all its records would move under its readers. */
    if (lines->size == 0 || !earlier || !has_figures(earlier))
        append_hyperparameters(file, hyperparameters, first.wall_time);

    for (nb_step_metrics metrics; nb_metrics_next_line(&metrics, lines, &offset);) {
        while (earlier && (!has_figures(earlier) || earlier->step < metrics.step)) {
            nb_message_free(earlier);
            earlier = read_event(old, &old_offset);
        }
        /* A step that `old` lacks takes the next one's time, so that time never runs backwards. */
        nb_tensorboard_append(file, &metrics, earlier ? earlier->wall_time : unix_seconds);
    }
    nb_message_free(earlier);
}
