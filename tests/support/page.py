"""ComfyUI's page in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_WITH_GC = "--js-flags=--expose-gc"
_LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# Without a GPU, drawing is most of the tests' time.
_LESS_DRAWING = {"Comfy.Minimap.Visible": False, "Comfy.Graph.CanvasInfo": False}
_READY = "window.app?.vueAppReady && !!window.LiteGraph?.registered_node_types.TriptychSD3"
# Test nodes are known by their titles, at any depth of subgraphs.
_HELPERS = """
window.everyNode = (graph) => graph.nodes.flatMap((n) => [n, ...(n.subgraph ? everyNode(n.subgraph) : [])]);
window.titled = (title) => everyNode(app.rootGraph).findLast((node) => node.title === title);
window.panelOf = (title) => titled(title)?.widgets?.find((widget) => widget.name === "triptych_report")?.element;
"""
# Chromium holds a promise that it is asked to await only weakly. If garbage is collected just after the promise
# settles, as Vue's updates can cause, the answer is lost. So a promise leaves its outcome on the page instead.
_START = """([script, argument]) => {
  const evaluated = window.eval(script);
  const result = typeof evaluated === "function" ? evaluated(argument) : evaluated;
  if (!(result instanceof Promise)) return { value: result };
  window.outcome = null;
  result.then(
    (value) => { window.outcome = { value } },
    (error) => { window.outcome = { error: String(error?.stack ?? error) } },
  );
}"""
_BUILD = """async (nodes) => {
  await app.extensionManager.command.execute("Comfy.NewBlankWorkflow");
  for (const [title, [type, pos, values]] of Object.entries(nodes)) {
    const node = Object.assign(LiteGraph.createNode(type), { title, pos });
    app.rootGraph.add(node);
    node.setSize([320, node.size[1]]);
    for (const [name, value] of Object.entries(values)) {
      if (Array.isArray(value)) titled(value[0]).connect(value[1], node, node.findInputSlot(name));
      else node.widgets.find((widget) => widget.name === name).value = value;
    }
  }
}"""
# The least contrast between any text in a panel and the colours stacked under it, by WCAG's formula.
_CONTRAST = """() => {
  const parse = (colour) => [...colour.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
  const over = (top, under) => under.map((value, i) => top[i] * top[3] + value * (1 - top[3]));
  const behind = (e) => e ? over(parse(getComputedStyle(e).backgroundColor), behind(e.parentElement)) : [128, 128, 128];
  const linear = (v) => (v / 255 <= 0.04045 ? v / 255 / 12.92 : ((v / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const texts = [...document.querySelectorAll(".triptych-content div")].filter((e) => !e.children.length);
  return Math.min(...texts.map((e) => {
    const ratio = light(over(parse(getComputedStyle(e).color), behind(e))) / light(behind(e));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


class Page:
    def __init__(self, browser_page, server):
        self.browser, self.server, self.script_errors = browser_page, server, []
        browser_page.on("pageerror", lambda error: self.script_errors.append(error.stack or ""))

    def ask(self, script, argument=None):
        """The value of an expression, or what a function returns for the argument. A promise is waited for."""
        outcome = self.browser.evaluate(_START, [script, argument])
        if outcome is None:
            outcome = self.browser.wait_for_function("window.outcome", polling=10).json_value()
        assert "error" not in outcome, outcome["error"]
        return outcome["value"]

    def pause(self, milliseconds):
        """On the page's own timer, so that its shorter timers have fired however busy the machine is."""
        self.ask("(milliseconds) => new Promise((done) => setTimeout(done, milliseconds))", milliseconds)

    def setting(self, name, value):
        self.ask("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def build(self, **nodes):
        """A new tab with title=(type, position, {widget: value, or socket: [title, output]}) for each node."""
        self.ask(_BUILD, nodes)
        self.look_at_origin()

    def look_at_origin(self, scale=1):
        view = "(scale) => { Object.assign(app.canvas.ds, {scale, offset: [70, 140]}); app.canvas.draw(true, true) }"
        self.ask(view, scale)

    def set(self, title, name, value):
        script = "([title, name, value]) => { titled(title).widgets.find(w => w.name == name).value = value }"
        self.ask(script, [title, name, value])

    def press_run(self):
        """ComfyUI's answer."""
        with self.browser.expect_response(
            lambda one: one.url.endswith("/api/prompt") and one.request.method == "POST"
        ) as queued:
            self.browser.get_by_test_id("queue-button").dispatch_event("click")
        return queued.value

    def menu(self, title, entry):
        """Choose this in the node's menu."""
        script = """([title, entry]) => {
          app.canvas.getNodeMenuOptions(titled(title)).find((one) => one?.content === entry).callback();
        }"""
        self.ask(script, [title, entry])

    def screenshot(self, name):
        """Into TRIPTYCH_SCREENSHOTS, if that is set."""
        if folder := os.environ.get("TRIPTYCH_SCREENSHOTS"):
            self.pause(500)
            self.browser.screenshot(path=f"{folder}/{name}.png")

    def run(self):
        """Press Run, and return the run's entry in the history once the page has heard of its end."""

        def is_last_word(response):
            return "/triptych/messages/" in response.url and response.json()["finished"]

        answers = []
        self.browser.on("response", note := lambda response: answers.append(response))
        try:
            run = self.press_run().json()["prompt_id"]
            while not any(run in response.url and is_last_word(response) for response in answers):
                self.browser.wait_for_event("response")
        finally:
            self.browser.remove_listener("response", note)
        return self.server.ask(f"/history/{run}")[run]

    def shows(self, title, *texts):
        """The node's panel is on the screen and holds these texts. With none, the node has no panel."""
        script = """([title, texts]) => {
          const panel = panelOf(title);
          if (!texts.length) return !panel;
          return panel?.checkVisibility() && panel.offsetHeight > 15 && texts.every(t => panel.textContent.includes(t));
        }"""
        try:
            self.browser.wait_for_function(script, arg=[title, texts], timeout=10_000)
        except Exception as error:
            raise AssertionError(f"{title} shows {self.text(title)!r}, not {texts}") from error

    def text(self, title):
        return self.ask("(title) => panelOf(title)?.textContent ?? ''", title).removeprefix("Triptych")

    def contrast(self):
        return self.ask(_CONTRAST)

    def reload(self):
        self.browser.reload()
        self.browser.wait_for_function(_READY)


@contextmanager
def opened(server):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*_QUIET, *_LOOPBACK_ONLY, _WITH_GC])
        page = browser.new_page(viewport={"width": 1500, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(60_000)
        page.add_init_script(_HELPERS)
        # A first visit would open the template browser.
        page.request.post(f"{server.url}/settings", data={**_LESS_DRAWING, "Comfy.TutorialCompleted": True})
        page.goto(server.url)
        page.wait_for_function(_READY)
        page.wait_for_function("!!app.extensionManager.workflow.activeWorkflow")
        try:
            yield Page(page, server)
        finally:
            browser.close()
