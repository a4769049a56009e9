#include "rpc/pacing/scaling.h"

#include <math.h>

#include "rpc/messages/gradient_codec.h"
#include "rpc/pacing/uploads.h"

/* Of one core of the server, for each value, as `make bench-wire` measures them. */
#define TRANSFER_SECONDS_PER_BIT 0.22e-9
#define UPDATE_SECONDS 2.5e-9

nb_fleet_model nb_model_fleet(int node_count, double micro_batch_seconds, int64_t value_count,
                              size_t download_bytes, double link_gigabits_per_second)
{
    double values = (double)value_count;
    double bit_seconds =
        fmax(1e-9 / link_gigabits_per_second, TRANSFER_SECONDS_PER_BIT / NB_MODELLED_SERVER_CORES);
    return (nb_fleet_model){
        .node_count = node_count,
        .micro_batch_seconds = micro_batch_seconds,
        .download_seconds = 8 * (double)download_bytes * bit_seconds,
        .upload_seconds = values * NB_TYPICAL_GRADIENT_BITS * bit_seconds,
        .place_count = nb_upload_place_count(value_count),
        .update_seconds = values * UPDATE_SECONDS / NB_MODELLED_SERVER_CORES,
    };
}

double nb_fleet_efficiency(const nb_fleet_model *fleet, int64_t round_count)
{
    double nodes = fleet->node_count, streaming = fmin(nodes, fleet->place_count);
    double forward = fleet->micro_batch_seconds / 3, backward = 2 * forward;
    double arithmetic = (double)round_count * fleet->micro_batch_seconds;
    /* The first forward hides the downloads, and the last backward the uploads that have a place.
     */
    double downloads = fmax(nodes * fleet->download_seconds - forward, 0);
    double uploads =
        nodes * fleet->upload_seconds - fmin(streaming * fleet->upload_seconds, backward);
    /* Sums are handed in during a long step too. The first time, all nodes queue at once. */
    double one_upload = streaming * fleet->upload_seconds;
    double early_count =
        floor(1000 * arithmetic / nb_oldest_sum_ms(1000 * one_upload, (size_t)fleet->node_count));
    double queueing =
        early_count > 0 ? uploads / 2 + (early_count - 0.5) * fmax(one_upload - backward, 0) : 0;
    return arithmetic / (downloads + arithmetic + queueing + uploads + fleet->update_seconds);
}

int64_t nb_fleet_rounds_for(const nb_fleet_model *fleet, double efficiency)
{
    int64_t round_count = 1;
    while (nb_fleet_efficiency(fleet, round_count) < efficiency)
        round_count += 1 + round_count / 100;
    return round_count;
}
