"""How far some models' predictions are from their source's, on the same tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from wq import memory, progress
from wq.source.runner import Runner

TOKENS_PER_ROUND = 16384  # bounds the activations; the weights are read again for each round
HEAD_CALL_TOKENS = 128
CALLS_PER_REPORT = 8
LOGITS_PER_CHUNK = 2**20  # stays in a CPU's cache


@dataclass(frozen=True)
class Quality:
    """Every tensor is [windows, tokens - 1]: each position predicts the next token."""

    kl: Tensor  # KL(source ‖ model), in nats
    agrees: Tensor  # on the likeliest token
    loss: Tensor
    source_loss: Tensor

    def split(self, windows: list[int]) -> list[Quality]:
        return list(map(Quality, *(values.split(windows) for values in vars(self).values()), strict=True))

    def summary(self) -> dict[str, float]:
        kl = self.kl.double()
        return {
            "kl": kl.mean().item(),
            "kl_standard_error": _standard_error(kl),
            "kl_p99": kl.quantile(0.99).item(),
            "top1": self.agrees.double().mean().item(),
            "ppl": self.loss.double().mean().exp().item(),
            "source_ppl": self.source_loss.double().mean().exp().item(),
            "tokens": kl.numel(),
        }


def differ(first: Quality, second: Quality) -> bool:
    """By more than two standard errors of the difference on the same tokens."""
    gap = first.kl.double() - second.kl.double()
    return not abs(gap.mean().item()) <= 2 * _standard_error(gap)


def _standard_error(values: Tensor) -> float:
    """Over windows where there are several, since the tokens of one are not independent."""
    samples = values.mean(1) if len(values) > 1 else values[0]
    return samples.std().item() / math.sqrt(len(samples))


def compare(
    source: Runner,
    others: Sequence[Runner],
    windows: Tensor,
    description: str,
    on_failure: Callable[[int, Exception], None] | None = None,
    call_tokens: int = HEAD_CALL_TOKENS,
) -> list[Quality]:
    """With `on_failure`, a model that fails is reported by its index and gets NaN, and the others go on."""
    rounds = windows.split(max(1, TOKENS_PER_ROUND // windows.shape[1]))
    blocks = sum(len(runner.skeleton.blocks) for runner in (source, *others))
    head_steps = blocks / 2  # a rough share of the time
    figures = torch.full((len(others), 4, *windows[:, 1:].shape), math.nan)
    sound, done = dict(enumerate(others)), 0.0

    def step(amount: float = 1) -> None:
        nonlocal done
        report(done := done + amount)

    def of_each[T](work: Callable[[Runner], T]) -> dict[Runner, T]:
        results = {source: work(source)}
        for index, runner in list(sound.items()):
            try:
                results[runner] = work(runner)
            except Exception as error:
                if on_failure is None:
                    raise
                on_failure(index, error)
                del sound[index]
        return results

    def score(ids: Tensor, into: Tensor) -> None:
        """All that it holds is gone when it returns, so the next round starts as the first did."""
        hidden = of_each(lambda runner: _last_hidden(runner, ids, step))
        head_of = cache(Runner.head)
        heads, targets = of_each(lambda runner: head_of(runner.same_head_as)), ids[:, 1:].flatten()

        def score_part(start: int) -> None:
            part = slice(start, start + call_tokens)
            logits = [head(hidden[runner][part]) for runner, head in heads.items()]
            into[list(sound), :, part] = _figures(targets[part].to(logits[0].device), *logits).cpu()

        for starts in torch.arange(0, len(targets), call_tokens).split(CALLS_PER_REPORT):
            source.crew.each(score_part, starts.tolist())
            step(head_steps * len(starts) / -(-len(targets) // call_tokens))

    with progress.bar(description, len(rounds) * (blocks + head_steps)) as report:
        for ids, into in zip(rounds, figures.split(len(rounds[0]), 2), strict=True):
            score(ids, into.flatten(2))
            memory.release()
    return [Quality(*values) for values in figures]


def _last_hidden(runner: Runner, ids: Tensor, step: Callable[[], None]) -> Tensor:
    """The last block's output [windows × (tokens - 1), width], at each position that has a next token."""
    batches = list(runner.embed(runner.split(ids)))
    for index in range(len(runner.skeleton.blocks)):
        runner.advance(index, batches)
        step()
    hidden = torch.cat([batch.hidden[:, :-1] for batch in batches]).flatten(0, 1)
    del batches
    memory.trim()
    return hidden


def _figures(target: Tensor, reference: Tensor, *others: Tensor) -> Tensor:
    """From logits [tokens, vocabulary] to [models, 4, tokens]."""
    figures = reference.new_empty(len(others), 4, len(target), dtype=torch.float32)
    size = max(1, LOGITS_PER_CHUNK // reference.shape[1]) if reference.is_cpu else len(target)
    for start in range(0, len(target), size):
        chunk = slice(start, start + size)
        log_p = reference[chunk].log_softmax(-1, dtype=torch.float32)
        p, likeliest = log_p.exp(), _argmax(log_p)
        for logits, row in zip(others, figures, strict=True):
            log_q = logits[chunk].log_softmax(-1, dtype=torch.float32)
            row[1, chunk] = _argmax(log_q) == likeliest
            row[2, chunk] = -log_q.gather(1, target[chunk, None])[:, 0]
            row[3, chunk] = -log_p.gather(1, target[chunk, None])[:, 0]
            row[0, chunk] = torch.sub(log_p, log_q, out=log_q).mul_(p).sum(-1)
    return figures


def _argmax(values: Tensor) -> Tensor:
    """NumPy's is vectorised on a CPU, and torch's is not."""
    return torch.from_numpy(values.numpy().argmax(-1)) if values.is_cpu else values.argmax(-1)
