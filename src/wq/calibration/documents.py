"""Calibration and test data as documents: from the built-in text, a file or a Hub data set."""

import csv
import gzip
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import datasets
lazy import pyarrow
lazy import pyarrow.parquet

from wq.errors import Failed, Refused, first_line
from wq.hashing import hash_file
from wq.recipe import looks_like_path

BUILTIN = Path(__file__).parent / "builtin"
MAX_FILE_BYTES = 256 * 2**20
TEXT_COLUMNS = ("text", "content", "document")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "input")
REPLY_COLUMNS = ("completion", "response", "output", "answer")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
FILE_SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".gz")

Document = str | list[dict[str, Any]]  # a text, or a chat's messages


@dataclass(frozen=True)
class HubData:
    repo: str
    config: str | None = None
    split: str | None = None
    files: Mapping[str, str] | None = None  # by split; naming one shard spares a listing of thousands
    rows_are_lines: bool = False


NAMED_DATA = {
    "c4": HubData(
        "allenai/c4",
        files={"train": "en/c4-train.00000-of-01024.json.gz", "test": "en/c4-validation.00000-of-00008.json.gz"},
    ),
    "wikitext2": HubData("Salesforce/wikitext", "wikitext-2-raw-v1", rows_are_lines=True),
    "pileval": HubData("mit-han-lab/pile-val-backup", split="validation"),
}


@dataclass(frozen=True)
class Corpus:
    identity: dict[str, str]  # for the record: a name, and for a file its hash
    documents: list[Document]
    path: Path | None = None


def read_corpus(name: str, held_out: bool, stream_characters: int) -> Corpus:
    """`held_out` picks the test part of data that has one. A Hub data set is read up to `stream_characters`."""
    path = Path(name).expanduser()
    if name.lower() == "builtin":
        files = sorted((BUILTIN / ("held-out" if held_out else "calibration")).iterdir())
        corpus = Corpus({"data": "builtin"}, [document for file in files for document in _read_file(file)])
    elif path.is_file():
        documents = list(_read_file(path))
        corpus = Corpus({"data": path.name, "sha256": hash_file(path)}, documents, path)
    elif name.lower() in NAMED_DATA:
        corpus = Corpus({"data": name.lower()}, _stream(NAMED_DATA[name.lower()], held_out, stream_characters))
    elif path.exists():
        raise Refused(f"{name} is not a regular file; give a text, JSONL, CSV or Parquet file")
    elif looks_like_path(name) or path.suffix.lower() in FILE_SUFFIXES:
        raise Refused(f"{name}: no such file")
    elif name.partition(":")[0].count("/") != 1:
        raise Refused(f"{name} is no file, no Hub data set (owner/name) and none of builtin, {', '.join(NAMED_DATA)}")
    else:
        repo, config, split = [*name.split(":", 2), "", ""][:3]
        data = HubData(repo, config or None, split or None)
        corpus = Corpus({"data": name}, _stream(data, held_out, stream_characters))
    if not any(document.strip() if isinstance(document, str) else document for document in corpus.documents):
        raise Refused(f"{name} holds no text")
    return corpus


def read_rows(path: Path) -> Iterator[tuple[str, Any]] | None:
    """A table's rows, each with the place to name in a message; None for a plain text."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix in (".csv", ".tsv"):
        return _csv_rows(path)
    return _json_rows(path) if suffix in (".json", ".jsonl", ".ndjson") else None


def _read_file(path: Path) -> Iterable[Document]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise _too_large(path)
    rows = read_rows(path)
    return [_read_text(path)] if rows is None else _documents(rows)


def _too_large(path: Path) -> Refused:
    return Refused(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB; a few MiB of it are enough")


def _read_text(path: Path) -> str:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except UnicodeDecodeError as error:
        raise Refused(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError) as error:
        raise Refused(f"{path} is damaged or cut short: {error}") from error
    if len(text) > MAX_FILE_BYTES:
        raise _too_large(path)
    if "\0" in text:
        raise Refused(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """One value a line, or one array of them."""
    text, decoder = _read_text(path), json.JSONDecoder()
    line, start = 1, 0
    while (end := json.decoder.WHITESPACE.match(text, start).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", start, end)
        try:
            value, start = decoder.raw_decode(text, end)
        except json.JSONDecodeError as error:
            raise Refused(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
        except RecursionError as error:
            raise Refused(f"{path}, line {line}: nested too deeply") from error
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", end, start)


def _csv_rows(path: Path) -> Iterator[tuple[str, Any]]:
    text = _read_text(path)
    csv.field_size_limit(MAX_FILE_BYTES)
    known = {*TEXT_COLUMNS, *PROMPT_COLUMNS}
    # The header is the first row that names a known column, under whichever separator makes it do so.
    for number, line in enumerate(text.split("\n", 20)[:20]):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if not known & {name.strip().lower() for name in header}:
                continue
            rows = csv.reader(io.StringIO("".join(text.split("\n", number + 1)[number + 1 :])), delimiter=delimiter)
            for row in rows:
                place = f"{path}, line {rows.line_num + number + 1}"
                if any(cell.strip() for cell in row[len(header) :]):
                    raise Refused(f"{place} has more cells than the header; quote text that holds '{delimiter}'")
                if any(cell.strip() for cell in row):
                    yield place, dict(zip(header, row, strict=False))
            return
    if text.strip():
        raise Refused(f"{path} has no column named text, content, prompt or question")


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise Refused(f"{path} is not a readable Parquet file: {first_line(error)}") from error
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _documents(rows: Iterable[tuple[str, Any]]) -> Iterator[Document]:
    documents = (_document(place, row) for place, row in rows)
    return (document for document in documents if (document.strip() if isinstance(document, str) else document))


def _document(place: str, row: Any) -> Document:
    if row is None or isinstance(row, str):
        return row or ""
    if _is_chat(row):
        return _chat(place, row)
    if not isinstance(row, dict):
        raise Refused(f"{place} is neither a text nor an object")
    cells = {str(name).strip().lower(): value for name, value in row.items()}
    if chat := next((cells[name] for name in CHAT_COLUMNS if cells.get(name)), None):
        return _chat(place, chat)
    text, prompt, reply = (
        [cells[name] for name in names if isinstance(cells.get(name), str) and cells[name].strip()]
        for names in (TEXT_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS)
    )
    if prompt and reply and not text:
        return [{"role": "user", "content": "\n\n".join(prompt)}, {"role": "assistant", "content": reply[0]}]
    if text or prompt:
        return (text or prompt)[0]
    known = [cells[name] for name in (*TEXT_COLUMNS, *CHAT_COLUMNS, *PROMPT_COLUMNS) if name in cells]
    if any(value and not isinstance(value, str) for value in known) or (cells and not known):
        raise Refused(f"{place} has no text under 'text', 'messages' or 'prompt'; it has {', '.join(cells)}")
    return ""


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and {"role", "from"} & set(item) for item in value)


def _chat(place: str, messages: Any) -> Document:
    if not _is_chat(messages):
        raise Refused(f"{place}: messages must be a list of objects with 'role' and 'content'")
    return [
        message
        if "role" in message
        else {"role": SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message.get("value", "")}
        for message in messages
    ]


def _stream(data: HubData, held_out: bool, characters: int) -> list[Document]:
    split = data.split or ("test" if held_out else "train")
    files = {split: data.files[split]} if data.files else None
    try:
        splits = datasets.load_dataset(data.repo, data.config, data_files=files, streaming=True)
        if split not in splits and (data.split or len(splits) > 1):
            raise Refused(f"{data.repo} has no split '{split}'; write {data.repo}:CONFIG:SPLIT with {list(splits)}")
        rows = splits[split if split in splits else next(iter(splits))]
        if data.rows_are_lines:
            return ["\n\n".join(row["text"] for row in rows)]  # joined as in the GPTQ paper's code
        documents = []
        for document in _documents((f"{data.repo}, row {number}", row) for number, row in enumerate(rows, 1)):
            documents.append(document)
            if (characters := characters - len(str(document))) <= 0:
                break
        return documents
    except datasets.exceptions.DatasetNotFoundError as error:
        raise Refused(
            f"{data.repo} is no file, and on the Hub the data set is missing, private or gated: "
            "check the spelling, or log in with `hf auth login` or set HF_TOKEN"
        ) from error
    except (ValueError, FileNotFoundError) as error:
        raise Refused(f"cannot read the data set {data.repo}: {first_line(error)}") from error
    except OSError as error:
        raise Failed(f"cannot get the data set {data.repo}: {first_line(error)}; `builtin` needs no Hub") from error
