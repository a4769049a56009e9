#include "cli/forecast/fleet_forecast.h"

#include <math.h>

#include "engine/timing/benchmark.h"
#include "rpc/pacing/scaling.h"

/* What published NF4 finetunes of 8B models reach on an H100. */
#define ASSUMED_FLOPS 260e12

static double device_speed(const nb_forecast *f, const nb_options *options)
{
    if (options->fleet.device_tokens_per_second > 0)
        return options->fleet.device_tokens_per_second;
    const nb_workload *w = &f->workload;
    return ASSUMED_FLOPS / nb_flops_per_token(&w->config,
                                              nb_active_value_count(&w->parameters, &w->config),
                                              f->mean_example_tokens);
}

nb_fleet_forecast nb_forecast_fleet(const nb_forecast *node, const nb_options *options)
{
    int32_t node_count = options->fleet.node_count, task_count = node->micro_batch_count;
    double link = options->fleet.link_gigabits_per_second;
    nb_fleet_forecast f = {.device_count = (int64_t)node_count * node->machine.device_count,
                           .device_tokens_per_second = device_speed(node, options)};
    f.busy_device_count = NB_MIN(f.device_count, task_count);

    double example_rows = node->mean_example_tokens * (1 - node->saved_share);
    double example_seconds = example_rows / f.device_tokens_per_second;
    double arithmetic_seconds = node->step_example_count * example_seconds;
    int64_t round_count = NB_CEIL_DIV(task_count, f.device_count);
    nb_fleet_model given =
        nb_model_fleet(NB_MIN(node_count, task_count), arithmetic_seconds / task_count,
                       node->adapter_value_count, node->step_down_bytes, link);
    f.step_seconds =
        (double)round_count * given.micro_batch_seconds / nb_fleet_efficiency(&given, round_count);
    f.efficiency = arithmetic_seconds / (double)f.device_count / f.step_seconds;

    /* In a large batch, micro-batches are full. */
    double group_tokens = node->group_size * example_rows;
    double groups = fmax(floor(options->job.batches.micro_batch_tokens / group_tokens), 1);
    nb_fleet_model full = nb_model_fleet(node_count, groups * node->group_size * example_seconds,
                                         node->adapter_value_count, node->step_down_bytes, link);
    f.good_batch_size =
        nb_fleet_rounds_for(&full, NB_GOOD_EFFICIENCY) * f.device_count * (int64_t)groups;
    return f;
}
