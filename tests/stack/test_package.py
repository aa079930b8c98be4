"""The wheel and a git URL, each installed outside the checkout, beside this environment's dependencies."""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image
from safetensors.numpy import save_file

import flowtick
from flowtick.cli import COMMANDS
from tests.support.checks import LORA
from tests.support.services import ROOT
from tools.shapes import Scene, judge

pytestmark = pytest.mark.slow
PIP = sys.executable, "-m", "pip", "--quiet"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", folder := tmp_path_factory.mktemp("wheel"), ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_protos_the_types_and_the_data(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {f"flowtick/{path.relative_to(ROOT)}" for path in ROOT.glob("protos/**/*.proto")} <= names
    assert {"flowtick/py.typed", "flowtick/v1/request_pb2.pyi", "flowtick/batch/sheet.html"} <= names
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("flowtick/nn/kernels/*.[ch]")} <= names
    assert {Path(name).name for name in names} >= {"vectors.h", "system_prompt.txt", "LICENSE", "NOTICE"}
    assert wheel.stat().st_size < 15e6 and not any(name.startswith(("tests", "tools")) for name in names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_generates_from_another_folder(request, source, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv"], check=True)
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*PIP, "--python", venv / "bin/python", "install", "--no-deps", package], check=True)
    # A path in a .pth file is not searched for more of them, so the checkout's own stays out of sight.
    (next(venv.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "gateway.py").write_text("raise SystemExit('the working directory hid a service')")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    where = subprocess.check_output(
        [venv / "bin/python", "-c", "import flowtick; print(flowtick.__file__)"],
        cwd=tmp_path,
        env=environment,
        text=True,
    )
    assert where.startswith(str(venv))
    command = [venv / "bin/flowtick", "generate", "a red circle", "-o", "out.png", "--seed=0"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert Scene("red", "circle").accepts(judge(np.asarray(Image.open(tmp_path / "out.png"))))


def test_the_readmes_few_packages_run_the_client_and_every_command_that_takes_a_server(wheel, client, tmp_path):
    packages = re.search(r"--no-deps \.\npip install (.*)", (ROOT / "README.md").read_text())[1].split()
    declared = {one.name: one.specifier for one in map(Requirement, PROJECT["dependencies"])}
    for one in map(Requirement, packages):  # a release that the project excludes is excluded there too
        assert {bound for bound in declared[one.name] if bound.operator == "!="} <= set(one.specifier)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv"], check=True)
    install = [*PIP, "--python", venv / "bin/python", "install", "--no-compile", "-c", ROOT / "constraints.txt"]
    subprocess.run([*install, *packages], check=True)
    subprocess.run([*install, "--no-deps", wheel], check=True)
    assert not list(venv.glob("lib/*/site-packages/torch"))
    script = f"""
import flowtick, numpy
client = flowtick.Client({client.address!r})
layer = "transformer_blocks.0.attn.to_q"
ones = numpy.ones((2, 96), "float32")
client.load_adapter("alone", {{layer + ".lora_A.weight": ones, layer + ".lora_B.weight": 0 * ones.T}}, alpha=2)
group = client.rollout("a red circle", num_inference_steps=4, adapter="alone")
client.unload_adapter("alone")
group.save("group.safetensors")
flowtick.contact_sheet(flowtick.load("group.safetensors"), "sheet.html")
"""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([venv / "bin/python", "-c", script], cwd=tmp_path, env=environment, check=True)

    def command(*words):
        line = [venv / "bin/flowtick", *words, "--server", client.address]
        return subprocess.check_output(line, cwd=tmp_path, env=environment, text=True)

    save_file(LORA, tmp_path / "style.safetensors")
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a red circle"]}), tmp_path / "prompts.parquet")
    (tmp_path / "prompts.csv").write_text("prompt,seed\na blue square,1\n")
    command("generate", "a red circle", "-o", "out.png", "--seed=0")
    assert Scene("red", "circle").accepts(judge(np.asarray(Image.open(tmp_path / "out.png"))))
    command("adapter", "load", "alone", "style.safetensors")
    assert "alone: rank 1" in command("adapter", "list") and "alone: rank 1" in command("status")
    command("generate", "--prompts=prompts.csv", "-o", "edits", "--image=out.png", "--num-inference-steps=4")
    command("rollout", "--prompts=prompts.parquet", "-o", "rollouts", "--adapter=alone", "--num-inference-steps=4")
    command("adapter", "unload", "alone")
    assert flowtick.load(tmp_path / "edits/000000.safetensors").seeds == [1]
    assert flowtick.load(tmp_path / "rollouts/000000.safetensors").adapter_version
    assert COMMANDS.keys() - {"generate", "rollout", "adapter", "status"} == {"serve", "verify"}  # which load a model


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def resolved(*flags):
    """The versions that a resolver picks from the index for Linux, by package."""
    command = [sys.executable, "-m", "uv", "pip", "compile", ROOT / "pyproject.toml", "--python-version=3.11"]
    plain = ["--system-certs", "--no-header", "--no-annotate", "--quiet"]
    pins = subprocess.check_output([*command, *plain, *flags], text=True).split()
    return {name: Version(version) for name, version in (pin.split("==") for pin in pins)}


@pytest.mark.parametrize("extra", PROJECT["optional-dependencies"])
def test_every_extra_resolves_to_released_versions(extra):
    versions = resolved(f"--extra={extra}")
    own = [Requirement(line) for line in PROJECT["optional-dependencies"][extra]]
    assert not any(versions[one.name].is_prerelease for one in own if one.name != "flowtick")


def test_every_minimum_version_can_be_installed_beside_the_others():
    extras = ("heic", "ray", "train", "video")
    lowest = resolved("--resolution=lowest-direct", "--only-binary=:all:", *(f"--extra={name}" for name in extras))
    lines = [*PROJECT["dependencies"], *(line for name in extras for line in PROJECT["optional-dependencies"][name])]
    minimums = {
        one.name: Version(bound.version)
        for one in map(Requirement, lines)
        for bound in one.specifier
        if bound.operator == ">="
    }
    assert len(minimums) == len(lines) and minimums == {name: lowest[name] for name in minimums}
