#include "text/data/block.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/parallel.h"

/* A block ends with the row that reaches either. */
enum { BLOCK_ROWS = 4096, BLOCK_BYTES = 4 << 20 };

static void clear(nb_block *block)
{
    for (size_t i = 0; i < block->row_count; i++) {
        nb_labelled_free(&block->rows[i].labelled);
        free(block->rows[i].problem);
    }
    block->row_count = 0;
    nb_buffer_truncate(&block->text, 0);
}

bool nb_block_read(nb_block *block, nb_reader *reader, nb_error *err)
{
    clear(block);
    if (!block->rows)
        block->rows = nb_alloc(BLOCK_ROWS, sizeof *block->rows);
    while (block->row_count < BLOCK_ROWS && block->text.size < BLOCK_BYTES) {
        nb_record_text record;
        if (!nb_reader_next(reader, &record, err))
            return false;
        if (!record.text)
            break;
        block->rows[block->row_count++] =
            (nb_block_row){.line = record.line, .offset = block->text.size, .size = record.size};
        nb_buffer_append(&block->text, record.text, record.size);
    }
    return true;
}

static nb_row_state label_record(const nb_labeller *labeller, nb_labelled *out, nb_record *record,
                                 nb_error *err)
{
    nb_row row;
    if (!nb_row_recognize(&row, record, err))
        return NB_ROW_BAD;
    if (nb_row_needs_tokenizer(&row) && !labeller->tokenizer)
        return NB_ROW_WAITING;
    return nb_label_row(labeller, out, &row, err) ? NB_ROW_LABELLED : NB_ROW_BAD;
}

typedef struct {
    nb_block *block;
    const nb_labeller *labeller;
} labelling;

static void label_row(void *context, int64_t index, int thread)
{
    (void)thread;
    const labelling *job = context;
    nb_block_row *row = &job->block->rows[index];
    if (row->state != NB_ROW_WAITING)
        return;
    nb_error err;
    nb_record record = {0};
    row->state = nb_record_parse(&record, job->block->text.data + row->offset, row->size, &err)
                     ? label_record(job->labeller, &row->labelled, &record, &err)
                     : NB_ROW_BAD;
    if (row->state == NB_ROW_BAD)
        row->problem = nb_strdup(err.message);
    nb_record_free(&record);
}

void nb_block_label(nb_block *block, const nb_labeller *labeller, int thread_count)
{
    labelling job = {block, labeller};
    nb_parallel_for(thread_count, (int64_t)block->row_count, label_row, &job);
}

void nb_block_free(nb_block *block)
{
    clear(block);
    nb_buffer_free(&block->text);
    free(block->rows);
    *block = (nb_block){0};
}
