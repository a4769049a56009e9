#include "text/data/row_block.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "text/data/unread.h"

enum { BLOCK_ROWS = 8192, BLOCK_BYTES = 4 << 20, BLOCK_BYTES_OF_LONG_ROWS = 32 << 20 };
enum { ROWS_PER_THREAD = 4 };

static void clear(nb_row_block *block)
{
    for (size_t i = 0; i < block->row_count; i++) {
        nb_encoding_free(&block->rows[i].labelled.encoding);
        free(block->rows[i].problem);
    }
    free(block->fault);
    nb_buffer_truncate(&block->text, 0);
    *block = (nb_row_block){.text = block->text, .rows = block->rows};
}

static bool is_full(const nb_row_block *block, int thread_count)
{
    bool has_few_rows = block->row_count < (size_t)thread_count * ROWS_PER_THREAD;
    return block->row_count == BLOCK_ROWS ||
           block->text.size >= (has_few_rows ? BLOCK_BYTES_OF_LONG_ROWS : BLOCK_BYTES);
}

void nb_row_block_read(nb_row_block *block, nb_reader *reader, int thread_count)
{
    clear(block);
    nb_buffer_extend(&block->text, 0); /* the row {} packs nothing, but still points into it */
    if (!block->rows)
        block->rows = nb_alloc(BLOCK_ROWS, sizeof *block->rows);
    while (!block->is_last && !is_full(block, thread_count)) {
        nb_error err;
        nb_read_row row = {.offset = block->text.size};
        nb_cut cut = nb_reader_next(reader, &block->text, &row.place, &err);
        row.size = block->text.size - row.offset;
        if (cut == NB_CUT_BAD_ROW) {
            row.state = NB_ROW_BAD;
            row.problem = nb_strdup(err.message);
        }
        if (cut == NB_CUT_FAULT)
            block->fault = nb_strdup(err.message);
        block->is_last = cut == NB_CUT_FAULT || cut == NB_CUT_END;
        if (!block->is_last)
            block->rows[block->row_count++] = row;
    }
}

typedef struct {
    nb_row_block *block, *next;
    nb_reader *reader;
    const nb_labeller *labeller;
    int thread_count;
} labelling;

static nb_row_state label_record(const nb_labeller *labeller, nb_labelled *out,
                                 nb_data_record *record, nb_error *err)
{
    nb_row row;
    if (!nb_row_recognize(&row, record, labeller->objective != NB_OBJECTIVE_SFT, err) ||
        !nb_row_check_unread(&row, record, err))
        return NB_ROW_BAD;
    if (nb_row_needs_tokenizer(&row) && !labeller->tokenizer)
        return NB_ROW_WAITING;
    return nb_label_row(labeller, out, &row, err) ? NB_ROW_LABELLED : NB_ROW_BAD;
}

static void label_row(const labelling *job, nb_read_row *row)
{
    nb_error err;
    nb_data_record record =
        nb_reader_record(job->reader, (nb_slice){job->block->text.data + row->offset, row->size});
    row->state = label_record(job->labeller, &row->labelled, &record, &err);
    if (row->state == NB_ROW_BAD)
        row->problem = nb_strdup(err.message);
    row->renamings = record.renamings;
    nb_data_record_free(&record);
}

/* Reading is the one part that threads cannot share, so it starts first. */
static void run_task(void *context, int64_t index, int thread)
{
    (void)thread;
    const labelling *job = context;
    if (index == 0 && job->next)
        nb_row_block_read(job->next, job->reader, job->thread_count);
    if (index > 0 && job->block->rows[index - 1].state == NB_ROW_WAITING)
        label_row(job, &job->block->rows[index - 1]);
}

void nb_row_block_label(nb_row_block *block, nb_row_block *next, nb_reader *reader,
                        const nb_labeller *labeller, int thread_count)
{
    labelling job = {block, next, reader, labeller, thread_count};
    nb_parallel_for(thread_count, 1 + (int64_t)block->row_count, run_task, &job);
}

void nb_row_block_free(nb_row_block *block)
{
    clear(block);
    nb_buffer_free(&block->text);
    free(block->rows);
    *block = (nb_row_block){0};
}
