#include "engine/selftest/selftest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "engine/backend/link.h"
#include "engine/model/layer.h"
#include "engine/model/loss.h"
#include "engine/model/transformer.h"
#include "kernels/cpu/cpu.h"
#include "kernels/plain/fp8_twin.h"
#include "kernels/plain/plain.h"

/* -- One case -- */

static bool is_sound(const nb_rig *rig, nb_error *err)
{
    if (rig->failed)
        *err = rig->error;
    return !rig->failed;
}

/* The scratch memory still holds the first run's values, so a kernel that depends on them shows. */
static bool repeats_itself(nb_rig *rig, const nb_case *c, nb_error *err)
{
    nb_results first = rig->results;
    rig->results = (nb_results){0};
    nb_rig_restart(rig);
    nb_case_run_on(rig, c);
    bool ok = is_sound(rig, err) && (nb_results_equal(&rig->results, &first, err) ||
                                     nb_fail_at(err, "a second run differed from the first"));
    nb_results_free(&first);
    return ok;
}

static bool check_device(const nb_backend *backend, int device, const nb_case *c,
                         const nb_rig *twin, double *worst, nb_error *err)
{
    nb_rig rig = nb_case_run(c, (nb_rig_target){.kernels = backend->kernels,
                                                .thread_count = nb_backend_threads(backend, device),
                                                .device_index = device,
                                                .precision = twin->precision});
    bool ok = is_sound(twin, err) && is_sound(&rig, err) &&
              nb_results_match(&rig.results, &twin->results, rig.precision, worst, err) &&
              (c->runs_once || repeats_itself(&rig, c, err));
    char size[48] = "";
    if (c->repeated_tokens)
        snprintf(size, sizeof size, " at %lld tokens", (long long)c->repeated_tokens);
    /* Without a stream, the device has refused the sizes, and no check has run. */
    if (!ok && rig.stream)
        nb_fail_at(err, "device %d (%s) failed the self-check \"%s\"%s", device,
                   rig.kernels->device_kind(rig.device), c->name, size);
    nb_rig_close(&rig);
    return ok;
}

/* Where a case repeats its tokens, the twin computes each of them only once. */
static nb_rig run_twin(const nb_backend *backend, const nb_kernels *twin, nb_case c)
{
    if (c.repeated_tokens)
        c.repeated_tokens = NB_DISTINCT_TOKENS;
    if (backend->kernels->multiplies_in_fp8)
        twin = nb_fp8_twin_of(twin);
    return nb_case_run(&c, (nb_rig_target){.kernels = twin,
                                           .thread_count = backend->thread_count,
                                           .precision = backend->kernels->activation_dtype});
}

/* The plain kernels would take minutes at a model's widths. */
static const nb_kernels *tuned_twin(void)
{
    return nb_cpu_kernels(nb_cpu_best_isa());
}

static bool has_real_cublas(const nb_backend *backend)
{
    return backend->cuda && !backend->cuda->is_emulated;
}

/* Lengths of a sum whose last term a faulty cuBLAS drops, if it splits the sum into 2 to 30 parts.
 * product.cu avoids that, and these check that it does. */
static const int64_t treacherous_token_counts[] = {1537, 1793, 1921};

/* -- At awkward sizes -- */

/* The nearest sizes that the CUDA kernels take. Tokens, ranks and vocabularies stay odd. */
static nb_case fit_for_cuda(nb_case c, const nb_kernels *kernels)
{
    int multiple = kernels->multiplies_in_fp8 && c.outputs[0] > 0 ? 16 : 8;
    if (c.run != nb_case_accumulate)
        c.width = NB_ROUND_UP(c.width, multiple);
    for (int p = 0; p < NB_MAX_LINEAR_PARTS && !c.has_fp32_output; p++)
        c.outputs[p] = NB_ROUND_UP(c.outputs[p], multiple);
    if (c.head_size != 96)
        c.head_size = NB_ROUND_UP(c.head_size, 64);
    if (c.run == nb_case_experts) {
        c.allows_three_roundings = true; /* each card rounds in its own way */
        c.width = NB_ROUND_UP(c.width, 64);
        c.experts.width = NB_ROUND_UP(c.experts.width, 64);
    }
    if (c.run == nb_case_delta_rule)
        c.delta.key_size = c.delta.value_size = 128;
    return c;
}

typedef struct {
    const nb_backend *backend;
    nb_selftest_listener *listener;
    void *context;
    bool all_passed;
    nb_error *first_failure;
} series;

static void check_everywhere(series *s, const nb_case *c, const nb_kernels *twin_kernels)
{
    nb_rig twin = run_twin(s->backend, twin_kernels, *c);
    for (int device = 0; device < s->backend->device_count; device++) {
        nb_error failure;
        double worst = 0;
        bool passed = check_device(s->backend, device, c, &twin, &worst, &failure);
        s->listener(s->context, c->name, device, worst, passed ? NULL : &failure);
        if (s->all_passed && !passed)
            *s->first_failure = failure;
        s->all_passed &= passed;
    }
    nb_rig_close(&twin);
}

/* At a rank whose dB is made by a kernel of ours, and at one where cuBLAS makes it. */
static void check_long_sums(series *s)
{
    int64_t width = has_real_cublas(s->backend) ? 4096 : 32;
    for (size_t i = 0; i < NB_COUNT(treacherous_token_counts); i++) {
        for (int32_t rank = 16; rank <= 64; rank *= 4) {
            char name[64];
            snprintf(name, sizeof name, "linear of rank %d over %lld tokens", rank,
                     (long long)treacherous_token_counts[i]);
            const nb_case c = {name,
                               nb_case_linear,
                               .tokens = NB_DISTINCT_TOKENS,
                               .repeated_tokens = treacherous_token_counts[i],
                               .runs_once = true,
                               .width = width,
                               .format = NB_WEIGHT_NF4,
                               .outputs = {width},
                               .rank = rank,
                               .spare_cols = s->backend->kernels->spare_cols};
            check_everywhere(s, &c, tuned_twin());
        }
    }
}

bool nb_selftest_kernels(const nb_backend *backend, nb_selftest_listener *listener, void *context,
                         nb_error *err)
{
    series s = {backend, listener, context, true, err};
    for (int i = 0; i < nb_case_count; i++) {
        nb_case c = backend->kernels->activation_dtype == NB_BF16
                        ? fit_for_cuda(nb_cases[i], backend->kernels)
                        : nb_cases[i];
        check_everywhere(&s, &c, nb_plain_kernels());
    }
    /* In these sums the repeated tokens cancel with more error than fp32's allowance covers. */
    if (backend->cuda && backend->kernels->activation_dtype == NB_BF16)
        check_long_sums(&s);
    return s.all_passed;
}

/* -- At a job's widths -- */

static bool check_devices(const nb_backend *backend, const nb_case *c, const nb_rig *twin,
                          nb_error *err)
{
    double worst = 0;
    for (int device = 0; device < backend->device_count; device++)
        if (!check_device(backend, device, c, twin, &worst, err))
            return false;
    return true;
}

static bool check_at_width(const nb_backend *backend, const nb_case *c, nb_error *err)
{
    nb_rig twin = run_twin(backend, tuned_twin(), *c);
    bool ok = check_devices(backend, c, &twin, err);
    nb_rig_close(&twin);
    return ok;
}

/* cuBLAS chooses its kernels by the matrices' shapes, so a product is also checked at the job's
 * full number of tokens. */
static bool check_at_full_size(const nb_backend *backend, const nb_workload *workload, nb_case c,
                               nb_error *err)
{
    int64_t most_tokens = workload->limits.token_count;
    if (c.run == nb_case_head_loss)
        most_tokens = NB_MIN(most_tokens, backend->kernels->loss_chunk_rows);
    if (most_tokens < NB_DISTINCT_TOKENS)
        return true;
    c.tokens = NB_DISTINCT_TOKENS;
    c.repeated_tokens = most_tokens;
    c.keeps_decoded = false;
    nb_rig twin = run_twin(backend, tuned_twin(), c);
    bool ok = check_devices(backend, &c, &twin, err);
    c.runs_once = true;
    for (size_t i = 0; ok && !c.skips_backward && i < NB_COUNT(treacherous_token_counts); i++) {
        c.repeated_tokens = treacherous_token_counts[i];
        ok = c.repeated_tokens >= most_tokens || check_devices(backend, &c, &twin, err);
    }
    nb_rig_close(&twin);
    return ok;
}

/* Kinds of layer often differ in one branch alone, and at a model's widths these cases are slow. */
static bool repeats_a_product(const nb_job_cases *cases, const nb_case *c)
{
    if (c->run != nb_case_linear && c->run != nb_case_mlp && c->run != nb_case_experts)
        return false;
    for (const nb_case *earlier = cases->items; earlier < c; earlier++)
        if (strcmp(earlier->name, c->name) == 0 && earlier->width == c->width &&
            memcmp(earlier->outputs, c->outputs, sizeof c->outputs) == 0 &&
            earlier->unadapted_parts == c->unadapted_parts)
            return true;
    return false;
}

static bool check_case(const nb_backend *backend, const nb_workload *workload, const nb_case *c,
                       nb_error *err)
{
    bool has_products = c->run == nb_case_linear ||
                        (c->run == nb_case_head_loss && workload->purpose != NB_GENERATE);
    return check_at_width(backend, c, err) &&
           (!backend->cuda || !has_products || check_at_full_size(backend, workload, *c, err));
}

static void add_job_cases(nb_job_cases *cases)
{
    const nb_model_config *config = &cases->workload->config;
    nb_transformer_add_cases(cases);
    /* The last layer of each kind stands for all of that kind. */
    bool is_added[NB_MAX_LAYER_KINDS] = {0};
    for (int32_t layer = config->layer_count - 1; layer >= 0; layer--) {
        if (!is_added[config->kind_of[layer]])
            nb_layer_add_cases(cases, layer);
        is_added[config->kind_of[layer]] = true;
    }
    nb_head_add_cases(cases);
}

bool nb_selftest_workload(const nb_backend *backend, const nb_workload *workload, nb_error *err)
{
    nb_job_cases *cases = nb_alloc(1, sizeof *cases);
    cases->workload = workload;
    cases->kernels = backend->kernels;
    add_job_cases(cases);
    bool ok = true;
    for (const nb_case *c = cases->items; ok && c < cases->items + cases->count; c++)
        ok = repeats_a_product(cases, c) || check_case(backend, workload, c, err);
    free(cases);
    return ok;
}

/* -- Between devices -- */

bool nb_selftest_link(const nb_backend *backend, const char **route, nb_error *err)
{
    nb_rig rigs[NB_MAX_DEVICES];
    nb_link_end ends[NB_MAX_DEVICES];
    bool ok = true;
    for (int i = 0; i < backend->device_count; i++) {
        nb_rig_target target = {.kernels = backend->kernels, .thread_count = 1, .device_index = i};
        rigs[i] = nb_rig_open(target, &(nb_kernel_limits){0});
        ends[i] = (nb_link_end){rigs[i].device, rigs[i].stream};
        ok = ok && is_sound(&rigs[i], err);
    }
    nb_link *link = ok ? nb_link_open(backend, ends, err) : NULL;
    ok = link != NULL;
    if (ok)
        *route = nb_link_route(link);
    nb_link_free(link);
    for (int i = 0; i < backend->device_count; i++)
        nb_rig_close(&rigs[i]);
    return ok;
}
