"""What the tests of the web page share."""

from tests.e2e.service import until

HOSTILE = "<img src=x onerror=alert(1)></title><script>alert(2)</script>&amp;"


def origin(service):
    return f"http://{service.endpoint()['http']}/"


def token(service):
    return (service.home / "token").read_text().strip()


def visit(tab, service, place):
    tab.open(origin(service))
    tab.wait_for("h1", "Sign in")
    tab.type("input", token(service))
    tab.click("button.primary")
    tab.wait_for("h1", "Jobs")
    tab.open(f"{origin(service)}#/{place}")


def assert_clean(tab, service):
    assert tab.errors() == []
    allowed = (origin(service), "data:")  # Chromium's own date picker has an inline icon.
    assert [url for url in tab.requests() if not url.startswith(allowed)] == []


def retype(tab, selector, text):
    tab.click(selector)
    tab.each(selector, "node.select()")
    tab.call("Input.insertText", text=text)


def open_form(tab, name):
    # The plots move it as they appear.
    tab.wait_for("figure.tokens_per_second .traceline")
    tab.click(f"button[name={name}]")


def export_on_page(tab, **choices):
    open_form(tab, "Export")
    until(lambda: tab.each(".export [name=step]", "node.value") != [""], "the checkpoints")
    for name, value in choices.items():
        tab.select(f".export [name={name}]", value)
    tab.click(".export button")
