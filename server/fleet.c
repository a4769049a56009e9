#include "server/fleet.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"

static void forget_process(nb_fleet *fleet, uint64_t process_id)
{
    for (size_t i = 0; i < fleet->uninformed_count; i++) {
        if (fleet->uninformed[i] == process_id) {
            fleet->uninformed[i] = fleet->uninformed[--fleet->uninformed_count];
            return;
        }
    }
}

nb_member *nb_fleet_add(nb_fleet *fleet, const nb_identity *identity)
{
    forget_process(fleet, identity->process_id);
    fleet->uninformed =
        nb_realloc(fleet->uninformed, fleet->uninformed_count + 1, sizeof(uint64_t));
    fleet->uninformed[fleet->uninformed_count++] = identity->process_id;

    nb_member **end = &fleet->members;
    while (*end)
        end = &(*end)->next;
    *end = nb_alloc(1, sizeof **end);
    /* Random, so that no id from before a server's restart means anything after it. */
    (*end)->id = nb_system_random();
    (*end)->identity = *identity;
    return *end;
}

nb_member *nb_fleet_find(const nb_fleet *fleet, uint64_t id)
{
    nb_member *member = fleet->members;
    while (member && member->id != id)
        member = member->next;
    return member;
}

void nb_fleet_remove(nb_fleet *fleet, nb_member *member, bool informed)
{
    if (informed)
        forget_process(fleet, member->identity.process_id);
    nb_member **link = &fleet->members;
    while (*link != member)
        link = &(*link)->next;
    *link = member->next;
    nb_micro_batch_free(&member->grant.micro_batch);
    free(member);
}

void nb_fleet_free(nb_fleet *fleet)
{
    NB_ASSERT(!fleet->members);
    free(fleet->uninformed);
}

int nb_fleet_ready_count(const nb_fleet *fleet)
{
    int count = 0;
    for (const nb_member *member = fleet->members; member; member = member->next)
        count += member->ready;
    return count;
}

const nb_member *nb_fleet_find_other_kind(const nb_fleet *fleet, const char *device_kind)
{
    const nb_member *member = fleet->members;
    while (member && strcmp(member->identity.device_kind, device_kind) == 0)
        member = member->next;
    return member;
}
