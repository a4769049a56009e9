/* The part of the table that is the same for every back end that computes in host memory: devices,
 * streams, memory and moving rows. Work is done by the time that a call returns. */
#pragma once

#include "kernels/kernels.h"

struct nb_device {
    char kind[32];
    int thread_count;
    const void *routines; /* the back end's own */
};

struct nb_stream {
    const nb_device *device;
    nb_kernel_limits limits;
    void *scratch;
    size_t scratch_bytes;
    size_t thread_scratch_bytes; /* of each region, if the back end gives its threads one */
};

nb_device *nb_host_device_new(const char *kind, int thread_count, const void *routines);
void nb_host_device_close(nb_device *device);
const char *nb_host_device_kind(const nb_device *device);

/* The best rate at which the device's threads run `burn`, which returns the FLOPs that it did. */
double nb_host_measure_flops(const nb_device *device, double (*burn)(void));

void *nb_host_allocate(nb_device *device, size_t size_bytes, nb_error *err);
void nb_host_release(nb_device *device, void *memory);
/* Both place and pin, which borrow. */
const void *nb_host_place(nb_device *device, const void *host, size_t size_bytes, nb_error *err);
void nb_host_unplace(nb_device *device, const void *placed);
void nb_host_connect(nb_device *device, const nb_device *peer);

nb_stream *nb_host_stream_new(nb_device *device, const nb_kernel_limits *limits,
                              size_t scratch_bytes, nb_error *err);
nb_stream *nb_host_copy_stream_open(nb_device *device, nb_error *err);
void nb_host_stream_close(nb_stream *s);
bool nb_host_synchronize(nb_stream *s, nb_error *err);
/* Both upload and download. */
void nb_host_transfer(nb_stream *s, void *to, const void *from, size_t size_bytes);
void nb_host_fetch(nb_stream *s, void *to, const nb_device *owner, const void *from,
                   size_t size_bytes);

nb_event *nb_host_event_open(nb_device *device, nb_error *err);
void nb_host_event_close(nb_device *device, nb_event *event);
/* Recording and both kinds of waiting, which have nothing to do where no work is ever pending. */
void nb_host_event_pass(nb_stream *s, nb_event *event);
bool nb_host_has_passed(nb_stream *s, nb_event *event);

void nb_host_zero(nb_stream *s, nb_tensor t);
void nb_host_copy(nb_stream *s, nb_tensor y, nb_tensor x);
void nb_host_gather_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
void nb_host_scatter_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
void nb_host_move_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor y_rows, nb_tensor x_rows);
void nb_host_swap_cols(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor cols);

/* The entries above, for a table's initializer, but for the copy, which converts no type. */
#define NB_HOST_KERNELS                                                                           \
    .device_close = nb_host_device_close, .device_kind = nb_host_device_kind,                     \
    .allocate = nb_host_allocate, .release = nb_host_release, .place = nb_host_place,             \
    .unplace = nb_host_unplace, .stream_close = nb_host_stream_close,                             \
    .synchronize = nb_host_synchronize, .upload = nb_host_transfer, .download = nb_host_transfer, \
    .zero = nb_host_zero, .gather_rows = nb_host_gather_rows, .move_rows = nb_host_move_rows,     \
    .scatter_rows = nb_host_scatter_rows, .pin = nb_host_place, .unpin = nb_host_unplace,         \
    .connect = nb_host_connect, .copy_stream_open = nb_host_copy_stream_open,                     \
    .event_open = nb_host_event_open, .event_close = nb_host_event_close,                         \
    .record = nb_host_event_pass, .wait = nb_host_event_pass, .wait_on_host = nb_host_event_pass, \
    .has_passed = nb_host_has_passed, .fetch = nb_host_fetch, .swap_cols = nb_host_swap_cols

/* A row of an fp32 tensor. */
static inline float *nb_row(nb_tensor t, int64_t row)
{
    return (float *)t.data + row * t.stride;
}

/* An element of an int32 vector. */
static inline int64_t nb_index_at(nb_tensor t, int64_t i)
{
    return ((const int32_t *)t.data)[i];
}
