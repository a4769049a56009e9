#include "engine/rig/case_tensors.h"

void nb_case_gather_backward(nb_rig *rig, const nb_case *c)
{
    const int32_t picks[] = {1, 2, 2, 2, (int32_t)c->tokens - 2, (int32_t)c->tokens - 2};
    nb_tensor rows = nb_rig_upload(rig, "rows", NB_I32, 1, NB_COUNT(picks), picks);
    nb_tensor dy = nb_rig_random(rig, "dy", rows.cols, c->width);
    nb_tensor dx = nb_rig_random(rig, "dx", c->tokens, c->width);
    NB_RIG_RUN(rig, gather_rows_backward, dx, dy, rows);
    nb_rig_record(rig, "dx", dx, NB_ROUNDED_ONCE);
}
