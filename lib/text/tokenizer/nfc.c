/* utf8proc decomposes and composes. Its whole-string call is not used, because that would lose the
 * marks and takes quadratic time to order a long run of combining characters. */
#include "text/tokenizer/nfc.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"

enum {
    MAX_DECOMPOSITION = 4, /* code points that one can become */
    /* One below the trailing Hangul consonants. utf8proc 2.8 takes it for one, and loses it. */
    HANGUL_VOWEL_O_YAE = 0x11a7,
};

/* A starter and the combining characters after it. */
typedef struct {
    int32_t *code_points;
    size_t count;
    size_t capacity;
    uint8_t mark;
} cluster;

static int combining_class(int32_t code_point)
{
    return utf8proc_get_property(code_point)->combining_class;
}

/* A counting sort by combining class, which keeps the order within a class. */
static void put_in_canonical_order(int32_t *code_points, size_t count)
{
    size_t starts[UINT8_MAX + 2] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(code_points[i]) + 1]++;
    for (size_t i = 1; i < NB_COUNT(starts); i++)
        starts[i] += starts[i - 1];
    int32_t *sorted = nb_alloc(count, sizeof *sorted);
    for (size_t i = 0; i < count; i++)
        sorted[starts[combining_class(code_points[i])]++] = code_points[i];
    memcpy(code_points, sorted, count * sizeof *sorted);
    free(sorted);
}

static bool is_in_canonical_order(const int32_t *code_points, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (combining_class(code_points[i - 1]) > combining_class(code_points[i]))
            return false;
    return true;
}

/* In place. Returns the new count. */
static size_t compose(int32_t *code_points, size_t count)
{
    if (count < 2)
        return count;
    if (!is_in_canonical_order(code_points, count))
        put_in_canonical_order(code_points, count);
    return (size_t)utf8proc_normalize_utf32(code_points, (utf8proc_ssize_t)count,
                                            UTF8PROC_STABLE | UTF8PROC_COMPOSE);
}

static void flush(nb_rewrite *out, cluster *pending)
{
    size_t count = compose(pending->code_points, pending->count);
    for (size_t i = 0; i < count; i++)
        nb_rewrite_put(out, nb_utf8_character(pending->code_points[i]), pending->mark);
    pending->count = 0;
    pending->mark = 0;
}

/* A few starters, such as Hangul vowels, fuse with the character before them. */
static bool absorb_starter(cluster *pending, int32_t starter)
{
    pending->count = compose(pending->code_points, pending->count);
    if (pending->count != 1 || starter == HANGUL_VOWEL_O_YAE)
        return false;
    int32_t pair[2] = {pending->code_points[0], starter};
    if (combining_class(pair[0]) != 0 || compose(pair, 2) != 1)
        return false;
    pending->code_points[0] = pair[0];
    return true;
}

static void add_decomposed(nb_rewrite *out, cluster *pending, int32_t code_point, uint8_t mark)
{
    if (combining_class(code_point) == 0) {
        if (absorb_starter(pending, code_point)) {
            pending->mark |= mark;
            return;
        }
        flush(out, pending);
    }
    if (pending->count == pending->capacity) {
        pending->capacity = 2 * pending->capacity + 8;
        pending->code_points = nb_realloc(pending->code_points, pending->capacity, sizeof(int32_t));
    }
    pending->code_points[pending->count++] = code_point;
    pending->mark |= mark;
}

static void add_character(nb_rewrite *out, cluster *pending, int32_t code_point, uint8_t mark)
{
    int32_t parts[MAX_DECOMPOSITION];
    int boundary_state = 0;
    utf8proc_ssize_t count = utf8proc_decompose_char(code_point, parts, MAX_DECOMPOSITION,
                                                     UTF8PROC_DECOMPOSE, &boundary_state);
    NB_ASSERT(count > 0 && count <= MAX_DECOMPOSITION);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        add_decomposed(out, pending, parts[i], mark);
}

/* ASCII is never changed, except that its last character may take an accent. */
static size_t end_of_settled_text(nb_piece piece, size_t start)
{
    size_t end = start;
    while (end < piece.size && (uint8_t)piece.text[end] < 0x80)
        end++;
    return end > start && end < piece.size ? end - 1 : end;
}

void nb_rewrite_nfc(nb_rewrite *out, nb_piece piece)
{
    cluster pending = {0};
    for (size_t at = 0, end; at < piece.size; at = end) {
        end = end_of_settled_text(piece, at);
        if (end > at) {
            flush(out, &pending);
            nb_rewrite_copy(out, nb_piece_slice(piece, at, end));
        } else {
            end = at + nb_utf8_size(piece.text[at]);
            add_character(out, &pending, nb_utf8_code_point(piece.text + at),
                          nb_piece_mark(piece, at, end));
        }
    }
    flush(out, &pending);
    free(pending.code_points);
}
