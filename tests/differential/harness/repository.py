"""Model repositories as data, and the flags that serve them."""

from dataclasses import dataclass, field
from pathlib import Path

MODELS = Path(__file__).parent.parent / "models"


def source(name):
    return (MODELS / f"{name}.py").read_text()


@dataclass(frozen=True, eq=False)
class Setup:
    name: str
    models: dict  # for each model, its files' text by path; None makes a folder
    flags: tuple = ()
    newer_flags: tuple = field(default=(), kw_only=True)  # documented, but unknown to Triton 2.51

    def write(self, repository):
        for model, files in self.models.items():
            for relative, text in files.items():
                path = repository / model / relative
                path.parent.mkdir(parents=True, exist_ok=True)
                if text is None:
                    path.mkdir()
                else:
                    path.write_text(text)


def python(program, *config, versions=("1",)):
    files = {f"{version}/model.py": source(program) for version in versions}
    return files | {"config.pbtxt": "\n".join(['backend: "python"', *config])}


def ensemble(*config, steps):
    scheduling = "ensemble_scheduling {\n" + "\n".join(steps) + "\n}"
    return {"1": None, "config.pbtxt": "\n".join(['platform: "ensemble"', *config, scheduling])}


def step(model, inputs, outputs, version=-1):
    """`inputs` and `outputs` map the step's names to the ensemble's."""
    maps = [f'input_map {{ key: "{key}" value: "{value}" }}' for key, value in inputs.items()]
    maps += [f'output_map {{ key: "{key}" value: "{value}" }}' for key, value in outputs.items()]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}'


def takes(name, data_type, dims, more=""):
    return f'input {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {more} }}'


def returns(name, data_type, dims, more=""):
    return f'output {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {more} }}'


def echoes(name, data_type, dims, more=""):
    return takes(name, data_type, dims, more) + "\n" + returns(name, data_type, dims, more)
