#include "server/fleet/roll.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"

/* Its index, or the set's count. */
static size_t find_process(const nb_process_set *set, uint64_t id)
{
    size_t i = 0;
    while (i < set->count && set->ids[i] != id)
        i++;
    return i;
}

static void remember_process(nb_process_set *set, uint64_t id)
{
    if (find_process(set, id) == set->count && set->count < NB_COUNT(set->ids))
        set->ids[set->count++] = id;
}

static void forget_process(nb_process_set *set, uint64_t id)
{
    size_t i = find_process(set, id);
    if (i < set->count)
        set->ids[i] = set->ids[--set->count];
}

bool nb_device_history_add(nb_device_history *history, const nb_identity *identity)
{
    if (identity->refuses_precision || history->mixed)
        return false;
    if (!history->first_kind[0])
        memcpy(history->first_kind, identity->device_kind, sizeof history->first_kind);
    history->mixed = strcmp(identity->device_kind, history->first_kind) != 0;
    return history->mixed;
}

nb_member *nb_roll_add(nb_roll *roll, const nb_identity *identity)
{
    if (roll->member_count == NB_MAX_WORKERS)
        return NULL;
    roll->member_count++;
    remember_process(&roll->uninformed, identity->process_id);

    nb_member **end = &roll->members;
    while (*end)
        end = &(*end)->next;
    *end = nb_alloc(1, sizeof **end);
    /* Random, so that no id from before a server's restart means anything after it; and not 0. */
    (*end)->id = nb_system_random() | 1;
    (*end)->identity = *identity;
    return *end;
}

nb_member *nb_roll_find(const nb_roll *roll, uint64_t id)
{
    nb_member *member = roll->members;
    while (member && member->id != id)
        member = member->next;
    return member;
}

void nb_roll_remove(nb_roll *roll, nb_member *member, bool informed)
{
    if (informed)
        forget_process(&roll->uninformed, member->identity.process_id);
    roll->member_count--;
    nb_member **link = &roll->members;
    while (*link != member)
        link = &(*link)->next;
    *link = member->next;
    nb_micro_batch_free(&member->grant.micro_batch);
    free(member);
}

void nb_roll_drop(nb_roll *roll, nb_member *member)
{
    member->standing = NB_DROPPED;
    remember_process(&roll->dropped, member->identity.process_id);
}

bool nb_roll_has_dropped(const nb_roll *roll, uint64_t process_id)
{
    return find_process(&roll->dropped, process_id) < roll->dropped.count;
}

int nb_roll_ready_count(const nb_roll *roll)
{
    int count = 0;
    for (const nb_member *member = roll->members; member; member = member->next)
        count += member->ready;
    return count;
}
