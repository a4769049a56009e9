/* Self-check cases at a job's own widths, as the parts of the model list them. */
#pragma once

#include "engine/model/workload.h"
#include "engine/rig/cases.h"
#include "engine/rig/repetition.h"

/* Small sizes for the sides of an operation that a case is not about. */
enum { NB_FEW_TOKENS = NB_DISTINCT_TOKENS, NB_FEW_WORDS = 1003, NB_NARROW_WIDTH = 64 };

enum { NB_MAX_JOB_CASES = 16 + 24 * NB_MAX_LAYER_KINDS };

typedef struct {
    const nb_workload *workload;
    const nb_kernels *kernels;
    nb_case items[NB_MAX_JOB_CASES];
    size_t count;
} nb_job_cases;

/* Each returns the case in the list, for the caller to adjust. */
nb_case *nb_add_case(nb_job_cases *cases, nb_case c);
/* Over a few tokens, with the other sizes of `like`. */
nb_case *nb_add_case_like(nb_job_cases *cases, const char *name,
                          void (*run)(nb_rig *, const nb_case *), nb_case like);
/* Of each `size` columns of the width. */
nb_case *nb_add_norm_case(nb_job_cases *cases, const char *name, int64_t width, int32_t size,
                          nb_weight_format format);
nb_case *nb_add_glu_case(nb_job_cases *cases, const char *name, int64_t width,
                         nb_activation activation);
/* With the linear's widths, biases, weight format and adapter; without a source or a residual. */
nb_case *nb_add_linear_case(nb_job_cases *cases, const char *name, int32_t layer,
                            nb_layer_linear linear);
/* The same for the layer's experts. */
nb_case *nb_add_experts_case(nb_job_cases *cases, const char *name, int32_t layer);

/* Gives the case a few examples, of which one is longer than any kernel's tile or chunk. Two of
 * them begin alike if the job can have forks. */
void nb_pack_examples(const nb_job_cases *cases, nb_case *c);
/* What the norm's weight is likely to be, or NB_WEIGHT_ABSENT if the layer lacks it. */
nb_weight_format nb_norm_format(const nb_layer_kind *kind, nb_norm_id norm);
