/* What is computed from a step's micro-batches. The numbers are those of nibble.proto. */
#pragma once

typedef enum {
    NB_WORK_GRADIENT, /* the loss, with dropout, and its gradient */
    NB_WORK_LOSS,     /* the loss alone, without dropout, as for an evaluation */
    NB_WORK_SAMPLE,   /* continuations of the examples */
    NB_WORK_KIND_COUNT
} nb_work_kind;
