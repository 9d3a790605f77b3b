"""Drives a headless Chromium by its DevTools protocol, over a pair of pipes. It opens no port and resolves no host."""

import base64
import json
import os
import select
import shutil
import signal
import subprocess
from pathlib import Path

BINARY = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
REQUIRED = bool(os.environ.get("REQUIRE_BROWSER"))
"""Set by .ci/run, where a skip would hide that the page is not tested."""
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-first-run",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    # Chromium's sandbox cannot start as root or in most containers, and only the tests' own pages are opened.
    "--no-sandbox",
]
PATIENCE = 60
TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Browser:
    def __init__(self, profile: Path):
        # Chromium reads descriptor 3 and writes 4.
        self._process = subprocess.Popen(
            [
                "sh",
                "-c",
                'exec "$@" 3<&0 4>&1 </dev/null >/dev/null',
                "sh",
                BINARY,
                *FLAGS,
                f"--user-data-dir={profile}",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._unread, self._number, self._session, self.events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def call(self, method, **params):
        self._number += 1
        message = {"id": self._number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != self._number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "the browser does not answer"
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "the browser has ended"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        self.events += [message] if "method" in message else []
        return message

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, width=1280, height=900, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=Path(path).as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()
        self.run(TWO_FRAMES)

    def run(self, script):
        """The value of a script. Any error that the page has had so far fails the test."""
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        errors = [each for each in self.seen("Log.entryAdded") if each["entry"]["level"] == "error"]
        errors += self.seen("Runtime.exceptionThrown") + [reply] * ("exceptionDetails" in reply)
        assert not errors, errors
        return reply["result"].get("value")

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => each.textContent)")

    def click(self, selector, text=""):
        """Click the first match that has this text in it."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        self.run(f"{found}.find((each) => each.textContent.includes({json.dumps(text)})).click()")

    def choose(self, menu, text):
        """Pick the first option that starts with `text`, in the menu with this label."""
        self.run(f"""{{
            const menu = document.querySelector('select[aria-label="{menu}"]');
            menu.value = [...menu.options].find((each) => each.textContent.startsWith({json.dumps(text)})).value;
            menu.dispatchEvent(new Event("change"));
        }}""")

    def press(self, key):
        """Press Tab, Enter or an arrow key as a person does."""
        codes = {"Tab": 9, "Enter": 13, "ArrowRight": 39, "ArrowDown": 40}
        for kind in ("keyDown", "keyUp"):
            text = "\r" if (kind, key) == ("keyDown", "Enter") else ""
            self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=codes[key], text=text)

    def type(self, selector, text):
        self.run(f"document.querySelector({json.dumps(selector)}).select()")
        self.run(f"document.querySelector({json.dumps(selector)}).focus()")
        self.call("Input.insertText", text=text)

    def unfold(self):
        self.run("""for (let shut; (shut = document.querySelector("details:not([open])")); ) {
            shut.open = true;
            shut.dispatchEvent(new Event("toggle"));
        }""")

    def screenshot(self, path):
        self.run(TWO_FRAMES)
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
