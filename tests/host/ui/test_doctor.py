"""The doctor's report through its route. test_page.py has the Settings dialog."""

import comfy_host


def test_the_route_describes_comfyui_and_takes_no_input(served, server):
    report = server.ask("/triptych/doctor?device=MARK&path=MARK")["report"]
    assert f"ComfyUI {comfy_host.version(served)}, dynamic VRAM off, text encoders on cpu" in report
    assert "precision: cpu" in report and "GFLOP/s" in report
    assert "MARK" not in report and str(server.base) not in report
