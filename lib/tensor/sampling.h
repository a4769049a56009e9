/* How texts are continued, a token at a time. */
#pragma once

#include <stdint.h>

enum { NB_MAX_END_TOKENS_OF_SAMPLING = 64 };

/* What an example draws follows from these, its tokens, its id and the adapter. */
typedef struct {
    int32_t max_new_tokens;
    double temperature; /* 0 takes the first likeliest token */
    int32_t top_k;      /* or 0 for all */
    double top_p;       /* 1 for all */
    uint64_t seed;
    /* An example ends once it has drawn one of these. */
    int32_t end_token_count;
    int32_t end_tokens[NB_MAX_END_TOKENS_OF_SAMPLING];
} nb_sampling;

typedef struct {
    int32_t token; /* -1 after the example's last */
    /* Under the model itself, whatever the temperature, top_k and top_p: minus the token's loss. */
    float logprob;
} nb_draw;
