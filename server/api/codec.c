#include "server/api/codec.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "rpc/messages/message.h"
#include "text/data/json_scan.h"
#include "text/data/row_question.h"
#include "text/data/unread.h"

/* Below what a client takes in one message. */
enum { MAX_REPLY_BYTES = 3 << 20 };

struct nb_codec {
    nb_tokenizer *tokenizer; /* or NULL */
    nb_chat *chat;
    nb_labeller labeller;
};

nb_codec *nb_codec_open(const nb_job *job, nb_error *err)
{
    const nb_data_settings *rows = &job->settings.rows;
    nb_codec *codec = nb_alloc(1, sizeof *codec);
    codec->chat = nb_chat_new(&rows->chat, err);
    bool ok = codec->chat && nb_model_source_fetch_tokenizer(job->source, err);
    if (ok && nb_has_tokenizer(nb_model_source_tokenizer_folder(job->source))) {
        codec->tokenizer = nb_load_tokenizer_for_chat(job->source, codec->chat, err);
        ok = codec->tokenizer != NULL;
    }
    if (!ok) {
        nb_codec_free(codec);
        return NULL;
    }
    nb_tokens model_ends = {.ids = (int32_t *)job->config.end_tokens,
                            .count = (size_t)job->config.end_token_count};
    codec->labeller = (nb_labeller){
        .vocab_size = rows->grown_vocab_size, .chat = codec->chat, .train_on = rows->train_on};
    nb_labeller_take_tokenizer(&codec->labeller, codec->tokenizer, &model_ends);
    return codec;
}

void nb_codec_free(nb_codec *codec)
{
    if (!codec)
        return;
    nb_tokens_free(&codec->labeller.end_tokens);
    nb_chat_free(codec->chat);
    nb_tokenizer_free(codec->tokenizer);
    free(codec);
}

const nb_tokens *nb_codec_end_tokens(const nb_codec *codec)
{
    return &codec->labeller.end_tokens;
}

static bool check_tokenizer(const nb_codec *codec, nb_error *err)
{
    return codec->tokenizer || nb_fail(err, "the server's model has no " NB_TOKENIZER_FILE
                                            "; give tokens, and not text");
}

/* Frees the reply unless it is kept. */
static void *keep_if_small(ProtobufCMessage *reply, bool ok, nb_error *err)
{
    if (ok && (protobuf_c_message_get_packed_size(reply) <= MAX_REPLY_BYTES ||
               nb_fail(err, "the result is too long for one call; split the input")))
        return reply;
    nb_message_free(reply);
    return NULL;
}

/* -- Encoding -- */

static void *copy_bytes(const void *bytes, size_t size_bytes)
{
    return size_bytes ? memcpy(nb_alloc(size_bytes, 1), bytes, size_bytes) : NULL;
}

/* `is_target` may be NULL. */
static void add_example(Nibble__V1__EncodeReply *reply, const int32_t *tokens,
                        const char *is_target, size_t count)
{
    Nibble__V1__Encoding *example = nb_message_alloc(&nibble__v1__encoding__descriptor);
    example->n_tokens = count;
    example->tokens = copy_bytes(tokens, count * sizeof *tokens);
    if (is_target)
        example->is_target = (ProtobufCBinaryData){count, copy_bytes(is_target, count)};
    reply->examples =
        nb_realloc(reply->examples, reply->n_examples + 1, sizeof(Nibble__V1__Encoding *));
    reply->examples[reply->n_examples++] = example;
}

static bool encode_text(const nb_codec *codec, Nibble__V1__EncodeReply *reply, const char *text,
                        bool is_bare, nb_error *err)
{
    nb_tokens tokens = {0};
    bool ok = is_bare
                  ? nb_tokenizer_encode(codec->tokenizer, &tokens, text, strlen(text), false, err)
                  : nb_tokenizer_encode_text(codec->tokenizer, &tokens, text, strlen(text), err);
    add_example(reply, tokens.ids, NULL, tokens.count);
    nb_tokens_free(&tokens);
    return ok;
}

static bool encode_examples(const nb_codec *codec, Nibble__V1__EncodeReply *reply,
                            nb_data_record *record, nb_error *err)
{
    nb_row row;
    nb_labelled labelled = {0};
    const nb_encoding *all = &labelled.encoding;
    bool ok = nb_row_recognize(&row, record, true, err) && nb_row_check_unread(&row, record, err) &&
              nb_label_row(&codec->labeller, &labelled, &row, err) &&
              (all->tokens.count > 1 || nb_fail(err, "the row has nothing to train on"));
    for (size_t i = 0; ok && i < nb_encoding_example_count(all); i++) {
        size_t start = nb_encoding_start(all, i);
        add_example(reply, all->tokens.ids + start, all->is_target.data + start,
                    nb_encoding_start(all, i + 1) - start);
    }
    nb_encoding_free(&labelled.encoding);
    return ok;
}

static bool encode_prompt(const nb_codec *codec, Nibble__V1__EncodeReply *reply,
                          nb_data_record *record, nb_error *err)
{
    const nb_asking asking = {.tokenizer = codec->tokenizer,
                              .chat = codec->chat,
                              .end_tokens = &codec->labeller.end_tokens};
    nb_question question = {0};
    bool ok = nb_ask_record(&asking, &question, record, err);
    add_example(reply, question.prompt.ids, NULL, question.prompt.count);
    nb_question_free(&question);
    return ok;
}

static bool pack_row(nb_buffer *members, const char *json, nb_error *err)
{
    nb_byte_stream stream;
    size_t at = 0;
    bool ok = *json == '{' && nb_byte_stream_open_text(&stream, json, "the row", err);
    ok = ok && nb_json_pack_members(members, &stream, &at) &&
         nb_byte_stream_peek(&stream, nb_json_skip_space(&stream, at)) == NB_BYTES_END;
    if (*json == '{')
        nb_byte_stream_close(&stream);
    return ok || nb_fail(err, "the row is not one JSON object, or is nested over %d deep",
                         NB_MAX_ROW_DEPTH);
}

static bool encode_row(const nb_codec *codec, Nibble__V1__EncodeReply *reply, const char *json,
                       bool is_prompt, nb_error *err)
{
    nb_buffer members = {0};
    nb_data_record record = {0};
    bool ok = pack_row(&members, json, err);
    if (ok) {
        nb_data_record_from_members(&record, nb_slice_of_buffer(&members));
        ok = (is_prompt ? encode_prompt : encode_examples)(codec, reply, &record, err);
    }
    nb_data_record_free(&record);
    nb_buffer_free(&members);
    return ok;
}

Nibble__V1__EncodeReply *nb_codec_encode(const nb_codec *codec,
                                         const Nibble__V1__EncodeRequest *request, nb_error *err)
{
    Nibble__V1__EncodeRequest__InputCase kind = request->input_case;
    Nibble__V1__EncodeReply *reply = nb_message_alloc(&nibble__v1__encode_reply__descriptor);
    bool ok = check_tokenizer(codec, err) && (kind != NIBBLE__V1__ENCODE_REQUEST__INPUT__NOT_SET ||
                                              nb_fail(err, "give a text or a row to encode"));
    if (ok && kind == NIBBLE__V1__ENCODE_REQUEST__INPUT_TEXT)
        ok = encode_text(codec, reply, request->text, request->is_bare, err);
    else if (ok && kind == NIBBLE__V1__ENCODE_REQUEST__INPUT_ROW)
        ok = encode_row(codec, reply, request->row, false, err);
    else if (ok)
        ok = encode_row(codec, reply, request->prompt_row, true, err);
    return keep_if_small(&reply->base, ok, err);
}

/* -- Decoding -- */

/* An id past the tokenizer's last is no error, as a model with a padded vocabulary may draw it. */
static bool check_ids(const Nibble__V1__DecodeRequest *request, nb_error *err)
{
    for (size_t i = 0; i < request->n_sequences; i++)
        for (size_t t = 0; t < request->sequences[i]->n_tokens; t++)
            if (request->sequences[i]->tokens[t] < 0)
                return nb_fail(err, "%d is no token id; leave it out of what is decoded",
                               request->sequences[i]->tokens[t]);
    return true;
}

Nibble__V1__DecodeReply *nb_codec_decode(const nb_codec *codec,
                                         const Nibble__V1__DecodeRequest *request, nb_error *err)
{
    if (!check_tokenizer(codec, err) || !check_ids(request, err))
        return NULL;
    Nibble__V1__DecodeReply *reply = nb_message_alloc(&nibble__v1__decode_reply__descriptor);
    reply->texts = nb_alloc(request->n_sequences, sizeof *reply->texts);
    for (; reply->n_texts < request->n_sequences; reply->n_texts++) {
        const Nibble__V1__Encoding *sequence = request->sequences[reply->n_texts];
        nb_buffer text = {0};
        nb_tokenizer_decode(codec->tokenizer, &text, sequence->tokens, sequence->n_tokens,
                            request->skip_special_tokens);
        reply->texts[reply->n_texts] = (ProtobufCBinaryData){text.size, (uint8_t *)text.data};
    }
    return keep_if_small(&reply->base, true, err);
}
