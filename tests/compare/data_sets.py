"""What `datasets` and pandas write gives the examples of its JSON Lines twin, and nibble takes the
files from a mock hub that `load_dataset` takes from it."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from support import data_hub, data_sets
from support.data import Row, write_rows
from support.program import Nibble


def write_in_every_way(rows: list[Row], folder: Path) -> Iterator[Path]:
    """Gives each name for --data."""
    import datasets
    import pandas

    padded = [dict.fromkeys(key for row in rows for key in row) | row for row in rows]
    plain = datasets.Dataset.from_list(padded)
    # This one keeps objects that differ in their keys as JSON.
    loaded = datasets.load_dataset("json", data_files=str(folder / "twin.jsonl"), split="train")
    for kind, data in {"plain": plain, "loaded": loaded}.items():
        parts = folder / f"{kind}-parts"
        for index in range(2):
            path = parts / f"data/train-{index:05}-of-00002.parquet"
            data.shard(2, index).to_parquet(path, batch_size=2)
        yield from (parts, parts / "**/*.parquet")
        # to_parquet knows only snappy.
        pq.write_table(data.data.table, folder / f"{kind}.zstd", compression="zstd")
        yield folder / f"{kind}.zstd"
        data.save_to_disk(folder / kind, num_shards=2)
        datasets.load_from_disk(folder / kind).map(lambda _: {"mapped": 1})
        yield folder / kind
        splits = datasets.DatasetDict(test=data.select([0]), train=data)
        splits.save_to_disk(folder / f"{kind}-splits")
        yield folder / f"{kind}-splits"

    frame = pandas.DataFrame(padded, dtype=object)
    for compression in "snappy", "zstd", "gzip", "brotli", "lz4":
        frame.to_parquet(folder / f"pandas-{compression}", compression=compression, index=True)
        yield folder / f"pandas-{compression}"
    frame.to_feather(folder / "pandas.feather")
    yield folder / "pandas.feather"


def compare_twins(nibble: Nibble, model: Path, scratch: Path) -> None:
    for kind, rows in data_sets.TWINS.items():
        (folder := scratch / kind).mkdir()
        twin = write_rows(folder / "twin.jsonl", rows)
        expected = nibble.run("data", model=model, data=twin, json=True).stdout
        names = list(write_in_every_way(rows, folder))
        for name in names:
            assert nibble.run("data", model=model, data=name, json=True).stdout == expected, name
        print(f"{kind}: {len(names)} ways to write it give the examples of its JSON Lines")


def compare_layouts(nibble: Nibble, model: Path, hub: data_hub.Hub, scratch: Path) -> None:
    import datasets

    for name, layout in {**data_sets.LAYOUTS, "two": data_sets.TWO_SUBSETS}.items():
        hub.push(f"owner/{name}", layout.files())
        for ending, places in layout.chosen.items():
            subset, split = data_sets.subset_and_split(ending)
            splits = datasets.load_dataset(f"owner/{name}", subset)
            theirs = list(splits[split or ("train" if len(splits) > 1 else min(splits))]["text"])
            assert theirs == [layout.paths[place] for place in places], (name, ending, theirs)

            twin = write_rows(scratch / "twin.jsonl", ({"text": text} for text in theirs))
            ours, expected = (
                nibble.run("data", model=model, data=data, json=True).stdout
                for data in (f"owner/{name}{ending}", twin)
            )
            assert ours == expected, (name, ending)
        print(f"{name}: the files of load_dataset, for {json.dumps(list(layout.chosen))}")


def compare_caches(nibble: Nibble, model: Path, hub: data_hub.Hub, scratch: Path) -> None:
    """Each reads, without the hub, what the other has downloaded."""
    import huggingface_hub

    files = data_sets.LAYOUTS["split-in-folder"].files()
    del files["trainer/c.jsonl"]
    for name in "ours", "theirs":
        hub.push(f"owner/{name}", files)
    nibble.environment["HF_HUB_CACHE"] = cache = str(scratch / "shared-cache")
    nibble.run("data", model=model, data="owner/ours,owner/ours:validation")
    huggingface_hub.snapshot_download("owner/theirs", repo_type="dataset", cache_dir=cache)

    hub.requests.clear()
    nibble.environment["HF_HUB_OFFLINE"] = "1"
    nibble.run("data", model=model, data="owner/theirs")
    snapshot = huggingface_hub.snapshot_download(
        "owner/ours", repo_type="dataset", cache_dir=cache, local_files_only=True
    )
    assert {path: Path(snapshot, path).read_bytes() for path in files} == files
    assert hub.requests == []
    print("huggingface_hub and nibble read each other's cache")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, data_hub.serve() as hub:
        scratch = Path(name)
        # The libraries read these as they are imported.
        for variable in [variable for variable in os.environ if variable.startswith("HF_")]:
            del os.environ[variable]
        os.environ.update(HF_ENDPOINT=hub.endpoint, HF_HOME=name, HF_HUB_DISABLE_PROGRESS_BARS="1")
        import datasets

        datasets.disable_progress_bars()
        # Both would ask servers of their own.
        datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

        model = data_sets.write_tokenizer(scratch / "model")
        with Nibble(scratch / "nibble") as nibble:
            compare_twins(nibble, model, scratch)
            del nibble.environment["HF_HUB_OFFLINE"]
            nibble.environment["HF_ENDPOINT"] = hub.endpoint
            compare_layouts(nibble, model, hub, scratch)
            compare_caches(nibble, model, hub, scratch)


if __name__ == "__main__":
    main()
