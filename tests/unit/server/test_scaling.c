/* Also prints the table of docs/reference/performance.md. */
#include <math.h>
#include <stdio.h>

#include "base/macros.h"
#include "rpc/pacing/scaling.h"
#include "simulator.h"
#include "support/suite.h"

static const struct {
    const char *name;
    int64_t value_count; /* at rank 16, all-linear */
    double tokens_per_second;
} models[] = {{"8B", 41943040, 8200}, {"70B", 207093760, 950}};
static const int node_counts[] = {2, 8, 32, 64};
static const double links[] = {1, 10, 25, 100};

static nb_fleet_model fleet_of(size_t model, int node_count, double link)
{
    return nb_model_fleet(node_count, 2048 / models[model].tokens_per_second,
                          models[model].value_count,
                          (size_t)models[model].value_count * sizeof(uint16_t), link);
}

static double simulated_efficiency(const nb_fleet_model *fleet, int round_count)
{
    sim_scenario scenario = {
        .step_count = 12,
        .micro_batch_count = round_count * fleet->node_count,
        .worker_count = fleet->node_count,
        .download_ms = 1000 * fleet->download_seconds,
        .upload_ms = 1000 * fleet->upload_seconds,
        .place_count = fleet->place_count,
        .update_ms = (int)(1000 * fleet->update_seconds),
    };
    int micro_batch_ms = (int)(1000 * fleet->micro_batch_seconds);
    for (int i = 0; i < fleet->node_count; i++)
        scenario.micro_batch_ms[i] = micro_batch_ms;
    sim_result result = sim_run(&scenario);
    ck_assert_pstr_eq(result.violation, NULL);
    return (double)scenario.step_count * round_count * micro_batch_ms / (double)result.elapsed_ms;
}

START_TEST(the_estimate_is_near_what_the_coordinator_achieves)
{
    enum { ROUND_COUNT = 16 };
    double worst = 0;
    for (size_t m = 0; m < NB_COUNT(models); m++) {
        for (size_t n = 0; n < NB_COUNT(node_counts); n++) {
            printf("| %s | %d |", models[m].name, node_counts[n]);
            for (size_t l = 0; l < NB_COUNT(links); l++) {
                nb_fleet_model fleet = fleet_of(m, node_counts[n], links[l]);
                double simulated = simulated_efficiency(&fleet, ROUND_COUNT);
                printf(" %.0f%% |", 100 * simulated);
                worst = fmax(worst, fabs(nb_fleet_efficiency(&fleet, ROUND_COUNT) - simulated));
            }
            printf("\n");
        }
    }
    ck_assert_double_le(worst, 0.05);
}
END_TEST

START_TEST(the_advised_batch_keeps_about_ninety_percent)
{
    int tried_count = 0;
    for (size_t m = 0; m < NB_COUNT(models); m++) {
        for (size_t n = 0; n < NB_COUNT(node_counts); n++) {
            for (size_t l = 0; l < NB_COUNT(links); l++) {
                nb_fleet_model fleet = fleet_of(m, node_counts[n], links[l]);
                int64_t round_count = nb_fleet_rounds_for(&fleet, 0.9);
                if (round_count * fleet.node_count > SIM_MAX_MICRO_BATCHES)
                    continue;
                ck_assert_double_ge(simulated_efficiency(&fleet, (int)round_count), 0.85);
                tried_count++;
            }
        }
    }
    ck_assert_int_ge(tried_count, 10);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, the_estimate_is_near_what_the_coordinator_achieves);
    tcase_add_test(tests, the_advised_batch_keeps_about_ninety_percent);
}
