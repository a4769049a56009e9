#include "cli/view/table.h"

#include <string.h>

enum { NAME, STATE };
enum { GAP = 2, SHORTEST_NAME = 6 };

typedef struct {
    const nb_column_style *columns;
    int count;
    int widths[NB_MAX_COLUMNS]; /* 0 leaves a column out */
} layout;

static int total_width(const layout *l)
{
    int total = -GAP;
    for (int i = 0; i < l->count; i++)
        total += l->widths[i] ? l->widths[i] + GAP : 0;
    return total;
}

static void choose_widths(layout *l, const nb_table_row *rows, size_t row_count, int screen_columns)
{
    int *widths = l->widths;
    for (int i = 0; i < l->count; i++) {
        widths[i] = nb_text_columns(l->columns[i].title);
        for (size_t j = 0; j < row_count; j++)
            widths[i] = NB_MAX(widths[i], nb_text_columns(rows[j].cells[i]));
    }
    /* As wide as "computing", so that the table stands still as states change. */
    widths[STATE] = NB_MAX(widths[STATE], (int)strlen("computing"));
    if (total_width(l) > screen_columns)
        widths[NAME] = NB_MIN(widths[NAME], NB_MAX(screen_columns / 3, SHORTEST_NAME));
    for (int rank = 1; rank <= l->count && total_width(l) > screen_columns; rank++)
        for (int i = 0; i < l->count; i++)
            if (l->columns[i].rank == rank)
                widths[i] = 0;
}

/* The titles, if `row` is NULL. */
static void add_row(nb_page *page, const layout *l, const nb_table_row *row)
{
    int owed = 0; /* spaces, which are written only if something follows */
    for (int i = 0; i < l->count; i++) {
        int width = l->widths[i];
        if (width == 0)
            continue;
        const char *cell = row ? row->cells[i] : l->columns[i].title;
        cell = *cell ? cell : "-";
        bool is_cut = nb_text_columns(cell) > width, is_number = l->columns[i].is_number;
        nb_page_print(page, NB_PLAIN, "%*s", owed + (is_number ? width - nb_text_columns(cell) : 0),
                      "");
        int start = page->column;
        nb_page_print(page, row ? NB_PLAIN : NB_BOLD, "%.*s%s",
                      nb_text_bytes_within(cell, width - is_cut), cell, is_cut ? "~" : "");
        owed = GAP + (is_number ? 0 : width - (page->column - start));
    }
    nb_page_end_line(page);
}

void nb_view_table(nb_page *page, const nb_column_style *columns, int column_count,
                   const nb_table_row *rows, size_t row_count, size_t left_out)
{
    layout l = {.columns = columns, .count = column_count};
    choose_widths(&l, rows, row_count, page->screen.columns);
    add_row(page, &l, NULL);
    for (size_t i = 0; i < row_count; i++)
        add_row(page, &l, &rows[i]);
    if (left_out > 0) {
        nb_page_print(page, NB_DIM, "and %zu more", left_out);
        nb_page_end_line(page);
    }
}
