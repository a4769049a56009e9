/* dry-step TOKENS CONFIG bf16|fp8 kept|decoded: gives the emulated module one micro-batch of the
 * model whose config.json has this text, a single example at rank 16, for
 * tests/bench/gpu_estimate.py to count. */
#include <stdio.h>
#include <stdlib.h>

#include "dry_pass.h"
#include "engine/backend/cuda_loader.h"

enum { MAX_TOKENS = 16384 };

int main(int argc, char **argv)
{
    long token_count = argc == 5 ? strtol(argv[1], NULL, 10) : 0;
    if (token_count < 2 || token_count > MAX_TOKENS || !getenv("CUDA_EMULATOR_COUNTS")) {
        fprintf(stderr,
                "usage: CUDA_EMULATOR_COUNTS=FILE dry-step TOKENS CONFIG bf16|fp8 kept|decoded, "
                "with 2 to %d tokens\n",
                MAX_TOKENS);
        return 2;
    }
    const dry_pass step = {.config = argv[2],
                           .head_format = NB_WEIGHT_BF16,
                           .rank = 16,
                           .keeps_decoded = strcmp(argv[4], "kept") == 0,
                           .token_count = (int32_t)token_count,
                           .example_length = (int32_t)token_count,
                           .target_count = (int32_t)token_count - 1};
    nb_error err;
    const nb_cuda_module *module = nb_load_cuda_module(NB_EMULATED_MODULE, &err);
    bool is_fp8 = strcmp(argv[3], "fp8") == 0;
    if (module && dry_pass_run(is_fp8 ? module->fp8_kernels : module->kernels, &step, &err))
        return 0;
    fprintf(stderr, "%s\n", err.message);
    return 1;
}
