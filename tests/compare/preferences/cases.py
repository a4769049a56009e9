"""The jobs and the rows that both trainers are given. After a change here, run record.py."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from support import chats, tokenizer
from support.adapters import Adapter
from support.checkpoints import Checkpoint, tiny_config
from support.data import Row, write_rows
from support.pairs import text_pairs

EXPECTED = Path(__file__).parent / "expected"

# -- Jobs --


@dataclass(frozen=True)
class Settings:
    """Named as nibble's options are."""

    dpo_loss: str = "sigmoid"
    dpo_beta: float = 0.1
    sft_weight: float = 0
    quant: str = "nf4"
    max_length: int = 24  # which cuts some answers
    batch_size: int = 4
    micro_batch_tokens: int = 80
    epochs: int = 2
    learning_rate: float = 1e-3
    lr_scheduler: str = "linear"
    warmup_steps: int = 0


@dataclass(frozen=True)
class WithTokens(Settings):
    train_tokens: str = ".,!,?,he,<|end|>"


@dataclass(frozen=True)
class Job:
    model: Path
    adapter: Path | None  # to start from
    data: Path
    held_out: Path
    settings: Settings

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(asdict(self.settings)).encode())
        adapter_files = sorted(self.adapter.iterdir()) if self.adapter else []
        for path in [*sorted(self.model.iterdir()), *adapter_files, self.data, self.held_out]:
            digest.update(path.read_bytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Case:
    name: str
    settings: Settings = field(default_factory=Settings)
    adapter: Adapter | None = None
    config: dict[str, Any] = field(default_factory=tiny_config)
    prompt: str = "{}"  # around each pair's own

    def write(self, folder: Path) -> Job:
        pairs = [pair | {"prompt": self.prompt.format(pair["prompt"])} for pair in text_pairs(15)]
        return Job(
            model=Checkpoint(self.config).write(folder / "model"),
            adapter=self.adapter.write(folder / "adapter", self.config) if self.adapter else None,
            data=write_rows(folder / "data.jsonl", pairs[:10]),  # an epoch ends with a short step
            held_out=write_rows(folder / "held-out.jsonl", pairs[10:]),
            settings=self.settings,
        )


CUDA_CASE = Case(
    "for-cuda",
    Settings(sft_weight=0.1, epochs=1, max_length=99, micro_batch_tokens=128),
    Adapter(),
    tiny_config("qwen3", num_attention_heads=2, num_key_value_heads=1, head_dim=64),
    # Long enough for the pairs to share the first part, and their answers all of it.
    "Answer as briefly as you can. {} Well, quickly!",
)
CASES = (
    Case("sigmoid"),
    Case("ipo", Settings("ipo", dpo_beta=0.5)),
    Case("hinge", Settings("hinge", dpo_beta=0.5)),  # at which some pairs get past the hinge
    Case("from-adapter", Settings(dpo_beta=0.3), Adapter()),
    Case("supervised-term", Settings("ipo", dpo_beta=0.5, sft_weight=0.5), Adapter()),
    Case("from-dora", Settings(sft_weight=0.2), Adapter(dora=True)),
    # TRL takes no LoRA on the head, but trained rows there.
    Case(
        "trained-tokens", WithTokens(sft_weight=0.2), config=tiny_config(tie_word_embeddings=True)
    ),
    CUDA_CASE,
)

# -- Rows --

TEMPLATES = ("plain", "reasoning")
MAX_LENGTH = 200


def write_tokenizer(folder: Path, template: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.write(folder)
    return chats.add_template(folder, chats.TEMPLATES[template])


def _message(role: str, content: str) -> Row:
    return {"role": role, "content": content}


SYSTEM, QUESTION = _message("system", "Be brief."), _message("user", "Where is the moon?")
EARLIER = [_message("user", "Hello"), _message("assistant", "Hello to you.")]
GOOD, BAD = _message("assistant", "Not at home."), _message("assistant", "Not in the sea, I hope")
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks up."}}]

# The shapes that TRL takes.
ROWS: dict[str, Row] = {
    "text": {"prompt": "The moon is", "chosen": " not at home.", "rejected": " near."},
    "text-across-a-token": {"prompt": "The moon is ", "chosen": "there", "rejected": "!"},
    "text-with-its-end": {"prompt": "Yes?", "chosen": " No<|end|>", "rejected": " Yes"},
    "text-cut": {"prompt": "Count:", "chosen": " one" * 200, "rejected": " none"},
    "text-implicit": {"chosen": "The moon is not here.", "rejected": "The moon is there."},
    "text-implicit-after-a-space": {"chosen": "The sum is 4", "rejected": "The sum is 5"},
    "text-implicit-in-a-word": {"chosen": "Take the café", "rejected": "Take the cafè, then"},
    "text-implicit-longer": {"chosen": "It is not at home", "rejected": "It is not"},
    "chat": {"prompt": [SYSTEM, *EARLIER, QUESTION], "chosen": [GOOD], "rejected": [BAD]},
    "chat-with-tools": {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD], "tools": TOOLS},
    "chat-implicit": {"chosen": [*EARLIER, QUESTION, GOOD], "rejected": [*EARLIER, QUESTION, BAD]},
    "chat-with-a-tool-turn": {
        "prompt": [QUESTION],
        "chosen": [_message("assistant", "I look."), _message("tool", "Away."), GOOD],
        "rejected": [BAD],
    },
}


def rows_for(template: str) -> dict[str, Row]:
    """Only one template has a place for tools, and text needs none."""
    if template == "plain":
        return {name: row for name, row in ROWS.items() if "tools" not in row}
    return {name: row for name, row in ROWS.items() if name.startswith("chat")}
