"""`make fuzz`: atheris on each target in turn. Its corpus, and any input that fails, stay in build/fuzz/TARGET."""

import argparse
import multiprocessing
import random
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["trimaran"], exclude=["trimaran.wire.proto"]):
    from tests.parsers.every_target import TARGETS
from tests.parsers.targets import LONGEST_INPUT_BYTES, damage


def fuzz(name, seconds):
    """It never returns: libFuzzer ends the process."""
    target, folder = TARGETS[name], Path("build/fuzz", name)
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(data)
    words = ['"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in target.words]
    (folder / "words").write_text("".join(words))
    flags = [f"-max_total_time={seconds}", f"-max_len={LONGEST_INPUT_BYTES}", "-timeout=20", "-verbosity=0"]
    flags += [f"-dict={folder}/words", f"-artifact_prefix={folder}/", "-print_final_stats=1", "-print_funcs=0"]

    def mutate(data, max_bytes, seed):
        if seed % 2:
            return atheris.Mutate(data, max_bytes)
        return damage(bytes(data), target, random.Random(seed))[:max_bytes]

    atheris.Setup([name, *flags, str(corpus)], target.check, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help="default: all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    arguments, failed = parser.parse_args(), []
    for name in arguments.target or TARGETS:
        print(f"== {name}", flush=True)
        process = multiprocessing.get_context("fork").Process(target=fuzz, args=(name, arguments.seconds))
        process.start()
        process.join()
        failed += [name] if process.exitcode else []
    sys.exit(f"faults in {', '.join(failed)}; the inputs are in build/fuzz" if failed else None)


if __name__ == "__main__":
    main()
