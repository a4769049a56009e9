/* What rows of chats become. In expected texts, what is between { and } is trained. */
#include <stdlib.h>

#include "base/memory.h"
#include "fixture.h"

#define OPEN_TURN "{% for m in messages %}{{ m.role }}>"
#define CLOSE_TURN "</s>;{% endfor %}{% if add_generation_prompt %}assistant>{% endif %}"
#define PLAIN OPEN_TURN "{{ m.content }}" CLOSE_TURN
#define WITH_TOOLS                                                                      \
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" OPEN_TURN            \
    "{{ m.content }}{% if 'tool_calls' in m %}call{% for c in m.tool_calls %} {{ "      \
    "c.function.name }}{{ c.function.arguments.values() | list }}{% endfor %}{% endif " \
    "%}" CLOSE_TURN
/* Like Qwen3's, it keeps only the last answer's reasoning, and its prompt opens some. */
#define REWRITING                                                                              \
    OPEN_TURN "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif " \
              "%}{{ m.content }}" CLOSE_TURN "{% if add_generation_prompt %}({% endif %}"

#define USER(text) "{'role': 'user', 'content': '" text "'}"
#define ANSWER(text) "{'role': 'assistant', 'content': '" text "'}"
#define CHAT(messages) "{'messages': [" messages "]}"
#define EXCHANGE CHAT(USER("q") "," ANSWER("a"))
#define EXCHANGED "user>q</s>;assistant>{a</s>};"

typedef struct {
    const char *template; /* the model's; NULL leaves its files alone */
    nb_chat_settings settings;
    nb_train_on train_on;
    tokenizer_family family;
    const char *config; /* a tokenizer_config.json in place of the fixture's */
    int32_t max_length;
} setup;

static void describe(nb_buffer *text, const nb_tokenizer *tokenizer, nb_example example)
{
    for (int32_t start = 0, end = 1; end <= example.length; end++) {
        if (end < example.length && example.is_target[end] == example.is_target[start])
            continue;
        nb_buffer_append_text(text, example.is_target[start] ? "{" : "");
        nb_tokenizer_decode(tokenizer, text, example.tokens + start, (size_t)(end - start), false);
        nb_buffer_append_text(text, example.is_target[start] ? "}" : "");
        start = end;
    }
}

static nb_chat *bind_chat(const setup *s, const nb_tokenizer *tokenizer, nb_error *err)
{
    if (s->template)
        nb_test_write("chat_template.jinja", s->template);
    if (s->config)
        write_json_text("tokenizer_config.json", s->config);
    nb_chat *chat = nb_chat_new(&s->settings, err);
    if (chat)
        nb_chat_bind(chat, ".", tokenizer);
    return chat;
}

/* The row's examples, with | between, or its refusal, which the caller frees. */
static char *outcome_of(const setup *s, const char *row)
{
    nb_tokenizer *tokenizer = load_tokenizer(s->family, "{}");
    nb_error err;
    nb_chat *chat = bind_chat(s, tokenizer, &err);
    nb_dataset_options options = data_options(tokenizer);
    options.chat = chat;
    options.train_on = s->train_on;
    options.max_length = s->max_length ? s->max_length : options.max_length;
    nb_dataset *dataset = chat ? load_rows(&options, row, &err) : NULL;
    nb_buffer text = {0};
    for (int64_t i = 0; dataset && i < nb_dataset_count(dataset).example_count; i++) {
        nb_buffer_append_text(&text, i > 0 ? "|" : "");
        describe(&text, tokenizer, nb_dataset_example(dataset, i));
    }
    if (!dataset)
        nb_buffer_append_text(&text, err.message);
    nb_dataset_free(dataset);
    nb_chat_free(chat);
    nb_tokenizer_free(tokenizer);
    return text.data;
}

static void check_row(setup s, const char *row, const char *expected)
{
    char *outcome = outcome_of(&s, row);
    ck_assert_str_eq(outcome, expected);
    free(outcome);
}

static void check_refused(setup s, const char *row, const char *words)
{
    char *outcome = outcome_of(&s, row);
    ck_assert_msg(strstr(outcome, words), "\"%s\" does not say \"%s\"", outcome, words);
    free(outcome);
}

static setup with(const char *template)
{
    return (setup){.template = template};
}

/* -- Shapes -- */

#define SYSTEM_EXCHANGED "system>s</s>;" EXCHANGED
#define TWO_EXCHANGED "user>p</s>;assistant>{b</s>};" EXCHANGED

static const struct {
    const char *row, *expected;
} shapes[] = {
    {EXCHANGE, EXCHANGED},
    {CHAT("{'Role': 'USER', 'CONTENT': 'q'}, {'ROLE': 'Assistant', 'Content': 'a', 'id': 7}"),
     EXCHANGED},
    {CHAT("{'role': 'developer', 'content': 's'}," USER("q") "," ANSWER("a")), SYSTEM_EXCHANGED},
    {CHAT("{'role': 'user', 'content': [{'type': 'text', 'text': ''}, 'q']},"
          "{'role': 'assistant', 'content': [{'Type': 'text', 'Text': 'a'}]}"),
     EXCHANGED},
    {"{'messages': '[{\\'role\\': \\'user\\', \\'content\\': \\'q\\'},"
     " {\\'role\\': \\'assistant\\', \\'content\\': \\'a\\'}]', 'tools': '', 'system': ''}",
     EXCHANGED},
    {CHAT("'{\\'role\\': \\'user\\', \\'content\\': \\'q\\'}'," ANSWER("a")), EXCHANGED},
    {CHAT("{'role': 'user', 'content': [{'type': 'text', 'value': 'q'}], 'loss_weight': 0.0},"
          "{'role': 'assistant', 'content': [{'type': 'output_text', 'text': 'a'}]}"),
     EXCHANGED},
    {"{'question': null, 'answer': null, 'text': 'xy'}", "x{y</s>}"},
    {"{'prompt': 'x', 'text': 'y', 'messages': [" USER("q") "," ANSWER("a") "]}", EXCHANGED},
    {"{'system': 's', 'conversations': [{'from': 'human', 'value': 'q'},"
     " {'From': 'GPT', 'Value': 'a'}]}",
     SYSTEM_EXCHANGED},
    {"{'system': 's', 'conversation': [{'from': 'system', 'value': 's'}," USER("q") "," ANSWER(
         "a") "]}",
     SYSTEM_EXCHANGED},
    {"{'instruction': 'q', 'input': '', 'output': 'a', 'text': 'x'}", EXCHANGED},
    {"{'instruction': 'q', 'input': null, 'output': 'a', 'system': 's'}", SYSTEM_EXCHANGED},
    {"{'instruction': 'q', 'input': 'i', 'output': 'a'}", "user>q\n\ni</s>;assistant>{a</s>};"},
    {"{'instruction': 'q', 'context': 'i', 'response': 'a'}", "user>q\n\ni</s>;assistant>{a</s>};"},
    {"{'instruction': '', 'input': 'q', 'output': 'a'}", EXCHANGED},
    {"{'instruction': 'q', 'output': 'a', 'history': [['p', 'b']]}", TWO_EXCHANGED},
    {"{'question': 'q', 'answer': 'a'}", EXCHANGED},
    {"{'question': 'q', 'answer': -18}", "user>q</s>;assistant>{-18</s>};"},
    {"{'system_prompt': 's', 'question': 'q', 'response': 'a'}", SYSTEM_EXCHANGED},
    {"{'prompt': 'q', 'response': 'a'}", EXCHANGED},
    {"{'input': 'q', 'output': 'a'}", EXCHANGED},
    {"{'prompt': [" USER("q") "], 'completion': 'a'}", EXCHANGED},
    {"{'prompt': 'q', 'completion': [" ANSWER("a") "]}", EXCHANGED},
    {"{'prompt': [" USER("p") "," ANSWER("b") "," USER("q") "], 'completion': [" ANSWER("a") "]}",
     "user>p</s>;assistant>b</s>;" EXCHANGED},
};

START_TEST(every_shape_becomes_the_same_kind_of_chat)
{
    check_row(with(PLAIN), shapes[_i].row, shapes[_i].expected);
}
END_TEST

static const struct {
    const char *row, *words;
} bad_rows[] = {
    {CHAT(""), "\"messages\" is empty"},
    {"{'messages': null}", "\"messages\" is null"},
    {"{'messages': 'hello'}", "\"messages\" is a string that is not JSON"},
    {"{'conversations': {}}", "\"conversations\" is an object; make it a list"},
    {CHAT("'q'"), "\"messages\", message 1: it is a string"},
    {CHAT("{'content': 'q'}"), "\"messages\", message 1: \"role\" is missing"},
    {CHAT(USER("q") ", {'role': 'assistant', 'content': null}"),
     "\"messages\", message 2: \"content\" is missing or null"},
    {CHAT("{'role': 'user', 'content': true}"), "message 1: \"content\" is true or false"},
    {CHAT("{'role': 'user', 'content': [{'type': 'image_url', 'image_url': 'x'}]}"),
     "message 1: \"content\"[0] is not text but image_url"},
    {CHAT("{'role': 'assistant', 'content': 'a', 'weight': 0.5}"), "\"weight\" is neither 0 nor 1"},
    {CHAT("{'role': 'user', 'content': [{'type': 'image_url', 'value': 'x.png'}]}"),
     "\"content\"[0] is not text but image_url"},
    {CHAT("{'role': 'user', 'content': [{'type': 'text'}]}"), "\"content\"[0] has no string"},
    {CHAT("{'role': 'assistant', 'content': [{'text': 'a', 'train': false}]}"), "trained whole"},
    {CHAT("{'from': 'gpt', 'value': 'a', 'train_detail': [{'train': false}]}"), "trained whole"},
    {CHAT(
         "{'role': 'assistant', 'reasoning': 'x', 'content': [{'type': 'thinking', 'text': 'y'}]}"),
     "keep one"},
    {"{'instruction': 'q', 'output': null, 'text': 'q: '}", "\"output\" is null"},
    {"{'prompt': 'q', 'completion': null, 'text': 'q: '}", "\"completion\" is null"},
    {CHAT("{'role': 'assistant', 'reasoning_content': 1}"), "\"reasoning_content\" is a number"},
    {CHAT("{'role': 'assistant', 'tool_calls': [{'function': {}}]}"), "call has no \"name\""},
    {CHAT("{'role': 'assistant', 'tool_calls': [{'name': 'f', 'arguments': '{x'}]}"),
     "\"arguments\" is a string that is not JSON"},
    {"{'question': 'q', 'answer': 'a', 'tools': [1]}", "\"tools\"[0] is not an object"},
    {"{'question': 'q', 'answer': null}", "\"answer\" is null"},
    {"{'question': 'q', 'answer': 2.50}", "\"answer\" is a number; make it a string"},
    {"{'instruction': 'q', 'input': [1], 'output': 'a'}", "\"input\" is a list"},
    {"{'instruction': 'q', 'output': 'a', 'history': ['p']}", "\"history\"[0] is not two strings"},
    {"{'frage': 'q'}", "--columns"},
};

START_TEST(a_bad_chat_is_refused_by_line_message_and_field)
{
    check_refused(with(PLAIN), bad_rows[_i].row, "data.jsonl, line 1: ");
    check_refused(with(PLAIN), bad_rows[_i].row, bad_rows[_i].words);
}
END_TEST

/* -- Masks -- */

#define THREE_ANSWERS                                                                             \
    CHAT(USER("a") "," ANSWER("a") "," USER("user>") "," ANSWER("") "," USER("q") "," ANSWER(" b" \
                                                                                             " "))

START_TEST(each_answer_and_its_end_token_is_trained)
{
    check_row(with(PLAIN), THREE_ANSWERS,
              "user>a</s>;assistant>{a</s>};user>user></s>;assistant></s>;"
              "user>q</s>;assistant>{ b </s>};");
    check_row(with(PLAIN), CHAT(ANSWER("x") "," USER("q") "," ANSWER("a") "," USER("z")),
              "assistant>x</s>;" EXCHANGED "user>z</s>;");
    /* The characters with which turns are found. */
    check_row(with(PLAIN), CHAT(USER("\U000f0001") "," ANSWER("\U000f0000")),
              "user>\U000f0001</s>;assistant>{\U000f0000</s>};");
}
END_TEST

START_TEST(a_template_may_rewrite_earlier_turns)
{
    check_row(
        with(REWRITING),
        CHAT(USER("p") ", {'role': 'assistant', 'content': 'b', 'reasoning_content': 'x'}," USER(
            "q") ", {'role': 'assistant', 'content': 'a', 'Thinking': 'y'}"),
        "user>p</s>;assistant>({x)b</s>}|user>p</s>;assistant>b</s>;user>q</s>;assistant>({y)a</"
        "s>};");
}
END_TEST

START_TEST(parts_of_reasoning_are_no_part_of_the_answer)
{
    check_row(
        with(REWRITING),
        CHAT(USER("q") ", {'role': 'assistant', 'content': [{'type': 'reasoning', 'text': 'x'},"
                       " {'type': 'thinking', 'thinking': 'y'}, {'type': 'text', 'text': 'a'}]}"),
        "user>q</s>;assistant>({xy)a</s>};");
}
END_TEST

START_TEST(what_cannot_be_masked_is_refused)
{
    check_refused(with(OPEN_TURN "{{ m.content if m.role != 'system' }}" CLOSE_TURN),
                  "{'system': 's', 'question': 'q', 'answer': 'a'}",
                  "drops the content of message 1 (system)");
    check_refused(with(OPEN_TURN "{{ m.content | length }}" CLOSE_TURN), EXCHANGE, "rewrites");
    check_refused(with("{% for m in messages %}{{ m.content }};{% endfor %}"), EXCHANGE,
                  "would not learn to stop");
    check_refused(with("{{ raise_exception('roles must alternate') }}"), EXCHANGE,
                  "line 1: the chat template refuses the messages: roles must alternate; change "
                  "the messages");
}
END_TEST

START_TEST(an_answer_of_weight_zero_is_only_context)
{
    const char *expected = "user>p</s>;assistant>b</s>;" EXCHANGED;
    check_row(with(PLAIN),
              CHAT(USER("p") ", {'role': 'assistant', 'content': 'b', 'weight': 0}," USER(
                  "q") ", {'role': 'assistant', 'content': 'a', 'weight': 1.0}"),
              expected);
    check_row(with(PLAIN),
              "{'system': 's', 'conversations': [" USER("p") ", {'from': 'gpt', 'value': 'b', "
                                                             "'train': false}," USER(
                                                                 "q") "," ANSWER("a") "]}",
              "system>s</s>;user>p</s>;assistant>b</s>;" EXCHANGED);
    const char *const keys[] = {"loss_weight", "loss", "training"};
    for (size_t i = 0; i < NB_COUNT(keys); i++) {
        char *row =
            nb_format(CHAT(USER("p") ", {'role': 'assistant', 'content': 'b', '%s': 0}," USER(
                          "q") "," ANSWER("a")),
                      keys[i]);
        check_row(with(PLAIN), row, expected);
        free(row);
    }
}
END_TEST

START_TEST(train_on_all_trains_all_but_the_first_token)
{
    setup all = {.template = PLAIN, .train_on = NB_TRAIN_ON_ALL};
    check_row(all, EXCHANGE, "u{ser>q</s>;assistant>a</s>;}");
    check_row(all, "{'prompt': 'pq', 'completion': 'x'}", "p{qx</s>}");
    check_row(all, "{'input_ids': [1, 2, 1], 'labels': [-100, -100, 1]}", "<s></s>{<s>}");
}
END_TEST

START_TEST(the_start_token_is_the_templates_alone)
{
    setup s = {.template = "{{ bos_token }}{% for m in messages %}{{ m.content }}</s>{% endfor %}",
               .family = BYTE_FALLBACK,
               .config = "{'bos_token': {'content': '<s>'}}"};
    check_row(s, EXCHANGE, "<s> q</s>{a</s>}");

    nb_tokenizer *tokenizer = load_tokenizer(s.family, "{}");
    nb_error err;
    nb_chat *chat = bind_chat(&s, tokenizer, &err);
    nb_tokens tokens = {0}, ends = {0};
    ASSERT_OK(nb_chat_encode_prompt(chat, &tokens, &ends, "x", "a", &err), err);
    ck_assert_str_eq(spell(tokens.ids, NULL, tokens.count), "<s>|▁|x|</s>|▁a|</s>");
    ck_assert_str_eq(spell(ends.ids, NULL, ends.count), "</s>");
    nb_tokens_free(&ends);
    nb_tokens_free(&tokens);
    nb_chat_free(chat);
    nb_tokenizer_free(tokenizer);
}
END_TEST

/* Each turn costs a rendering. The last would be refused if it were looked for. */
START_TEST(turns_past_the_cut_are_not_looked_for)
{
    const char *template =
        OPEN_TURN "{{ m.content }}{{ '</s>' if 'z' not in m.content }};{% endfor %}"
                  "{% if add_generation_prompt %}assistant>{% endif %}";
    const char *const repeated[] = {USER("q") "," ANSWER("a") ",", USER("q") ","};
    nb_buffer row = {0};
    nb_buffer_append_text(&row, "{'messages': [" USER("q") "," ANSWER("a") ",");
    for (int i = 0; i < 100; i++)
        nb_buffer_append_text(&row, repeated[_i]);
    nb_buffer_append_text(&row, ANSWER("a") "," ANSWER("z") "]}");
    check_refused((setup){.template = template, .max_length = 4096}, row.data,
                  "no turn of its own");
    check_row((setup){.template = template, .max_length = 61}, row.data,
              _i == 0 ? EXCHANGED EXCHANGED "user>q</s>;assistant>{a}"
                      : EXCHANGED "user>q</s>;user>q</s>;user>q</s>;user>q</s>;user>q</s>;");
    nb_buffer_free(&row);
}
END_TEST

#define TOOL "{'type': 'function', 'function': {'name': 'f'}}"
#define CALLING(call) \
    "[" USER("q") "," call ", {'role': 'tool', 'content': {'x': 0.1}}," ANSWER("a") "]"

static const char *const tool_rows[] = {
    "{'tools': [" TOOL
    "], 'messages': " CALLING("{'role': 'assistant', 'tool_calls': [{'name': 'f',"
                              " 'arguments': '\\'{\\\\\\'x\\\\\\': 2.0}\\''}]}") "}",
    "{'tools': [" TOOL "], 'messages': " CALLING(
        "{'role': 'assistant', 'content': [{'type': 'tool_call',"
        " 'value': '{\\'name\\': \\'f\\', \\'arguments\\': {\\'x\\': 2.0}}'}]}") "}",
    "{'tools': [" TOOL "], 'messages': " CALLING(
        "{'role': 'assistant', 'content': null, 'tool_calls': [{'id': 'c', 'type': 'function',"
        " 'function': {'name': 'f', 'arguments': '{\\'x\\': 2.0}'}}]}") "}",
    "{'tools': [" TOOL "], 'messages': " CALLING(
        "{'role': 'assistant', 'Tool_Calls': [{'Name': 'f', 'Arguments': {'x': 2.0}}]}") "}",
    "{'functions': [{'name': 'f'}], 'messages': " CALLING(
        "{'role': 'assistant', 'tool_calls': null,"
        " 'function_call': {'name': 'f', 'arguments': {'x': 2.0}}}") "}",
    "{'tools': '[{\\'name\\': \\'f\\'}]', 'conversations': " CALLING(
        "{'from': 'function_call',"
        " 'value': '{\\'name\\': \\'f\\', \\'arguments\\': {\\'x\\': 2.0}}'}") "}",
};

START_TEST(a_tool_call_is_rendered_with_its_tools_and_trained)
{
    check_row(with(WITH_TOOLS), tool_rows[_i],
              "f;user>q</s>;assistant>{call f[2.0]</s>};tool>{\"x\": 0.1}</s>;assistant>{a</s>};");
}
END_TEST

START_TEST(a_tool_call_never_vanishes_or_appears)
{
    const char *row = CHAT(USER("q") ", {'role': 'assistant', 'tool_calls': [{'name': 'add'}]}");
    check_refused(with(PLAIN), row, "drops the tool call of message 2");
    check_refused((setup){.template = PLAIN, .train_on = NB_TRAIN_ON_ALL}, row, "drops the tool");
    row = CHAT(
        USER("q") ", {'role': 'assistant', 'content': 'I add', 'tool_calls': [{'name': 'add'}]}");
    check_refused(with(PLAIN), row, "drops the tool call of message 2");
    check_refused(
        with(OPEN_TURN
             "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}" CLOSE_TURN),
        CHAT(USER("q") ", {'role': 'assistant', 'tool_calls': [{'name': 'f'}]}," USER(
            "q") ", {'role': 'assistant', 'tool_calls': [{'name': 'f'}, {'name': 'f'}]}"),
        "drops the tool call of message 4");
    check_row(with(WITH_TOOLS),
              CHAT("{'role': 'user', 'content': 'q', 'tool_calls': null},"
                   "{'role': 'assistant', 'content': 'a', 'tool_calls': []}"),
              EXCHANGED);
}
END_TEST

#define CALL(id) "{'name': 'f', 'id': " id "}"
#define RESULT(id) "{'role': 'tool', 'content': 'r', 'tool_call_id': " id "}"
#define TWO_CALLS(first, second, first_result, second_result)                      \
    CHAT(USER("q") ", {'role': 'assistant', 'tool_calls': [" CALL(first) "," CALL( \
        second) "]}," RESULT(first_result) "," RESULT(second_result))
/* A result shows which of the calls it answers. */
#define WITH_IDS(check)                                                                           \
    "{% set ids = (messages[1].tool_calls if messages[1:] else []) | map(attribute='id') | list " \
    "%}" OPEN_TURN "{{ m.content }}{% for c in m.tool_calls %}" check                             \
    "{{ c.function.name }}{{ c.id | length }}{% endfor %}"                                        \
    "{{ ids.index(m.tool_call_id) if m.role == 'tool' }}" CLOSE_TURN

START_TEST(ids_are_shortened_only_for_a_template_that_demands_it)
{
    setup strict = with(WITH_IDS("{{ raise_exception('id') if c.id | length != 9 }}"));
    const char *crossed = TWO_CALLS("'call_a'", "'123456789'", "'123456789'", "'call_a'");
    const char *in_order = "user>q</s>;assistant>{f9f9</s>};tool>r0</s>;tool>r1</s>;";
    check_row(strict, crossed, "user>q</s>;assistant>{f9f9</s>};tool>r1</s>;tool>r0</s>;");
    check_row(strict, TWO_CALLS("null", "null", "null", "null"), in_order);
    check_row(strict, TWO_CALLS("'a'", "'b'", "null", "null"), in_order);
    check_row(strict, TWO_CALLS("null", "null", "'a'", "'b'"), in_order);
    check_row(with(WITH_IDS("")), crossed,
              "user>q</s>;assistant>{f6f9</s>};tool>r1</s>;tool>r0</s>;");
}
END_TEST

START_TEST(a_system_message_goes_where_the_templates_prompt_has_it)
{
    /* Like Mistral's, it has the system message only if the user's comes last. */
    const char *template =
        "{% for m in messages if m.role != 'system' %}{{ m.role }}>"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}" CLOSE_TURN;
    check_row(with(template),
              "{'system': 's', 'instruction': 'q', 'output': 'a', 'history': [['p', 'b']]}",
              "user>s\n\np</s>;assistant>{b</s>}|"
              "user>p</s>;assistant>b</s>;user>s\n\nq</s>;assistant>{a</s>};");
}
END_TEST

/* -- The habits of published templates -- */

#define CALLER(members) "{'role': 'assistant', 'tool_calls': [{'name': 'f'}]" members "}"
#define REASONER(content) \
    "{'role': 'assistant', 'reasoning_content': 'x', 'content': '" content "'}"
#define TOOL_SAYS(text) "{'role': 'tool', 'content': '" text "'}"
#define NAMES \
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments or '' }}{% endfor %}"

/* Like Gemma 4's. Results are inside the model's turn, which stops at the <s> before them, and the
 * text of a call comes after them. Its prompt may then open a reasoning. */
#define INLINE_RESULTS                                                                            \
    "{% set ns = namespace(role='') %}{% for m in messages if m.role != 'tool' %}"                \
    "{% set later = messages[messages.index(m) + 1:] %}"                                          \
    "{% set results = m.tool_responses or later[:1] | selectattr('role', '==', 'tool') | list %}" \
    "{{ m.role ~ '>' if m.role != ns.role }}{% set ns.role = m.role %}"                           \
    "{% if m.reasoning_content %}({{ m.reasoning_content }} ){% endif %}" NAMES                   \
    "{% for r in results %}<s>{{ r.content }}]{% endfor %}{{ m.content }}"                        \
    "{% if m.tool_calls and not results %}<s>{% elif not results or (m.content and not "          \
    "later[1:]) "                                                                                 \
    "%}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}"                                 \
    "{{ 'assistant>' if ns.role == 'user' else '(' if thinks }}{% endif %}"

START_TEST(results_inside_the_models_turn_are_not_trained)
{
    const char *expected = "user>q</s>assistant>{f<s>}r]{a</s>}";
    check_row(with(INLINE_RESULTS),
              CHAT(USER("q") "," CALLER("") "," TOOL_SAYS("r") "," ANSWER("a")), expected);
    const char *own_results =
        CHAT(USER("q") "," CALLER(", 'tool_responses': [{'content': 'r'}], 'content': 'a'"));
    check_row(with(INLINE_RESULTS), own_results, expected);
    check_refused(with(WITH_TOOLS), own_results, "ignores \"tool_responses\" of message 2");
    check_refused(with(INLINE_RESULTS),
                  CHAT(USER("q") ", {'role': 'assistant', 'content': 'a', 'tool_responses': [{}]}"),
                  "has no \"tool_calls\" beside it");
}
END_TEST

START_TEST(text_that_a_template_moves_past_the_results_is_trained_with_its_call)
{
    check_row(with(INLINE_RESULTS),
              CHAT(USER("q") "," CALLER(", 'content': 't'") "," TOOL_SAYS("r") "," ANSWER("a")),
              "user>q</s>assistant>{ft<s>}|user>q</s>assistant>f<s>r]t</s>{a</s>}");
    /* An empty result has no mark that would give it away. */
    check_row(with(INLINE_RESULTS),
              CHAT(USER("q") "," CALLER(", 'content': 't'") "," TOOL_SAYS("") "," CALLER(
                  ", 'weight': 0")),
              "user>q</s>assistant>{ft<s>}");
}
END_TEST

START_TEST(a_reasoning_that_the_prompt_opens_is_closed_by_the_templates_own_tag)
{
    setup s = {.template = INLINE_RESULTS, .settings.variables = NB_LIST("thinks=true")};
#define CALLED USER("q") "," CALLER(", 'weight': 0") "," TOOL_SAYS("r") ","
    check_row(s, CHAT(CALLED REASONER("a")), "user>q</s>assistant>f<s>r]({x )a</s>}");
    check_row(s, CHAT(CALLED ANSWER("a")), "user>q</s>assistant>f<s>r]({)a</s>}");
}
END_TEST

/* Like gpt-oss's. Only the last answer ends in the end token. What comes with a call is its
 * reasoning, which goes once there is an answer. */
#define CHANNELS                                                                         \
    "{% for m in messages %}{{ m.role }}>{% if m.tool_calls %}"                          \
    "{% if not messages[loop.index:] | selectattr('role', '==', 'assistant') | list %}"  \
    "{{ m.content or m.thinking }};{% endif %}" NAMES "<s>"                              \
    "{% elif m.role == 'assistant' and loop.last %}{{ m.thinking }};{{ m.content }}</s>" \
    "{% else %}{{ m.content }};{% endif %}{% endfor %}{{ 'assistant>' if add_generation_prompt }}"

START_TEST(each_answer_is_trained_as_the_last_if_only_that_one_stops)
{
    check_row(with(CHANNELS), CHAT(USER("p") "," REASONER("b") "," USER("q") "," ANSWER("a")),
              "user>p;assistant>{x;b</s>}|user>p;assistant>b;user>q;assistant>{;a</s>}");
}
END_TEST

START_TEST(what_a_finished_chat_hides_of_a_call_is_still_trained)
{
    const char *expected =
        "user>q;assistant>{x;f<s>}|user>q;assistant>x;f<s>tool>r;assistant>{;a</s>}";
    check_row(with(CHANNELS),
              CHAT(USER("q") "," CALLER(", 'thinking': 'x'") "," TOOL_SAYS("r") "," ANSWER("a")),
              expected);
    check_row(with(CHANNELS),
              CHAT(USER("q") "," CALLER(", 'content': 'x'") "," TOOL_SAYS("r") "," ANSWER("a")),
              expected);
}
END_TEST

START_TEST(reasoning_is_a_part_of_the_content_for_a_template_that_takes_no_other)
{
    const char *template =
        OPEN_TURN "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
                  "{{ '[' ~ p.thinking ~ ']' if p.type == 'thinking' else p.text }}{% endfor %}{% "
                  "endif %}" CLOSE_TURN;
    check_row(with(template), CHAT(USER("q") "," REASONER("a")),
              "user>q</s>;assistant>{[x]a</s>};");
    check_refused(with(PLAIN), CHAT(USER("q") "," REASONER("a")),
                  "drops the reasoning of message 2");
}
END_TEST

START_TEST(a_call_may_follow_its_reasoning_with_no_text_between)
{
    const char *template = OPEN_TURN
        "{{ m.content }}{{ '+' if m.tool_calls and m.content.split('</think>')[-1] }}" NAMES
            CLOSE_TURN;
    check_row(with(template), CHAT(USER("q") "," CALLER(", 'content': '<think>x</think>'")),
              "user>q</s>;assistant>{<think>x</think>f</s>};");
}
END_TEST

START_TEST(a_reasoning_gets_one_pair_of_tags)
{
    const char *template = OPEN_TURN "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content "
                                     "}}</think>{% endif %}{{ m.content }}" CLOSE_TURN;
    check_row(with(template), CHAT(USER("q") "," ANSWER("<think> x </think> a")),
              "user>q</s>;assistant>{<think>x</think>a</s>};");
    check_refused(with(template), CHAT(USER("q") "," ANSWER("b<think>x</think>a")),
                  "close its reasoning twice");
}
END_TEST

/* -- Templates and variables -- */

START_TEST(the_date_is_fixed)
{
    check_row(with("{{ strftime_now('%d %B %Y %H:%M') }};" PLAIN), EXCHANGE,
              "26 July 2024 00:00;" EXCHANGED);
}
END_TEST

#define COUNTING "{{ tools | length if tools }}" PLAIN
#define WITH_A_TOOL "{'question': 'q', 'answer': 'a', 'tools': [" TOOL "]}"

START_TEST(a_template_comes_from_the_user_or_a_file_or_the_config)
{
    setup s = {0};
    check_refused(s, EXCHANGE, "the model has no chat template");
    write_json_text("chat_template.json", "{'chat_template': 'processor;" PLAIN "'}");
    check_row(s, EXCHANGE, "processor;" EXCHANGED);
    s.config = "{'chat_template': 'one;" PLAIN "'}";
    check_row(s, EXCHANGE, "one;" EXCHANGED);
    s.config = "{'chat_template': [{'name': 'tool_use', 'template': 'tools;" COUNTING "'},"
               " {'name': 'default', 'template': 'named;" PLAIN "'}]}";
    check_row(s, EXCHANGE, "named;" EXCHANGED);
    check_row(s, WITH_A_TOOL, "tools;1" EXCHANGED);

    s.template = "file;" COUNTING;
    check_row(s, WITH_A_TOOL, "file;1" EXCHANGED);
    nb_test_write("additional_chat_templates/tool_use.jinja", "tool file;" COUNTING);
    check_row(s, WITH_A_TOOL, "tool file;1" EXCHANGED);

    s.settings.template_file = "own.jinja";
    check_refused(s, EXCHANGE, "--chat-template: ");
    nb_test_write("own.jinja", "\xef\xbb\xbfown;" COUNTING "\r\n");
    check_row(s, WITH_A_TOOL, "own;1" EXCHANGED);
}
END_TEST

START_TEST(a_broken_template_stops_only_chats)
{
    check_row(with("\n{% include 'x' %}"), "{'text': 'xy'}", "x{y</s>}");
    check_refused(with("\n{% include 'x' %}"), EXCHANGE, "chat_template.jinja, line 2");
}
END_TEST

START_TEST(variables_have_types_and_a_row_may_set_its_own)
{
    setup s = {.template = "{{ [a, b, c, d, e] }}" PLAIN,
               .settings.variables =
                   NB_LIST("a=False", "b=2", " c=July 4, 1776", "d=[1,2]", "e=none")};
    check_row(s, EXCHANGE, "[False, 2, 'July 4, 1776', [1, 2], None]" EXCHANGED);
    check_row(s, "{'question': 'q', 'answer': 'a', 'chat_template_kwargs': {'c': 3}}",
              "[False, 2, 3, [1, 2], None]" EXCHANGED);
    s.settings.variables = NB_LIST("enable_thinking");
    check_refused(s, EXCHANGE, "--template-vars: \"enable_thinking\" is not NAME=VALUE");
    s.settings.variables = NB_LIST("messages=[]");
    check_refused(s, EXCHANGE, "nibble sets messages itself");
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_shape_becomes_the_same_kind_of_chat, 0, NB_COUNT(shapes));
    tcase_add_loop_test(tests, a_bad_chat_is_refused_by_line_message_and_field, 0,
                        NB_COUNT(bad_rows));
    tcase_add_test(tests, each_answer_and_its_end_token_is_trained);
    tcase_add_test(tests, a_template_may_rewrite_earlier_turns);
    tcase_add_test(tests, what_cannot_be_masked_is_refused);
    tcase_add_test(tests, an_answer_of_weight_zero_is_only_context);
    tcase_add_test(tests, train_on_all_trains_all_but_the_first_token);
    tcase_add_test(tests, the_start_token_is_the_templates_alone);
    tcase_add_loop_test(tests, turns_past_the_cut_are_not_looked_for, 0, 2);
    tcase_add_test(tests, parts_of_reasoning_are_no_part_of_the_answer);
    tcase_add_test(tests, ids_are_shortened_only_for_a_template_that_demands_it);
    tcase_add_loop_test(tests, a_tool_call_is_rendered_with_its_tools_and_trained, 0,
                        NB_COUNT(tool_rows));
    tcase_add_test(tests, a_tool_call_never_vanishes_or_appears);
    tcase_add_test(tests, a_system_message_goes_where_the_templates_prompt_has_it);
    tcase_add_test(tests, results_inside_the_models_turn_are_not_trained);
    tcase_add_test(tests, text_that_a_template_moves_past_the_results_is_trained_with_its_call);
    tcase_add_test(tests, a_reasoning_that_the_prompt_opens_is_closed_by_the_templates_own_tag);
    tcase_add_test(tests, each_answer_is_trained_as_the_last_if_only_that_one_stops);
    tcase_add_test(tests, what_a_finished_chat_hides_of_a_call_is_still_trained);
    tcase_add_test(tests, reasoning_is_a_part_of_the_content_for_a_template_that_takes_no_other);
    tcase_add_test(tests, a_call_may_follow_its_reasoning_with_no_text_between);
    tcase_add_test(tests, a_reasoning_gets_one_pair_of_tags);
    tcase_add_test(tests, the_date_is_fixed);
    tcase_add_test(tests, a_template_comes_from_the_user_or_a_file_or_the_config);
    tcase_add_test(tests, a_broken_template_stops_only_chats);
    tcase_add_test(tests, variables_have_types_and_a_row_may_set_its_own);
}
