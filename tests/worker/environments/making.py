"""Environments and wheels, made with no network."""

import io
import subprocess
import sys
import tarfile
import zipfile


def make_venv(folder, modules=None, python=sys.executable):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/python*/site-packages")
    for name, code in (modules or {}).items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(code)
    return site


def make_wheel(folder, flavour):
    """The package `flavour`, whose NAME is the one given."""
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / "flavour-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in {
            "flavour.py": f"NAME = {flavour!r}",
            "flavour-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: flavour\nVersion: 1.0\n",
            "flavour-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "flavour-1.0.dist-info/RECORD": "",
        }.items():
            wheel.writestr(zipfile.ZipInfo(name), text)


def make_tar(path, *members):
    """A member is a name with bytes, or a name with a kind of link and its target."""
    with tarfile.open(path, "w:gz") as archive:
        for name, *rest in members:
            member, content = tarfile.TarInfo(name), b""
            if isinstance(rest[0], bytes) and len(rest) == 1:
                content, member.size = rest[0], len(rest[0])
            else:
                member.type, member.linkname = rest
            archive.addfile(member, io.BytesIO(content))
    return path
