"""TensorBoard's table of runs, and the manual's scripts for W&B and MLflow, with the real tools."""

import json
import os
import re
import subprocess
import time
import urllib.parse
import urllib.request

import pytest

from support.data import read_rows
from support.fleet import ONE_THREAD
from support.processes import TIME_LIMIT_S
from support.program import ROOT

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
}

# An offline run is a LevelDB log: after 7 bytes, pieces with a 7-byte head, in blocks of 32 KiB.
WANDB_READER = """
import glob, json, struct
from wandb.proto.wandb_internal_pb2 import Record
(path,) = glob.glob("wandb/offline-run-*/*.wandb")
log, at, pieces, settings, lines = open(path, "rb").read(), 7, b"", {}, {}
def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
while at < len(log):
    _, size, kind = struct.unpack_from("<IHB", log, at)
    pieces, at = pieces + log[at + 7 : at + 7 + size], at + 7 + size
    at += -at % 32768 if -at % 32768 < 7 else 0
    if kind in (1, 4):
        record, pieces = Record.FromString(pieces), b""
        settings |= values(record.run.config.update)
        if line := values(record.history.item):
            lines[line["_step"]] = line
curves = {name: [[step, line[name]] for step, line in lines.items() if name in line]
          for name in ("loss", "eval_loss")}
print(json.dumps({"rank": settings["lora-r"], **curves}))
"""

MLFLOW_READER = """
import json, mlflow
(run,) = mlflow.search_runs(experiment_names=["nibble"], output_format="list")
history = mlflow.MlflowClient().get_metric_history
curves = {name: sorted([point.step, point.value] for point in history(run.info.run_id, name))
          for name in ("loss", "eval_loss")}
print(json.dumps({"rank": int(run.data.params["lora-r"]), **curves}))
"""


@pytest.fixture
def job(small_job):
    return {**small_job, **ONE_THREAD, "epochs": 2, "eval_fraction": 0.2, "eval_steps": 2}


@pytest.mark.parametrize(
    ("tool", "reader"), [("wandb", WANDB_READER), ("mlflow", MLFLOW_READER)], ids=["W&B", "MLflow"]
)
def test_the_manuals_script_gives_a_tracker_the_run(
    nibble, job, conda_forge, tmp_path, tool, reader
):
    page = (ROOT / "docs/guides/integrations.md").read_text()
    (script,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.S) if tool in code)
    output = nibble.train(**job, lora_r=4)

    def run(code, *arguments):
        command = [conda_forge(tool) / "python", "-c", code, *arguments]
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **OFFLINE}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=300)

    run(script, output.folder)
    stored = json.loads(run(reader))

    lines = read_rows(output.metrics_file)
    assert stored == {
        "rank": 4,
        "loss": [[line["step"], line["loss"]] for line in lines],
        "eval_loss": [[line["step"], line["eval_loss"]] for line in lines[1::2]],
    }


def table_of_runs(tensorboard, folder, run_count):
    """What the page HPARAMS asks its server for: the columns, and a row for each run."""
    command = [tensorboard, "--logdir", folder, "--host", "127.0.0.1", "--port", "0"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+/", line)))

            def ask(route, **request):
                query = urllib.parse.urlencode({"request": json.dumps(request)})
                return json.load(opener.open(f"{url}data/plugin/hparams/{route}?{query}"))

            deadline = time.monotonic() + TIME_LIMIT_S
            while True:
                answer = ask("session_groups", allowedStatuses=["STATUS_UNKNOWN"], sliceSize=9)
                rows = [row for row in answer.get("sessionGroups", []) if row.get("metricValues")]
                if len(rows) == run_count or time.monotonic() > deadline:
                    return ask("experiment")["hparamInfos"], {row["name"]: row for row in rows}
                time.sleep(0.2)
        finally:
            server.terminate()


def test_tensorboard_compares_runs_by_their_settings(nibble, job, conda_forge, tmp_path):
    runs = tmp_path / "runs"
    plain = nibble.train(runs / "plain", **job, lora_r=4)
    nibble.train(runs / "dora", **job, lora_r=8, dora=True)
    extended = nibble.train(runs / "dora", **{**job, "epochs": 3}, lora_r=8, dora=True, extend=True)

    # Its program imports pkg_resources, which later releases of setuptools lack.
    tensorboard = conda_forge("tensorboard", "setuptools=80") / "tensorboard"
    columns, rows = table_of_runs(tensorboard, runs, 2)

    assert {column["name"] for column in columns if column.get("differs")} == {
        "lora-r",
        "dora",
        "epochs",
    }
    for name, output, settings in (
        ("plain", plain, (4, False, 2)),
        ("dora", extended, (8, True, 3)),
    ):
        shown = rows[name]["hparams"]
        losses = {each["name"]["tag"]: each["value"] for each in rows[name]["metricValues"]}
        assert (shown["lora-r"], shown["dora"], shown["epochs"]) == settings
        assert (shown["model"], shown["objective"]) == (str(job["model"]), "sft")
        assert losses["eval/loss"] == pytest.approx(output.metrics()[-1]["eval_loss"])
