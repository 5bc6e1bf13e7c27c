"""How far some models' predictions are from their source's, on the same tokens."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wq import memory, progress
from wq.source.runner import Runner

TOKENS_PER_ROUND = 16384  # bounds the activations; the weights are read again for each round
HEAD_CALLS, HEAD_CALL_TOKENS = 32, (64, 512)  # longer calls are faster, and a short text is not worth their memory
LOGITS_PER_CHUNK = 2**20  # stays in a CPU's cache


@dataclass(frozen=True)
class Quality:
    """Every tensor is [windows, tokens - 1]: each position predicts the next token."""

    kl: Tensor  # KL(source ‖ model), in nats
    agrees: Tensor  # on the likeliest token
    loss: Tensor
    source_loss: Tensor

    def split(self, windows: list[int]) -> list["Quality"]:
        return list(map(Quality, *(values.split(windows) for values in vars(self).values())))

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
) -> list[Quality]:
    """With `on_failure`, a model that fails is reported by its index and gets NaN, and the others go on."""
    rounds = windows.split(max(1, TOKENS_PER_ROUND // windows.shape[1]))
    blocks = sum(len(runner.skeleton.blocks) for runner in (source, *others))
    head_steps = blocks / 2  # a rough share of the time
    figures = torch.full((len(others), 4, windows[:, 1:].numel()), math.nan)
    call_tokens = min(max(windows.numel() // HEAD_CALLS, HEAD_CALL_TOKENS[0]), HEAD_CALL_TOKENS[1])
    heads: dict[Runner, Callable[[Tensor], Tensor]] = {}
    sound, position, done = list(range(len(others))), 0, 0.0
    with progress.bar(description, len(rounds) * (blocks + head_steps)) as report:

        def step(amount: float = 1) -> None:
            nonlocal done
            report(done := done + amount)

        def logits_of(runner: Runner, ids: Tensor) -> Iterator[Tensor]:
            hidden = _last_hidden(runner, ids, step).flatten(0, 1)
            memory.trim()
            if runner.same_head_as not in heads:
                heads[runner.same_head_as] = runner.same_head_as.head()
            return map(heads[runner.same_head_as], hidden.split(call_tokens))

        for ids in rounds:
            streams = [logits_of(source, ids)]
            for index in list(sound):
                try:
                    streams.append(logits_of(others[index], ids))
                except Exception as error:
                    if on_failure is None:
                        raise
                    on_failure(index, error)
                    sound.remove(index)
            targets = ids[:, 1:].flatten().to(source.arithmetic.device).split(call_tokens)
            for target in targets:
                measured = _figures(target, *map(next, streams))
                figures[sound, :, position : (position := position + len(target))] = measured.cpu()
                step(head_steps / len(targets))
    return [Quality(*values.view(4, len(windows), -1)) for values in figures]


def _last_hidden(runner: Runner, ids: Tensor, step: Callable[[], None]) -> Tensor:
    """The last block's output [windows, tokens - 1, width], at each position that has a next token."""
    batches = list(runner.embed(runner.split(ids)))
    for index in range(len(runner.skeleton.blocks)):
        runner.advance(index, batches)
        step()
    return torch.cat([batch.hidden[:, :-1] for batch in batches])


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
