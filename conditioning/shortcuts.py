"""Raw outputs for an encoder's chunks: exact shortcuts first, then the cache, then one pass for the rest."""

from dataclasses import dataclass, replace

import torch

from ..encoders.batch import Outputs, OutputSpec, TokenSequence
from ..engine.cache import CACHE
from ..engine.hashing import digest
from ..engine.runtime import Runtime
from ..engine.stats import CallStats, measuring
from .bound import BoundEncoder


@dataclass(frozen=True)
class _Shortcut:
    """The least that must be computed for a job, and how the job's output is made from that."""

    job: TokenSequence  # what is computed or looked up
    prefix: TokenSequence | None = None
    zeros: int = 0  # rows to append
    repeats: int = 0  # copies of the last row to append


def _shortened(job: TokenSequence, rows: int) -> TokenSequence:
    mask = job.mask and job.mask[:rows]
    return TokenSequence(job.tokens[:rows], None if mask is None or all(mask) else mask, job.pool)


def _shortcut(bound: BoundEncoder, job: TokenSequence, spec: OutputSpec) -> _Shortcut:
    length, mask = len(job.tokens), job.mask
    # Restoring a chunk's norm lets every visible row reach every other, so those must all be there.
    causal = not bound.encoder.steering.normed
    if spec.blocks is None:
        return _Shortcut(_shortened(job, job.pool + 1) if causal else job)
    if mask is not None and bound.slot.zero_padding:
        rows = max(row for row in range(length) if mask[row] or row == 0) + 1
        return _Shortcut(_shortened(job, rows), zeros=length - rows)
    if mask is not None and length > 2 and mask[0] and not any(mask[1:]) and len(set(job.tokens[1:])) == 1:
        # Padding that sees a single key takes its value wherever it stands, so all those rows are equal.
        return _Shortcut(_shortened(job, 2), repeats=length - 2)
    rows = bound.prefix_rows(job.tokens) if causal and spec.blocks else 0
    if rows and (mask is None or all(mask[:rows])):
        return _Shortcut(
            TokenSequence(job.tokens[rows:], mask and mask[rows:]), TokenSequence(job.tokens[:rows], shared=True)
        )
    return _Shortcut(job)


def _key(setting: str, *jobs: TokenSequence | None) -> str:
    return digest(setting, [(job.tokens, job.mask, job.pool, job.shared) for job in jobs if job])


def _restored(shortcut: _Shortcut, output: Outputs, prefix: Outputs | None, zero_padding: bool) -> Outputs:
    if "hidden" not in output:
        return dict(output)
    hidden = output["hidden"]
    if zero_padding and shortcut.job.mask is not None:
        hidden = hidden * torch.tensor(shortcut.job.mask)[:, None]
    last = hidden[..., -1:, :]
    tail = (last if shortcut.repeats else torch.zeros_like(last)).expand(
        *last.shape[:-2], shortcut.repeats + shortcut.zeros, -1
    )
    return {**output, "hidden": torch.cat([*([prefix["hidden"]] if prefix else []), hidden, tail], -2)}


def raw_outputs(
    bound: BoundEncoder, jobs: list[TokenSequence], spec: OutputSpec, runtime: Runtime
) -> tuple[list[Outputs], CallStats]:
    """Each job's `hidden` is the caller's to edit."""
    encoder = bound.encoder
    encoder.verify()
    device, numerics = encoder.resolve(runtime, bound.slot.storage)
    patches = runtime.patches.get(bound.slot.key) or encoder.patches(runtime, bound.slot.storage)
    patched = "" if patches is None else patches.digest
    cached = runtime.cached and patched is not None
    setting = repr((encoder.checkpoint.identity, patched, encoder.steering.digest, spec, numerics, device.type))

    shortcuts = [_shortcut(bound, job, spec) for job in jobs]
    keys = [
        (_key(setting, shortcut.prefix) if shortcut.prefix else None, _key(setting, shortcut.prefix, shortcut.job))
        for shortcut in shortcuts
    ]
    wanted: dict[str, TokenSequence] = {}

    def compute(known: dict[str, Outputs]) -> tuple[dict[str, Outputs], bool]:
        for shortcut, (prefix_key, key) in zip(shortcuts, keys, strict=True):
            past: torch.Tensor | TokenSequence | None = None
            for name, job in ((prefix_key, shortcut.prefix), (key, shortcut.job)):
                if name is None or job is None:
                    continue
                if name not in known and name not in wanted:
                    wanted[name] = replace(job, past=past)
                past = known[name].get("past") if name in known else wanted[name]
        outputs, used = encoder.run(list(wanted.values()), spec, device, numerics, runtime, patches)
        return dict(zip(wanted, outputs, strict=True)), used == device

    names = dict.fromkeys(name for pair in keys for name in pair if name)
    with measuring() as stats:
        stats.device, stats.compute = device, numerics.compute
        known = CACHE.fetch_all(names, compute) if cached else compute({})[0]
    results = [
        _restored(shortcut, known[key], known[prefix_key] if prefix_key else None, bound.slot.zero_padding)
        for shortcut, (prefix_key, key) in zip(shortcuts, keys, strict=True)
    ]
    return results, stats
