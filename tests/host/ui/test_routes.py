"""What the server answers about messages, with no browser."""

import pytest

from comfy_queue import node
from support.server import serving


def graph_of(text, name="clip_l.safetensors"):
    return {
        "1": node("TriptychLoadClipL", name=name, device="auto", precision="auto"),
        "2": node("TriptychSD3", clip_l=["1", 0]),
        "3": node("CLIPTextEncode", clip=["2", 0], text=text),
        "4": node("PreviewAny", source=["3", 0]),
    }


def test_each_run_keeps_its_own_messages(served, server):
    runs = [server.submit(graph_of(text)) for text in ("a stoat", "a stoat", "a weasel", "a stoat")]
    server.wait_for(runs[-1])
    answers = [server.ask(f"/triptych/messages/{run}") for run in runs]
    lines = [answer["nodes"]["3"]["report"][0] for answer in answers]
    for line, expected in zip(lines, ("computed in", "nothing has changed", "computed in", "cache hit"), strict=True):
        assert expected in line
    assert all(answer["finished"] and answer["known"] and not answer["waiting"] for answer in answers)
    assert server.ask("/triptych/messages/none") == {"finished": True, "waiting": False, "known": False, "nodes": {}}


@pytest.mark.parametrize("body", [[1], {"name": "a"}, {"name": "a", "inputs": 3}])
def test_a_question_that_is_no_workflow(new_served, server, body):
    with pytest.raises(AssertionError, match="400.*name and inputs"):
        server.ask("/triptych/messages", body)


def test_with_several_users_each_sees_only_their_own(new_served, shallow, tmp_path):
    with serving(new_served, tmp_path, shallow, "--multi-user") as server:
        first, second = (server.ask("/users", {"username": name}) for name in ("first", "second"))
        run = server.ask("/prompt", {"prompt": graph_of("a (secret:1.3 fox")}, comfy_user=first)["prompt_id"]
        server.wait_for(run)
        workflow = {"name": "same", "inputs": {"3": 7}, "queued": run}
        assert "secret" in str(server.ask(f"/triptych/messages/{run}", comfy_user=first))
        assert "secret" in str(server.ask("/triptych/messages", workflow, comfy_user=first))
        for headers in ({"comfy_user": second}, {"comfy_user": "nobody"}, {}):
            assert server.ask(f"/triptych/messages/{run}", **headers)["nodes"] == {}
            assert server.ask("/triptych/messages", workflow, **headers) == {}
        assert server.ask("/triptych/overrides", comfy_user=second)["default_user_decides"]
