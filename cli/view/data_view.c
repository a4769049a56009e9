#include "cli/view/data_view.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/wording.h"

/* Brackets that data hardly ever holds. They stay on a terminal, as colour shows no whitespace. */
#define OPENING "⟦"
#define CLOSING "⟧"
#define BOLD "\033[1m"
#define GREEN "\033[32m"
#define PLAIN "\033[0m"
#define INDENT "  "

enum { MAX_BARS = 10, BAR_COLUMNS = 40 };

static const char *style(const nb_data_view *view, const char *code)
{
    return view->has_colour ? code : "";
}

/* -- Examples -- */

/* The text is UTF-8 from a file, so it must not get to drive the terminal. */
static void print_text(const char *text, size_t size_bytes)
{
    for (size_t i = 0; i < size_bytes; i++) {
        unsigned char byte = (unsigned char)text[i];
        if (byte == '\n')
            fputs("\n" INDENT, stdout);
        else if (byte == '\r')
            fputs("\\r", stdout);
        else if ((byte < ' ' && byte != '\t') || byte == 0x7f)
            printf("\\x%02x", byte);
        else if (byte == 0xc2 && (unsigned char)text[i + 1] < 0xa0)
            printf("\\u%04x", (unsigned char)text[++i]);
        else
            putchar(byte);
    }
}

/* Some decoders strip a text's first space, so all but the first run are decoded after a letter. */
static void print_decoded(const nb_tokenizer *tokenizer, const int32_t *ids, int32_t count,
                          bool is_first)
{
    nb_tokens tokens = {0};
    nb_buffer text = {0};
    nb_error ignored;
    if (!is_first && nb_tokenizer_encode(tokenizer, &tokens, "a", 1, false, &ignored))
        nb_tokenizer_decode(tokenizer, &text, tokens.ids, tokens.count, false);
    size_t skipped = text.size;
    for (int32_t i = 0; i < count; i++)
        nb_tokens_push(&tokens, ids[i]);
    nb_buffer_truncate(&text, 0);
    nb_tokenizer_decode(tokenizer, &text, tokens.ids, tokens.count, false);
    if (text.size > skipped)
        print_text(text.data + skipped, text.size - skipped);
    nb_buffer_free(&text);
    nb_tokens_free(&tokens);
}

/* Tokens from `start` to `end`, which are all trained or all not. */
static void print_run(const nb_data_view *view, nb_example example, int32_t start, int32_t end)
{
    if (!view->tokenizer && start > 0)
        putchar(' ');
    if (example.is_target[start])
        printf("%s" OPENING, style(view, GREEN));
    if (view->tokenizer)
        print_decoded(view->tokenizer, example.tokens + start, end - start, start == 0);
    else
        for (int32_t i = start; i < end; i++)
            printf("%s%d", i > start ? " " : "", example.tokens[i]);
    if (example.is_target[start])
        printf(CLOSING "%s", style(view, PLAIN));
}

static void print_example(const nb_data_view *view, int64_t index)
{
    nb_example example = nb_dataset_example(view->dataset, index);
    const char *answer = "";
    if (nb_objective_of(view->dataset) == NB_OBJECTIVE_DPO)
        answer = index % 2 == NB_CHOSEN ? ", chosen" : ", rejected";
    fputs(style(view, BOLD), stdout);
    print_text(example.path, strlen(example.path));
    printf(", line %" PRId64 "%s: %d tokens, %d trained%s\n" INDENT, example.line, answer,
           example.length, example.target_count, style(view, PLAIN));
    for (int32_t start = 0, end = 1; end <= example.length; end++)
        if (end == example.length || example.is_target[end] != example.is_target[start]) {
            print_run(view, example, start, end);
            start = end;
        }
    fputs("\n\n", stdout);
}

static void print_examples(const nb_data_view *view, nb_dataset_counts counts)
{
    if (view->shown_count > 0)
        printf("What is %s" OPENING "in brackets" CLOSING "%s is trained.\n\n", style(view, GREEN),
               style(view, PLAIN));
    int64_t wanted_count = (int64_t)view->shown_count * nb_dataset_group_size(view->dataset);
    for (int64_t i = 0; i < NB_MIN(wanted_count, counts.example_count); i++)
        print_example(view, i);
}

/* -- Lengths -- */

/* The narrowest of 1, 2, 5, 10, 20... with which the bars hold all lengths. */
static int32_t choose_bar_tokens(int32_t shortest, int32_t longest)
{
    static const int32_t digits[] = {1, 2, 5};
    for (int32_t scale = 1;; scale *= 10)
        for (size_t i = 0; i < NB_COUNT(digits); i++) {
            int32_t width = digits[i] * scale;
            if (longest / width - shortest / width < MAX_BARS)
                return width;
        }
}

static void print_histogram(const nb_data_view *view, nb_dataset_counts counts)
{
    int32_t shortest = counts.longest_example;
    for (int64_t i = 0; i < counts.example_count; i++) {
        int32_t length = nb_dataset_example(view->dataset, i).length;
        shortest = NB_MIN(shortest, length);
    }
    int32_t width = choose_bar_tokens(shortest, counts.longest_example), first = shortest / width;
    int64_t heights[MAX_BARS] = {0}, highest = 1;
    for (int64_t i = 0; i < counts.example_count; i++) {
        int64_t height = ++heights[nb_dataset_example(view->dataset, i).length / width - first];
        highest = NB_MAX(highest, height);
    }
    printf("%s%15s  %9s%s\n", style(view, BOLD), "tokens", "examples", style(view, PLAIN));
    for (int32_t bar = first; bar <= counts.longest_example / width; bar++) {
        char range[32];
        snprintf(range, sizeof range, "%d-%d", bar * width, (bar + 1) * width - 1);
        if (width == 1)
            *strchr(range, '-') = '\0';
        int64_t height = heights[bar - first];
        printf("%15s  %9" PRId64 "%s", range, height, height > 0 ? "  " : "");
        for (int64_t i = 0; i < NB_CEIL_DIV(height * BAR_COLUMNS, highest); i++)
            fputs("█", stdout);
        putchar('\n');
    }
    putchar('\n');
}

/* -- Counts -- */

static void print_shapes(nb_dataset_counts counts)
{
    const char *before = "shape            ";
    for (nb_row_shape shape = 0; shape < NB_SHAPE_COUNT; shape++) {
        int64_t count = counts.shape_counts[shape];
        if (count == 0)
            continue;
        printf("%s%s", before, nb_shape_name(shape));
        if (count < counts.example_count)
            printf(" (%" PRId64 ")", counts.pair_count > 0 ? count / 2 : count);
        before = ", ";
    }
    putchar('\n');
}

/* `unit` is what a step counts, and `count` how many of those there are. */
static void print_steps(const nb_job_settings *job, int64_t count, const char *unit)
{
    int64_t epoch_steps = NB_CEIL_DIV(count, job->batches.batch_size);
    printf("steps an epoch   %" PRId64 " (at %d %s%s a step)\n", epoch_steps,
           job->batches.batch_size, unit, nb_plural(job->batches.batch_size));
    if (job->max_steps)
        printf("steps            %d (by --max-steps)\n", job->max_steps);
    else
        printf("steps            %.0f (in %g epoch%s)\n", ceil(job->epochs * (double)epoch_steps),
               job->epochs, job->epochs == 1 ? "" : "s");
}

static void print_counts(const nb_data_view *view, nb_dataset_counts counts)
{
    nb_dataset_counts held =
        view->held_out ? nb_dataset_count(view->held_out) : (nb_dataset_counts){0};
    int32_t group_size = nb_dataset_group_size(view->dataset);
    int64_t count = counts.example_count / group_size;
    print_shapes(counts);
    if (counts.pair_count > 0)
        puts("objective        dpo");
    printf("rows             %" PRId64 "\n", counts.row_count + held.row_count);
    if (view->job->rows.skip_bad_rows)
        printf("skipped          %" PRId64 " (bad rows)\n", counts.skipped_count);
    printf("dropped          %" PRId64 " (nothing to train on)\n", counts.dropped_count);
    if (view->held_out)
        printf("held out         %" PRId64 " (for evaluation)\n", held.example_count / group_size);
    printf("%-17s%" PRId64 "\n", counts.pair_count > 0 ? "pairs" : "examples", count);
    printf("cut              %" PRId64 " (at %d tokens)\n", counts.cut_count,
           view->job->rows.max_length);
    printf("tokens           %" PRId64 "\n", counts.token_count);
    printf("trained tokens   %" PRId64 " (%.0f%%)\n", counts.target_count,
           100 * (double)counts.target_count / (double)counts.token_count);
    printf("saved tokens     %.0f%% (shared, or after the last trained one)\n",
           100 * view->saved_share);
    printf("longest example  %d tokens\n", counts.longest_example);
    print_steps(view->job, count, counts.pair_count > 0 ? "pair" : "example");
}

void nb_data_view_print(const nb_data_view *view)
{
    nb_dataset_counts counts = nb_dataset_count(view->dataset);
    print_examples(view, counts);
    print_histogram(view, counts);
    print_counts(view, counts);
}
