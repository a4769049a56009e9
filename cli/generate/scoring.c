#include "cli/generate/scoring.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "cli/view/json_output.h"

/* A round is what is in memory at once, for each device. Its last replies are decoded only a few
 * at a time, which is slow, so it has many times what a device decodes together. */
enum { ROUND_ROWS = 1024, ROUND_TOKENS = 1 << 22 };

typedef struct {
    const nb_exam *exam;
    const nb_reply_rules *rules;
    const nb_chat *chat;
    bool prints_json;
    nb_reply *replies; /* of this round */
    int32_t reply_count, reported_count;
    int64_t finished_count, token_count, cut_count, match_count;
} scoring;

static void report(scoring *s, const nb_reply *reply)
{
    const nb_question *question = &reply->question;
    nb_buffer text = {0};
    nb_reply_text(&text, reply, s->rules);
    bool matches = question->has_answer &&
                   nb_question_is_answered_by(question, s->chat, nb_slice_of_buffer(&text));
    s->token_count += (int64_t)reply->tokens.count;
    s->cut_count += reply->state == NB_REPLY_CUT;
    s->match_count += matches;

    nb_progress_clear();
    if (s->prints_json) {
        json_t *line = nb_reply_json(reply, s->rules);
        if (question->has_answer)
            json_object_update_new(line, json_pack("{ss% sb}", "expected", question->expected.data,
                                                   question->expected.size, "matches", matches));
        nb_print_json(line);
    } else {
        fwrite(text.data, 1, text.size, stdout);
        putchar('\n');
    }
    fflush(stdout);
    nb_buffer_free(&text);
}

static void report_what_is_ready(void *context, nb_reply *reply)
{
    scoring *s = context;
    s->finished_count += reply->state != NB_REPLY_GROWING;
    while (s->reported_count < s->reply_count &&
           s->replies[s->reported_count].state != NB_REPLY_GROWING)
        report(s, &s->replies[s->reported_count++]);
    nb_progress("answering", (double)s->finished_count / (double)s->exam->count,
                "%" PRId64 " of %" PRId64 " rows", s->finished_count, s->exam->count);
}

static bool run_round(scoring *s, nb_exam *exam, nb_answerer *answerer, nb_error *err)
{
    const int64_t devices = answerer->backend.device_count;
    const int64_t most_rows = NB_MIN(ROUND_ROWS * devices, exam->count - s->finished_count);
    s->replies = nb_alloc((size_t)most_rows, sizeof *s->replies);
    s->reply_count = s->reported_count = 0;
    bool ok = true;
    for (int64_t tokens = 0; ok && s->reply_count < most_rows && tokens < ROUND_TOKENS * devices;) {
        nb_reply *reply = &s->replies[s->reply_count++];
        ok = nb_exam_next(exam, reply, err);
        tokens += (int64_t)reply->question.prompt.count + s->rules->max_new_tokens;
    }
    ok = ok && nb_answerer_run(answerer, s->replies, s->reply_count, report_what_is_ready, s, err);
    for (int32_t i = 0; i < s->reply_count; i++)
        nb_reply_free(&s->replies[i]);
    free(s->replies);
    return ok;
}

bool nb_score_exam(nb_exam *exam, nb_answerer *answerer, const nb_chat *chat, bool prints_json,
                   nb_error *err)
{
    scoring s = {exam, &answerer->rules, chat, .prints_json = prints_json};
    const double start_seconds = nb_now_seconds();
    while (s.finished_count < exam->count)
        if (!run_round(&s, exam, answerer, err))
            return false;
    nb_progress_clear();
    nb_log("answered %" PRId64 " row%s with %" PRId64 " token%s in %.2f s", exam->count,
           nb_plural(exam->count), s.token_count, nb_plural(s.token_count),
           nb_now_seconds() - start_seconds);
    if (s.cut_count > 0)
        nb_log("%" PRId64 " of them reached --max-new-tokens %d before an end token", s.cut_count,
               s.rules->max_new_tokens);
    const int64_t scored_count = exam->chat_count + exam->plain_count;
    if (scored_count > 0 && scored_count < exam->count)
        nb_log("%" PRId64 " of them had no answer to score against", exam->count - scored_count);
    if (scored_count > 0)
        nb_log("exact match: %" PRId64 " of %" PRId64 " (%.1f%%)", s.match_count, scored_count,
               100 * (double)s.match_count / (double)scored_count);
    else
        nb_log("no row has an answer to score against; if one should, name its column, as in "
               "--columns answer=NAME");
    return true;
}
