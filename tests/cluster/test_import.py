"""`nibble import`. The expected defaults and formulas are those of the two trainers' sources."""

import json
import re
from dataclasses import dataclass

import pytest

from support import adapters
from support.data import write_rows
from support.errors import error_line
from support.program import Output

AXOLOTL = {
    "base_model": "maker/model",
    "adapter": "lora",
    "lora_target_linear": True,
    "datasets": [{"path": "maker/chats", "type": "chat_template"}],
}
LLAMAFACTORY = {"model_name_or_path": "maker/model", "do_train": True, "dataset": "plain"}
CATALOG = {
    "plain": {"file_name": "plain.json"},
    "sums": {
        "hf_hub_url": "maker/sums",
        "subset": "easy",
        "split": "dev",
        "columns": {"prompt": "task", "response": "result", "system": "system"},
    },
    "turned": {"file_name": "turned.json", "columns": {"prompt": "input", "response": "output"}},
    "talks": {
        "file_name": "talks.json",
        "formatting": "sharegpt",
        "columns": {"messages": "dialog"},
        "tags": {"user_tag": "customer"},
    },
    "texts": {"file_name": "texts.json", "columns": {"prompt": "body"}},
    "pictures": {"file_name": "pictures.json", "columns": {"images": "images"}},
    "elsewhere": {"ms_hub_url": "maker/elsewhere"},
}


@dataclass
class Imported:
    text: str
    log: str

    @property
    def options(self):
        """As they are written, without remarks."""
        return dict(re.findall(r"^([a-z-]+): (.*?)(?:  # .*)?$", self.text, re.MULTILINE))

    def losses(self, kind):
        """The keys under a heading, each with its reason."""
        part = self.text.partition(f"which {kind}")[2].partition("\n\n")[0].replace("\n#   ", " ")
        lines = re.findall(r"^# - (.*?): (.*)", part, re.MULTILINE)
        return {key: reason for keys, reason in lines for key in keys.split(", ")}

    @property
    def changes(self):
        return self.losses("can change")

    @property
    def harmless(self):
        return self.losses("makes no difference")


@pytest.fixture
def theirs(tmp_path):
    """Writes a job where nibble runs, beside LlamaFactory's catalog. JSON is YAML too."""
    folder = tmp_path / "nibble"
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "data/dataset_info.json").write_text(json.dumps(CATALOG))

    def write(job):
        (folder / "theirs.yaml").write_text(job if isinstance(job, str) else json.dumps(job))
        return folder / "theirs.yaml"

    return write


@pytest.fixture
def imported(nibble, theirs):
    """Imports a job, and has nibble's own parser read the result into ours.yaml."""

    def run(job):
        path = theirs(job)
        result = nibble.run("import", str(path))
        path.with_name("ours.yaml").write_text(result.stdout)
        parsed = nibble.run("server", config="ours.yaml", output="/dev/null/output", status=1)
        assert "/dev/null" in error_line(parsed)
        return Imported(result.stdout, result.stderr)

    return run


def test_axolotls_defaults_take_the_place_of_ours(imported):
    assert imported(AXOLOTL).options == {
        "model": "maker/model",
        "quant": "none",
        "data": "['maker/chats:train']",
        "max-length": "512",
        "batch-size": "1",
        "target-modules": "[all-linear]",
        "epochs": "1",
        "lr-scheduler": "cosine",
        "warmup-steps": "0.03",
        "objective": "sft",
        "output": "./model-out",
        "seed": "42",
    }


def test_llamafactorys_defaults_take_the_place_of_ours(imported):
    assert imported(LLAMAFACTORY).options == {
        "model": "maker/model",
        "quant": "none",
        "data": "[data/plain.json]",
        "columns": "[ignore=system, ignore=tools, ignore=history]",
        "max-length": "2048",
        "batch-size": "8",
        "lora-r": "8",
        "lora-alpha": "16",
        "target-modules": "[all-linear]",
        "epochs": "3",
        "learning-rate": "5e-5",
        "lr-scheduler": "linear",
        "warmup-steps": "0",
        "objective": "sft",
        "output": "trainer_output",
        "seed": "42",
    }


def data_set(**entry):
    return {"datasets": [{"path": "maker/chats", "type": "chat_template", **entry}]}


def pattern(text):
    return {"lora_target_linear": None, "lora_target_modules": text}


HELD_OUT = {"val_set_size": 0.1}
AXOLOTL_CASES = [
    ({"micro_batch_size": 2, "gradient_accumulation_steps": 4}, {"batch-size": "8"}),
    ({"micro_batch_size": 2, "batch_size": 7}, {"batch-size": "6"}),
    ({"micro_batch_size": 2, "dp_shard_size": 4, "dp_replicate_size": 2}, {"batch-size": "16"}),
    ({"use_ray": True, "ray_num_workers": 8, "context_parallel_size": 2}, {"batch-size": "4"}),
    ({"adapter": "qlora", "load_in_4bit": True}, {"quant": "nf4"}),
    ({"max_steps": "10_000", "num_epochs": 2}, {"max-steps": "10000", "epochs": None}),
    ({"warmup_steps": 1}, {"warmup-steps": "2"}),
    ({"warmup_ratio": 0.1, "train_on_inputs": True}, {"warmup-steps": "0.1", "train-on": "all"}),
    ({"lora_r": 16, "lora_alpha": 8, "peft_use_rslora": True}, {"lora-alpha": "32"}),
    ({"lora_r": 4, "lora_model_dir": "old"}, {"init-adapter": "old", "lora-r": None}),
    ({"peft_use_dora": True, "curriculum_sampling": False}, {"dora": "true", "no-shuffle": None}),
    (
        {**HELD_OUT, "max_steps": 90, "evals_per_epoch": 4, "early_stopping_patience": 2},
        {"eval-fraction": "0.1", "eval-steps": "23", "patience": "2"},
    ),
    ({"eval_steps": 5, "save_steps": 7}, {"eval-steps": None, "save-steps": "7"}),
    (
        {"rl": "ipo", "rl_beta": 0.5, "lora_dropout": 0.1},
        {"objective": "dpo", "dpo-loss": "ipo", "dpo-beta": "0.5", "lora-dropout": None},
    ),
    (
        {"rl": "dpo", "dpo_loss_type": ["hinge", "sft"], "dpo_loss_weights": [1, 0.2]},
        {"dpo-loss": "hinge", "sft-weight": "0.2"},
    ),
    ({"rl_beta": 0.5}, {"objective": "sft", "dpo-beta": None}),
    (
        data_set(name="en", split="a+b", revision="v1", field_messages="dialog"),
        {"data": "['maker/chats/en:a@v1', 'maker/chats/en:b@v1']", "columns": "[messages=dialog]"},
    ),
    (data_set(path="json", data_files=["a,b.json", "c.json"]), {"data": "['a,b.json', c.json]"}),
    ({"test_datasets": [{"path": "maker/exam"}]}, {"eval-data": "['maker/exam:test']"}),
    (data_set(path="my/rows.jsonl", split="test[:9]"), {"data": "['my/rows.jsonl[:9]']"}),
    (
        data_set(split="a[:1%] + b[-5:]", revision="v1"),
        {"data": "['maker/chats:a[:1%]@v1', 'maker/chats:b[-5:]@v1']"},
    ),
    (
        {"test_datasets": [{"path": "./exam"}, {"path": "exam.csv"}]},
        {"eval-data": "['./exam:test', exam.csv]"},
    ),
    (
        data_set(type={"field_instruction": "q", "field_output": "a"}),
        {"columns": "[instruction=q, output=a]"},
    ),
    (
        pattern(r"model.language_model.layers.[\d]+.(mlp|self_attn).(up|q|v)_proj"),
        {"target-modules": "[q_proj, v_proj, up_proj]"},
    ),
    (
        {**pattern(["self_attn.q_proj"]), "lora_target_parameters": ["mlp.experts.down_proj"]},
        {"target-modules": "[q_proj, experts.down_proj]"},
    ),
    (
        {"tokens": ["<a, b>"], "special_tokens": {"additional_special_tokens": ["null"]}},
        {"add-tokens": "['<a, b>', \"null\"]"},
    ),
    (
        {"chat_template_jinja": "own.jinja", "chat_template_kwargs": {"a": False, "b": "no"}},
        {"chat-template": "own.jinja", "template-vars": '{a: false, b: "no"}'},
    ),
]
LLAMAFACTORY_CASES = [
    ({"gradient_accumulation_steps": 3, "ray_num_workers": 2}, {"batch-size": "48"}),
    ({"lora_rank": 32, "quantization_bit": 4}, {"lora-alpha": "64", "quant": "nf4"}),
    ({"lora_target": "q_proj, v_proj"}, {"target-modules": "[q_proj, v_proj]"}),
    ({"warmup_steps": 0, "warmup_ratio": 0.1}, {"warmup-steps": "0.1"}),
    ({"max_steps": -1, "num_train_epochs": 1.5}, {"max-steps": None, "epochs": "1.5"}),
    ({"val_size": 0.2, "eval_strategy": "steps", "logging_steps": 9}, {"eval-steps": "9"}),
    ({"enable_thinking": False}, {"template-vars": "{enable_thinking: false}"}),
    (
        {"stage": "dpo", "pref_loss": "hinge", "pref_ftx": 0.5},
        {"objective": "dpo", "dpo-loss": "hinge", "sft-weight": "0.5", "learning-rate": "5e-5"},
    ),
    (
        {"dataset": "plain, sums", "eval_dataset": "talks"},
        {
            "data": "[data/plain.json, 'maker/sums/easy:dev']",
            "eval-data": "[data/talks.json]",
            "columns": "[instruction=task, output=result, messages=dialog, ignore=tools, "
            "ignore=history]",
        },
    ),
    (
        {"dataset": "plain, sums", "max_samples": 50},
        {"data": "['data/plain.json[:50]', 'maker/sums/easy:dev[:50]']"},
    ),
    ({"dataset": "maker/rows", "dataset_dir": "ONLINE"}, {"data": "['maker/rows:train']"}),
]


def with_base(base, cases):
    return [pytest.param({**base, **case[0]}, *case[1:], id=",".join(case[0])) for case in cases]


@pytest.mark.parametrize(
    ("job", "expected"),
    with_base(AXOLOTL, AXOLOTL_CASES) + with_base(LLAMAFACTORY, LLAMAFACTORY_CASES),
)
def test_a_setting_keeps_its_meaning(imported, job, expected):
    options = imported(job).options

    assert {name: options.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("job", "key", "words"),
    with_base(
        AXOLOTL,
        [
            (
                {"sample_packing": True, "micro_batch_size": 3, "sequence_len": 1000},
                "sample_packing",
                "3000 tokens a step",
            ),
            ({"lr_scheduler": "rex"}, "lr_scheduler", "takes cosine"),
            ({"val_set_size": 100}, "val_set_size", "not a count"),
            ({**HELD_OUT, "early_stopping_patience": 2}, "early_stopping_patience", "eval-steps"),
            ({"micro_batch_size": 2}, "the number of GPUs", "set batch-size to 2 x N"),
            (data_set(split="a[:1%](pct1_dropremainder)"), "datasets[0]", "takes every row"),
            (data_set(path="csv", data_files=["a", "b"], split="a[:9]"), "datasets[0]", "a[:9]"),
            ({"s2_attention": True}, "s2_attention", "lacks"),
            ({"load_best_model_at_end": True}, "load_best_model_at_end", "best/"),
            (data_set(type="alpaca"), "datasets[0].type", "alpaca"),
            (data_set(roles={"user": ["customer"]}), "datasets[0]", "roles"),
            (data_set(roles_to_train=["user"]), "datasets[0].roles_to_train", "assistant"),
            (pattern(r".*layers\.[0-3]\..*q_proj"), "lora_target_modules", "every layer"),
            (pattern(r".*(visual|layers)\..*q_proj"), "lora_target_modules", "text model"),
            (pattern(["q_proj", "embed_tokens"]), "lora_target_modules (embed_tokens)", "LoRA"),
            ({"plugins": ["my.Plugin"]}, "plugins (my.Plugin)", "no plugins"),
        ],
    )
    + with_base(
        LLAMAFACTORY,
        [
            ({"stage": "pt", "dataset": "texts"}, "packing", "16384 tokens a step"),
            ({"quantization_bit": 8}, "quantization_bit", "8 bits"),
            ({"stage": "dpo", "adapter_name_or_path": "sft"}, "adapter_name_or_path", "reference"),
            ({"dataset": "plain,turned"}, "dataset", "instruction=input"),
            ({"dataset": "talks"}, "dataset (talks)", "roles"),
        ],
    ),
)
def test_what_changes_the_result_is_said_with_its_reason(imported, job, key, words):
    assert words in imported(job).changes[key]


def test_keys_that_matter_are_told_from_the_others_in_the_file_and_the_log(imported):
    matter = {"adam_beta2": 0.95, "optimizer": "adamw_8bit", "api_key": "secret"}
    others = {"adam_epsilon": "1.0e-08", "load_in_8bit": False, "wandb_project": "p"}
    blank = {"wandb_name": None, "lora_modules_to_save": [], "excess_length_strategy": "truncate"}

    result = imported({**AXOLOTL, **matter, **others, **blank, "dp_shard_size": 1})

    assert (set(result.changes), set(result.harmless)) == (set(matter), set(others))
    for line in result.log.splitlines():
        assert line.startswith("warning: ") == any(key in line for key in matter)
    assert all(key in result.log for key in {**matter, **others})
    assert "micro-batch 1 x accumulation 1 x 1 device" in result.text
    assert "secret" not in result.text + result.log


@pytest.mark.parametrize(
    ("job", "words"),
    with_base(
        AXOLOTL,
        [
            ({"adapter": None}, "adapter: without one this is full finetuning"),
            ({"rl": "grpo"}, "rl: nibble has no grpo"),
            ({"reward_model": True}, "reward_model: "),
            ({"rl": "dpo", "dpo_loss_type": ["robust"]}, "dpo_loss_type: "),
            ({"lora_r": 4096}, "lora_r: as nibble's lora-r"),
            ({"lora_r": [4]}, "lora_r: expected one value"),
            ({"micro_batch_size": "many"}, "micro_batch_size: expected a number"),
            ({"base_model": None}, "base_model: "),
            ({"datasets": ["maker/chats"]}, "datasets[0]: it has no path"),
            (data_set(data_files="part.json"), "no data_files"),
            (data_set(path="s3://bucket/rows"), "no URL"),
            (pattern("(q_proj"), "pattern is broken"),
            (pattern(["c_attn"]), "no module that nibble can adapt"),
        ],
    )
    + with_base(
        LLAMAFACTORY,
        [
            ({"finetuning_type": "full"}, "finetuning_type: nibble has no full finetuning"),
            ({"stage": "kto"}, "stage: nibble has no kto"),
            ({"stage": "dpo", "pref_loss": "simpo"}, "pref_loss: "),
            ({"do_train": False}, "trains nothing"),
            ({"dataset": "absent"}, 'has no "absent"'),
            ({"dataset_dir": "absent"}, "absent/dataset_info.json"),
            ({"dataset": "pictures"}, "pictures.columns.images: "),
            ({"dataset": "elsewhere"}, "no hf_hub_url"),
            ({"adapter_name_or_path": "a,b"}, "stacks no adapters"),
        ],
    )
    + [
        ("model: maker/model\n", "is no job of Axolotl"),
        ("base_model: m\ndatasets: &loop [*loop]\n", "aliases without end"),
        ("base_model: m\n\tdatasets: []\n", "theirs.yaml:2: YAML does not allow tabs"),
    ],
)
def test_a_job_that_nibble_cannot_do_is_refused_by_name(nibble, theirs, job, words):
    result = nibble.run("import", str(theirs(job)), status=1)

    assert words in error_line(result)
    assert result.stdout == ""


def test_anchors_and_merge_keys_are_followed_and_no_key_escapes_its_comment(imported):
    result = imported(
        """
        base_model: maker/model
        adapter: lora
        lora_target_linear: yes
        "x\\nepochs: 9\\Lepochs: 9": 1
        datasets:
          - &first {path: maker/a, split: dev}
          - {<<: *first, path: maker/b}
        """
    )

    assert result.options["data"] == "['maker/a:dev', 'maker/b:dev']"
    assert result.options["epochs"] == "1"


@pytest.mark.parametrize(("job", "trainer"), [(AXOLOTL, "Axolotl"), (LLAMAFACTORY, "LlamaFactory")])
def test_config_points_a_foreign_job_to_import(nibble, theirs, job, trainer):
    path = theirs(job)

    message = error_line(nibble.run("train", config=path, status=2))

    assert f"is a job of {trainer}" in message
    assert f"nibble import {path}" in message


def test_an_imported_job_trains_on_the_columns_that_its_catalog_names(
    nibble, imported, model, tmp_path
):
    rows = [{"body": f"text {i}", "text": "", "input": "unread"} for i in range(12)]
    write_rows(tmp_path / "nibble/data/texts.json", rows)
    job = {"stage": "pt", "dataset": "texts", "per_device_train_batch_size": 2, "lora_rank": 2}
    imported(
        {**LLAMAFACTORY, **job, "model_name_or_path": str(model), "gradient_accumulation_steps": 3}
    )

    nibble.run("train", config="ours.yaml", device="cpu", threads=1)

    output = Output(tmp_path / "nibble/trainer_output")
    config = json.loads((output.folder / adapters.CONFIG_FILE).read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 4)
    assert output.column("learning_rate") == pytest.approx([5e-5 * (6 - i) / 6 for i in range(6)])
