#include "server/api/call_journal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/wording.h"
#include "server/api/sealed_file.h"

static nb_short_text name_of(uint64_t number)
{
    nb_short_text name;
    snprintf(name.text, sizeof name.text, "%012" PRIu64, number);
    return name;
}

static nb_short_text input_name_of(uint64_t number)
{
    nb_short_text name;
    snprintf(name.text, sizeof name.text, "%012" PRIu64 ".input", number);
    return name;
}

bool nb_call_journal_write(const char *folder, uint64_t number, const nb_learn_call *call,
                           nb_error *err)
{
    return nb_sealed_file_write(folder, name_of(number).text, call->frames.data, call->frames.size,
                                err);
}

bool nb_call_journal_read(nb_learn_call *call, const char *folder, uint64_t number, nb_error *err)
{
    nb_buffer frames = {0};
    bool ok = nb_sealed_file_read(&frames, folder, name_of(number).text, err) &&
              nb_learn_call_parse(call, &frames, err);
    nb_buffer_free(&frames);
    return ok;
}

bool nb_call_journal_write_input(const char *folder, uint64_t number, const nb_buffer *input,
                                 nb_error *err)
{
    return nb_sealed_file_write(folder, input_name_of(number).text, input->data, input->size, err);
}

bool nb_call_journal_read_input(nb_buffer *input, const char *folder, uint64_t number,
                                nb_error *err)
{
    return nb_sealed_file_read(input, folder, input_name_of(number).text, err);
}

static void note_number(void *context, const char *name)
{
    uint64_t *last = context, number = strtoull(name, NULL, 10);
    if (strcmp(name, name_of(number).text) == 0)
        *last = NB_MAX(*last, number);
}

bool nb_call_journal_find_last(uint64_t *number, const char *folder, nb_error *err)
{
    *number = 0;
    return nb_list_folder(folder, note_number, number, err);
}

static void remove_file(const char *folder, const char *name)
{
    char *path = nb_format("%s/%s", folder, name);
    unlink(path);
    free(path);
}

void nb_call_journal_remove(const char *folder, uint64_t number)
{
    remove_file(folder, name_of(number).text);
    remove_file(folder, input_name_of(number).text);
}

typedef struct {
    const char *folder;
    uint64_t first_kept;
} pruning;

/* Also what a kill left half written. */
static void remove_if_early(void *context, const char *name)
{
    const pruning *p = context;
    if (strtoull(name, NULL, 10) < p->first_kept)
        remove_file(p->folder, name);
}

void nb_call_journal_remove_before(const char *folder, uint64_t number)
{
    nb_list_folder(folder, remove_if_early, &(pruning){folder, number}, &(nb_error){0});
}
