import subprocess

from trimaran.backends import native_include_dir


def compile_model(source, version_folder, *flags, compiler="cc"):
    """`flags` come first, so an -I among them wins over the installed header."""
    version_folder.mkdir(parents=True, exist_ok=True)
    strictly = "-Wall", "-Wextra", "-Wno-unused-parameter", "-Wpedantic", "-Werror", "-fvisibility=hidden"
    library = "-shared", "-fPIC", "-o", version_folder / "model.so"
    subprocess.run([compiler, *flags, *strictly, f"-I{native_include_dir()}", *library, source, "-lm"], check=True)
