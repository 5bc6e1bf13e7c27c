"""Accuracy: on the user's own questions, and on lm-evaluation-harness tasks."""

import json
import string
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
lazy import lm_eval
lazy from lm_eval.models.huggingface import HFLM
lazy from lm_eval.tasks import TaskManager

from wq import progress
from wq.calibration.documents import PROMPT_COLUMNS, read_rows
from wq.errors import Refused
from wq.source.model import Model

ANSWER_COLUMNS = ("answer", "target", "label")
SPARE_TOKENS = 8

Answers = list[tuple[Any, bool]]  # for each question: what the model said, and whether that is right


@dataclass(frozen=True)
class Question:
    prompt: str
    choices: tuple[str, ...]  # none for exact match
    answer: str


def read_task(name: str, limit: int | None) -> list[Question]:
    path = Path(name).expanduser()
    if not path.is_file():
        raise Refused(f"{name}: no such file; for a task of lm-evaluation-harness use --harness")
    rows = read_rows(path)
    if rows is None:
        raise Refused(f"{name}: a task is a .jsonl, .json, .csv or .parquet file")
    questions = [_question(place, row) for place, row in rows]
    if not questions:
        raise Refused(f"{name} holds no questions")
    return questions[:limit]


def _question(place: str, row: Any) -> Question:
    cells = {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    cells = {key: value for key, value in cells.items() if value is not None and str(value).strip()}
    prompt, answer = (
        next((cells[key] for key in keys if key in cells), None) for keys in (PROMPT_COLUMNS, ANSWER_COLUMNS)
    )
    if prompt is None or answer is None:
        raise Refused(f"{place} has no {'question' if prompt is None else 'answer'}")
    choices = cells.get("choices") or [cells[letter] for letter in string.ascii_lowercase[:10] if letter in cells]
    if isinstance(choices, str):
        try:
            choices = json.loads(choices) if choices.lstrip().startswith("[") else choices.split("|")
        except ValueError as error:
            raise Refused(f"{place}: choices are a JSON list, or texts with | between them") from error
    texts, said = tuple(str(choice).strip() for choice in choices), str(answer).strip()
    if not texts or (isinstance(answer, str) and said in texts):
        return Question(str(prompt), texts, said)
    by_name = {text.lower(): text for text in texts}
    names = (
        dict(zip(string.ascii_lowercase, texts, strict=False))
        | by_name
        | {str(n): text for n, text in enumerate(texts)}
    )
    if said.lower() not in names:
        raise Refused(f"{place}: the answer '{said}' is no choice's text, letter or index (counted from 0)")
    return Question(str(prompt), texts, names[said.lower()])


def answer_all(network: Any, baseline: Model, questions: Sequence[Question], description: str) -> Answers:
    answers: Answers = []
    for question in progress.track(questions, description):
        said = _choose(network, baseline, question) if question.choices else _complete(network, baseline, question)
        answers.append((said, said.casefold() == question.answer.casefold()))
    return answers


def _prompt_ids(baseline: Model, question: Question, room: int) -> list[int]:
    ids = baseline.tokenizer(question.prompt.rstrip(" ")).input_ids
    if baseline.context_length and len(ids) + room > baseline.context_length:
        raise Refused(
            f"a question is longer than the model's {baseline.context_length} positions: {question.prompt[:40]}"
        )
    return ids


def _continuation(baseline: Model, question: Question, text: str) -> list[int]:
    """Tokenized after the prompt, since a tokenizer may treat the start of a text differently."""
    prompt = question.prompt.rstrip(" ")
    start, whole = (
        baseline.tokenizer(one).input_ids for one in (prompt, prompt + ("" if prompt.endswith("\n") else " ") + text)
    )
    return (
        whole[len(start) :]
        if whole[: len(start)] == start
        else baseline.tokenizer(text, add_special_tokens=False).input_ids
    )


def _choose(network: Any, baseline: Model, question: Question) -> str:
    def log_probability(choice: str) -> float:
        ending = _continuation(baseline, question, choice)
        ids = torch.tensor([_prompt_ids(baseline, question, len(ending)) + ending], device=network.device)
        log_p = network(ids, use_cache=False).logits[0, -len(ending) - 1 : -1].float().log_softmax(-1)
        return log_p.gather(1, ids[0, ids.shape[1] - len(ending) :, None]).sum().item()

    return max(question.choices, key=log_probability)


def _complete(network: Any, baseline: Model, question: Question) -> str:
    room = len(_continuation(baseline, question, question.answer)) + SPARE_TOKENS
    ids = torch.tensor([_prompt_ids(baseline, question, room)], device=network.device)
    output = network.generate(ids, max_new_tokens=room, do_sample=False, eos_token_id=baseline.stop_ids or None)
    text = baseline.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
    return text.strip().partition("\n")[0].strip()


def harness_tasks(names: Sequence[str]) -> Any:
    """Names of its tasks, or their YAML files."""
    if not find_spec("lm_eval"):
        raise Refused("--harness needs lm-evaluation-harness: install wq with its `harness` extra")
    manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
    if unknown := next((name for name in names if not Path(name).is_file() and name not in manager.all_tasks), None):
        raise Refused(f"lm-evaluation-harness has no task {unknown}")
    return manager


def run_harness(
    network: Any, baseline: Model, manager: Any, names: Sequence[str], limit: int | None
) -> dict[str, Answers]:
    progress.say(f"Running {', '.join(names)}")
    results = lm_eval.simple_evaluate(
        HFLM(network, tokenizer=baseline.tokenizer),
        tasks=list(names),
        task_manager=manager,
        limit=limit,
        bootstrap_iters=0,
    )
    answers = {}
    for task, samples in results["samples"].items():
        metric = next((name for name in ("acc", "exact_match") if name in samples[0]), None)
        if metric is None:
            raise Refused(f"the task {task} has no accuracy (acc or exact_match)")
        samples = [sample for sample in samples if sample.get("filter") == samples[0].get("filter")]
        answers[task] = [
            (_said(sample), bool(sample[metric])) for sample in sorted(samples, key=lambda one: one["doc_id"])
        ]
    return answers


def _said(sample: dict[str, Any]) -> Any:
    responses = sample["filtered_resps"]
    if isinstance(responses[0], str):
        return responses
    if len(responses) == 1:
        return responses[0][1]  # whether greedy decoding gives the target
    return max(range(len(responses)), key=lambda index: responses[index][0])


def summarize(answers: Answers, baseline: Answers) -> dict[str, Any]:
    pairs = list(zip(answers, baseline, strict=True))
    return {
        "questions": len(answers),
        "accuracy": sum(right for _, right in answers) / len(answers),
        "flipped": sum(ours[0] != theirs[0] for ours, theirs in pairs),
        "right_to_wrong": sum(theirs[1] and not ours[1] for ours, theirs in pairs),
        "wrong_to_right": sum(ours[1] and not theirs[1] for ours, theirs in pairs),
    }
