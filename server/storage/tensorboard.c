#include "server/storage/tensorboard.h"

#include <string.h>

#include "base/macros.h"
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
static void append_step(nb_buffer *file, Tensorboard__Event event, const nb_step_metrics *metrics)
{
    const struct {
        char *tag;
        double value;
        bool exists;
    } figures[] = {
        {"train/loss", metrics->loss, !metrics->is_empty},
        {"train/grad_norm", metrics->gradient_norm, !metrics->is_empty},
        {"train/learning_rate", metrics->learning_rate, true},
        {"train/tokens_per_second", nb_metrics_tokens_per_second(metrics), true},
        {"train/workers", metrics->worker_count, true},
        {"eval/loss", metrics->eval_loss, metrics->was_evaluated},
        {"train/rewards/accuracies", metrics->rewards.accuracy, metrics->has_rewards},
        {"train/rewards/margins", metrics->rewards.margin, metrics->has_rewards},
        {"eval/rewards/accuracies", metrics->eval_rewards.accuracy, metrics->has_eval_rewards},
        {"eval/rewards/margins", metrics->eval_rewards.margin, metrics->has_eval_rewards},
    };
    Tensorboard__Scalar scalars[NB_COUNT(figures)], *pointers[NB_COUNT(figures)];
    Tensorboard__Summary summary = TENSORBOARD__SUMMARY__INIT;
    for (size_t i = 0; i < NB_COUNT(figures); i++) {
        if (!figures[i].exists)
            continue;
        tensorboard__scalar__init(pointers[summary.n_scalars++] = &scalars[i]);
        scalars[i].tag = figures[i].tag;
        scalars[i].value_case = TENSORBOARD__SCALAR__VALUE_SIMPLE_VALUE;
        scalars[i].simple_value = (float)figures[i].value;
    }
    summary.scalars = pointers;
    event.step = metrics->step;
    event.summary = &summary;
    append_event(file, &event);
}

void nb_tensorboard_append(nb_buffer *file, const nb_step_metrics *metrics, double unix_seconds)
{
    Tensorboard__Event event = TENSORBOARD__EVENT__INIT;
    event.wall_time = unix_seconds;
    if (metrics) {
        append_step(file, event, metrics);
    } else {
        event.file_version = "brain.Event:2";
        append_event(file, &event);
    }
}

/* NULL unless a whole record starts there. */
static Tensorboard__Event *read_event(const nb_buffer *file, size_t offset)
{
    uint64_t length;
    uint32_t checksum;
    if (file->size < offset + FRAME_BYTES)
        return NULL;
    memcpy(&length, file->data + offset, sizeof length);
    if (length > file->size - offset - FRAME_BYTES)
        return NULL;
    const uint8_t *bytes = (const uint8_t *)file->data + offset + HEAD_BYTES;
    memcpy(&checksum, bytes + length, sizeof checksum);
    if (checksum != checksum_of(bytes, length))
        return NULL;
    return nb_message_parse(&tensorboard__event__descriptor, bytes, length);
}

void nb_tensorboard_append_again(nb_buffer *file, const nb_buffer *old,
                                 const nb_step_metrics *metrics, double unix_seconds)
{
    Tensorboard__Event *event = read_event(old, file->size);
    nb_tensorboard_append(file, metrics, event ? event->wall_time : unix_seconds);
    nb_message_free(event);
}
