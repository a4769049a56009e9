#include "text/data/pair_labels.h"

#include "text/chat/answer.h"
#include "text/data/conversation.h"
#include "text/data/pairs.h"

/* Labels the first `count` answers, as rows of their own would be. */
static bool label_chat_answers(const nb_labeller *labeller, nb_labelled *answers, int count,
                               const nb_row *row, nb_error *err)
{
    nb_conversation conversations[2];
    bool ok = nb_conversations_of_pair(conversations, row, labeller->ignored_keys, err);
    for (int i = 0; ok && i < count; i++)
        ok = nb_label_conversation(labeller, &answers[i], &conversations[i], err) ||
             (!answers[i].job_is_at_fault && nb_fail_at(err, "\"%s\"", row->answer_columns[i]));
    /* In a long chat, an answer beyond the cut is not even looked for. */
    const json_t *messages = conversations[NB_CHOSEN].messages;
    if (ok && count == 2 && answers[NB_CHOSEN].encoding.tokens.count == 0 &&
        answers[NB_REJECTED].encoding.tokens.count == 0 &&
        !nb_answer_is_empty(json_array_get(messages, json_array_size(messages) - 1)))
        ok = nb_fail(err,
                     "the prompt leaves no room for the answers within %zu tokens; raise "
                     "--max-length, or remove the row",
                     nb_labeller_length_limit(labeller));
    nb_conversation_free(&conversations[NB_CHOSEN]);
    nb_conversation_free(&conversations[NB_REJECTED]);
    return ok;
}

/* Likewise. */
static bool label_token_answers(nb_labelled *answers, int count, const nb_row *row, nb_error *err)
{
    for (int i = 0; i < count; i++) {
        const char *column = row->answer_columns[i];
        const json_t *ids = json_object_get(row->answers[i], "input_ids");
        const json_t *labels = json_object_get(row->answers[i], "labels");
        if (!json_is_array(ids) || !json_is_array(labels))
            return nb_fail(err, "\"%s\" lacks a list of \"input_ids\" or of \"labels\"; give both",
                           column);
        if (!nb_label_tokens(&answers[i].encoding, ids, labels, err))
            return nb_fail_at(err, "\"%s\"", column);
    }
    return count == 1 ||
           nb_labels_make_pair(&answers[NB_CHOSEN].encoding, &answers[NB_REJECTED].encoding) ||
           nb_fail(err, "the labels of a pair must be -100 for one prompt, which both answers "
                        "share, and for nothing else; change them, or give text");
}

/* Likewise, and gives the tokens of the prompt alone. */
static bool label_plain_answers(const nb_labeller *labeller, nb_labelled *answers, int count,
                                nb_tokens *prompt_tokens, const nb_row *row, nb_error *err)
{
    nb_slice texts[] = {nb_slice_of_json(row->answers[NB_CHOSEN]),
                        nb_slice_of_json(row->answers[NB_REJECTED])};
    nb_slice prompt = nb_slice_of_json(row->prompt);
    /* What two texts share is a prompt only for comparing them. Alone, the chosen one is a text. */
    bool is_text = !row->prompt && count == 1;
    if (!row->prompt && !is_text) {
        prompt = nb_take_shared_prompt(texts);
        if (nb_slice_trim(prompt).size == 0)
            return nb_fail(err,
                           "\"%s\" and \"%s\" share no start that could be their prompt; add "
                           "\"prompt\", or name its column as in --columns question=NAME",
                           row->answer_columns[NB_CHOSEN], row->answer_columns[NB_REJECTED]);
    }
    for (int i = 0; i < count; i++)
        if (!nb_label_plain(labeller, &answers[i].encoding, prompt, texts[i], is_text, err))
            return nb_fail_at(err, "\"%s\"", row->answer_columns[i]);
    nb_tokens alone = {0};
    bool ok = nb_tokenizer_encode(labeller->tokenizer, &alone, prompt.text, prompt.size, true, err);
    for (size_t i = nb_tokenizer_count_surplus_start(labeller->tokenizer, &alone); i < alone.count;
         i++)
        nb_tokens_push(prompt_tokens, alone.ids[i]);
    nb_tokens_free(&alone);
    return ok;
}

bool nb_label_pair(const nb_labeller *labeller, nb_labelled *out, const nb_row *row, nb_error *err)
{
    out->has_preference = true;
    out->is_pair = labeller->objective != NB_OBJECTIVE_SFT;
    nb_labeller rules = *labeller;
    if (out->is_pair && rules.train_on == NB_TRAIN_ON_ALL && rules.train_on_is_inherited)
        rules.train_on = NB_TRAIN_ON_ASSISTANT;
    out->job_is_at_fault = out->is_pair && rules.train_on == NB_TRAIN_ON_ALL;
    if (out->job_is_at_fault)
        return nb_fail(err, "DPO compares only the answers of a pair, so --train-on all cannot "
                            "apply; give --train-on assistant, or --objective sft");
    nb_labelled answers[2] = {0};
    nb_tokens prompt = {0};
    int count = out->is_pair ? 2 : 1;
    bool is_plain = row->shape == NB_SHAPE_COMPLETION, ok;
    if (is_plain)
        ok = label_plain_answers(&rules, answers, count, &prompt, row, err);
    else if (row->shape == NB_SHAPE_TOKENS)
        ok = label_token_answers(answers, count, row, err);
    else
        ok = label_chat_answers(&rules, answers, count, row, err);
    out->job_is_at_fault = answers[NB_CHOSEN].job_is_at_fault;
    if (out->is_pair) {
        const nb_encoding both[] = {answers[NB_CHOSEN].encoding, answers[NB_REJECTED].encoding};
        ok = ok && nb_join_pair(&out->encoding, both, is_plain ? &prompt : NULL,
                                nb_labeller_length_limit(labeller), row->answer_columns, err);
        nb_encoding_free(&answers[NB_CHOSEN].encoding);
        nb_encoding_free(&answers[NB_REJECTED].encoding);
    } else {
        out->encoding = answers[NB_CHOSEN].encoding;
    }
    nb_tokens_free(&prompt);
    return ok;
}
