#include <stdio.h>

#include "base/wording.h"
#include "cli/commands/commands.h"
#include "cli/forecast/fleet_forecast.h"
#include "cli/view/json_output.h"

static json_t *placement_json(const nb_placement_forecast *p)
{
    return json_pack("{sb sb sI sI sI sI sb ss si sI si sI}", "fits", p->fits, "tight", p->is_tight,
                     "least_free_bytes", (json_int_t)p->least_free_bytes, "device_bytes",
                     (json_int_t)p->use.size_bytes, "device_base_bytes",
                     (json_int_t)p->use.base_bytes, "host_bytes", (json_int_t)p->host_bytes,
                     "embeddings_on_host", p->use.layout.embeds_on_host, "activations",
                     nb_memory_level_text(p->use.level), "longest_context", p->longest_context,
                     "fetched_bytes", (json_int_t)p->fetched_bytes, "decoded_layers",
                     p->decoded_layer_count, "decoded_bytes", (json_int_t)p->decoded_bytes);
}

static json_t *fleet_json(const nb_fleet_forecast *f)
{
    return json_pack("{sI sI sf sf sf sI}", "devices", (json_int_t)f->device_count, "busy_devices",
                     (json_int_t)f->busy_device_count, "device_tokens_per_second",
                     f->device_tokens_per_second, "step_seconds", f->step_seconds, "efficiency",
                     f->efficiency, "batch_size_for_90_percent", (json_int_t)f->good_batch_size);
}

static void print_json(const nb_forecast *f, const nb_fleet_forecast *fleet)
{
    json_t *fits = json_array(), *placements = json_object();
    for (nb_placement p = NB_PLACEMENT_REPLICATED; p <= NB_PLACEMENT_OFFLOAD; p++) {
        json_object_set_new(placements, nb_placement_name(p), placement_json(&f->placements[p]));
        if (f->placements[p].fits)
            json_array_append_new(fits, json_string(nb_placement_name(p)));
    }
    json_t *disk =
        json_pack("{sI sI sI}", "download_bytes", (json_int_t)f->download_bytes, "base_bytes",
                  (json_int_t)f->base_bytes, "checkpoint_bytes", (json_int_t)f->checkpoint_bytes);
    json_t *step = json_pack("{si sf sI sI}", "micro_batches", f->micro_batch_count, "saved_share",
                             f->saved_share, "down_bytes", (json_int_t)f->step_down_bytes,
                             "up_bytes", (json_int_t)f->step_up_bytes);
    json_t *adapter = json_pack("{sI sI}", "server", (json_int_t)f->server_adapter_bytes, "device",
                                (json_int_t)f->device_adapter_bytes);
    nb_print_json(json_pack("{ss so ss? so si sI sI si sI so so so so}", "objective",
                            f->group_size == 2 ? "dpo" : "sft", "fits", fits, "recommendation",
                            f->recommended ? nb_placement_name(f->recommended) : NULL, "placements",
                            placements, "devices", f->machine.device_count, "device_memory_bytes",
                            (json_int_t)f->machine.free_bytes, "reserve_bytes",
                            (json_int_t)f->machine.reserve_bytes, "micro_batch_tokens",
                            f->workload.limits.token_count, "adapter_values",
                            (json_int_t)f->adapter_value_count, "adapter_bytes", adapter, "disk",
                            disk, "step", step, "fleet", fleet_json(fleet)));
}

static nb_short_text text(size_t size_bytes)
{
    return nb_bytes_text((double)size_bytes);
}

static void print_job(const nb_forecast *f)
{
    const nb_workload *w = &f->workload;
    printf("model        %s, %d layers, %s packed\n", w->config.family, w->config.layer_count,
           text(f->base_bytes).text);
    printf("adapter      rank %d, %lld values; in memory %s on the server and %s on each device\n",
           w->lora.rank, (long long)f->adapter_value_count, text(f->server_adapter_bytes).text,
           text(f->device_adapter_bytes).text);
    printf("micro-batch  up to %d tokens, %d in a step\n", w->limits.token_count,
           f->micro_batch_count);
    if (f->saved_share > 0)
        printf("saved        %.0f%% of the tokens: shared, or after the last trained one\n",
               100 * f->saved_share);
    if (f->better_micro_batch_tokens > 0)
        printf("sharing      --micro-batch-tokens %d would compute a long beginning less often\n",
               f->better_micro_batch_tokens);
    if (f->group_size == 2)
        puts(
            "objective    dpo; in the first epoch, the reference adds a forward pass to each step");
    printf("devices      %d x %s\n", f->machine.device_count, text(f->machine.free_bytes).text);
    printf("disk         server: %s of model files, %s of shards, %s a checkpoint; worker: %s\n",
           text(f->download_bytes).text, text(f->base_bytes).text, text(f->checkpoint_bytes).text,
           text(f->base_bytes).text);
    printf("each step    %s to a node and about %s back\n", text(f->step_down_bytes).text,
           text(f->step_up_bytes).text);
}

static void print_placements(const nb_forecast *f)
{
    printf("\n%-10s  %-5s  %10s  %9s  %9s  %15s\n", "placement", "fits", "per device", "host",
           "fetched", "longest context");
    for (nb_placement i = NB_PLACEMENT_REPLICATED; i <= NB_PLACEMENT_OFFLOAD; i++) {
        const nb_placement_forecast *p = &f->placements[i];
        const char *verdict = p->fits ? "yes" : "no";
        printf("%-10s  %-5s  %10s  %9s  %9s  %15d  %s\n", nb_placement_name(i),
               p->is_tight ? "tight" : verdict, text(p->use.size_bytes).text,
               text(p->host_bytes).text, p->fetched_bytes ? text(p->fetched_bytes).text : "-",
               p->longest_context, nb_memory_level_text(p->use.level));
    }
    printf(
        "\nComputed, not measured. Besides the driver's own memory, a worker leaves %s free\n"
        "on each device for CUDA's libraries; it refuses what is \"tight\", for lack of that.\n\n",
        text(f->machine.reserve_bytes).text);
}

static void print_remedy(const nb_forecast *f)
{
    int32_t length = 0;
    size_t least_bytes = SIZE_MAX;
    bool is_tight = false;
    for (nb_placement p = NB_PLACEMENT_REPLICATED; p <= NB_PLACEMENT_OFFLOAD; p++) {
        length = NB_MAX(length, f->placements[p].longest_context);
        least_bytes = NB_MIN(least_bytes, f->placements[p].least_free_bytes);
        is_tight |= f->placements[p].is_tight;
    }
    printf("Nothing fits%s. A worker needs %s free on each device.\n",
           is_tight ? " with room to spare" : "", text(least_bytes).text);
    if (length > 1)
        printf("To use these devices, lower --max-length and --micro-batch-tokens to %d.\n",
               length);
    else
        printf("To use these devices, choose a smaller --model or --lora-r.\n");
}

static void print_recommendation(const nb_forecast *f)
{
    static const char *const reasons[] = {
        [NB_PLACEMENT_REPLICATED] = "every device can hold the base, which is fastest",
        [NB_PLACEMENT_SHARDED] = "one device cannot hold the base, but together they can",
        [NB_PLACEMENT_OFFLOAD] = "only the host has room for the base",
    };
    printf("Use --placement %s: %s.\n", nb_placement_name(f->recommended), reasons[f->recommended]);
    const nb_placement_forecast *p = &f->placements[f->recommended];
    if (p->decoded_layer_count > 0)
        printf("For speed, a worker also keeps %d of %d layers decoded, in %s that it can spare.\n",
               p->decoded_layer_count, f->workload.config.layer_count, text(p->decoded_bytes).text);
}

static void print_fleet(const nb_fleet_forecast *f, const nb_options *options)
{
    int32_t node_count = options->fleet.node_count;
    printf("\nEstimated for %d node%s behind %g Gbit/s, at %s%.0f tokens/s a device "
           "(--device-speed):\n",
           node_count, nb_plural(node_count), options->fleet.link_gigabits_per_second,
           options->fleet.device_tokens_per_second > 0 ? "" : "a guessed ",
           f->device_tokens_per_second);
    printf("a step keeps %lld of %lld device%s busy and takes %.3g s, which is %.0f%% efficient.\n",
           (long long)f->busy_device_count, (long long)f->device_count, nb_plural(f->device_count),
           f->step_seconds, 100 * f->efficiency);
    printf("%.0f%% takes a --batch-size of at least %lld.\n", 100 * NB_GOOD_EFFICIENCY,
           (long long)f->good_batch_size);
}

static void print_text(const nb_forecast *f, const nb_fleet_forecast *fleet,
                       const nb_options *options)
{
    print_job(f);
    print_placements(f);
    if (f->recommended) {
        print_recommendation(f);
        print_fleet(fleet, options);
    } else {
        print_remedy(f);
    }
}

bool nb_run_plan(const nb_options *options, nb_error *err)
{
    nb_forecast forecast;
    if (!nb_forecast_make(&forecast, options, err))
        return false;
    nb_fleet_forecast fleet = nb_forecast_fleet(&forecast, options);
    if (options->json)
        print_json(&forecast, &fleet);
    else
        print_text(&forecast, &fleet, options);
    nb_forecast_free(&forecast);
    return true;
}
