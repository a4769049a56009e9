"""GRPO with a reward function: teaches the server's model to name the last of three words.

python examples/grpo.py runs/fleet.access/admin.json
"""

import argparse
import json
import random
import statistics
from pathlib import Path

import nibble

TRAINED_WORDS = """apple river stone cloud tiger bread chair house green music paper water horse
table light garden window silver forest letter market summer doctor island engine butter castle
pencil monkey yellow bridge coffee"""
FRESH_WORDS = """lemon ocean rabbit candle winter mirror school purple flower hammer planet cheese
dragon button valley jacket"""
PROMPT = 'Question: What is the last word of "{}"?\nAnswer: The last word is "'

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("access_file")
parser.add_argument("--name", default="grpo")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--test-prompts", type=int, default=48)
parser.add_argument("--samples", type=Path, default="samples.jsonl", help="gets all that is drawn")
options = parser.parse_args()

service = nibble.connect(options.access_file)
client = service.create_lora_training_client(
    options.name, rank=8, seed=0, max_length=128, micro_batch_tokens=128
)
tokenizer = client.get_tokenizer()
shuffler = random.Random(0)
options.samples.write_text("")

Group = tuple[list[int], list[nibble.Sample], list[float]]  # a prompt, its samples, their rewards


def reward(words: list[str], answer: str) -> float:
    return float(answer.partition('"')[0].rstrip(".") == words[-1])


def roll_out(tasks: list[list[str]], group_size: int) -> list[Group]:
    prompts = [tokenizer.encode(PROMPT.format(" ".join(words))) for words in tasks]
    sampler = client.save_weights_and_get_sampling_client()
    drawn = sampler.sample_many(prompts, group_size, max_tokens=3, stop='"').result()
    groups = []
    for words, prompt, samples in zip(tasks, prompts, drawn, strict=True):
        answers = tokenizer.batch_decode(sample.tokens for sample in samples)
        groups.append((prompt, samples, [reward(words, answer) for answer in answers]))
        with options.samples.open("a") as log:
            print(json.dumps([words, answers, [s.logprobs for s in samples]]), file=log)
    return groups


def mean_reward(groups: list[Group]) -> float:
    return statistics.mean(score for _, _, rewards in groups for score in rewards)


def datum_of(prompt: list[int], sample: nibble.Sample, advantage: float) -> nibble.Datum:
    tokens, untrained = prompt + sample.tokens, [0.0] * (len(prompt) - 1)
    advantages = untrained + [advantage] * len(sample.tokens)
    return nibble.Datum(
        tokens[:-1], tokens[1:], logprobs=untrained + sample.logprobs, advantages=advantages
    )


test = [shuffler.sample(FRESH_WORDS.split(), 3) for _ in range(options.test_prompts)]
print(f"before: reward {mean_reward(roll_out(test, 4)):.3f} on fresh words", flush=True)

for _ in range(options.steps):
    groups = roll_out([shuffler.sample(TRAINED_WORDS.split(), 3) for _ in range(8)], 8)
    data = []
    for prompt, samples, rewards in groups:
        mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
        if spread > 0:  # or no sample is better than another
            advantages = [(score - mean) / spread for score in rewards]
            data += [datum_of(prompt, s, a) for s, a in zip(samples, advantages, strict=True)]
    if data:
        client.forward_backward(data, "importance_sampling")
    step = client.optim_step(nibble.AdamParams(learning_rate=3e-4)).result().step
    print(f"step {step}  reward {mean_reward(groups):.3f}", flush=True)

print(f"after: reward {mean_reward(roll_out(test, 4)):.3f} on fresh words")
client.finish()
