/* Zeroing and moving rows, in pieces that threads share. */
#include "kernels/host/host.h"

#include "base/parallel.h"

enum { PIECE_VALUES = 1 << 16 };

/* to[to_rows[i]] = from[from_rows[i]]. Absent rows stand for i, and an absent `from` for zero. */
typedef struct {
    nb_tensor to, to_rows, from, from_rows;
    int64_t row_count;
    int64_t piece_rows, pieces_per_row;
} move_job;

static void *locate(nb_tensor t, nb_tensor rows, int64_t i, int64_t col)
{
    return nb_tensor_at(t, rows.data ? nb_index_at(rows, i) : i, col);
}

static void move_piece(void *context, int64_t index, int thread)
{
    (void)thread;
    const move_job *job = context;
    int64_t first = index / job->pieces_per_row * job->piece_rows;
    int64_t col = index % job->pieces_per_row * PIECE_VALUES;
    size_t bytes = (size_t)NB_MIN(PIECE_VALUES, job->to.cols - col) * nb_dtype_size(job->to.dtype);
    for (int64_t i = first; i < NB_MIN(first + job->piece_rows, job->row_count); i++) {
        void *to = locate(job->to, job->to_rows, i, col);
        if (job->from.data)
            memcpy(to, locate(job->from, job->from_rows, i, col), bytes);
        else
            memset(to, 0, bytes);
    }
}

static void move(const nb_stream *s, move_job job)
{
    if (job.row_count == 0 || job.to.cols == 0)
        return;
    NB_ASSERT(!job.from.data || (job.from.dtype == job.to.dtype && job.from.cols == job.to.cols));
    job.piece_rows = NB_CEIL_DIV(PIECE_VALUES, job.to.cols);
    job.pieces_per_row = NB_CEIL_DIV(job.to.cols, PIECE_VALUES);
    nb_parallel_for(s->device->thread_count,
                    NB_CEIL_DIV(job.row_count, job.piece_rows) * job.pieces_per_row, move_piece,
                    &job);
}

void nb_host_zero(nb_stream *s, nb_tensor t)
{
    move(s, (move_job){.to = t, .row_count = t.rows});
}

void nb_host_copy(nb_stream *s, nb_tensor y, nb_tensor x)
{
    move(s, (move_job){.to = y, .from = x, .row_count = y.rows});
}

void nb_host_gather_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows)
{
    move(s, (move_job){.to = y, .from = x, .from_rows = rows, .row_count = y.rows});
}

void nb_host_scatter_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows)
{
    move(s, (move_job){.to = y, .to_rows = rows, .from = x, .row_count = x.rows});
}

void nb_host_move_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor y_rows, nb_tensor x_rows)
{
    move(s, (move_job){y, y_rows, x, x_rows, .row_count = y_rows.cols});
}

void nb_host_swap_cols(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor cols)
{
    (void)s;
    size_t value_bytes = nb_dtype_size(y.dtype);
    for (int64_t row = 0; row < y.rows; row++) {
        for (int64_t i = 0; i < y.cols; i++) {
            void *of_y = nb_tensor_at(y, row, i),
                 *of_x = nb_tensor_at(x, row, nb_index_at(cols, i));
            float held;
            memcpy(&held, of_y, value_bytes);
            memcpy(of_y, of_x, value_bytes);
            memcpy(of_x, &held, value_bytes);
        }
    }
}
