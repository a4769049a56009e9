"""Preference data as people have it. Every shape is held to the tokens that TRL makes."""

import csv
import io
import json

import pytest

from compare.preferences import cases, outcome
from compare.preferences.cases import BAD, EARLIER, GOOD, QUESTION, ROWS, SYSTEM, TOOLS
from support import chats
from support.data import read_rows, write_rows
from support.errors import error_line

STORED = {
    (line["template"], line["name"]): line["examples"]
    for line in read_rows(cases.EXPECTED / "rows.jsonl")
}
ASKED = [SYSTEM, *EARLIER, QUESTION]
ANSWERS = {"chosen": GOOD["content"], "rejected": BAD["content"]}
BACKGROUND = {"system": SYSTEM["content"], "history": [[m["content"] for m in EARLIER]]}
PLAIN_ROW = {"question": "q", "answer": "a"}


def sharegpt(message):
    role = {"user": "human", "assistant": "gpt"}.get(message["role"], message["role"])
    return {"from": role, "value": message["content"]}


# Each is ROWS["chat"], written another way.
OTHER_SHAPES = {
    "UltraFeedback": {
        "prompt": QUESTION["content"],
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
        "messages": [*ASKED, GOOD],
        "prompt_id": "f3a9",
        "score_chosen": 8.0,
        "score_rejected": 2.5,
    },
    "ShareGPT": {
        "conversations": [sharegpt(message) for message in ASKED],
        "chosen": sharegpt(GOOD),
        "rejected": sharegpt(BAD),
    },
    "Alpaca": {"instruction": QUESTION["content"], "input": "", **BACKGROUND, **ANSWERS},
    "Orca": {"question": QUESTION["content"], **BACKGROUND, **ANSWERS},
    "OpenAI": {
        "input": {"messages": ASKED, "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "copies beside whole chats": {
        "prompt": ASKED,
        "conversations": [sharegpt(message) for message in ASKED],
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
    },
    "strings after messages": {"prompt": ASKED, **ANSWERS},
}


class Data:
    def __init__(self, nibble, folder, template="plain"):
        self.nibble = nibble
        self.options = {
            "model": cases.write_tokenizer(folder / template, template),
            "data": folder / "rows",
            "max_length": cases.MAX_LENGTH,
        }

    def _write(self, rows, changes):
        """A string is a whole file."""
        if isinstance(rows[0], str):
            self.options["data"].write_text(rows[0])
        else:
            write_rows(self.options["data"], rows)
        return {**self.options, **changes}

    def run(self, *rows, **changes):
        return self.nibble.run("data", **self._write(rows, changes))

    def pairs(self, *rows, **changes):
        return outcome.examples_of(self.nibble, **self._write(rows, changes))

    def trained(self, *rows, **changes):
        lines = self.run(*rows, json=True, **changes).stdout.splitlines()
        examples = chats.decode(self.options["model"], [json.loads(line) for line in lines])
        return [part for _, parts in examples for part in parts]

    def refusal(self, *rows, **changes):
        return error_line(self.run(*rows, status=1, **changes))


@pytest.fixture
def rows(nibble, tmp_path):
    return Data(nibble, tmp_path)


@pytest.mark.parametrize("template", cases.TEMPLATES)
def test_ids_and_masks_are_those_of_trl(nibble, tmp_path, template):
    given = cases.rows_for(template)

    examples = Data(nibble, tmp_path, template).pairs(*given.values())

    found = {name: examples[2 * i : 2 * i + 2] for i, name in enumerate(given)}
    assert found == {name: STORED[template, name] for name in given}


@pytest.mark.parametrize("shape", OTHER_SHAPES)
def test_other_shapes_give_the_same_pair(rows, shape):
    assert rows.pairs(OTHER_SHAPES[shape]) == STORED["plain", "chat"]


def test_the_tools_of_an_openai_request_reach_the_template(nibble, tmp_path):
    row = {**OTHER_SHAPES["OpenAI"], "input": {"messages": [QUESTION], "tools": TOOLS}}

    assert Data(nibble, tmp_path, "reasoning").pairs(row) == STORED["reasoning", "chat-with-tools"]


@pytest.mark.parametrize("shape", ["UltraFeedback", "ShareGPT", "Alpaca", "OpenAI"])
def test_a_table_holds_them_as_python_prints_them(rows, shape):
    table = io.StringIO()
    csv.writer(table).writerows([OTHER_SHAPES[shape].keys(), OTHER_SHAPES[shape].values()])

    assert rows.pairs(table.getvalue()) == STORED["plain", "chat"]


def test_columns_of_other_names_are_named(rows):
    row = {"q": ASKED, "good": [GOOD], "bad": [BAD]}

    assert rows.pairs(row, columns="prompt=q,chosen=good,rejected=bad") == STORED["plain", "chat"]


def test_what_data_prints_as_json_gives_the_same_pairs_again(rows):
    printed = rows.run(ROWS["chat"], ROWS["text"], json=True).stdout

    assert rows.pairs(printed) == STORED["plain", "chat"] + STORED["plain", "text"]


def test_a_person_is_shown_both_answers(rows):
    shown = rows.run(ROWS["chat"], ROWS["text"], show=1, batch_size=1).stdout

    assert shown.index("line 1, chosen") < shown.index("⟦Not at home.<|over|>")
    assert shown.index("line 1, rejected") < shown.index("⟦Not in the sea, I hope<|over|>")
    assert "line 2" not in shown
    assert "pairs            2\n" in shown
    assert "steps an epoch   2 (at 1 pair a step)\n" in shown


def test_sft_trains_on_the_chosen_answer_alone(rows):
    same = {"question": "q", "chosen": "b", "rejected": "b"}
    given = [*OTHER_SHAPES.values(), ROWS["text-implicit"], same, PLAIN_ROW]

    trained = rows.trained(*given, objective="sft")

    chosen = ["Not at home.<|over|>"] * len(OTHER_SHAPES)
    text = "he moon is not here.<|end|>"  # nothing predicts the first token
    assert trained == [*chosen, text, "b<|over|>", "a<|over|>"]


@pytest.mark.parametrize("flags", [(True, False), (1, 0), ("true", "false"), ("", "")], ids=str)
def test_flags_of_those_names_make_no_pair(rows, flags):
    assert rows.trained({**PLAIN_ROW, "chosen": flags[0], "rejected": flags[1]}) == ["a<|over|>"]


def test_such_words_are_answers_in_a_row_that_has_no_other(rows):
    assert rows.trained("question,chosen,rejected\nq,true,false\n", objective="sft") == [
        "true<|over|>"
    ]


def tokens(ids, prompt_length):
    return {"input_ids": ids, "labels": [-100] * prompt_length + ids[prompt_length:]}


BAD_ROWS = {
    "are the same;": {"prompt": [QUESTION], "chosen": [GOOD], "rejected": GOOD["content"]},
    "cut to 200 tokens": {"prompt": "a", "chosen": "1" * 300, "rejected": "1" * 300 + "2"},
    "raise --max-length above 300": {"prompt": "1" * 300, "chosen": "2", "rejected": "3"},
    "no room for the answers": {"prompt": [*EARLIER * 30, QUESTION], **ANSWERS},
    '"rejected" is empty': {"prompt": [QUESTION], "chosen": "a", "rejected": " "},
    '"rejected" is null': {"prompt": "q", "chosen": "a", "rejected": None},
    "the same prompt": {"chosen": [QUESTION, GOOD], "rejected": [EARLIER[0], BAD]},
    "starts with the prompt": {"chosen": [QUESTION, GOOD], "rejected": [BAD]},
    "answer no prompt": {"chosen": [GOOD], "rejected": [BAD]},
    "ends with an answer already": {"messages": EARLIER, **ANSWERS},
    '"prompt" would be lost': {**OTHER_SHAPES["UltraFeedback"], "prompt": "Another one"},
    "counts whole": {"prompt": [QUESTION], "chosen": {**GOOD, "weight": 0}, "rejected": BAD},
    "which both answers share": {"chosen": tokens([1, 2, 3], 2), "rejected": tokens([1, 4, 5], 2)},
    "share no start": {"chosen": "Four", "rejected": "It is five"},
    '"rejected": "attention_mask" shows padding': {
        "chosen": tokens([1, 2, 3], 2),
        "rejected": {**tokens([1, 2, 4], 2), "attention_mask": [0, 1, 1]},
    },
    '"chosen": "seq_lengths" shows several': {
        "chosen": {**tokens([1, 2, 3], 2), "seq_lengths": [1, 2]},
        "rejected": tokens([1, 2, 4], 2),
    },
    '"system" in "input" would be lost': {
        **OTHER_SHAPES["OpenAI"],
        "input": {"messages": [QUESTION], "system": "Be odd."},
    },
}


@pytest.mark.parametrize("problem", BAD_ROWS)
def test_a_pair_that_cannot_be_compared_is_a_bad_row(rows, problem):
    message = rows.refusal(ROWS["chat"], BAD_ROWS[problem])

    assert "rows, line 2: " in message
    assert problem in message
    assert "--skip-bad-rows drops it" in message


def test_pairs_and_other_rows_mix_only_under_a_stated_objective(rows):
    mixed = (PLAIN_ROW, ROWS["chat"])

    assert "line 2: the row is a preference pair, unlike" in rows.refusal(
        *mixed, skip_bad_rows=True
    )
    assert "line 1: the row is no preference pair" in rows.refusal(*mixed, objective="dpo")
    assert rows.pairs(*mixed, objective="dpo", skip_bad_rows=True) == STORED["plain", "chat"]


def test_prompts_cannot_be_trained_in_a_pair(rows):
    assert "give --train-on assistant" in rows.refusal(ROWS["chat"], train_on="all")


IMPLICIT = {"chosen": "It is four", "rejected": "It is five"}
WHOLE_CHATS = {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}


@pytest.mark.parametrize(
    ("pair", "column", "value"),
    [
        *[(IMPLICIT, name, "Two and two") for name in ("query", "problem", "text", "userQuery")],
        (IMPLICIT, "foo", "Two and two"),
        (IMPLICIT, "foo", "二加二"),
        (WHOLE_CHATS, "prompt", [SYSTEM]),
        (WHOLE_CHATS, "conversations", [sharegpt(SYSTEM)]),
        ({"messages": [QUESTION], **ANSWERS}, "prompt", [SYSTEM]),
        ({"messages": [QUESTION], **ANSWERS}, "question", "Another one"),
        ({"instruction": "q", **ANSWERS}, "output", "A third answer"),
    ],
)
def test_a_pair_loses_no_column_silently(rows, pair, column, value):
    row = {**pair, column: value}

    assert f'"{column}" would be lost' in rows.refusal(row)
    assert rows.pairs(row, columns=f"ignore={column}") == rows.pairs(pair)


def test_a_label_beside_a_pair_without_a_prompt_is_passed_over(rows):
    assert rows.pairs({"source": "sums-v2", **IMPLICIT}) == rows.pairs(IMPLICIT)


def test_a_question_of_another_name_is_read_as_the_refusal_advises(rows):
    row = {"query": "Two and two", **IMPLICIT}

    assert "--columns question=NAME" in rows.refusal(row)
    assert rows.pairs(row, columns="question=query") == rows.pairs(
        {"question": "Two and two", **IMPLICIT}
    )


@pytest.mark.parametrize("rejected", [None, "", []], ids=str)
def test_sft_needs_no_rejected_answer(rows, rejected):
    given = [{**row, "rejected": rejected} for row in ({"question": "q", **ANSWERS}, WHOLE_CHATS)]

    assert rows.trained(*given, objective="sft") == ["Not at home.<|over|>"] * 2


def test_a_row_is_supervised_once_its_pair_is_passed_over(rows):
    row = {**PLAIN_ROW, "chosen": "a", "rejected": "q"}

    assert rows.trained(row, columns="ignore=chosen,ignore=rejected") == ["a<|over|>"]
