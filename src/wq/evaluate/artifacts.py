"""`wq eval`: artifacts beside the model that they were made from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import Any

import torch

from wq import memory
from wq.calibration.windows import held_out_windows, window_length
from wq.errors import Failed, first_line
from wq.evaluate import generations, tasks
from wq.evaluate.cost import Workload, time_checkpoint, time_gguf
from wq.evaluate.quality import Quality, compare, differ
from wq.evaluate.request import Request
from wq.evaluate.subjects import Subject, model_subject, open_baseline, open_subject, require_made_from
from wq.llama.programs import find_llama_cpp
from wq.machine import faithful_arithmetic, prepare_device
from wq.source.artifact import Artifact, locate


@dataclass
class Entry:
    """One model's results. After a failure it is left out of the remaining steps."""

    result: dict[str, Any]
    artifact: Artifact | None = None
    subject: Subject = field(init=False)
    qualities: dict[str, Quality] = field(default_factory=dict)

    def fail(self, error: Exception) -> None:
        message = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {first_line(error)}"
        self.result |= {"error": message, "exit_code": error.exit_code if isinstance(error, Failed) else 1}

    @contextmanager
    def isolated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if "artifact" not in self.result:  # nothing can be compared without the baseline
                raise
            self.fail(error)


class Evaluation:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.device = prepare_device(request.device, request.threads)
        self.entries = [Entry({"artifact": name}) for name in dict.fromkeys(request.artifacts)]
        self.result: dict[str, Any] = {"artifacts": [entry.result for entry in self.entries], "notes": []}

    def run(self) -> dict[str, Any]:
        request, records = self.request, {}
        for entry in self.entries:
            with entry.isolated():
                entry.artifact = locate(entry.result["artifact"])
                records[entry.artifact.name] = entry.artifact.record
        if not self._sound():
            return self.result
        self.model = model = open_baseline(records, request)

        length = window_length(model, request.seq_len)
        texts = {text: held_out_windows(model, text, request.windows, length).ids for text in request.texts}
        questions = {name: tasks.read_task(name, request.limit) for name in request.tasks}
        harness = tasks.harness_tasks(request.harness) if request.harness else None
        settings = (request.prompts, request.temperatures, request.seeds, request.new_tokens)
        cases = generations.make_cases(model, *settings) if request.generate else []

        self._open_subjects(records)
        self._measure_quality(texts)
        if self._sound() and (questions or harness or cases):
            self._measure_behaviour(questions, harness, cases)
        if self._sound() and request.speed:
            self._measure_cost()
        return self.result

    def _sound(self) -> list[Entry]:
        return [entry for entry in self.entries if "error" not in entry.result]

    def _open_subjects(self, records: dict[str, Any]) -> None:
        model = self.model
        arithmetic = faithful_arithmetic(self.device, model.dtype)
        name = " + ".join(one.name for one in (model.repository, model.adapter) if one)
        self.baseline = Entry({"name": name})
        self.baseline.subject = model_subject(name, model, arithmetic)
        self.result["baseline"] = self.baseline.result
        for entry in self._sound():
            with entry.isolated():
                assert entry.artifact
                for key, repository in (("source", model.repository), ("adapter", model.adapter)):
                    if key in records[entry.artifact.name]:
                        require_made_from(entry.artifact.name, records[entry.artifact.name][key], repository)
                entry.subject = open_subject(entry.artifact, model, arithmetic)
        for entry in (self.baseline, *self._sound()):
            bits = round(8 * entry.subject.bytes / model.skeleton.parameter_count, 3)
            entry.result |= {"format": entry.subject.format, "bytes": entry.subject.bytes, "bits_per_weight": bits}

    def _measure_quality(self, texts: dict[str, torch.Tensor]) -> None:
        """All texts in one go, so that each artifact is decoded as seldom as possible."""
        if not (entries := self._sound()):
            return

        def failed(index: int, error: Exception) -> None:
            entries[index].fail(error)

        runners, windows = [entry.subject.runner for entry in entries], torch.cat(list(texts.values()))
        qualities = compare(self.baseline.subject.runner, runners, windows, "Scoring", failed)
        for entry, quality in zip(entries, qualities, strict=True):
            if "error" not in entry.result:
                entry.qualities = dict(zip(texts, quality.split([len(ids) for ids in texts.values()]), strict=True))
                entry.result["quality"] = {text: part.summary() for text, part in entry.qualities.items()}
        for text, (first, second) in product(texts, combinations(self._sound(), 2)):
            if not differ(first.qualities[text], second.qualities[text]):
                names = first.subject.name, second.subject.name
                self.result["notes"].append(f"{names[0]} and {names[1]} do not differ beyond noise on {text}")

    def _measure_behaviour(self, questions: dict[str, Any], harness: Any, cases: list[generations.Case]) -> None:
        """These need a whole model in memory, so one at a time."""
        request, model = self.request, self.model
        self.result["cases"] = [
            {"prompt": one.prompt, "temperature": one.temperature, "seed": one.seed} for one in cases
        ]
        for entry in (self.baseline, *self._sound()):
            with entry.isolated():
                network, name = entry.subject.runner.whole(), entry.subject.name
                answers = {
                    task: tasks.answer_all(network, model, asked, f"Asking {name}") for task, asked in questions.items()
                }
                answers |= tasks.run_harness(network, model, harness, request.harness, request.limit) if harness else {}
                outputs = (
                    generations.generate_all(network, model, cases, request.new_tokens, f"Generating with {name}")
                    if cases
                    else []
                )
                del network
                if entry is self.baseline:
                    true_answers, true_outputs = answers, outputs
                entry.result["tasks"] = {task: tasks.summarize(answers[task], true_answers[task]) for task in answers}
                entry.result["generations"] = [
                    generations.describe(model, *pair) for pair in zip(outputs, true_outputs, strict=True)
                ]
            memory.release()

    def _measure_cost(self) -> None:
        workload = Workload.fitting(self.model, self.request.batch_sizes, self.request.repeats)
        self.baseline.result["cost"] = time_checkpoint(self.baseline.subject, self.model, workload, self.device)
        baseline_rate = self.baseline.result["cost"]["speed"][0]["tokens_per_second"]
        for entry in self._sound():
            with entry.isolated():
                subject = entry.subject
                if subject.format == "gguf":
                    cost = time_gguf(subject, find_llama_cpp(self.request.llama_cpp, torch.get_num_threads()), workload)
                else:
                    cost = time_checkpoint(subject, self.model, workload, self.device)
                entry.result["cost"] = cost
                if cost["expands_weights"]:
                    self.result["notes"].append(
                        f"transformers expands {subject.name} to full size, so it saves no memory there"
                    )
                if cost["speed"][0]["tokens_per_second"]["max"] < baseline_rate["min"]:
                    self.result["notes"].append(f"{subject.name} generates more slowly than its source here")
