#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "sharing_simulator.h"
#include "simulator.h"
#include "support/suite.h"

static uint64_t setting(const char *variable, uint64_t otherwise)
{
    const char *text = nb_getenv(variable);
    return text ? strtoull(text, NULL, 10) : otherwise;
}

static sim_result run_or_abort(const sim_scenario *scenario)
{
    sim_result result = sim_run(scenario);
    if (result.violation)
        ck_abort_msg("%s; replay with SIMULATION_FIRST_SEED=%" PRIu64 " SIMULATION_SEEDS=1",
                     result.violation, scenario->seed);
    return result;
}

START_TEST(every_micro_batch_counts_once_and_every_job_ends)
{
    uint64_t first = setting("SIMULATION_FIRST_SEED", 0), count = setting("SIMULATION_SEEDS", 5000);
    sim_result seen = {0};
    int largest_fleet = 0;
    for (uint64_t seed = first; seed < first + count; seed++) {
        sim_scenario scenario = sim_random_scenario(seed);
        sim_result result = run_or_abort(&scenario);
        seen.restart_count += result.restart_count;
        seen.cancel_count += result.cancel_count;
        seen.discard_count += result.discard_count;
        seen.drop_count += result.drop_count;
        largest_fleet = NB_MAX(largest_fleet, scenario.worker_count);
    }
    printf("%" PRIu64 " seeds, up to %d workers: %d restarts, %d cancelled twins, %d discarded "
           "sums, %d dropped workers\n",
           count, largest_fleet, seen.restart_count, seen.cancel_count, seen.discard_count,
           seen.drop_count);
    if (count >= 1000)
        ck_assert(seen.restart_count && seen.cancel_count && seen.discard_count &&
                  seen.drop_count && largest_fleet > 200);
}
END_TEST

START_TEST(a_long_row_stops_a_job_only_if_no_worker_can_compute_it)
{
    uint64_t first = setting("SIMULATION_FIRST_SEED", 0);
    uint64_t count = NB_CEIL_DIV(setting("SIMULATION_SEEDS", 5000), 5);
    int stopped_count = 0, acquitted_count = 0;
    for (uint64_t seed = first; seed < first + count; seed++) {
        sim_scenario scenario = sim_long_row_scenario(seed);
        sim_result result = run_or_abort(&scenario);
        stopped_count += result.stopped;
        acquitted_count += !result.stopped && result.trial_count > 0;
    }
    printf("%" PRIu64 " long rows: %d convicted, %d computed after a trial\n", count, stopped_count,
           acquitted_count);
    if (count >= 1000)
        ck_assert(stopped_count && acquitted_count);
}
END_TEST

START_TEST(a_seed_replays_exactly)
{
    for (uint64_t seed = 0; seed < 50; seed++) {
        sim_scenario scenario = sim_random_scenario(seed);
        ck_assert_int_eq(sim_run(&scenario).elapsed_ms, sim_run(&scenario).elapsed_ms);
    }
}
END_TEST

/* The ratio of a job's time with one more worker, ten times slower, to its time without. */
static double cost_of_slow_worker(int worker_count, int micro_batch_count, int micro_batch_ms)
{
    int arithmetic_ms = NB_CEIL_DIV(micro_batch_count, worker_count) * micro_batch_ms;
    sim_scenario scenario = {
        .step_count = 100,
        .micro_batch_count = micro_batch_count,
        .worker_count = worker_count,
    };
    /* All the workers' transfers, both ways, take a tenth of the arithmetic. */
    scenario.download_ms = scenario.upload_ms = arithmetic_ms / 10.0 / (2 * worker_count);
    for (int i = 0; i < worker_count; i++)
        scenario.micro_batch_ms[i] = micro_batch_ms;
    sim_result without = sim_run(&scenario);
    scenario.micro_batch_ms[scenario.worker_count++] = 10 * micro_batch_ms;
    sim_result with = sim_run(&scenario);
    ck_assert(!without.violation && !with.violation);
    return (double)with.elapsed_ms / (double)without.elapsed_ms;
}

START_TEST(a_worker_ten_times_slower_costs_at_most_five_percent)
{
    static const int fleets[] = {1, 2, 3, 4, 8, 16}, durations_ms[] = {50, 200, 1000, 3000};
    static const double loads[] = {0.5, 1, 1.5, 2, 4, 7, 10, 13, 24};
    double worst = 0;
    for (size_t f = 0; f < NB_COUNT(fleets); f++) {
        for (size_t l = 0; l < NB_COUNT(loads); l++) {
            for (size_t d = 0; d < NB_COUNT(durations_ms); d++) {
                int count = NB_MAX((int)(loads[l] * fleets[f]), 1);
                double cost = cost_of_slow_worker(fleets[f], count, durations_ms[d]);
                worst = NB_MAX(worst, cost);
            }
        }
    }
    printf("a slow worker costs at most %.1f%%\n", 100 * (worst - 1));
    ck_assert_double_le(worst, 1.05);
}
END_TEST

/* -- Several jobs -- */

static sharing_result share_or_abort(const sharing_scenario *scenario)
{
    sharing_result result = sharing_run(scenario);
    if (result.violation)
        ck_abort_msg("%s; replay with SIMULATION_FIRST_SEED=%" PRIu64 " SIMULATION_SEEDS=1",
                     result.violation, scenario->seed);
    return result;
}

START_TEST(of_several_jobs_each_micro_batch_counts_once_and_none_starves)
{
    uint64_t first = setting("SIMULATION_FIRST_SEED", 0);
    uint64_t count = NB_CEIL_DIV(setting("SIMULATION_SEEDS", 5000), 5);
    sharing_result seen = {0};
    for (uint64_t seed = first; seed < first + count; seed++) {
        sharing_scenario scenario = sharing_random_scenario(seed);
        sharing_result result = share_or_abort(&scenario);
        seen.cancel_count += result.cancel_count;
        seen.decline_count += result.decline_count;
        seen.hang_count += result.hang_count;
        seen.stop_count += result.stop_count;
    }
    printf("%" PRIu64 " shared fleets: %d cancelled leases, %d declined jobs, %d hung workers, %d "
           "stopped jobs\n",
           count, seen.cancel_count, seen.decline_count, seen.hang_count, seen.stop_count);
    if (count >= 1000)
        ck_assert(seen.cancel_count && seen.decline_count && seen.hang_count && seen.stop_count);
}
END_TEST

/* Each job has an even share of the arithmetic, and the devices do next to nothing else. */
static void assert_fair_and_busy(sharing_scenario scenario)
{
    scenario.duration_ms = 20 * 60 * 1000;
    sharing_result result = share_or_abort(&scenario);
    double even_ms = (double)result.elapsed_ms * scenario.worker_count / scenario.job_count;
    double busy = 0;
    for (int i = 0; i < scenario.job_count; i++) {
        double share = (double)result.device_ms[i] / even_ms;
        ck_assert_msg(share > 0.9 && share < 1.1, "of %d workers, job %d had %.2f of its share",
                      scenario.worker_count, i, share);
        busy += share / scenario.job_count;
    }
    ck_assert_double_ge(busy, 0.95);
}

START_TEST(jobs_of_any_cost_get_even_shares_of_a_busy_fleet)
{
    for (int workers = 1; workers <= SHARING_MAX_WORKERS; workers++) {
        sharing_scenario scenario = {.job_count = 4, .worker_count = workers};
        static const int costs_ms[] = {100, 400, 1000, 5000};
        for (int i = 0; i < scenario.job_count; i++)
            scenario.jobs[i] =
                (sharing_job){200, costs_ms[i], .update_ms = 200, .transfer_ms = 300};
        assert_fair_and_busy(scenario);
    }
}
END_TEST

START_TEST(jobs_of_short_steps_hold_their_own_beside_one_of_long_steps)
{
    sharing_scenario scenario = {
        .job_count = 4, .worker_count = 1, .jobs = {{200, .micro_batch_ms = 1000}}};
    for (int i = 1; i < scenario.job_count; i++)
        scenario.jobs[i] = (sharing_job){1, 200, .update_ms = 200, .transfer_ms = 20};
    assert_fair_and_busy(scenario);
}
END_TEST

START_TEST(a_hung_worker_holds_up_no_job_while_others_keep_the_rest_busy)
{
    sharing_scenario scenario = {.job_count = 4, .worker_count = 5, .hung_count = 4};
    for (int i = 0; i < scenario.job_count; i++)
        scenario.jobs[i] =
            (sharing_job){i == 0 ? 2 : 200, .micro_batch_ms = 500, .step_count = i == 0};
    scenario.jobs[1].submitted_ms = scenario.jobs[2].submitted_ms = scenario.jobs[3].submitted_ms =
        100;
    ck_assert_int_lt(share_or_abort(&scenario).elapsed_ms, 20000);
}
END_TEST

START_TEST(a_late_job_has_no_claim_to_the_time_before_it)
{
    enum { HALF_MS = 10 * 60 * 1000 };
    sharing_scenario scenario = {.job_count = 4, .worker_count = 4, .duration_ms = 2 * HALF_MS};
    for (int i = 0; i < scenario.job_count; i++)
        scenario.jobs[i] = (sharing_job){200, .micro_batch_ms = 500};
    scenario.jobs[1].submitted_ms = HALF_MS;
    ck_assert_double_eq_tol((double)share_or_abort(&scenario).device_ms[1] / HALF_MS, 1, 0.05);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    if (nb_getenv("SIMULATION_SEEDS"))
        tcase_set_timeout(tests, 0);
    tcase_add_test(tests, every_micro_batch_counts_once_and_every_job_ends);
    tcase_add_test(tests, a_long_row_stops_a_job_only_if_no_worker_can_compute_it);
    tcase_add_test(tests, a_seed_replays_exactly);
    tcase_add_test(tests, a_worker_ten_times_slower_costs_at_most_five_percent);
    tcase_add_test(tests, of_several_jobs_each_micro_batch_counts_once_and_none_starves);
    tcase_add_test(tests, jobs_of_any_cost_get_even_shares_of_a_busy_fleet);
    tcase_add_test(tests, jobs_of_short_steps_hold_their_own_beside_one_of_long_steps);
    tcase_add_test(tests, a_hung_worker_holds_up_no_job_while_others_keep_the_rest_busy);
    tcase_add_test(tests, a_late_job_has_no_claim_to_the_time_before_it);
}
