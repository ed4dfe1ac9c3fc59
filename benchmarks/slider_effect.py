"""How far a slider from noon to night moves prompts that it was not made from, on real flan-t5-base."""

import tempfile

import _testbed  # noqa: F401
from night_slider import UNSEEN, night_log_odds

if __name__ == "__main__":
    steps = [-2, -1, 0, 1, 2]
    with tempfile.TemporaryDirectory() as scratch:
        table = night_log_odds(scratch, steps)
    for step, values in zip(steps, table, strict=True):
        print(f"weight {step:2}: mean log odds {values.mean():5.2f}, night for {(values > 0).sum()} of {len(values)}")
    print(f"{(table.diff(dim=0) > 0).all(0).sum()} of {len(UNSEEN)} prompts rise at every step")
