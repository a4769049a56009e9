#include "text/data/labels.h"

#include "text/data/conversation.h"
#include "text/data/pair_labels.h"

static bool label_chat(const nb_labeller *labeller, nb_labelled *out, const nb_row *row,
                       nb_error *err)
{
    nb_conversation conversation;
    bool ok = nb_conversation_of_row(&conversation, row, labeller->ignored_keys, err) &&
              nb_label_conversation(labeller, out, &conversation, err);
    nb_conversation_free(&conversation);
    return ok;
}

static bool check_ids(const nb_labeller *labeller, const nb_tokens *tokens, const nb_row *row,
                      nb_error *err)
{
    for (size_t i = 0; labeller->vocab_size > 0 && i < tokens->count; i++) {
        if (tokens->ids[i] < labeller->vocab_size)
            continue;
        if (row->shape == NB_SHAPE_TOKENS)
            return nb_fail(err,
                           "\"input_ids\"[%zu] is %d, but the model has %d tokens; tokenize the "
                           "data with this model's tokenizer",
                           i, tokens->ids[i], labeller->vocab_size);
        return nb_fail(err,
                       "the tokenizer gives the id %d, but the model has %d tokens and is never "
                       "resized; use the model's own tokenizer, without new tokens",
                       tokens->ids[i], labeller->vocab_size);
    }
    return true;
}

static bool label_by_shape(const nb_labeller *labeller, nb_labelled *out, const nb_row *row,
                           nb_error *err)
{
    bool has_preference = row->answers[NB_CHOSEN] != NULL, is_chat = nb_shape_is_chat(row->shape);
    if (labeller->objective == NB_OBJECTIVE_DPO && !has_preference)
        return nb_fail(err,
                       "the row is no preference pair, which DPO needs; give it \"chosen\" and "
                       "\"rejected\", or name them as in --columns chosen=NAME,rejected=NAME");
    if (row->shape == NB_SHAPE_TOKENS)
        return has_preference ? nb_label_pair(labeller, out, row, err)
                              : nb_label_tokens(&out->encoding, row->input_ids, row->labels, err);
    out->job_is_at_fault = !is_chat && labeller->end_token < 0;
    if (out->job_is_at_fault)
        return nb_fail(err, "the model names no end token; set eos_token in tokenizer_config.json");
    if (has_preference)
        return nb_label_pair(labeller, out, row, err);
    if (is_chat)
        return label_chat(labeller, out, row, err);
    return nb_label_plain(labeller, &out->encoding, nb_slice_of_json(row->prompt),
                          nb_slice_of_json(row->text ? row->text : row->completion),
                          row->text != NULL, err) ||
           nb_fail_at(err, "%s", row->text ? "\"text\"" : "\"prompt\" and \"completion\"");
}

bool nb_row_needs_tokenizer(const nb_row *row)
{
    return row->shape != NB_SHAPE_TOKENS;
}

bool nb_label_row(const nb_labeller *labeller, nb_labelled *out, const nb_row *row, nb_error *err)
{
    out->shape = row->shape;
    nb_encoding *encoding = &out->encoding;
    if (!label_by_shape(labeller, out, row, err) ||
        !check_ids(labeller, &encoding->tokens, row, err))
        return false;
    for (size_t i = 0; encoding->tokens.count > 0 && i < nb_encoding_example_count(encoding); i++)
        encoding->is_target.data[nb_encoding_start(encoding, i)] = 0;
    return true;
}
