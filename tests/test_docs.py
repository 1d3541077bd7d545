"""Runs the examples of README.md and docs/ against the demo series, a real service and a real PACS.

A page's ``sh`` and ``python`` blocks run in order as one script, in a directory that holds ``demo/`` and
``demo.zip``. A block that follows the line ``<!-- not run: REASON -->`` is only checked for its names.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import typer.main

from bodyrange.app.cli import app
from bodyrange.settings import Settings
from tests import builders
from tests.fixtures.service import find_free_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
DIMSE_PACS_PAGE = ROOT / "docs/guides/pacs.md"
ARCHIVE_INDEX_PAGE = ROOT / "docs/guides/archive-index.md"
"""It starts its own service, so tests/workers/test_archive_index_guide.py runs it."""
NOT_RUN_BLOCK = re.compile(r"^<!-- not run: [^\n]+ -->\n```\w+\n.*?^```", re.MULTILINE | re.DOTALL)
NON_EXECUTABLE_LANGUAGES = {"text", "json", "yaml", "ini", "toml", "lua", "http", "js", "mermaid"}
"""Output, settings and diagrams."""
PREAMBLE = 'set -euxo pipefail\ncurl() { command curl --fail-with-body -sS --noproxy "*" "$@"; }\n'


def parse_code_blocks(text):
    """``(language, code)`` of each fenced block."""
    matches = re.findall(r"^( *)```(\w*)\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL)
    return [(language, re.sub(f"(?m)^{indent}", "", code)) for indent, language, code in matches]


def build_script(page):
    steps = []
    for language, code in parse_code_blocks(NOT_RUN_BLOCK.sub("", page.read_text())):
        if language == "sh":
            steps.append(code)
        elif language == "python":
            steps.append(f"python - <<'END_OF_EXAMPLE'\n{code}END_OF_EXAMPLE\n")
    return "".join(steps).strip()


def find_unknown_arguments(text):
    """Yield the commands and options that ``text`` passes to ``bodyrange`` but that do not exist."""
    snippets = [code for language, code in parse_code_blocks(text) if language == "sh"] + re.findall(
        r"`([^`\n]+)`", text
    )
    call = r"(?m)(?:^\s*|[;&|(] *|=\S* +|bin/|exec \S+ +)bodyrange +([^#|;&)\n]*)"
    for arguments in re.findall(call, "\n".join(snippets).replace("\\\n", " ")):
        command = typer.main.get_command(app)
        for word in arguments.split():
            if word.startswith("--"):
                options = {
                    name for parameter in command.params for name in parameter.opts + parameter.secondary_opts
                }
                if word.partition("=")[0] not in options | {"--help"}:
                    yield word
            elif hasattr(command, "commands") and not word.isupper():
                if word not in command.commands:
                    yield word
                    break
                command = command.commands[word]


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return not target.exists()
    headings = re.findall(r"(?m)^#+ (.+)", target.read_text())
    return anchor not in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def get_page_id(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def site(make_service, orthanc, demo_directory):
    orthanc.store_files(demo_directory.iterdir())
    listener = {"dicom_port": find_free_port(), "dicom_callers": "*", "dicom_readers": "WS1"}
    listener["dicom_peers"] = f"ORTHANC@127.0.0.1:{orthanc.dicom_port}"
    with make_service(queue="threads", pacs_url=orthanc.dicomweb_url, **listener) as service:
        yield service


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if build_script(page) and page not in (DIMSE_PACS_PAGE, ARCHIVE_INDEX_PAGE)],
    ids=get_page_id,
)
def test_page_examples_run(page, site, orthanc, program, demo_directory, demo_zip, tmp_path):
    program("curl", "curl")
    program("dcmdump", "dcmtk")
    shutil.copytree(demo_directory, tmp_path / "demo")
    shutil.copy(demo_zip, tmp_path)
    [label] = site.label(demo_zip)["series"]
    run_examples(page, site, orthanc, label, tmp_path)


def test_dimse_pacs_recipe_runs(make_service, make_orthanc, program, demo_datasets, tmp_path):
    """With the page's own settings for both, and an Orthanc that has no DICOMweb."""
    program("curl", "curl")
    code_blocks, port = dict(reversed(parse_code_blocks(DIMSE_PACS_PAGE.read_text()))), find_free_port()
    with make_orthanc(Plugins=[], **json.loads(code_blocks["json"].replace("11112", str(port)))) as orthanc:
        orthanc.store_files(map(builders.to_bytes, demo_datasets))
        ini = code_blocks["ini"].replace("4242", str(orthanc.dicom_port)).replace("11112", str(port))
        settings = {name.lower(): text for name, text in re.findall(r"BODYRANGE_(\w+)=(\S+)", ini)}
        uids = {
            "study_uid": demo_datasets[0].StudyInstanceUID,
            "series_uid": demo_datasets[0].SeriesInstanceUID,
        }
        with make_service(queue="threads", **settings) as site:
            run_examples(DIMSE_PACS_PAGE, site, orthanc, uids, tmp_path)
    assert 0 < len(zipfile.ZipFile(tmp_path / "heart.zip").namelist()) < len(demo_datasets)


def run_examples(page, site, orthanc, label, tmp_path):
    ports = {
        "8000": site.settings["port"],
        "11112": site.settings["dicom_port"],
        "8042": orthanc.http_port,
        "4242": orthanc.dicom_port,
    }
    assert set(re.findall(r"https?://([^/\s\"']+)", build_script(page))) <= {
        f"localhost:{port}" for port in ports
    }
    code = re.sub(rf"(?<=[: ])({'|'.join(ports)})\b", lambda port: str(ports[port[0]]), build_script(page))
    env = os.environ | site.env | {"SERIES": label["series_uid"], "STUDY": label["study_uid"]}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    result = subprocess.run(
        ["bash", "-c", PREAMBLE + code], cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True
    )
    output = b"\n".join([result.stdout[-1000:], result.stderr[-1500:]]).decode(errors="replace")
    if result.returncode:
        pytest.fail(f"{output}\nThe service's log ends:\n{site.read_log()[-1500:]}", pytrace=False)


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=get_page_id)
def test_page_references_only_existing_commands_settings_and_links(page):
    text = page.read_text()
    assert {language for language, _ in parse_code_blocks(text)} <= {
        "sh",
        "python",
        *NON_EXECUTABLE_LANGUAGES,
    }
    assert list(find_unknown_arguments(text)) == []
    assert {
        name.lower() for name in re.findall(r"BODYRANGE_([A-Z_]*[A-Z])\b", text)
    } <= Settings.model_fields.keys()
    assert [link for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", text) if is_broken(link, page)] == []


def test_index_links_every_page():
    index = (ROOT / "docs/README.md").read_text()
    pages = [str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/*/*.md")]
    assert pages and [page for page in pages if f"]({page})" not in index] == []


def test_build_script_omits_only_the_marked_block(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\nfirst\n```\n<!-- not run: slow -->\n```sh\nsecond\n```\n```sh\nthird\n```\n")
    assert build_script(page) == "first\nthird"


def test_find_unknown_arguments_reports_bad_option_and_command():
    text = "```sh\nX=1 bodyrange label scans \\\n  --json --nope | sort\n```\nRun `bodyrange lable`."
    assert list(find_unknown_arguments(text)) == ["--nope", "lable"]
