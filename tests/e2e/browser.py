"""Drives headless Chromium over the DevTools protocol, on a pair of pipes."""

import base64
import itertools
import json
import os
import select
import shutil
import subprocess

from tests.e2e.service import PATIENCE, until

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # It refuses to start as root otherwise, and opens only our own page.
    "--no-first-run",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    # Nothing but loopback.
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
]


class Browser:
    def __init__(self, folder):
        self.log = folder / "chromium.log"
        # It reads descriptor 3 and writes 4, which Popen cannot set up by itself.
        redirect = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*redirect, CHROMIUM, *FLAGS, f"--user-data-dir={folder / 'profile'}"],
                # The environment's libraries and fonts are not the ones it was built for.
                env={"PATH": os.defpath, "HOME": str(folder), "LANG": "C.UTF-8"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.ids = itertools.count(1)
        self.unread = b""
        self.events = []

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE)

    def call(self, method, session=None, **params):
        request = {"id": next(self.ids), "method": method, "params": params}
        if session:
            request["sessionId"] = session
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self.receive()).get("id") != request["id"]:
            self.events.append(message)
        assert "error" not in message, f"{method}: {message['error']}"
        return message["result"]

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium is silent"
            data = os.read(self.process.stdout.fileno(), 1 << 20)
            assert data, f"Chromium has ended:\n{self.log.read_text()}"
            self.unread += data
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)


class Tab:
    """Has its own sessionStorage, so it starts signed out."""

    def __init__(self, browser):
        self.browser = browser
        self.target = browser.call("Target.createTarget", url="about:blank")["targetId"]
        attached = browser.call("Target.attachToTarget", targetId=self.target, flatten=True)
        self.session = attached["sessionId"]
        self.call("Runtime.enable")
        self.call("Log.enable")
        self.call("Network.enable", maxPostDataSize=1024)  # Or uploads would come back in events.
        self.resize(1280, 900)

    def close(self):
        self.browser.call("Target.closeTarget", targetId=self.target)

    def call(self, method, **params):
        return self.browser.call(method, self.session, **params)

    def open(self, url):
        self.call("Page.navigate", url=url)

    def resize(self, width, height, scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression):
        """The value of `expression` for each `node` that matches and is displayed."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{nodes}.filter(n => n.checkVisibility()).map(node => {expression})")

    def texts(self, selector):
        return self.each(selector, "node.innerText")

    def wait_for(self, selector, text=""):
        """Returns the whole text of the first match that contains `text`."""

        def matches():
            return [found for found in self.texts(selector) if text in (found or "")]

        return until(matches, f"{selector} to show {text!r}", 0.05)[0]

    def point_at(self, selector, across=0.5):
        """Moves the mouse to that share of the first match's width."""
        self.wait_for(selector)
        self.evaluate(f"document.querySelector({json.dumps(selector)}).scrollIntoViewIfNeeded()")
        box = self.each(selector, "node.getBoundingClientRect().toJSON()")[0]
        self.mouse = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **self.mouse)

    def button(self, action):
        self.call(
            "Input.dispatchMouseEvent", type=action, button="left", clickCount=1, **self.mouse
        )

    def click(self, selector):
        self.point_at(selector)
        self.button("mousePressed")
        self.button("mouseReleased")

    def drag(self, selector, start, end):
        self.point_at(selector, start)
        self.button("mousePressed")
        self.point_at(selector, end)
        self.button("mouseReleased")

    def type(self, selector, text):
        self.click(selector)
        self.call("Input.insertText", text=text)

    def select(self, selector, value):
        change = 'node.dispatchEvent(new Event("change"))'
        chosen = self.each(selector, f"(node.value = {json.dumps(value)}, {change}, node.value)")
        assert chosen == [value]

    def choose_files(self, selector, *paths):
        self.wait_for(selector)
        found = self.call(
            "Runtime.evaluate", expression=f"document.querySelector({json.dumps(selector)})"
        )
        files = list(map(str, paths))
        self.call("DOM.setFileInputFiles", objectId=found["result"]["objectId"], files=files)
        until(lambda: self.each(selector, "node.files.length") != [0], "the files to be listed")

    def download(self, selector, folder):
        """Clicks, and returns the file that the browser saves in that new folder."""
        self.browser.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(folder))
        name = self.wait_for(selector)
        self.click(selector)
        until((folder / name).exists, f"the download of {name}")
        return folder / name

    def events(self, method):
        self.evaluate("0")  # Its answer comes after all earlier events.
        ours = (event for event in self.browser.events if event.get("sessionId") == self.session)
        return [event["params"] for event in ours if event["method"] == method]

    def requests(self):
        return [event["request"]["url"] for event in self.events("Network.requestWillBeSent")]

    def errors(self):
        """What the console shows in red: exceptions, failed requests and policy violations."""
        logged = [event["entry"] for event in self.events("Log.entryAdded")]
        return [
            *(entry["text"] for entry in logged if entry["level"] == "error"),
            *(str(e) for e in self.events("Runtime.consoleAPICalled") if e["type"] == "error"),
            *map(str, self.events("Runtime.exceptionThrown")),
        ]
