/* The fleet's life. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "server/fleet/state.h"

nb_fleet *nb_fleet_new(nb_shelf *shelf, bool takes_jobs)
{
    nb_fleet *fleet = nb_alloc(1, sizeof *fleet);
    pthread_mutex_init(&fleet->lock, NULL);
    pthread_cond_init(&fleet->for_leases, NULL);
    pthread_cond_init(&fleet->for_streams, NULL);
    pthread_cond_init(&fleet->for_farewells, NULL);
    fleet->shelf = shelf;
    fleet->takes_jobs = takes_jobs;
    fleet->scheduler = nb_scheduler_new();
    return fleet;
}

void nb_fleet_free(nb_fleet *fleet)
{
    if (!fleet)
        return;
    NB_ASSERT(!fleet->roll.members && !fleet->exchanges);
    nb_scheduler_free(fleet->scheduler);
    free(fleet);
}

void nb_fleet_announce_shard(nb_fleet *fleet)
{
    nb_fleet_lock(fleet);
    pthread_cond_broadcast(&fleet->for_streams);
    nb_fleet_unlock(fleet);
}

void nb_fleet_open(nb_fleet *fleet)
{
    nb_fleet_lock(fleet);
    fleet->is_open = true;
    pthread_cond_broadcast(&fleet->for_streams);
    nb_fleet_unlock(fleet);
}

void nb_fleet_stop(nb_fleet *fleet)
{
    nb_fleet_lock(fleet);
    fleet->ending = NB_STOPPED;
    pthread_cond_broadcast(&fleet->for_leases);
    pthread_cond_broadcast(&fleet->for_streams);
    nb_fleet_unlock(fleet);
}

bool nb_fleet_has_ended(nb_fleet *fleet)
{
    nb_fleet_lock(fleet);
    bool has_ended = fleet->ending != NB_RUNNING;
    nb_fleet_unlock(fleet);
    return has_ended;
}

void nb_fleet_await_farewells(nb_fleet *fleet, int64_t timeout_ms)
{
    int64_t deadline_ms = nb_now_ms() + timeout_ms;
    nb_fleet_lock(fleet);
    for (int64_t left_ms = timeout_ms; fleet->roll.uninformed.count > 0 && left_ms > 0;
         left_ms = deadline_ms - nb_now_ms())
        nb_wait_ms(&fleet->for_farewells, &fleet->lock, left_ms);
    nb_fleet_unlock(fleet);
}
