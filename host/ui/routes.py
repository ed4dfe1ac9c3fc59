"""The routes that the page asks: the nodes' messages, the doctor's report, and the cache's figures."""

import asyncio
import json
from collections import OrderedDict
from contextlib import suppress
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from comfy.cli_args import args

from ...engine import disk_cache
from ...engine.cache import CACHE
from ...errors import TriptychError
from ...model_management import release_freed_memory
from ..compat import prompt_server
from ..graph import jobs
from ..hosted import switch
from . import settings, workflows
from .doctor import host_report
from .report import TOTALS

_MOST_OWNERS = 10_000  # as many runs as ComfyUI's history holds
_owners: OrderedDict[str, str] = OrderedDict()  # by run, with --multi-user


def _answer(content: object, status: int = 200) -> Any:
    from aiohttp import web

    return web.json_response(content, status=status, headers={"Cache-Control": "no-store"})


def _user(request: Any) -> str | None:
    try:
        return str(prompt_server().user_manager.get_request_user_id(request))
    except KeyError:
        return None


def _is_anothers(run: str, request: Any) -> bool:
    return bool(args.multi_user and (run not in _owners or _owners[run] != _user(request)))


async def _messages_of_run(request: Any) -> Any:
    if _is_anothers(run := request.match_info["run"], request):
        return _answer({"finished": True, "waiting": False, "known": False, "nodes": {}})
    return _answer(workflows.messages_of(run))


async def _messages_of_workflow(request: Any) -> Any:
    """Answer with the messages for a workflow as it is now. `queued` names a run that it has just been queued as."""
    try:
        sent = await request.json()
        workflow, run = workflows.Workflow(_user(request), sent["name"], dict(sent["inputs"])), sent.get("queued")
    except (ValueError, TypeError, KeyError):
        return _answer({"error": "Send the workflow's name and inputs. For one run, ask /triptych/messages/ID."}, 400)
    if isinstance(run, str) and not _is_anothers(run, request) and not _is_from_elsewhere(request):
        workflows.note_queued(run, workflow)
    return _answer(workflows.messages_for(workflow))


def _cache_figures() -> dict[str, Any]:
    place = disk_cache.folder(even_if_off=True)
    sizes = [] if place is None else [size for _, size, _ in disk_cache.disk_files(place)]
    is_on = disk_cache.folder() is not None
    return {
        "folder": place and str(place),
        "is_on": is_on,
        "entries": len(sizes),
        "bytes": sum(sizes),
        **asdict(TOTALS),
    }


async def _cache(request: Any) -> Any:
    return _answer(await asyncio.to_thread(_cache_figures))


async def _overrides(request: Any) -> Any:
    is_anothers = args.multi_user and _user(request) != "default"
    return _answer({"variables": settings.overrides(), "default_user_decides": is_anothers})


async def _doctor(request: Any) -> Any:
    return _answer({"report": await asyncio.to_thread(host_report, bool(jobs()))})


def _is_from_elsewhere(request: Any) -> bool:
    """Return whether another site made the request. ComfyUI skips its own check under --listen."""
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    if site is not None:  # the browser's own word, which holds behind a proxy too
        return bool(site != "same-origin")
    return origin is not None and urlsplit(origin).netloc.lower() != request.host.lower()


def _shrink(cap: int) -> None:
    if (place := disk_cache.folder(even_if_off=True)) is not None and place.is_dir():
        disk_cache.shrink_disk(place, cap)


async def _empty(request: Any) -> Any:
    if _is_from_elsewhere(request) or _user(request) is None:
        return _answer({"error": "Only ComfyUI's own page may empty the cache."}, 403)
    CACHE.forget()
    await asyncio.to_thread(_shrink, 0)
    return await _cache(request)


async def _after_stocks_routes(request: Any, response: Any) -> None:
    """Note who queued a run, free RAM when ComfyUI does or jobs are deleted, and follow the cache's settings."""
    if request.method != "POST" or response.status != 200:
        return
    path = request.path.removeprefix("/api")
    if path == "/prompt" and args.multi_user and (user := _user(request)):
        with suppress(AttributeError, ValueError, TypeError, KeyError):
            _owners.setdefault(json.loads(response.body)["prompt_id"], user)
        if len(_owners) > _MOST_OWNERS:
            _owners.popitem(last=False)
    elif path == "/queue":
        CACHE.drop_prefetched(unless_for={job.id for job in jobs()})
    elif path == "/free" and (await request.json()).get("free_memory"):
        CACHE.forget()
        release_freed_memory()
    elif path.startswith("/settings"):
        before = disk_cache.PREFERENCES.cap_mib
        settings.apply_cache_settings()
        if disk_cache.PREFERENCES.cap_mib < before:
            with suppress(TriptychError):
                await asyncio.to_thread(_shrink, disk_cache.disk_cap())
        prompt_server().send_sync("triptych.settings", {})


def serve() -> None:
    """Add the routes and the switch's handler. Call it once, while ComfyUI loads the pack."""
    if server := prompt_server():
        settings.apply_cache_settings()
        server.add_on_prompt_handler(switch.on_prompt)
        server.routes.get("/triptych/messages/{run}")(_messages_of_run)
        server.routes.post("/triptych/messages")(_messages_of_workflow)
        server.routes.get("/triptych/cache")(_cache)
        server.routes.get("/triptych/overrides")(_overrides)
        server.routes.get("/triptych/doctor")(_doctor)
        server.routes.post("/triptych/cache/empty")(_empty)
        server.app.on_response_prepare.append(_after_stocks_routes)
