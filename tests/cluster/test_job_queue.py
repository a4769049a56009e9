"""A server that takes jobs: what it lets in, its queue, and who may do what."""

import json
import queue
import re
import shutil
import signal

import grpc  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
import pytest

from support import isolation
from support.chats import TEMPLATE, TURN_END, TURN_START, chat
from support.client import Client, Code, pb, refusal
from support.data import token_rows, write_rows
from support.data_sets import table_of
from support.fleet import ONE_THREAD, Trained
from support.jobs import JobServer
from support.pairs import words
from support.program import Output, files_in, program_path

ROWS = token_rows(12, shortest=5, longest=12)


@pytest.fixture
def server(nibble, small_job, tmp_path):
    with JobServer(nibble, small_job["model"], tmp_path) as made:
        yield made


@pytest.fixture
def job(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    return {"data": data, "batch_size": 4, "lora_r": 2, "warmup_steps": 0}


def train(server, **job):
    return Trained.read(server.nibble.train(model=server.model, **job, **ONE_THREAD))


def settings(**values):
    return [pb.Setting(name=name.replace("_", "-"), values=[v]) for name, v in values.items()]


def parts(name, file_name="rows.jsonl", setting="data", **values):
    rows = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
    return [
        pb.SubmitPart(header=pb.SubmitHeader(name=name, settings=settings(**values))),
        pb.SubmitPart(file=pb.SubmittedFile(setting=setting, name=file_name)),
        pb.SubmitPart(data=rows),
        pb.SubmitPart(end=pb.Empty()),
    ]


def send(client, messages):
    return list(client.call("Submit", iter(messages)))


def stall(client, name):
    """Uploads all but the end, until None is put into the returned queue."""
    waiting = queue.Queue()
    for part in parts(name)[:-1]:
        waiting.put(part)
    return waiting, client.call("Submit", iter(waiting.get, None))


def traces(server):
    """All that the server keeps of any job."""
    kept = (*server.root.folder.iterdir(), *server.queue.iterdir())
    return {path.name for path in kept if not path.name.startswith(".")}


# ---- What it lets in ----


def test_every_kind_of_input_trains_as_it_does_at_home(server, job, tmp_path):
    for folder, rows in (("a", ROWS[:6]), ("b", ROWS[6:])):
        (tmp_path / folder).mkdir()
        write_rows(tmp_path / folder / "train.jsonl", rows)
    namesakes = f"{tmp_path}/a/train.jsonl,{tmp_path}/b/train.jsonl"
    (tmp_path / "turns.jinja").write_text(TEMPLATE)
    chats = [chat(words(f"q{i}", 1, 3), words(f"a{i}", 1, 3)) for i in range(4)]
    jobs = {
        "namesakes": {**job, "data": namesakes, "skip_lines": f"{tmp_path}/b/train.jsonl:2"},
        "folder": {**job, "data": tmp_path / "a", "eval_data": tmp_path / "b/train.jsonl"},
        "chats": {
            **job,
            "data": write_rows(tmp_path / "chats.jsonl", chats),
            "chat_template": tmp_path / "turns.jinja",
            "add_tokens": f"{TURN_START},{TURN_END}",
            "no_shuffle": True,
        },
    }
    server.serve().start_worker()

    for name, options in jobs.items():
        server.submit(name, **options)
        assert server.finish(name) == train(server, **options), name
    again = {"data": jobs["chats"]["data"], "init_adapter": server.output("chats").folder}
    server.submit("again", **again)
    assert server.finish("again") == train(server, **again)

    piped = ["bash", "-c", f'exec "$@" --data <(cat {job["data"]})', "bash"]
    server.submit("pipe", **{**job, "data": None}, launcher=piped)
    file = tmp_path / "job.yaml"
    file.write_text("".join(f"{k.replace('_', '-')}: {v}\n" for k, v in job.items()))
    server.submit("file", config=file)
    assert server.finish("pipe") == server.finish("file") == train(server, **job)

    access = [json.loads(path.read_text()) for path in server.root.access_folder.glob("*.json")]
    unwanted = [file["token"] for file in access if "token" in file]
    unwanted += ["PRIVATE KEY", ".queue", json.dumps(ROWS[0]), json.dumps(chats[0])]
    for name in server.states():
        for path, (content, _) in files_in(server.output(name).folder).items():
            assert not [text for text in unwanted if text.encode() in content], path
    server.wait_until(lambda: not list(server.queue.rglob("*.jsonl")))


def test_parquet_is_uploaded_as_it_is(server, job, tmp_path):
    if not program_path().with_name("libnibble-arrow.so").exists():
        pytest.skip("this build has no Arrow module")
    pq.write_table(table_of(ROWS), tmp_path / "rows.parquet")
    server.serve().start_worker()

    server.submit("table", **{**job, "data": tmp_path / "rows.parquet"})

    assert server.finish("table") == train(server, **job)


def test_a_slice_is_submitted_as_its_rows(server, job, tmp_path):
    write_rows(tmp_path / "part-0.jsonl", ROWS[:5])
    write_rows(tmp_path / "part-1.jsonl", ROWS[5:])
    server.serve().start_worker()

    server.submit("sliced", **{**job, "data": f"{tmp_path}/part-*.jsonl[2:-3]"})

    alone = write_rows(tmp_path / "alone.jsonl", ROWS[2:-3])
    assert server.finish("sliced") == train(server, **{**job, "data": alone})


def test_a_bad_job_is_refused_to_its_clients_face_and_leaves_nothing(server, job, tmp_path):
    bad_rows = write_rows(tmp_path / "bad.jsonl", [ROWS[0], {"input_ids": [99999, 1]}])
    large = write_rows(tmp_path / "large.jsonl", ROWS * 100)
    namesake = tmp_path / "elsewhere" / server.model.name
    namesake.mkdir(parents=True)
    server.serve(max_upload="16KiB")

    for change, told in [
        ({"data": bad_rows}, r": bad\.jsonl\D+2\b.*99999"),
        ({"data": large}, r"over 16.*--max-upload"),
        ({"target_modules": "no_proj"}, "no_proj"),
        ({"model": "some/other"}, "this server holds"),
        ({"model": namesake}, "this server holds"),
        ({"quant": "none"}, "share its --quant"),
        ({"name": "../up"}, "--name"),
    ]:
        assert re.search(told, server.refusal("submit", **{"name": "bad", **job, **change}))
        assert traces(server) == set()
    assert server.jobs() == []


def test_a_model_is_the_servers_folder_or_a_name_on_the_hub_that_ends_like_it(server, job):
    server.serve()

    by_folder = server.submit("a", **job, model=f"{server.model}/../{server.model.name}/")
    by_name = server.submit("b", **job, model=f"owner/{server.model.name}")

    assert "taking the server's" not in by_folder.stderr
    assert f"taking the server's {server.model} for the model owner/" in by_name.stderr


def test_a_job_waits_for_the_servers_memory_unless_it_could_never_fit(server, job, tmp_path):
    (size,) = re.findall(r"(\d+) values", server.serve().submit("first", **job).stderr)
    server.process.kill()
    server.serve(launcher=isolation.with_memory(tmp_path / "meminfo", int(size) * 48 * 3 // 2))

    server.submit("second", **job)

    server.await_states(first="waiting", second="queued")
    assert "lower --lora-r" in server.refusal("submit", name="third", **{**job, "lora_r": 4})


def test_no_client_can_name_a_path_on_the_server(server, job):
    there = str(job["data"])
    server.serve()

    for messages in [
        *(parts(name) for name in ("", "..", "a/b", ".queue", "-a", "é", "a" * 65)),
        *(parts("a", name) for name in ("", "..", "../rows.jsonl", there)),
        *(parts("a", **{s: there}) for s in ("data", "eval_data", "chat_template", "init_adapter")),
        *(parts("a", **{s: there}) for s in ("model", "output", "config", "cache_dir")),
        parts("a", skip_lines=f"{there}:1"),
        parts("a", setting="output"),
        parts("a", lora_r="-1"),
        parts("a")[:-1],
        parts("a")[1:],
    ]:
        assert refusal(send, server.admin, messages)[0] == Code.INVALID_ARGUMENT, messages[:2]
        assert traces(server) == set()


def test_names_stay_text_and_meet_none_of_the_servers_own(server, job, tmp_path):
    names = ["007", "1e3", "true", "lock", "server.json", "base.json"]
    server.serve()
    own = files_in(server.queue)

    for name in names[:3]:
        (tmp_path / "job.yaml").write_text(f"name: {name}\n")
        server.run("submit", config=tmp_path / "job.yaml", **job)
    for name in names[3:]:
        send(server.admin, parts(name))

    assert own.items() <= files_in(server.queue).items()
    server.restart()
    assert [listed["name"] for listed in server.jobs()] == names
    assert traces(server) == set(names)
    assert json.loads(server.run("status", job="007", json=True).stdout)["name"] == "007"


# ---- The queue ----


def test_the_queue_keeps_its_order_through_kills_and_slow_uploads(server):
    server.serve(max_jobs=1)
    uploads = [stall(server.admin, f"slow-{index}") for index in range(5)]
    server.wait_until(lambda: len(list(server.queue.glob("slow-*/inputs-*"))) == len(uploads))
    for name in "cabd":
        send(server.admin, parts(name, max_steps="2"))
    server.run("stop", job="a")
    server.run("resume", job="a")
    server.run("stop", job="d")

    server.restart(max_jobs=1)
    for waiting, _ in uploads:
        waiting.put(None)

    server.await_states(c="waiting", a="queued", b="queued", d="stopped")
    assert traces(server) == set("abcd")
    server.start_worker()
    server.finish("a")
    assert re.findall(r"the job (\w) has finished", server.process.stderr)[:2] == ["c", "b"]
    assert server.states()["d"] == "stopped"


def test_a_kill_while_a_job_is_checked_leaves_its_name_free(server):
    server.serve()
    user = server.client(server.root.access_folder / "user.json")
    send(user, parts("mine"))
    server.process.kill()
    (server.queue / "mine/job.json").unlink()  # which is written last

    server.serve()

    assert traces(server) == set()
    send(server.client(server.root.access_folder / "user.json"), parts("mine"))


def test_a_job_that_has_ended_may_be_sent_again_at_once(server, job):
    server.serve().start_worker()
    constant = {"lr_scheduler": "constant", "warmup_steps": "0", "lora_r": "2", "batch_size": "4"}

    for steps in range(1, 9):
        send(server.admin, parts("a", **constant, max_steps=str(steps), extend="true"))
        while server.status("a").state != "finished":
            pass

    assert server.finish("a") == train(server, **job, lr_scheduler="constant", max_steps=8)
    before = files_in(server.output("a").folder)
    longer = {**job, "lr_scheduler": "constant", "max_steps": 9}
    assert "--extend" in server.refusal("submit", name="a", **longer)
    assert files_in(server.output("a").folder) == before

    shutil.rmtree(server.output("a").folder)
    server.wait_until(lambda: not server.states())
    assert traces(server) == set()


def test_each_command_meets_a_job_in_each_state(server, job, tmp_path):
    job = {**job, "max_steps": 12, "eval_fraction": 0.25, "eval_steps": 2}
    server.serve(max_jobs=1)
    for name in ("first", "second"):
        server.submit(name, **job)
    watch = server.nibble.start("status", join=server.root.view_file, job="second", watch=True)
    assert "is taken" in server.refusal("submit", name="second", **job)
    assert "name one with --job" in server.refusal("pause")
    assert "still has work" in server.refusal("stop")
    assert 'no job named "third"' in server.refusal("status", job="third", watch=True)

    # Queued.
    assert "not running" in server.refusal("pause", job="second")
    assert "no checkpoint" in server.refusal("fetch", job="second", output=tmp_path / "none")
    assert server.run("save", job="second").stdout == "the job is safe after step 0\n"

    # Running, and then paused.
    server.start_worker()
    server.advance(3)
    step = int(re.findall(r"paused after step (\d+)", server.run("pause", job="first").stdout)[0])
    server.release()
    assert f"step-{step:08}" in server.run("save", job="first").stdout
    server.run("fetch", job="first", output=tmp_path / "paused")
    assert server.states() == {"first": "paused", "second": "queued"}

    # Stopped.
    assert f"stopped after step {step}" in server.run("stop", job="first").stdout
    server.run("fetch", job="first", output=tmp_path / "stopped")
    assert Trained.read(Output(tmp_path / "stopped")) == Trained.read(Output(tmp_path / "paused"))
    assert "is over" in server.refusal("pause", job="first")
    server.run("status", job="first", watch=True)
    server.run("resume", job="first")

    # Finished.
    assert server.finish("first") == server.finish("second") == train(server, **job)
    assert "finished" in watch.finish().stdout
    for command in ("pause", "resume", "stop"):
        assert "is over" in server.refusal(command, job="first")
    for best, folder in ((False, ""), (True, "best")):
        server.run("fetch", job="first", output=tmp_path / f"fetched{folder}", best=best)
        kept = Output(server.output("first").folder / folder)
        assert Output(tmp_path / f"fetched{folder}").adapter_bytes() == kept.adapter_bytes()
    assert server.run("stop").stdout == "stopped the server\n"
    server.process.finish()
    server.workers["a"].finish()


def test_sigterm_saves_the_jobs_which_then_need_the_same_base(server, job, model):
    job = {**job, "max_steps": 12}
    server.serve().submit("a", **job)
    server.start_worker()
    server.advance(3)

    server.process.send_signal(signal.SIGTERM)
    server.process.finish(status=None)

    other = server.nibble.run(
        "server",
        model=model,
        quant="none",
        output=server.root.folder,
        listen="127.0.0.1:0",
        status=1,
    )
    assert "unfinished jobs on other weights" in other.stderr
    server.serve()
    assert server.finish("a") == train(server, **job)
    assert "resuming after step 3," in server.process.stderr


def test_an_idle_learner_makes_room_and_comes_back_when_called(server, job):
    opening = pb.OpenLearnerRequest(name="learner", nonce=1, settings=settings(lora_r="2"))
    server.serve(max_jobs=1).admin.call("OpenLearner", opening)
    server.submit("a", **job)
    assert server.states() == {"learner": "idle", "a": "queued"}

    server.restart(max_jobs=1)  # after which it has had no call for ever

    server.await_states(learner="idle", a="waiting")
    server.start_worker()
    assert server.admin.call("OpenLearner", opening).rank == 2
    assert server.states() == {"learner": "idle", "a": "finished"}


# ---- Rights ----


def test_each_token_does_only_what_is_its_own(server, job):
    server.serve()
    access = server.root.access_folder
    server.nibble.run("credentials", str(access), user="ann")
    clients = {
        name: server.client(access / f"{name}.json")
        for name in ("view", "join", "user", "user-ann", "admin")
    }
    server.submit("anns", **job, join=access / "user-ann.json")
    server.submit("admins", **job)
    control = {name: pb.ControlRequest(job=name) for name in ("anns", "admins")}

    def allowed(method, request):
        def code(client):
            try:
                reply = client.call(method, iter(request) if method == "Submit" else request)
                list(reply) if method in ("Fetch", "Submit") else None
            except grpc.RpcError as error:
                return error.code()

        return {name for name, client in clients.items() if code(client) != Code.PERMISSION_DENIED}

    assert allowed("GetStatus", pb.StatusRequest(job="anns")) == set(clients)
    assert allowed("Submit", parts("")) == {"user", "user-ann", "admin"}
    assert allowed("Fetch", pb.FetchRequest(job="anns")) == {"join", "user-ann", "admin"}
    assert allowed("Lease", pb.LeaseRequest()) == {"join", "admin"}
    assert allowed("Drain", pb.DrainRequest(name="a")) == {"admin"}
    for method in ("Pause", "Resume", "Save", "Stop"):
        assert allowed(method, control["anns"]) == {"user-ann", "admin"}
        assert allowed(method, control["admins"]) == {"admin"}
    assert refusal(clients["user"].call, "Stop", pb.ControlRequest())[0] == Code.INVALID_ARGUMENT
    assert refusal(send, clients["user"], parts("anns"))[0] == Code.ALREADY_EXISTS
    (server.root.folder / "private/notes").mkdir(parents=True)
    assert refusal(send, clients["user"], parts("private"))[0] == Code.ALREADY_EXISTS

    token = json.loads((access / "user.json").read_text())["token"]
    with Client(access / "user.json", token=token.replace("user~", "ann~")) as renamed:
        assert refusal(renamed.status)[0] == Code.UNAUTHENTICATED
    server.restart()
    assert {listed["name"]: listed["user"] for listed in server.jobs()} == {
        "anns": "ann",
        "admins": "",
    }
    server.run("resume", job="anns", join=access / "user-ann.json", server=server.link.address)


# ---- What people are shown ----


def test_jobs_are_compared_in_the_table_the_live_view_and_prometheus(server, job, tmp_path):
    textfile = tmp_path / "nibble.prom"
    server.serve(prometheus=textfile)
    assert "no jobs yet" in server.run("jobs").stdout
    watch = server.nibble.start("status", join=server.root.view_file, watch=True)
    server.start_worker()
    for rank in (1, 4):
        server.submit(f"rank-{rank}", **{**job, "lora_r": rank})
    losses = {rank: server.finish(f"rank-{rank}").log[-1][1] for rank in (1, 4)}

    table = server.run("jobs", join=server.root.view_file).stdout
    for listed, (rank, loss) in zip(server.jobs(), losses.items(), strict=True):
        assert (listed["name"], listed["state"], listed["step"]) == (f"rank-{rank}", "finished", 3)
        assert listed["loss"] == pytest.approx(loss, abs=1e-6)
        assert re.search(rf"^rank-{rank} +finished +3/3 +{loss:.4f} .* lora-r={rank}$", table, re.M)
    assert "rank-4" in server.run("status").stdout
    server.wait_until(lambda: "the job rank-4 has finished" in watch.stdout)
    server.run("stop")
    server.process.finish()
    watch.finish()
    figures = textfile.read_text()
    assert re.search(r'^nibble_step{.*name="rank-4"} 3$', figures, re.M)
    assert re.search(r'^nibble_state{.*name="rank-1",state="finished"} 1$', figures, re.M)
    series = [line.rpartition(" ")[0] for line in figures.splitlines() if line[0] != "#"]
    assert len(series) == len(set(series))
