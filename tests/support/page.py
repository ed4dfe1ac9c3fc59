"""ComfyUI's page in headless Chromium."""

import os
import shutil
from contextlib import closing, contextmanager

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
window.widgetOf = (title, name) => titled(title).widgets.find((widget) => widget.name === name);
window.viewOf = (title) => widgetOf(title, "view").element.firstChild;
// Where a node is on the screen, with its title.
window.boxOf = (node) => {
  const drawn = LiteGraph.vueNodesMode && document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
  if (drawn) return drawn.getBoundingClientRect();
  const [{ scale, offset }, corner] = [app.canvas.ds, app.canvas.canvas.getBoundingClientRect()];
  const [x, y] = [node.pos[0] + offset[0], node.pos[1] + offset[1] - 30];
  const [width, height] = [node.width, node.collapsed ? 30 : node.size[1] + 30];
  return new DOMRect(corner.x + x * scale, corner.y + y * scale, width * scale, height * scale);
};
// A badge belongs to the node on whose title it is seen.
window.badgeOn = (node) => [...document.querySelectorAll(".triptych-badge")].find((badge) => {
  if (node?.graph !== app.canvas.graph || !badge.checkVisibility()) return false;
  const [own, { left, top }] = [badge.getBoundingClientRect(), boxOf(node)];
  return own.top < top && own.bottom > top && own.left > left && own.left < left + 20;
});
window.badgeOf = (title) => badgeOn(titled(title));
// By node, its box in the graph's own units, and its widgets.
window.layout = () => Object.fromEntries(app.canvas.graph.nodes.map((node) => {
  const drawn = LiteGraph.vueNodesMode && document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
  const size = drawn ? [drawn.offsetWidth, drawn.offsetHeight] : [node.size[0], node.size[1] + 30];
  return [node.id, { box: [...node.pos, ...size], widgets: node.widgets?.map(({ name }) => name) ?? [] }];
}));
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
_REMEMBER = "app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState()"
_BUILD = """async (nodes) => {
  await app.extensionManager.command.execute("Comfy.NewBlankWorkflow");
  for (const [title, [type, pos, values]] of Object.entries(nodes)) {
    const node = Object.assign(LiteGraph.createNode(type), { title, pos });
    app.rootGraph.add(node);
    node.setSize([Math.max(node.size[0], 320), node.size[1]]);
    for (const [name, value] of Object.entries(values)) {
      if (Array.isArray(value)) titled(value[0]).connect(value[1], node, node.findInputSlot(name));
      else node.widgets.find((widget) => widget.name === name).value = value;
    }
  }
}"""
# The least contrast between any text of ours and the colours stacked under it, by WCAG's formula.
_CONTRAST = """() => {
  const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const parse = (colour, opacity = 1) => {
    paint.clearRect(0, 0, 1, 1);
    paint.fillStyle = colour;
    paint.fillRect(0, 0, 1, 1);
    const [r, g, b, a] = paint.getImageData(0, 0, 1, 1).data;
    return [r, g, b, (a / 255) * opacity];
  };
  const over = (top, under) => under.map((value, i) => top[i] * top[3] + value * (1 - top[3]));
  const behind = (e) => e ? over(parse(getComputedStyle(e).backgroundColor), behind(e.parentElement)) : [128, 128, 128];
  const linear = (v) => (v / 255 <= 0.04045 ? v / 255 / 12.92 : ((v / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const texts = [...document.querySelectorAll(".triptych-badge *, .triptych-view *")]
    .filter((e) => !e.children.length && e.textContent && e.checkVisibility());
  return Math.min(...texts.map((e) => {
    const { color, opacity } = getComputedStyle(e);
    const ratio = light(over(parse(color, opacity), behind(e))) / light(behind(e));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


class Page:
    def __init__(self, browser_page, server):
        self.browser, self.server, self.script_errors = browser_page, server, []
        browser_page.on("pageerror", lambda error: self.script_errors.append(error.stack or ""))
        browser_page.goto(server.url)
        self._wait_for_a_workflow()

    def ask(self, script, argument=None):
        """The value of an expression, or what a function returns for the argument. A promise is waited for."""
        outcome = self.browser.evaluate(_START, [script, argument])
        if outcome is None:
            outcome = self.browser.wait_for_function("window.outcome", polling=10).json_value()
        assert "error" not in outcome, outcome["error"]
        return outcome.get("value")

    def until(self, condition, argument=None):
        self.browser.wait_for_function(condition, arg=argument, polling=25)

    def settle(self):
        """Return once the page has shown an answer that the server gave from now on."""
        for _ in range(2):  # it asks one question at a time
            with self.browser.expect_request(lambda request: request.url.endswith("/triptych/messages")):
                self.ask("() => { app.api.dispatchCustomEvent('triptych.messages') }")

    def setting(self, name, value):
        self.ask("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def build(self, **nodes):
        """A new tab with title=(type, position, {widget: value, or socket: [title, output]}) for each node."""
        self.ask(_BUILD, nodes)
        self.ask(_REMEMBER)
        self.look_at_origin()

    def load(self, workflow):
        """Open a saved workflow in a new tab, and return once it is drawn."""
        script = """async (workflow) => {
          await app.loadGraphData(workflow, true, true, null, { skipAssetScans: true });
          for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
        }"""
        self.ask(script, workflow)

    def look_at_origin(self, scale=1):
        view = "(scale) => { Object.assign(app.canvas.ds, {scale, offset: [70, 140]}); app.canvas.draw(true, true) }"
        self.ask(view, scale)

    def set(self, title, name, value):
        """Change a widget, as a step that can be undone."""
        script = f"([title, name, value]) => {{ widgetOf(title, name).value = value; {_REMEMBER} }}"
        self.ask(script, [title, name, value])

    def command(self, name):
        self.ask("async (name) => { await app.extensionManager.command.execute(name) }", name)

    def queue(self, command="Comfy.QueuePrompt"):
        """Press Run, and return ComfyUI's answer."""
        with self.browser.expect_response(
            lambda one: one.url.endswith("/api/prompt") and one.request.method == "POST"
        ) as queued:
            self.command(command)
        return queued.value.json()

    def menu(self, title, entry):
        """Choose this in the node's menu."""
        box = self.ask("(title) => boxOf(titled(title)).toJSON()", title)
        self.browser.mouse.click(box["right"] - 40, box["top"] + 15, button="right")
        self.browser.get_by_role("menuitem", name=entry).click()

    def screenshot(self, name):
        """Into TRIPTYCH_SCREENSHOTS, if that is set."""
        if folder := os.environ.get("TRIPTYCH_SCREENSHOTS"):
            self.browser.screenshot(path=f"{folder}/{name}.png")

    def run(self):
        """Press Run, and return the run's entry in the history."""
        answer = self.queue()
        assert "prompt_id" in answer, answer
        return self.server.wait_for(answer["prompt_id"])

    def shows(self, title, *texts, badge="", without=()):
        """Wait until the node has a badge that matches this pattern, and whose pop-up holds these texts."""
        script = """([title, texts, pattern, without]) => {
          const [label, popup] = badgeOf(title)?.children ?? [];
          const holds = (text) => popup.textContent.includes(text);
          return label && RegExp(pattern).test(label.textContent) && texts.every(holds) && !without.some(holds);
        }"""
        self._expect(title, script, [title, texts, badge, without])

    def shows_nothing(self, title):
        self._expect(title, "(title) => titled(title) && !badgeOf(title)", title)

    def _expect(self, title, condition, argument):
        from playwright.sync_api import TimeoutError

        try:
            self.until(condition, argument)
        except TimeoutError as error:
            shown = self.ask("(title) => badgeOf(title)?.textContent", title)
            raise AssertionError(f"{title} shows {shown!r}, not {argument}") from error

    def view_shows(self, title, *texts):
        self.until("([title, texts]) => texts.every((one) => viewOf(title).textContent.includes(one))", [title, texts])

    def badge(self, title):
        return self.browser.evaluate_handle("(title) => badgeOf(title).firstChild", title).as_element()

    def contrast(self):
        return self.ask(_CONTRAST)

    def reload(self):
        self.browser.reload()
        self._wait_for_a_workflow()

    def _wait_for_a_workflow(self):
        self.until(_READY)
        self.until("app.extensionManager.workflow.activeWorkflow && !app.extensionManager.spinner")

    def reset(self):
        """Turn the switches off, close what is open, and leave one workflow's tab."""
        self.browser.keyboard.press("Escape")
        self.browser.mouse.move(0, 0)
        for switch in ("Triptych.ReplaceLoaders", "Triptych.ReplaceGgufLoaders", "Triptych.Fast"):
            self.setting(switch, False)
        self.close_other_workflows()

    def close_other_workflows(self):
        self.ask("""async () => {
          const store = app.extensionManager.workflow;
          for (const one of store.openWorkflows.filter((one) => !store.isActive(one))) await store.closeWorkflow(one);
        }""")

    @contextmanager
    def second_tab(self):
        with closing(self.browser.context.new_page()) as tab:
            yield Page(tab, self.server)


@contextmanager
def opened(server, **options):
    """A page in a new browser. The options are those of Playwright's `new_context`."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*_QUIET, *_LOOPBACK_ONLY, _WITH_GC])
        context = browser.new_context(
            **{"viewport": {"width": 1280, "height": 800}, **options}, reduced_motion="reduce"
        )
        context.set_default_timeout(60_000)
        context.add_init_script(_HELPERS)
        # A first visit would open the template browser.
        server.ask("/settings", {**_LESS_DRAWING, "Comfy.TutorialCompleted": True})
        try:
            yield Page(context.new_page(), server)
        finally:
            browser.close()
