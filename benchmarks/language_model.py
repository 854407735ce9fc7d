"""Greedy decoding beside ONNX Runtime, for folders from onnxruntime-genai's model builder.

    python -m benchmarks.language_model FOLDER ... [--threads N] [--target cpu]

The two take turns, so that a change in load meets both. The output is a Markdown table.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenizers import Tokenizer

import compiler
from examples.generate import Run, chat_prompt, empty_cache, greedy_tokens

Clock = Callable[[], float]

_QUESTION = "Explain in detail how a compiler turns source code into a program."
_STEPS = 64
_TURNS = 3
_PAUSE_SECONDS = 0.1
"""Idle workers spin for a while, on the cores that the next contender needs."""


def peer(model: Path, threads: int, is_exact: bool = False) -> Run:
    """Unless `is_exact`, it rounds the activations to 8 bits where the model allows that."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    settings.add_session_config_entry("session.disable_prepacking", str(int(is_exact)))
    session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def timed(tokens: Iterator[int], clock: Clock) -> tuple[list[int], list[float]]:
    """The tokens, and the seconds for each. The first is the prompt's."""
    time.sleep(_PAUSE_SECONDS)
    chosen, seconds = [], []
    for _ in range(_STEPS):
        started = clock()
        chosen.append(next(tokens))
        seconds.append(clock() - started)
    return chosen, seconds


def saved_bytes(program: compiler.Program) -> int:
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "program"))
        return path.stat().st_size


def compare(folder: Path, target: str, threads: int, clock: Clock) -> list[str]:
    config = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
    model = folder / config["filename"]
    prompt = chat_prompt(
        folder, Tokenizer.from_file(folder / "tokenizer.json").compile(), _QUESTION
    )
    options = compiler.Options(threads=threads, in_place=["past*"])
    program = compiler.compile(model, target, options=options)
    cache, runs = empty_cache(program, config), (program.run, peer(model, threads))
    turns = [
        [timed(greedy_tokens(run, prompt, cache), clock) for run in runs] for _ in range(_TURNS)
    ]
    ours, _ = turns[0][0]
    theirs, _ = timed(greedy_tokens(peer(model, threads, is_exact=True), prompt, cache), clock)
    equal = next((at for at in range(_STEPS) if ours[at] != theirs[at]), _STEPS)
    times = [[seconds for _, seconds in each] for each in zip(*turns, strict=True)]
    prefill = (min(seconds[0] for seconds in each) for each in times)
    step = (min(statistics.median(seconds[1:]) for seconds in each) for each in times)
    file_bytes = sum(each.stat().st_size for each in folder.glob(f"{model.name}*"))
    return [
        folder.name,
        f"{equal} of {_STEPS}",
        " / ".join(f"{1 / seconds:.0f}" for seconds in step),
        " / ".join(f"{len(prompt) / seconds:.0f}" for seconds in prefill),
        f"{saved_bytes(program) / file_bytes:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--processor-time", action="store_true", help="for one thread on a machine that is busy"
    )
    arguments = parser.parse_args()
    clock = time.thread_time if arguments.processor_time else time.perf_counter
    rates = [f"{name} tokens/s: ours / ONNX Runtime" for name in ("Decoding", "Prompt")]
    print("|", " | ".join(["Model", "Equal tokens", *rates, "Saved program / model file"]), "|")
    print("|---" * 5 + "|")
    for folder in arguments.folders:
        print(
            "|",
            " | ".join(compare(folder, arguments.target, arguments.threads, clock)),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
