#include "model/shards/pack/tensor_names.h"

#include <string.h>

#include "base/memory.h"
#include "model/shards/pack/prequantized.h"

/* The same name, if the family has no other for it. */
static nb_tensor_name other_name(const char *name, const nb_expert_naming *naming)
{
    for (size_t i = 0; i < NB_COUNT(naming->renamings) && naming->renamings[i].own; i++) {
        const char *own = naming->renamings[i].own, *at = strstr(name, own);
        if (at)
            return nb_spell_name("%.*s%s%s", (int)(at - name), name, naming->renamings[i].stored,
                                 at + strlen(own));
    }
    return nb_spell_name("%s", name);
}

static bool take(nb_weight_plan *weight, const nb_model_plan *plan, nb_tensor_name name)
{
    weight->tensor =
        nb_tensor_files_take(plan->checkpoint, nb_prefixed_name(plan->prefix, name.text).text);
    if (weight->tensor)
        memcpy(weight->slot.name, name.text, strlen(name.text) + 1);
    return weight->tensor != NULL;
}

static bool take_by_either_name(nb_weight_plan *weight, const nb_model_plan *plan,
                                const nb_expert_naming *naming)
{
    return take(weight, plan, nb_spell_name("%s", weight->slot.name)) ||
           (naming && take(weight, plan, other_name(weight->slot.name, naming)));
}

static nb_slot part_slot(const nb_slot *stack, const nb_expert_naming *naming, int32_t index)
{
    bool is_down = stack->module == NB_EXPERTS_DOWN;
    nb_slot slot = {.role = NB_ROLE_LINEAR,
                    .stage = stack->stage,
                    .module = stack->module,
                    .rows = stack->rows / nb_separate_count(stack),
                    .cols = stack->cols};
    slot.shape = nb_matrix_shape(slot.rows, slot.cols);
    int path_length = (int)(strrchr(stack->name, '.') - stack->name);
    nb_tensor_name name =
        nb_spell_name("%.*s.%d.%s.weight", path_length, stack->name, is_down ? index : index / 2,
                      naming->separate[is_down ? 2 : index % 2]);
    memcpy(slot.name, name.text, strlen(name.text));
    return slot;
}

static void take_parts(nb_weight_plan *stack, const nb_model_plan *plan,
                       const nb_expert_naming *naming)
{
    nb_weight_plan first = {.slot = part_slot(&stack->slot, naming, 0)};
    if (!take_by_either_name(&first, plan, naming))
        return;
    stack->tensor = first.tensor;
    stack->part_count = (int32_t)nb_separate_count(&stack->slot);
    stack->parts = nb_alloc((size_t)stack->part_count, sizeof *stack->parts);
    for (int32_t i = 0; i < stack->part_count; i++) {
        stack->parts[i].slot = part_slot(&stack->slot, naming, i);
        take_by_either_name(&stack->parts[i], plan, naming);
    }
}

void nb_take_tensors(nb_weight_plan *weight, const nb_model_plan *plan,
                     const nb_experts_kind *experts)
{
    const nb_expert_naming *naming = experts ? experts->naming : NULL;
    if (take_by_either_name(weight, plan, naming) || !naming || !nb_slot_is_stack(&weight->slot))
        return;
    if (naming->separate[0]) {
        take_parts(weight, plan, naming);
    } else {
        nb_tensor_name name = nb_prefixed_name(plan->prefix, weight->slot.name);
        weight->tensor = nb_tensor_files_take(plan->checkpoint,
                                              nb_spell_name("%s" NB_MXFP4_CODES, name.text).text);
    }
}
