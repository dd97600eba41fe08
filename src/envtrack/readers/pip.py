"""Reads `pip freeze`, `pip list` and requirements files, and uv's forms of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from envtrack.model.packages import normalise
from envtrack.readers.draft import NAME, VERSION, Draft, several_records

_EXTRAS = r"(?:\[[\w, .-]{0,200}\])?"
_END = r"(?: ?(?:[;\\#]|--hash).*)?"
_PIN = re.compile(rf"({NAME}){_EXTRAS} ?===? ?({VERSION}){_END}")
_BOUND = re.compile(rf"({NAME}){_EXTRAS} ?((?:[<>~!=]=|[<>]) ?\d[\w.*+!<>=~, ]*?){_END}")
_BARE = re.compile(rf"({NAME}){_EXTRAS}(?: ?[;#].*)?")
_DIRECT = re.compile(rf"({NAME}){_EXTRAS} ?@ ?([a-z+]{{3,12}}:\S+)(?: .*)?")
_UNNAMED = re.compile(r"(-e |--editable[ =])(.+)|((?:git\+\w+|https?)://\S+)")
_EDITABLE_NOTE = re.compile(rf"#+ Editable [^(]*\(({NAME})==({VERSION})\)")
_OLD_ROW = re.compile(rf"({NAME}) \(({VERSION})(?:, (.+))?\)")
_ROW = re.compile(rf"({NAME}) ({VERSION})(?: (.+))?")
_WHEEL = re.compile(rf"/({NAME}?)-(\d[\w.!+%]{{0,200}})-[\w.-]{{1,200}}\.whl")
_CONDA_FOLDER = re.compile(r"file:.*_\d{10,13}/work(?:/|$)")
_LEFT_OUT_BY_FREEZE = ("pip", "setuptools", "wheel")
# A list that has one of these without the other is no whole environment.
_NEEDS = {
    "mlflow": "click",
    "torch": "typing-extensions",
    "tensorflow": "absl-py",
    "transformers": "tqdm",
    "pandas": "python-dateutil",
    "matplotlib": "cycler",
    "scikit-learn": "scipy",
    "requests": "urllib3",
}


def read_pip(lines: Sequence[str]) -> Draft | None:
    lines = [" ".join(line.split()) for line in lines]
    headers = [number for number, line in enumerate(lines) if line.startswith("Package Version")]
    if len(headers) > 1:
        raise several_records("pip list's header comes twice")
    if headers:
        return _read_table(lines[headers[0] + 1 :], editable="Editable" in lines[headers[0]], whole=True)
    draft = Draft("pip freeze")
    understood = read_requirements(draft, lines)
    texts = [line for line in lines if line and not line.startswith(("#", "-", "```", "~~~"))]
    # Amid a paste a few lines may be prompts and warnings. A log that quotes a pin or two is no package list.
    if draft and (2 * understood >= len(texts) or understood >= 10 or (understood and len(texts) - understood <= 4)):
        _judge_completeness(draft, lines)
        return draft
    rows = [line for line in texts if _OLD_ROW.fullmatch(line) or re.fullmatch(rf"{NAME} \d+\.{VERSION}", line)]
    # Rows without a header must name each package once, unlike the `loss 0.5` of a log.
    if rows and 2 * len({row.split()[0] for row in rows}) > len(texts):
        return _read_table(rows, editable=False, whole=any(row.startswith("pip (") for row in rows))
    return None


def read_pip_json(entries: Iterable[Mapping[str, Any]]) -> Draft:
    draft = Draft("pip list")
    draft.complete.add("pkg")
    for entry in entries:
        folder = entry.get("editable_project_location")
        draft.put_package(str(entry["name"]), entry["version"], f"unknown editable {folder}" if folder else None)
    return draft


def read_requirements(draft: Draft, lines: Iterable[str]) -> int:
    """Add each requirement to the draft, and return how many lines were one. Words are one space apart."""
    understood, noted = 0, None
    for line in lines:
        if match := _PIN.fullmatch(line):
            _put_version(draft, match[1], match[2])
        elif match := _DIRECT.fullmatch(line):
            _put_origin(draft, match[1], match[2])
        elif match := _BOUND.fullmatch(line):
            draft.problems[f"pkg.{normalise(match[1])}"] = "the file gives a range of versions"
            draft.problems["pkg"] = "a requirements file names only some packages"
        elif match := _UNNAMED.fullmatch(line):
            location = (match[2] or match[3]).partition(" #")[0]
            named = re.search(rf"[#&]egg=({NAME})", location) or _WHEEL.search(location)
            if noted:
                draft.put_package(noted[1], noted[2], f"unknown editable {location}")
            elif named:
                # Older pips append the version: `#egg=name-1.0`.
                _put_origin(draft, re.sub(r"-\d.*", "", named[1]), location, editable=bool(match[1]))
            else:
                draft.problems["pkg"] = f"the file does not name the package at {location[:200]}"
            noted = None
        else:
            noted = _EDITABLE_NOTE.match(line) or noted
            continue
        understood += 1
    return understood


def _put_version(draft: Draft, name: str, version: str) -> None:
    key = f"pkg.{normalise(name)}"
    if draft.values.setdefault(key, version) != version:
        # W&B lists shadowed and vendored copies too, in no telling order.
        draft.problems[key] = "the file lists more than one version"
        draft.ambiguous.add(key)


def _put_origin(draft: Draft, name: str, url: str, *, editable: bool = False) -> None:
    wheel = _WHEEL.search(url)
    version = re.sub("%2[Bb]", "+", wheel[2]) if wheel else None
    if _CONDA_FOLDER.match(url):
        build = f"conda {'conda-forge' if 'feedstock_root' in url else '-'} -"
    else:
        address, _, fragment = url.partition("#")
        subfolder = "".join(f"#{part}" for part in fragment.split("&") if part.startswith("subdirectory="))
        build = f"unknown {'editable ' * editable}{address}{subfolder}"
    draft.put_package(name, version, build)
    draft.problems[f"pkg.{normalise(name)}"] = "pip freeze gives a location in place of the version"


def _judge_completeness(draft: Draft, lines: Sequence[str]) -> None:
    names = {key.partition(".")[2] for key in (*draft.values, *draft.problems)}
    bare = [match[1] for line in lines if (match := _BARE.fullmatch(line))]
    lacking = [(name, needed) for name, needed in _NEEDS.items() if name in names and needed not in names]
    if ("mlflow", "click") in lacking:
        draft.source = "MLflow model"
        draft.problems["pkg"] = "an MLflow model names only the packages that it imports"
    elif (
        bare
        or "pkg" in draft.problems
        or any(line in ("...", "…", "[...]") or line.startswith("-r ") for line in lines)
    ):
        draft.source = "requirements"
        draft.problems.setdefault("pkg", "the file names only some packages")
        draft.problems |= {f"pkg.{normalise(name)}": "the file gives no version" for name in bare}
    elif lacking:
        draft.source = "pinned requirements"
        draft.problems["pkg"] = "the list is partial: it has {} but not {}".format(*lacking[0])
    else:
        draft.complete.add("pkg")
        for name in _LEFT_OUT_BY_FREEZE:
            draft.problems.setdefault(f"pkg.{name}", "pip freeze leaves out the packaging tools")


def _read_table(lines: Iterable[str], *, editable: bool, whole: bool) -> Draft:
    draft = Draft("pip list")
    for line in lines:
        if row := _OLD_ROW.fullmatch(line) or _ROW.fullmatch(line):
            # With -v every row has a location and an installer, and only an editable one has a second location.
            folders = re.findall(r"(?:^| )((?:/|[A-Za-z]:\\)\S*)", row[3] or "")
            is_editable = editable and folders and (len(folders) > 1 or row[3] == folders[0])
            _put_version(draft, row[1], row[2])
            draft.put_package(row[1], None, f"unknown editable {folders[0]}" if is_editable else None)
        elif line in ("...", "…", "[...]"):
            whole = False
    if whole:
        draft.complete.add("pkg")
    else:
        draft.problems["pkg"] = "only a part of the list is there"
    return draft
