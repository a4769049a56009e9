#include "engine/rig/case_tensors.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/rig/repetition.h"

int64_t nb_case_row_width(const nb_case *c)
{
    return c->width * NB_MAX(c->run_count, 1);
}

int64_t nb_case_output_count(const nb_case *c)
{
    int64_t total = 0;
    for (int p = 0; p < NB_MAX_LINEAR_PARTS; p++)
        total += c->outputs[p];
    return total;
}

nb_tensor nb_case_input(nb_rig *rig, const nb_case *c, int64_t rows, int64_t cols)
{
    return nb_rig_scaled(rig, "x", rows, cols, c->amplitude > 0 ? c->amplitude : 1);
}

nb_tensor nb_case_per_token(nb_rig *rig, const nb_case *c, nb_tensor t)
{
    return c->repeated_tokens && t.data ? nb_repeat_tokens(rig, t, c->repeated_tokens, false) : t;
}

nb_tensor nb_case_rows(nb_rig *rig, const nb_case *c, const char *name, int64_t cols)
{
    return nb_case_per_token(rig, c, nb_rig_random(rig, name, c->tokens, cols));
}

nb_forest nb_case_limbs(nb_limb limbs[NB_CASE_MAX_EXAMPLES], const nb_case *c)
{
    int32_t count = 0;
    for (; count < NB_CASE_MAX_EXAMPLES && c->lengths[count] > 0; count++) {
        int32_t parent = count - 1;
        while (parent != NB_NO_LIMB && c->depths[parent] >= c->depths[count])
            parent--;
        limbs[count] = (nb_limb){.row_count = c->lengths[count], .parent = parent};
    }
    return nb_link_limbs(limbs, count);
}

nb_forest nb_case_forest(nb_rig *rig, const nb_case *c)
{
    nb_limb limbs[NB_CASE_MAX_EXAMPLES];
    nb_forest forest = nb_case_limbs(limbs, c);
    int64_t count = forest.limbs.rows;
    NB_ASSERT(count > 0 && limbs[count - 1].first_row + limbs[count - 1].row_count == c->tokens);
    /* As one row, since the rig leaves gaps between rows. */
    forest.limbs.data = nb_rig_upload(rig, "limbs", NB_I32, 1, count * NB_LIMB_WORDS, limbs).data;
    return forest;
}

void nb_case_prepare(nb_rig *rig, const nb_case *c)
{
    if (c->prepare)
        c->prepare(rig, c->context);
}

void nb_case_record_rows(nb_rig *rig, const nb_case *c, const char *name, nb_tensor output,
                         nb_accuracy accuracy)
{
    (c->repeated_tokens ? nb_rig_record_repeated : nb_rig_record)(rig, name, output, accuracy);
}

void nb_start_as_copy(nb_rig *rig, nb_tensor y, nb_tensor x)
{
    NB_RIG_RUN(rig, copy, y, x);
    nb_rig_record(rig, "y", y, NB_EXACT);
}

nb_dropout nb_case_dropout(nb_rig *rig, const nb_case *c)
{
    if (c->dropout == 0)
        return (nb_dropout){0};
    int64_t *keys = nb_alloc((size_t)c->tokens, sizeof *keys);
    for (int64_t t = 0; t < c->tokens; t++)
        keys[t] = (int64_t)nb_mix(3, (uint64_t)t);
    nb_dropout dropout = {c->dropout, nb_rig_upload(rig, "keys", NB_I64, 1, c->tokens, keys)};
    free(keys);
    dropout.token_keys = nb_case_per_token(rig, c, dropout.token_keys);
    return dropout;
}
