"""Parquet and Arrow files, folders, patterns and the hub give the examples of plain JSON Lines."""

import datetime
import decimal
import gzip
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import chats, data_hub, data_sets
from support.data import read_rows, write_rows
from support.data_sets import LAYOUTS, TWINS, TWO_SUBSETS, table_of
from support.errors import error_line
from support.fleet import STEP_COUNT
from support.program import program_path


class Data:
    """Runs `nibble data` in its own folder, so that paths can be short."""

    def __init__(self, nibble, folder):
        self.nibble, self.folder = nibble, folder
        self.model = data_sets.write_tokenizer(folder / "model")

    def run(self, name, **options):
        return self.nibble.run("data", model=self.model, data=name, json=True, **options)

    def examples(self, name, **options):
        return [json.loads(line) for line in self.run(name, **options).stdout.splitlines()]

    def texts(self, name):
        """Without the tokens that the tokenizer puts around them."""
        whole = chats.decode(self.model, self.examples(name))
        return [text.split("<|")[0] for text, _ in whole]

    def refusal(self, name, **options):
        return error_line(self.run(name, status=1, **options))

    def twin(self, rows):
        return self.examples(write_rows(self.folder / "twin.jsonl", rows))

    def write(self, folder, files):
        for path, content in files.items():
            (self.folder / folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / folder / path).write_bytes(content)


@pytest.fixture
def rows(nibble, tmp_path):
    return Data(nibble, tmp_path / "nibble")


@pytest.fixture
def hub(nibble):
    with data_hub.serve() as hub:
        del nibble.environment["HF_HUB_OFFLINE"]
        nibble.environment["HF_ENDPOINT"] = hub.endpoint
        yield hub


def write_arrow(table, path, new=pa.ipc.new_stream, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)


WRITERS = {
    "snappy": lambda table, path: pq.write_table(table, path, row_group_size=3),
    "zstd": lambda table, path: pq.write_table(table, path, compression="zstd", store_schema=False),
    "stream": write_arrow,
    "feather": lambda table, path: write_arrow(table, path, pa.ipc.new_file, compression="lz4"),
}


# -- Files --


@pytest.mark.parametrize("kind", TWINS)
def test_columns_give_the_examples_of_their_json(rows, kind):
    expected = rows.twin(TWINS[kind])
    assert len(expected) >= len(TWINS[kind])
    for name, write in WRITERS.items():
        write(table_of(TWINS[kind]), rows.folder / name)
        assert rows.examples(name) == expected, name


def test_every_type_comes_out_as_its_json(rows):
    union = pa.UnionArray.from_dense(
        pa.array([1], pa.int8()), pa.array([0], pa.int32()), [pa.array([1]), pa.array(["u"])]
    )
    values = {
        "large": (pa.array(["é"], pa.large_string()), "é"),
        "view": (pa.array(["more than twelve bytes"], pa.string_view()), "more than twelve bytes"),
        "bytes": (pa.array([b"text"]), "text"),
        "category": (pa.array(["a", "b"]).dictionary_encode()[1:], "b"),
        "runs": (pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"])[2:], "b"),
        "union": (union, "u"),
        "small": (pa.array([-3], pa.int8()), -3),
        "single": (pa.array([0.1], pa.float32()), 0.1),
        "whole": (pa.array([1e15]), 1e15),
        "decimal": (pa.array([decimal.Decimal("1.25")]), 1.25),
        "date": (pa.array([datetime.date(2024, 2, 29)]), "2024-02-29"),
        "fixed": (pa.array([[1, 2], [3, 4]], pa.list_(pa.uint16(), 2))[1:], [3, 4]),
        "views": (pa.array([[1], [2, None]], pa.large_list_view(pa.int64()))[1:], [2, None]),
        "map": (pa.array([[(1, None)]], pa.map_(pa.int32(), pa.string())), {"1": None}),
        "json": (pa.array(['{"a": null,\n"b": 2.0}'], pa.json_()), {"a": None, "b": 2.0}),
    }
    mood = pa.StructArray.from_arrays([array for array, _ in values.values()], list(values))
    variables = pa.StructArray.from_arrays([mood], ["mood"])
    table = table_of([chats.chat("q", "a")]).append_column("chat_template_kwargs", variables)
    write_arrow(table.append_column("thumbnail_hash", pa.array([b"\xff\xd8"])), rows.folder / "a")

    mood = {name: value for name, (_, value) in values.items()}
    twin = {**chats.chat("q", "a"), "chat_template_kwargs": {"mood": mood}}
    assert chats.decode(rows.model, rows.examples("a")) == chats.decode(
        rows.model, rows.twin([twin])
    )


def test_a_bad_row_is_named_by_its_number(rows):
    table = pa.table({"Frage": ["q"] * 700, "answer": ["a"] * 599 + [None] + ["a"] * 100})
    pq.write_table(table, rows.folder / "rows.parquet", row_group_size=400)
    options = {"columns": "question=Frage"}
    assert 'rows.parquet, line 600: "answer" is null' in rows.refusal("rows.parquet", **options)
    assert len(rows.examples("rows.parquet", skip_bad_rows=True, **options)) == 699


@pytest.mark.parametrize("format", WRITERS)
def test_a_file_that_is_cut_short_is_refused(rows, format):
    WRITERS[format](table_of(TWINS["tools"]), path := rows.folder / "rows")
    os.truncate(path, path.stat().st_size - 40)
    assert "copy or write the file again" in rows.refusal("rows", skip_bad_rows=True)


def test_parts_without_rows_are_passed_over_unless_all_are(rows):
    table = table_of(TWINS["tools"])
    for number, part in enumerate([table[:0], table, table[:0]]):
        pq.write_table(part, rows.folder / f"part-{number}.parquet")

    assert rows.examples("part-*.parquet") == rows.twin(TWINS["tools"])
    assert "part-2.parquet has no rows" in rows.refusal("part-[02].parquet")


def test_offsets_that_point_outside_the_file_are_refused(rows):
    write_arrow(pa.table({"text": ["x" * 77, "y" * 11]}), path := rows.folder / "rows")
    offsets = bytes([77, 0, 0, 0, 88, 0, 0, 0])
    path.write_bytes(path.read_bytes().replace(offsets, b"\xff\xff\xff\x7f" + offsets[4:]))
    assert "rows, line 1: Arrow cannot read it" in rows.refusal("rows")


def test_a_small_file_cannot_stand_for_a_huge_row(rows):
    nulls = pa.LargeListArray.from_arrays([0, 2**31 - 1], pa.nulls(2**31 - 1))
    write_arrow(pa.table({"text": ["a"], "extra": nulls}), rows.folder / "rows")
    assert "line 1: the row is over the limit of 64 MiB" in rows.refusal("rows")


def test_gzipped_parquet_must_be_unpacked(rows):
    (rows.folder / "rows.gz").write_bytes(gzip.compress(data_sets.content_of("a.parquet")))
    assert "save it as a file, unpacked" in rows.refusal("rows.gz")


def test_without_the_module_the_message_says_what_to_install(rows):
    alone = shutil.copy(program_path(), rows.folder / "alone")
    rows.write(".", {"a.parquet": data_sets.content_of("a.parquet")})
    launcher = ["sh", "-c", f'shift; exec {alone} "$@"', "sh"]
    line = rows.refusal("a.parquet", launcher=launcher)
    assert "install nibble with pip, which brings it, or run `make arrow`" in line


# -- Folders and patterns --


def saved_to_disk(folder, *texts):
    """As save_to_disk lays it out, after a `map` has left its cache there."""
    folder.mkdir(parents=True)
    names = [f"data-{index:05}-of-{len(texts):05}.arrow" for index in range(len(texts))]
    for name, text in zip([*names, "cache-1f.arrow"], [*texts, "cached"], strict=True):
        write_arrow(pa.table({"text": [text]}), folder / name)
    (folder / "dataset_info.json").write_text("{}")
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": name} for name in names]})
    )


def test_a_folder_that_was_saved_to_disk_gives_its_listed_parts(rows):
    saved_to_disk(rows.folder / "saved/train", "one", "two")
    saved_to_disk(rows.folder / "saved/test", "three")
    (rows.folder / "saved/dataset_dict.json").write_text('{"splits": ["test", "train"]}')
    assert rows.texts("saved,saved:test,saved/train/") == ["one", "two", "three", "one", "two"]
    assert rows.refusal("saved:dev").endswith("add :SPLIT to its name, with one of: test, train")

    (rows.folder / "saved/train/data-00001-of-00002.arrow").unlink()
    assert "saved lacks train/data-00001-of-00002.arrow" in rows.refusal("saved")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_folder_and_the_hub_give_the_files_that_load_dataset_takes(rows, hub, name):
    layout = LAYOUTS[name]
    hub.push(f"owner/{name}", layout.files())
    rows.write("folder", layout.files())
    names = [(f"owner/{name}{ending}", places) for ending, places in layout.chosen.items()]
    names += [(f"folder{end}", places) for end, places in layout.chosen.items() if "/" not in end]
    expected = [layout.paths[place] for _, places in names for place in places]

    assert rows.texts(",".join(name for name, _ in names)) == expected
    assert sorted(hub.downloads) == sorted({"README.md", *expected})


def test_files_that_a_folder_leaves_out_are_counted(rows):
    paths = ["train-a.jsonl", "train-b.jsonl", "train-c.csv", "more.jsonl"]
    rows.write("folder", {path: data_sets.content_of(path) for path in paths})
    log = rows.run("folder").stderr
    assert "folder: passed over 1 file of another format than train-a.jsonl" in log
    assert "folder: passed over 1 file that no split has, such as more.jsonl" in log

    rows.write("exam", {path: data_sets.content_of(path) for path in ["chats.jsonl", "test.jsonl"]})
    assert 'its only split is "test", and chats.jsonl is in none' in rows.refusal("exam")
    shutil.copy(rows.folder / "exam/test.jsonl", rows.folder / "exam/test.jsonl.bak")
    assert rows.texts("exam:test") == ["test.jsonl"]
    assert "is a file, which has no splits" in rows.refusal("exam/test.jsonl:test")

    rows.write("empty", {"notes.md": b"text"})
    assert "empty has no file that ends in .parquet" in rows.refusal("empty")


def test_a_pattern_gives_its_files_in_the_order_of_their_bytes(rows):
    paths = ["a/b/3.jsonl", "a/10.jsonl", "a/2.jsonl", "a/.4.jsonl", "a/Z.csv", "[1].jsonl"]
    rows.write(".", {path: data_sets.content_of(path) for path in paths})
    assert rows.texts("a/*") == ["a/10.jsonl", "a/2.jsonl", "a/Z.csv"]
    assert rows.texts(f"{rows.folder}/?/**/[23].jsonl") == ["a/2.jsonl", "a/b/3.jsonl"]
    assert rows.texts("[1].jsonl") == ["[1].jsonl"]
    assert rows.refusal("a/*.parquet") == "no file matches a/*.parquet; correct the pattern"


def test_a_pattern_may_start_at_home_and_in_a_folder_with_brackets(rows):
    rows.write("my data [v2]", {"a.jsonl": data_sets.content_of("a.jsonl")})
    rows.nibble.environment["HOME"] = str(rows.folder)
    assert rows.texts("my data [v2]/*.jsonl,~/my data [v2]/?.jsonl") == ["a.jsonl"] * 2


# -- Slices --


def test_a_slice_has_the_rows_that_datasets_gives(rows, hub):
    def part(numbers):
        table = pa.table({"text": [f"{number}" for number in numbers]})
        pq.write_table(table, sink := pa.BufferOutputStream())
        return sink.getvalue().to_pybytes()

    files = {"a.parquet": part(range(4)), "b.parquet": part([]), "c.parquet": part(range(4, 10))}
    rows.write("set", files)
    hub.push("owner/set", files, "v1")
    expected = {
        "set[:3]": "012",
        "set:train[3:6]": "345",
        "set/*.parquet[-2:]": "89",
        "set[8:1_000]": "89",
        "set[:-7]": "012",
        "set[:25%]": "01",  # halves go to the even row
        "set[35%:55%]": "45",
        "set[-20%:]": "89",
        "owner/set:train[4:5]@v1": "4",
    }
    assert "".join(rows.texts(",".join(expected))) == "".join(expected.values())
    assert "the slice leaves none of the 10 rows" in rows.refusal("set[:4%]")
    assert "percents are at most 100" in rows.refusal("set[10%:1000]")


def test_a_slice_counts_bad_rows_and_keeps_the_numbers_of_lines(rows):
    rows.write(".", {"a.csv": b"Frage,answer\n,bad\nq,a\n\nq,b\n,bad\n"})
    assert len(rows.examples("a.csv[1:3]", columns="question=Frage")) == 2
    assert "a.csv, line 6" in rows.refusal("a.csv[1:]", columns="question=Frage")


# -- The hub --


def one_file(text):
    return {"rows.jsonl": json.dumps({"text": text}).encode()}


def test_a_revision_is_a_branch_a_ref_or_a_commit(rows, hub):
    first = hub.push("owner/set", one_file("first"))
    hub.push("owner/set", one_file("second"))
    converted = {
        f"{name}/train/0000.parquet": data_sets.content_of(f"{name}.parquet") for name in "ab"
    }
    hub.push("owner/set", converted, "refs/convert/parquet")
    names = f"owner/set,owner/set:train@{first},owner/set/b@refs/convert/parquet"
    assert rows.texts(names) == ["second", "first", "b.parquet"]

    hub.requests.clear()
    rows.nibble.environment["HF_HUB_OFFLINE"] = "1"
    assert rows.texts(names) == ["second", "first", "b.parquet"]
    assert hub.requests == []


def test_what_is_local_wins_and_a_missing_file_is_not_sought_on_the_hub(rows, hub):
    hub.push("owner/set", one_file("remote"))
    rows.write("owner/set", one_file("local"))
    assert rows.texts("owner/set") == ["local"]
    assert "cannot read data/train.jsonl: No such file" in rows.refusal("data/train.jsonl")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/two", "several subsets; add /SUBSET to its name, with one of: a, b"),
        ("owner/two/c", 'no subset "c"; add /SUBSET to its name, with one of: a, b'),
        ("owner/two/a:test", 'no split "test"; add :SPLIT to its name, with one of: train'),
        ("owner/two/a:train[:0.5%]", "a slice has whole rows or percents"),
        ("https://host/rows.parquet", "nibble reads no URL"),
        ("two:train", "there is no folder two; correct the path, or name a data set on the hub"),
        ("owner/two/a@v2", "has no revision v2"),
        ("owner/two/a@../../x", "is no revision"),
        ("owner/typo", "there is no file or folder owner/typo, and the hub shows no such data set"),
        ("owner/script", "try the hub's conversion, owner/script/SUBSET@refs/convert/parquet"),
        ("owner/nested", 'its card sets "field", which nibble does not follow'),
        ("owner/broken", "README.md cannot be read"),
        ("owner/escapes", "has no file that ends in"),
    ],
)
def test_a_name_that_cannot_be_followed_is_refused_before_any_data_comes(rows, hub, name, words):
    hub.push("owner/two", TWO_SUBSETS.files())
    hub.push("owner/script", {"script.py": b"", **one_file("raw")})
    card = b"---\nconfigs: [{config_name: a, field: data}]\n---\n"
    hub.push("owner/nested", {"README.md": card, **one_file("nested")})
    hub.push("owner/broken", {"README.md": b"---\nconfigs: [\n---\n", **one_file("broken")})
    hub.push("owner/escapes", {"a/../../b.jsonl": b"{}", "/c.jsonl": b"{}"})
    assert words in rows.refusal(name)
    assert set(hub.downloads) <= {"README.md"}


def test_a_gated_data_set_takes_a_token_that_its_storage_never_sees(rows, hub):
    hub.push("owner/set", LAYOUTS["pushed"].files())
    hub.tokens["owner/set"] = "hf_secret"
    assert f"accept its terms at {hub.endpoint}/datasets/owner/set" in rows.refusal("owner/set")
    rows.nibble.environment["HF_TOKEN"] = "hf_secret"
    assert len(rows.texts("owner/set")) == 2


def test_a_list_of_files_is_used_only_once_it_has_every_page(rows, hub):
    paths = [f"{index}.jsonl" for index in range(3 * data_hub.PAGE_SIZE + 1)]
    hub.push("owner/set", {path: data_sets.content_of(path) for path in paths})
    hub.failures["cursor=6"] = [404]
    assert "cannot list the files of owner/set" in rows.refusal("owner/set")
    hub.failures["cursor=6"] = [503, 429]
    assert rows.texts("owner/set") == paths


def test_a_resume_reads_the_commit_that_the_job_began_with(fleet, hub, small_job, undisturbed):
    def parquet_of(rows):
        pq.write_table(table_of(rows), sink := pa.BufferOutputStream())
        return {"train.parquet": sink.getvalue().to_pybytes()}

    rows = read_rows(small_job["data"])
    commit = hub.push("owner/set", parquet_of(rows))
    fleet.start(data="owner/set")
    fleet.save_at(2)
    fleet.kill()
    hub.push("owner/set", parquet_of(rows[::-1]))
    shutil.rmtree(fleet.output.folder.parent / "nibble/cache/huggingface")

    trained, log = fleet.finish_alone(data="owner/set")
    assert f"owner/set: 1 file, split train, commit {commit}" in log
    assert trained == undisturbed
    record = json.loads((fleet.output.folder / "nibble.json").read_text())
    assert record["step"] == STEP_COUNT
    assert record["course"] == {"data_commits": {"owner/set@main": commit}}


def test_held_out_data_never_defaults_to_the_training_split(nibble, hub, model):
    hub.push("owner/set", LAYOUTS["pushed"].files())
    job = {"model": model, "data": "owner/set", "output": "out", "max_steps": 1}
    line = error_line(nibble.run("train", status=1, eval_data="owner/set", **job))
    assert line.endswith("several splits; add :SPLIT to its name, with one of: test_sft, train")
