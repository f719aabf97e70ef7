"""What holds for every format: a fill changes only the gaps, and a failed write is an error."""

import gc
import gzip
import io
import os
import stat
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from shell import full_disk, umask

from torchimpute.cli import source
from torchimpute.cli.formats import FORMATS, SasFile

NUMBERS = ["int8", "int16", "int32", "float32", "float64"]


def word(rng):
    return "".join(rng.choice(list("abcé ж_<&"), 6)).strip() + "x"


def random_frame(rng):
    """Related columns of random types, and one of text. A cell in seven is a gap."""
    level = rng.integers(3, size=40)
    frame = pd.DataFrame({"k": np.array(["lo", "mid", "é"])[level]})
    for j, kind in enumerate(rng.choice(NUMBERS, rng.integers(2, 6))):
        values = (20 * level + rng.uniform(10, 20, 40)).astype(kind)
        frame[f"v{j}"] = pd.array(values, kind.capitalize() if "int" in kind else kind)
    return frame.mask((np.arange(40)[:, None] + rng.integers(7, size=frame.shape[1])) % 7 == 0)


def arrow_table(frame, rng):
    table = pa.Table.from_pandas(frame.astype({"k": "category"}))
    fields = [field.with_metadata({"unit": word(rng)}) for field in table.schema]
    return table.cast(pa.schema(fields, table.schema.metadata | {"by": word(rng)}))


def labels(frame, rng):
    return {
        "file_label": word(rng),
        "column_labels": {name: word(rng) for name in frame},
        "variable_value_labels": {"v0": {int(rng.integers(10, 20)): word(rng)}},
    }


# Each format is a pair: write(frame, path, rng), and read(path) -> the cells and all the rest.


def write_text(frame, path, rng):
    text = frame.to_csv(index=False, sep=rng.choice(list(";|,")), lineterminator="\r\n")
    Path(path).write_bytes(f"\ufeff{text}".encode())


def read_text(path):
    lines = Path(path).read_bytes().split(b"\r\n")
    cells = pd.read_csv(path, sep=chr(lines[0][4]), encoding="utf-8-sig")
    return cells, (lines[0], len(lines))


def write_parquet(frame, path, rng):
    table, codec = arrow_table(frame, rng), str(rng.choice(["zstd", "gzip", "none"]))
    with pq.ParquetWriter(path, table.schema, compression=codec) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"geo": word(rng)})


def read_parquet(path):
    file = pq.ParquetFile(path)
    keys = {key: value for key, value in file.metadata.metadata.items() if key != b"ARROW:schema"}
    fields = [(field, field.metadata) for field in file.schema_arrow]
    return file.read().to_pandas(), (keys, fields, file.metadata.row_group(0).column(0).compression)


def write_arrow(frame, path, rng):
    table = arrow_table(frame, rng)
    with pa.ipc.new_file(path, table.schema, metadata={"end": word(rng)}) as writer:
        for batch in table.to_batches(rng.integers(5, 40)):
            writer.write_batch(batch, {"part": word(rng)})


def read_arrow(path):
    file = pa.ipc.open_file(Path(path).read_bytes())
    batches = map(file.get_batch_with_custom_metadata, range(file.num_record_batches))
    about = [(len(batch), dict(metadata)) for batch, metadata in batches]
    return file.read_pandas(), (file.schema.serialize().to_pybytes(), file.metadata, about)


def write_array(frame, path, rng):
    cells = frame.drop(columns="k").to_numpy(float, na_value=np.nan)
    np.save(path, cells.astype(rng.choice(["<f2", ">f4", "<f8"])).reshape(4, 10, -1))


def read_array(path):
    array = np.load(path)
    return pd.DataFrame(array.reshape(40, -1).astype(float)), (array.dtype, array.shape)


def write_workbook(frame, path, rng):
    with pd.ExcelWriter(path) as writer:
        frame.to_excel(writer, sheet_name=word(rng), index=False)
        writer.book.properties.title = word(rng)
        writer.book.create_sheet("Notes")["A1"] = word(rng)
        for cell in writer.book.worksheets[0]["B"]:
            cell.number_format = str(rng.choice(["0.0", "0%"]))


def read_workbook(path):
    with zipfile.ZipFile(path) as archive:
        rest = {name: archive.read(name) for name in archive.namelist() if "sheet1" not in name}
    styles = [cell.number_format for cell in openpyxl.load_workbook(path).worksheets[0]["B"]]
    return pd.read_excel(path), (rest, styles)


def write_stata(frame, path, rng):
    settings = dict(
        zip(
            ["data_label", "variable_labels", "value_labels"],
            labels(frame, rng).values(),
            strict=True,
        )
    )
    version = rng.choice([118, 119])
    frame.fillna({"k": ""}).to_stata(path, write_index=False, version=version, **settings)


def write_spss(frame, path, rng):
    frame = frame.astype({name: float for name in frame if name != "k"})
    settings = {"note": word(rng), "variable_measure": {"v1": "scale"}}
    settings |= {"missing_ranges": {"v1": [-9]}, "variable_format": {"v1": "F6.3"}}
    pyreadstat.write_sav(frame, path, **settings, **labels(frame, rng))


def read_labelled(path):
    cells, about = getattr(pyreadstat, f"read_{path[-3:]}")(path, user_missing=True)
    return cells.replace("", None), {k: v for k, v in vars(about).items() if "_time" not in k}


FILES = {
    "csv": (write_text, read_text),
    "parquet": (write_parquet, read_parquet),
    "arrow": (write_arrow, read_arrow),
    "npy": (write_array, read_array),
    "xlsx": (write_workbook, read_workbook),
    "dta": (write_stata, read_labelled),
    "sav": (write_spss, read_labelled),
}


def test_every_format_that_can_be_written_is_covered():
    assert {f".{suffix}" for suffix in FILES} == {
        k.suffixes[0] for k in FORMATS if k is not SasFile
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("suffix", FILES)
def test_metadata_types_and_permissions_survive_a_fill(shell, monkeypatch, suffix, seed):
    monkeypatch.setattr(source, "BATCH_ROWS", 16)
    (write, read), rng = FILES[suffix], np.random.default_rng([seed, *suffix.encode()])
    given, output = f"in.{suffix}", f"in.{suffix}" if seed % 2 else f"out.{suffix}"
    write(random_frame(rng), given, rng)
    os.chmod(given, mode := int(rng.choice([0o600, 0o640, 0o644])))
    before, about = read(given)
    with umask(0o022):
        shell("fill", given, "-o", output, "--method=knn")
    after, own = read(output)
    assert own == about and stat.S_IMODE(os.stat(output).st_mode) == mode
    assert before.isna().any().all() and after.notna().all(axis=None)
    known = before.notna().to_numpy()
    assert after.to_numpy(object)[known].tolist() == before.to_numpy(object)[known].tolist()


@pytest.mark.parametrize(
    "suffix", [*FILES, "zsav", "csv.gz", "csv.bz2", "csv.xz", "csv.zst", "xlsx.gz"]
)
def test_a_full_disk_is_named_and_leaves_no_short_file(shell, monkeypatch, suffix):
    x, output = np.random.default_rng(0).normal(size=(200, 3)), f"out.{suffix}"
    pd.DataFrame(x, columns=list("abc")).mask(x > 2).to_csv("in.csv", index=False)
    shell("fill", "in.csv", "-o", output, "--method=knn")
    size, unraised = os.path.getsize(output), []
    monkeypatch.setattr(sys, "unraisablehook", unraised.append)
    for room in (100, size // 2, size - 20):  # ReadStat misses a failure at byte 100 of a .dta
        with full_disk(room):
            error = shell.refuses("fill", "in.csv", "-o", output, "--method=knn")
            gc.collect(1)
        assert f"error: {output}" in error and "File too large" in error
    assert not unraised


def test_a_full_temporary_folder_is_named(shell):
    pd.DataFrame(np.ones((200, 3))).add_prefix("c").to_csv("in.csv.gz", index=False)
    with full_disk(500):
        error = shell.refuses("fill", "in.csv.gz", "-o", "out.csv")
    assert f"in.csv.gz, by way of TMPDIR={tempfile.gettempdir()}: File too large" in error


def test_a_compressed_workbook_is_copied(shell):
    pd.DataFrame({"a": [1, None, 1], "b": 2}).to_csv("in.csv", index=False)
    shell("fill", "in.csv", "-o", "in.xlsx.gz", "--only=b")
    shell("fill", "in.xlsx.gz", "-o", "out.xlsx.gz")
    assert pd.read_excel(io.BytesIO(gzip.decompress(Path("out.xlsx.gz").read_bytes())))["a"][1] == 1
