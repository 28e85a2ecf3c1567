"""Prints a CycloneDX bill of materials, from the wheels and packages that are shipped."""

import argparse
import email
import hashlib
import json
import re
import subprocess
import zipfile
from email.message import Message
from pathlib import Path
from typing import Any

Component = dict[str, Any]

# A wheel's metadata gives the licence of its own code only, not of the libraries built into it.
COPYLEFT = {
    "libx264": "GPL-2.0-or-later",
    "libx265": "GPL-2.0-or-later",
    "libav(codec|device|filter|format|util)|libsw(resample|scale)": "LGPL-2.1-or-later",
    "libgfortran|libgomp": "GPL-3.0-or-later WITH GCC-exception-3.1",
    "libquadmath|libmp3lame|libgnutls|libasound": "LGPL-2.1-or-later",
    "libgmp|libnettle|libhogweed|libunistring": "LGPL-3.0-or-later OR GPL-2.0-or-later",
}
FFMPEG_WITH_X264 = "GPL-3.0-or-later"
OWN_LICENCES = ["Apache-2.0", "LicenseRef-Phacobox-Weights-Research-Only"]
MAX_LICENCE_NAME_LENGTH = 100  # Some wheels put the full text in that field.


def describe_wheel(file: Path) -> Component:
    with zipfile.ZipFile(file) as wheel:
        names = wheel.namelist()
        entry = next(name for name in names if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        metadata = email.message_from_string(wheel.read(entry).decode())
    name, version = _normalise_name(metadata["Name"]), metadata["Version"]
    libraries = sorted({found[1] for n in names if (found := re.search(r"\.libs/(lib[^-.]+)", n))})
    return {
        **_build_component(name, [_get_licence(metadata)]),
        "version": version,
        "purl": f"pkg:pypi/{name}@{version}",
        "hashes": [{"alg": "SHA-256", "content": hashlib.sha256(file.read_bytes()).hexdigest()}],
        "components": [
            _build_component(each, _get_copyleft_licences(each, "libx264" in libraries))
            for each in libraries
        ],
    }


def find_pinned_wheels(directory: Path, pins: Path, python: str) -> list[Path]:
    pinned = {tuple(line.split("==")) for line in pins.read_text().split()}
    own_abi = f"cp{python.replace('.', '')}"
    found = []
    for file in sorted(directory.glob("*.whl")):
        name, version, *_, abi, _ = file.stem.split("-")
        if (_normalise_name(name), version) in pinned and abi in (own_abi, "abi3", "none"):
            found.append(file)
    return found


def describe_model(manifest: Path) -> Component:
    source = json.loads(manifest.read_bytes())["source"]
    return {"type": "machine-learning-model", "name": manifest.parent.name, "description": source}


def describe_debian_packages(root: Path) -> list[Component]:
    fields = "${Package} ${Version} ${source:Package} ${source:Version}\n"
    command = ["dpkg-query", f"--admindir={root}/var/lib/dpkg", "--show", f"--showformat={fields}"]
    components = []
    for line in subprocess.check_output(command, text=True).splitlines():
        name, version, source, source_version = line.split()
        notice = Path("usr/share/doc", name, "copyright")
        text = (root / notice).read_text(errors="replace") if (root / notice).exists() else ""
        licences = sorted({*re.findall(r"^License: *(\S.*?) *$", text, re.MULTILINE)})
        components.append(
            {
                **_build_component(name, licences or [f"see /{notice}"]),
                "version": version,
                "purl": f"pkg:deb/debian/{name}@{version.replace('+', '%2B')}",
                "properties": [{"name": "debian:source", "value": f"{source}={source_version}"}],
            }
        )
    return components


def _build_component(name: str, licences: list[str]) -> Component:
    named = [{"license": {"name": licence}} for licence in licences]
    return {"type": "library", "name": name, "licenses": named}


def _get_licence(metadata: Message) -> str:
    if expression := metadata["License-Expression"]:
        return expression
    if 0 < len(stated := metadata.get("License", "")) <= MAX_LICENCE_NAME_LENGTH:
        return stated
    classifiers = metadata.get_all("Classifier", [])
    named = [each.split(" :: ")[-1] for each in classifiers if each.startswith("License ::")]
    return ", ".join(named) or "see its .dist-info directory"


def _get_copyleft_licences(library: str, has_x264: bool) -> list[str]:
    for pattern, licence in COPYLEFT.items():
        if re.fullmatch(pattern, library):
            return [FFMPEG_WITH_X264 if has_x264 and pattern.startswith("libav") else licence]
    return []


def _normalise_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", required=True)
    parser.add_argument("--python")
    for option in ("--wheels", "--pins", "--models"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--system", type=Path, help="a Debian root with Phacobox installed in it")
    arguments = parser.parse_args()
    if root := arguments.system:
        installed = json.loads(next(root.glob("opt/phacobox/releases/*/sbom.json")).read_bytes())
        components = installed["components"] + describe_debian_packages(root)
    else:
        wheels = find_pinned_wheels(arguments.wheels, arguments.pins, arguments.python)
        components = [describe_wheel(file) for file in wheels]
        components += map(describe_model, sorted(arguments.models.glob("*/manifest.json")))
    product = {"type": "application", "version": arguments.release}
    bill = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "metadata": {"component": _build_component("phacobox", OWN_LICENCES) | product},
        "components": components,
    }
    print(json.dumps(bill, indent=1))


if __name__ == "__main__":
    main()
