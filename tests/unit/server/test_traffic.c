/* The functions below take the place of gRPC and of the clock at link time. */
#include "base/clock.h"
#include "rpc/pacing/uploads.h"
#include "rpc/transport/listener.h"
#include "server/transfer/traffic.h"
#include "support/suite.h"

struct nb_call {
    bool cancelled;
};

static int64_t now_ms;
static nb_upload *moving; /* gets bytes whenever time passes */

void nb_call_cancel(nb_call *call)
{
    call->cancelled = true;
}

int64_t nb_now_ms(void)
{
    return now_ms;
}

bool nb_wait_ms(pthread_cond_t *condition, pthread_mutex_t *held, int64_t duration_ms)
{
    (void)condition;
    pthread_mutex_unlock(held);
    now_ms += duration_ms;
    if (moving)
        nb_upload_note_bytes(moving);
    pthread_mutex_lock(held);
    return false;
}

/* For a sum so large that just two get in. */
static nb_upload *admit(nb_traffic *traffic, nb_call *call)
{
    return nb_traffic_admit(traffic, call, NB_STAGING_BYTES);
}

static bool is_admitted_by(nb_traffic *traffic, nb_call *call, int64_t deadline_ms)
{
    while (now_ms < deadline_ms)
        if (admit(traffic, call))
            return true;
    return false;
}

START_TEST(uploads_past_the_budget_wait_and_only_a_stalled_one_is_evicted)
{
    nb_traffic *traffic = nb_traffic_new();
    nb_call slow = {0}, stalled = {0}, third = {0};
    moving = admit(traffic, &slow);
    nb_upload *stuck = admit(traffic, &stalled);
    ck_assert(moving && stuck && !is_admitted_by(traffic, &third, 4000) && !stalled.cancelled);

    ck_assert(!is_admitted_by(traffic, &third, 60000) && stalled.cancelled && !slow.cancelled);
    nb_upload_note_end(stuck);
    nb_upload_release(stuck);
    ck_assert(admit(traffic, &third));
    nb_traffic_free(traffic);
}
END_TEST

static int64_t shard_delay_ms(nb_traffic *traffic)
{
    int64_t start_ms = now_ms;
    nb_traffic_give_way(traffic);
    return now_ms - start_ms;
}

START_TEST(shards_give_way_to_a_moving_step_but_do_not_starve)
{
    nb_traffic *traffic = nb_traffic_new();
    ck_assert_int_eq(shard_delay_ms(traffic), 0);
    nb_traffic_begin_step_transfer(traffic);
    ck_assert_int_eq(shard_delay_ms(traffic), 500);
    now_ms += 1000; /* a frozen transfer */
    ck_assert_int_eq(shard_delay_ms(traffic), 0);
    nb_traffic_note_step_bytes(traffic);
    nb_traffic_end_step_transfer(traffic);
    ck_assert_int_eq(shard_delay_ms(traffic), 0);
    nb_traffic_free(traffic);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, uploads_past_the_budget_wait_and_only_a_stalled_one_is_evicted);
    tcase_add_test(tests, shards_give_way_to_a_moving_step_but_do_not_starve);
}
