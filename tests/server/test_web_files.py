"""The page's files, without a browser."""

import asyncio
import re
from types import SimpleNamespace

import httpx
import pytest

from stoker.server.access import Access
from stoker.server.app import create_app
from stoker.server.web.routes import NAMES_BY_PATH


def ask(method, path, headers=None):
    async def asked():
        app = create_app(SimpleNamespace(pipelines={}), Access(api_key="secret"))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            return await client.request(method, path, headers=headers)

    return asyncio.run(asked())


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_the_root_answers_probes_without_a_key(method):
    response = ask(method, "/")
    assert (response.status_code, response.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert "default-src 'none'" in response.headers["content-security-policy"]


def test_the_files_are_exactly_those_that_the_page_names():
    texts = "".join(ask("GET", path).raise_for_status().text for path in NAMES_BY_PATH)
    assert set(re.findall(r'"(?:web|\.)/([\w.]+)"', texts)) | {"index.html"} == set(NAMES_BY_PATH.values())


@pytest.mark.parametrize("path", ["/web/routes.py", "/web/..%2Froutes.py", "/web/"])
def test_nothing_else_is_served(path):
    assert ask("GET", path).status_code == 401
    assert ask("GET", path, {"x-api-key": "secret"}).status_code == 404


def test_a_browser_keeps_a_file_until_it_changes():
    known = {"if-none-match": ask("GET", "/web/main.js").headers["etag"]}
    assert [ask("GET", path, known).status_code for path in ("/web/main.js", "/web/dom.js")] == [304, 200]
