#include "cli/generate/exam.h"

#include <inttypes.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "job/data_files.h"
#include "text/data/bad_rows.h"

/* -- The temporary file: for each question a header, and then its four arrays -- */

typedef struct {
    int64_t id, is_chat, has_answer;
    size_t prompt_count, end_token_count, expected_bytes, written_bytes;
} header;

static bool write_all(FILE *file, const void *data, size_t size_bytes)
{
    return size_bytes == 0 || fwrite(data, size_bytes, 1, file) == 1;
}

static bool read_all(FILE *file, void *data, size_t size_bytes)
{
    return size_bytes == 0 || fread(data, size_bytes, 1, file) == 1;
}

static bool read_tokens(FILE *file, nb_tokens *tokens, size_t count)
{
    for (size_t i = 0; i < count; i++)
        nb_tokens_push(tokens, 0);
    return read_all(file, tokens->ids, count * sizeof *tokens->ids);
}

static bool keep(nb_exam *exam, int64_t id, const nb_question *q)
{
    const header h = {id,
                      q->is_chat,
                      q->has_answer,
                      q->prompt.count,
                      q->end_tokens.count,
                      q->expected.size,
                      q->written.size};
    exam->count++;
    exam->chat_count += q->has_answer && q->is_chat;
    exam->plain_count += q->has_answer && !q->is_chat;
    return write_all(exam->file, &h, sizeof h) &&
           write_all(exam->file, q->prompt.ids, h.prompt_count * sizeof(int32_t)) &&
           write_all(exam->file, q->end_tokens.ids, h.end_token_count * sizeof(int32_t)) &&
           write_all(exam->file, q->expected.data, h.expected_bytes) &&
           write_all(exam->file, q->written.data, h.written_bytes);
}

static bool fail_to_keep(nb_error *err)
{
    return nb_fail_errno(err, "cannot keep the prompts in a temporary file in " P_tmpdir);
}

bool nb_exam_next(nb_exam *exam, nb_reply *reply, nb_error *err)
{
    header h = {0};
    bool ok = read_all(exam->file, &h, sizeof h);
    *reply = (nb_reply){{.is_chat = h.is_chat, .has_answer = h.has_answer}, .id = h.id};
    nb_question *q = &reply->question;
    return (ok && read_tokens(exam->file, &q->prompt, h.prompt_count) &&
            read_tokens(exam->file, &q->end_tokens, h.end_token_count) &&
            read_all(exam->file, nb_buffer_extend(&q->expected, h.expected_bytes),
                     h.expected_bytes) &&
            read_all(exam->file, nb_buffer_extend(&q->written, h.written_bytes),
                     h.written_bytes)) ||
           fail_to_keep(err);
}

void nb_exam_close(nb_exam *exam)
{
    if (exam->file)
        fclose(exam->file);
}

/* -- Reading the data -- */

typedef struct {
    nb_exam *exam;
    nb_answerer *answerer;
    nb_asking asking;
    nb_columns columns;
    nb_bad_rows bad;
    int64_t row_count;
    uint32_t used_renamings;
} reading;

static bool ask(reading *r, nb_question *question, const nb_reader *reader, const nb_buffer *text,
                nb_error *err)
{
    nb_data_record record = nb_reader_record(reader, nb_slice_of_buffer(text));
    bool ok = nb_ask_record(&r->asking, question, &record, err) &&
              nb_answerer_check(r->answerer, &question->prompt, err);
    r->used_renamings |= record.renamings;
    nb_data_record_free(&record);
    return ok;
}

static bool read_file(reading *r, const char *path, nb_row_range range, nb_error *err)
{
    nb_reader *reader = nb_reader_open(path, &r->columns, err);
    if (reader)
        nb_reader_limit(reader, range);
    nb_buffer text = {0};
    bool ok = reader != NULL;
    for (; ok; r->row_count++) {
        nb_row_place place;
        nb_buffer_truncate(&text, 0);
        nb_cut cut = nb_reader_next(reader, &text, &place, err);
        ok = cut != NB_CUT_FAULT;
        if (cut == NB_CUT_END || !ok)
            break;
        nb_question question = {0};
        if (cut == NB_CUT_ROW && ask(r, &question, reader, &text, err))
            ok = keep(r->exam, r->row_count, &question) || fail_to_keep(err);
        else
            nb_bad_rows_add(&r->bad, path, place, r->row_count, err->message);
        nb_question_free(&question);
        nb_progress("reading data", nb_reader_fraction(reader), "%" PRId64 " rows", r->row_count);
    }
    nb_progress_clear();
    if (ok)
        nb_reader_report(reader);
    nb_buffer_free(&text);
    nb_reader_free(reader);
    return ok;
}

static bool judge_rows(reading *r, bool skips_bad_rows, nb_error *err)
{
    const int64_t bad_count = r->bad.count;
    if (r->row_count == 0)
        return nb_fail(err, "--data has no rows");
    if (!nb_columns_check_used(&r->columns, r->used_renamings, err))
        return false;
    if (bad_count > 1 || skips_bad_rows)
        nb_bad_rows_log(&r->bad);
    if (bad_count > 0 && r->exam->count == 0)
        return nb_fail(err, "%.900s (no row is good)", r->bad.messages[0]);
    if (bad_count > 0 && !skips_bad_rows)
        return nb_fail(err, "%.900s (--skip-bad-rows drops the %" PRId64 " bad row%s)",
                       r->bad.messages[0], bad_count, nb_plural(bad_count));
    if (bad_count > 0)
        nb_log("%" PRId64 " bad row%s will get no answer", bad_count, nb_plural(bad_count));
    return true;
}

bool nb_exam_read(nb_exam *exam, nb_list names, const nb_data_settings *settings, nb_asking asking,
                  nb_answerer *answerer, nb_error *err)
{
    reading r = {exam, answerer, .asking = asking};
    nb_data_parts parts = {0};
    bool ok = nb_columns_parse(&r.columns, settings->columns, err) &&
              nb_find_data_parts(&parts, names, settings->columns, true, NULL, err) &&
              ((exam->file = tmpfile()) || fail_to_keep(err));
    json_t *ignored_keys = nb_columns_ignored_keys(&r.columns);
    r.asking.ignored_keys = ignored_keys;
    for (size_t i = 0; ok && i < parts.paths.count; i++)
        ok = read_file(&r, parts.paths.items[i], parts.ranges[i], err);
    ok = ok && judge_rows(&r, settings->skip_bad_rows, err) &&
         (fseek(exam->file, 0, SEEK_SET) == 0 || fail_to_keep(err));
    json_decref(ignored_keys);
    nb_bad_rows_free(&r.bad);
    nb_data_parts_free(&parts);
    return ok;
}
