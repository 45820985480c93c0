"""Short ways to use the playground."""

from contextlib import contextmanager

from playwright.sync_api import expect


@contextmanager
def visit(browser, server, path="/", **options):
    """A page that must raise nothing, break no content security policy and ask no other host."""
    faults = []
    with browser.new_context(**options) as context:
        context.set_default_timeout(60_000)
        context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda entry: "Content Security Policy" in entry.text and faults.append(entry.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url + path)
        yield page
    assert not faults


def connected(page):
    expect(page.locator("#cards li").first).to_be_visible()


def click(page, panel):
    page.click(f"#{panel} button:visible")


def press(page, panel):
    """Runs a panel, and returns its closing words or its error."""
    click(page, panel)
    return outcome(page, panel)


def outcome(page, panel):
    return page.text_content(f"#{panel}:not(.running) :is([role=status], [role=alert]):not(:empty)")


def sent(page, route):
    """A list that gains the body of each request to the route."""
    bodies = []
    page.on("request", lambda request: request.url.endswith(route) and bodies.append(request.post_data_json))
    return bodies
