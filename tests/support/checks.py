import os
import sys
import tempfile

import pytest
import torch


def error(actual, expected):
    """The worst token's error: its largest difference, relative to its own largest expected value.

    A token is a row of the last dimension. On one scale for the whole tensor, T5's outliers would hide all the others.
    """
    assert actual.shape == expected.shape, f"{list(actual.shape)} instead of {list(expected.shape)}"
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return ((actual - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)).max().item()


def assert_close(actual, expected, limit=1e-4):
    found = error(actual, expected)
    assert found <= limit, f"relative error {found:.2e}"


def assert_same_result(actual, expected):
    assert_close(actual.cond, expected.cond)
    assert (actual.pooled is None) == (expected.pooled is None) and actual.extras.keys() == expected.extras.keys()
    if expected.pooled is not None:
        assert_close(actual.pooled, expected.pooled)
    for name, tensor in expected.extras.items():
        assert_close(actual.extras[name], tensor)


def padded_batch(vocab=200):
    ids = torch.randint(3, vocab, (3, 21), generator=torch.Generator().manual_seed(0))
    return ids, (torch.arange(21) < torch.tensor([21, 13, 4])[:, None]).long()


def command(*arguments):
    return [sys.executable, "-m", "triptych.cli", *map(str, arguments)]


def run_cli(capsys, *arguments):
    """The command line in this process: (status, stdout, stderr)."""
    from triptych import cli
    from triptych.notices import log

    capsys.readouterr()  # drops what fixtures printed
    before, sys.argv = sys.argv, ["triptych", *map(str, arguments)]
    try:
        cli.main()
    except SystemExit as end:
        return end.code or 0, *capsys.readouterr()
    finally:
        sys.argv, log.handlers, log.propagate = before, [], True
    raise AssertionError("the command line did not exit")


def _can_make_links():
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.symlink("target", os.path.join(folder, "link"))
        except OSError:
            return False
        return True


# For tests that are about symbolic links. Others use `support.store.lend`.
needs_links = pytest.mark.skipif(not _can_make_links(), reason="Windows needs Developer Mode for symbolic links")


def lint(text, syntax, weights):
    from triptych.tokenizers.lint import examine

    notices, _ = examine(text, syntax, weights)
    return notices
