import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny

from wq.calibration.documents import read_corpus
from wq.calibration.windows import calibration_windows
from wq.errors import Refused
from wq.recipe import Calibration
from wq.source.model import Model
from wq.source.repository import open_repository

TEXTS = ["One, two; three.", 'A "quoted" word\nand a second line.', "Grüße aus Köln"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def model(source):
    return Model(open_repository(str(source())))


def windows_of(model, data, samples, seq_len, seed):
    return calibration_windows(model, Calibration(data=data, samples=samples, seq_len=seq_len, seed=seed))


def documents(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_corpus(str(path), False, 0).documents


def table(header, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([header, *enumerate(TEXTS), [], ["", ""]])
    return buffer.getvalue()


JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
SAVED_FORMS = {
    "plain.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"'),
    "array.json": json.dumps([{"content": text} for text in TEXTS], indent=2),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": table(["id", "text"], ","),
    "excel.csv": "\ufeffExported rows\r\n\r\n" + table(["ID", " Text "], ";"),
    "tabs.tsv": table(["id", "text"], "\t"),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_saved_forms_give_the_same_documents(tmp_path, name):
    assert documents(tmp_path / name, SAVED_FORMS[name]) == TEXTS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert read_corpus(str(tmp_path / "a.parquet"), False, 0).documents == TEXTS


def test_text_with_a_byte_order_mark_and_crlf(tmp_path):
    assert documents(tmp_path / "a.txt", "\ufeffone\r\ntwo") == ["one\ntwo"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        CHAT,
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
    ],
)
def test_chats_go_through_the_template(tmp_path, model, row):
    assert documents(tmp_path / "chat.jsonl", json.dumps(row)) == [CHAT]
    windows = windows_of(model, str(tmp_path / "chat.jsonl"), 4, 64, 0)
    assert model.tokenizer.decode(windows.ids[0]) == "<s>user\nHi</s>\n<s>assistant\nHello</s>\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2 has no text.*body"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.csv", "id,body\n1,a\n", "no column named text"),
        ("a.csv", "text\none, two\n", "line 2 has more cells"),
        ("a.txt", "Grüße".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.parquet", "text", "Parquet"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(Refused, match=cause):
        documents(tmp_path / name, content)


def test_no_sample_is_lost_for_its_length(tmp_path, model):
    texts = [tiny.PROSE[:40], tiny.PROSE[1000:1700], tiny.PROSE[5000:11000], "The very last words."]
    documents(tmp_path / "a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    windows = windows_of(model, str(tmp_path / "a.jsonl"), 1000, 64, 0)
    lengths = [len(model.tokenizer(text, add_special_tokens=False).input_ids) for text in texts]
    assert windows.tokens_used == windows.tokens_available == sum(lengths) + 3
    assert model.tokenizer.decode(windows.ids[-1]).endswith("</s>The very last words.")
    assert (windows.ids[:, 0] == model.tokenizer.bos_token_id).all()


def test_windows_span_all_the_text_and_follow_the_seed(model, text):
    tokens = model.tokenizer(text.read_text(encoding="utf-8"), add_special_tokens=False).input_ids
    windows = windows_of(model, str(text), 4, 32, 0)
    last = len(tokens) // 32 * 32
    assert windows.ids[0, 1:].tolist() == tokens[1:32]
    assert windows.ids[-1, 1:].tolist() == tokens[last - 31 : last]
    assert (windows.tokens_used, windows.tokens_available) == (128, len(tokens))
    drawn = [windows_of(model, str(text), 4, 32, seed).ids.tolist() for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
